//! A frame has one owner, shown on the in-memory rings.

use std::collections::VecDeque;

use proptest::{collection::vec, prelude::*, test_runner::RngSeed};
use qxdp_umem::{Frame, FrameError, Layout, LayoutError, Queue};

fn small_pair() -> (Queue, Queue) {
    let mut layout = Layout::default();
    layout.rx_ring = 4;
    layout.tx_ring = 8;
    layout.tx_frames = 12;
    Queue::pair(layout).unwrap()
}

#[derive(Clone, Debug)]
enum Step {
    Take,
    Put(usize),
    Submit(usize),
    Kick,
    Reclaim,
    Receive { max: usize, forget: bool },
}

fn steps() -> impl Strategy<Value = Step> {
    prop_oneof![
        5 => Just(Step::Take),
        1 => any::<usize>().prop_map(Step::Put),
        4 => any::<usize>().prop_map(Step::Submit),
        1 => Just(Step::Kick),
        1 => Just(Step::Reclaim),
        1 => (0..6usize, any::<bool>()).prop_map(|(max, forget)| Step::Receive { max, forget }),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 500,
        rng_seed: RngSeed::Fixed(7),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    /// Every frame holds its own serial number, which a second owner would overwrite.
    #[test]
    fn no_frame_is_lost_or_owned_twice(steps in vec(steps(), 0..400)) {
        let (Queue { mut tx, .. }, Queue { mut rx, .. }) = small_pair();
        let mut held: Vec<(Frame, [u8; 8])> = Vec::new();
        let mut submitted = VecDeque::new();

        for (serial, step) in steps.into_iter().enumerate() {
            match step {
                Step::Take => if let Some(mut frame) = tx.take(8) {
                    assert!(tx.pool().bytes(&frame).unwrap().is_empty());
                    let serial = (serial as u64).to_be_bytes();
                    tx.pool().copy(&mut frame, &serial).unwrap();
                    held.push((frame, serial));
                },
                Step::Put(_) | Step::Submit(_) if held.is_empty() => {}
                Step::Put(pick) => tx.put(held.swap_remove(pick % held.len()).0).unwrap(),
                Step::Submit(pick) => {
                    let (frame, serial) = held.swap_remove(pick % held.len());
                    match tx.submit(frame) {
                        Ok(()) => submitted.push_back(serial),
                        Err(rejected) => {
                            assert_eq!((rejected.reason, tx.in_flight()), (FrameError::RingFull, 8));
                            held.push((rejected.frame, serial));
                        }
                    }
                }
                Step::Kick => _ = tx.kick().unwrap(),
                Step::Reclaim => _ = tx.reclaim(),
                Step::Receive { max, forget } => {
                    let batch = rx.receive(max);
                    // The sender runs while the batch is lent, and must not write over it.
                    tx.kick().unwrap();
                    assert!(batch.len() <= max);
                    for bytes in batch.iter() {
                        assert_eq!(*bytes, submitted.pop_front().unwrap());
                    }
                    if forget {
                        std::mem::forget(batch);
                    }
                }
            }
            assert_eq!(tx.pool().available() + tx.in_flight() + held.len(), 12);
            for (frame, serial) in &held {
                assert_eq!(*tx.pool().bytes(frame).unwrap(), *serial);
            }
        }

        for _ in 0..5 {
            tx.kick().unwrap();
            for bytes in rx.receive(4).iter() {
                assert_eq!(*bytes, submitted.pop_front().unwrap());
            }
        }
        tx.reclaim();
        assert!(submitted.is_empty());
        assert_eq!((tx.pool().available() + held.len(), rx.in_service()), (12, 4));
    }
}

#[test]
fn another_pools_frame_is_rejected() {
    let (mut near, mut far) = small_pair();
    let mut frame = near.tx.take(8).unwrap();
    near.tx.pool().copy(&mut frame, b"mine").unwrap();

    assert_eq!(far.tx.pool().bytes(&frame).unwrap_err(), FrameError::Foreign);
    assert_eq!(far.tx.pool().copy(&mut frame, b"theirs"), Err(FrameError::Foreign));
    let rejected = far.tx.submit(frame).unwrap_err();
    assert_eq!(rejected.reason, FrameError::Foreign);
    let rejected = far.tx.put(rejected.frame).unwrap_err();
    assert_eq!(*near.tx.pool().bytes(&rejected.frame).unwrap(), *b"mine");
}

#[test]
fn an_unwritten_frame_is_not_sent() {
    let (mut near, _far) = small_pair();
    let mut frame = near.tx.take(8).unwrap();
    near.tx.pool().copy(&mut frame, b"earlier").unwrap();
    assert_eq!(near.tx.pool().copy(&mut frame, &[0; 1793]), Err(FrameError::TooLong));
    assert_eq!(near.tx.submit(frame).unwrap_err().reason, FrameError::Empty);
}

#[test]
fn a_ring_size_must_be_a_power_of_two() {
    let mut layout = Layout::default();
    layout.tx_ring = 511;
    assert_eq!(Queue::pair(layout).unwrap_err(), LayoutError::RingSize(511));
}

#[test]
fn misuse_does_not_compile() {
    trybuild::TestCases::new().compile_fail("tests/misuse/*.rs");
}

//! The simulated device, and what a queue does when its driver is faulty.

use std::collections::VecDeque;

use proptest::{collection::vec, prelude::*, test_runner::RngSeed};
use qxdp_umem::{Layout, Queue, Rx, SimulatedDevice, Tx};

const RX_RING: usize = 4;
const RX_FRAMES: usize = 6;
const TX_FRAMES: usize = 6;

fn small_queue() -> (Rx, Tx, SimulatedDevice) {
    let mut layout = Layout::default();
    layout.rx_ring = RX_RING as u32;
    layout.rx_reserve = (RX_FRAMES - RX_RING) as u32;
    layout.tx_ring = 8;
    layout.tx_frames = TX_FRAMES as u32;
    let (Queue { rx, tx, .. }, device) = Queue::simulated(layout).unwrap();
    (rx, tx, device)
}

fn submit(tx: &mut Tx, bytes: &[u8]) -> bool {
    let Some(mut frame) = tx.take(bytes.len()) else { return false };
    tx.pool().copy(&mut frame, bytes).unwrap();
    tx.submit(frame).unwrap();
    true
}

fn receive(rx: &mut Rx, max: usize) -> Vec<Vec<u8>> {
    rx.receive(max).iter().map(|packet| packet.to_vec()).collect()
}

#[test]
fn the_device_sees_only_frames_that_were_kicked() {
    let (_rx, mut tx, device) = small_queue();
    submit(&mut tx, b"a");
    tx.kick().unwrap();
    submit(&mut tx, b"b");
    device.set_down(true);
    assert_eq!(tx.kick().unwrap_err().kind(), std::io::ErrorKind::NetworkDown);
    assert_eq!(device.pending(), (2, 0));
    assert_eq!(device.transmit(8), [b"a"]);
    assert_eq!((device.pending(), tx.unsent(), tx.reclaim()), ((1, 1), 1, 0));

    device.set_down(false);
    tx.kick().unwrap();
    assert_eq!(device.transmit(8), [b"b"]);
    assert_eq!((device.complete(1), tx.reclaim(), device.pending()), (1, 1, (0, 1)));
}

#[test]
fn a_synchronous_kick_completes_its_frames() {
    let (_rx, mut tx, device) = small_queue();
    device.set_synchronous(true);
    for bytes in [b"a", b"b"] {
        submit(&mut tx, bytes);
        tx.kick().unwrap();
        assert_eq!((device.pending(), tx.reclaim()), ((0, 0), 1));
    }
    assert_eq!(device.transmit(1), [b"a"]);
    assert_eq!(device.transmit(8), [b"b"]);
}

#[test]
fn the_device_refuses_a_frame_that_has_no_place() {
    let (mut rx, _tx, device) = small_queue();
    let fill_up = || (0..99).take_while(|_| device.receive(b"x")).count();
    assert!(!device.receive(&[0; 1793]));
    assert_eq!(fill_up(), RX_RING);
    let _batch = rx.receive(RX_RING);
    assert_eq!(fill_up(), RX_FRAMES - RX_RING);
}

#[test]
fn a_frame_received_twice_is_delivered_once() {
    // With batches of one, the frame is back on the fill ring when its repeat is read.
    for max in [1, 2] {
        let (mut rx, _tx, device) = small_queue();
        device.receive(b"a");
        device.repeat_receive();
        assert_eq!(rx.waiting(), 2);
        assert_eq!(receive(&mut rx, max), [b"a"]);
        assert!(receive(&mut rx, max).is_empty());
        assert_eq!((rx.waiting(), rx.in_service()), (0, RX_FRAMES));
    }
}

#[test]
fn a_repeated_completion_does_not_free_a_frame_that_is_in_use_again() {
    let (_rx, mut tx, device) = small_queue();
    submit(&mut tx, b"a");
    tx.kick().unwrap();
    device.transmit(1);
    device.complete(1);
    assert_eq!(tx.reclaim(), 1);

    submit(&mut tx, b"b");
    device.repeat_completion();
    tx.kick().unwrap();
    assert_eq!((tx.reclaim(), tx.in_flight()), (0, 1));
}

#[test]
fn a_bogus_descriptor_is_ignored_on_both_rings() {
    let (mut rx, mut tx, device) = small_queue();
    submit(&mut tx, b"a");
    tx.kick().unwrap();
    device.bogus_descriptor();
    device.receive(b"b");
    assert_eq!(rx.waiting(), 2);
    assert_eq!(receive(&mut rx, 8), [b"b"]);
    assert_eq!((tx.reclaim(), tx.in_flight(), rx.in_service()), (0, 1, RX_FRAMES));
}

#[derive(Clone, Debug)]
enum Step {
    Arrive,
    Receive(usize),
    Submit,
    Kick,
    Transmit(usize),
    Complete(usize),
    Reclaim,
    Synchronous(bool),
    Down(bool),
    RepeatCompletion,
    RepeatReceive,
    Bogus,
}

fn steps() -> impl Strategy<Value = Step> {
    prop_oneof![
        4 => Just(Step::Arrive),
        4 => (0..4usize).prop_map(Step::Receive),
        4 => Just(Step::Submit),
        3 => Just(Step::Kick),
        3 => (0..4usize).prop_map(Step::Transmit),
        3 => (0..4usize).prop_map(Step::Complete),
        3 => Just(Step::Reclaim),
        1 => any::<bool>().prop_map(Step::Synchronous),
        1 => any::<bool>().prop_map(Step::Down),
        2 => Just(Step::RepeatCompletion),
        2 => Just(Step::RepeatReceive),
        1 => Just(Step::Bogus),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 500,
        rng_seed: RngSeed::Fixed(15),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    /// Every frame holds its own serial number, which a second owner would overwrite or repeat.
    #[test]
    fn a_faulty_driver_makes_no_second_owner_and_loses_no_frame(steps in vec(steps(), 0..400)) {
        let (mut rx, mut tx, device) = small_queue();
        let mut arrived = VecDeque::new();
        let mut submitted = VecDeque::new();

        for (serial, step) in steps.into_iter().enumerate() {
            let serial = serial.to_be_bytes().to_vec();
            match step {
                Step::Arrive => arrived.extend(device.receive(&serial).then_some(serial)),
                Step::Receive(max) => {
                    let batch = rx.receive(max);
                    // The device runs while the batch is lent, and must not write over it.
                    arrived.extend(device.receive(&serial).then_some(serial));
                    for bytes in batch.iter() {
                        assert_eq!(*bytes, arrived.pop_front().unwrap());
                    }
                }
                Step::Submit => submitted.extend(submit(&mut tx, &serial).then_some(serial)),
                Step::Kick => _ = tx.kick(),
                Step::Transmit(max) => for bytes in device.transmit(max) {
                    assert_eq!(bytes, submitted.pop_front().unwrap());
                },
                Step::Complete(max) => _ = device.complete(max),
                Step::Reclaim => _ = tx.reclaim(),
                Step::Synchronous(on) => device.set_synchronous(on),
                Step::Down(down) => device.set_down(down),
                Step::RepeatCompletion => device.repeat_completion(),
                Step::RepeatReceive => device.repeat_receive(),
                Step::Bogus => device.bogus_descriptor(),
            }
            let (published, picked_up) = device.pending();
            assert!(tx.in_flight() >= tx.unkicked() + published + picked_up);
            assert_eq!(tx.pool().available() + tx.in_flight(), TX_FRAMES);
            assert_eq!(rx.in_service(), RX_FRAMES);
        }

        device.set_down(false);
        device.set_synchronous(true);
        tx.kick().unwrap();
        tx.reclaim();
        assert_eq!(submitted, device.transmit(usize::MAX));
        assert_eq!(tx.pool().available(), TX_FRAMES);

        assert_eq!(arrived, receive(&mut rx, RX_RING));
        let fill_up = || (0..99).take_while(|_| device.receive(b"x")).count();
        let first = fill_up();
        let _batch = rx.receive(RX_RING);
        assert_eq!(first + fill_up(), RX_FRAMES);
    }
}

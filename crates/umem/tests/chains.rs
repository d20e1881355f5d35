//! Packets that take several frames, on the simulated device and on a pair of queues.

use std::collections::VecDeque;

use proptest::{collection::vec, prelude::*, test_runner::RngSeed};
use qxdp_umem::{FrameError, Layout, LayoutError, Queue, Rx, SimulatedDevice, Tx};
use qxdp_wire::{Ecn, Flow, Template};

const CAPACITY: usize = 3840;
const LONGEST: usize = Layout::MAX_CHAIN_BYTES;
const TX_FRAMES: usize = 11;

fn layout(frame_size: u32) -> Layout {
    let mut layout = Layout::default();
    layout.frame_size = frame_size;
    layout.chains = true;
    layout.rx_ring = 8;
    layout.tx_ring = 8;
    layout.tx_frames = TX_FRAMES as u32;
    layout
}

fn queue() -> (Rx, Tx, SimulatedDevice) {
    let (Queue { rx, tx, .. }, device) = Queue::simulated(layout(4096)).unwrap();
    (rx, tx, device)
}

/// Its period is a prime, so that no misplaced part lines up with it.
fn pattern(len: usize, start: usize) -> Vec<u8> {
    (start..start + len).map(|index| (index % 251) as u8).collect()
}

fn packets(rx: &mut Rx, max: usize) -> Vec<Vec<u8>> {
    let packets = rx.receive(max).iter().map(|packet| packet.to_vec()).collect();
    assert_eq!(rx.in_service(), rx.total());
    packets
}

fn submit(tx: &mut Tx, packet: &[u8]) -> bool {
    let Some(mut chain) = tx.take(packet.len()) else { return false };
    tx.pool().copy(&mut chain, packet).unwrap();
    tx.submit(chain).map_err(|rejected| tx.put(rejected.frame).unwrap()).is_ok()
}

#[test]
fn a_chain_of_every_size_has_the_bytes_of_one_long_frame() {
    let contents = pattern(LONGEST, 0);
    let mut whole = [0; LONGEST];
    let v4 = Flow::new("192.0.2.1:1".parse().unwrap(), "192.0.2.2:2".parse().unwrap());
    let mut v6 = Flow::new("[2001:db8::1]:1".parse().unwrap(), "[2001:db8::2]:2".parse().unwrap());
    v6.vlan = Some(5);
    let mut unsummed = v4;
    unsummed.checksum = false;
    for (frame_size, flow) in [(4096, v4), (2048, v6), (4096, unsummed)] {
        let (mut near, mut far) = Queue::pair(layout(frame_size)).unwrap();
        let template = Template::new(&flow).unwrap();
        for len in 0..=LONGEST - template.header_len() {
            let payload = &contents[..len];
            let total = template.emit(&mut whole, payload, Ecn::Ect0).unwrap();
            for in_place in [false, true] {
                let mut chain = near.tx.take(total).unwrap();
                let pool = near.tx.pool();
                if in_place {
                    let fill = |body: &mut [u8]| body.copy_from_slice(payload);
                    pool.build_with(&mut chain, &template, len, Ecn::Ect0, fill).unwrap();
                } else {
                    pool.build(&mut chain, &template, payload, Ecn::Ect0).unwrap();
                }
                assert!(*pool.bytes(&chain).unwrap() == whole[..total], "{len}");
                near.tx.submit(chain).unwrap();
                near.tx.kick().unwrap();
                near.tx.reclaim();
                assert!(packets(&mut far.rx, 1) == [&whole[..total]], "{len}");
            }
        }
        assert_eq!(near.tx.pool().available(), TX_FRAMES);
    }
}

#[test]
fn a_chain_is_taken_and_submitted_whole_or_not_at_all() {
    let (_rx, mut tx, device) = queue();
    assert!(tx.take(3 * CAPACITY + 1).is_none());
    assert!(submit(&mut tx, &[1; 9000]) && submit(&mut tx, &[2; 9000]));

    let mut chain = tx.take(9000).unwrap();
    assert!(tx.take(9000).is_none());
    assert_eq!((chain.frames(), tx.pool().available()), (3, 2));
    assert_eq!(tx.pool().copy(&mut chain, &[3; LONGEST + 1]), Err(FrameError::TooLong));
    tx.pool().copy(&mut chain, &[3; 9000]).unwrap();
    assert!(*tx.pool().bytes(&chain).unwrap() == [3; 9000]);
    let rejected = tx.submit(chain).unwrap_err();
    assert_eq!((rejected.reason, tx.room()), (FrameError::RingFull, 2));

    // Only the frames that it uses need room, and the other goes back.
    let mut chain = rejected.frame;
    tx.pool().copy(&mut chain, &[4; 4000]).unwrap();
    tx.submit(chain).unwrap();
    assert_eq!((tx.room(), tx.pool().available()), (0, 3));
    tx.kick().unwrap();
    assert!(device.transmit(9) == [&[1; 9000][..], &[2; 9000], &[4; 4000]]);
}

#[test]
fn another_pool_cannot_touch_a_chain() {
    let (_, mut own, _) = queue();
    let (_, mut other, _) = queue();
    let mut chain = own.take(9000).unwrap();
    own.pool().copy(&mut chain, &[1; 9000]).unwrap();
    assert_eq!(other.pool().copy(&mut chain, &[2; 9000]), Err(FrameError::Foreign));
    assert_eq!(other.pool().bytes(&chain).unwrap_err(), FrameError::Foreign);
    let chain = other.submit(chain).unwrap_err().frame;
    own.put(other.put(chain).unwrap_err().frame).unwrap();
    assert_eq!([own.pool().available(), other.pool().available()], [TX_FRAMES; 2]);
}

#[test]
fn chains_need_a_layout_that_has_them_and_rings_that_hold_one() {
    let (mut plain, device) = Queue::simulated(Layout::default()).unwrap();
    assert!(plain.tx.take(1793).is_none() && !device.receive(&[0; 1793]));
    let mut small = layout(2048);
    small.tx_ring = 4;
    assert_eq!(small.check(), Err(LayoutError::Chain(6)));
}

#[test]
fn chains_share_one_buffer_unless_they_are_held_at_once() {
    let (mut rx, _tx, device) = queue();
    let sent = [pattern(9000, 1), pattern(64, 2), pattern(5000, 3)];
    assert!(sent.iter().all(|packet| device.receive(packet)));
    let batch = rx.receive(9);

    let addresses: Vec<_> = batch.iter().map(|packet| packet.as_ptr()).collect();
    assert_eq!(addresses[0], addresses[2]);

    let held: Vec<_> = batch.iter().collect();
    assert!(held.iter().map(|packet| &**packet).eq(&sent));
}

#[test]
fn a_chain_whose_end_is_late_waits_for_it() {
    let (mut rx, _tx, device) = queue();
    assert!(device.receive(b"before") && device.receive_part(b"ab", true));
    assert_eq!(packets(&mut rx, 9), [b"before"]);
    assert!(!rx.is_ready());
    assert!(device.receive_part(b"cd", true) && packets(&mut rx, 9).is_empty());
    assert!(device.receive_part(b"ef", false) && device.receive(b"after"));
    assert_eq!(packets(&mut rx, 1), [b"abcdef"]);
    assert_eq!(packets(&mut rx, 1), [b"after"]);
}

#[test]
fn a_damaged_or_endless_chain_is_one_empty_packet_and_keeps_no_frames() {
    let mut layout = layout(4096);
    layout.rx_ring = 32;
    let (Queue { mut rx, .. }, device) = Queue::simulated(layout).unwrap();
    for (parts, len) in [(3, CAPACITY), (1000, 1)] {
        for _ in 0..parts {
            // The device would run out of frames if the chain kept them.
            assert!(device.receive_part(&vec![7; len], true));
            assert!(packets(&mut rx, 9).is_empty());
        }
        assert!(device.receive_part(b"end", false) && device.receive(b"next"));
        assert_eq!(packets(&mut rx, 9), [&b""[..], b"next"]);
    }

    assert!(device.receive_part(b"ab", true));
    device.repeat_receive();
    assert!(device.receive_part(b"cd", false) && device.receive(b"next"));
    assert_eq!(packets(&mut rx, 9), [&b""[..], b"next"]);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    /// The device panics if a frame has two owners.
    #[test]
    fn any_schedule_keeps_every_packet_whole_and_in_order(
        steps in vec((0..7, 1..=LONGEST), 0..200),
    ) {
        let (mut rx, mut tx, device) = queue();
        let mut inbound = VecDeque::new();
        let mut outbound = VecDeque::new();
        for (index, (step, len)) in steps.into_iter().enumerate() {
            let packet = pattern(len, index);
            let count = len % 5;
            match step {
                0 if device.receive(&packet) => inbound.push_back(packet),
                1 => {
                    let expected: Vec<_> = inbound.drain(..count.min(inbound.len())).collect();
                    prop_assert!(packets(&mut rx, count) == expected);
                }
                2 if submit(&mut tx, &packet) => outbound.push_back(packet),
                3 => _ = tx.kick().unwrap(),
                4 => for sent in device.transmit(count) {
                    prop_assert!(Some(sent) == outbound.pop_front());
                },
                // Completions come frame by frame, so a chain comes back in pieces.
                5 => _ = (device.complete(count), tx.reclaim()),
                6 => device.repeat_completion(),
                _ => {}
            }
            prop_assert_eq!(tx.pool().available() + tx.in_flight(), TX_FRAMES);
        }
        tx.kick().unwrap();
        prop_assert!(outbound == device.transmit(usize::MAX));
    }
}

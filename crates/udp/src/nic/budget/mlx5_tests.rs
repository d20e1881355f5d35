//! The plan for zero-copy and the gate together, on rings that refill as mlx5 does.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    task::Waker,
};

use qxdp_engine::{Claim, GatedRx, Ingress, Recipient, Shard, ShardConfig, SocketEntry};
use qxdp_umem::{Layout, Queue, Tx};
use qxdp_wire::{Datagram, Ecn, Flow, Template, Verify};

use super::Limits;
use crate::{
    host::Offers,
    nic::{device::Device, program::Gate},
    options::Options,
};

fn send(tx: &mut Tx, port: u16, payload: &[u8]) {
    let flow = Flow::new(([192, 0, 2, 2], 9).into(), ([192, 0, 2, 1], port).into());
    let template = Template::new(&flow).unwrap();
    let mut frame = tx.take(template.header_len() + payload.len()).unwrap();
    tx.pool().build(&mut frame, &template, payload, Ecn::NotEct).unwrap();
    tx.submit(frame).unwrap();
    tx.kick().unwrap();
    tx.reclaim();
}

/// A queue of an mlx5 with a ring of 1,024, which gets our port 1 and passes the rest on.
struct Mlx5 {
    tx: Tx,
    ingress: Ingress,
    passed: Arc<AtomicUsize>,
}

impl Mlx5 {
    fn new(layout: Layout) -> Self {
        let gate = Gate::detached();
        let passed = Arc::new(AtomicUsize::new(0));
        let shared = gate.clone();
        let count = passed.clone();
        let program = move |frame: &[u8]| {
            let ours = Datagram::parse(frame, Verify::All).unwrap().destination.port() == 1;
            count.fetch_add((!ours).into(), Ordering::Relaxed);
            ours && shared.pass(frame.len())
        };
        let (near, far) = Queue::pair_through_mlx5(layout, 1024, program).unwrap();
        let rx = GatedRx::new(far.rx, gate, layout.rx_ring);
        let mut ingress = Shard::new(&ShardConfig::default()).ingress;
        ingress.add_queue(qxdp_engine::RxQueue {
            nic: 0,
            number: 0,
            device: 0,
            is_virtual: false,
            rx,
        });
        let recipient = Recipient { socket: 0, home: 0 };
        let claim = Claim::new(([0; 4], 1).into());
        ingress.join(&SocketEntry::new(recipient, claim), Waker::noop());
        Self { tx: near.tx, ingress, passed }
    }

    /// Reads all that waits, and returns how much that was.
    fn read(&mut self) -> usize {
        self.ingress.receive(0, usize::MAX, &mut |_| {}).delivered
    }
}

#[test]
fn mlx5_never_stops_receiving_whatever_the_queue_count_the_mix_and_the_reader() {
    let mut random = fastrand::Rng::with_seed(5);
    for (queues, budget) in [(1, None), (16, None), (64, None), (16, Some(73 << 20))] {
        let device = Device {
            driver: Some("mlx5_core".into()),
            mtu: 1500,
            rx_queues: queues,
            tx_queues: queues,
            rx_descriptors: Some(1024),
            offers: Some(Offers {
                native: true,
                zero_copy: true,
                frags: true,
                zero_copy_chain: 1,
                tx_checksum: true,
            }),
            ..Device::default()
        };
        let options = Options { memory_budget: budget, ..Options::new("eth0") };
        let layout = device.zero_copy_plan(&options, Limits::default()).unwrap().layout(0);
        let mut nic = Mlx5::new(layout);
        let mut others = 0;
        for _ in 0..40 {
            let our_share = *random.choice(&[0.0, 0.05, 0.5, 1.0]).unwrap();
            let reads = random.bool();
            nic.read();
            for _ in 0..random.usize(1..3000) {
                let ours = random.f64() < our_share;
                send(&mut nic.tx, if ours { 1 } else { 2 }, b"x");
                others += usize::from(!ours);
                assert!(!reads || nic.read() == usize::from(ours), "ours was lost: {layout:?}");
            }
            assert_eq!(
                nic.passed.load(Ordering::Relaxed),
                others,
                "the host's was lost: {layout:?}"
            );
        }
    }
}

#[test]
fn mlx5_stops_for_good_with_fewer_frames_than_its_ring() {
    let mut nic = Mlx5::new(Layout::default());
    for _ in 0..5000 {
        send(&mut nic.tx, 2, b"x");
        nic.read();
    }
    assert_eq!(nic.passed.load(Ordering::Relaxed), 512);
}

//! What the unit tests share: a shard on a simulated device, and wakers that count.

use std::{
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    task::{Wake, Waker},
};

use qxdp_umem::{Layout, Queue, SimulatedDevice};
use qxdp_wire::{Flow, Template};

use crate::{Counters, Gate, GatedRx, Nanos, Neighbour, NextHop, NicId, Route, Shard, ShardConfig};

pub(crate) const GATEWAY: NextHop =
    NextHop { device: 7, address: std::net::Ipv4Addr::new(192, 0, 2, 254).to_ipv6_mapped() };
pub(crate) const FRESH: Option<Neighbour> = Some(Neighbour { mac: [2; 6], stale: false });

struct Open;

impl Gate for Open {
    fn set_limit(&self, _: u64) {}

    fn redirected(&self) -> u64 {
        0
    }
}

/// A shard on NIC 0.
pub(crate) fn shard(
    layout: Layout,
    config: ShardConfig,
) -> (Shard, SimulatedDevice, Arc<Counters>) {
    let counters = config.counters.clone();
    let mut shard = Shard::new(&ShardConfig { batch_size: 64, ..config });
    let device = add_nic(&mut shard, 0, layout);
    (shard, device, counters)
}

/// Its frames come by device 7, or the one that is `nic` higher.
pub(crate) fn add_nic(shard: &mut Shard, nic: NicId, layout: Layout) -> SimulatedDevice {
    let (queue, device) = Queue::simulated(layout).unwrap();
    let rx = GatedRx::new(queue.rx, Open, layout.rx_ring);
    shard.ingress.add_queue(crate::RxQueue {
        nic,
        number: 0,
        device: 7 + nic,
        is_virtual: false,
        rx,
    });
    shard.egress.add_ring(nic, String::new(), queue.tx);
    device
}

pub(crate) fn address(text: &str) -> SocketAddr {
    text.parse().unwrap()
}

/// A route by [`GATEWAY`], which `hop_limit` tells from others.
pub(crate) fn route(hop_limit: u8) -> Route {
    let mut flow = Flow::new(address("192.0.2.1:1"), address("192.0.2.2:2"));
    flow.hop_limit = hop_limit;
    let gateway = GATEWAY.address.to_canonical();
    Route {
        template: Template::new(&flow).unwrap(),
        max_payload: 1472,
        device: GATEWAY.device,
        exit: 0,
        gateway: Some(gateway),
        kernel: crate::KernelSend::Unknown,
        needs_lease: false,
        longest_idle: Nanos::MAX,
    }
}

#[derive(Default)]
pub(crate) struct Wakes(AtomicUsize);

impl Wakes {
    pub(crate) fn new() -> (Arc<Self>, Waker) {
        let wakes = Arc::<Self>::default();
        (wakes.clone(), wakes.into())
    }

    /// The wake-ups since the last call.
    pub(crate) fn take(&self) -> usize {
        self.0.swap(0, Ordering::Relaxed)
    }
}

impl Wake for Wakes {
    fn wake(self: Arc<Self>) {
        self.0.fetch_add(1, Ordering::Relaxed);
    }
}

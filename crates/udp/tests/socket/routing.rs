//! Under random routing tables, our socket must put on the wire what a kernel socket does.

use std::{
    collections::HashSet,
    net::{self, SocketAddr},
    time::{Duration, Instant},
};

use fastrand::Rng;
use qxdp_lab::Lab;
use qxdp_udp::{Interface, UdpSocket};
use tokio::time::sleep;

use crate::{
    capture::{Capture, Headers},
    rig::{catch_up, open, patiently, shared_socket},
    tables::{Family, MARK, PEER_PORTS, Tables},
};

const SEEDS: u64 = 2;
const ROUNDS: usize = 8;
const NEW_PEERS: usize = 400;
const OLD_PEERS: usize = 60;

#[tokio::test]
#[ignore = "needs root"]
async fn ipv4_is_routed_as_by_the_kernel_under_random_tables() {
    compare(Family::V4, ["0.0.0.0:7000", "[::]:7001", "192.0.2.9:7002"]).await;
}

#[tokio::test]
#[ignore = "needs root"]
async fn ipv6_is_routed_as_by_the_kernel_under_random_tables() {
    compare(Family::V6, ["[::]:7000", "[::]:7001", "[2001:db8::9]:7002"]).await;
}

async fn compare(family: Family, addresses: [&str; 3]) {
    let mut first = Share::default();
    let mut later = Share::default();
    let mut kinds = HashSet::new();
    for seed in 0..SEEDS {
        let lab = Lab::pair();
        let mut rng = Rng::with_seed(seed);
        let mut tables = Tables::new(&lab, family, seed);
        let mut comparison = Comparison::new(&lab, addresses);
        let mut known = HashSet::new();
        let mut old = Vec::new();
        for round in 0..ROUNDS {
            let peers = std::iter::repeat_with(|| tables.peer()).filter(|&ip| known.insert(ip));
            let flow = |ip| Flow {
                socket: rng.usize(..addresses.len()),
                peer: SocketAddr::new(ip, rng.u16(PEER_PORTS)),
                len: rng.choice([32, 32, 1400]).unwrap(),
            };
            let new: Vec<_> = peers.take(NEW_PEERS).map(flow).collect();
            // Flows from earlier rounds show whether an answer outlives the change that voids it.
            rng.shuffle(&mut old);
            let again = [&new[..], &old[..old.len().min(OLD_PEERS)]].concat();
            tables.change(again.iter().map(|flow| flow.peer.ip()));
            catch_up(&comparison.nic);

            for (flows, share) in [(&new, &mut first), (&again, &mut later)] {
                for (flow, ours, kernels) in comparison.send(flows, share).await {
                    assert!(
                        ours == kernels,
                        "seed {seed}, round {round}, {flow:?} from {}:\n\
                         ours     {ours:?}\nkernel's {kernels:?}\n{}",
                        addresses[flow.socket],
                        tables.describe()
                    );
                    kinds.insert(comparison.kind(&kernels));
                }
            }
            old.extend(new);
        }
    }
    for kind in ["error", "other device", "fragments", "whole"] {
        assert!(kinds.contains(kind), "the tables are one-sided: only {kinds:?}");
    }
    assert!(later.fast * 2 > later.eligible, "later datagrams: {later:?}");
    assert!(first.fast * 4 > first.eligible, "first datagrams: {first:?}, later ones: {later:?}");
}

#[derive(Clone, Copy, Debug)]
struct Flow {
    socket: usize,
    peer: SocketAddr,
    len: usize,
}

/// The frame that a send led to, if any, or its errno.
type Outcome = Result<Option<Headers>, Option<i32>>;

#[derive(Debug, Default)]
struct Share {
    /// Datagrams that the kernel sent whole by `eth0`.
    eligible: u64,
    fast: u64,
}

struct Comparison {
    /// Each of ours has a kernel socket with the same address, port and options.
    sockets: [(UdpSocket, net::UdpSocket); 3],
    nic: Interface,
    capture: Capture,
    eth0_mac: String,
}

impl Comparison {
    fn new(lab: &Lab, addresses: [&str; 3]) -> Self {
        let nic = open(&lab.server);
        let sockets = std::array::from_fn(|index| {
            let [ours, oracle] = [(); 2].map(|()| {
                shared_socket(&lab.server, addresses[index], |socket| {
                    socket.set_reuse_address(true)?;
                    socket.set_mark(if index == 1 { MARK } else { 0 })
                })
            });
            (lab.server.within(|| nic.adopt(ours)).unwrap(), oracle)
        });
        let eth0_mac = lab.server.run("cat /sys/class/net/eth0/address").trim().into();
        Self { sockets, nic, capture: Capture::new(&lab.client), eth0_mac }
    }

    /// Sends one datagram of each flow from both sockets. Our outcome comes before the kernel's.
    async fn send(&mut self, flows: &[Flow], share: &mut Share) -> Vec<(Flow, Outcome, Outcome)> {
        let before = self.nic.stats().tx_xdp_packets;
        let mut sends = Vec::new();
        for (index, flow) in flows.iter().enumerate() {
            let (socket, oracle) = &self.sockets[flow.socket];
            let (number, payload) = self.capture.payload(flow.len);
            let ours = patiently(socket.send_to(&payload, flow.peer)).await.map(|_| number);
            let (number, payload) = self.capture.payload(flow.len);
            sends.push((*flow, ours, oracle.send_to(&payload, flow.peer).map(|_| number)));
            if index % 4 == 0 {
                sleep(Duration::from_millis(1)).await;
            }
        }
        let sent = Instant::now();
        let mut outcomes = Vec::new();
        for (flow, ours, kernels) in sends {
            let mut outcome = async |send: std::io::Result<u32>| match send {
                Ok(number) => Ok(self.capture.headers(number, sent).await),
                Err(error) => Err(error.raw_os_error()),
            };
            let ours = outcome(ours).await;
            let kernels = outcome(kernels).await;
            share.eligible += u64::from(self.kind(&kernels) == "whole");
            outcomes.push((flow, ours, kernels));
        }
        share.fast += self.nic.stats().tx_xdp_packets - before;
        outcomes
    }

    fn kind(&self, outcome: &Outcome) -> &'static str {
        match outcome {
            Err(_) => "error",
            Ok(None) => "lost",
            Ok(Some(headers)) if headers.source_mac != self.eth0_mac => "other device",
            Ok(Some(headers)) if headers.fragmented => "fragments",
            Ok(Some(_)) => "whole",
        }
    }
}

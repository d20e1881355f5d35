//! Checking that traffic takes AF_XDP, in each direction and with no packet excused.

use std::time::{Duration, Instant};

use qxdp_lab::Host;
use qxdp_udp::{Builder, Interface, Stats};

use super::{Connection, exchange, is_source_settled, patiently};

/// A flow renews its lease when the lease is this old.
const LEASE_TIME: Duration = Duration::from_millis(1700);
/// A renewal is one transmit, which has at most this many datagrams.
const RENEWAL_PACKETS: u64 = qxdp_udp::Transmit::MAX_SEGMENTS as u64;

/// Opens an interface on a host whose neighbours never go stale.
///
/// A stale neighbour would send one transmit through the kernel, at a time that no test can foresee.
pub(crate) fn open(host: &Host, builder: Builder) -> Interface {
    host.run("echo 3600000 | tee /proc/sys/net/ipv[46]/neigh/*/base_reachable_time_ms");
    host.within(|| builder.open()).unwrap()
}

/// Uses a connection until a whole exchange has taken AF_XDP on each of `nics`, and starts to count.
///
/// A new path uses the kernel until the control thread has had a core and an answer, and so does
/// a path after each change to the host that the interface has yet to apply. A transmit that names
/// its source address has another path than one that does not.
pub(crate) async fn warm_up<'a>(nics: &[&'a Interface], connection: &Connection) -> Traffic<'a> {
    #[cfg(all(target_os = "linux", not(quinn_xdp_kernel_only)))]
    for nic in nics {
        assert!(qxdp_udp::internal::probe::catch_up(nic), "an interface's threads did not answer");
    }
    patiently(async {
        loop {
            let is_last_path = is_source_settled(connection);
            let round = Traffic::from_now(nics);
            exchange(connection, 4000).await;
            if is_last_path && round.directions().iter().all(Packets::is_fast) {
                return Traffic::from_now(nics);
            }
        }
    })
    .await
}

/// After a warm-up, moves `len` bytes each way, all of which must take AF_XDP on each of `nics`.
pub(crate) async fn exchange_fast(nics: &[&Interface], connection: &Connection, len: usize) {
    let traffic = warm_up(nics, connection).await;
    exchange(connection, len).await;
    traffic.assert_fast();
}

/// What some interfaces have carried since a point in time.
#[must_use]
pub(crate) struct Traffic<'a> {
    before: Vec<(&'a Interface, Stats)>,
    started: Instant,
}

impl<'a> Traffic<'a> {
    fn from_now(nics: &[&'a Interface]) -> Self {
        Self {
            before: nics.iter().map(|&nic| (nic, nic.stats())).collect(),
            started: Instant::now(),
        }
    }

    /// Each interface has sent and received on AF_XDP, and no packet has taken the kernel.
    #[track_caller]
    pub(crate) fn assert_fast(&self) {
        let directions = self.directions();
        assert!(directions.iter().all(Packets::is_fast), "{directions:#?}");
    }

    /// Like [`assert_fast`](Self::assert_fast), for one flow that must renew its leases in the kernel.
    #[track_caller]
    pub(crate) fn assert_fast_between_renewals(&self) {
        let renewals = 1 + self.started.elapsed().div_duration_f64(LEASE_TIME) as u64;
        for packets in self.directions() {
            assert!(
                packets.kernel <= renewals * RENEWAL_PACKETS,
                "{renewals} renewals: {packets:?}"
            );
            assert!(packets.xdp > 10 * packets.kernel, "{packets:?}");
        }
    }

    fn directions(&self) -> Vec<Packets> {
        let mut directions = Vec::new();
        for (nic, before) in &self.before {
            let now = nic.stats();
            assert_eq!(now.frames_lost, 0, "{now:?}");
            directions.push(Packets {
                direction: "received",
                xdp: now.rx_xdp_packets - before.rx_xdp_packets,
                kernel: now.rx_kernel_packets - before.rx_kernel_packets,
            });
            directions.push(Packets {
                direction: "sent",
                xdp: now.tx_xdp_packets - before.tx_xdp_packets,
                kernel: now.tx_kernel_packets - before.tx_kernel_packets,
            });
        }
        directions
    }
}

/// The packets of one interface in one direction.
#[derive(Debug)]
struct Packets {
    direction: &'static str,
    xdp: u64,
    kernel: u64,
}

impl Packets {
    fn is_fast(&self) -> bool {
        self.xdp > 0 && self.kernel == 0
    }
}

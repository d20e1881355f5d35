//! Bulk that leaves through the kernel, in trains.

use qxdp_lab::Lab;
use qxdp_udp::{Builder, Stats, XdpMode};

use crate::library::{path_stats, quic::Connection};
use crate::support::{Download, End, MIB, V4, answer, auto, eth0, warm_up};

/// A server, and a client on AF_XDP or a kernel socket.
struct Pair {
    server: End,
    _client: End,
    accepted: Connection,
    connection: Connection,
}

impl Pair {
    async fn new(lab: &Lab, server: Builder) -> Self {
        let server = End::listener(&lab.server, server);
        // The client's buffer holds all that flow control lets the server send, so it drops nothing.
        let client = End::client(&lab.client, eth0().mode(XdpMode::Off));
        let accept = async { server.endpoint.accept().await.unwrap().await.unwrap() };
        let (accepted, connection) = tokio::join!(accept, client.connect(V4));
        tokio::spawn(answer(accepted.clone()));
        Self { server, _client: client, accepted, connection }
    }

    /// Returns the server's counters from before and after a download.
    async fn download(&self, len: usize) -> [Stats; 2] {
        let before = self.server.nic.stats();
        assert_eq!(Download::start(&self.connection, len).await.finish().await, len);
        [before, self.server.nic.stats()]
    }

    /// Makes small requests until ten in a row have been answered on AF_XDP alone.
    async fn return_to_rings(&self) {
        for _ in 0..10 {
            _ = warm_up(&[&self.server.nic], &self.connection).await;
        }
    }
}

/// A veth keeps packets in order only while one core receives them all, as a NIC's queue does.
fn lab_in_order() -> Lab {
    let lab = Lab::pair();
    lab.client.run("echo 1 > /sys/class/net/eth0/queues/rx-0/rps_cpus");
    lab
}

async fn switch_back_and_forth() {
    let lab = lab_in_order();
    let pair = Pair::new(&lab, auto()).await;
    for _ in 0..5 {
        pair.return_to_rings().await;
        let [before, after] = pair.download(8 * MIB).await;
        assert!(after.tx_chosen_kernel_packets > before.tx_chosen_kernel_packets, "{after:?}");
        assert!(after.tx_trains > before.tx_trains, "{after:?}");
        assert_eq!(after.rx_kernel_packets, before.rx_kernel_packets);
        let fell_back = |stats: Stats| stats.tx_kernel_packets - stats.tx_chosen_kernel_packets;
        pair.return_to_rings().await;
        assert_eq!(fell_back(pair.server.nic.stats()), fell_back(before));
    }
    let stats = pair.server.nic.stats();
    assert!((10..=40).contains(&stats.tx_path_switches), "{stats:?}");
    assert!(stats.train_share() > 0.5 && stats.fallback_share() < 0.01, "{stats:?}");
    assert_eq!(path_stats(&pair.accepted).lost_packets, 0);
    assert_eq!(pair.server.nic.kernel_reason(), None);
}

#[tokio::test]
#[ignore = "needs root"]
async fn bulk_takes_trains_and_requests_return_to_the_rings_with_no_loss() {
    switch_back_and_forth().await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs root"]
async fn paths_switch_with_no_loss_on_several_threads() {
    switch_back_and_forth().await;
}

#[tokio::test]
#[ignore = "needs root"]
async fn a_mode_that_is_named_keeps_bulk_on_its_rings() {
    let lab = lab_in_order();
    let pair = Pair::new(&lab, auto().mode(XdpMode::Native)).await;
    let traffic = warm_up(&[&pair.server.nic], &pair.connection).await;
    pair.download(8 * MIB).await;
    traffic.assert_fast();
}

/// Linux 6.1 refuses GSO on such a device, so a train would take a call for each datagram.
#[tokio::test]
#[ignore = "needs root"]
async fn a_device_without_checksum_offload_keeps_bulk_on_its_rings() {
    let lab = lab_in_order();
    lab.server.run("ethtool -K eth0 tx off");
    let pair = Pair::new(&lab, auto()).await;
    let traffic = warm_up(&[&pair.server.nic], &pair.connection).await;
    pair.download(8 * MIB).await;
    traffic.assert_fast();
}

#[tokio::test]
#[ignore = "needs root"]
async fn a_kernel_socket_joins_transmits_into_trains() {
    let lab = lab_in_order();
    let pair = Pair::new(&lab, auto().mode(XdpMode::Off)).await;
    let [_, stats] = pair.download(16 * MIB).await;
    assert!(stats.tx_trains > 0 && stats.tx_chosen_kernel_packets == 0, "{stats:?}");
    let calls = lab.server.udp_counter("OutDatagrams").unwrap();
    // The library gives the socket at most ten datagrams at a time.
    assert!(stats.tx_kernel_packets > 15 * calls, "{calls} calls: {stats:?}");
    assert_eq!(path_stats(&pair.accepted).lost_packets, 0);
}

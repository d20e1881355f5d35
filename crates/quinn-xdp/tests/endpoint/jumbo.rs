//! MTU discovery with `JumboPreset`, on a jumbo link and behind a narrower hop.

use quinn_xdp::{JumboPreset, XdpMode};
use qxdp_lab::Lab;

use crate::jumbo_ends::grow_to;
use crate::support::{
    Download, End, MIB, V4, V6, eth0, exchange, exchange_fast, patiently, warm_up,
};

fn raise_mtu(lab: &Lab, mtu: u16) {
    for host in [&lab.server, &lab.client] {
        host.run(&format!("ip link set eth0 mtu {mtu}"));
    }
}

#[tokio::test]
#[ignore = "needs root"]
async fn packets_grow_to_the_links_mtu_on_af_xdp_and_on_a_kernel_socket() {
    for mode in [XdpMode::Native, XdpMode::Off] {
        let lab = Lab::pair();
        raise_mtu(&lab, 9000);
        let server = End::jumbo(&lab.server, eth0());
        let client = End::jumbo(&lab.client, eth0().mode(mode));
        for address in [V4, V6] {
            let connection = client.connect(address).await;
            grow_to(&connection, 8952).await;
            let traffic = warm_up(&[&server.nic], &connection).await;
            let before = server.nic.stats();
            exchange(&connection, 16 * MIB).await;
            traffic.assert_fast();
            let after = server.nic.stats();
            // Acknowledgements are among them. Packets of one frame would be over 4,300.
            let sent = after.tx_xdp_packets - before.tx_xdp_packets;
            let received = after.rx_xdp_packets - before.rx_xdp_packets;
            assert!(sent < 3500 && received < 3500, "{sent} sent and {received} received");
            assert_eq!(connection.stats().path.current_mtu, 8952);
        }
    }
}

/// Both ends have an MTU of 9,000. The router drops what is over `hop` and sends no ICMP for it.
fn behind_hop(hop: u16) -> Lab {
    let lab = Lab::routed();
    raise_mtu(&lab, 9000);
    lab.send_packets_singly().unwrap();
    lab.router().run(&format!(
        "ip link set to-server mtu 9000; ip link set to-client mtu 9000; \
         nft 'table inet hop {{ chain forward {{ type filter hook forward priority 0; \
         meta length > {hop} drop; }}; }}'"
    ));
    lab
}

#[tokio::test]
#[ignore = "needs root"]
async fn behind_a_narrower_hop_packets_grow_as_large_as_by_default() {
    // A tunnel's 1,400 bytes show that nothing relies on 1,500.
    for (hop, size, lost_probes) in [(1500, 1452, 12), (1400, 1331, 15)] {
        let lab = behind_hop(hop);
        let server = End::jumbo(&lab.server, eth0());
        let client = End::jumbo(&lab.client, eth0());
        for address in [V4, V6] {
            let connection = client.connect(address).await;
            grow_to(&connection, size).await;
            let path = connection.stats().path;
            // The search goes on upwards, and may have lost a few more by now.
            assert!(path.lost_plpmtud_probes <= lost_probes + 2, "{path:?}");
            assert_eq!(path.black_holes_detected, 0, "{path:?}");
            exchange_fast(&[&server.nic], &connection, 4 * MIB).await;
            assert!((size..=hop - 28).contains(&connection.stats().path.current_mtu));
        }
    }
}

#[tokio::test]
#[ignore = "needs root"]
async fn a_download_that_never_pauses_finds_the_size_of_a_narrower_hop_too() {
    let lab = behind_hop(1500);
    let server = End::jumbo(&lab.server, eth0());
    let client = End::jumbo(&lab.client, eth0());
    // A warm-up on the same connection would give the search its pauses.
    let traffic = warm_up(&[&server.nic], &client.connect(V6).await).await;
    // The search takes 13 round trips, and behind a slow reader each is a window of 8 MiB.
    let mut download = Download::start(&client.connect(V6).await, 256 * MIB).await;
    for _ in 0..128 {
        let before = client.nic.stats();
        download.advance(2 * MIB).await;
        let after = client.nic.stats();
        let packets = after.rx_xdp_packets - before.rx_xdp_packets;
        if after.rx_xdp_bytes - before.rx_xdp_bytes > 1400 * packets {
            return traffic.assert_fast();
        }
    }
    panic!("the packets never grew");
}

#[tokio::test]
#[ignore = "needs root"]
async fn a_peer_behind_a_hop_that_the_kernel_has_heard_of_is_not_searched_again() {
    let lab = Lab::routed();
    raise_mtu(&lab, 9000);
    lab.send_packets_singly().unwrap();
    lab.router().run("ip link set to-server mtu 9000");
    let server = End::jumbo(&lab.server, eth0());
    let client = End::jumbo(&lab.client, eth0());
    for (address, peer) in [(V4, "::ffff:198.51.100.2"), (V6, "2001:db8:1::2")] {
        let preset = JumboPreset::of(&server.nic);
        let peer = peer.parse().unwrap();
        let suits = || lab.server.within(|| preset.suits(Some(address.ip()), peer));
        assert!(suits());
        let connection = client.connect(address).await;
        patiently(async {
            while suits() {
                exchange(&connection, 1).await;
            }
        })
        .await;
    }
}

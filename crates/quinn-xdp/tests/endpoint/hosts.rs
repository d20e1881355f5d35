//! Hosts that are not set up as a lab is: jumbo links, NAT, firewalls and sysctls.

use std::{net::SocketAddr, time::Duration};

use quinn::Endpoint;
use quinn_xdp::{Datapath, XdpMode};
use qxdp_lab::Lab;
use tokio::time::timeout;

use crate::support::{
    End, MIB, V4, V6, both, client_config, connect, eth0, exchange, exchange_fast, serve,
    server_config, stock_client, warm_up,
};

#[tokio::test]
#[ignore = "needs root"]
async fn a_jumbo_link_carries_quic_natively() {
    let lab = Lab::pair();
    for host in [&lab.server, &lab.client] {
        host.run("ip link set eth0 mtu 9000");
    }
    let (server, client) = both(&lab);
    for address in [V4, V6] {
        exchange_fast(&[&server.nic, &client.nic], &client.connect(address).await, 8 * MIB).await;
    }
    for end in [server, client] {
        assert_eq!(end.nic.datapath(), Datapath::Native);
    }
}

#[tokio::test]
#[ignore = "needs root"]
async fn a_transfer_through_dnat_ends_beside_one_on_the_fast_path() {
    let lab = Lab::pair();
    lab.server.run("nft 'table ip nat { chain in { type nat hook prerouting priority 0; udp dport 443 dnat to 192.0.2.1:4433; }; }'");
    let server = End::server(&lab.server, eth0());
    exchange(&connect(&stock_client(&lab.client), SocketAddr::new(V4.ip(), 443)).await, MIB).await;
    assert_eq!(server.nic.stats().xdp_share(), 0.0);
    let client = End::client(&lab.client, eth0());
    let connection = client.connect(V4).await;
    let traffic = warm_up(&[&server.nic], &connection).await;
    exchange(&connection, 32 * MIB).await;
    traffic.assert_fast_between_renewals();
}

#[tokio::test]
#[ignore = "needs root"]
async fn a_default_drop_firewall_costs_a_handshake_no_packet() {
    let lab = Lab::pair();
    lab.server.run(
        "nft 'table ip wall {
            chain in { type filter hook input priority 0; policy drop; udp dport 4433 accept; }
            chain out { type filter hook output priority 0; policy drop; ct state established accept; }
        }'",
    );
    let server = End::server(&lab.server, eth0());
    for _ in 0..10 {
        let connection = connect(&stock_client(&lab.client), V4).await;
        assert_eq!(
            (connection.stats().path.lost_packets, server.nic.stats().tx_dropped_other),
            (0, 0)
        );
    }
    let client = End::client(&lab.client, eth0());
    let connection = client.connect(V4).await;
    let traffic = warm_up(&[&server.nic], &connection).await;
    exchange(&connection, 16 * MIB).await;
    traffic.assert_fast_between_renewals();
}

#[tokio::test]
#[ignore = "needs root"]
async fn under_bindv6only_our_endpoints_reach_what_quinns_own_do() {
    let any = |port| SocketAddr::new("::".parse().unwrap(), port);
    for mode in [XdpMode::Native, XdpMode::Off] {
        let lab = Lab::pair();
        let _peer = End::server(&lab.server, eth0());
        let dialler = stock_client(&lab.server);
        lab.client.run("echo 1 > /proc/sys/net/ipv6/bindv6only");
        let ours = End::client(&lab.client, eth0().mode(mode));
        for client in [&stock_client(&lab.client), &ours.endpoint] {
            exchange(&connect(client, V4).await, 4 * MIB).await;
        }
        if mode == XdpMode::Native {
            exchange_fast(&[&ours.nic], &ours.connect(V4).await, 4 * MIB).await;
        }

        let servers = lab.client.within(|| {
            [
                Endpoint::server(server_config(), any(1)),
                quinn_xdp::server(&ours.nic, server_config(), any(2)),
            ]
        });
        for (server, port) in servers.into_iter().zip(1..) {
            tokio::spawn(serve(server.unwrap()));
            connect(&dialler, SocketAddr::new("2001:db8::2".parse().unwrap(), port)).await;
            let over_v4 =
                dialler.connect_with(client_config(), ([192, 0, 2, 2], port).into(), "localhost");
            assert!(timeout(Duration::from_millis(500), over_v4.unwrap()).await.is_err());
        }
    }
}

#[tokio::test]
#[ignore = "needs root"]
async fn an_interface_that_fell_back_still_counts_and_knows_its_link() {
    let lab = Lab::pair();
    let _occupant = lab.server.within(|| eth0().open()).unwrap();
    let server = End::server(&lab.server, eth0().fallback(true));
    assert!(server.nic.kernel_reason().unwrap().contains("already runs the XDP program"));
    let connection = connect(&stock_client(&lab.client), V4).await;
    exchange(&connection, MIB).await;

    let stats = server.nic.stats();
    let peer = connection.stats();
    assert!(stats.rx_kernel_bytes > MIB as u64 && stats.tx_kernel_bytes > MIB as u64, "{stats:?}");
    assert!((700..=peer.udp_tx.datagrams).contains(&stats.rx_kernel_packets), "{stats:?}");
    assert!(stats.tx_kernel_packets >= peer.udp_rx.datagrams && stats.link_up == 1, "{stats:?}");
    lab.server.run("ip link set eth0 down");
    assert_eq!(server.nic.stats().link_up, 0);
}

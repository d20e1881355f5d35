//! Routes, firewalls and translations, which still come from the kernel.

use std::net::SocketAddr;

use qxdp_lab::Lab;

use crate::rig::{MIB, Rig, V4, V6, exchange, warm_up};

#[tokio::test]
#[ignore = "needs root"]
async fn loopback_and_other_devices_are_served_through_the_kernel() {
    let rig = Rig::new(Lab::pair());
    let Lab { server, client, .. } = &rig.lab;
    server.connect("eth1", client, "eth1", 1).unwrap();
    server.configure("eth1", &["198.51.100.1/24"]).unwrap();
    client.configure("eth1", &["198.51.100.2/24"]).unwrap();
    rig.lab.wait_for_carrier().unwrap();
    for (host, address) in [
        (server, "127.0.0.1:8080"),
        (server, "[::1]:8080"),
        (server, "192.0.2.1:8080"),
        (client, "198.51.100.1:8080"),
    ] {
        let (ours, theirs) = rig.connect_from(host, address.parse().unwrap()).await;
        exchange(ours, theirs, 2 * MIB).await;
    }
    assert_eq!(rig.nic.stats().tx_xdp_packets, 0);
}

#[tokio::test]
#[ignore = "needs root"]
async fn a_smaller_mtu_on_the_path_is_learnt() {
    let rig = Rig::new(Lab::routed());
    rig.lab.router().run(
        "ip route replace 198.51.100.0/24 dev to-client mtu lock 1300
         ip route add 2001:db8:1::2 dev to-client mtu lock 1300",
    );
    for address in [V4, V6] {
        let (ours, theirs) = rig.connect(address).await;
        exchange(ours, theirs, 4 * MIB).await;
    }
    let router = rig.lab.router();
    assert!(router.kernel_counter("IpFragFails") > 0);
    assert!(router.kernel_counter("Icmp6OutPktTooBigs") > 0);

    // ICMP has had the paths looked up again. Once the MTU is known, they keep to AF_XDP.
    for address in [V4, V6] {
        let (mut ours, mut theirs) = rig.connect(address).await;
        let warm = warm_up(&rig.nic, &mut ours, &mut theirs).await;
        exchange(ours, theirs, MIB).await;
        rig.assert_fast_since(&warm);
    }
}

#[tokio::test]
#[ignore = "needs root"]
async fn a_redirected_port_is_answered_from_the_port_that_was_dialled() {
    let lab = Lab::pair();
    lab.server.run(
        "nft 'add table inet nat
         add chain inet nat in { type nat hook prerouting priority dstnat; }
         add rule inet nat in tcp dport 80 redirect to :8080'",
    );
    let rig = Rig::new(lab);
    for address in [V4, V6] {
        let (ours, theirs) = rig.connect(SocketAddr::new(address.ip(), 80)).await;
        exchange(ours, theirs, 2 * MIB).await;
    }
    assert_eq!(rig.nic.stats().tx_xdp_packets, 0);
}

#[tokio::test]
#[ignore = "needs root"]
async fn only_a_stateful_rule_that_could_match_our_segments_sends_them_through_the_kernel() {
    for (protocol, is_fast) in [("udp", true), ("tcp", false)] {
        let lab = Lab::pair();
        lab.server.run(&format!(
            "nft 'add table inet filter
             add chain inet filter out {{ type filter hook output priority filter; }}
             add rule inet filter out {protocol} sport 8080 ct state != established drop'"
        ));
        let rig = Rig::new(lab);
        let warm = if is_fast { Some(rig.warm_up(&[V4]).await) } else { None };
        let (ours, theirs) = rig.connect(V4).await;
        exchange(ours, theirs, 2 * MIB).await;
        if let Some(warm) = warm {
            rig.assert_fast_since(&warm);
        } else {
            let stats = rig.nic.stats();
            assert_eq!((stats.rx_xdp_packets, stats.tx_xdp_packets), (0, 0));
        }
    }
}

#[tokio::test]
#[ignore = "needs root"]
async fn a_connection_follows_its_peer_to_another_mac_address() {
    let rig = Rig::new(Lab::pair());
    let warm = rig.warm_up(&[V4]).await;
    let earlier = rig.connect(V4).await;
    let (mut ours, mut theirs) = rig.connect(V4).await;
    exchange(earlier.0, earlier.1, 2 * MIB).await;
    rig.assert_fast_since(&warm);

    rig.lab.client.run("ip link set eth0 address 02:00:00:00:00:77");
    let warm = warm_up(&rig.nic, &mut ours, &mut theirs).await;
    exchange(ours, theirs, 2 * MIB).await;
    rig.assert_fast_since(&warm);
}

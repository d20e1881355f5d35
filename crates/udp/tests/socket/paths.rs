//! Routes, neighbours, addresses and IPsec, as they change under a running socket.

use std::{
    net::{Ipv6Addr, SocketAddr},
    time::{Duration, Instant},
};

use qxdp_lab::{Host, Lab};
use qxdp_udp::{Ecn, RecvMeta, Transmit};
use tokio::time::{sleep, timeout};

use crate::{
    frames::Injector,
    rig::{PORT, QUIET, Rig, Route, V4, V6, at, large_socket, patiently, until},
};

const INBOUND_ONLY: Route = Route { inbound: true, outbound: false };

/// Gives the router a second device on the server's link, with a MAC address of its own.
fn add_second_gateway(router: &Host) {
    router.run("ip link add second link to-server type macvlan; echo 1 > /proc/sys/net/ipv4/conf/all/arp_ignore");
    router.configure("second", &["192.0.2.253/32", "2001:db8::fd/128"]).unwrap();
    router.run("echo 0 | tee /proc/sys/net/ipv4/conf/*/rp_filter; ip route add 2001:db8::1 dev second metric 2000");
}

/// Whether the next 20 replies all take AF_XDP to the second gateway.
async fn uses_second_gateway(rig: &Rig, address: SocketAddr) -> bool {
    let count = || {
        rig.lab
            .router()
            .run("cat /sys/class/net/second/statistics/rx_packets")
            .trim()
            .parse::<u64>()
            .unwrap()
    };
    rig.warm(address).await;
    let before = count();
    for _ in 0..20 {
        assert_eq!(rig.echo(address, b"x").await.1, Route::XDP);
    }
    count() - before >= 20
}

#[tokio::test]
#[ignore = "needs root"]
async fn a_replaced_route_and_a_policy_rule_are_followed() {
    let rig = Rig::new(Lab::routed());
    add_second_gateway(rig.lab.router());
    for (address, ip, first, second) in
        [(V4, "ip -4", "192.0.2.254", "192.0.2.253"), (V6, "ip -6", "2001:db8::fe", "2001:db8::fd")]
    {
        assert!(!uses_second_gateway(&rig, address).await);
        rig.lab.server.run(&format!("{ip} route replace default via {second}"));
        assert!(uses_second_gateway(&rig, address).await);
        rig.lab.server.run(&format!("{ip} route add default via {first} table 9; {ip} rule add ipproto 17 sport {PORT} table 9"));
        assert!(!uses_second_gateway(&rig, address).await);
    }
}

#[tokio::test]
#[ignore = "needs root"]
async fn nexthop_objects_and_ipv6_gateways_for_ipv4_are_followed() {
    let rig = Rig::new(Lab::routed());
    add_second_gateway(rig.lab.router());
    rig.lab
        .server
        .run("ip nexthop add id 1 via 2001:db8::fd dev eth0; ip -4 route replace default nhid 1");
    assert!(uses_second_gateway(&rig, V4).await);
    rig.lab.server.run("ip nexthop replace id 1 via 192.0.2.254 dev eth0");
    assert!(!uses_second_gateway(&rig, V4).await);
}

#[tokio::test]
#[ignore = "needs root"]
async fn a_withdrawn_route_stops_the_fast_path() {
    let rig = Rig::new(Lab::routed());
    for (add, remove) in [
        ("add prohibit 198.51.100.2", "delete 198.51.100.2"),
        ("delete default", "add default via 192.0.2.254"),
    ] {
        let peer = rig.warm(V4).await;
        rig.lab.server.run(&format!("ip route {add}"));
        until(|| rig.socket.try_send_to(b"x", peer).is_err()).await;
        rig.lab.server.run(&format!("ip route {remove}"));
    }
    rig.warm(V4).await;
    assert!(rig.nic.stats().tx_dropped_no_route > 0);
}

#[tokio::test]
#[ignore = "needs root"]
async fn a_flushed_neighbour_costs_only_a_few_packets() {
    let rig = Rig::new(Lab::routed());
    for address in [V4, V6] {
        rig.warm(address).await;
        let before = rig.nic.stats().tx_kernel_packets;
        rig.lab.server.run("ip neighbour flush all");
        for _ in 0..100 {
            rig.echo(address, b"none is lost").await;
            sleep(Duration::from_millis(10)).await;
        }
        assert!(
            (1..20).contains(&(rig.nic.stats().tx_kernel_packets - before)),
            "{:?}",
            rig.nic.stats()
        );
    }
}

#[tokio::test]
#[ignore = "needs root"]
async fn a_neighbour_stays_fresh_though_the_kernel_sees_no_traffic() {
    let lab = Lab::pair();
    lab.server.run("cd /proc/sys/net; for family in ipv4 ipv6; do cd $family/neigh/eth0; \
                    echo 500 > base_reachable_time_ms; echo 1 > gc_stale_time; echo 0 > delay_first_probe_time; cd -; done");
    let rig = Rig::new(lab);
    for (address, peer) in [(V4, "192.0.2.2"), (V6, "2001:db8::2")] {
        let target = rig.warm(address).await;
        let before = rig.nic.stats().tx_kernel_packets;
        let started = Instant::now();
        let mut sent = 0;
        while started.elapsed() < Duration::from_secs(3) {
            rig.socket.send_to(b"x", target).await.unwrap();
            patiently(rig.peer.recv(&mut [0])).await.unwrap();
            sleep(Duration::from_millis(2)).await;
            sent += 1;
        }
        let refreshes = rig.nic.stats().tx_kernel_packets - before;
        assert!(
            (2..=sent / 4).contains(&refreshes),
            "{refreshes} of {sent} went through the kernel"
        );
        until(|| {
            _ = rig.socket.try_send_to(b"x", target);
            rig.lab.server.run(&format!("ip neighbour show {peer}")).contains("REACHABLE")
        })
        .await;
    }
}

#[tokio::test]
#[ignore = "needs root"]
async fn reply_comes_from_the_dialled_address() {
    let rig = Rig::new(Lab::pair());
    rig.lab.server.configure("eth0", &["192.0.2.9/24", "2001:db8::9/64"]).unwrap();
    rig.lab.server.configure("lo", &["203.0.113.1/32"]).unwrap();
    rig.lab.client.run("ip route add default via 192.0.2.1");
    for address in [V4, at("192.0.2.9"), V6, at("2001:db8::9"), at("203.0.113.1")] {
        let before = rig.nic.stats();
        let fast = || {
            rig.nic.stats().tx_xdp_packets > before.tx_xdp_packets + 2
                && rig.nic.stats().rx_xdp_packets > before.rx_xdp_packets
        };
        patiently(async {
            while !fast() {
                rig.peer.send_to(b"x", address).await.unwrap();
                let mut meta = [RecvMeta::default()];
                rig.socket
                    .recv_batch(&mut [std::io::IoSliceMut::new(&mut [0])], &mut meta)
                    .await
                    .unwrap();
                let mut reply = Transmit::new(meta[0].source, b"x");
                reply.source_ip = Some(meta[0].destination_ip);
                rig.socket.send_batch(&[reply]).await.unwrap();
                assert_eq!(
                    rig.peer.recv_from(&mut [0]).await.unwrap().1.ip().to_canonical(),
                    address.ip()
                );
            }
        })
        .await;
    }

    rig.change("ip address delete 192.0.2.9/24 dev eth0");
    rig.peer.send_to(b"x", at("192.0.2.9")).await.unwrap();
    assert!(rig.receives_nothing().await);
    let mut reply = Transmit::new(at("192.0.2.2"), b"x");
    reply.source_ip = "192.0.2.9".parse().ok();
    assert!(rig.socket.send_batch(&[reply]).await.is_err());
}

#[tokio::test]
#[ignore = "needs root"]
async fn link_local_peers_have_a_scope_and_take_the_fast_path() {
    let rig = Rig::new(Lab::pair());
    let index = |host: &Host| host.run("cat /sys/class/net/eth0/ifindex").trim().parse().unwrap();
    rig.lab.server.configure("eth0", &["fe80::1/64"]).unwrap();
    let address =
        std::net::SocketAddrV6::new("fe80::1".parse().unwrap(), PORT, 0, index(&rig.lab.client));
    let SocketAddr::V6(peer) = rig.warm(address.into()).await else { panic!("not IPv6") };
    assert_eq!(peer.scope_id(), index(&rig.lab.server));
}

#[tokio::test]
#[ignore = "needs root"]
async fn a_smaller_path_mtu_is_learnt_from_icmp() {
    let rig = Rig::new(Lab::routed());
    rig.lab.router().run("ip link set to-client mtu 1300");
    for address in [V4, V6] {
        let peer = rig.warm(address).await;
        rig.socket.send_to(&[1; 1400], peer).await.unwrap();
        assert!(timeout(QUIET, rig.peer.recv(&mut [0; 1400])).await.is_err());
        patiently(async {
            while timeout(QUIET, rig.peer.recv(&mut [0; 1400])).await.is_err() {
                rig.socket.send_to(&[1; 1400], peer).await.unwrap();
            }
        })
        .await;
        rig.warm(address).await;
        assert_eq!(rig.echo(address, &[1; 1200]).await.1, Route::XDP);
    }
}

#[tokio::test]
#[ignore = "needs root"]
async fn a_socket_tied_to_another_device_or_peer_gets_what_the_kernel_gives_it() {
    let rig = Rig::new(Lab::pair());
    let tied = large_socket(&rig.lab.server, "0.0.0.0:1");
    let connected = large_socket(&rig.lab.server, "0.0.0.0:2");
    socket2::SockRef::from(&tied).bind_device(Some(b"lo")).unwrap();
    connected.connect("192.0.2.2:9").unwrap();
    for socket in [tied, connected] {
        let socket = rig.lab.server.within(|| rig.nic.adopt(socket)).unwrap();
        rig.peer.send_to(b"x", (V4.ip(), socket.local_addr().unwrap().port())).await.unwrap();
        assert!(timeout(QUIET, socket.recv_from(&mut [0])).await.is_err());
    }
}

#[tokio::test]
#[ignore = "needs root"]
async fn nothing_leaves_or_is_accepted_in_the_clear_under_an_ipsec_policy() {
    let require = |from, to, direction| {
        format!(
            "ip xfrm policy add src {from} dst {to} dir {direction} tmpl proto esp mode transport"
        )
    };
    let lab = Lab::pair();
    lab.server.run(&require("2001:db8::1", "2001:db8::/64", "out"));
    let rig = Rig::new(lab);
    let v4_peer = rig.warm(V4).await;
    let port = rig.peer.local_addr().unwrap().port();
    rig.change(&require("192.0.2.1", "192.0.2.2", "out"));
    let sent = rig.nic.stats().tx_xdp_packets;
    for _ in 0..20 {
        for peer in [v4_peer, SocketAddr::new("2001:db8::2".parse().unwrap(), port)] {
            _ = rig.socket.try_send_to(b"secret", peer);
        }
        sleep(Duration::from_millis(5)).await;
    }
    assert!(timeout(QUIET, rig.peer.recv(&mut [0])).await.is_err());
    assert_eq!(rig.nic.stats().tx_xdp_packets, sent);

    rig.change(&require("192.0.2.2", "192.0.2.1", "in"));
    rig.peer.send_to(b"forged", V4).await.unwrap();
    assert!(rig.receives_nothing().await);

    rig.lab.server.run(
        "ip xfrm policy delete src 192.0.2.2 dst 192.0.2.1 dir in; \
                        ip xfrm policy update src 192.0.2.1 dst 192.0.2.2 dir out",
    );
    rig.settle(V4, INBOUND_ONLY).await;
    rig.lab.server.run("ip xfrm policy flush");
    rig.warm(V4).await;
    rig.warm(V6).await;
}

#[tokio::test]
#[ignore = "needs root"]
async fn the_policies_of_a_route_based_vpn_leave_other_traffic_alone() {
    let lab = Lab::pair();
    for selector in ["if_id 7", "mark 42"] {
        for direction in ["in", "out"] {
            lab.server.run(&format!(
                "ip xfrm policy add src 0.0.0.0/0 dst 0.0.0.0/0 dir {direction} {selector} tmpl proto esp mode transport"
            ));
        }
    }
    let rig = Rig::new(lab);
    let peer = rig.warm(V4).await;

    let marked = large_socket(&rig.lab.server, "[::]:1");
    socket2::SockRef::from(&marked).set_mark(42).unwrap();
    let marked = rig.lab.server.within(|| rig.nic.adopt(marked)).unwrap();
    for _ in 0..20 {
        _ = marked.try_send_to(b"secret", peer);
        sleep(Duration::from_millis(5)).await;
    }
    assert!(timeout(QUIET, rig.peer.recv(&mut [0])).await.is_err());
}

#[tokio::test]
#[ignore = "needs root"]
async fn a_million_sources_leave_an_established_peer_on_the_fast_path() {
    let lab = Lab::pair();
    lab.server.run("ip route add 2001:db8:f::/48 via 2001:db8::2");
    lab.client.run("ip route add blackhole 2001:db8:f::/48");
    // A neighbour that can go stale is refreshed by a datagram through the kernel.
    let mac = lab.client.run("cat /sys/class/net/eth0/address");
    lab.server.run(&format!("ip neighbour replace 192.0.2.2 dev eth0 nud permanent lladdr {mac}"));
    let rig = Rig::new(lab);
    let mut injector = Injector::new(&rig.lab);
    rig.warm(V4).await;
    // A flow counts as established only once it has been used a number of times.
    for _ in 0..20 {
        assert_eq!(rig.echo(V4, b"x").await.1, Route::XDP);
    }

    let started = Instant::now();
    let before = rig.nic.stats();
    for round in 0..10_000u128 {
        for source in round * 100..(round + 1) * 100 {
            let source = Ipv6Addr::from_bits(0x2001_0db8_000f << 80 | source);
            injector.send(&injector.frame((source, 9).into(), V6, b"x", Ecn::NotEct));
        }
        let mut pending = 100;
        while pending > 0 {
            pending -= patiently(rig.socket.recv_in_place(pending, |datagram| {
                _ = rig.socket.try_send_to(b"x", datagram.source)
            }))
            .await
            .unwrap();
        }
        if round % 100 == 0 {
            assert_eq!(rig.echo(V4, b"x").await.1, Route::XDP, "in round {round}");
        }
    }
    let lookups = rig.nic.stats().path_lookups - before.path_lookups;
    assert!(lookups <= 1002 * (started.elapsed().as_secs() + 2), "{lookups} lookups");
}

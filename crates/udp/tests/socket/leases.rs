//! Flows that the kernel has admitted, and traffic that stays with the kernel and says so.

use std::{
    net::SocketAddr,
    sync::atomic::{AtomicU32, Ordering},
    thread,
    time::{Duration, Instant},
};

use qxdp_lab::{Hook, Lab};
use qxdp_udp::{Datapath, Ecn, Transmit};
use tokio::time::{sleep, timeout};

use crate::{
    frames::Injector,
    rig::{QUIET, Rig, Route, V4, V6, at, bind, kernel_socket, large_socket, patiently, until},
};

const BANS: &str = "nft 'table inet wall {
    set banned { type ipv4_addr; }
    chain in { type filter hook input priority 0; ip saddr @banned drop; }
}'";

#[test]
#[ignore = "needs root"]
fn a_flow_keeps_its_order_while_its_lease_is_renewed() {
    // Without GRO the kernel gets a renewal before the ring gets its predecessors, and with it after
    // the ring has got its successors.
    for gro in ["off", "on"] {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let _entered = runtime.enter();
        let lab = Lab::pair();
        lab.server.run(&format!("{BANS}; ethtool -K eth0 gro {gro}"));
        let rig = Rig::new(lab);
        rig.lab.server.pin_napi("eth0", qxdp_lab::cores().unwrap()[0]).unwrap();
        let peer = large_socket(&rig.lab.client, "0.0.0.0:0");
        let host = &rig.lab.server;
        let received = AtomicU32::new(0);
        thread::scope(|scope| {
            let bans = scope.spawn(|| {
                host.run("for n in $(seq 20); do nft add element inet wall banned { 203.0.113.$n }; sleep 0.15; done")
            });
            let received = &received;
            scope.spawn(move || {
                let started = Instant::now();
                let mut serial = 0u32;
                while !bans.is_finished() && started.elapsed() < Duration::from_secs(60) {
                    // The window is small enough for veth's own queue.
                    if serial
                        >= received.load(Ordering::Relaxed) + if serial == 0 { 1 } else { 128 }
                    {
                        thread::yield_now();
                        continue;
                    }
                    peer.send_to(&serial.to_be_bytes(), V4).unwrap();
                    serial += 1;
                }
            });
            let mut disorder = Vec::new();
            let mut check = |datagram: &qxdp_udp::Datagram<'_>| {
                let serial = u32::from_be_bytes(datagram.payload.try_into().unwrap());
                let expected = received.fetch_add(1, Ordering::Relaxed);
                disorder
                    .extend((serial != expected && expected > 1000).then_some((expected, serial)));
            };
            let wait = Duration::from_secs(1);
            while runtime.block_on(timeout(wait, rig.socket.recv_in_place(32, &mut check))).is_ok()
            {
            }
            assert_eq!(disorder, [], "gro {gro}");
        });
        let stats = rig.nic.stats();
        assert!(stats.rx_kernel_packets >= 15, "{stats:?}");
        assert!(stats.rx_xdp_packets > 100 * stats.rx_kernel_packets, "{stats:?}");
    }
}

#[tokio::test]
#[ignore = "needs root"]
async fn more_new_sources_than_the_table_holds_do_not_push_an_established_flow_off() {
    let lab = Lab::pair();
    lab.server.run(BANS);
    let rig = Rig::new(lab);
    let mut injector = Injector::new(&rig.lab);
    let _flooded = bind(&rig.lab.server, &rig.nic, "[::]:7001");
    rig.warm(V4).await;
    let started = Instant::now();
    let mut slow = 0;
    // These are more than twice as many as the table holds.
    for round in 0..600u32 {
        for port in 1..=1000 {
            let source = SocketAddr::from(((0xc612_0000 + round).to_be_bytes(), port));
            injector.send(&injector.frame(source, (V4.ip(), 7001).into(), b"", Ecn::NotEct));
        }
        slow += u32::from(!rig.echo(V4, b"x").await.1.inbound);
    }
    let renewals = started.elapsed().as_millis() as u32 / 1600 + 1;
    assert!(slow <= renewals, "{slow} took the kernel, where {renewals} renewals were due");
}

#[tokio::test]
#[ignore = "needs root"]
async fn a_flood_that_the_reader_cannot_keep_up_with_costs_an_established_flow_nothing() {
    const PERIOD: Duration = Duration::from_millis(2);
    /// By this datagram, the first overflow is long past.
    const SETTLED: u32 = 500;
    const LAST: u32 = 2500;

    let lab = Lab::pair();
    lab.server.run(BANS);
    let mut rig = Rig::new(lab);
    let peer = large_socket(&rig.lab.client, "0.0.0.0:0");
    rig.peer = tokio::net::UdpSocket::from_std(peer.try_clone().unwrap()).unwrap();
    rig.warm(V4).await;
    let mut injector = Injector::new(&rig.lab);
    let flood = thread::spawn(move || {
        for serial in 0..LAST {
            for port in 1..=100 {
                let source = SocketAddr::from(((0xc612_0000 + serial).to_be_bytes(), port));
                injector.send(&injector.frame(source, V4, &[0; 1200], Ecn::NotEct));
            }
            peer.send_to(&serial.to_be_bytes(), V4).unwrap();
            thread::sleep(PERIOD);
        }
    });

    let mut received = Vec::new();
    let mut newcomers = 0;
    while !flood.is_finished() || received.last() < Some(&(LAST - 1)) {
        let each = |datagram: &qxdp_udp::Datagram<'_>| match datagram.payload.try_into() {
            Ok(serial) => received.push(u32::from_be_bytes(serial)),
            Err(_) => {
                newcomers += 1;
                thread::sleep(Duration::from_micros(20));
            }
        };
        if timeout(QUIET, rig.socket.recv_in_place(32, each)).await.is_err() && flood.is_finished()
        {
            break;
        }
    }
    let stats = rig.nic.stats();
    assert!(stats.rx_dropped_companion > 10_000 && newcomers > 10_000, "{newcomers}, {stats:?}");
    received.retain(|&serial| serial >= SETTLED);
    assert_eq!(received.len() as u32, LAST - SETTLED);
    assert!(stats.rx_xdp_packets > u64::from(LAST - SETTLED) * 99 / 100, "{stats:?}");
}

#[tokio::test]
#[ignore = "needs root"]
async fn a_prefix_that_a_local_route_has_made_ours_takes_the_rings() {
    const ROUTES: &str = "ip route add local 198.51.100.0/24 dev lo; \
                          ip route add local 2001:db8:7::/64 dev lo; \
                          echo 1 > /proc/sys/net/ipv6/ip_nonlocal_bind";
    let rig = Rig::new(Lab::pair());
    rig.lab.server.run(ROUTES);
    rig.lab.client.run("ip route add default via 192.0.2.1; ip route add default via 2001:db8::1");
    for ip in ["198.51.100.77", "2001:db8:7::77"] {
        let bound =
            bind(&rig.lab.server, &rig.nic, &SocketAddr::new(at(ip).ip(), 7001).to_string());
        for (socket, port) in [(&rig.socket, 7000), (&bound, 7001)] {
            let address = SocketAddr::new(at(ip).ip(), port);
            patiently(async {
                loop {
                    let before = rig.nic.stats();
                    rig.peer.send_to(b"x", address).await.unwrap();
                    let mut reply =
                        Transmit::new(socket.recv_from(&mut [0]).await.unwrap().1, b"x");
                    reply.source_ip = Some(address.ip());
                    socket.send_batch(&[reply]).await.unwrap();
                    let (_, source) = rig.peer.recv_from(&mut [0]).await.unwrap();
                    assert_eq!(source.ip().to_canonical(), address.ip());
                    if Route::between(&before, &rig.nic.stats()) == Route::XDP {
                        return;
                    }
                }
            })
            .await;
        }
    }
    // What is not ours is left to the kernel, which might forward it.
    for _ in 0..5 {
        rig.peer.send_to(b"x", at("203.0.113.9")).await.unwrap();
    }
    assert!(rig.receives_nothing().await);
}

#[tokio::test]
#[ignore = "needs root"]
async fn one_direction_that_stays_off_the_rings_has_a_reason() {
    // As behind `bpf_redirect_peer`, what arrives never passes our hook.
    let rig = Rig::new(Lab::pair());
    let Lab { server, client, .. } = &rig.lab;
    server.connect("eth1", client, "eth1", 1).unwrap();
    server.configure("eth1", &[]).unwrap();
    client.configure("eth1", &[]).unwrap();
    rig.lab.wait_for_carrier().unwrap();
    client.run("ip route add 192.0.2.1 dev eth1 src 192.0.2.2");
    server.run(&format!(
        "ip neighbour replace 192.0.2.2 dev eth0 lladdr {}",
        client.run("cat /sys/class/net/eth0/address")
    ));
    rig.settle(V4, Route { inbound: false, outbound: true }).await;
    let has_reason = |text| rig.nic.kernel_reason().is_some_and(|reason| reason.contains(text));
    patiently(async {
        while !has_reason("arrive only through the kernel") {
            rig.echo(V4, b"x").await;
            sleep(Duration::from_millis(5)).await;
        }
    })
    .await;
    assert_eq!(rig.nic.datapath(), Datapath::Native);
    rig.warm(V6).await;
    assert_eq!(rig.nic.kernel_reason(), None);

    let program = server.drop_with_tcx("eth0", Hook::Egress, 2000);
    until(|| has_reason("sending stays in the kernel, because of a tcx program")).await;
    drop(program);
    rig.warm(V6).await;
    until(|| rig.nic.kernel_reason().is_none()).await;
}

#[tokio::test]
#[ignore = "needs root"]
async fn a_limit_or_a_quota_lets_as_many_through_as_it_would_to_a_kernel_socket() {
    for (rule, allowed) in [
        ("limit rate over 1/hour burst 30 packets drop", 30),
        ("quota over 290 bytes drop", 10),
        ("meter each { ip saddr limit rate over 1/hour burst 20 packets } drop", 20),
    ] {
        let lab = Lab::pair();
        lab.server.run(&format!(
            "nft 'table ip wall {{ chain in {{ type filter hook input priority 0; udp dport 7000 {rule}; }}; }}'"
        ));
        let rig = Rig::new(lab);
        for _ in 0..100 {
            rig.peer.send_to(b"x", V4).await.unwrap();
            sleep(Duration::from_millis(1)).await;
            _ = rig.socket.try_recv_from(&mut [0]);
        }
        while !rig.receives_nothing().await {}
        let stats = rig.nic.stats();
        assert_eq!((stats.rx_kernel_packets, stats.rx_xdp_packets), (allowed, 0), "{rule}");
    }
}

#[tokio::test]
#[ignore = "needs root"]
async fn with_the_policy_bypassed_a_closed_port_takes_the_rings_and_nat_still_works() {
    let lab = Lab::pair();
    lab.server.run(
        "tc qdisc add dev eth0 root tbf rate 1mbit burst 2k limit 9k
         nft 'table ip wall {
            chain in { type filter hook input priority 0; udp sport != 9 drop; }
            chain nat { type nat hook prerouting priority 0; udp dport 443 redirect to :7000; }
        }'",
    );
    let _program = lab.server.drop_with_tcx("eth0", Hook::Ingress, 300);
    let rig = Rig::with(lab, |builder| builder.bypass_host_policy(true));
    rig.warm(V4).await;
    assert_eq!(rig.echo(V4, &[0; 1000]).await.1, Route::XDP);
    let peer = kernel_socket(&rig.lab.client, "[::]:9");
    for _ in 0..10 {
        crate::rig::echo(&rig.socket, &peer, (V4.ip(), 443).into(), b"x").await;
        sleep(QUIET / 30).await;
    }
}

/// This machine's kernel may have no VLANs, and may not list netfilter's hooks.
mod in_a_guest {
    use super::*;

    #[tokio::test]
    #[ignore = "needs root"]
    async fn a_program_on_a_netfilter_hook_reaches_a_running_flow() {
        let rig = Rig::new(Lab::pair());
        let has_reason = |text| rig.nic.kernel_reason().is_some_and(|reason| reason.contains(text));
        rig.warm(V4).await;
        let program = rig.lab.server.drop_with_netfilter_program(Hook::Ingress);
        until(|| has_reason("receiving stays in the kernel, because of a netfilter program")).await;
        rig.peer.send_to(b"x", V4).await.unwrap();
        assert!(rig.receives_nothing().await);
        drop(program);

        rig.warm(V4).await;
        let _program = rig.lab.server.drop_with_netfilter_program(Hook::Egress);
        until(|| has_reason("sending stays in the kernel, because of a netfilter program")).await;
        let before = rig.nic.stats().tx_xdp_packets;
        let peer = (at("192.0.2.2").ip(), rig.peer.local_addr().unwrap().port()).into();
        _ = rig.socket.send_to(b"x", peer).await;
        assert!(timeout(QUIET, rig.peer.recv_from(&mut [0])).await.is_err());
        assert_eq!(rig.nic.stats().tx_xdp_packets, before);
    }

    #[tokio::test]
    #[ignore = "needs root"]
    async fn a_frame_from_another_vlan_is_refused_though_the_device_strips_its_tag() {
        let lab = Lab::pair();
        lab.server.run("ip link add link eth0 name inside up type vlan id 10");
        lab.server.configure("inside", &["198.51.100.1/24"]).unwrap();
        let mac = lab.server.run("cat /sys/class/net/eth0/address");
        lab.client.run(&format!(
            "for id in 10 20; do
                 ip link add link eth0 name vlan$id up type vlan id $id
                 ip address add 198.51.100.$id/32 dev vlan$id
                 ip route add 198.51.100.1 dev vlan$id table $id; ip rule add from 198.51.100.$id table $id
                 ip neighbour add 198.51.100.1 dev vlan$id lladdr {}
             done",
            mac.trim()
        ));
        let mut rig = Rig::new(lab);
        rig.peer = kernel_socket(&rig.lab.client, "198.51.100.10:0");
        rig.warm(at("198.51.100.1")).await;

        let stranger = kernel_socket(&rig.lab.client, "198.51.100.20:0");
        for _ in 0..5 {
            stranger.send_to(b"x", at("198.51.100.1")).await.unwrap();
            assert!(rig.receives_nothing().await);
        }
    }
}

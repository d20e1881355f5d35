//! New peers behind a known gateway, and the few among them that the kernel treats differently.

use std::{
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    sync::mpsc::{self, RecvTimeoutError},
    thread,
    time::{Duration, Instant},
};

use qxdp_lab::{Lab, eventually};
use qxdp_udp::{Ecn, Rules};
use tokio::time::sleep;

use crate::{
    capture::{Capture, Headers},
    frames::Injector,
    rig::{
        QUIET, Rig, V4, V6, catch_up, echo, ip_batch, kernel_socket, large_socket, patiently,
        send_until_fast, until, xdp_since,
    },
};

const OTHER_MAC: &str = "02:00:00:00:00:fd";

/// One of 131,072 peers in the family of `local`.
fn peer(local: SocketAddr, index: u32) -> SocketAddr {
    let ip: IpAddr = match local {
        SocketAddr::V4(_) => Ipv4Addr::from_bits(0xc612_0000 + index).into(),
        SocketAddr::V6(_) => {
            Ipv6Addr::from_bits(0x2001_0db8_0100 << 80 | u128::from(index) << 64 | 1).into()
        }
    };
    SocketAddr::new(ip, 9)
}

#[tokio::test]
#[ignore = "needs root"]
async fn the_first_reply_to_each_of_100_000_peers_takes_af_xdp_while_routes_change() {
    const PEERS: u32 = 100_000;
    for (local, gateway) in [(V4, "192.0.2.253"), (V6, "2001:db8::fd")] {
        let lab = Lab::pair();
        let route = |index| format!("route add {} via {gateway}", peer(local, index).ip());
        let commands = [
            format!("neighbour add {gateway} dev eth0 lladdr {OTHER_MAC} nud permanent"),
            format!("route add default via {gateway}"),
        ];
        ip_batch(&lab.server, "", commands.into_iter().chain((120_000..124_000).map(route)))
            .unwrap();
        let rig = Rig::new(lab);
        let mut injector = Injector::new(&rig.lab);
        send_until_fast(&rig.nic, &rig.socket, peer(local, 0)).await;

        let host = rig.lab.server.clone();
        let (stop, stopped) = mpsc::channel::<()>();
        let churn = thread::spawn(move || {
            let route = format!("{} via {gateway}", peer(local, 130_000).ip());
            for verb in ["add", "delete"].iter().cycle() {
                host.run(&format!("ip route {verb} {route}"));
                if stopped.recv_timeout(QUIET / 2) != Err(RecvTimeoutError::Timeout) {
                    break;
                }
            }
        });
        let before = rig.nic.stats();
        for first in (1..=PEERS).step_by(100) {
            for index in first..first + 100 {
                injector.send(&injector.frame(peer(local, index), local, b"x", Ecn::NotEct));
            }
            for _ in 0..100 {
                let (_, source) = patiently(rig.socket.recv_from(&mut [0])).await.unwrap();
                patiently(rig.socket.send_to(b"x", source)).await.unwrap();
            }
            sleep(Duration::from_millis(1)).await;
        }
        drop(stop);
        churn.join().unwrap();

        assert_eq!(xdp_since(&rig.nic, &before), (PEERS.into(), PEERS.into()), "{local}");
        let lookups = rig.nic.stats().path_lookups - before.path_lookups;
        assert!(lookups < 1000, "{local}: {lookups} lookups");
    }
}

#[tokio::test]
#[ignore = "needs root"]
async fn a_new_peer_with_a_smaller_path_mtu_gets_fragments_and_others_stay_fast() {
    let routes = "ip route add 198.18.0.7 via 198.51.100.2 mtu lock 1300; \
                  ip route add 2001:db8:100:7::1 via 2001:db8:1::2 mtu lock 1300";
    exception_is_honoured(routes, "mtu 1300", |headers| headers.fragmented).await;
}

#[tokio::test]
#[ignore = "needs root"]
async fn a_new_peer_that_was_redirected_gets_its_gateway_and_others_stay_fast() {
    let routes = "ip route add 198.18.0.7 via 192.0.2.253; \
                  ip route add 2001:db8:100:7::1 via fe80::fd dev to-server";
    exception_is_honoured(routes, "(via 192.0.2.253|via fe80::fd)", |headers| {
        headers.destination_mac == OTHER_MAC
    })
    .await;
}

/// The router's `routes` make it send an ICMP message about peer 7, which another socket provokes.
/// Once the server has taken it in, `ip route get` matches the pattern `learnt`.
async fn exception_is_honoured(routes: &str, learnt: &str, is_special: fn(&Headers) -> bool) {
    let mut shares = Vec::new();
    for learnt_before_opening in [true, false] {
        let lab = redirecting_lab();
        lab.router().run(routes);
        let host = lab.server.clone();
        let oracle = large_socket(&lab.server, "[::]:0");
        let learn = || {
            for special in [V4, V6].map(|local| peer(local, 7)) {
                eventually("the ICMP message has been taken in", || {
                    _ = oracle.send_to(&[0; 1400], special);
                    let check = format!("ip route get {} | grep -E '{learnt}'", special.ip());
                    host.try_run(&check).is_ok()
                });
            }
        };
        if learnt_before_opening {
            learn();
        }
        let rig = Rig::new(lab);
        for local in [V4, V6] {
            send_until_fast(&rig.nic, &rig.socket, peer(local, 0)).await;
        }
        if !learnt_before_opening {
            learn();
            catch_up(&rig.nic);
        }

        let mut capture = Capture::new(rig.lab.router());
        for local in [V4, V6] {
            let (number, payload) = capture.payload(1400);
            oracle.send_to(&payload, peer(local, 7)).unwrap();
            let expected = capture.headers(number, Instant::now()).await;
            assert!(expected.as_ref().is_some_and(is_special), "{expected:?}");
            for nth in 0..10 {
                let (number, payload) = capture.payload(1400);
                rig.socket.send_to(&payload, peer(local, 7)).await.unwrap();
                let ours = capture.headers(number, Instant::now()).await;
                assert_eq!(ours, expected, "datagram {nth}, before: {learnt_before_opening}");
                sleep(Duration::from_millis(5)).await;
            }

            let before = rig.nic.stats().tx_xdp_packets;
            for index in 8..108 {
                let (number, payload) = capture.payload(1400);
                rig.socket.send_to(&payload, peer(local, index)).await.unwrap();
                let headers = capture.headers(number, Instant::now()).await.unwrap();
                assert!(!is_special(&headers), "{headers:?}");
            }
            shares.push(rig.nic.stats().tx_xdp_packets - before);
        }
    }
    assert_eq!(shares, [100; 4], "how many of 100 other peers took AF_XDP");
}

/// A routed lab whose server accepts redirects to a second gateway, and whose peers are silent.
fn redirecting_lab() -> Lab {
    let lab = Lab::routed();
    let second_gateway = |device| {
        format!(
            "for ip in 192.0.2.253 fe80::fd; do \
                 ip neighbour add $ip dev {device} lladdr {OTHER_MAC} nud permanent; \
             done"
        )
    };
    // IPv6 takes a redirect only from the link-local address that is the current next hop.
    lab.router().run(
        "ip -6 address flush dev to-server scope link; \
         ip address add fe80::fe/64 dev to-server nodad; \
         echo 1 | tee /proc/sys/net/ipv4/conf/*/send_redirects; \
         ip route add blackhole 198.18.0.0/15; ip route add blackhole 2001:db8:100::/40",
    );
    lab.router().run(&second_gateway("to-server"));
    lab.server.run(
        "ip -6 route replace default via fe80::fe dev eth0; \
         echo 1 | tee /proc/sys/net/ipv[46]/conf/*/accept_redirects",
    );
    lab.server.run(&second_gateway("eth0"));
    lab
}

#[tokio::test]
#[ignore = "needs root"]
async fn the_first_reply_to_a_translated_flow_is_translated_though_its_gateway_is_known() {
    for rule in ["redirect to :7000", "dnat to :7000"] {
        let rig = Rig::new(Lab::routed());
        rig.change(&format!(
            "nft 'table inet nat {{ chain in {{ type nat hook prerouting priority 0; \
             udp dport 443 {rule}; }}; }}'"
        ));
        for address in [V4, V6] {
            rig.warm(address).await;
            for port in 20_000..20_200 {
                // This fails unless the reply comes from the port that was dialled.
                let peer = kernel_socket(&rig.lab.client, &format!("[::]:{port}"));
                echo(&rig.socket, &peer, SocketAddr::new(address.ip(), 443), b"x").await;
            }
            rig.warm(address).await;
        }
    }
}

#[tokio::test]
#[ignore = "needs root"]
async fn denied_sources_that_arrive_through_the_kernel_push_no_peer_off_a_shared_route() {
    const PEERS: u32 = 64;
    let lab = Lab::pair();
    lab.server.run(&format!(
        "ip neighbour add 192.0.2.253 dev eth0 lladdr {OTHER_MAC} nud permanent; \
         ip route add default via 192.0.2.253; \
         nft 'table ip nat {{ chain in {{ type nat hook prerouting priority 0; \
         udp dport 53 redirect to :54; }}; }}'"
    ));
    let rig = Rig::new(lab);
    send_until_fast(&rig.nic, &rig.socket, peer(V4, 0)).await;
    // Arrivals through the kernel are remembered by port, and this source has the peers' port.
    let source = kernel_socket(&rig.lab.client, "0.0.0.0:9");
    let handled = || rig.nic.stats().rx_kernel_packets + rig.nic.stats().rx_dropped_denied;
    let fast_first_datagrams = async |first: u32| {
        let before = rig.nic.stats().tx_xdp_packets;
        for index in first..first + PEERS {
            let earlier = handled();
            // The XDP program leaves fragments to the kernel.
            source.send_to(&[0; 3000], V4).await.unwrap();
            until(|| {
                _ = rig.socket.try_recv_from(&mut [0]);
                handled() > earlier
            })
            .await;
            rig.socket.send_to(b"x", peer(V4, index)).await.unwrap();
        }
        rig.nic.stats().tx_xdp_packets - before
    };

    let mut rules = Rules::new();
    rules.deny("192.0.2.2").unwrap();
    rig.nic.set_rules(rules).unwrap();
    assert_eq!(fast_first_datagrams(1).await, u64::from(PEERS));

    // An admitted source may have been translated, so it does cost them the shared route.
    rig.nic.set_rules(Rules::new()).unwrap();
    assert!(fast_first_datagrams(1 + PEERS).await < u64::from(PEERS));
}

//! NAT and firewalls on the socket's own host.

use std::{
    io::ErrorKind,
    net::SocketAddr,
    time::{Duration, Instant},
};

use qxdp_lab::Lab;
use qxdp_udp::Datapath;
use tokio::time::{sleep, timeout};

use crate::rig::{
    QUIET, Rig, Route, V4, V6, catch_up, echo, kernel_socket, patiently, until, xdp_since,
};

const STATEFUL: &str = "nft 'table inet wall {
    chain in { type filter hook input priority 0; policy drop; meta l4proto 58 accept; udp dport 7000 accept; }
    chain out { type filter hook output priority 0; policy drop; meta l4proto 58 accept; ct state established accept; }
}'";

fn nat(hook: &str, rule: &str) -> String {
    format!(
        "nft 'table inet nat {{ chain {hook} {{ type nat hook {hook} priority 0; {rule}; }}; }}'"
    )
}

/// Echoes for long enough that a route would have come, and counts what took AF_XDP each way.
async fn echoes(rig: &Rig, address: SocketAddr) -> (u64, u64) {
    let before = rig.nic.stats();
    let peer = kernel_socket(&rig.lab.client, "[::]:0");
    for _ in 0..40 {
        echo(&rig.socket, &peer, address, b"x").await;
        sleep(Duration::from_millis(5)).await;
    }
    xdp_since(&rig.nic, &before)
}

/// Makes a rig with `script` run before the interface opens, and another with it run afterwards.
async fn before_and_after(script: &str) -> [Rig; 2] {
    let lab = Lab::pair();
    lab.server.run(script);
    let rigs = [Rig::new(lab), Rig::new(Lab::pair())];
    rigs[1].change(script);
    rigs
}

fn port(mut address: SocketAddr, port: u16) -> SocketAddr {
    address.set_port(port);
    address
}

fn for_each_iptables(arguments: &str) -> [String; 2] {
    ["nft", "legacy"]
        .map(|kind| format!("iptables-{kind} {arguments}; ip6tables-{kind} {arguments}"))
}

#[tokio::test]
#[ignore = "needs root"]
async fn a_flow_that_is_redirected_to_us_stays_with_the_kernel_and_others_do_not() {
    let [nft, legacy] =
        for_each_iptables("-t nat -A PREROUTING -p 17 --dport 443 -j REDIRECT --to-ports 7000");
    for script in [nat("prerouting", "udp dport 443 redirect to :7000"), nft, legacy] {
        for rig in before_and_after(&script).await {
            for address in [V4, V6] {
                assert_eq!(echoes(&rig, port(address, 443)).await, (0, 0), "{script}");
                rig.warm(address).await;
            }
        }
    }
}

#[tokio::test]
#[ignore = "needs root"]
async fn a_flow_that_was_translated_before_the_interface_opened_is_known() {
    let lab = Lab::pair();
    lab.server.run(&nat("prerouting", "udp dport 443 dnat ip to 192.0.2.1:7000"));
    let peer = kernel_socket(&lab.client, "[::]:0");
    let predecessor = kernel_socket(&lab.server, "[::]:7000");
    peer.send_to(b"x", port(V4, 443)).await.unwrap();
    patiently(predecessor.recv(&mut [0])).await.unwrap();
    drop(predecessor);

    let rig = Rig::new(lab);
    for _ in 0..40 {
        echo(&rig.socket, &peer, port(V4, 443), b"x").await;
        sleep(Duration::from_millis(5)).await;
    }
    assert_eq!(rig.nic.stats().xdp_share(), 0.0);
    until(|| rig.nic.kernel_reason().is_some_and(|reason| reason.contains("NAT"))).await;
    rig.warm(V4).await;
    assert_eq!(rig.nic.datapath(), Datapath::Native);
}

#[tokio::test]
#[ignore = "needs root"]
async fn a_flow_that_is_redirected_away_from_us_gets_there() {
    for rule in [
        "meta nfproto ipv4 udp dport 7000",
        "meta nfproto ipv4 udp dport { 1, 7000 }",
        "ip daddr 192.0.2.0/24 udp dport 6000-8000",
    ] {
        for rig in before_and_after(&nat("prerouting", &format!("{rule} redirect to :7001"))).await
        {
            let other = kernel_socket(&rig.lab.server, "[::]:7001");
            for _ in 0..5 {
                rig.peer.send_to(b"x", V4).await.unwrap();
                patiently(other.recv(&mut [0])).await.unwrap();
            }
            assert!(rig.receives_nothing().await);
            rig.warm(V6).await;
        }
    }
}

#[tokio::test]
#[ignore = "needs root"]
async fn what_we_send_is_translated_for_as_long_as_the_flow_lasts() {
    for (script, dialled, seen) in [
        (nat("postrouting", "udp dport 9 snat ip to 192.0.2.1:5555"), 9, 5555),
        (nat("postrouting", "oifname eth0 udp dport 9 masquerade to :5555"), 9, 5555),
        (nat("output", "udp dport 53 dnat ip to 192.0.2.2:9"), 53, 7000),
    ] {
        for rig in before_and_after(&script).await {
            let peer = kernel_socket(&rig.lab.client, "0.0.0.0:9");
            let target = SocketAddr::from(([192, 0, 2, 2], dialled));
            for _ in 0..40 {
                rig.socket.send_to(b"x", target).await.unwrap();
                let (_, source) = patiently(peer.recv_from(&mut [0])).await.unwrap();
                assert_eq!(source, port(V4, seen), "{script}");
                peer.send_to(b"x", source).await.unwrap();
                assert_eq!(rig.receive().await.1.port(), dialled, "{script}");
                sleep(Duration::from_millis(5)).await;
            }
            assert_eq!(rig.nic.stats().xdp_share(), 0.0);
            rig.warm(V4).await;
        }
    }
}

#[tokio::test]
#[ignore = "needs root"]
async fn rules_that_cannot_concern_us_cost_not_even_a_first_packet() {
    let docker = "iptables-nft -t nat -N DOCKER
        iptables-nft -t nat -A PREROUTING -m addrtype --dst-type LOCAL -j DOCKER
        iptables-nft -t nat -A DOCKER -p 6 --dport 7000 -j DNAT --to-destination 198.18.0.2
        iptables-nft -t nat -A DOCKER -p 17 --dport 53 -j DNAT --to-destination 198.18.0.2
        iptables-nft -t nat -A POSTROUTING -s 198.18.0.0/16 ! -o docker0 -j MASQUERADE
        iptables-nft -P FORWARD DROP";
    let open_both_ways = STATEFUL.replace(
        "ct state established accept",
        "ct state established accept; udp sport 7000 accept",
    );
    let no_events = nat("postrouting", "ip saddr 198.18.0.0/16 masquerade")
        + "; echo 0 > /proc/sys/net/netfilter/nf_conntrack_events";
    let flushed = format!("{STATEFUL}; nft flush ruleset");
    for script in [
        docker,
        &open_both_ways,
        &flushed,
        &no_events,
        &nat("postrouting", "oifname \"wg*\" masquerade"),
    ] {
        for rig in before_and_after(script).await {
            for address in [V4, V6] {
                assert_eq!(echoes(&rig, address).await.0, 40, "{script}");
                rig.warm(address).await;
            }
        }
    }
}

#[tokio::test]
#[ignore = "needs root"]
async fn a_stateful_firewall_refuses_no_reply_and_the_flow_moves_to_af_xdp() {
    let iptables =
        for_each_iptables("-A OUTPUT -p 17 -m conntrack --ctstate ESTABLISHED -j ACCEPT");
    let drops = for_each_iptables("-A OUTPUT -p 17 -j DROP");
    let by_map = STATEFUL.replace(
        "ct state established accept",
        "ct state vmap { established : accept, invalid : drop }",
    );
    let scripts = iptables.iter().zip(drops).map(|(accept, drop)| format!("{accept}; {drop}"));
    for script in scripts.chain([STATEFUL.into(), by_map]) {
        for rig in before_and_after(&script).await {
            for address in [V4, V6] {
                // This fails at the first reply that is refused.
                echoes(&rig, address).await;
                rig.warm(address).await;
            }
            let refused = rig.socket.send_to(b"x", SocketAddr::from(([192, 0, 2, 2], 9))).await;
            assert_eq!(refused.unwrap_err().kind(), ErrorKind::PermissionDenied, "{script}");
        }
    }
}

#[tokio::test]
#[ignore = "needs root"]
async fn a_flow_outlives_the_timeout_of_conntrack_whether_busy_or_idle() {
    let lab = Lab::pair();
    lab.server.run(STATEFUL);
    lab.server.run("cd /proc/sys/net/netfilter; echo 2 | tee nf_conntrack_udp_timeout nf_conntrack_udp_timeout_stream");
    let rig = Rig::new(lab);
    rig.warm(V4).await;
    let started = Instant::now();
    let mut fast = 0;
    let mut all = 0;
    while started.elapsed() < Duration::from_secs(5) {
        fast += usize::from(rig.echo(V4, b"x").await.1 == Route::XDP);
        all += 1;
        sleep(Duration::from_millis(10)).await;
    }
    assert!(fast > all * 3 / 4 && fast < all, "{fast} of {all}");
    sleep(Duration::from_secs(3)).await;
    assert_eq!(rig.echo(V4, b"x").await.1, Route::KERNEL);
    rig.warm(V4).await;
}

#[tokio::test]
#[ignore = "needs root"]
async fn a_flow_that_an_output_rule_refuses_never_leaves_by_af_xdp() {
    let rig = Rig::new(Lab::pair());
    let peer = kernel_socket(&rig.lab.client, "0.0.0.0:9");
    rig.change("nft 'table ip wall { chain out { type filter hook output priority 0; udp dport 9 drop; }; }'");
    rig.warm(V4).await;
    for _ in 0..40 {
        let refused = rig.socket.send_to(b"x", SocketAddr::from(([192, 0, 2, 2], 9))).await;
        assert_eq!(refused.unwrap_err().kind(), ErrorKind::PermissionDenied);
        sleep(Duration::from_millis(5)).await;
    }
    assert!(timeout(QUIET, peer.recv(&mut [0])).await.is_err());
    assert_eq!(echoes(&rig, V4).await.0, 40, "other flows are as fast as before");
}

#[tokio::test]
#[ignore = "needs root"]
async fn no_reply_is_refused_whatever_the_shape_of_a_stateful_output_chain() {
    let chain = |policy: &str, rules: &str| {
        format!(
            "nft 'table ip wall {{ chain out {{ type filter hook output priority 0; policy {policy}; {rules}; }}; }}'"
        )
    };
    for script in [
        "iptables-nft -A OUTPUT -p 17 -m conntrack --ctstate NEW -j DROP".into(),
        chain("accept", "ct state new drop; udp sport 7000 accept"),
        chain("drop", "ct state new return; udp sport 7000 accept"),
    ] {
        for rig in before_and_after(&script).await {
            echoes(&rig, V4).await;
            rig.warm(V4).await;
        }
    }
}

#[tokio::test]
#[ignore = "needs root"]
async fn replies_to_a_flow_that_was_masqueraded_to_our_port_are_not_ours() {
    let rig = Rig::new(Lab::pair());
    rig.change(&nat("postrouting", "udp sport 5555 masquerade to :7000"));
    let other = kernel_socket(&rig.lab.server, "0.0.0.0:5555");
    let peer = kernel_socket(&rig.lab.client, "0.0.0.0:9");
    other.send_to(b"x", "192.0.2.2:9").await.unwrap();
    assert_eq!(patiently(peer.recv_from(&mut [0])).await.unwrap().1, V4);
    catch_up(&rig.nic);
    peer.send_to(b"x", V4).await.unwrap();
    patiently(other.recv(&mut [0])).await.unwrap();
    assert!(rig.receives_nothing().await);
    rig.warm(V4).await;
}

#[tokio::test]
#[ignore = "needs root"]
async fn nat_that_conntrack_does_not_report_keeps_the_port_with_the_kernel() {
    let stateless = "nft 'table ip raw {
        chain in { type filter hook prerouting priority raw; udp dport 443 udp dport set 7000; }
        chain out { type filter hook output priority raw; udp sport 7000 udp sport set 443; }
    }'";
    let silenced = nat("prerouting", "udp dport 443 redirect to :7000")
        + "; echo 0 > /proc/sys/net/netfilter/nf_conntrack_events";
    let masked = nat("prerouting", "udp dport 443 ct event set label redirect to :7000");
    let off = "conntrack events are off";
    for (script, kind) in [(stateless, "stateless NAT"), (&silenced, off), (&masked, off)] {
        for rig in before_and_after(script).await {
            until(|| rig.nic.kernel_reason().is_some_and(|reason| reason.contains(kind))).await;
            assert_eq!(echoes(&rig, port(V4, 443)).await, (0, 0));
            assert_eq!(rig.nic.datapath(), Datapath::Kernel);
        }
    }
}

#[tokio::test]
#[ignore = "needs root"]
async fn a_port_returns_to_af_xdp_once_conntrack_can_be_followed_again() {
    let set_events = |value| format!("echo {value} > /proc/sys/net/netfilter/nf_conntrack_events");
    let lab = Lab::pair();
    lab.server.run(&nat("prerouting", "udp dport 443 redirect to :7000"));
    let rig = Rig::new(lab);
    rig.warm(V4).await;
    rig.lab.server.run(&set_events(0));
    until(|| rig.nic.datapath() == Datapath::Kernel).await;
    // No event will ever announce this flow, so only a new dump of the table can show it.
    let unannounced = kernel_socket(&rig.lab.client, "[::]:0");
    echo(&rig.socket, &unannounced, port(V4, 443), b"x").await;

    rig.lab.server.run(&set_events(1));
    rig.warm(V4).await;
    for _ in 0..40 {
        // This fails unless the reply comes from the port that was dialled.
        echo(&rig.socket, &unannounced, port(V4, 443), b"x").await;
        sleep(Duration::from_millis(5)).await;
    }
}

#[tokio::test]
#[ignore = "needs root"]
async fn a_renamed_chain_is_followed_under_its_new_name() {
    let lab = Lab::pair();
    lab.server.run(
        "nft 'table inet wall { chain old { }; \
         chain in { type filter hook input priority 0; jump old; }; }'",
    );
    let rig = Rig::new(lab);
    rig.warm(V4).await;
    rig.lab.server.run("nft rename chain inet wall old new");
    rig.lab
        .server
        .run("nft add rule inet wall new udp dport 7000 limit rate over 1000/second drop");
    rig.settle(V4, Route { inbound: false, outbound: true }).await;
    rig.lab.server.run("nft flush chain inet wall new");
    rig.warm(V4).await;
}

//! The host's policy, which holds for our TCP as it does for the kernel's.

use std::time::{Duration, Instant};

use qxdp_lab::{Hook, Host, Lab};
use qxdp_tcp::TcpStream;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    time::{sleep, timeout},
};

use crate::rig::{MIB, Rig, Segments, V4, V6, dial, exchange, open, warm_up};

const QUIET: Duration = Duration::from_millis(700);
/// The time within which a change must reach running flows.
const REACTION: Duration = Duration::from_secs(2);
/// The least time from one renewal of a lease to the next: 17 ticks of 100 ms, less a part of one.
const RENEWAL_INTERVAL: Duration = Duration::from_millis(1600);
/// The most segments that the default send buffer of 128 KiB can have in flight.
const MAX_FLIGHT_SEGMENTS: u64 = 128;

fn chain(hook: &str, body: &str) -> String {
    format!(
        "nft 'table inet wall {{ chain c {{ type filter hook {hook} priority 0; {body}; }}; }}'"
    )
}

/// Each refuses the client's flow to port 8080 in one direction.
fn refusals() -> Vec<String> {
    let ipsec = "ip xfrm policy add proto tcp";
    vec![
        chain("input", "tcp dport 8080 ip saddr 192.0.2.2 drop"),
        chain("output", "tcp sport 8080 ip daddr 192.0.2.2 drop"),
        chain("input", "tcp dport 8080 ct state { new, established, invalid } drop"),
        "iptables-legacy -t raw -A PREROUTING -p 6 -s 192.0.2.2 -j DROP".into(),
        format!("{ipsec} dport 8080 dst 192.0.2.1 dir in action block"),
        format!("{ipsec} sport 8080 src 192.0.2.1 dir out action block"),
        // Without a security association, the kernel's TCP sends nothing.
        format!("{ipsec} sport 8080 src 192.0.2.1 dir out tmpl proto esp mode transport"),
    ]
}

fn segments_received(host: &Host) -> u64 {
    host.kernel_counter("TcpInSegs")
}

#[tokio::test]
#[ignore = "needs root"]
async fn what_the_host_refuses_never_connects() {
    for script in refusals() {
        let lab = Lab::pair();
        lab.server.run(&script);
        let rig = Rig::new(lab);
        assert!(timeout(QUIET, dial(&rig.lab.client, V4)).await.is_err(), "{script}");
        assert_eq!(segments_received(&rig.lab.client), 0, "{script}");
    }
}

#[tokio::test]
#[ignore = "needs root"]
async fn a_refusal_stops_a_running_connection_within_two_seconds() {
    let mut running = Vec::new();
    for script in refusals() {
        let rig = Rig::new(Lab::pair());
        let (mut ours, mut theirs) = rig.connect(V4).await;
        warm_up(&rig.nic, &mut ours, &mut theirs).await;
        rig.lab.server.run(&script);
        running.push((script, rig, ours, theirs));
    }
    sleep(REACTION).await;
    for (script, _rig, mut ours, mut theirs) in running {
        let echo = async {
            theirs.write_u8(1).await?;
            let byte = ours.read_u8().await?;
            ours.write_u8(byte).await?;
            theirs.read_u8().await
        };
        assert!(!matches!(timeout(QUIET, echo).await, Ok(Ok(_))), "{script}");
    }
}

#[tokio::test]
#[ignore = "needs root"]
async fn a_connection_that_we_open_is_never_plaintext_under_ipsec_that_names_its_port() {
    let lab = Lab::pair();
    lab.client.run("ip xfrm policy add proto tcp dport 8080 dst 192.0.2.1 dir out tmpl proto esp");
    let nic = open(&lab.client);
    lab.client.enter();
    assert!(!matches!(timeout(QUIET, TcpStream::connect(&nic, V4)).await, Ok(Ok(_))));
    assert_eq!(segments_received(&lab.server), 0);
}

#[tokio::test]
#[ignore = "needs root"]
async fn a_policy_that_judges_by_flow_leaves_a_connection_on_the_rings() {
    let lab = Lab::pair();
    lab.server.run(&chain("input", "ip saddr 203.0.113.7 drop; ip6 saddr 2001:db8::7 drop"));
    lab.server.run(&chain("output", "ip daddr 203.0.113.7 drop").replace("wall", "out"));
    lab.server.run("echo 2 > /proc/sys/net/ipv4/conf/all/rp_filter");
    let rig = Rig::new(lab);
    for address in [V4, V6] {
        let before = rig.nic.stats();
        let started = Instant::now();
        let (mut ours, mut theirs) = rig.connect(address).await;
        let warm = warm_up(&rig.nic, &mut ours, &mut theirs).await;
        assert!(warm.rx_kernel_packets > before.rx_kernel_packets, "a flow starts in the kernel");
        exchange(ours, theirs, 8 * MIB).await;

        // Only renewals may take the kernel, so a run that ends before the first allows nothing.
        let segments = Segments::since(&rig.nic, &warm);
        let renewals = started.elapsed().div_duration_f64(RENEWAL_INTERVAL) as u64;
        assert!(segments.rx_xdp > 0 && segments.rx_kernel <= renewals, "{segments:?}");
        // Replies go back the way that the peer's latest segment came, so one flight can follow each
        // renewal that was received.
        let replies = segments.rx_kernel * MAX_FLIGHT_SEGMENTS;
        assert!(segments.tx_xdp > 0 && segments.tx_kernel <= renewals + replies, "{segments:?}");
    }
    assert_eq!(rig.lab.server.kernel_counter("TcpOutSegs"), 0, "the kernel has answered");
}

#[tokio::test]
#[ignore = "needs root"]
async fn under_a_policy_that_judges_each_packet_the_kernels_tcp_serves() {
    let lab = Lab::pair();
    let _program = lab.server.drop_with_tcx("eth0", Hook::Ingress, u16::MAX);
    let rig = Rig::new(lab);
    let (ours, theirs) = rig.connect(V4).await;
    exchange(ours, theirs, MIB).await;
    assert!(rig.listener.stats().is_none() && segments_received(&rig.lab.server) > 0);
}

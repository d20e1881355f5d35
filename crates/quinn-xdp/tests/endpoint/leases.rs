//! QUIC behind a stateful firewall, whose flows renew their leases as they run.

use std::time::{Duration, Instant};

use qxdp_lab::Lab;

use crate::support::{End, MIB, V4, answer, eth0, exchange};

const FIREWALL: &str = "nft 'table inet wall {
    set banned { type ipv4_addr; }
    chain in {
        type filter hook input priority 0; policy drop
        ip saddr @banned drop; ct state established accept; meta l4proto 58 accept; udp dport 4433 accept
    }
}'";

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs root"]
async fn renewing_a_lease_causes_no_retransmission() {
    let lab = Lab::pair();
    lab.send_packets_singly().unwrap();
    let hosts = [&lab.server, &lab.client];
    for host in hosts {
        host.run(FIREWALL);
    }
    let server = End::listener(&lab.server, eth0());
    let client = End::client(&lab.client, eth0());
    let accept = async { server.endpoint.accept().await.unwrap().await.unwrap() };
    let (accepted, connection) = tokio::join!(accept, client.connect(V4));
    tokio::spawn(answer(accepted.clone()));
    let lost = || [&accepted, &connection].map(|end| end.stats().path.lost_packets);
    exchange(&connection, 4 * MIB).await;
    let before = [server.nic.stats(), client.nic.stats()];
    let lost_before = lost();

    // Leases end by age, and each ban of somebody else has them renewed early.
    let started = Instant::now();
    let banning = hosts.map(|host| {
        let host = host.clone();
        let script = "sleep 2; for n in $(seq 12); do \
                          nft add element inet wall banned { 203.0.113.$n }; sleep 0.2; \
                      done";
        std::thread::spawn(move || host.run(script))
    });
    while started.elapsed() < Duration::from_secs(4) || !banning.iter().all(|ban| ban.is_finished())
    {
        exchange(&connection, 8 * MIB).await;
    }

    assert_eq!(lost(), lost_before);
    for (end, before) in [server, client].iter().zip(before) {
        let stats = end.nic.stats();
        let renewals = [
            stats.rx_kernel_packets - before.rx_kernel_packets,
            stats.tx_kernel_packets - before.tx_kernel_packets,
        ];
        let fast = [stats.rx_xdp_packets, stats.tx_xdp_packets];
        assert!(renewals.iter().all(|&count| count >= 10), "{stats:?}");
        assert!(renewals.iter().zip(fast).all(|(&slow, fast)| 100 * slow < fast), "{stats:?}");
    }
}

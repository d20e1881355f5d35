//! The host's other traffic, while a download fills a slow wire.

use std::time::{Duration, Instant};

use quinn_xdp::{Datapath, XdpMode};
use qxdp_lab::{
    Lab,
    nics::{Driver, VIRTIO_3_MBIT, VIRTIO_12_MBIT},
};
use tokio::{task::spawn_blocking, time::sleep};

use crate::support::{Download, End, MIB, V4, auto, connect, patiently, stock_client, warm_up};

const PINGS: usize = 20;

#[derive(Debug)]
struct Outcome {
    answered: usize,
    /// A ping that was not answered counts as infinitely slow.
    median_ms: f64,
    megabits_per_second: f64,
}

#[test]
fn pings_are_answered_beside_a_download_at_3_mbit() {
    compare_with_a_kernel_socket(VIRTIO_3_MBIT);
}

#[test]
fn pings_are_answered_beside_a_download_at_12_mbit() {
    compare_with_a_kernel_socket(VIRTIO_12_MBIT);
}

fn compare_with_a_kernel_socket(driver: Driver) {
    let lab = driver.lab();
    lab.server.run("tc qdisc replace dev eth0 root fq_codel");
    // The kernel socket goes last, since it leaves a high byte queue limit that hides starvation.
    let copy = ping_beside_a_download(&lab, XdpMode::Native, Datapath::Native);
    let zero_copy = ping_beside_a_download(&lab, XdpMode::ZeroCopy, Datapath::ZeroCopy);
    let kernel = ping_beside_a_download(&lab, XdpMode::Off, Datapath::Kernel);

    println!("copy: {copy:.1?}\nzero-copy: {zero_copy:.1?}\nkernel: {kernel:.1?}");
    assert_eq!(kernel.answered, PINGS);
    for ours in [copy, zero_copy] {
        assert_eq!(ours.answered, PINGS);
        assert!(ours.median_ms < 1.5 * kernel.median_ms + 20.0);
        assert!(ours.megabits_per_second > 0.75 * kernel.megabits_per_second);
    }
}

/// Each call has its own runtime, whose end frees the NIC's queue for the next.
#[tokio::main(flavor = "current_thread")]
async fn ping_beside_a_download(lab: &Lab, mode: XdpMode, datapath: Datapath) -> Outcome {
    let server = End::server(&lab.server, auto().mode(mode));
    assert_eq!(server.nic.datapath(), datapath);
    lab.wait_for_carrier().unwrap();
    let connection = connect(&stock_client(&lab.client), V4).await;
    if datapath != Datapath::Kernel {
        _ = warm_up(&[&server.nic], &connection).await;
    }
    let mut download = Download::start(&connection, 1024 * MIB).await;
    // By then the congestion window exceeds what the wire holds.
    download.advance(MIB / 4).await;

    let mut ping = lab.client.command("ping");
    ping.args(["-n", "-i", "0.1", "-w", "4", "-c", &PINGS.to_string(), &V4.ip().to_string()]);
    let before = server.nic.stats();
    let received_before = connection.stats().udp_rx.bytes;
    let started = Instant::now();
    let output = tokio::select! {
        output = spawn_blocking(move || ping.output()) => output.unwrap().unwrap(),
        _ = download.finish() => panic!("the download ended before the pings"),
    };
    let bits = 8 * (connection.stats().udp_rx.bytes - received_before);
    let megabits_per_second = bits as f64 / started.elapsed().as_secs_f64() / 1e6;
    let after = server.nic.stats();
    connection.close(0u32.into(), b"");
    patiently(wait_for_an_idle_wire(lab)).await;

    if datapath != Datapath::Kernel {
        let by_xdp = after.tx_xdp_packets - before.tx_xdp_packets;
        let by_kernel = after.tx_kernel_packets - before.tx_kernel_packets;
        assert!(by_xdp > 100 && by_kernel == 0, "{before:?} {after:?}");
    }
    let mut times = round_trips(&String::from_utf8_lossy(&output.stdout));
    let answered = times.len();
    times.resize(PINGS, f64::INFINITY);
    times.sort_by(f64::total_cmp);
    Outcome { answered, median_ms: times[PINGS / 2], megabits_per_second }
}

/// Attaching and detaching reset the NIC's queue, and QEMU aborts if that still has frames to send.
async fn wait_for_an_idle_wire(lab: &Lab) {
    let received = || lab.client.run("cat /sys/class/net/eth0/statistics/rx_packets");
    let mut last = received();
    loop {
        sleep(Duration::from_millis(300)).await;
        let now = received();
        if now == last {
            return;
        }
        last = now;
    }
}

/// The milliseconds that each of the first [`PINGS`] took. With a deadline, ping sends more.
fn round_trips(output: &str) -> Vec<f64> {
    let parse = |line: &str| {
        let field = |name| line.split(' ').find_map(|word| word.strip_prefix(name));
        let sequence: usize = field("icmp_seq=")?.parse().ok()?;
        field("time=")?.parse().ok().filter(|_| sequence <= PINGS)
    };
    output.lines().filter_map(parse).collect()
}

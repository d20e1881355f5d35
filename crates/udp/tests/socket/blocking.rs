//! Calls that must not hold up the thread that makes them.
//!
//! A loaded host can delay any call, so these tests leave out the time spent waiting for a core.

use std::{
    net::Ipv4Addr,
    thread,
    time::{Duration, Instant},
};

use qxdp_lab::{Host, Lab};
use qxdp_udp::{Interface, Rules, Transmit, UdpSocket};
use rustix::process::{Resource, getrlimit, setrlimit};
use tokio::time::sleep;

use crate::rig::{Rig, V4, at, bind, patiently, send_until_fast, thread_cpu_time};

/// Measures how long this thread runs or sleeps, without the time that it waits for a core.
struct Stopwatch {
    started: Instant,
    earlier_wait: Duration,
}

impl Stopwatch {
    fn start() -> Self {
        Self { earlier_wait: time_on_run_queue(), started: Instant::now() }
    }

    fn elapsed(&self) -> Duration {
        self.started.elapsed().saturating_sub(time_on_run_queue() - self.earlier_wait)
    }
}

/// This is zero on a kernel that does not keep the figure, which only makes the tests stricter.
fn time_on_run_queue() -> Duration {
    let figures = std::fs::read_to_string("/proc/thread-self/schedstat").unwrap_or_default();
    Duration::from_nanos(figures.split(' ').nth(1).map_or(0, |nanos| nanos.parse().unwrap()))
}

/// The only handle on an interface, with frames that the rate cap holds back for ten seconds.
async fn socket_with_stuck_frames(host: &Host) -> UdpSocket {
    let nic = host.within(|| Interface::builder("eth0").max_rate(64_000).open()).unwrap();
    let socket = bind(host, &nic, "0.0.0.0:7000");
    send_until_fast(&nic, &socket, at("192.0.2.2")).await;
    let mut transmit = Transmit::new(at("192.0.2.2"), &[0; 64 * 1400]);
    transmit.segment_size = Some(1400);
    patiently(socket.send_batch(&[transmit])).await.unwrap();
    assert!(nic.stats().frames_sending >= 32, "{:?}", nic.stats());
    socket
}

#[tokio::test]
#[ignore = "needs root"]
async fn dropping_the_last_socket_in_a_task_does_not_wait_for_its_frames() {
    let lab = Lab::pair();
    let socket = socket_with_stuck_frames(&lab.server).await;
    let stopwatch = Stopwatch::start();
    drop(socket);
    // The wait must not just move to another task of this thread.
    sleep(Duration::from_millis(5)).await;
    let held_up = stopwatch.elapsed();
    assert!(held_up < Duration::from_millis(100), "{held_up:?}");
    while lab.server.xdp_program("eth0").is_some() {
        assert!(stopwatch.elapsed() < Duration::from_secs(5), "still attached");
        sleep(Duration::from_millis(20)).await;
    }
}

#[tokio::test]
#[ignore = "needs root"]
async fn an_interface_that_was_dropped_with_stuck_frames_opens_again_at_once() {
    let lab = Lab::pair();
    for _ in 0..3 {
        drop(socket_with_stuck_frames(&lab.server).await);
    }
    Rig::new(lab).warm(V4).await;
}

#[tokio::test]
#[ignore = "needs root"]
async fn the_counters_can_be_read_while_rules_load() {
    let rig = Rig::new(Lab::pair());
    let mut rules = Rules::new();
    for index in 0..Rules::MAX_PREFIXES.min(60_000) as u32 {
        rules.deny(&Ipv4Addr::from_bits(0xc612_0000 + 2 * index).to_string()).unwrap();
    }
    let nic = rig.nic.clone();
    let started = Instant::now();
    let loading = thread::spawn(move || nic.set_rules(rules).unwrap());
    let mut longest = Duration::ZERO;
    while !loading.is_finished() {
        let stopwatch = Stopwatch::start();
        rig.nic.stats();
        longest = longest.max(stopwatch.elapsed());
        thread::sleep(Duration::from_millis(1));
    }
    loading.join().unwrap();
    let load = started.elapsed();
    assert!(longest < load / 4, "a call took {longest:?}, and the whole load {load:?}");
    rig.warm(V4).await;
}

#[tokio::test]
#[ignore = "needs root"]
async fn the_cost_of_a_socket_does_not_grow_with_the_number_that_are_open() {
    let mut limit = getrlimit(Resource::Nofile);
    limit.current = limit.maximum;
    setrlimit(Resource::Nofile, limit).unwrap();
    let rig = Rig::new(Lab::pair());
    let open = |count: usize| -> Vec<UdpSocket> {
        let bind = |_| rig.nic.bind("0.0.0.0:0".parse().unwrap()).unwrap();
        rig.lab.server.within(|| (0..count).map(bind).collect())
    };
    let cost_of_200 = || {
        let before = thread_cpu_time();
        for _ in 0..200 {
            drop(open(1));
        }
        thread_cpu_time() - before
    };

    let alone = cost_of_200();
    let _others = open(1000);
    let among_many = cost_of_200();
    assert!(among_many < 3 * alone, "{alone:?} alone, and {among_many:?} among 1,000");
    rig.warm(V4).await;
}

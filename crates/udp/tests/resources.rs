//! Descriptors, mappings and threads. Alone in its program, so that the counts are its own.

#![cfg(all(target_os = "linux", not(quinn_xdp_kernel_only)))]

use std::{fs, process::Command};

use qxdp_lab::{Lab, Process};
use qxdp_udp::{Interface, Wait};

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs root"]
async fn a_hundred_opens_work_and_leak_nothing_even_to_a_child() {
    let lab = Lab::with_queues(2);
    let open = || {
        lab.server.within(|| {
            let nic = Interface::builder("eth0").wait(Wait::Spin).open().unwrap();
            nic.bind("[::]:7000".parse().unwrap()).unwrap()
        })
    };
    let held = || {
        let shared = fs::read_to_string("/proc/self/maps")
            .unwrap()
            .lines()
            .filter(|line| line.contains(" rw-s "))
            .count();
        let [descriptors, threads] =
            ["fd", "task"].map(|kind| fs::read_dir(format!("/proc/self/{kind}")).unwrap().count());
        (descriptors, threads, shared)
    };
    let socket = open();
    let _child = Process::spawn(Command::new("sleep").arg("600"));
    drop(socket);

    // Inside a runtime, closing goes on in the background.
    qxdp_lab::eventually("the first is closed", || held().2 == 0);
    let before = held();
    for _ in 0..100 {
        // The socket closes while its shard's task spins on another thread, and must be free at once.
        let _socket = open();
        std::thread::sleep(std::time::Duration::from_millis(1));
    }
    qxdp_lab::eventually("everything is released", || {
        let (descriptors, threads, shared) = held();
        descriptors <= before.0 && threads <= before.1 && shared == 0
    });
    assert_eq!(lab.server.xdp_program("eth0"), None);
}

//! Queues and devices that come and go while sockets are open.

use std::time::Instant;

use qxdp_lab::Lab;
use qxdp_udp::{Datapath, Interface, XdpMode};

use crate::rig::{Rig, Route, V4, V6, assert_detached, echo, kernel_socket, patiently, until};

/// Echoes from many ports, and returns how many requests came through the kernel.
async fn slow_requests(rig: &Rig) -> u64 {
    let before = rig.nic.stats().rx_kernel_packets;
    for _ in 0..64 {
        echo(&rig.socket, &kernel_socket(&rig.lab.client, "[::]:0"), V4, b"hello").await;
    }
    rig.nic.stats().rx_kernel_packets - before
}

#[tokio::test]
#[ignore = "needs root"]
async fn queues_that_are_added_are_followed_and_the_program_stays() {
    let lab = Lab::with_queues(4);
    lab.client.run("ethtool -L eth0 tx 1");
    lab.server.run("ethtool -L eth0 rx 1");
    let rig = Rig::with(lab, |builder| builder.follow_devices(true).workers(2));
    let program = rig.lab.server.xdp_program("eth0");
    for count in [2, 4] {
        rig.lab.server.run(&format!("ethtool -L eth0 rx {count}"));
        rig.lab.client.run(&format!("ethtool -L eth0 tx {count}"));
        let changed = Instant::now();
        until(|| rig.nic.stats().queues == count).await;
        rig.warm(V4).await;
        println!("{count} queues were fast after {:.0?}", changed.elapsed());
        assert_eq!(slow_requests(&rig).await, 0);
    }
    assert_eq!((rig.lab.server.xdp_program("eth0"), rig.nic.stats().frames_lost), (program, 0));
}

#[tokio::test]
#[ignore = "needs root"]
async fn a_device_that_is_made_again_returns_to_the_fast_path() {
    let rig = Rig::with(Lab::pair(), |builder| builder.follow_devices(true).workers(2));
    let Lab { server, client, .. } = &rig.lab;
    rig.warm(V4).await;
    // The second time, the new device is there before the old one is missed.
    for (queues, waits) in [(4, true), (2, false)] {
        server.run("ip link delete eth0");
        if waits {
            until(|| rig.nic.kernel_reason().is_some_and(|reason| reason.contains("gone"))).await;
        }
        server.connect("eth0", client, "eth0", queues).unwrap();
        Lab::direct(server.clone(), client.clone()).unwrap();
        let made = Instant::now();
        rig.warm(V4).await;
        println!("the device was fast after {:.0?}", made.elapsed());
        rig.warm(V6).await;
        assert_eq!((rig.nic.datapath(), rig.nic.stats().queues), (Datapath::Native, queues.into()));
    }
}

#[tokio::test]
#[ignore = "needs root"]
async fn with_a_fallback_a_device_that_is_missing_or_taken_is_waited_for() {
    let lab = Lab::pair();
    let other = lab.server.within(|| Interface::open("eth0")).unwrap();
    let rig =
        Rig::with(lab, |builder| builder.interface("eth1").follow_devices(true).fallback(true));
    assert!(rig.nic.kernel_reason().unwrap().contains("already runs"));
    rig.settle(V4, Route::KERNEL).await;
    drop(other);
    rig.warm(V4).await;
    rig.lab.server.connect("eth1", &rig.lab.client, "eth1", 1).unwrap();
    rig.lab.server.run("ip link set eth1 up");
    until(|| rig.nic.devices().len() == 2).await;
}

#[tokio::test]
#[ignore = "needs root"]
async fn queues_pass_between_interfaces_under_a_hook_that_stays_filled() {
    let rig = Rig::with(Lab::with_queues(2), |builder| builder.standby(true));
    let server = &rig.lab.server;
    assert!(server.xdp_program("eth0").is_none() && rig.nic.hooks().unwrap().is_empty());
    assert!(rig.nic.kernel_reason().unwrap().contains("stands by"));
    rig.settle(V4, Route::KERNEL).await;
    rig.nic.take_queues(Vec::new()).unwrap();
    rig.warm(V4).await;

    let successor = server.within(|| Interface::builder("eth0").standby(true).open()).unwrap();
    let first = server.xdp_program("eth0");
    let hooks = rig.nic.hooks().unwrap();
    // What is on the rings when they are released is not lost.
    rig.peer.send_to(b"late", V4).await.unwrap();
    std::thread::sleep(crate::rig::QUIET);
    rig.nic.release_queues().unwrap();
    assert_eq!((rig.receive().await.0, server.xdp_program("eth0")), (b"late".into(), first));
    rig.settle(V4, Route::KERNEL).await;
    successor.take_queues(hooks).unwrap();
    let second = server.xdp_program("eth0");
    assert!(second.is_some() && second != first && successor.datapath() == Datapath::Native);

    // A hook is not taken from someone who still has the queues.
    let error = rig.nic.take_queues(successor.hooks().unwrap()).unwrap_err();
    assert!(error.to_string().contains("holds queue 0") && server.xdp_program("eth0") == second);
    let hooks = successor.hooks().unwrap();
    drop(successor);
    rig.nic.take_queues(hooks).unwrap();
    patiently(rig.warm(V6)).await;
    rig.nic.release_queues().unwrap();
    assert_detached(server);

    let error = server.within(|| Interface::open("eth0")).unwrap().release_queues().unwrap_err();
    assert!(error.to_string().contains("standby(true)"), "{error}");
}

#[tokio::test]
#[ignore = "needs root"]
async fn a_successor_in_auto_mode_leaves_no_generic_hook_behind() {
    let bridge =
        "ip link set eth0 down; ip link set eth0 name port; ip link add eth0 up type bridge";
    for (script, shares, datapath) in [
        (":", false, Datapath::Native),
        (":", true, Datapath::Native),
        (bridge, false, Datapath::Kernel),
    ] {
        let lab = Lab::pair();
        lab.server.run(script);
        let open = |mode| {
            let mut builder = Interface::builder("eth0").mode(mode).standby(true);
            if shares {
                builder = builder.queues([0]);
            }
            lab.server.within(|| builder.open()).unwrap()
        };
        let is_generic = || lab.server.run("ip link show eth0").contains("xdpgeneric");
        let old = open(XdpMode::Generic);
        old.take_queues(Vec::new()).unwrap();
        let offered = old.hooks().unwrap();
        let kept = old.hooks().unwrap();
        old.release_queues().unwrap();

        let new = open(XdpMode::Auto);
        new.take_queues(offered).unwrap();
        assert_eq!(new.devices().first().map_or(Datapath::Kernel, |nic| nic.datapath), datapath);
        assert!(!is_generic());

        // The old process can still take its queues back if the new one fails.
        new.release_queues().unwrap();
        old.take_queues(kept).unwrap();
        assert!(is_generic());
    }
}

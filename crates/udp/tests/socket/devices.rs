//! Opening and closing, and what an operator does to devices.

use qxdp_lab::{Host, Lab};
use qxdp_udp::{Builder, Datapath, Error, Interface, Wait, XdpMode};

use crate::rig::{
    Rig, Route, V4, V6, assert_detached, at, bind, cpu_share, echo, kernel_socket, open, until,
};

fn refusal(host: &Host, builder: Builder) -> String {
    host.within(|| builder.open()).unwrap_err().to_string()
}

#[tokio::test]
#[ignore = "needs root"]
async fn bad_options_are_explained_and_leave_nothing_attached() {
    let lab = Lab::pair();
    for (builder, expected) in [
        (Interface::builder("eth0").rx_ring(511), "511 is not possible: use a power of two"),
        (Interface::builder("eth0").rx_ring(511).fallback(true), "511 is not possible"),
        (Interface::builder("eth0").frame_size(1500), "use 2048 or 4096"),
        (Interface::builder("eth0").batch_size(0), "use 1 to 4096"),
        (Interface::builder("eth0").workers(0), "use 1 to 256"),
        (Interface::builder("eth0").memory_budget(1000), "raise the budget"),
        (Interface::builder("eth0").mode(XdpMode::ZeroCopy), "the veth driver offers no zero-copy"),
        (Interface::builder("etho"), "no interface named \"etho\": use one of eth0"),
        (Interface::builder("eth0\0"), "no interface named"),
        (Interface::builder(""), "no interface named"),
        (Interface::builder("lo"), "not an Ethernet interface"),
    ] {
        let message = refusal(&lab.server, builder);
        assert!(message.contains(expected), "{message}");
        assert_detached(&lab.server);
    }

    let _taken = kernel_socket(&lab.server, "0.0.0.0:7000");
    let nic = open(&lab.server);
    let message = lab.server.within(|| nic.bind(V4)).unwrap_err().to_string();
    assert!(message.contains("choose another port"), "{message}");
    let elsewhere = lab.client.within(|| nic.bind("0.0.0.0:1".parse().unwrap()));
    assert!(elsewhere.unwrap_err().to_string().contains("another network namespace"));
    drop(nic);
    assert_detached(&lab.server);
}

#[tokio::test]
#[ignore = "needs root"]
async fn a_second_program_is_refused_by_name_and_the_first_is_undisturbed() {
    for first in [XdpMode::Native, XdpMode::Generic] {
        let rig = Rig::with(Lab::pair(), |builder| builder.mode(first));
        let id = rig.lab.server.xdp_program("eth0").unwrap();
        let error = rig.lab.server.within(|| Interface::open("eth0")).unwrap_err();
        assert!(matches!(error, Error::Occupied { .. }));
        assert!(error.to_string().contains(&format!("\"quinn_xdp\" (id {id}")), "{error}");
        let advice = format!("stop process {} (", std::process::id());
        assert!(error.to_string().contains(&advice), "{error}");
        rig.warm(V4).await;
    }
}

#[tokio::test]
#[ignore = "needs root"]
async fn every_queue_is_served_even_with_one_for_sending() {
    for (queues, tx) in [(4, 4), (4, 1), (64, 64)] {
        let lab = Lab::with_queues(queues);
        lab.server.run(&format!("ethtool -L eth0 tx {tx}"));
        let rig = Rig::with(lab, |builder| builder.workers(2));
        for _ in 0..64 {
            let peer = kernel_socket(&rig.lab.client, "[::]:0");
            let sent = rig.nic.stats().tx_xdp_packets;
            while rig.nic.stats().tx_xdp_packets == sent {
                echo(&rig.socket, &peer, V4, b"hello").await;
            }
        }
        let stats = rig.nic.stats();
        assert!(stats.rx_kernel_packets == 0 && stats.queues == u64::from(queues), "{stats:?}");
        assert!(stats.frame_memory_bytes <= 64 << 20);
        let used =
            rig.lab.server.run("ethtool -S eth0 | grep -cE 'rx_queue_[0-9]+_xdp_redirect: [1-9]'");
        assert!(used.trim().parse::<u32>().unwrap() >= 4, "the peers reached only {used} queues");
    }
}

#[tokio::test]
#[ignore = "needs root"]
async fn a_queue_added_later_is_served_through_the_kernel() {
    let lab = Lab::with_queues(4);
    lab.client.run("ethtool -L eth0 tx 1");
    lab.server.run("ethtool -L eth0 rx 1");
    let rig = Rig::new(lab);
    rig.lab.server.run("ethtool -L eth0 rx 4");
    rig.lab.client.run("ethtool -L eth0 tx 4");
    rig.lab.wait_for_carrier().unwrap();
    for _ in 0..64 {
        echo(&rig.socket, &kernel_socket(&rig.lab.client, "[::]:0"), V4, b"hello").await;
    }
    assert!(rig.nic.stats().rx_kernel_packets > 0);
}

#[tokio::test]
#[ignore = "needs root"]
async fn auto_uses_the_kernel_on_a_device_that_has_only_generic_mode() {
    for (driver, script) in [
        ("bridge", "ip link add eth0 type bridge; ip link set port master eth0 up"),
        ("macvlan", "ip link add eth0 link port type macvlan; ip link set port up"),
    ] {
        let lab = Lab::pair();
        lab.server.run("ip address flush eth0; ip link set eth0 down; ip link set eth0 name port");
        lab.server.run(script);
        lab.server.configure("eth0", &["192.0.2.1/24"]).unwrap();
        lab.wait_for_carrier().unwrap();

        let cause = format!("the {driver} driver offers no native XDP");
        let message = refusal(&lab.server, Interface::builder("eth0").mode(XdpMode::Native));
        assert!(message.contains(&cause), "{message}");
        for follows in [false, true] {
            let builder = Interface::builder("eth0").follow_devices(follows);
            let nic = lab.server.within(|| builder.open()).unwrap();
            assert_eq!((nic.datapath(), lab.server.xdp_program("eth0")), (Datapath::Kernel, None));
            let reason = nic.kernel_reason().unwrap();
            assert!(reason.contains(&cause) && reason.contains("`generic`"), "{reason}");
            let socket = bind(&lab.server, &nic, "[::]:7000");
            echo(&socket, &kernel_socket(&lab.client, "[::]:0"), V4, b"hello").await;
        }

        let rig = Rig::with(lab, |builder| builder.mode(XdpMode::Generic));
        assert_eq!(rig.nic.datapath(), Datapath::Generic);
        rig.warm(V4).await;
        assert_eq!(rig.echo(V4, &[7; 8000]).await.1, Route::KERNEL);
    }
}

#[tokio::test]
#[ignore = "needs root"]
async fn auto_does_not_join_a_hook_that_is_shared_in_generic_mode() {
    let lab = Lab::with_queues(2);
    let open = |queue, mode| {
        let builder = Interface::builder("eth0").queues([queue]).mode(mode).standby(true);
        lab.server.within(|| builder.open()).unwrap()
    };
    let owners = [0, 1].map(|queue| open(queue, XdpMode::Generic));
    for owner in &owners {
        owner.take_queues(Vec::new()).unwrap();
    }
    let dispatcher = lab.server.xdp_program("eth0");
    let hooks = owners[1].hooks().unwrap();
    owners[1].release_queues().unwrap();

    // The first is a newcomer, and the second a successor, which must leave the hook to its owner.
    for hooks in [Vec::new(), hooks] {
        let nic = open(1, XdpMode::Auto);
        nic.take_queues(hooks).unwrap();
        assert_eq!(nic.datapath(), Datapath::Kernel);
        let reason = nic.kernel_reason().unwrap();
        assert!(reason.contains("held in generic mode"), "{reason}");
        assert_eq!(lab.server.xdp_program("eth0"), dispatcher);
    }
}

#[tokio::test]
#[ignore = "needs root"]
async fn a_jumbo_link_runs_natively_and_loses_no_size() {
    for (ours, theirs) in [(9000, 9000), (1500, 9000)] {
        let lab = Lab::pair();
        lab.server.run(&format!("ip link set eth0 mtu {ours}"));
        lab.client.run(&format!("ip link set eth0 mtu {theirs}"));
        let rig = Rig::new(lab);
        assert_eq!(rig.nic.datapath(), Datapath::Native);
        for address in [V4, V6] {
            rig.warm(address).await;
            assert!(rig.echo(address, &[7; 1400]).await.1.inbound);
            for len in (1400..ours - 48).step_by(53) {
                rig.echo(address, &vec![7; len]).await;
            }
        }
        assert_eq!(rig.nic.stats().rx_dropped_undelivered, 0);
    }
}

#[tokio::test]
#[ignore = "needs root"]
async fn an_interface_that_carries_nothing_says_why() {
    let macvlan = "ip link add upper link eth0 type macvlan";
    for (script, expected) in [
        (
            "ip address flush eth0; ip link add upper type bridge; ip link set eth0 master upper",
            "a port of upper",
        ),
        (&format!("ip address flush eth0; {macvlan}"), "no address of its own"),
        (&format!("ip -4 address flush eth0; {macvlan}"), "passed other devices"),
    ] {
        let lab = Lab::pair();
        lab.server.run(script);
        lab.server.configure("upper", &["192.0.2.1/24"]).unwrap();
        let rig = Rig::new(lab);
        for _ in 0..10 {
            rig.settle(V4, Route::KERNEL).await;
        }
        until(|| rig.nic.datapath() == Datapath::Kernel).await;
        let reason = rig.nic.kernel_reason().unwrap();
        assert!(reason.contains(expected), "{reason}");

        rig.lab.server.run("ip link delete upper; ip address add 192.0.2.1/24 dev eth0");
        rig.lab.client.run("ip neighbour flush all");
        rig.warm(V4).await;
        assert_eq!((rig.nic.datapath(), rig.nic.kernel_reason()), (Datapath::Native, None));
    }
}

#[tokio::test]
#[ignore = "needs root"]
async fn a_link_that_is_down_costs_no_cpu_and_recovers() {
    let lab = Lab::pair();
    lab.server.run("ip link set eth0 down");
    let rig = Rig::with(lab, |builder| builder.wait(Wait::Spin));
    rig.lab.server.run("ip link set eth0 up");
    for host in [&rig.lab.server, &rig.lab.client] {
        let peer = rig.warm(V4).await;
        host.run("ip link set eth0 down");
        for _ in 0..100 {
            _ = rig.socket.try_send_to(b"lost", peer);
        }
        until(|| rig.nic.stats().link_up == 0).await;
        assert!(cpu_share().await < 0.01);
        host.run("ip link set eth0 up");
    }
    rig.warm(V4).await;
    assert_eq!(rig.nic.stats().frames_lost, 0);
}

#[tokio::test]
#[ignore = "needs root"]
async fn a_deleted_interface_is_reported_and_its_successor_works() {
    let rig = Rig::with(Lab::pair(), |builder| builder.wait(Wait::Spin));
    let peer = rig.warm(V4).await;
    rig.lab.server.run("ip link delete eth0");
    until(|| rig.nic.datapath() == Datapath::Kernel).await;
    let error = rig.socket.send_to(b"x", peer).await.unwrap_err();
    assert_eq!(error.kind(), std::io::ErrorKind::NetworkUnreachable);
    assert!(cpu_share().await < 0.01);

    rig.lab.server.connect("eth0", &rig.lab.client, "eth0", 1).unwrap();
    Lab::direct(rig.lab.server.clone(), rig.lab.client.clone()).unwrap();
    rig.settle(V4, Route::KERNEL).await;
}

#[tokio::test]
#[ignore = "needs root"]
async fn loopback_tunnels_and_other_interfaces_work_through_the_kernel() {
    let rig = Rig::new(Lab::pair());
    let Lab { server, client, .. } = &rig.lab;
    server.connect("eth1", client, "eth1", 1).unwrap();
    server.run("ip link add child link eth0 type macvlan");
    for (host, ours, theirs) in [(server, 1, 2), (client, 2, 1)] {
        host.run(&format!(
            "ip link add tunnel type vxlan id 1 dstport 4789 remote 192.0.2.{theirs}"
        ));
        host.configure("eth1", &[&format!("198.51.100.{ours}/24")]).unwrap();
        host.configure("tunnel", &[&format!("203.0.113.{ours}/24")]).unwrap();
    }
    server.configure("child", &["2001:db8:5::1/64"]).unwrap();
    client.configure("eth0", &["2001:db8:5::2/64"]).unwrap();
    for address in ["198.51.100.1", "203.0.113.1", "2001:db8:5::1"] {
        rig.settle(at(address), Route::KERNEL).await;
    }
    for address in [at("127.0.0.1"), at("::1"), V4, V6] {
        let local = kernel_socket(server, "[::]:0");
        for _ in 0..5 {
            echo(&rig.socket, &local, address, b"local").await;
        }
    }
    assert_eq!(rig.nic.stats().xdp_share(), 0.0);
    rig.warm(V4).await;
}

#[tokio::test]
#[ignore = "needs root"]
async fn a_new_mac_name_or_controller_is_followed() {
    let rig = Rig::new(Lab::pair());
    let Lab { server, client, .. } = &rig.lab;
    rig.warm(V4).await;
    for (host, other, mac) in
        [(server, client, "02:00:00:00:00:01"), (client, server, "02:00:00:00:00:02")]
    {
        host.run(&format!("ip link set eth0 address {mac}"));
        other.run("ip neighbour flush all");
        rig.warm(V4).await;
    }
    server.run("ip link set eth0 down; ip link set eth0 name uplink; ip link set uplink up");
    rig.warm(V4).await;
    server.run("ip link add bridge up type bridge; ip address flush uplink; ip link set uplink master bridge");
    server.configure("bridge", &["192.0.2.1/24"]).unwrap();
    client.run("ip neighbour flush all");
    rig.settle(V4, Route::KERNEL).await;
}

#[tokio::test]
#[ignore = "needs root"]
async fn a_closed_port_goes_back_to_the_kernel() {
    let Rig { socket, peer, nic, lab } = Rig::new(Lab::pair());
    drop(socket);
    let successor = kernel_socket(&lab.server, "[::]:7000");
    peer.send_to(b"x", V4).await.unwrap();
    crate::rig::patiently(successor.recv(&mut [0])).await.unwrap();

    let other = bind(&lab.server, &nic, "[::]:0");
    drop(nic);
    assert!(lab.server.xdp_program("eth0").is_some(), "a socket keeps its interface open");
    drop(other);
    assert_detached(&lab.server);
}

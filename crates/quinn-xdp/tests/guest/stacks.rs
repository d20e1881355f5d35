//! Bonds, VLANs and a virtual function, on real drivers in zero-copy.

use std::{process::Command, time::Instant};

use quinn_xdp::{Datapath, Interface};
use qxdp_lab::{
    Host, Lab, Process, eventually,
    nics::{FAILOVER, IGB, VIRTIO},
};

use crate::support::{
    Download, End, MIB, V4, auto, connect, exchange, exchange_fast, patiently, serve,
    server_config, stock_client, warm_up,
};

const PORTS: [&str; 2] = ["virtio", "igb"];

/// Two hosts that each have `bond0` on a virtio-net and an igb, and `eth0` as `upper` makes it.
fn bonded(mode: &str, upper: &str) -> Lab {
    let [server, client] = [0, 1].map(|end| {
        let host = Host::new().unwrap();
        VIRTIO.give(end, &host, PORTS[0], 1);
        IGB.give(end, &host, PORTS[1], 1);
        // 802.3ad joins only ports of one speed, and virtio-net has none until it is told.
        host.run(&format!(
            "ethtool -s virtio speed 1000 duplex full; ip link add bond0 type bond miimon 100 mode {mode}; \
             ip link set virtio master bond0; ip link set igb master bond0; {upper}"
        ));
        host
    });
    Lab::direct(server, client).unwrap()
}

fn zero_copy_nics(nic: &Interface) -> Vec<String> {
    let fast = nic.devices().into_iter().filter(|device| device.datapath == Datapath::ZeroCopy);
    let mut names: Vec<_> = fast.map(|device| device.name).collect();
    names.sort_by(|first, second| second.cmp(first));
    names
}

/// Cuts each cable in turn during one download. An emulated cable carries no carrier, so both of
/// its ends are set down.
async fn fail_over(lab: &Lab, server: &End, is_whole: impl Fn(&Host) -> bool) {
    assert_eq!(zero_copy_nics(&server.nic), PORTS);
    let hosts = [&lab.server, &lab.client];
    let set_port = |port: &str, state: &str| {
        for host in hosts {
            host.run(&format!("ip link set {port} {state}"));
        }
    };
    eventually("both ports are in the bond", || hosts.into_iter().all(&is_whole));
    let connection = connect(&stock_client(&lab.client), V4).await;
    let mut download = Download::start(&connection, 6 * MIB).await;
    download.advance(MIB / 2).await;
    for port in PORTS {
        set_port(port, "down");
        eventually("the bond has noticed", || !hosts.into_iter().any(&is_whole));
        let traffic = warm_up(&[&server.nic], &connection).await;
        download.advance(2 * MIB).await;
        traffic.assert_fast();
        set_port(port, "up");
        eventually("the port is back", || hosts.into_iter().all(&is_whole));
    }
    assert_eq!(download.finish().await, 6 * MIB);
    assert_eq!(zero_copy_nics(&server.nic), PORTS);
}

fn ports_with(host: &Host, text: &str) -> usize {
    host.run("ip -d link show type bond_slave").matches(text).count()
}

#[tokio::test]
async fn an_active_backup_bond_fails_over_mid_transfer() {
    let lab = bonded("active-backup", "ip link set bond0 name eth0");
    let server = End::server(&lab.server, auto());
    fail_over(&lab, &server, |host| ports_with(host, "mii_status UP") == 2).await;
}

/// A host whose `eth0` is a bond of two igbs, which reset their link for an XDP program.
fn bond_of_igbs(mode: &str) -> Host {
    let host = Host::new().unwrap();
    host.run(&format!("ip link add eth0 up type bond miimon 100 mode {mode}"));
    for (end, port) in [(0, "first"), (1, "second")] {
        IGB.give(end, &host, port, 1);
        host.run(&format!("ip link set {port} master eth0"));
    }
    log_once_whole(&host);
    host
}

/// Waits until both ports are in the bond, and takes what the kernel has logged since the last call.
fn log_once_whole(host: &Host) -> String {
    eventually("both ports are up", || {
        ports_with(host, "mii_status UP") == 2 && ports_with(host, "LOWER_UP") == 2
    });
    host.run("dmesg --read-clear")
}

/// An emulated link returns sooner than a real one, so `updelay` keeps its port out of service.
#[test]
fn the_ports_of_a_bond_are_never_all_out_of_service() {
    let host = bond_of_igbs("balance-xor updelay 4000");
    let nic = host.within(|| auto().open()).unwrap();
    assert_eq!(nic.devices().len(), 2);
    // The port that was attached last is still out of service now.
    drop(nic);

    let log = log_once_whole(&host);
    let mut out_of_service = Vec::new();
    for port in ["first", "second"] {
        assert!(log.contains(&format!("(slave {port}): link status definitely down")), "{log}");
    }
    for line in log.lines() {
        let Some((_, event)) = line.split_once("(slave ") else { continue };
        let (port, change) = event.split_once("): ").unwrap();
        if change.starts_with("link status definitely down") {
            assert!(out_of_service.iter().all(|other| *other == port), "{log}");
            out_of_service.push(port);
        } else if change.starts_with("link status definitely up") {
            out_of_service.retain(|other| *other != port);
        }
    }
}

#[test]
fn the_standby_port_of_a_bond_is_reset_first() {
    let host = bond_of_igbs("active-backup");
    let assert_second_was_first = |step: &str| {
        let log = log_once_whole(&host);
        let returned = |port: &str| log.find(&format!("{port} NIC Link is Up")).unwrap();
        assert!(returned("second") < returned("first"), "on {step}: {log}");
    };
    host.run("ip link set eth0 type bond active_slave first");
    let nic = host.within(|| auto().open()).unwrap();
    assert_second_was_first("attaching");
    host.run("ip link set eth0 type bond active_slave first");
    drop(nic);
    assert_second_was_first("detaching");
}

/// By default igb takes the tag off a frame before XDP sees it, as most NICs do. `upper` makes `eth0`.
async fn assert_leased_on_a_stripping_igb(upper: &str) {
    let [server, client] = [0, 1].map(|end| {
        let host = Host::new().unwrap();
        IGB.give(end, &host, "igb", 1);
        host.run(&format!("ethtool -K igb rxvlan on; {upper}"));
        host
    });
    let lab = Lab::direct(server, client).unwrap();
    let server = End::server(&lab.server, auto());
    lab.wait_for_carrier().unwrap();
    let connection = connect(&stock_client(&lab.client), V4).await;
    let traffic = warm_up(&[&server.nic], &connection).await;
    let admitted = server.nic.stats().rx_kernel_packets;
    patiently(async {
        while server.nic.stats().rx_kernel_packets == admitted {
            exchange(&connection, MIB).await;
        }
    })
    .await;
    traffic.assert_fast_between_renewals();
}

#[tokio::test]
async fn a_nic_that_strips_tags_is_fast_between_renewals() {
    assert_leased_on_a_stripping_igb("ip link set igb name eth0").await;
}

#[tokio::test]
async fn a_vlan_on_a_nic_that_strips_tags_is_fast_between_renewals() {
    let upper = "ip link set igb up; ip link add link igb name eth0 type vlan id 5";
    assert_leased_on_a_stripping_igb(upper).await;
}

#[tokio::test]
async fn a_vlan_on_an_802_3ad_bond_fails_over_mid_transfer() {
    let upper = "ip link set bond0 up; ip link add link bond0 name eth0 type vlan id 5";
    let lab = bonded("802.3ad lacp_rate fast xmit_hash_policy layer3+4", upper);
    let server = End::server(&lab.server, auto());
    let is_whole = |host: &Host| ports_with(host, "collecting,distributing>") == 4;
    eventually("LACP has joined the ports", || is_whole(&lab.server) && is_whole(&lab.client));

    // Flows spread over the ports, as the bond would spread them.
    let received = || {
        PORTS.map(|port| {
            let count = lab.client.run(&format!("cat /sys/class/net/{port}/statistics/rx_bytes"));
            count.trim().parse::<usize>().unwrap()
        })
    };
    let bytes = received();
    for flows in 0.. {
        assert!(flows < 30, "all flows left by one port");
        exchange_fast(&[&server.nic], &connect(&stock_client(&lab.client), V4).await, MIB / 8)
            .await;
        if received().iter().zip(bytes).all(|(now, before)| *now >= before + MIB / 8) {
            break;
        }
    }
    fail_over(&lab, &server, is_whole).await;
}

/// The kernel keeps a failover device in the guest's first namespace.
#[tokio::test]
async fn a_device_that_hands_its_traffic_to_a_virtual_function_follows_it() {
    let client = Host::new().unwrap();
    FAILOVER.give(1, &client, "eth0", 1);
    client.configure("eth0", &["192.0.2.2/24"]).unwrap();
    let run = |script: &str| {
        Process::run(Command::new("sh").args(["-ec", script])).success().stdout.trim().to_owned()
    };
    let function = run(
        "for it in /sys/class/net/*; do [ -e $it/master ] && ethtool -i ${it##*/} | grep -q igb && echo ${it##*/}; done; :",
    );
    let upper = run(&format!("basename $(readlink /sys/class/net/{function}/master)"));
    let address = run(&format!("basename $(readlink /sys/class/net/{function}/device)"));
    run(&format!("ip address add 192.0.2.1/24 dev {upper}; ip link set {upper} up"));

    // A stale neighbour would send a transmit through the kernel.
    run(&format!("echo 3600000 > /proc/sys/net/ipv4/neigh/{upper}/base_reachable_time_ms"));
    let nic = Interface::builder(&upper).follow_devices(true).open().unwrap();
    let endpoint = quinn_xdp::server(&nic, server_config(), V4).unwrap();
    tokio::spawn(serve(endpoint.clone()));
    let server = End { endpoint, nic };
    assert_eq!(zero_copy_nics(&server.nic), [function]);
    let connection = connect(&stock_client(&client), V4).await;
    // A cloud takes the function away while it services the host.
    for (step, datapath) in
        [("", Datapath::ZeroCopy), ("unbind", Datapath::Kernel), ("bind", Datapath::ZeroCopy)]
    {
        if !step.is_empty() {
            run(&format!("echo {address} > /sys/bus/pci/drivers/igb/{step}"));
        }
        let changed = Instant::now();
        eventually("the mode has changed", || server.nic.datapath() == datapath);
        println!("{datapath} after {:.0?}", changed.elapsed());
        if datapath == Datapath::Kernel {
            eventually("the cause is named", || {
                server.nic.kernel_reason().is_some_and(|reason| reason.contains("no native XDP"))
            });
            exchange(&connection, MIB / 2).await;
            assert!(!run(&format!("ip link show {upper}")).contains("xdp"));
            continue;
        }
        exchange_fast(&[&server.nic], &connection, MIB / 2).await;
    }
    run(&format!("ip link set {upper} down"));
}

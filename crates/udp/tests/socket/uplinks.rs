//! Several devices under one socket.

use std::net::SocketAddr;

use qxdp_lab::{Host, Lab};
use qxdp_udp::{Datapath, Error, Interface, XdpMode};

use crate::rig::{
    Rig, Route, V4, V6, assert_detached, at, bind, echo, kernel_socket, send_until_fast, xdp_since,
};

/// `eth0` has four queues. `eth1` has one, with 198.51.100.0/24.
fn two_links() -> Lab {
    let lab = Lab::with_queues(4);
    lab.server.connect("eth1", &lab.client, "eth1", 1).unwrap();
    lab.server.configure("eth1", &["198.51.100.1/24"]).unwrap();
    lab.client.configure("eth1", &["198.51.100.2/24"]).unwrap();
    lab.wait_for_carrier().unwrap();
    lab
}

fn names(nic: &Interface) -> Vec<String> {
    nic.devices().into_iter().map(|device| device.name).collect()
}

fn received(host: &Host, device: &str) -> u64 {
    host.run(&format!("cat /sys/class/net/{device}/statistics/rx_packets")).trim().parse().unwrap()
}

#[tokio::test]
#[ignore = "needs root"]
async fn each_packet_leaves_by_the_device_that_its_route_names() {
    let rig =
        Rig::with(two_links(), |builder| builder.interface("eth1").interface("eth0").workers(2));
    assert_eq!((rig.nic.name(), rig.nic.stats().queues), ("eth0,eth1", 5));
    for address in [V4, V6, at("198.51.100.1")] {
        rig.warm(address).await;
    }

    rig.lab.client.run("ip address add 203.0.113.2/32 dev lo");
    let peer = kernel_socket(&rig.lab.client, "203.0.113.2:9");
    let address = "203.0.113.2:9";
    let address: SocketAddr = address.parse().unwrap();
    let uplinks =
        [(V4, "192.0.2.2", "eth0", "eth1"), (at("198.51.100.1"), "198.51.100.2", "eth1", "eth0")];
    for (local, gateway, used, idle) in uplinks {
        rig.change(&format!("ip route replace 203.0.113.0/24 via {gateway}"));
        send_until_fast(&rig.nic, &rig.socket, address).await;
        while peer.try_recv(&mut [0; 8]).is_ok() {}
        let count = || [used, idle].map(|device| received(&rig.lab.client, device));
        let before = count();
        let stats = rig.nic.stats();
        for _ in 0..100 {
            echo(&rig.socket, &peer, local, b"hello").await;
        }
        let after = count();
        assert!(after[0] >= before[0] + 100 && after[1] < before[1] + 20, "{before:?} {after:?}");
        assert_eq!(xdp_since(&rig.nic, &stats), (100, 100));
    }

    // A reply keeps the address that was dialled, though its route names the other device.
    let dialled = bind(&rig.lab.server, &rig.nic, "192.0.2.1:7001");
    send_until_fast(&rig.nic, &dialled, address).await;
    while peer.try_recv(&mut [0; 8]).is_ok() {}
    let before = received(&rig.lab.client, "eth1");
    let stats = rig.nic.stats();
    for _ in 0..100 {
        echo(&dialled, &peer, dialled.local_addr().unwrap(), b"hello").await;
    }
    assert!(received(&rig.lab.client, "eth1") >= before + 100);
    assert_eq!(xdp_since(&rig.nic, &stats), (100, 100));

    rig.lab.server.run("ip link delete eth1");
    crate::rig::until(|| names(&rig.nic) == ["eth0"]).await;
    rig.warm(V4).await;
    assert_eq!((rig.nic.datapath(), rig.nic.stats().frames_lost), (Datapath::Native, 0));
}

#[tokio::test]
#[ignore = "needs root"]
async fn auto_takes_the_devices_of_the_default_routes() {
    let lab = two_links();
    let open = || lab.server.within(|| Interface::open("auto"));
    assert!(matches!(open(), Err(Error::NoDefaultRoute)));
    for (routes, expected) in [
        ("ip route add default via 198.51.100.2", "eth1"),
        ("ip -6 route add default via 2001:db8::2", "eth0"),
        ("ip route add default nexthop via 192.0.2.2 nexthop via 198.51.100.2", "eth0,eth1"),
        (
            "ip route add default via 192.0.2.2; ip route add default via 198.51.100.2 table 9",
            "eth0,eth1",
        ),
    ] {
        lab.server.run(routes);
        let nic = open().unwrap();
        assert_eq!((nic.name(), &*names(&nic).join(",")), (expected, expected));
        lab.server.run("ip route flush exact 0/0; ip -6 route flush exact ::/0");
    }
}

#[tokio::test]
#[ignore = "needs root"]
async fn a_device_that_cannot_be_had_is_an_error_or_with_a_fallback_takes_the_kernel() {
    let lab = two_links();
    let _other =
        lab.server.within(|| Interface::builder("eth1").mode(XdpMode::Native).open()).unwrap();
    for (second, expected) in
        [("eth1", "eth1 already runs"), ("eth9", "no interface named \"eth9\"")]
    {
        let error = lab.server.within(|| Interface::builder("eth0").interface(second).open());
        assert!(error.unwrap_err().to_string().contains(expected));
        assert_detached(&lab.server);
    }
    let rig = Rig::with(lab, |builder| builder.interface("eth1").interface("eth9").fallback(true));
    assert_eq!(names(&rig.nic), ["eth0"]);
    rig.warm(V4).await;
    rig.settle(at("198.51.100.1"), Route::KERNEL).await;
}

//! VLANs, bonds and netem, which not every host's kernel has.

use quinn_xdp::{Datapath, Interface, XdpMode};
use qxdp_lab::{Host, Lab, eventually};

use crate::support::{
    End, MIB, V4, auto, both, connect, eth0, exchange, exchange_fast, stock_client, warm_up,
};

#[tokio::test]
async fn a_vlan_takes_the_fast_path_whether_or_not_its_tag_is_visible() {
    let lab = Lab::pair();
    // The VLANs come after the socket, as an operator might add them.
    let server = End::server(&lab.server, eth0());
    for (host, number) in [(&lab.server, 1), (&lab.client, 2)] {
        host.run("ip link add link eth0 name tagged type vlan id 5");
        host.configure(
            "tagged",
            &[&format!("198.51.100.{number}/24"), &format!("2001:db8:5::{number}/64")],
        )
        .unwrap();
    }
    // With this offload, veth carries the tag beside the frame, where XDP cannot see it.
    for offload in ["on", "off"] {
        lab.client.run(&format!("ethtool -K eth0 txvlan {offload}"));
        for address in ["198.51.100.1:4433", "[2001:db8:5::1]:4433"] {
            let connection = connect(&stock_client(&lab.client), address.parse().unwrap()).await;
            // Our end may be handed tags that way, so its flows are leased.
            let traffic = warm_up(&[&server.nic], &connection).await;
            exchange(&connection, MIB).await;
            traffic.assert_fast_between_renewals();
        }
    }
}

#[tokio::test]
async fn a_bond_whose_port_is_taken_is_left_to_the_kernel_and_a_new_port_is_followed() {
    let [server, client] = [(); 2].map(|()| Host::new().unwrap());
    server.connect("first", &client, "eth0", 1).unwrap();
    server.run("ip link add eth0 type bond mode active-backup; ip link set first master eth0");
    let lab = Lab::direct(server, client).unwrap();
    let port = lab.server.within(|| Interface::open("first")).unwrap();
    assert!(port.kernel_reason().unwrap().contains("open eth0 instead"));
    let declined = lab.server.within(|| auto().open()).unwrap();
    assert_eq!((declined.datapath(), lab.server.xdp_program("eth0")), (Datapath::Kernel, None));
    let reason = declined.kernel_reason().unwrap();
    assert!(reason.contains("first already runs") && reason.contains("stop process"), "{reason}");

    // In generic mode the bond counts as the NIC, and flows on one that strips tags are leased.
    lab.server.run("ethtool -K eth0 rxvlan off");
    let server = End::server(&lab.server, auto().mode(XdpMode::Generic));
    assert_eq!(
        (server.nic.datapath(), &*server.nic.devices()[0].name),
        (Datapath::Generic, "eth0")
    );
    let connection = connect(&stock_client(&lab.client), V4).await;
    exchange_fast(&[&server.nic], &connection, MIB / 4).await;

    let [server, client] = [(); 2].map(|()| Host::new().unwrap());
    server.connect("first", &client, "eth0", 1).unwrap();
    server.run("ip link add eth0 up type bond mode balance-xor");
    let nic = server.within(|| auto().follow_devices(true).open()).unwrap();
    assert!(nic.kernel_reason().unwrap().contains("no NIC"));
    for (change, ports) in [("master eth0", 1), ("nomaster", 0)] {
        server.run(&format!("ip link set first {change}"));
        eventually("the port is followed", || nic.devices().len() == ports);
    }
    eventually("the port is left alone", || server.xdp_program("first").is_none());
}

#[test]
fn a_bond_passes_from_generic_mode_to_its_ports_in_a_handover() {
    let [server, client] = [(); 2].map(|()| Host::new().unwrap());
    server.connect("first", &client, "eth0", 1).unwrap();
    server.run("ip link add eth0 up type bond mode active-backup; ip link set first master eth0");
    let open = |mode| server.within(|| auto().mode(mode).standby(true).open()).unwrap();
    let old = open(XdpMode::Generic);
    old.take_queues(Vec::new()).unwrap();
    let refusal = server.within(|| auto().open()).unwrap_err().to_string();
    assert!(refusal.contains("eth0 already runs"), "{refusal}");

    let offered = old.hooks().unwrap();
    let _kept = old.hooks().unwrap();
    old.release_queues().unwrap();
    let new = open(XdpMode::Auto);
    new.take_queues(offered).unwrap();
    let port = &new.devices()[0];
    assert_eq!((&*port.name, port.datapath), ("first", Datapath::Native));
    assert_eq!(server.xdp_program("eth0"), None);
}

#[tokio::test]
async fn delay_reordering_and_loss_are_survived() {
    let lab = Lab::routed();
    for device in ["to-server", "to-client"] {
        lab.router()
            .run(&format!("tc qdisc add dev {device} root netem delay 20ms reorder 5% loss 1%"));
    }
    let (server, client) = both(&lab);
    let connection = client.connect(V4).await;
    exchange_fast(&[&server.nic], &connection, MIB).await;
    let path = connection.stats().path;
    assert!(path.rtt.as_millis() >= 20 && path.lost_packets > 0, "{path:?}");
}

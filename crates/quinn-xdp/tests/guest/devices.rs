//! VLANs, bonds and netem, which not every host's kernel has.

use quinn_xdp::{Datapath, XdpMode};
use qxdp_lab::{Host, Lab};

use crate::support::{Download, End, FAST, MIB, V4, both, connect, eth0, exchange, stock_client};

#[tokio::test]
async fn a_vlan_takes_the_fast_path_where_its_tag_is_visible() {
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
    for (offload, visible) in [("on", false), ("off", true)] {
        lab.client.run(&format!("ethtool -K eth0 txvlan {offload}"));
        for address in ["198.51.100.1:4433", "[2001:db8:5::1]:4433"] {
            let before = server.nic.stats();
            exchange(&connect(&stock_client(&lab.client), address.parse().unwrap()).await, MIB)
                .await;
            let after = server.nic.stats();
            assert!(after.tx_xdp_packets > before.tx_xdp_packets + 600, "{after:?}");
            assert_eq!(after.rx_xdp_packets > before.rx_xdp_packets + 600, visible, "{after:?}");
        }
    }
}

#[tokio::test]
async fn a_bond_fails_over_mid_transfer() {
    let [server, switch, client] = [(); 3].map(|()| Host::new().unwrap());
    switch.run("ip link add switch up type bridge");
    for (host, device, port) in
        [(&server, "first", "a"), (&server, "second", "b"), (&client, "eth0", "c")]
    {
        host.connect(device, &switch, &format!("port-{port}"), 1).unwrap();
        switch.run(&format!("ip link set port-{port} master switch up"));
    }
    server.run("ip link add eth0 type bond mode active-backup miimon 100; ip link set first master eth0; ip link set second master eth0");
    let lab = Lab::direct(server, client).unwrap();
    let error = lab.server.within(|| eth0().mode(XdpMode::Native).open()).unwrap_err();
    assert!(error.to_string().contains("a bond cannot deliver to AF_XDP natively"), "{error}");

    // Named itself, the bond runs generic XDP. Named by a port, it goes through the kernel.
    for (name, datapath, fast) in
        [("eth0", Datapath::Generic, true), ("first", Datapath::Kernel, false)]
    {
        let nic = lab.server.within(|| quinn_xdp::Interface::open(name)).unwrap();
        let listen = format!("0.0.0.0:{}", 4433 + u16::from(fast));
        let endpoint = lab
            .server
            .within(|| {
                quinn_xdp::server(&nic, crate::support::server_config(), listen.parse().unwrap())
            })
            .unwrap();
        let address = (V4.ip(), endpoint.local_addr().unwrap().port()).into();
        let serving = tokio::spawn(crate::support::serve(endpoint.clone()));
        let mut download =
            Download::start(&connect(&stock_client(&lab.client), address).await, 5 * MIB).await;
        download.advance(MIB).await;

        let active = || lab.server.run("cat /sys/class/net/eth0/bonding/active_slave");
        let (before, port) =
            (active(), if active().trim() == "first" { "port-a" } else { "port-b" });
        switch.run(&format!("ip link set {port} down"));
        assert_eq!(download.finish().await, 5 * MIB);
        assert!(active() != before && nic.datapath() == datapath);
        assert_eq!(nic.stats().xdp_share() > FAST, fast, "{:?}", nic.stats());

        switch.run(&format!("ip link set {port} up"));
        endpoint.close(0u32.into(), b"");
        serving.await.unwrap();
        drop((endpoint, nic));
        while lab.server.xdp_program(name).is_some() {
            tokio::time::sleep(std::time::Duration::from_millis(200)).await;
        }
    }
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
    exchange(&connection, MIB).await;
    let path = connection.stats().path;
    assert!(path.rtt.as_millis() >= 20 && path.lost_packets > 0, "{path:?}");
    server.assert_fast();
}

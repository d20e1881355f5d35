//! Checksums that a device finishes, and interrupts that it cannot suspend.

use qxdp_lab::{Lab, random_bytes};
use qxdp_udp::{Interface, Wait};

use crate::rig::{Rig, Route, V4, V6, cpu_share, patiently};

/// veth passes a request for a checksum on. The router's last device cannot, so the kernel
/// finishes it there from our offsets, and the client then verifies it.
#[tokio::test]
#[ignore = "needs root"]
async fn offloaded_checksums_are_right_on_the_wire() {
    let lab = Lab::routed();
    lab.router().run("ethtool -K to-client tx off; ip link set to-client mtu 9000; ip link set to-server mtu 9000");
    for host in [&lab.server, &lab.client] {
        host.run("ip link set eth0 mtu 9000");
    }
    // This is the sum of the pseudo-header alone, which shows that we left the rest to the device.
    lab.router().run(
        "nft 'add table inet t; add chain inet t c { type filter hook prerouting priority 0; }
         add rule inet t c ip saddr 192.0.2.1 udp length 108 udp checksum 0xecb4 counter'",
    );
    let rig = Rig::with(lab, |builder| builder.checksum_offload(true));
    assert!(rig.nic.devices()[0].checksum_offload);
    for address in [V4, V6] {
        let peer = rig.warm(address).await;
        for len in [0, 1, 2, 100, 1451, 1452, 8000] {
            let payload = random_bytes(len, 1);
            let mut buffer = [0; 9000];
            assert_eq!(rig.echo(address, &payload).await.1, Route::XDP, "{len}");
            let fill = |_, body: &mut [u8]| body.copy_from_slice(&payload);
            rig.socket.send_in_place(peer, 1, len, fill).await.unwrap();
            let received = patiently(rig.peer.recv(&mut buffer)).await.unwrap();
            assert!(buffer[..received] == payload);
        }
    }
    let rules = rig.lab.router().run("nft list ruleset");
    assert!(rules.contains("counter packets 2 "), "{rules}");
    for name in ["UdpInCsumErrors", "Udp6InCsumErrors"] {
        assert_eq!(rig.lab.client.kernel_counter(name), 0);
    }
}

#[tokio::test]
#[ignore = "needs root"]
async fn checksums_stay_in_software_unless_asked_for_and_possible() {
    let lab = Lab::pair();
    let nic = lab.server.within(|| Interface::open("eth0")).unwrap();
    assert!(!nic.devices()[0].checksum_offload);

    let lab = Lab::pair();
    lab.server.run("ethtool -K eth0 tx off");
    let rig = Rig::with(lab, |builder| builder.checksum_offload(true));
    assert!(!rig.nic.devices()[0].checksum_offload);
    rig.warm(V6).await;
}

#[tokio::test]
#[ignore = "needs root"]
async fn irq_suspend_is_adaptive_on_a_device_without_the_settings() {
    let rig = Rig::with(Lab::pair(), |builder| builder.wait(Wait::IrqSuspend));
    rig.warm(V4).await;
    assert_eq!(rig.nic.wait(), Wait::Adaptive);
    assert!(cpu_share().await < 0.1);
}

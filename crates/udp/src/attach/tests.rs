//! Attachments that are deaf, made in ways that no option allows.

use std::{
    io,
    net::{SocketAddr, UdpSocket},
    sync::{Mutex, Once},
};

use qxdp_lab::{Host, Lab, SERVER_V4, eventually};

use super::*;
use crate::{Interface, lock};

const ADDRESS: SocketAddr = SocketAddr::new(SERVER_V4, 7000);

/// All that the process has logged since the first call.
fn log() -> String {
    struct Writer;
    static LOG: Mutex<Vec<u8>> = Mutex::new(Vec::new());
    static INSTALL: Once = Once::new();

    impl io::Write for Writer {
        fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
            lock(&LOG).write(bytes)
        }

        fn flush(&mut self) -> io::Result<()> {
            Ok(())
        }
    }

    INSTALL.call_once(|| tracing_subscriber::fmt().with_writer(|| Writer).init());
    String::from_utf8_lossy(&lock(&LOG)).into_owned()
}

/// Sends a datagram every 50 ms until one arrives, and returns how many were lost.
async fn losses_until_heard(lab: &Lab, socket: &crate::UdpSocket) -> u64 {
    let peer = lab.client.within(|| UdpSocket::bind("0.0.0.0:0")).unwrap();
    for lost in 0..200 {
        peer.send_to(b"x", ADDRESS).unwrap();
        if tokio::time::timeout(Duration::from_millis(50), socket.recv_from(&mut [0])).await.is_ok()
        {
            return lost;
        }
    }
    panic!("nothing ever arrived");
}

#[tokio::test]
#[ignore = "needs root"]
async fn a_queue_whose_socket_refuses_its_packets_goes_to_the_kernel_within_a_second() {
    let (lab, options) = (Lab::with_queues(2), Builder::new("eth0"));
    lab.client.run("ethtool -L eth0 tx 1");
    log();
    let nic = lab.server.within(|| {
        let Ok(Outcome::Attached(mut attachment)) = attach(&options) else {
            panic!("not attached")
        };
        // The kernel drops a frame for another queue's socket, and counts it nowhere.
        attachment.program.sockets.set(0, &attachment.queues.bound[1].1).unwrap();
        Interface::from_outcome(Some(Ok(Outcome::Attached(attachment))), options).unwrap()
    });
    let socket = lab.server.within(|| nic.bind(ADDRESS)).unwrap();

    let lost = losses_until_heard(&lab, &socket).await;
    assert!((1..20).contains(&lost), "{lost} were lost");
    eventually("every loss is counted", || nic.stats().rx_dropped_undelivered == lost);
    let stats = nic.stats();
    assert_eq!((stats.queues_deaf, stats.rx_kernel_packets, stats.rx_xdp_packets), (1, 1, 0));
    assert!(log().contains("redirects packets that no socket receives"), "{}", log());

    // A change to the device gives the queue its socket again, this time the right one.
    lab.server.run("ip link set eth0 mtu 1400");
    eventually("the queue is tried again", || nic.stats().queues_deaf == 0);
    assert_eq!(losses_until_heard(&lab, &socket).await, 0);
    assert_eq!(nic.stats().rx_xdp_packets, 1);
}

/// Not every host's kernel has bonds.
mod in_a_guest {
    use super::*;

    /// hv_netvsc does the same to a virtual function that appears after the attach.
    #[tokio::test]
    #[ignore = "needs root"]
    async fn a_native_attach_to_a_bond_of_veths_loses_nothing_and_says_why_it_is_idle() {
        let [server, client] = [(); 2].map(|()| Host::new().unwrap());
        server.connect("port", &client, "eth0", 1).unwrap();
        server.run("ip link add eth0 type bond mode active-backup; ip link set port master eth0");
        let (lab, options) =
            (Lab::direct(server, client).unwrap(), Builder::new("eth0").mode(XdpMode::Native));
        log();
        let nic = lab.server.within(|| {
            let mut netlink = Netlink::open(NETLINK_ROUTE, &[]).unwrap();
            let mut device = Device::read(&mut netlink, "eth0").unwrap();
            device.driver = Some("one that we have not read".into());
            let outcome =
                Attempt { options: &options, netlink, device, limits: Limits::current() }.run();
            Interface::from_outcome(Some(outcome), options).unwrap()
        });
        assert!(!lab.server.run("ip link show eth0").contains("xdpgeneric"));
        let socket = lab.server.within(|| nic.bind(ADDRESS)).unwrap();

        lab.client.run(&format!("ping -c 1 -w 20 {SERVER_V4}"));
        for _ in 0..40 {
            losses_until_heard(&lab, &socket).await;
        }
        let stats = nic.stats();
        assert!(stats.rx_other_device >= 40 && stats.rx_kernel_packets >= 40, "{stats:?}");
        assert_eq!((stats.rx_dropped_undelivered, stats.rx_xdp_packets), (0, 0));
        eventually("it says so", || nic.datapath() == Datapath::Kernel);
        assert!(log().contains("arrive by a device beneath this one"), "{}", log());
    }
}

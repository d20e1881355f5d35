//! A queue that is deaf, made so in a way that no option allows.

use std::{
    io,
    net::{SocketAddr, UdpSocket},
    sync::{Mutex, Once},
    time::Duration,
};

use qxdp_lab::{Lab, SERVER_V4, eventually};

use crate::{Interface, lock::lock};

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
        if tokio::time::timeout(Duration::from_millis(50), socket.recv(&mut [0])).await.is_ok() {
            return lost;
        }
    }
    panic!("nothing ever arrived");
}

#[tokio::test]
#[ignore = "needs root"]
async fn a_queue_whose_socket_refuses_its_packets_goes_to_the_kernel_within_a_second() {
    let lab = Lab::with_queues(2);
    lab.client.run("ethtool -L eth0 tx 1");
    log();
    let runtime = tokio::runtime::Handle::current();
    let (nic, socket) = lab.server.within(|| {
        let _entered = runtime.enter();
        let nic = Interface::open("eth0").unwrap();
        let socket = nic.bind(ADDRESS).unwrap();
        (nic, socket)
    });
    let bound = nic.state.attached().unwrap().nics().remove(0);
    // The kernel drops a frame for another queue's socket, and counts it nowhere.
    lock(&bound.sockets).set(0, &bound.queues[1].socket).unwrap();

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

//! A queue that is deaf, made so in a way that no option allows.

use std::{
    io,
    net::{SocketAddr, UdpSocket},
    sync::{Arc, Mutex, Once},
    task::Waker,
    time::Duration,
};

use qxdp_engine::{
    Addressee, Claim, Counters, GatedRx, Member, Message, NicId, Receiver, Setup, Shard,
};
use qxdp_lab::{Lab, SERVER_V4, eventually};

use super::*;
use crate::{PathCounts, Rings, Traffic};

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

/// One shard that only receives, for one socket.
struct Listener {
    receiver: Mutex<Receiver>,
    companion: UdpSocket,
    counters: Arc<Counters>,
}

impl Listener {
    fn start() -> (Running, Arc<Self>) {
        let prepared = Prepared::new(Options::new("eth0"), Instant::now()).unwrap();
        let setup = Setup::default();
        let (counters, mut receiver) = (setup.counters.clone(), Shard::new(setup).receiver);
        let (addressee, claim) = (Addressee { socket: 0, home: 0 }, Claim::new(ADDRESS));
        receiver.join(&Member { addressee, claim, steer: None }, Waker::noop());
        let companion = UdpSocket::bind(ADDRESS).unwrap();
        companion.set_read_timeout(Some(Duration::from_millis(50))).unwrap();
        let listener = Arc::new(Self { receiver: Mutex::new(receiver), companion, counters });
        let running = prepared.start(listener.clone()).unwrap();
        running.attached().claim(0, claim, None);
        (running, listener)
    }

    /// Sends a datagram every 50 ms until one arrives, and returns how many were lost.
    fn losses_until_heard(&self, lab: &Lab) -> u64 {
        let peer = lab.client.within(|| UdpSocket::bind("0.0.0.0:0")).unwrap();
        let is_heard = |_: &u64| {
            peer.send_to(b"x", ADDRESS).unwrap();
            let by_kernel = self.companion.recv(&mut [0]).is_ok();
            self.counters.rx_kernel_packets.add(by_kernel.into());
            by_kernel || lock(&self.receiver).receive(0, 1, &mut |_| {}).delivered == 1
        };
        (0..200).find(is_heard).expect("nothing ever arrived")
    }
}

impl Shards for Listener {
    fn add(&self, _: NicId, _: &str, mut rings: Vec<Rings>) {
        rings.remove(0).queues.into_iter().for_each(|queue| lock(&self.receiver).add_queue(queue));
    }

    fn remove(&self, _: NicId) {}

    fn rearrange(&self, _: usize, _: usize) {}

    fn tell(&self, _: Option<usize>, _: &Message) {}

    fn try_with_queue(
        &self,
        _: usize,
        (nic, number): (NicId, u32),
        work: &mut dyn FnMut(&mut GatedRx),
    ) -> bool {
        work(lock(&self.receiver).ring(nic, number).unwrap());
        true
    }

    fn service_senders(&self) {}

    fn traffic(&self) -> Traffic {
        let Counters { rx_xdp_packets, rx_kernel_packets, .. } = &*self.counters;
        let inbound = PathCounts { xdp: rx_xdp_packets.get(), kernel: rx_kernel_packets.get() };
        Traffic { inbound, ..Traffic::default() }
    }
}

#[test]
#[ignore = "needs root"]
fn a_queue_whose_socket_refuses_its_packets_goes_to_the_kernel_within_a_second() {
    let lab = Lab::with_queues(2);
    lab.client.run("ethtool -L eth0 tx 1");
    log();
    let (running, listener) = lab.server.within(Listener::start);
    let (nic, bound) = (running.attached(), running.attached().nics().remove(0));
    // The kernel drops a frame for another queue's socket, and counts it nowhere.
    lock(&bound.sockets).set(0, &bound.queues[1].socket).unwrap();

    let lost = listener.losses_until_heard(&lab);
    assert!((1..20).contains(&lost), "{lost} were lost");
    eventually("every loss is counted", || nic.stats().rx_dropped_undelivered == lost);
    let traffic = listener.traffic().inbound;
    assert_eq!((nic.stats().queues_deaf, traffic.kernel, traffic.xdp), (1, 1, 0));
    assert!(log().contains("redirects packets that no socket receives"), "{}", log());

    // A change to the device gives the queue its socket again, this time the right one.
    lab.server.run("ip link set eth0 mtu 1400");
    eventually("the queue is tried again", || nic.stats().queues_deaf == 0);
    assert_eq!(listener.losses_until_heard(&lab), 0);
    assert_eq!(listener.traffic().inbound.xdp, 1);
}

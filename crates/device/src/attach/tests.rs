//! Attachments that are deaf, made in ways that no option allows.

use std::{
    io,
    net::{SocketAddr, UdpSocket},
    sync::{Arc, Mutex, Once},
    task::Waker,
};

use qxdp_engine::{Addressee, Claim, Counters, GatedRx, Member, Message, Receiver, Setup, Shard};
use qxdp_lab::{Host, Lab, SERVER_V4, eventually};

use super::*;
use crate::{Follower, Running, Shards, Traffic, lock};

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
    fn start(outcome: Outcome, options: &Options) -> (Running, Arc<Self>) {
        let Outcome::Attached(attachment) = outcome else { panic!("not attached") };
        let (mut rings, follower) = Follower::new(*attachment, options, Instant::now()).unwrap();
        let setup = Setup { queues: rings.remove(0).queues, ..Setup::default() };
        let (counters, mut receiver) = (setup.counters.clone(), Shard::new(setup).receiver);
        let (addressee, claim) = (Addressee { socket: 0, home: 0 }, Claim::new(ADDRESS));
        receiver.join(&Member { addressee, claim, steer: None }, Waker::noop());
        let companion = UdpSocket::bind(ADDRESS).unwrap();
        companion.set_read_timeout(Some(Duration::from_millis(50))).unwrap();
        let listener = Arc::new(Self { receiver: Mutex::new(receiver), companion, counters });
        let running = follower.start(listener.clone()).unwrap();
        running.attached().claim(0, claim);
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
    fn tell(&self, _: Option<usize>, _: &Message) {}

    fn try_with_queue(&self, _: usize, index: usize, work: &mut dyn FnMut(&mut GatedRx)) -> bool {
        work(&mut lock(&self.receiver).queues()[index]);
        true
    }

    fn service_senders(&self) {}

    fn traffic(&self) -> Traffic {
        let Counters { rx_xdp_packets, rx_kernel_packets, .. } = &*self.counters;
        Traffic { xdp: rx_xdp_packets.get(), kernel: rx_kernel_packets.get() }
    }
}

#[test]
#[ignore = "needs root"]
fn a_queue_whose_socket_refuses_its_packets_goes_to_the_kernel_within_a_second() {
    let (lab, options) = (Lab::with_queues(2), Options::new("eth0"));
    lab.client.run("ethtool -L eth0 tx 1");
    log();
    let (running, listener) = lab.server.within(|| {
        let Ok(Outcome::Attached(mut attachment)) = attach(&options) else {
            panic!("not attached")
        };
        // The kernel drops a frame for another queue's socket, and counts it nowhere.
        attachment.program.sockets.set(0, &attachment.queues.bound[1].1).unwrap();
        Listener::start(Outcome::Attached(attachment), &options)
    });
    let nic = running.attached();

    let lost = listener.losses_until_heard(&lab);
    assert!((1..20).contains(&lost), "{lost} were lost");
    eventually("every loss is counted", || nic.stats().rx_dropped_undelivered == lost);
    let traffic = listener.traffic();
    assert_eq!((nic.stats().queues_deaf, traffic.kernel, traffic.xdp), (1, 1, 0));
    assert!(log().contains("redirects packets that no socket receives"), "{}", log());

    // A change to the device gives the queue its socket again, this time the right one.
    lab.server.run("ip link set eth0 mtu 1400");
    eventually("the queue is tried again", || nic.stats().queues_deaf == 0);
    assert_eq!(listener.losses_until_heard(&lab), 0);
    assert_eq!(listener.traffic().xdp, 1);
}

/// Not every host's kernel has bonds.
mod in_a_guest {
    use super::*;

    /// hv_netvsc does the same to a virtual function that appears after the attach.
    #[test]
    #[ignore = "needs root"]
    fn a_native_attach_to_a_bond_of_veths_loses_nothing_and_says_why_it_is_idle() {
        let [server, client] = [(); 2].map(|()| Host::new().unwrap());
        server.connect("port", &client, "eth0", 1).unwrap();
        server.run("ip link add eth0 type bond mode active-backup; ip link set port master eth0");
        let (lab, options) = (
            Lab::direct(server, client).unwrap(),
            Options { mode: XdpMode::Native, ..Options::new("eth0") },
        );
        log();
        let (running, listener) = lab.server.within(|| {
            let mut netlink = Netlink::open(NETLINK_ROUTE, &[]).unwrap();
            let mut device = Device::read(&mut netlink, "eth0").unwrap();
            device.driver = Some("one that we have not read".into());
            let outcome =
                Attempt { options: &options, netlink, device, limits: Limits::current() }.run();
            Listener::start(outcome.unwrap(), &options)
        });
        assert!(!lab.server.run("ip link show eth0").contains("xdpgeneric"));
        let nic = running.attached();

        lab.client.run(&format!("ping -c 1 -w 20 {SERVER_V4}"));
        for _ in 0..40 {
            listener.losses_until_heard(&lab);
        }
        let stats = nic.stats();
        assert!(stats.rx_other_device >= 40 && listener.traffic().kernel >= 40, "{stats:?}");
        assert_eq!((stats.rx_dropped_undelivered, listener.traffic().xdp), (0, 0));
        eventually("it says so", || nic.kernel_reason(false).is_some());
        assert!(log().contains("arrive by a device beneath this one"), "{}", log());
    }
}

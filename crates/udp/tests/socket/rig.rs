//! Our socket on a lab's server, and a kernel socket on its client.

use std::{
    net::{IpAddr, SocketAddr},
    time::{Duration, Instant},
};

use qxdp_lab::{Host, Lab, eventually};
use qxdp_udp::{Builder, Interface, Stats, UdpSocket, internal::probe};
use rustix::time::{ClockId, clock_gettime};
use socket2::{Domain, Socket, Type};
use tokio::time::{sleep, timeout};

pub(crate) const PORT: u16 = 7000;
pub(crate) const V4: SocketAddr = SocketAddr::new(qxdp_lab::SERVER_V4, PORT);
pub(crate) const V6: SocketAddr = SocketAddr::new(qxdp_lab::SERVER_V6, PORT);
/// Long enough for a packet that was going to arrive.
pub(crate) const QUIET: Duration = Duration::from_millis(300);

pub(crate) struct Rig {
    pub(crate) socket: UdpSocket,
    pub(crate) peer: tokio::net::UdpSocket,
    pub(crate) nic: Interface,
    pub(crate) lab: Lab,
}

impl Rig {
    pub(crate) fn new(lab: Lab) -> Self {
        Self::with(lab, |builder| builder)
    }

    pub(crate) fn with(lab: Lab, configure: impl FnOnce(Builder) -> Builder) -> Self {
        let nic = lab.server.within(|| configure(Interface::builder("eth0")).open()).unwrap();
        Self {
            socket: bind(&lab.server, &nic, "[::]:7000"),
            peer: kernel_socket(&lab.client, "[::]:0"),
            nic,
            lab,
        }
    }

    /// One datagram to `address` and back. Returns the peer as we see it, and what was counted.
    pub(crate) async fn echo(&self, address: SocketAddr, payload: &[u8]) -> (SocketAddr, Route) {
        let before = self.nic.stats();
        let source = echo(&self.socket, &self.peer, address, payload).await;
        (source, Route::between(&before, &self.nic.stats()))
    }

    /// Echoes until both directions take AF_XDP, and returns the peer as we see it.
    ///
    /// A change that the interface has yet to apply would send one more datagram through the kernel.
    pub(crate) async fn warm(&self, address: SocketAddr) -> SocketAddr {
        self.settle(address, Route::XDP).await;
        catch_up(&self.nic);
        self.settle(address, Route::XDP).await
    }

    /// Echoes, and puts up with loss, until `route` has been taken three times in a row.
    pub(crate) async fn settle(&self, address: SocketAddr, route: Route) -> SocketAddr {
        let mut streak = 0;
        let mut buffer = [0; 8];
        patiently(async {
            loop {
                let before = self.nic.stats();
                let exchange = async {
                    self.peer.send_to(b"warm", address).await.ok()?;
                    let (_, source) = self.socket.recv_from(&mut buffer).await.ok()?;
                    self.socket.send_to(b"warm", source).await.ok()?;
                    self.peer.recv_from(&mut buffer).await.ok().map(|_| source)
                };
                let source = timeout(QUIET, exchange).await.ok().flatten();
                streak = if source.is_some() && Route::between(&before, &self.nic.stats()) == route
                {
                    streak + 1
                } else {
                    0
                };
                sleep(Duration::from_millis(5)).await;
                while self.socket.try_recv_from(&mut buffer).is_ok()
                    || self.peer.try_recv_from(&mut buffer).is_ok()
                {}
                if let (Some(source), 3) = (source, streak) {
                    return source;
                }
            }
        })
        .await
    }

    /// Runs a script on the server, and waits until the interface has taken in its changes.
    pub(crate) fn change(&self, script: &str) {
        self.lab.server.run(script);
        catch_up(&self.nic);
    }

    pub(crate) async fn receive(&self) -> (Vec<u8>, SocketAddr) {
        let mut buffer = vec![0; 1 << 16];
        let (len, source) = patiently(self.socket.recv_from(&mut buffer)).await.unwrap();
        (buffer[..len].into(), source)
    }

    pub(crate) async fn receives_nothing(&self) -> bool {
        timeout(QUIET, self.socket.recv_from(&mut [0; 8])).await.is_err()
    }
}

/// Whether each direction of an echo took AF_XDP.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Route {
    pub(crate) inbound: bool,
    pub(crate) outbound: bool,
}

impl Route {
    pub(crate) const XDP: Self = Self { inbound: true, outbound: true };
    pub(crate) const KERNEL: Self = Self { inbound: false, outbound: false };

    pub(crate) fn between(before: &Stats, after: &Stats) -> Self {
        Self {
            inbound: after.rx_xdp_packets > before.rx_xdp_packets,
            outbound: after.tx_xdp_packets > before.tx_xdp_packets,
        }
    }
}

pub(crate) async fn echo(
    socket: &UdpSocket,
    peer: &tokio::net::UdpSocket,
    address: SocketAddr,
    payload: &[u8],
) -> SocketAddr {
    let mut buffer = vec![0; 1 << 16];
    peer.send_to(payload, address).await.unwrap();
    let (len, source) = patiently(socket.recv_from(&mut buffer)).await.unwrap();
    assert!(buffer[..len] == *payload);
    socket.send_to(payload, source).await.unwrap();
    let (len, replier) = patiently(peer.recv_from(&mut buffer)).await.unwrap();
    assert!(buffer[..len] == *payload);
    assert_eq!((replier.ip().to_canonical(), replier.port()), (address.ip(), address.port()));
    source
}

/// A barrier for the interface's threads: they have then seen every earlier change to the host.
pub(crate) fn catch_up(nic: &Interface) {
    assert!(probe::catch_up(nic), "the interface's threads did not answer");
}

/// The datagrams that have taken AF_XDP since `before`: those received, and those sent.
pub(crate) fn xdp_since(nic: &Interface, before: &Stats) -> (u64, u64) {
    let after = nic.stats();
    (after.rx_xdp_packets - before.rx_xdp_packets, after.tx_xdp_packets - before.tx_xdp_packets)
}

pub(crate) fn open(host: &Host) -> Interface {
    host.within(|| Interface::open("eth0")).unwrap()
}

pub(crate) fn bind(host: &Host, nic: &Interface, address: &str) -> UdpSocket {
    once_free(|| Ok(host.within(|| nic.bind(address.parse().unwrap()))?))
}

pub(crate) fn kernel_socket(host: &Host, address: &str) -> tokio::net::UdpSocket {
    tokio::net::UdpSocket::from_std(large_socket(host, address)).unwrap()
}

/// A socket whose buffer holds any burst of these tests.
pub(crate) fn large_socket(host: &Host, address: &str) -> std::net::UdpSocket {
    let socket = once_free(|| host.within(|| std::net::UdpSocket::bind(address)));
    rustix::net::sockopt::set_socket_recv_buffer_size_force(&socket, 16 << 20).unwrap();
    socket.set_nonblocking(true).unwrap();
    socket
}

/// A kernel socket with options that must be set before it is bound, such as to share its port.
pub(crate) fn shared_socket(
    host: &Host,
    address: &str,
    prepare: impl FnOnce(&Socket) -> std::io::Result<()>,
) -> std::net::UdpSocket {
    let address: SocketAddr = address.parse().unwrap();
    let socket = host.within(|| Socket::new(Domain::for_address(address), Type::DGRAM, None));
    let socket = socket.unwrap();
    prepare(&socket).and_then(|()| socket.bind(&address.into())).unwrap();
    socket.into()
}

/// Sends to a peer, which need not answer, until three datagrams in a row have taken AF_XDP.
pub(crate) async fn send_until_fast(nic: &Interface, socket: &UdpSocket, peer: SocketAddr) {
    let mut streak = 0;
    patiently(async {
        while streak < 3 {
            let before = nic.stats().tx_xdp_packets;
            socket.send_to(b"warm", peer).await.unwrap();
            sleep(Duration::from_millis(5)).await;
            streak = if nic.stats().tx_xdp_packets > before { streak + 1 } else { 0 };
        }
    })
    .await;
}

/// Runs any number of commands in one `ip` process.
pub(crate) fn ip_batch(
    host: &Host,
    options: &str,
    commands: impl IntoIterator<Item = String>,
) -> std::io::Result<String> {
    let file = tempfile::NamedTempFile::new()?;
    std::fs::write(&file, commands.into_iter().map(|line| line + "\n").collect::<String>())?;
    host.try_run(&format!("ip {options} -batch {}", file.path().display()))
}

/// Another test's child holds a copy of every descriptor between `fork` and `exec`, so what was
/// just closed can linger for a moment.
fn once_free<T>(bind: impl Fn() -> std::io::Result<T>) -> T {
    let mut bound = None;
    eventually("the port is free", || match bind() {
        Err(error) if error.kind() == std::io::ErrorKind::AddrInUse => false,
        outcome => bound.replace(outcome.unwrap()).is_none(),
    });
    bound.unwrap()
}

/// Waits for the same reason as [`once_free`].
pub(crate) fn assert_detached(host: &Host) {
    eventually("the program is detached", || host.xdp_program("eth0").is_none());
}

pub(crate) fn at(ip: &str) -> SocketAddr {
    SocketAddr::new(ip.parse::<IpAddr>().unwrap(), PORT)
}

/// Fails a test that would otherwise hang.
pub(crate) async fn patiently<T>(future: impl Future<Output = T>) -> T {
    timeout(Duration::from_secs(30), future).await.expect("timed out")
}

pub(crate) async fn until(mut condition: impl FnMut() -> bool) {
    patiently(async {
        while !condition() {
            sleep(Duration::from_millis(5)).await;
        }
    })
    .await;
}

/// The CPU time of this thread, which runs the test's tasks. Other load on the host adds none.
pub(crate) fn thread_cpu_time() -> Duration {
    Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)).unwrap()
}

/// The share of a core that this thread uses in the next second.
pub(crate) async fn cpu_share() -> f64 {
    sleep(QUIET).await;
    let before = thread_cpu_time();
    let started = Instant::now();
    sleep(Duration::from_secs(1)).await;
    (thread_cpu_time() - before).div_duration_f64(started.elapsed())
}

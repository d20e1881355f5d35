//! Our listener on a lab's server, and kernel sockets on its client.

use std::{io, net::SocketAddr, time::Duration};

use qxdp_lab::{Host, Lab, random_bytes};
use qxdp_tcp::{Interface, Options, TcpListener, TcpStream};
use qxdp_udp::Stats;
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt},
    net::{self, TcpSocket},
    time::{sleep, timeout},
};

pub(crate) const V4: SocketAddr = SocketAddr::new(qxdp_lab::SERVER_V4, 8080);
pub(crate) const V6: SocketAddr = SocketAddr::new(qxdp_lab::SERVER_V6, 8080);
pub(crate) const ANY: &str = "[::]:8080";
pub(crate) const MIB: usize = 1 << 20;
/// A path is warm once this many round trips in a row have kept out of the kernel.
const WARM_ROUND_TRIPS: u32 = 5;

pub(crate) struct Rig {
    pub(crate) listener: TcpListener,
    pub(crate) nic: Interface,
    pub(crate) lab: Lab,
}

impl Rig {
    pub(crate) fn new(lab: Lab) -> Self {
        Self::with(lab, Options::new())
    }

    pub(crate) fn with(lab: Lab, options: Options) -> Self {
        let nic = open(&lab.server);
        let listener = lab.server.within(|| options.bind(&nic, ANY.parse().unwrap())).unwrap();
        Self { listener, nic, lab }
    }

    /// Our end of a new connection from the client, and the kernel's.
    pub(crate) async fn connect(&self, address: SocketAddr) -> (TcpStream, net::TcpStream) {
        self.connect_from(&self.lab.client, address).await
    }

    pub(crate) async fn connect_from(
        &self,
        host: &Host,
        address: SocketAddr,
    ) -> (TcpStream, net::TcpStream) {
        let (ours, theirs) =
            patiently(async { tokio::join!(self.listener.accept(), dial(host, address)) }).await;
        (ours.unwrap().0, theirs.unwrap())
    }

    /// Warms the paths to `addresses` with a connection each, and returns the counters after that.
    pub(crate) async fn warm_up(&self, addresses: &[SocketAddr]) -> Stats {
        for &address in addresses {
            let (mut ours, mut theirs) = self.connect(address).await;
            warm_up(&self.nic, &mut ours, &mut theirs).await;
        }
        self.nic.stats()
    }

    /// Asserts that every segment since `warm` took AF_XDP, and that the kernel's TCP sent none.
    #[track_caller]
    pub(crate) fn assert_fast_since(&self, warm: &Stats) {
        assert_fast_since(&self.nic, warm);
        assert_eq!(self.lab.server.kernel_counter("TcpOutSegs"), 0, "the kernel has answered");
    }
}

pub(crate) fn open(host: &Host) -> Interface {
    // A neighbour that went stale would be probed with one segment through the kernel, at a random
    // time. So neighbours stay reachable for longer than any test runs.
    host.run(
        "echo 3600000 > /proc/sys/net/ipv4/neigh/eth0/base_reachable_time_ms
         echo 3600000 > /proc/sys/net/ipv6/neigh/eth0/base_reachable_time_ms",
    );
    host.within(|| Interface::open("eth0")).unwrap()
}

/// Echoes single bytes until they take AF_XDP both ways, and returns the counters after that.
///
/// A new path's first segments take the kernel, until the control thread has looked the path up.
pub(crate) async fn warm_up(
    nic: &Interface,
    ours: &mut TcpStream,
    theirs: &mut net::TcpStream,
) -> Stats {
    patiently(async {
        let mut fast_round_trips = 0;
        while fast_round_trips < WARM_ROUND_TRIPS {
            let before = nic.stats();
            theirs.write_u8(1).await.unwrap();
            let byte = ours.read_u8().await.unwrap();
            ours.write_u8(byte).await.unwrap();
            theirs.read_u8().await.unwrap();
            // The pause lets the control thread run, on a machine with few cores too.
            sleep(Duration::from_millis(5)).await;
            if Segments::since(nic, &before).are_all_fast() {
                fast_round_trips += 1;
            } else {
                fast_round_trips = 0;
            }
        }
    })
    .await;
    nic.stats()
}

/// Asserts that segments have moved both ways since `warm`, and none of them through the kernel.
#[track_caller]
pub(crate) fn assert_fast_since(nic: &Interface, warm: &Stats) {
    let segments = Segments::since(nic, warm);
    assert!(segments.are_all_fast(), "{segments:?} of {:?}", nic.stats());
}

/// The segments that an interface has moved in some time, by direction and by way.
#[derive(Debug)]
pub(crate) struct Segments {
    pub(crate) rx_xdp: u64,
    pub(crate) rx_kernel: u64,
    pub(crate) tx_xdp: u64,
    pub(crate) tx_kernel: u64,
}

impl Segments {
    pub(crate) fn since(nic: &Interface, before: &Stats) -> Self {
        let now = nic.stats();
        Self {
            rx_xdp: now.rx_xdp_packets - before.rx_xdp_packets,
            rx_kernel: now.rx_kernel_packets - before.rx_kernel_packets,
            tx_xdp: now.tx_xdp_packets - before.tx_xdp_packets,
            tx_kernel: now.tx_kernel_packets - before.tx_kernel_packets,
        }
    }

    fn are_all_fast(&self) -> bool {
        self.rx_xdp > 0 && self.tx_xdp > 0 && self.rx_kernel == 0 && self.tx_kernel == 0
    }
}

pub(crate) async fn dial(host: &Host, address: SocketAddr) -> io::Result<net::TcpStream> {
    let new = if address.is_ipv4() { TcpSocket::new_v4 } else { TcpSocket::new_v6 };
    host.within(new)?.connect(address).await
}

/// Both ends send `len` bytes at once, close their halves, and compare what they have read.
pub(crate) async fn exchange(
    one: impl AsyncRead + AsyncWrite,
    other: impl AsyncRead + AsyncWrite,
    len: usize,
) {
    let [first, second] = [1, 2].map(|seed| random_bytes(len, seed));
    let read = patiently(async { tokio::join!(swap(one, &first), swap(other, &second)) }).await;
    assert!(read == (second, first));
}

async fn swap(stream: impl AsyncRead + AsyncWrite, contents: &[u8]) -> Vec<u8> {
    let (mut reader, mut writer) = tokio::io::split(stream);
    let mut read = Vec::new();
    let write = async {
        writer.write_all(contents).await?;
        writer.shutdown().await
    };
    tokio::try_join!(write, reader.read_to_end(&mut read)).unwrap();
    read
}

/// Fails a test that would otherwise hang.
pub(crate) async fn patiently<T>(future: impl Future<Output = T>) -> T {
    timeout(Duration::from_secs(50), future).await.expect("timed out")
}

pub(crate) async fn until(mut condition: impl FnMut() -> bool) {
    patiently(async {
        while !condition() {
            sleep(Duration::from_millis(5)).await;
        }
    })
    .await;
}

//! Our listener on a lab's server, and kernel sockets on its client.

use std::{io, net::SocketAddr, time::Duration};

use qxdp_lab::{Host, Lab, random_bytes};
use qxdp_tcp::{Interface, Options, TcpListener, TcpStream};
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt},
    net::{self, TcpSocket},
    time::{sleep, timeout},
};

pub(crate) const V4: SocketAddr = SocketAddr::new(qxdp_lab::SERVER_V4, 8080);
pub(crate) const V6: SocketAddr = SocketAddr::new(qxdp_lab::SERVER_V6, 8080);
pub(crate) const ANY: &str = "[::]:8080";
pub(crate) const MIB: usize = 1 << 20;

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

    /// A new path's first segments take the kernel, until the control thread has looked it up.
    #[track_caller]
    pub(crate) fn assert_fast(&self) {
        let stats = self.nic.stats();
        assert!(stats.rx_xdp_packets > 10 * stats.rx_kernel_packets, "{stats:?}");
        assert!(stats.tx_xdp_packets > 4 * stats.tx_kernel_packets, "{stats:?}");
        assert_eq!(self.lab.server.kernel_counter("TcpOutSegs"), 0, "the kernel has answered");
    }
}

pub(crate) fn open(host: &Host) -> Interface {
    host.within(|| Interface::open("eth0")).unwrap()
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
    let ((mut reader, mut writer), mut read) = (tokio::io::split(stream), Vec::new());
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

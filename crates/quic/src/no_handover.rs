//! The API of handovers in a build without AF_XDP, where none can begin.

use std::{
    convert::Infallible,
    io::{self, IoSliceMut},
    marker::PhantomData,
    net::{self, SocketAddr, TcpListener},
    path::Path,
    task::{Context, Poll},
};

use qxdp_udp::{Interface, RecvMeta, SocketBuilder, UdpSocket};
use tokio::net::TcpStream;

use crate::{HandoverStats, Keyring, Library, Phase, QuicSocket, Workers};

/// Replaces a running server with no outage. In this build, [`connect`](Self::connect) fails.
#[derive(Debug)]
#[must_use]
pub struct Handover<L>(Infallible, PhantomData<fn() -> L>);

/// A process that has taken over. This build has none.
#[derive(Clone, Debug)]
#[must_use]
pub struct Generation(Infallible);

/// A TCP listener that passes from process to process. This build has none.
#[derive(Debug)]
pub struct SharedListener(Infallible);

#[allow(missing_docs, clippy::missing_errors_doc, reason = "no value exists to call them on")]
impl SharedListener {
    pub async fn accept(&mut self) -> io::Result<(TcpStream, SocketAddr)> {
        match self.0 {}
    }

    pub fn poll_accept(
        &mut self,
        _cx: &mut Context<'_>,
    ) -> Poll<io::Result<(TcpStream, SocketAddr)>> {
        match self.0 {}
    }

    pub fn local_addr(&self) -> io::Result<SocketAddr> {
        match self.0 {}
    }
}

#[allow(missing_docs, clippy::missing_errors_doc, reason = "no value exists to call them on")]
impl<L: Library> Handover<L> {
    /// Fails with `Unsupported`.
    pub fn connect(_path: impl AsRef<Path>) -> io::Result<Self> {
        Err(io::Error::new(
            io::ErrorKind::Unsupported,
            "handovers are missing off Linux and with `--cfg quinn_xdp_kernel_only`: use `Workers::bind` in this build",
        ))
    }

    pub fn has_predecessor(&self) -> bool {
        match self.0 {}
    }

    pub fn before_bind(
        &mut self,
        _hook: impl Fn(&net::UdpSocket) -> io::Result<()> + Send + Sync + 'static,
    ) {
        match self.0 {}
    }

    pub fn adopt(&mut self, _sockets: impl IntoIterator<Item = net::UdpSocket>) {
        match self.0 {}
    }

    pub fn workers(
        &mut self,
        _nic: &Interface,
        _addresses: &[SocketAddr],
    ) -> io::Result<Workers<L>> {
        match self.0 {}
    }

    pub fn tcp_listener(
        &mut self,
        _address: SocketAddr,
        _bind: impl FnMut() -> io::Result<TcpListener>,
    ) -> io::Result<SharedListener> {
        match self.0 {}
    }

    pub fn take_over(self) -> io::Result<Generation> {
        match self.0 {}
    }
}

#[allow(missing_docs, clippy::missing_errors_doc, reason = "no value exists to call them on")]
impl Generation {
    pub fn phase(&self) -> Phase {
        match self.0 {}
    }

    pub async fn changed(&mut self) -> Phase {
        match self.0 {}
    }

    pub fn stop(&self) {
        match self.0 {}
    }

    pub fn stats(&self) -> HandoverStats {
        match self.0 {}
    }

    pub(crate) fn downgrade(&self) -> WeakGeneration {
        match self.0 {}
    }
}

#[derive(Debug)]
pub(crate) struct WeakGeneration(Infallible);

impl WeakGeneration {
    pub(crate) fn stats(&self) -> Option<HandoverStats> {
        match self.0 {}
    }
}

pub(crate) struct SharedPorts(Infallible);

impl SharedPorts {
    pub(crate) fn settle_keys(
        &self,
        _keyring: &Keyring,
        _has_own_ids: bool,
        _reset_secret: Option<[u8; 64]>,
    ) -> io::Result<[u8; 64]> {
        match self.0 {}
    }

    pub(crate) fn socket(
        &self,
        _port: usize,
        _worker: usize,
        _options: SocketBuilder,
        _keyring: &Keyring,
    ) -> QuicSocket {
        match self.0 {}
    }
}

#[derive(Debug)]
pub(crate) struct Sorter(Infallible);

impl Sorter {
    pub(crate) fn local_addr(&self) -> SocketAddr {
        match self.0 {}
    }

    pub(crate) fn poll_recv(
        &self,
        _udp: Option<&UdpSocket>,
        _cx: &mut Context<'_>,
        _buffers: &mut [IoSliceMut<'_>],
        _meta: &mut [RecvMeta],
    ) -> Poll<io::Result<usize>> {
        match self.0 {}
    }
}

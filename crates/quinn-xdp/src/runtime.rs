//! A `quinn::Runtime` that puts every socket on AF_XDP.

use std::{
    io, net,
    pin::Pin,
    sync::{Arc, Mutex, PoisonError, Weak},
    time::Instant,
};

use quinn::{AsyncTimer, AsyncUdpSocket, Runtime, TokioRuntime};
use qxdp_udp::Interface;

use crate::socket::XdpSocket;

/// quinn's `TokioRuntime`, except that it [adopts](XdpSocket::adopt) each socket that it is given.
///
/// With it, `Endpoint::new` and `Endpoint::rebind` work as they are. It keeps the interface
/// attached until it is dropped or [released](Self::release), and each endpoint keeps its runtime.
///
/// ```no_run
/// # use std::sync::Arc;
/// # fn run(config: quinn::EndpointConfig) -> Result<(), Box<dyn std::error::Error>> {
/// let runtime = Arc::new(quinn_xdp::XdpRuntime::new(&quinn_xdp::Interface::open("eth0")?));
/// let endpoint = quinn::Endpoint::new(config, None, std::net::UdpSocket::bind("[::]:0")?, runtime)?;
/// endpoint.rebind(std::net::UdpSocket::bind("[::]:0")?)?;
/// # Ok(()) }
/// ```
#[derive(Debug)]
pub struct XdpRuntime {
    /// `None` once released.
    attachment: Mutex<Option<Attachment>>,
}

impl XdpRuntime {
    /// A runtime whose sockets are on `nic`.
    pub fn new(nic: &Interface) -> Self {
        Self { attachment: Mutex::new(Some(Attachment { nic: nic.clone(), sockets: Vec::new() })) }
    }

    /// Lets go of the interface, and [releases](XdpSocket::release) every socket made so far.
    ///
    /// From now on this is quinn's own runtime, so the interface's rules, rate cap and counters do
    /// not apply to further sockets. The earlier ones keep working through the kernel, and keep
    /// the program attached until their endpoints have rebound or closed.
    pub fn release(&self) {
        let attachment = self.attachment.lock().unwrap_or_else(PoisonError::into_inner).take();
        let Some(Attachment { sockets, .. }) = attachment else {
            return;
        };
        for socket in sockets.iter().filter_map(Weak::upgrade) {
            socket.release();
        }
    }
}

impl Runtime for XdpRuntime {
    fn new_timer(&self, deadline: Instant) -> Pin<Box<dyn AsyncTimer>> {
        TokioRuntime.new_timer(deadline)
    }

    fn spawn(&self, future: Pin<Box<dyn Future<Output = ()> + Send>>) {
        TokioRuntime.spawn(future);
    }

    fn wrap_udp_socket(&self, socket: net::UdpSocket) -> io::Result<Arc<dyn AsyncUdpSocket>> {
        let mut attachment = self.attachment.lock().unwrap_or_else(PoisonError::into_inner);
        let Some(Attachment { nic, sockets }) = &mut *attachment else {
            return TokioRuntime.wrap_udp_socket(socket);
        };
        let socket = Arc::new(XdpSocket::adopt(nic, socket)?);
        // Sweeping only when the list is full keeps the cost for each socket constant.
        if sockets.len() == sockets.capacity() {
            sockets.retain(|socket| socket.strong_count() > 0);
            sockets.reserve(sockets.len());
        }
        sockets.push(Arc::downgrade(&socket));
        Ok(socket)
    }

    fn now(&self) -> Instant {
        TokioRuntime.now()
    }
}

#[derive(Debug)]
struct Attachment {
    nic: Interface,
    sockets: Vec<Weak<XdpSocket>>,
}

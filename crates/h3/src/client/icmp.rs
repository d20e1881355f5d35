//! Hearing from ICMP that a handshake's packets do not reach their server.
//!
//! The endpoint's socket has no peer, so the kernel reports errors to it only under `IP_RECVERR`.
//! That option is on only while a handshake waits for its first answer. Anyone on the path can forge
//! an error, so none may end a connection whose server has answered.

use std::{
    io,
    net::{self, SocketAddr},
    os::fd::AsRawFd,
    sync::{Arc, Mutex, PoisonError},
};

use nix::{
    libc,
    sys::socket::{ControlMessageOwned, MsgFlags, SockaddrStorage, recvmsg, setsockopt, sockopt},
};
use tokio::{io::Interest, net::UdpSocket, sync::broadcast};

/// How many errors a handshake can fall behind by. It loses the older ones, and its next packet
/// draws another.
const QUEUED_ERRORS: usize = 16;
/// Room for the error itself, and for all else that the endpoint has asked to know of a packet.
const CONTROL_BYTES: usize = 512;
/// The types of "destination unreachable" (RFC 792 and RFC 4443), by the origin of the error.
const UNREACHABLE: [(u8, u8); 2] = [(libc::SO_EE_ORIGIN_ICMP, 3), (libc::SO_EE_ORIGIN_ICMP6, 1)];

/// The error queue of an endpoint's socket, which all of its handshakes share.
#[derive(Debug)]
pub(super) struct ErrorQueue {
    socket: net::UdpSocket,
    watches: Mutex<usize>,
    /// Whichever handshake reads an error tells the others of its destination and its `errno`.
    errors: broadcast::Sender<(SocketAddr, i32)>,
}

impl ErrorQueue {
    pub(super) fn new(socket: net::UdpSocket) -> Arc<Self> {
        let errors = broadcast::Sender::new(QUEUED_ERRORS);
        Arc::new(Self { socket, watches: Mutex::new(0), errors })
    }

    /// Collects errors until the watch is dropped.
    pub(super) fn watch(self: &Arc<Self>) -> io::Result<Watch> {
        self.socket.set_nonblocking(true)?;
        // A registration that outlived the handshake would have each packet of a download wake it.
        let socket = UdpSocket::from_std(self.socket.try_clone()?)?;
        let errors = self.errors.subscribe();
        self.count_watches(|count| count + 1);
        Ok(Watch { queue: self.clone(), socket, errors })
    }

    fn count_watches(&self, change: fn(usize) -> usize) {
        let mut count = self.watches.lock().unwrap_or_else(PoisonError::into_inner);
        *count = change(*count);
        // A dual-stack socket needs both options, and one of IPv4 refuses the second.
        _ = setsockopt(&self.socket, sockopt::Ipv4RecvErr, &(*count > 0));
        _ = setsockopt(&self.socket, sockopt::Ipv6RecvErr, &(*count > 0));
    }

    /// Takes one error from the kernel, and passes it on if it says that a server is unreachable.
    fn read(&self) -> io::Result<()> {
        let mut control = [0; CONTROL_BYTES];
        let flags = MsgFlags::MSG_ERRQUEUE | MsgFlags::MSG_DONTWAIT;
        let socket = self.socket.as_raw_fd();
        let message = recvmsg::<SockaddrStorage>(socket, &mut [], Some(&mut control), flags)?;
        let Some(destination) = message.address.as_ref().and_then(socket_address) else {
            return Ok(());
        };
        for control in message.cmsgs()? {
            if let ControlMessageOwned::Ipv4RecvErr(error, _)
            | ControlMessageOwned::Ipv6RecvErr(error, _) = control
                && UNREACHABLE.contains(&(error.ee_origin, error.ee_type))
                // IPv4 reports a packet that is too large under the same type.
                && error.ee_errno != libc::EMSGSIZE as u32
            {
                _ = self.errors.send((destination, error.ee_errno as i32));
            }
        }
        Ok(())
    }
}

/// One handshake's interest in errors.
pub(super) struct Watch {
    queue: Arc<ErrorQueue>,
    socket: UdpSocket,
    errors: broadcast::Receiver<(SocketAddr, i32)>,
}

impl Watch {
    /// Waits until `server` is reported as unreachable. `None` if errors cannot be read.
    pub(super) async fn unreachable(mut self, server: SocketAddr) -> Option<io::Error> {
        loop {
            tokio::select! {
                biased;
                heard = self.errors.recv() => {
                    if let Ok((destination, errno)) = heard
                        && destination.ip().to_canonical() == server.ip().to_canonical()
                        && destination.port() == server.port()
                    {
                        return Some(io::Error::from_raw_os_error(errno));
                    }
                }
                read = self.socket.async_io(Interest::ERROR, || self.queue.read()) => read.ok()?,
            }
        }
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        self.queue.count_watches(|count| count - 1);
    }
}

fn socket_address(address: &SockaddrStorage) -> Option<SocketAddr> {
    let ipv4 = address.as_sockaddr_in().map(|&address| address.into());
    ipv4.or_else(|| address.as_sockaddr_in6().map(|&address| address.into()))
}

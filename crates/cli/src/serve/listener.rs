//! One TCP listener, which may pass to another process.

use std::{
    io,
    net::{self, SocketAddr},
    task::{Context, Poll},
};

use anyhow::{Context as _, Result};
use quinn_xdp::{Handover, SharedListener};
use socket2::{Domain, Socket, Type};
use tokio::net::{TcpListener, TcpStream};

/// A listener that no runtime has yet.
pub(super) enum Bound {
    Alone(net::TcpListener),
    Shared(SharedListener),
}

impl Bound {
    /// `[::]` leaves IPv4 alone if one of `others` has that family and the same port.
    pub(super) fn new(
        address: SocketAddr,
        flag: &str,
        others: &[SocketAddr],
        handover: Option<&mut Handover>,
    ) -> Result<Self> {
        let bind = || {
            let socket =
                Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None)?;
            socket.set_reuse_address(true)?;
            let shares_port =
                |other: &SocketAddr| other.is_ipv4() && other.port() == address.port();
            if address.is_ipv6() && address.ip().is_unspecified() && others.iter().any(shares_port)
            {
                socket.set_only_v6(true)?;
            }
            socket.bind(&address.into())?;
            socket.listen(4096)?;
            io::Result::Ok(socket.into())
        };
        let bound = match handover {
            Some(handover) => handover.tcp_listener(address, bind).map(Self::Shared),
            None => bind().map(Self::Alone),
        };
        bound
            .with_context(|| format!("cannot listen on TCP {address}: give {flag} another address"))
    }

    pub(super) fn local_addr(&self) -> io::Result<SocketAddr> {
        match self {
            Self::Alone(listener) => listener.local_addr(),
            Self::Shared(listener) => listener.local_addr(),
        }
    }

    /// Moves the listener to the current runtime.
    pub(super) fn register(self) -> io::Result<Listener> {
        match self {
            Self::Alone(listener) => TcpListener::from_std(listener).map(Listener::Alone),
            Self::Shared(listener) => Ok(Listener::Shared(listener)),
        }
    }
}

pub(super) enum Listener {
    Alone(TcpListener),
    Shared(SharedListener),
}

impl qxdp_h3::Listener for Listener {
    fn poll_accept(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<(TcpStream, SocketAddr)>> {
        match self {
            Self::Alone(listener) => TcpListener::poll_accept(listener, cx),
            Self::Shared(listener) => listener.poll_accept(cx),
        }
    }
}

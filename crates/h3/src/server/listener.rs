//! Where a server's TCP connections come from.

use std::{
    io,
    net::SocketAddr,
    task::{Context, Poll},
};

use tokio::net::{TcpListener, TcpStream};

/// A source of TCP connections, such as tokio's `TcpListener`.
pub trait Listener: Send {
    /// The next connection, with its peer's address.
    ///
    /// # Errors
    ///
    /// An error is taken to be passing, such as a lack of descriptors. The server polls again after
    /// 100 ms.
    fn poll_accept(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<(TcpStream, SocketAddr)>>;
}

impl Listener for TcpListener {
    fn poll_accept(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<(TcpStream, SocketAddr)>> {
        Self::poll_accept(self, cx)
    }
}

//! The crate's one unsafe call.

use std::io;

use socket2::Socket;
use tokio::io::{Interest, unix::AsyncFd};

/// Watches a copy of `socket` on the current runtime.
pub(crate) fn register(socket: &Socket, interest: Interest) -> io::Result<AsyncFd<Socket>> {
    // SAFETY: the copy owns its descriptor, and is never borrowed mutably to replace it.
    Ok(unsafe { AsyncFd::register_with_interest(socket.try_clone()?, interest) }?)
}

//! The socket on which an old process gets its datagrams from newer ones.
//!
//! Every newer process holds the other end, and nobody else does. So the mailbox hangs up just when
//! its process has become the newest.

use std::{
    io,
    os::fd::OwnedFd,
    sync::{Arc, atomic::Ordering::Relaxed},
    thread::{self, JoinHandle},
};

use rustix::{
    io::Errno,
    net::{self, AddressFamily, RecvFlags, Shutdown, SocketFlags, SocketType, sockopt},
};

use super::{
    generation::Status,
    message::{MAX_MESSAGE_BYTES, Message},
};
use crate::Phase;

/// What may wait in a mailbox, if `net.core.wmem_max` allows as much.
const BUFFER_BYTES: usize = 2 << 20;

/// The receiving end, with a thread that reads it until this is dropped.
pub(super) struct Mailbox {
    pub(super) socket: Arc<OwnedFd>,
    thread: Option<JoinHandle<()>>,
}

impl Mailbox {
    /// Returns the mailbox, and the sending end for newer processes.
    pub(super) fn open(status: Arc<Status>) -> io::Result<(Self, OwnedFd)> {
        let (ours, theirs) = net::socketpair(
            AddressFamily::UNIX,
            SocketType::SEQPACKET,
            SocketFlags::CLOEXEC,
            None,
        )?;
        sockopt::set_socket_send_buffer_size(&theirs, BUFFER_BYTES)?;
        let socket = Arc::new(ours);
        let thread = thread::Builder::new().name("qxdp-mailbox".into()).spawn({
            let socket = socket.clone();
            move || read(&socket, &status)
        })?;
        Ok((Self { socket, thread: Some(thread) }, theirs))
    }
}

impl Drop for Mailbox {
    fn drop(&mut self) {
        // The thread still reads the messages that had arrived before the shutdown.
        _ = net::shutdown(&self.socket, Shutdown::Both);
        _ = self.thread.take().map(JoinHandle::join);
    }
}

fn read(socket: &OwnedFd, status: &Status) {
    let mut bytes = vec![0; MAX_MESSAGE_BYTES];
    loop {
        let len = match net::recv(socket, &mut bytes[..], RecvFlags::empty()) {
            Ok((len @ 1.., _)) => len,
            Err(Errno::INTR | Errno::CONNRESET) => continue,
            _ => return,
        };
        match Message::parse(&bytes[..len]) {
            Ok(Message::Datagram { port, worker, meta, payload }) => {
                status.demux.deliver(port, worker, meta, &payload)
            }
            Ok(Message::Stop) => _ = status.enter(Phase::Stopping),
            _ => _ = status.demux.dropped.fetch_add(1, Relaxed),
        }
    }
}

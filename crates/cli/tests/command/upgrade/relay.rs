//! Stands between an old process and a new one, so that a test can act at any step.

use std::{
    io::{IoSlice, IoSliceMut},
    mem::MaybeUninit,
    os::fd::{AsFd, OwnedFd},
    path::Path,
};

use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    io::Errno,
    net::{
        self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags,
        SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags,
        SocketType,
    },
};

/// The kinds of message in version 1 that every handover has, in their order.
pub(crate) const STEPS: [(u8, &str); 13] = [
    (1, "Hello"),
    (2, "Keys"),
    (3, "Listener"),
    (4, "Udp"),
    (5, "Tcp"),
    (6, "Hook"),
    (7, "Mailbox"),
    (8, "Offered"),
    (9, "Taken"),
    (10, "Ready"),
    (13, "Released"),
    (14, "Holding"),
    (15, "Done"),
];

pub(crate) struct Relay {
    ends: [OwnedFd; 2],
}

impl Relay {
    /// Joins the process that connects to `listener` to the one that listens on `path`.
    pub(crate) fn new(listener: OwnedFd, path: &Path) -> Self {
        Self { ends: [accept(&listener), connect(path)] }
    }

    /// Passes messages on until one of this kind comes, which is lost.
    pub(crate) fn run_until(&self, kind: u8) {
        loop {
            let from = readable(&self.ends);
            let (bytes, descriptor) = receive(&self.ends[from]);
            assert!(
                bytes.len() > 6 && bytes[6] != 0,
                "the handover ended: {:?}",
                String::from_utf8_lossy(&bytes)
            );
            if bytes[6] == kind {
                return;
            }
            let descriptors: Vec<_> = descriptor.iter().map(AsFd::as_fd).collect();
            let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
            let mut control = SendAncillaryBuffer::new(&mut space);
            control.push(SendAncillaryMessage::ScmRights(&descriptors));
            net::sendmsg(
                &self.ends[1 - from],
                &[IoSlice::new(&bytes)],
                &mut control,
                SendFlags::NOSIGNAL,
            )
            .unwrap();
        }
    }
}

pub(crate) fn listen(path: &Path) -> OwnedFd {
    _ = std::fs::remove_file(path);
    let socket = socket();
    net::bind(&socket, &SocketAddrUnix::new(path).unwrap()).unwrap();
    net::listen(&socket, 1).unwrap();
    socket
}

pub(crate) fn accept(listener: &OwnedFd) -> OwnedFd {
    readable(std::slice::from_ref(listener));
    net::accept_with(listener, SocketFlags::CLOEXEC).unwrap()
}

pub(crate) fn connect(path: &Path) -> OwnedFd {
    let socket = socket();
    net::connect(&socket, &SocketAddrUnix::new(path).unwrap()).unwrap();
    socket
}

/// The bytes are empty at the connection's end.
pub(crate) fn receive(socket: &OwnedFd) -> (Vec<u8>, Option<OwnedFd>) {
    readable(std::slice::from_ref(socket));
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let (mut bytes, mut control) = (vec![0; 1 << 17], RecvAncillaryBuffer::new(&mut space));
    match net::recvmsg(
        socket,
        &mut [IoSliceMut::new(&mut bytes)],
        &mut control,
        RecvFlags::CMSG_CLOEXEC,
    ) {
        Err(Errno::CONNRESET) => return receive(socket),
        received => bytes.truncate(received.unwrap().bytes),
    }
    let descriptor = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut descriptors) => descriptors.next(),
        _ => None,
    });
    (bytes, descriptor)
}

fn socket() -> OwnedFd {
    net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)
        .unwrap()
}

/// The index of a socket that has something to read.
fn readable(sockets: &[OwnedFd]) -> usize {
    let mut watched: Vec<_> =
        sockets.iter().map(|socket| PollFd::new(socket, PollFlags::IN)).collect();
    while poll(&mut watched, Some(&Timespec { tv_sec: 60, tv_nsec: 0 })) == Err(Errno::INTR) {}
    watched.iter().position(|socket| !socket.revents().is_empty()).expect("nothing came")
}

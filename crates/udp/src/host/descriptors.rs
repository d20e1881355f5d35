//! Messages on a Unix socket that carry descriptors.
//!
//! The policy's helper process calls these too, so they neither allocate nor panic.

use std::{
    io::{self, IoSlice, IoSliceMut},
    mem::MaybeUninit,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
};

use rustix::{
    io::retry_on_intr,
    net::{
        RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
        SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
    },
};

const MAX_DESCRIPTORS: usize = 3;
const CONTROL_BYTES: usize = rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS));

/// Sends one message. This fails if the socket is full, and never waits for its peer.
pub(crate) fn send_with_descriptors(
    socket: impl AsFd,
    message: &[IoSlice<'_>],
    descriptors: &[BorrowedFd<'_>],
) -> io::Result<()> {
    let mut space = [MaybeUninit::uninit(); CONTROL_BYTES];
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(descriptors));
    sendmsg(socket, message, &mut control, SendFlags::NOSIGNAL | SendFlags::DONTWAIT)?;
    Ok(())
}

/// Waits for one message, and returns its length and its first descriptors. Any others are closed.
pub(crate) fn receive_with_descriptors(
    socket: impl AsFd,
    message: &mut [IoSliceMut<'_>],
) -> io::Result<(usize, [Option<OwnedFd>; MAX_DESCRIPTORS])> {
    let mut space = [MaybeUninit::uninit(); CONTROL_BYTES];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let received =
        retry_on_intr(|| recvmsg(&socket, message, &mut control, RecvFlags::CMSG_CLOEXEC))?;
    if received.bytes == 0 {
        return Err(io::ErrorKind::UnexpectedEof.into());
    }
    let mut descriptors = [const { None }; MAX_DESCRIPTORS];
    for part in control.drain() {
        if let RecvAncillaryMessage::ScmRights(mut rights) = part {
            descriptors.fill_with(|| rights.next());
        }
    }
    Ok((received.bytes, descriptors))
}

//! The system calls that no dependency wraps, and all of this crate's `unsafe` code.

mod ancillary;

use std::{
    io::{self, IoSlice, IoSliceMut},
    mem::{self, MaybeUninit},
    net::SocketAddr,
    os::fd::{AsRawFd, OwnedFd},
    ptr,
};

use socket2::{MsgHdr, SockAddr, SockAddrStorage, Socket};
use tokio::io::{Interest, unix::AsyncFd};

pub(crate) use ancillary::{Control, Details};

/// The most messages that one call receives.
pub(crate) const BATCH: usize = 32;

/// One datagram, or several that GRO has merged.
pub(crate) struct Received {
    pub(crate) len: usize,
    pub(crate) source: SocketAddr,
    pub(crate) details: Details,
}

/// Registers a descriptor with the current tokio runtime.
pub(crate) fn register<T: AsRawFd + Into<OwnedFd>>(
    fd: T,
    interest: Interest,
) -> io::Result<AsyncFd<T>> {
    // SAFETY: `fd` owns its descriptor, and this crate never borrows it mutably to replace it.
    Ok(unsafe { AsyncFd::register_with_interest(fd, interest) }?)
}

pub(crate) fn send(
    socket: &Socket,
    contents: &[u8],
    destination: SocketAddr,
    control: &Control,
) -> io::Result<()> {
    let (address, buffers) = (SockAddr::from(destination), [IoSlice::new(contents)]);
    let message = MsgHdr::new().with_addr(&address).with_buffers(&buffers);
    let message = message.with_control(&control.bytes[..control.len]);
    socket.sendmsg(&message, libc::MSG_DONTWAIT).map(drop)
}

/// Receives a message into each of the first buffers, at most [`BATCH`], and returns how many.
///
/// `each` then gets all of the buffers, and each message with its index.
pub(crate) fn receive(
    socket: &Socket,
    buffers: &mut [IoSliceMut<'_>],
    mut each: impl FnMut(&mut [IoSliceMut<'_>], usize, Received),
) -> io::Result<usize> {
    let wanted = buffers.len().min(BATCH);
    let mut addresses = [const { MaybeUninit::<SockAddrStorage>::uninit() }; BATCH];
    let mut controls = [const { MaybeUninit::<Control>::uninit() }; BATCH];
    let mut headers = [const { MaybeUninit::<libc::mmsghdr>::uninit() }; BATCH];
    let places = addresses.iter_mut().zip(&mut controls).zip(&mut headers);
    for (((address, control), header), buffer) in places.zip(buffers.iter_mut()) {
        // SAFETY: a zeroed `mmsghdr` is valid.
        let header = &mut header.write(unsafe { mem::zeroed() }).msg_hdr;
        let (address, control) =
            (address.write(SockAddrStorage::zeroed()), control.write(Control::EMPTY));
        header.msg_namelen = address.size_of();
        header.msg_name = ptr::from_mut(address).cast();
        // `IoSliceMut` has the layout of `iovec`.
        header.msg_iov = ptr::from_mut(buffer).cast();
        header.msg_iovlen = 1;
        header.msg_controllen = control.bytes.len() as _;
        header.msg_control = control.bytes.as_mut_ptr().cast();
    }
    let (fd, first) = (socket.as_raw_fd(), headers.as_mut_ptr().cast());
    // SAFETY: `wanted` headers are written, and each pointer in them is valid for its length.
    let count =
        unsafe { libc::recvmmsg(fd, first, wanted as _, libc::MSG_DONTWAIT as _, ptr::null_mut()) };
    let count = usize::try_from(count).map_err(|_| io::Error::last_os_error())?;

    for index in 0..count {
        // SAFETY: the first `wanted` of each were written, and the kernel has set the address and
        // its length for the first `count`. Each address is read once.
        let (header, control, source) = unsafe {
            let header = headers[index].assume_init_ref();
            let source =
                SockAddr::new(addresses[index].assume_init_read(), header.msg_hdr.msg_namelen);
            (header, controls[index].assume_init_ref(), source)
        };
        let details = Details::parse(control.bytes.split_at(header.msg_hdr.msg_controllen as _).0);
        if let Some(source) = source.as_socket() {
            each(buffers, index, Received { len: header.msg_len as usize, source, details });
        }
    }
    Ok(count)
}

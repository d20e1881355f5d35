//! The options and statistics of an AF_XDP socket.

use std::{
    ffi::c_int,
    io,
    os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd},
    ptr,
};

use crate::{layout::Layout, tx::Wake};

/// Copy mode charges a jumbo packet 16 KiB of the send buffer until the device has sent it, so the
/// default holds only 13. The kernel doubles this value, which then holds 32.
const CHAIN_SEND_BUFFER: u32 = 256 << 10;

const XDP_MAX_TX_SKB_BUDGET: c_int = 9;
const SO_INCOMING_NAPI_ID: c_int = 56;
const SO_PREFER_BUSY_POLL: c_int = 69;
const SO_BUSY_POLL_BUDGET: c_int = 70;

/// A handle on the socket behind a [`Queue`](crate::Queue): for a poller or an `XSKMAP`.
///
/// The queue stays bound, and its memory locked, until this and both halves are dropped.
#[derive(Debug)]
pub struct Socket {
    fd: OwnedFd,
    huge_pages: bool,
}

impl Socket {
    pub(super) fn new(fd: &impl AsRawFd, huge_pages: bool, layout: Layout) -> io::Result<Self> {
        // SAFETY: the caller's borrow keeps the descriptor open.
        let fd = unsafe { BorrowedFd::borrow_raw(fd.as_raw_fd()) };
        // libxdp leaves this off, and `close_on_exec` cannot set it where `close_range` is refused.
        // SAFETY: the call is given no memory.
        check(unsafe { libc::fcntl(fd.as_raw_fd(), libc::F_SETFD, libc::FD_CLOEXEC) })?;
        let socket = Self { fd: fd.try_clone_to_owned()?, huge_pages };
        // Before Linux 6.17, copy mode sends 32 frames a call whatever we ask.
        _ = socket.set(libc::SOL_XDP, XDP_MAX_TX_SKB_BUDGET, layout.tx_ring);
        if layout.chains {
            _ = socket.set(libc::SOL_SOCKET, libc::SO_SNDBUFFORCE, CHAIN_SEND_BUFFER);
        }
        Ok(socket)
    }

    /// Whether the kernel says that the device reads and writes our frames itself.
    pub fn is_zero_copy(&self) -> io::Result<bool> {
        let [flags] = self.get::<u32, 1>(libc::SOL_XDP, libc::XDP_OPTIONS)?;
        Ok(flags & libc::XDP_OPTIONS_ZEROCOPY != 0)
    }

    /// Whether the frames are on huge pages, which [`Bind::huge_page_limit`] allows.
    ///
    /// [`Bind::huge_page_limit`]: crate::Bind::huge_page_limit
    pub fn has_huge_pages(&self) -> bool {
        self.huge_pages
    }

    /// Whether the socket knows its queue's NAPI instance, without which busy polling does nothing.
    ///
    /// Some kernels learn it only from the first packet.
    pub fn has_napi_id(&self) -> bool {
        matches!(self.get::<u32, 1>(libc::SOL_SOCKET, SO_INCOMING_NAPI_ID), Ok([id]) if id != 0)
    }

    /// Lets [`poll_driver`](Self::poll_driver) run the driver for up to `budget` packets.
    ///
    /// With `prefer`, interrupts yield to polling. Needs `CAP_NET_ADMIN`.
    pub fn enable_busy_poll(&self, budget: u16, prefer: bool) -> io::Result<()> {
        // The time in microseconds only has to be above zero, since we never block.
        self.set(libc::SOL_SOCKET, libc::SO_BUSY_POLL, 20)?;
        self.set(libc::SOL_SOCKET, SO_BUSY_POLL_BUDGET, budget.into())?;
        self.set(libc::SOL_SOCKET, SO_PREFER_BUSY_POLL, prefer.into())
    }

    /// Runs the driver's poll if busy polling is on, and else wakes a driver that asks for it.
    pub fn poll_driver(&self) {
        poll_driver(self.fd.as_raw_fd());
    }

    /// The kernel's counters for this socket since it was made. This is a system call.
    pub fn stats(&self) -> io::Result<KernelStats> {
        let values = self.get::<u64, 6>(libc::SOL_XDP, libc::XDP_STATISTICS)?;
        Ok(KernelStats {
            rx_dropped: values[0],
            rx_invalid_descs: values[1],
            tx_invalid_descs: values[2],
            rx_ring_full: values[3],
            rx_fill_ring_empty: values[4],
            tx_ring_empty: values[5],
        })
    }

    fn set(&self, level: c_int, name: c_int, value: u32) -> io::Result<()> {
        let fd = self.fd.as_raw_fd();
        // SAFETY: the pointer is valid for the four bytes stated.
        check(unsafe { libc::setsockopt(fd, level, name, (&raw const value).cast(), 4) })
    }

    fn get<T: Integer, const N: usize>(&self, level: c_int, name: c_int) -> io::Result<[T; N]> {
        let mut values = [T::default(); N];
        let mut len = size_of_val(&values) as libc::socklen_t;
        let (fd, pointer) = (self.fd.as_raw_fd(), values.as_mut_ptr().cast());
        // SAFETY: the pointer is valid for `len` bytes, and any bytes make valid integers.
        check(unsafe { libc::getsockopt(fd, level, name, pointer, &mut len) })?;
        Ok(values)
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

/// The fields of the kernel's `xdp_statistics`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct KernelStats {
    /// Packets dropped for want of a frame, or for their size.
    pub rx_dropped: u64,
    /// Invalid descriptors on the receive side.
    pub rx_invalid_descs: u64,
    /// Invalid descriptors on the transmit ring.
    pub tx_invalid_descs: u64,
    /// Packets dropped because the receive ring was full.
    pub rx_ring_full: u64,
    /// Times that the fill ring was empty.
    pub rx_fill_ring_empty: u64,
    /// Times that the transmit ring was empty.
    pub tx_ring_empty: u64,
}

trait Integer: Copy + Default {}
impl Integer for u32 {}
impl Integer for u64 {}

/// Errors mean that the link is down, which netlink reports better.
pub(super) fn poll_driver(fd: RawFd) {
    // SAFETY: the call is given no memory.
    unsafe { libc::recv(fd, ptr::null_mut(), 0, libc::MSG_DONTWAIT) };
}

pub(super) fn wake_sender(fd: RawFd) -> io::Result<Wake> {
    // SAFETY: the call is given no memory.
    if unsafe { libc::sendto(fd, ptr::null(), 0, libc::MSG_DONTWAIT, ptr::null(), 0) } >= 0 {
        return Ok(Wake::Done);
    }
    let error = io::Error::last_os_error();
    match error.raw_os_error() {
        Some(libc::EAGAIN | libc::ENOBUFS | libc::ENOMEM | libc::EINTR) => Ok(Wake::Again),
        Some(libc::EBUSY) => Ok(Wake::Dropped),
        _ => Err(error),
    }
}

fn check(result: c_int) -> io::Result<()> {
    match result {
        0.. => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

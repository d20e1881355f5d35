//! The options and statistics of an AF_XDP socket.

use std::{
    ffi::c_int,
    io,
    os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd},
    ptr,
};

use rustix::net::{sockopt, xdp::XdpOptionsFlags};

use crate::{layout::Layout, tx::Wake};

/// Copy mode charges a jumbo packet 16 KiB of the send buffer until the device has sent it, so the
/// default holds only 13. The kernel doubles this value, which then holds 32.
const CHAIN_SEND_BUFFER_BYTES: u32 = 256 << 10;
/// Any time above zero turns busy polling on. The value has no other effect, since we never block.
const BUSY_POLL_MICROS: u32 = 20;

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
    pub(super) fn new(fd: BorrowedFd<'_>, huge_pages: bool, layout: Layout) -> io::Result<Self> {
        let socket = Self { fd: fd.try_clone_to_owned()?, huge_pages };
        // Before Linux 6.17, copy mode sends 32 frames a call whatever we ask.
        _ = socket.set(libc::SOL_XDP, XDP_MAX_TX_SKB_BUDGET, layout.tx_ring);
        if layout.chains {
            // Without `CAP_NET_ADMIN` this fails, and a kick then sends fewer packets at a time.
            _ = socket.set(libc::SOL_SOCKET, libc::SO_SNDBUFFORCE, CHAIN_SEND_BUFFER_BYTES);
        }
        Ok(socket)
    }

    /// Whether the kernel says that the device reads and writes our frames itself.
    ///
    /// # Errors
    ///
    /// The kernel refuses `getsockopt`, as it does before Linux 5.3.
    pub fn is_zero_copy(&self) -> io::Result<bool> {
        Ok(sockopt::xdp_options(&self.fd)?.contains(XdpOptionsFlags::XDP_OPTIONS_ZEROCOPY))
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
    #[doc(hidden)]
    pub fn has_napi_id(&self) -> bool {
        self.get(libc::SOL_SOCKET, SO_INCOMING_NAPI_ID).is_ok_and(|id| id != 0)
    }

    /// Lets [`poll_driver`](Self::poll_driver) run the driver for up to `budget` packets.
    ///
    /// With `prefer`, interrupts yield to polling.
    ///
    /// # Errors
    ///
    /// The thread lacks `CAP_NET_ADMIN`, or the kernel is older than Linux 5.11.
    pub fn enable_busy_poll(&self, budget: u16, prefer: bool) -> io::Result<()> {
        self.set(libc::SOL_SOCKET, libc::SO_BUSY_POLL, BUSY_POLL_MICROS)?;
        self.set(libc::SOL_SOCKET, SO_BUSY_POLL_BUDGET, budget.into())?;
        self.set(libc::SOL_SOCKET, SO_PREFER_BUSY_POLL, prefer.into())
    }

    /// Runs the driver's poll if busy polling is on, and else wakes a driver that asks for it.
    pub fn poll_driver(&self) {
        poll_driver(self.fd.as_raw_fd());
    }

    /// The kernel's counters for this socket since it was made. This is a system call.
    ///
    /// # Errors
    ///
    /// The kernel refuses `getsockopt`.
    pub fn stats(&self) -> io::Result<KernelStats> {
        let stats = sockopt::xdp_statistics(&self.fd)?;
        Ok(KernelStats {
            rx_dropped: stats.rx_dropped,
            rx_invalid_descs: stats.rx_invalid_descs,
            tx_invalid_descs: stats.tx_invalid_descs,
            rx_ring_full: stats.rx_ring_full.unwrap_or(0),
            rx_fill_ring_empty: stats.rx_fill_ring_empty_descs.unwrap_or(0),
            tx_ring_empty: stats.tx_ring_empty_descs.unwrap_or(0),
        })
    }

    /// Sets an option that rustix has no call for.
    fn set(&self, level: c_int, name: c_int, value: u32) -> io::Result<()> {
        let fd = self.fd.as_raw_fd();
        let len = size_of_val(&value) as libc::socklen_t;
        // SAFETY: the pointer is valid for `len` bytes.
        check(unsafe { libc::setsockopt(fd, level, name, (&raw const value).cast(), len) })
    }

    fn get(&self, level: c_int, name: c_int) -> io::Result<u32> {
        let fd = self.fd.as_raw_fd();
        let mut value = 0u32;
        let mut len = size_of_val(&value) as libc::socklen_t;
        // SAFETY: the pointer is valid for `len` bytes, and any bytes make a valid integer.
        check(unsafe { libc::getsockopt(fd, level, name, (&raw mut value).cast(), &mut len) })?;
        Ok(value)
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

/// Has the driver receive. An error would only mean that the link is down, so none is reported.
pub(super) fn poll_driver(fd: RawFd) {
    // SAFETY: the call is given no memory.
    unsafe { libc::recv(fd, ptr::null_mut(), 0, libc::MSG_DONTWAIT) };
}

/// Has the kernel send what is on the transmit ring.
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
    if result < 0 {
        return Err(io::Error::last_os_error());
    }
    Ok(())
}

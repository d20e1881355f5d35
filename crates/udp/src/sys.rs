//! The system calls that no dependency wraps, and all of this crate's `unsafe` code.

mod device;
mod message;

use std::{
    ffi::c_int,
    io,
    os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd},
};

use tokio::io::{Interest, unix::AsyncFd};

use crate::program::layout::{Admission, Binding, FilterState, RuleKey};
pub(crate) use device::Ethtool;
pub(crate) use message::{receive, send};

// SAFETY: each of these is `repr(C)`, has no padding, and is valid for every bit pattern.
unsafe impl aya::Pod for Binding {}
// SAFETY: as above.
unsafe impl aya::Pod for Admission {}
// SAFETY: as above.
unsafe impl aya::Pod for FilterState {}
// SAFETY: as above.
unsafe impl aya::Pod for RuleKey {}

/// Registers a descriptor with the current tokio runtime.
pub(crate) fn register<T: AsRawFd + Into<OwnedFd>>(
    fd: T,
    interest: Interest,
) -> io::Result<AsyncFd<T>> {
    // SAFETY: `fd` owns its descriptor, and this crate never borrows it mutably to replace it.
    Ok(unsafe { AsyncFd::register_with_interest(fd, interest) }?)
}

/// Attaches an XDP program through a BPF link.
pub(crate) fn link_xdp(program: BorrowedFd<'_>, ifindex: u32, native: bool) -> io::Result<OwnedFd> {
    const BPF_LINK_CREATE: c_int = 28;
    const BPF_XDP: u32 = 37;
    const SKB_MODE: u32 = 1 << 1;
    const DRV_MODE: u32 = 1 << 2;

    let mode = if native { DRV_MODE } else { SKB_MODE };
    let attributes = [program.as_raw_fd() as u32, ifindex, BPF_XDP, mode];
    let (pointer, len) = (attributes.as_ptr(), size_of_val(&attributes));
    // SAFETY: the array is the start of `bpf_attr.link_create`, and the kernel zeroes the rest.
    let fd =
        check(unsafe { libc::syscall(libc::SYS_bpf, BPF_LINK_CREATE, pointer, len) } as isize)?;
    // SAFETY: the descriptor is new, so nothing else owns it.
    Ok(unsafe { OwnedFd::from_raw_fd(fd as c_int) })
}

pub(crate) fn set_option(
    socket: impl AsFd,
    level: c_int,
    name: c_int,
    value: c_int,
) -> io::Result<()> {
    let (fd, pointer) = (socket.as_fd().as_raw_fd(), (&raw const value).cast());
    // SAFETY: the pointer is valid for the four bytes stated.
    check(unsafe { libc::setsockopt(fd, level, name, pointer, 4) } as isize).map(drop)
}

/// Reads a socket option that is `N` bytes long.
pub(crate) fn option<const N: usize>(
    socket: impl AsFd,
    level: c_int,
    name: c_int,
) -> io::Result<[u8; N]> {
    let (mut value, mut len) = ([0; N], N as libc::socklen_t);
    let (fd, pointer) = (socket.as_fd().as_raw_fd(), value.as_mut_ptr().cast());
    // SAFETY: the pointer is valid for `len` bytes.
    check(unsafe { libc::getsockopt(fd, level, name, pointer, &mut len) } as isize)?;
    Ok(value)
}

/// Identifies the network namespace that a socket was made in.
pub(crate) fn namespace_of(socket: impl AsFd) -> Option<[u8; 8]> {
    const SO_NETNS_COOKIE: c_int = 71;
    option(socket, libc::SOL_SOCKET, SO_NETNS_COOKIE).ok()
}

fn check(result: isize) -> io::Result<usize> {
    usize::try_from(result).map_err(|_| io::Error::last_os_error())
}

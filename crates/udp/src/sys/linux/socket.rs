//! Options of sockets and of epoll.

use std::{
    ffi::c_int,
    io,
    os::fd::{AsFd, AsRawFd},
};

/// Sets a socket option that is an integer.
pub(crate) fn set_option(
    socket: impl AsFd,
    level: c_int,
    name: c_int,
    value: c_int,
) -> io::Result<()> {
    let fd = socket.as_fd().as_raw_fd();
    let pointer = (&raw const value).cast();
    // SAFETY: the pointer is valid for the four bytes stated.
    check(unsafe { libc::setsockopt(fd, level, name, pointer, 4) } as isize).map(drop)
}

/// Reads a socket option that is `N` bytes long.
pub(crate) fn option<const N: usize>(
    socket: impl AsFd,
    level: c_int,
    name: c_int,
) -> io::Result<[u8; N]> {
    let mut value = [0; N];
    let mut len = N as libc::socklen_t;
    let fd = socket.as_fd().as_raw_fd();
    let pointer = value.as_mut_ptr().cast();
    // SAFETY: the pointer is valid for `len` bytes.
    check(unsafe { libc::getsockopt(fd, level, name, pointer, &mut len) } as isize)?;
    Ok(value)
}

/// Whether a socket option of variable length holds anything.
pub(crate) fn has_option(socket: impl AsFd, level: c_int, name: c_int) -> bool {
    let mut first = 0u8;
    let mut len = 1;
    let fd = socket.as_fd().as_raw_fd();
    // SAFETY: the pointer is valid for `len` bytes.
    let status = unsafe { libc::getsockopt(fd, level, name, (&raw mut first).cast(), &mut len) };
    status == 0 && len > 0
}

/// Identifies the network namespace that a socket was made in.
pub(crate) fn namespace_of(socket: impl AsFd) -> Option<[u8; 8]> {
    const SO_NETNS_COOKIE: c_int = 71;
    option(socket, libc::SOL_SOCKET, SO_NETNS_COOKIE).ok()
}

/// Has an epoll instance run the driver's poll once for each wait, with interrupts kept off.
pub(crate) fn prefer_busy_poll(epoll: impl AsFd, budget: u16) -> io::Result<()> {
    const EPIOCSPARAMS: u32 = 0x4008_8a01;
    // `epoll_params`: no microseconds of polling, the budget, the preference, and padding.
    let [first, second] = budget.to_ne_bytes();
    let params = [0, 0, 0, 0, first, second, 1, 0];
    // SAFETY: the call reads the eight bytes that its number states.
    let result =
        unsafe { libc::ioctl(epoll.as_fd().as_raw_fd(), EPIOCSPARAMS as _, params.as_ptr()) };
    check(result as isize).map(drop)
}

/// Waits a nanosecond for an event, and says whether one came.
///
/// With a timeout of zero, the kernel would neither run the driver nor resume its interrupts. rustix
/// would round this one up to a millisecond.
pub(crate) fn wait_an_instant(epoll: impl AsFd) -> io::Result<bool> {
    let mut event = libc::epoll_event { events: 0, u64: 0 };
    let timeout = [0i64, 1];
    let fd = epoll.as_fd().as_raw_fd();
    let no_mask = std::ptr::null::<libc::sigset_t>();
    // SAFETY: there is room for the one event, and the timeout has the layout of `__kernel_timespec`.
    let events = unsafe {
        libc::syscall(
            libc::SYS_epoll_pwait2,
            fd,
            &raw mut event,
            1,
            &raw const timeout,
            no_mask,
            0usize,
        )
    };
    check(events as isize).map(|events| events > 0)
}

pub(super) fn check(result: isize) -> io::Result<usize> {
    usize::try_from(result).map_err(|_| io::Error::last_os_error())
}

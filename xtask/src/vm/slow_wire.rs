//! A cable between two of a guest's NICs that pushes back, as a slow link does.
//!
//! Each NIC writes its frames to a socket that is read at the wire's speed. While that socket is
//! full, QEMU completes no frames, so they wait in the guest's driver.

use std::{
    io::{self, Read, Write},
    os::{fd::OwnedFd, unix::net::UnixStream},
    thread,
    time::{Duration, Instant},
};

use rustix::{
    io::{FdFlags, fcntl_setfd},
    net::sockopt::set_socket_send_buffer_size,
};

/// Unused time that may be made up for, so that a late wake-up does not lower the speed.
const CREDIT: Duration = Duration::from_millis(2);

/// Returns the two ends, for QEMU to inherit as `-netdev socket`. The wire lasts until they close.
pub(super) fn lay(bits_per_second: u32) -> io::Result<[OwnedFd; 2]> {
    let (first_end, first) = UnixStream::pair()?;
    let (second_end, second) = UnixStream::pair()?;
    for end in [&first_end, &second_end] {
        // Linux raises this to its minimum, which holds about two frames.
        set_socket_send_buffer_size(end, 1)?;
        fcntl_setfd(end, FdFlags::empty())?;
    }
    let forwards = (first.try_clone()?, second.try_clone()?);
    let backwards = (second, first);
    for (from, to) in [forwards, backwards] {
        thread::spawn(move || carry(from, to, bits_per_second));
    }
    Ok([first_end.into(), second_end.into()])
}

/// Copies frames in one direction. QEMU puts each frame's length before it, in four bytes.
fn carry(mut from: UnixStream, mut to: UnixStream, bits_per_second: u32) -> io::Result<()> {
    let mut free_at = Instant::now();
    loop {
        let mut prefix = [0; 4];
        from.read_exact(&mut prefix)?;
        let len = u32::from_be_bytes(prefix);
        let mut message = prefix.to_vec();
        (&from).take(len.into()).read_to_end(&mut message)?;

        let now = Instant::now();
        free_at = free_at.max(now - CREDIT) + Duration::from_secs(8) * len / bits_per_second;
        thread::sleep(free_at.saturating_duration_since(now));
        to.write_all(&message)?;
    }
}

//! The size of a pipe's buffer.

use std::os::fd::{AsFd, AsRawFd};

/// Asks for a buffer of `bytes`, or else for the 1 MiB that needs no privilege.
pub(crate) fn enlarge_pipe(pipe: impl AsFd, bytes: libc::c_int) {
    for size in [1 << 20, bytes] {
        // SAFETY: the descriptor is open, and this command takes an integer and no pointer.
        unsafe { libc::fcntl(pipe.as_fd().as_raw_fd(), libc::F_SETPIPE_SZ, size) };
    }
}

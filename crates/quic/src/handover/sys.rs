//! The one socket option that rustix lacks.

use std::{io, os::fd::AsRawFd};

/// Has the reuse-port group of `member` give every new flow to its socket at `index`.
///
/// While the group has no such socket, the kernel goes by the flow's hash.
pub(super) fn steer_group(member: &impl AsRawFd, index: u32) -> io::Result<()> {
    let code = (libc::BPF_RET | libc::BPF_K) as u16;
    let mut return_index = libc::sock_filter { code, jt: 0, jf: 0, k: index };
    let program = libc::sock_fprog { len: 1, filter: &raw mut return_index };
    // SAFETY: The length is that of `program`, which points to the one instruction that it counts.
    // Both outlive the call, and the kernel only copies them.
    let result = unsafe {
        libc::setsockopt(
            member.as_raw_fd(),
            libc::SOL_SOCKET,
            libc::SO_ATTACH_REUSEPORT_CBPF,
            (&raw const program).cast(),
            size_of_val(&program) as libc::socklen_t,
        )
    };
    if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

//! Socket options that no dependency wraps.

use std::{io, os::fd::AsFd};

use nix::libc::{self, BPF_ABS, BPF_ALU, BPF_B, BPF_LD, BPF_MOD, BPF_RET, sock_filter};

use crate::sys;

/// Sets any socket option whose value holds no pointer.
///
/// # Errors
///
/// If the kernel refuses it.
pub fn set_socket_option(socket: impl AsFd, level: i32, name: i32, value: &[u8]) -> io::Result<()> {
    sys::set_option(socket.as_fd(), level, name, value)
}

/// Has a reuse-port group give each datagram to the member that the byte at `offset` names, modulo
/// `members`. They count in the order that they were bound.
///
/// # Errors
///
/// If the socket is in no group.
pub fn steer_by_byte(socket: impl AsFd, offset: u32, members: u32) -> io::Result<()> {
    const ACCUMULATOR: u32 = 0x10;
    let step = |code: u32, k| sock_filter { code: code as u16, jt: 0, jf: 0, k };
    let mut steps = [
        step(BPF_LD | BPF_B | BPF_ABS, offset),
        step(BPF_ALU | BPF_MOD, members),
        step(BPF_RET | ACCUMULATOR, 0),
    ];
    let program = libc::sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
    sys::set_option(socket.as_fd(), libc::SOL_SOCKET, libc::SO_ATTACH_REUSEPORT_CBPF, &program)
}

//! All that differs between platforms, and all of this crate's `unsafe` code.
//!
//! `linux` and `portable` export the same names for the socket and the task. `portable` rests on
//! quinn-udp and tokio, and serves wherever the build has no AF_XDP.

#[cfg(all(target_os = "linux", not(quinn_xdp_kernel_only)))]
mod linux;
#[cfg(not(all(target_os = "linux", not(quinn_xdp_kernel_only))))]
mod portable;

use std::net::{IpAddr, SocketAddr};

#[cfg(all(target_os = "linux", not(quinn_xdp_kernel_only)))]
pub(crate) use linux::*;
#[cfg(not(all(target_os = "linux", not(quinn_xdp_kernel_only))))]
pub(crate) use portable::*;

/// What one read of a kernel socket gives: a datagram, or several that GRO has merged.
pub(crate) struct Received {
    pub(crate) len: usize,
    pub(crate) source: SocketAddr,
    pub(crate) details: Details,
}

/// What the kernel's control messages say about a received datagram.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Details {
    pub(crate) destination: Option<IpAddr>,
    /// The index of the device that it came by.
    pub(crate) device: u32,
    pub(crate) traffic_class: u8,
    /// The size of each of the datagrams that GRO has merged.
    pub(crate) segment_size: Option<usize>,
    /// The socket's running count of drops, once there are any.
    pub(crate) drops: Option<u32>,
}

//! The socket on real links. The oracle is a kernel UDP socket in the same place.

#![cfg(all(target_os = "linux", not(quinn_xdp_kernel_only)))]

mod blocking;
mod buffers;
mod callbacks;
mod calls;
mod capture;
mod devices;
mod differential;
mod filter;
mod following;
mod frames;
mod groups;
mod jumbo;
mod leases;
mod netfilter;
mod offload;
mod options;
mod overload;
mod packets;
mod paths;
mod peers;
mod policies;
mod polling;
mod rig;
mod routing;
mod sandbox;
mod sharing;
mod tables;
mod trains;
mod uplinks;

//! The system calls that no dependency wraps, and all of this crate's `unsafe` code.

mod bpf;
mod device;
mod socket;

pub(crate) use bpf::{GateMapping, has_egress_programs, link_xdp, load_xdp};
pub(crate) use device::Channels;
pub use device::Ethtool;
pub use socket::{namespace_of, option, set_option};

//! The system calls that no dependency wraps, and all of this crate's `unsafe` code.

mod bpf;
mod device;
mod process;
mod query;
mod socket;

#[cfg(test)]
pub(crate) use bpf::test_run;
pub(crate) use bpf::{
    Mapping, describe_link, detach_link, is_xdp_program, link_xdp, load_xdp, open_pinned, pin,
    set_program, update_link,
};
pub(crate) use device::Channels;
pub use device::Ethtool;
pub(crate) use process::Child;
pub(crate) use query::{Query, has_socket_filter};
pub use socket::{namespace_of, option, set_option};
pub(crate) use socket::{prefer_busy_poll, wait_an_instant};

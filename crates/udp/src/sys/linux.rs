//! The system calls of Linux that no dependency wraps.

mod ancillary;
mod bpf;
mod device;
mod process;
mod query;
mod socket;
mod timer;
mod udp;

#[cfg(test)]
pub(crate) use bpf::test_run;
pub(crate) use bpf::{
    Mapping, describe_link, detach_link, is_xdp_program, link_xdp, load_xdp, open_pinned, pin,
    set_program, update_link,
};
pub(crate) use device::{Channels, Ethtool};
pub(crate) use process::Child;
pub(crate) use query::{Query, has_socket_filter};
pub(crate) use socket::{has_option, namespace_of, option, prefer_busy_poll, wait_an_instant};
pub(crate) use timer::{Signal, Timer};
pub(crate) use udp::*;

use crate::{error::Error, options::Options};

/// Refuses the options that this build can never honour, of which there are none.
pub(crate) fn check_options(_: &Options) -> Result<(), Error> {
    Ok(())
}

//! What is beneath the public types in a build without AF_XDP: quinn-udp's socket.
//!
//! `xdp` exports the same names.

mod group;
mod receive;
#[cfg(feature = "segments")]
mod segments;
mod send;
mod socket;
mod state;

pub(crate) use group::Steer;
#[cfg(feature = "segments")]
pub(crate) use segments::SegmentState;
pub(crate) use send::Turn;
pub(crate) use socket::{Role, SocketState, bind, bind_beside, bind_group};
pub(crate) use state::InterfaceState;

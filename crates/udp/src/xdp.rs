//! What is beneath the public types on Linux. `kernel_only` exports the same names.

mod closing;
mod conversions;
mod kernel_path;
mod refusals;
mod report;
mod ring_changes;
mod roster;
#[cfg(feature = "segments")]
mod segments;
mod shards;
mod socket;
mod state;
#[allow(unsafe_code)]
mod sys;
mod task;

pub(crate) use qxdp_engine::Steer;
#[cfg(feature = "segments")]
pub(crate) use segments::SegmentState;
pub(crate) use socket::{Role, SocketState, Turn, bind, bind_beside, bind_group};
pub(crate) use state::InterfaceState;

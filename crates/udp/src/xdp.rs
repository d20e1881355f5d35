//! What is beneath the public types on Linux. `kernel_only` exports the same names.

mod closing;
mod conversions;
mod refusals;
mod report;
mod ring_changes;
mod roster;
mod shards;
mod socket;
mod state;
#[allow(unsafe_code)]
mod sys;
mod task;

pub(crate) use qxdp_engine::Steer;
pub(crate) use socket::{Role, SocketState, Turn, bind, bind_beside, bind_group};
pub(crate) use state::InterfaceState;

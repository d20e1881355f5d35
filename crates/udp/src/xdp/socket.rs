//! A socket on a shard, with its companion.

mod binding;
mod calls;
mod companion;
mod merge;
mod overload;
mod payloads;
mod receive;
mod send;
mod state;
mod waiters;

pub(crate) use binding::{bind, bind_beside, bind_group};
pub(crate) use calls::Turn;
pub(crate) use state::{Role, SocketState};
#[cfg(feature = "segments")]
pub(super) use waiters::Readers;

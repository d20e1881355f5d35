//! Attaches to NICs: the XDP program and its maps, the queues, and the facts about drivers.
//!
//! [`Prepared::start`] starts the interface's three threads. The binder binds and gives up NICs, and
//! deals their rings to the shards. The control thread and the watcher follow the [host](crate::host).

pub(crate) mod attach;
pub(crate) mod attached;
pub(crate) mod binder;
pub(crate) mod bound;
pub(crate) mod budget;
pub(crate) mod device;
pub(crate) mod names;
mod open;
pub mod probe;
pub(crate) mod program;
mod queues;
pub(crate) mod rights;
mod suspended;
pub(crate) mod version;

pub(crate) use attached::Attached;
pub(crate) use open::{Prepared, Running};
pub(crate) use queues::ShardQueues;

pub(crate) use crate::host::routes::SocketOptions;

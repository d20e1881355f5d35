//! Attaches quinn-xdp to a network device, and follows the kernel for it.
//!
//! **This crate is unstable.** Any version may change it, so applications use `qxdp-udp`.
//!
//! It owns the XDP program and its maps, the queues, the facts about drivers, and three threads: one
//! follows routes and devices, one follows the host's policy, and one binds and gives up NICs. It imports `qxdp-engine`, which it answers by
//! message, and knows nothing of tokio or of our sockets.
//!
//! [`Prepared::start`] gives the caller's [`Shards`] their [`Rings`], and keeps them informed.

mod attach;
mod attached;
mod binder;
mod budget;
mod control;
mod device;
mod names;
mod nic;
mod open;
mod policy;
pub mod probe;
mod program;
mod rights;
mod shards;
mod suspended;
#[allow(unsafe_code)]
mod sys;
mod version;

pub use attached::{Attached, NicSummary};
#[cfg(feature = "fuzzing")]
pub use control::fuzzing::parse_as_every_message;
pub use control::routes::SocketOptions;
pub use nic::{DeviceStats, ShardSockets};
pub use open::{Prepared, Running};
pub use policy::sockets::AdoptedSocket;
pub use program::Leases;
pub use rights::is_in_user_namespace;
pub use shards::{PathCounts, Rings, Shards, Traffic};
pub use suspended::SuspendedQueues;
pub use sys::{Ethtool, namespace_of, option, set_option};

//! Attaches quinn-xdp to a network device, and follows the kernel for it.
//!
//! **This crate is unstable.** Any version may change it, so applications use `qxdp-udp`.
//!
//! It owns the XDP program and its maps, the queues, the facts about drivers, and a thread that
//! follows netlink. It imports `qxdp-engine`, which it answers by message, and knows nothing of
//! tokio or of our sockets.
//!
//! [`attach`] gives an [`Attachment`]. Its [`Rings`] become the caller's shards, and
//! [`Follower::start`] then starts the thread that keeps them informed.

mod attach;
mod attached;
mod budget;
mod control;
mod device;
mod error;
mod filter;
mod lock;
mod options;
pub mod probe;
mod program;
mod rule_set;
mod shards;
#[allow(unsafe_code)]
mod sys;

pub use attach::{Attachment, Outcome, attach};
pub use attached::{Attached, DeviceStats};
#[cfg(feature = "fuzzing")]
pub use control::fuzzing::parse_as_every_message;
pub use control::{Follower, Running, routes::SocketOptions};
pub use error::Error;
pub use filter::Filter;
pub use lock::{lock, try_lock};
pub use options::{Datapath, Options, XdpMode};
pub use rule_set::RuleSet;
pub use shards::{Rings, Shards, Traffic};
pub use sys::{Ethtool, namespace_of, option, set_option};

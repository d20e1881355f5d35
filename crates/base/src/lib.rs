//! The parts of quinn-xdp that are the same with AF_XDP and without.
//!
//! **This crate is unstable.** Any version may change it, so applications use `qxdp-udp`.
//!
//! It owns the options and their units, the errors, and the filter's rules. It imports no other
//! quinn-xdp crate, makes no system call, and builds on every platform.

mod error;
mod filter;
pub mod filter_limits;
mod lock;
mod options;
mod queue_list;
mod rule_set;
pub mod units;

pub use error::Error;
pub use filter::{Filter, Hit};
pub use lock::{lock, try_lock};
pub use options::{Datapath, Options, XdpMode};
pub use queue_list::QueueList;
pub use rule_set::RuleSet;

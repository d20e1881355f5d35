//! Following the kernel's devices, routes, neighbours, IPsec and netfilter.
//!
//! One thread does that for each interface. The packet path never waits for it: it asks through a
//! bounded channel, sends through the kernel meanwhile, and is told the answer later.

mod audit;
pub(crate) mod channel;
mod exceptions;
mod fib;
mod follower;
#[cfg(any(test, feature = "fuzzing"))]
pub(crate) mod fuzzing;
mod health;
pub(crate) mod ipsec;
mod neighbours;
pub(crate) mod netfilter;
pub(crate) mod netlink;
pub(crate) mod routes;
mod routing;
pub(crate) mod steering;
mod thread;
pub(crate) mod topology;

pub use follower::{Follower, Running};

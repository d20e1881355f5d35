//! Following the kernel's devices, routes, neighbours, IPsec and conntrack.
//!
//! One thread does that for each `Interface`, however many NICs it has. The packet path never waits
//! for it: it asks through a bounded channel, sends through the kernel meanwhile, and is told the
//! answer later.

mod audit;
pub(crate) mod channel;
pub(crate) mod conntrack;
pub(crate) mod default_routes;
mod exceptions;
mod fib;
#[cfg(any(test, feature = "fuzzing"))]
pub(crate) mod fuzzing;
mod health;
pub(crate) mod ipsec;
pub(crate) mod link;
mod neighbours;
pub(crate) mod netdev;
pub(crate) mod netlink;
pub(crate) mod policy;
pub(crate) mod routes;
mod routing;
pub(crate) mod stack;
pub(crate) mod steering;
mod suspension;
pub(crate) mod thread;
pub(crate) mod topology;

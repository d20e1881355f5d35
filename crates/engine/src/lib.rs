//! The packet engine of quinn-xdp: every decision of the packet path, with no I/O.
//!
//! **This crate is unstable.** Any version may change it, so applications use `qxdp-udp`.
//!
//! The engine has no runtime, thread, lock, clock or netlink socket. Time is an argument, and waking
//! goes through [`std::task::Waker`]. That lets `tests/simulation` run it under thousands of seeded
//! schedules, in which nothing happens unless something was woken.
//!
//! A [`Shard`] is one worker's part of an interface. It has two halves, which share nothing that
//! changes, so that a caller can lock them apart:
//!
//! - [`Ingress`] takes frames off the receive rings, and finds the socket of each.
//! - [`Egress`] gives a [`Transmit`] to a ring or leaves it to the kernel, and decides whose turn it
//!   is when there is not room for all.
//!
//! Sockets call both halves themselves. A [`Task`] decides what to do for them while no socket is
//! calling. The engine never waits for the kernel: it hands out a [`Question`] about a route, sends
//! through the kernel meanwhile, and gets the answer later in a [`Message`].

mod address;
mod claim;
mod datagram_queue;
mod lease;
mod message;
mod paths;
mod rx;
mod shard;
mod stats;
mod tap;
mod task;
#[cfg(test)]
mod testing;
mod time;
mod transmit;
mod tx;
mod wait;

pub use address::widen;
pub use claim::{Claim, SocketId};
pub use datagram_queue::{DatagramQueue, LEAST_OVERHEAD_BYTES};
pub use lease::{
    LEASE_BUCKETS, LEASE_TICK, LeaseBucket, LeaseTimer, Picks, grant_asked, is_renewing,
};
pub use message::{Message, NicId};
pub use paths::{
    Class, Classes, FlowKey, Followup, Intervals, KernelSend, LeaseRequest, Neighbour, NextHop,
    Question, Route, Subject,
};
pub use rx::{Drained, Gate, GatedRx, Inbox, Ingress, Recipient, RxQueue, SocketEntry, Steer};
pub use shard::{Halves, Shard, ShardConfig};
pub use stats::{Counter, Counters, FrameCount, Metric, QueueStats, Stats};
pub use tap::{Direction, Tap};
pub use task::{Plan, Signals, Task, TaskId};
pub use time::{MICROSECOND, MILLISECOND, Nanos, SECOND};
pub use transmit::{Fill, Transmit};
pub use tx::{
    Blocked, Demand, Egress, Fence, HOLD_TIME, KickTiming, Next, RateCap, Readiness, SendingSocket,
    Train, Verdict,
};
pub use wait::{UnknownWait, Wait};

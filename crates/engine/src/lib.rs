//! The packet engine of quinn-xdp: a shard of rings as a plain value.
//!
//! **This crate is unstable.** Any version may change it, so applications use `qxdp-udp`.
//!
//! It owns demultiplexing, paths, leases, fair sending, and when to kick, spin or sleep. It imports
//! `qxdp-wire` and `qxdp-umem`, and has no runtime, thread, lock, clock or netlink. Time is an
//! argument, and waking goes through [`std::task::Waker`].
//!
//! A [`Shard`] has a [`Receiver`] and a [`Sender`], which share nothing that changes, so a caller
//! can lock them apart. A [`Task`] decides what to do for them when no socket is calling. The
//! kernel's routes arrive as [`Message`]s, in reply to [`Question`]s. The rings of any number of
//! NICs can be added and removed while sockets are open.

mod address;
mod claim;
mod counters;
mod lease;
mod message;
mod paths;
mod rx;
mod shard;
mod tap;
mod task;
#[cfg(test)]
mod testing;
mod time;
mod tx;

pub use address::widen;
pub use claim::{Claim, SocketId};
pub use counters::{Counter, Counters, FrameCount};
pub use lease::{LEASE_BUCKETS, LEASE_TICK, LeaseBucket, LeaseTimer, grant_asked, is_renewing};
pub use message::{Message, NicId};
pub use paths::{
    Class, Classes, FlowKey, Followup, Intervals, KernelSend, LeaseRequest, Neighbour, NextHop,
    Question, Route, Subject,
};
pub use rx::{Addressee, Drained, Gate, GatedRx, Inbox, Member, Queue, Receiver, Steer};
pub use shard::{Halves, Setup, Shard};
pub use tap::{Direction, Tap};
pub use task::{Plan, Signals, Task, Wait};
pub use time::{MICROSECOND, MILLISECOND, Nanos, SECOND};
pub use tx::{Demand, Envelope, Fence, Kick, Limiter, Next, Origin, Sender, TaskId, Verdict};

//! What a shard's egress is told about the kernel's state.

use std::{net::Ipv6Addr, sync::Arc};

use crate::{
    paths::{Classes, Neighbour, NextHop, Question, Route},
    time::Nanos,
};

/// Names one binding of a NIC's queues. No number is used twice.
pub type NicId = u32;

/// News from whoever follows the kernel. Messages take effect in the order that they are given.
#[derive(Clone, Debug)]
pub enum Message {
    /// For each [`Route::exit`], the NICs that may send its packets now. Flows are hashed over them.
    Exits(Vec<Vec<NicId>>),
    /// Through this NIC, a train of more than so many datagrams costs less than the ring. Without a
    /// number, the NIC's flows keep to the ring.
    BreakEven(NicId, Option<usize>),
    /// No answer holds any more, so every flow takes the kernel until it has a new one.
    Void,
    /// Any answer may be out of date. A busy flow keeps its own until the new one comes.
    Age,
    /// The classes of destinations. Without them, each flow is asked about on its own.
    Classes(Option<Arc<Classes>>),
    /// Peers that may have a new path MTU or redirect of their own (true), or that have none.
    Exceptions(Vec<(Ipv6Addr, bool)>),
    /// Next hops whose entry in the kernel's neighbour table has changed, or has gone.
    Neighbours(Vec<(NextHop, Option<Neighbour>)>),
    /// Every flow that NAT began to translate before this time has been taken into account.
    TranslationsRead(Nanos),
    /// The reply to a question. Without a route, a flow takes the kernel, and the flows of a class
    /// are each asked about.
    Answer(Question, Option<Route>),
}

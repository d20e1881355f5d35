//! Dealing a port's datagrams to its workers.
//!
//! Only Linux divides flows by `SO_REUSEPORT`. So here all workers read one kernel socket, and put
//! each datagram in its owner's inbox.

use std::{
    collections::{HashMap, VecDeque},
    hash::{BuildHasher, RandomState},
    net::SocketAddr,
    sync::{Arc, Mutex, Weak},
    task::Waker,
};

use qxdp_base::lock;
use qxdp_wire::Datagram;
use tokio::sync::Notify;

use crate::transmit::RecvMeta;

/// The most that an inbox holds, with its bookkeeping.
const INBOX_BYTES: usize = 4 << 20;

pub(crate) trait Steer: FnMut(&[u8]) -> Option<usize> + Send {}

impl<F: FnMut(&[u8]) -> Option<usize> + Send> Steer for F {}

/// An interface's groups, by their local address.
#[derive(Default)]
pub(super) struct Groups(Mutex<HashMap<SocketAddr, Weak<Mutex<Group>>>>);

impl Groups {
    pub(super) fn join(
        &self,
        address: SocketAddr,
        worker: usize,
        inbox: &Arc<Inbox>,
        steer: Option<Box<dyn Steer>>,
    ) -> Arc<Mutex<Group>> {
        let mut groups = lock(&self.0);
        groups.retain(|_, group| group.strong_count() > 0);
        let shared = groups.get(&address).and_then(Weak::upgrade).unwrap_or_default();
        groups.insert(address, Arc::downgrade(&shared));
        let mut group = lock(&shared);
        group.members.push((worker, inbox.clone()));
        group.steer = steer.or(group.steer.take());
        drop(group);
        shared
    }
}

/// The workers' sockets on one address. Its lock is held from a read until all of that is dealt,
/// which keeps each flow in order.
#[derive(Default)]
pub(super) struct Group {
    members: Vec<(usize, Arc<Inbox>)>,
    steer: Option<Box<dyn Steer>>,
    flows: RandomState,
}

impl Group {
    pub(super) fn leave(&mut self, inbox: &Arc<Inbox>) {
        self.members.retain(|(_, member)| !Arc::ptr_eq(member, inbox));
    }

    /// Only a member asks, so there is one.
    pub(super) fn owner(&mut self, datagram: &Datagram<'_>) -> &Arc<Inbox> {
        let named = self.steer.as_mut().and_then(|steer| steer(datagram.payload));
        let index = self.members.iter().position(|(worker, _)| Some(*worker) == named);
        let by_flow = || self.flows.hash_one(datagram.source) as usize % self.members.len();
        &self.members[index.unwrap_or_else(by_flow)].1
    }
}

/// Datagrams that have been read from the kernel, and wait for their socket's callers.
#[derive(Default)]
pub(super) struct Inbox {
    queue: Mutex<Queue>,
    /// For the tasks that await, where `poller` is for the one that polls.
    pub(super) arrival: Notify,
    pub(super) poller: Mutex<Option<Waker>>,
}

#[derive(Default)]
struct Queue {
    datagrams: VecDeque<Kept>,
    bytes: usize,
}

type Kept = (RecvMeta, Box<[u8]>);

impl Inbox {
    /// False if it is full.
    pub(super) fn push(&self, datagram: &Datagram<'_>) -> bool {
        let (mut queue, cost) = (lock(&self.queue), datagram.payload.len() + size_of::<Kept>());
        if queue.bytes + cost > INBOX_BYTES {
            return false;
        }
        queue.bytes += cost;
        queue.datagrams.push_back((RecvMeta::copy(datagram, &mut []), datagram.payload.into()));
        drop(queue);
        self.arrival.notify_waiters();
        lock(&self.poller).take().into_iter().for_each(Waker::wake);
        true
    }

    pub(super) fn pop(&self) -> Option<Kept> {
        let mut queue = lock(&self.queue);
        let kept = queue.datagrams.pop_front()?;
        queue.bytes -= kept.1.len() + size_of::<Kept>();
        Some(kept)
    }

    pub(super) fn len(&self) -> usize {
        lock(&self.queue).datagrams.len()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn even_empty_datagrams_fill_an_inbox_and_reading_makes_room() {
        let (inbox, address) = (Inbox::default(), "192.0.2.1:9".parse().unwrap());
        let empty = Datagram::new(address, address, Default::default(), &[]);
        let held = (0..INBOX_BYTES).take_while(|_| inbox.push(&empty)).count();
        assert_eq!(held, INBOX_BYTES / size_of::<Kept>());
        assert!(inbox.pop().is_some() && inbox.push(&empty) && !inbox.push(&empty));
    }
}

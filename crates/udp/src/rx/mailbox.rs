//! Where datagrams wait when someone other than their socket drained the ring.

use std::{
    collections::VecDeque,
    net::SocketAddr,
    sync::{
        Mutex,
        atomic::{AtomicBool, Ordering},
    },
    task::Waker,
};

use qxdp_wire::{Datagram, Ecn};
use tokio::sync::Notify;

use super::Claim;
use crate::lock;

/// The most payload bytes and datagrams that wait for one socket.
const MAX_BYTES: usize = 2 << 20;
const MAX_DATAGRAMS: usize = 4096;

pub(crate) struct Mailbox {
    pub(crate) claim: Claim,
    inbox: Mutex<Inbox>,
    has_mail: AtomicBool,
    /// Wakes the socket's futures.
    pub(crate) readers: Notify,
    /// The one task that polls the socket.
    poller: Mutex<Option<Waker>>,
}

#[derive(Default)]
struct Inbox {
    envelopes: VecDeque<(SocketAddr, SocketAddr, Ecn, usize)>,
    bytes: Vec<u8>,
    read: usize,
}

impl Mailbox {
    pub(crate) fn new(claim: Claim) -> Self {
        Self {
            claim,
            inbox: Mutex::default(),
            has_mail: AtomicBool::new(false),
            readers: Notify::new(),
            poller: Mutex::new(None),
        }
    }

    /// Keeps a copy, or returns false if the inbox is full.
    pub(crate) fn post(&self, datagram: &Datagram<'_>) -> bool {
        let inbox = &mut *lock(&self.inbox);
        let len = datagram.payload.len();
        // Moving the rest down is cheap once it is no more than what has been read.
        if inbox.read >= inbox.bytes.len() - inbox.read {
            inbox.bytes.drain(..inbox.read);
            inbox.read = 0;
        }
        if inbox.bytes.len() - inbox.read + len > MAX_BYTES
            || inbox.envelopes.len() >= MAX_DATAGRAMS
        {
            return false;
        }
        inbox.bytes.extend_from_slice(datagram.payload);
        inbox.envelopes.push_back((datagram.source, datagram.destination, datagram.ecn, len));
        if !self.has_mail.swap(true, Ordering::AcqRel) {
            self.wake();
        }
        true
    }

    #[inline]
    pub(crate) fn has_mail(&self) -> bool {
        self.has_mail.load(Ordering::Acquire)
    }

    /// Lends up to `max` datagrams to `each`, oldest first, and counts them.
    pub(crate) fn collect(&self, max: usize, each: &mut impl FnMut(&Datagram<'_>)) -> usize {
        let inbox = &mut *lock(&self.inbox);
        let mut count = 0;
        while count < max
            && let Some((source, destination, ecn, len)) = inbox.envelopes.pop_front()
        {
            let payload = &inbox.bytes[inbox.read..][..len];
            (inbox.read, count) = (inbox.read + len, count + 1);
            each(&Datagram::new(source, destination, ecn, payload));
        }
        self.has_mail.store(!inbox.envelopes.is_empty(), Ordering::Release);
        count
    }

    pub(crate) fn set_poller(&self, waker: &Waker) {
        match &mut *lock(&self.poller) {
            Some(poller) => poller.clone_from(waker),
            poller => *poller = Some(waker.clone()),
        }
    }

    pub(crate) fn wake(&self) {
        let poller = lock(&self.poller).take();
        if let Some(poller) = poller {
            poller.wake();
        }
        self.readers.notify_waiters();
    }
}

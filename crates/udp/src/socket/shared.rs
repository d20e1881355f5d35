//! What a socket shares with its driver: its place on the interface, and its sources of datagrams.

use std::{
    io, net,
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicU64, AtomicUsize, Ordering},
    },
};

use qxdp_wire::Datagram;

use super::{Role, companion::Companion, driver, send::Burst};
use crate::{
    Interface,
    interface::Attached,
    lock,
    rx::{Drained, Mailbox},
    stats::Counters,
};

pub(super) struct Shared {
    pub(super) id: u64,
    pub(super) companion: Companion,
    pub(super) mailbox: Arc<Mailbox>,
    pub(super) driver: driver::Handle,
    worker: usize,
    /// The receive shards that this socket drains.
    pub(super) shards: Range<usize>,
    pub(super) sender: usize,
    /// Rotates which source is read first, so that none starves the others.
    turn: AtomicUsize,
    // Declared last, so that our descriptors are closed when the interface closes.
    pub(super) interface: Interface,
}

impl Shared {
    pub(super) fn new(
        interface: &Interface,
        socket: net::UdpSocket,
        role: Role,
    ) -> io::Result<Self> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let companion = Companion::new(socket.into(), !matches!(role, Role::Plain))?;
        let attached = interface.attached().filter(|_| !companion.connected);
        let worker = match role {
            Role::Quic { worker } => {
                worker.map(|worker| worker % interface.common().counters.len())
            }
            Role::Plain => None,
        };
        let shards = match (attached.map(|attached| attached.receivers.len()), worker) {
            (Some(count), Some(worker)) => worker % count..worker % count + 1,
            (count, _) => 0..count.unwrap_or(0),
        };
        let rings = attached
            .iter()
            .flat_map(|attached| shards.clone().map(|shard| attached.readiness(shard)));
        let socket = Self {
            id: NEXT_ID.fetch_add(1, Ordering::Relaxed),
            mailbox: Arc::new(Mailbox::new(companion.claim)),
            companion,
            driver: driver::Handle::new(rings)?,
            worker: worker.unwrap_or(0),
            sender: attached.map_or(0, |attached| shards.start % attached.senders.len()),
            shards,
            turn: AtomicUsize::new(0),
            interface: interface.clone(),
        };
        if let Some(attached) = attached {
            for receiver in &attached.receivers[socket.shards.clone()] {
                receiver.join(socket.mailbox.clone(), socket.counters());
            }
            lock(&attached.steering).claim(socket.id, socket.companion.claim);
        }
        Ok(socket)
    }

    #[inline]
    pub(super) fn attached(&self) -> Option<&Attached> {
        self.interface.attached().filter(|_| !self.companion.connected)
    }

    #[inline]
    pub(super) fn counters(&self) -> &Counters {
        &self.interface.common().counters[self.worker]
    }

    #[inline]
    pub(super) fn burst<T>(&self, send: impl FnOnce(&mut Burst<'_>) -> T) -> T {
        let mut burst = Burst::new(self);
        let outcome = send(&mut burst);
        burst.finish();
        outcome
    }

    /// Reads from the first source that has something: mail, then the rings or the companion.
    #[inline]
    pub(super) fn receive(
        &self,
        max: usize,
        each: &mut impl FnMut(&Datagram<'_>),
    ) -> io::Result<Drained> {
        let receivers =
            self.attached().map_or(&[][..], |attached| &attached.receivers[self.shards.clone()]);
        let turn = self.turn.load(Ordering::Relaxed);
        let mut more = false;
        for source in (turn..=receivers.len()).chain(0..turn) {
            let drained = match receivers.get(source) {
                Some(_) if self.mailbox.has_mail() => {
                    Drained { delivered: self.mailbox.collect(max, each), more: true }
                }
                Some(receiver) => receiver.drain(Some(&self.mailbox), max, self.counters(), each),
                None if self.companion.may_be_readable() => {
                    self.companion.drain(max, self.interface.common(), self.counters(), each)?
                }
                None => continue,
            };
            if drained.delivered > 0 {
                self.turn.store(
                    if source < receivers.len() { source + 1 } else { 0 },
                    Ordering::Relaxed,
                );
                self.driver.note_traffic();
                return Ok(drained);
            }
            more |= drained.more;
        }
        Ok(Drained { delivered: 0, more })
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        if let Some(attached) = self.attached() {
            lock(&attached.steering).release(self.id);
            for receiver in &attached.receivers[self.shards.clone()] {
                receiver.leave(&self.mailbox, self.counters());
            }
            self.burst(|_| {});
        }
    }
}

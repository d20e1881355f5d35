//! The receiving side of a shard: some of the interface's queues, behind one lock.
//!
//! Whoever drains the rings takes its own datagrams in place, and copies the others' to their
//! mailboxes. So a lone socket copies nothing, and one that nobody reads stalls nobody.

mod gated;
mod mailbox;
#[cfg(test)]
mod tests;

use std::{
    net::{IpAddr, SocketAddr, SocketAddrV6},
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering},
    },
};

use qxdp_wire::{Datagram, ParseError, Verify};

use crate::{
    Direction, lock,
    stats::{Counters, FrameCount},
    tap::Tap,
    try_lock, widen,
};
pub(crate) use gated::GatedRx;
pub(crate) use mailbox::Mailbox;

/// The traffic that belongs to a socket.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Claim {
    /// As the kernel reports it.
    pub(crate) local: SocketAddr,
    /// An IPv6 wildcard also takes IPv4.
    pub(crate) dual_stack: bool,
    /// From `SO_BINDTODEVICE`.
    pub(crate) device: Option<u32>,
    pub(crate) verify: Verify,
}

impl Claim {
    pub(crate) fn port(&self) -> u16 {
        self.local.port()
    }

    /// `destination` is as on the wire, never mapped.
    #[inline]
    pub(crate) fn accepts(&self, destination: SocketAddr) -> bool {
        destination.port() == self.local.port()
            && match self.local.ip().to_canonical() {
                IpAddr::V4(ip) if ip.is_unspecified() => destination.is_ipv4(),
                IpAddr::V6(ip) if ip.is_unspecified() => destination.is_ipv6() || self.dual_stack,
                ip => ip == destination.ip(),
            }
    }

    /// An address from the wire, as this socket's kernel twin would report it.
    #[inline]
    fn present(&self, address: SocketAddr, ifindex: u32) -> SocketAddr {
        if self.local.is_ipv4() {
            return address;
        }
        let ip = widen(address.ip());
        let scope = if ip.is_unicast_link_local() { ifindex } else { 0 };
        SocketAddrV6::new(ip, address.port(), 0, scope).into()
    }
}

pub(crate) struct Receiver {
    state: Mutex<State>,
    shared: AtomicBool,
    ifindex: u32,
    tap: Option<Tap>,
}

struct State {
    queues: Vec<GatedRx>,
    /// The queue that goes first next time, so that a busy one cannot starve the rest.
    first: usize,
    mailboxes: Vec<Arc<Mailbox>>,
}

/// The outcome of one look at a source of datagrams.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Drained {
    pub(crate) delivered: usize,
    /// The source may hold more, so it is not yet safe to sleep.
    pub(crate) more: bool,
}

impl Receiver {
    pub(crate) fn new(queues: Vec<GatedRx>, ifindex: u32, tap: Option<Tap>) -> Self {
        Self {
            state: Mutex::new(State { queues, first: 0, mailboxes: Vec::new() }),
            shared: AtomicBool::new(false),
            ifindex,
            tap,
        }
    }

    pub(crate) fn join(&self, mailbox: Arc<Mailbox>, counters: &Counters) {
        // Frames left for an earlier socket on the same port are not this one's.
        self.distribute(usize::MAX, counters);
        let mut state = lock(&self.state);
        state.mailboxes.push(mailbox);
        self.shared.store(state.mailboxes.len() > 1, Ordering::Relaxed);
    }

    pub(crate) fn leave(&self, mailbox: &Arc<Mailbox>, counters: &Counters) {
        let mut state = lock(&self.state);
        state.mailboxes.retain(|other| !Arc::ptr_eq(other, mailbox));
        self.shared.store(state.mailboxes.len() > 1, Ordering::Relaxed);
        drop(state);
        self.distribute(usize::MAX, counters);
    }

    /// Whether several sockets read these rings.
    #[inline]
    pub(crate) fn is_shared(&self) -> bool {
        self.shared.load(Ordering::Relaxed)
    }

    /// Whether a ring holds a frame. False while someone else is draining them.
    #[inline]
    pub(crate) fn is_ready(&self) -> bool {
        try_lock(&self.state)
            .is_some_and(|mut state| state.queues.iter_mut().any(GatedRx::is_ready))
    }

    /// Moves up to `max` frames to their mailboxes, and says whether there may be more.
    pub(crate) fn distribute(&self, max: usize, counters: &Counters) -> bool {
        self.drain(None, max, counters, &mut |_| {}).more
    }

    /// Takes up to `max` frames, and lends those that belong to `own` to `each`.
    #[inline]
    pub(crate) fn drain(
        &self,
        own: Option<&Arc<Mailbox>>,
        max: usize,
        counters: &Counters,
        each: &mut impl FnMut(&Datagram<'_>),
    ) -> Drained {
        let State { queues, first, mailboxes } = &mut *lock(&self.state);
        // Mail is older than anything on the rings.
        if own.is_some_and(|own| own.has_mail()) {
            return Drained { delivered: 0, more: true };
        }
        let (mut taken, mut delivered, mut packets, mut bytes) = (0, 0, 0, 0);
        let (later, sooner) = queues.split_at_mut(*first);
        for queue in sooner.iter_mut().chain(later) {
            if !queue.is_ready() {
                continue;
            }
            taken += queue.receive(max - taken, counters, |frame| {
                let Some((mailbox, datagram)) = self.sort(frame, own, mailboxes, counters) else {
                    return;
                };
                packets += 1;
                bytes += datagram.payload.len();
                if own.is_some_and(|own| Arc::ptr_eq(own, mailbox)) {
                    delivered += 1;
                    each(&datagram);
                } else if !mailbox.post(&datagram) {
                    counters.rx_dropped_inbox_full.add(1);
                }
            });
            if taken == max {
                break;
            }
        }
        *first = if *first + 1 < queues.len() { *first + 1 } else { 0 };
        counters.rx_xdp_packets.add(packets);
        counters.rx_xdp_bytes.add(bytes);
        Drained { delivered, more: taken == max }
    }

    /// `None` while someone is draining the rings, which may be the caller.
    pub(crate) fn count_frames(&self) -> Option<FrameCount> {
        let state = try_lock(&self.state)?;
        let (total, lost) = state
            .queues
            .iter()
            .map(GatedRx::count_frames)
            .fold((0, 0), |sum, count| (sum.0 + count.total, sum.1 + count.lost));
        Some(FrameCount { total, sending: 0, lost })
    }

    /// Runs `work` on one of the shard's queues, between two batches.
    pub(crate) fn with_queue<T>(&self, index: usize, work: impl FnOnce(&mut GatedRx) -> T) -> T {
        work(&mut lock(&self.state).queues[index])
    }

    /// Finds a frame's datagram and its socket, or counts why there is none.
    #[inline]
    fn sort<'f, 'm>(
        &self,
        frame: &'f [u8],
        own: Option<&Arc<Mailbox>>,
        mailboxes: &'m [Arc<Mailbox>],
        counters: &Counters,
    ) -> Option<(&'m Arc<Mailbox>, Datagram<'f>)> {
        if let Some(tap) = &self.tap {
            tap.frame(Direction::Received, frame);
        }
        let count = |error| match error {
            ParseError::Checksum => counters.rx_dropped_checksum.add(1),
            _ => counters.rx_dropped_malformed.add(1),
        };
        let verified = own.map_or(Verify::Headers, |own| own.claim.verify);
        let mut datagram = Datagram::parse(frame, verified).map_err(count).ok()?;
        let takers = mailboxes.iter().filter(|mailbox| {
            let claim = &mailbox.claim;
            claim.accepts(datagram.destination)
                && claim.device.is_none_or(|index| index == self.ifindex)
        });
        let rank = |mailbox: &&Arc<Mailbox>| {
            (
                !mailbox.claim.local.ip().is_unspecified(),
                own.is_some_and(|own| Arc::ptr_eq(own, mailbox)),
            )
        };
        let Some(mailbox) = takers.max_by_key(rank) else {
            counters.rx_dropped_no_socket.add(1);
            return None;
        };
        if mailbox.claim.verify == Verify::All && verified != Verify::All {
            Datagram::parse(frame, Verify::All).map_err(count).ok()?;
        }
        datagram.source = mailbox.claim.present(datagram.source, self.ifindex);
        datagram.destination = mailbox.claim.present(datagram.destination, self.ifindex);
        Some((mailbox, datagram))
    }
}

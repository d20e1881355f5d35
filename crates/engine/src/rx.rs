//! The receiving half of a shard.
//!
//! A socket that drains the rings takes its own datagrams in place, and copies the others' to
//! their inboxes. So a lone socket copies nothing, and one that nobody reads stalls nobody.

mod gated;
mod inbox;
mod table;
#[cfg(test)]
mod tests;

use std::{sync::Arc, task::Waker};

use foldhash::HashMap;
use qxdp_wire::{Datagram, ParseError, Protocol, Verify};

use crate::{
    claim::SocketId,
    counters::{Counters, FrameCount},
    lease::entry::MARK,
    message::NicId,
    tap::{Direction, Tap},
};
pub use gated::{Gate, GatedRx};
pub use inbox::Inbox;
use table::Table;
pub use table::{Addressee, Member, Steer};

/// On rings that several sockets share, a reader takes at least and at most so many frames at once.
const SHARED_BATCH: (usize, usize) = (32, 256);
/// A reader that takes fewer frames than this in a turn is not left to drain shared rings.
const PROGRESS: u64 = 16;

/// Some of an interface's queues, and the inboxes of the sockets whose home this shard is.
pub struct Receiver {
    queues: Vec<Queue>,
    /// The queue that goes first next time, so that a busy one cannot starve the rest.
    first: usize,
    sorter: Sorter,
    /// `None` while an outbox is being delivered.
    spare_outbox: Option<Inbox>,
    /// The socket that last had datagrams, and so probably owns the next.
    favourite: Option<SocketId>,
    /// The frames ever taken, and that count when the favourite was last woken to drain.
    taken: u64,
    offered_at: Option<u64>,
}

/// One receive queue of a NIC.
pub struct Queue {
    /// The NIC.
    pub nic: NicId,
    /// The queue's number there.
    pub number: u32,
    /// The index of the device that the kernel would say its untagged frames came by.
    pub device: u32,
    /// The device is made of software, so a sender's unfinished checksums can arrive by it.
    pub is_virtual: bool,
    /// Its ring.
    pub rx: GatedRx,
}

/// The outcome of one look at a source of datagrams.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Drained {
    /// The datagrams that the reader got.
    pub delivered: usize,
    /// The source may hold more, so it is not yet safe to sleep.
    pub more: bool,
}

impl Receiver {
    pub(crate) fn new(shard: usize, seed: u64, counters: Arc<Counters>, tap: Option<Tap>) -> Self {
        let sorter = Sorter {
            table: Table::new(shard, seed),
            residents: HashMap::default(),
            outbox: Inbox::default(),
            shard,
            counters,
            tap,
        };
        Self {
            queues: Vec::new(),
            first: 0,
            sorter,
            spare_outbox: Some(Inbox::default()),
            favourite: None,
            taken: 0,
            offered_at: None,
        }
    }

    /// Starts receiving from a queue.
    pub fn add_queue(&mut self, queue: Queue) {
        self.queues.push(queue);
    }

    /// Gives up a NIC's queues, once what is on them has gone to the inboxes.
    pub fn remove_queues(&mut self, nic: NicId) -> Vec<Queue> {
        self.sort(usize::MAX);
        self.first = 0;
        self.queues.extract_if(.., |queue| queue.nic == nic).collect()
    }

    /// Says how many shards have queues. They are the first so many.
    pub fn set_receiving_shards(&mut self, count: usize) {
        self.sorter.table.set_receiving_shards(count);
    }

    /// Adds a socket, or changes its claim. Every shard must be told, whichever is its home.
    ///
    /// `waker` is woken when the socket has something to read.
    pub fn join(&mut self, member: &Member, waker: &Waker) {
        // Frames left for an earlier socket on the same port are not this one's.
        self.sort(usize::MAX);
        let Addressee { socket, home } = member.addressee;
        self.sorter.table.remove(socket);
        self.sorter.table.insert(member);
        if home == self.sorter.shard {
            let (waker, verify) = (waker.clone(), member.claim.verify);
            let resident = || Resident { inbox: Inbox::default(), waker, verify };
            self.sorter.residents.entry(socket).or_insert_with(resident);
        }
    }

    /// Gives a socket no more datagrams from the rings. It may still read its inbox.
    pub fn withdraw(&mut self, socket: SocketId) {
        self.sort(usize::MAX);
        self.sorter.table.remove(socket);
    }

    /// Removes a socket, and counts what it has not read as dropped.
    pub fn leave(&mut self, socket: SocketId) {
        self.sorter.table.remove(socket);
        if let Some(resident) = self.sorter.residents.remove(&socket) {
            self.sorter.counters.rx_dropped_no_socket.add(resident.inbox.len());
        }
        self.sort(usize::MAX);
    }

    /// Lends up to `max` of a socket's datagrams to `each`, oldest first.
    #[inline]
    pub fn receive(
        &mut self,
        socket: SocketId,
        max: usize,
        each: &mut impl FnMut(&Datagram<'_>),
    ) -> Drained {
        let Some(resident) = self.sorter.residents.get_mut(&socket) else {
            return Drained::default();
        };
        let drained = if resident.inbox.is_empty() {
            let frames = match self.sorter.table.len() {
                1 => max,
                _ => max.clamp(SHARED_BATCH.0, SHARED_BATCH.1),
            };
            let reader = Reader { socket, verify: resident.verify, room: max };
            self.drain(Some(reader), frames, each)
        } else {
            // The inbox holds older datagrams than the rings do.
            let delivered = resident.inbox.collect(max, |_, datagram| each(datagram));
            Drained { delivered, more: true }
        };
        if drained.delivered > 0 {
            self.favourite = Some(socket);
        }
        drained
    }

    /// Moves up to `max` packets to their inboxes, and says whether there may be more.
    pub fn sort(&mut self, max: usize) -> bool {
        self.drain(None, max, &mut |_| {}).more
    }

    /// Keeps a copy of a datagram for a socket, or counts why it cannot.
    ///
    /// If the socket's home is another shard, the copy waits in the outbox. `follows` is as in
    /// [`Inbox::forward`].
    pub fn post(&mut self, to: Addressee, datagram: &Datagram<'_>, follows: Option<u32>) {
        self.sorter.post(to, datagram, follows);
    }

    /// The slot of a lease whose renewal went to the kernel just before the socket's next datagram.
    ///
    /// The socket gets nothing more until it calls [`stop_waiting`](Self::stop_waiting).
    pub fn awaited_renewal(&self, socket: SocketId) -> Option<u32> {
        self.sorter.residents.get(&socket)?.inbox.awaits()
    }

    /// Lets a socket read on, once it has had the renewal or has given up on it.
    pub fn stop_waiting(&mut self, socket: SocketId) {
        if let Some(resident) = self.sorter.residents.get_mut(&socket) {
            resident.inbox.stop_waiting();
        }
    }

    /// A bookmark behind all that the XDP program has redirected to this shard so far.
    pub fn bookmark(&self) -> u64 {
        self.taken + self.queues.iter().map(|queue| queue.rx.outstanding()).sum::<u64>()
    }

    /// Whether a socket has read all of its datagrams that came before a [`bookmark`](Self::bookmark).
    pub fn has_read_up_to(&self, socket: SocketId, bookmark: u64) -> bool {
        let inbox = self.sorter.residents.get(&socket).map(|resident| &resident.inbox);
        self.taken >= bookmark && inbox.is_none_or(Inbox::is_empty)
    }

    /// Who should have a payload that the kernel gave to `reader`, if it is another of its group.
    pub fn steer(&mut self, reader: SocketId, payload: &[u8]) -> Option<Addressee> {
        self.sorter.table.steer(reader, payload).filter(|to| to.socket != reader)
    }

    /// The datagrams for other shards' sockets. Call this after each use, and post them there.
    ///
    /// Until the outbox is returned there is no other, so that a flow keeps its order.
    #[inline]
    pub fn take_outbox(&mut self) -> Option<Inbox> {
        let spare = self.spare_outbox.take_if(|_| !self.sorter.outbox.is_empty())?;
        Some(std::mem::replace(&mut self.sorter.outbox, spare))
    }

    /// Gives an emptied outbox back. Another may then be waiting.
    pub fn return_outbox(&mut self, outbox: Inbox) {
        self.spare_outbox = Some(outbox);
    }

    /// Whether a ring holds a frame. This only reads memory.
    #[inline]
    pub fn has_frames(&mut self) -> bool {
        self.queues.iter_mut().any(|queue| queue.rx.is_ready())
    }

    /// The ring of one queue, if this shard has it.
    pub fn ring(&mut self, nic: NicId, number: u32) -> Option<&mut GatedRx> {
        let queue = self.queues.iter_mut().find(|queue| (queue.nic, queue.number) == (nic, number));
        queue.map(|queue| &mut queue.rx)
    }

    /// Where the frames of its queues are.
    pub fn count_frames(&self) -> FrameCount {
        self.queues.iter().map(|queue| queue.rx.count_frames()).sum()
    }

    /// Sees to it that frames on the rings reach their sockets, and says whether to come back.
    ///
    /// It wakes one socket, whatever their number. A lone socket may leave its frames on the
    /// rings for as long as it likes. One of several gets a turn, and then they are sorted.
    pub(crate) fn dispatch(&mut self) -> bool {
        let offered_at = self.offered_at.take();
        if !self.has_frames() {
            return false;
        }
        let Sorter { table, residents, .. } = &self.sorter;
        if let Some(lone) = table.lone().and_then(|socket| residents.get(&socket)) {
            lone.waker.wake_by_ref();
            return false;
        }
        let keeps_up = offered_at.is_none_or(|taken| self.taken - taken >= PROGRESS);
        match self.favourite.and_then(|socket| residents.get(&socket)).filter(|_| keeps_up) {
            Some(favourite) => {
                favourite.waker.wake_by_ref();
                self.offered_at = Some(self.taken);
                true
            }
            None => {
                self.favourite = None;
                self.sort(SHARED_BATCH.1)
            }
        }
    }

    #[inline]
    fn drain(
        &mut self,
        mut reader: Option<Reader>,
        max: usize,
        each: &mut impl FnMut(&Datagram<'_>),
    ) -> Drained {
        let sorter = &mut self.sorter;
        let has_reader = reader.is_some();
        let verify = reader.map_or(Verify::Headers, |reader| reader.verify);
        let (mut taken, mut delivered, mut packets, mut bytes) = (0, 0, 0, 0);
        let (later, sooner) = self.queues.split_at_mut(self.first);
        for &mut Queue { ref mut rx, device, is_virtual, .. } in sooner.iter_mut().chain(later) {
            if !rx.is_ready() {
                continue;
            }
            let (frames, system_calls) = rx.receive(max - taken, |frame| {
                let Some((to, datagram)) = sorter.address(frame, device, is_virtual, verify) else {
                    return;
                };
                packets += 1;
                bytes += datagram.payload.len();
                let follows = renewal_before(frame);
                if follows.is_some() {
                    // This datagram waits in its inbox, so the socket's later ones must go there too.
                    reader.take_if(|own| own.socket == to.socket);
                }
                if reader.is_some_and(|own| own.socket == to.socket && delivered < own.room) {
                    delivered += 1;
                    each(&datagram);
                } else {
                    sorter.post(to, &datagram, follows);
                }
            });
            sorter.counters.rx_system_calls.add(system_calls);
            // Chains make for more frames than packets.
            taken += frames;
            if taken >= max {
                break;
            }
        }
        self.first = if self.first + 1 < self.queues.len() { self.first + 1 } else { 0 };
        self.taken += taken as u64;
        sorter.counters.rx_xdp_packets.add(packets);
        sorter.counters.rx_xdp_bytes.add(bytes);
        let was_held_up = has_reader && reader.is_none();
        Drained { delivered, more: taken >= max || was_held_up }
    }
}

/// The slot of the lease, if the XDP program has marked the frame as the successor of a renewal.
#[inline]
fn renewal_before(frame: &[u8]) -> Option<u32> {
    Some(u32::from_ne_bytes(*frame.strip_prefix(&MARK)?.first_chunk()?))
}

/// The socket that is draining the rings, and how many datagrams it wants.
#[derive(Clone, Copy)]
struct Reader {
    socket: SocketId,
    verify: Verify,
    room: usize,
}

/// A socket whose home is this shard.
struct Resident {
    inbox: Inbox,
    waker: Waker,
    verify: Verify,
}

/// Finds the socket of each frame, and keeps what cannot be lent in place.
struct Sorter {
    table: Table,
    residents: HashMap<SocketId, Resident>,
    outbox: Inbox,
    shard: usize,
    counters: Arc<Counters>,
    tap: Option<Tap>,
}

impl Sorter {
    /// Finds a frame's datagram and its socket, or counts why there is none.
    #[inline]
    fn address<'a>(
        &mut self,
        frame: &'a [u8],
        device: u32,
        is_virtual: bool,
        verify: Verify,
    ) -> Option<(Addressee, Datagram<'a>)> {
        if let Some(tap) = &self.tap {
            tap(Direction::Received, frame);
        }
        let counters = &self.counters;
        let count = |error| counters.count_unreadable(error);
        let all = if is_virtual { Verify::Finished } else { Verify::All };
        let first_check = if verify == Verify::All { all } else { verify };
        let (protocol, parsed) = match Datagram::parse(frame, first_check) {
            Err(ParseError::Unsupported) => (Protocol::Tcp, Datagram::parse_tcp(frame, all)),
            parsed => (Protocol::Udp, parsed),
        };
        let mut datagram = parsed.map_err(count).ok()?;
        let Some((to, claim)) = self.table.find(protocol, &datagram, device) else {
            counters.rx_dropped_no_socket.add(1);
            return None;
        };
        if protocol == Protocol::Udp && claim.verify == Verify::All && verify != Verify::All {
            Datagram::parse(frame, all).map_err(count).ok()?;
        }
        datagram.source = claim.present(datagram.source, device);
        datagram.destination = claim.present(datagram.destination, device);
        Some((to, datagram))
    }

    fn post(&mut self, to: Addressee, datagram: &Datagram<'_>, follows: Option<u32>) {
        let counters = &self.counters;
        if to.home != self.shard {
            return match self.outbox.post(to, datagram, follows) {
                true => counters.rx_handed_over.add(1),
                false => counters.rx_dropped_inbox_full.add(1),
            };
        }
        let Some(Resident { inbox, waker, .. }) = self.residents.get_mut(&to.socket) else {
            return counters.rx_dropped_no_socket.add(1);
        };
        if !inbox.post(to, datagram, follows) {
            counters.rx_dropped_inbox_full.add(1);
        } else if inbox.len() == 1 {
            waker.wake_by_ref();
        }
    }
}

//! The receiving half of a shard.
//!
//! A socket that drains the rings takes its own datagrams in place, and copies the others' to
//! their inboxes. So a lone socket copies nothing, and a socket that nobody reads stalls nobody.
//!
//! A socket's inbox is kept by one shard, its *home*. A datagram that arrives at another shard waits
//! in that shard's *outbox*, until the caller has let go of this ingress and can lock the other.

mod demux;
mod gated;
mod inbox;
mod table;
#[cfg(test)]
mod tests;

use std::task::Waker;

use qxdp_wire::{Datagram, Verify};

use crate::{
    claim::SocketId, lease::entry::AFTER_RENEWAL, message::NicId, shard::ShardConfig,
    stats::FrameCount,
};
use demux::{Demux, LocalSocket, marked_slot};
pub use gated::{Gate, GatedRx};
pub use inbox::Inbox;
pub use table::{Recipient, SocketEntry, Steer};

/// On rings that several sockets share, a reader takes at least this many frames at once. One that
/// asks for a single datagram would otherwise leave the other sockets' frames waiting.
const MIN_SHARED_BATCH: usize = 32;
/// It takes at most this many, since it works for the other sockets in its own task's time.
const MAX_SHARED_BATCH: usize = 256;
/// A reader that takes fewer frames than this in a turn is not relied on to drain shared rings.
const MIN_PROGRESS_FRAMES: u64 = 16;

/// Some of an interface's queues, and the inboxes of the sockets whose home this shard is.
pub struct Ingress {
    queues: Vec<RxQueue>,
    /// The queue that is read first next time, so that a busy one cannot starve the rest.
    first_queue: usize,
    demux: Demux,
    /// `None` while an outbox is being delivered.
    spare_outbox: Option<Inbox>,
    /// The socket that last had datagrams, and so probably owns the next.
    last_reader: Option<SocketId>,
    /// The frames ever taken off the rings.
    frames_taken: u64,
    /// That count at the time when the last reader was woken to drain the rings.
    taken_at_wake: Option<u64>,
}

/// One receive queue of a NIC.
pub struct RxQueue {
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

/// The socket that is draining the rings.
#[derive(Clone, Copy)]
struct Reader {
    socket: SocketId,
    verify: Verify,
    /// The most datagrams that it wants.
    room: usize,
}

impl Ingress {
    pub(crate) fn new(config: &ShardConfig) -> Self {
        Self {
            queues: Vec::new(),
            first_queue: 0,
            demux: Demux::new(config),
            spare_outbox: Some(Inbox::default()),
            last_reader: None,
            frames_taken: 0,
            taken_at_wake: None,
        }
    }

    /// Lends up to `max` of a socket's datagrams to `each`, oldest first.
    #[inline]
    pub fn receive(
        &mut self,
        socket: SocketId,
        max: usize,
        each: &mut impl FnMut(&Datagram<'_>),
    ) -> Drained {
        let Some(local) = self.demux.sockets.get_mut(&socket) else {
            return Drained::default();
        };
        let drained = if local.inbox.is_empty() {
            let is_shared = self.demux.table.len() != 1;
            let frames =
                if is_shared { max.clamp(MIN_SHARED_BATCH, MAX_SHARED_BATCH) } else { max };
            let reader = Reader { socket, verify: local.verify, room: max };
            self.drain(Some(reader), frames, each)
        } else {
            // The inbox holds older datagrams than the rings do.
            let delivered = local.inbox.collect(max, |_, datagram| each(datagram));
            Drained { delivered, more: true }
        };
        if drained.delivered > 0 {
            self.last_reader = Some(socket);
        }
        drained
    }

    /// Moves up to `max` packets from the rings to their inboxes, and says whether there may be more.
    pub fn drain_to_inboxes(&mut self, max: usize) -> bool {
        self.drain(None, max, &mut |_| {}).more
    }

    /// Keeps a copy of a datagram for a socket, or counts why it cannot.
    ///
    /// If the socket's home is another shard, the copy waits in the outbox. `after_renewal` is as in
    /// [`Inbox::forward`].
    pub fn enqueue(&mut self, to: Recipient, datagram: &Datagram<'_>, after_renewal: Option<u32>) {
        self.demux.enqueue(to, datagram, after_renewal);
    }

    /// The member of `reader`'s reuse-port group that a payload names, if it names one.
    pub fn member_named_by(&mut self, reader: SocketId, payload: &[u8]) -> Option<Recipient> {
        self.demux.table.group_of(reader)?.steer(payload)
    }

    /// The member of `reader`'s reuse-port group that gets a datagram, by its payload or its flow.
    pub fn member_for(&mut self, reader: SocketId, datagram: &Datagram<'_>) -> Option<Recipient> {
        self.demux.table.member_for(reader, datagram)
    }

    /// The datagrams for other shards' sockets. Call this after each use, and enqueue them there.
    ///
    /// Until the outbox is returned there is no other, so that a flow keeps its order.
    #[inline]
    pub fn take_outbox(&mut self) -> Option<Inbox> {
        let spare = self.spare_outbox.take_if(|_| !self.demux.outbox.is_empty())?;
        Some(std::mem::replace(&mut self.demux.outbox, spare))
    }

    /// Gives an emptied outbox back. Another may then be waiting.
    pub fn return_outbox(&mut self, outbox: Inbox) {
        self.spare_outbox = Some(outbox);
    }

    /// The slot of a lease whose renewal went to the kernel just before the socket's next datagram.
    ///
    /// The socket gets nothing more until it calls [`stop_waiting`](Self::stop_waiting).
    pub fn awaited_renewal(&self, socket: SocketId) -> Option<u32> {
        self.demux.sockets.get(&socket)?.inbox.awaited_renewal()
    }

    /// Lets a socket read on, once it has had the renewal or has given up on it.
    pub fn stop_waiting(&mut self, socket: SocketId) {
        if let Some(local) = self.demux.sockets.get_mut(&socket) {
            local.inbox.stop_waiting();
        }
    }

    /// A bookmark behind all that the XDP program has redirected to this shard so far.
    pub fn bookmark(&self) -> u64 {
        self.frames_taken + self.queues.iter().map(|queue| queue.rx.outstanding()).sum::<u64>()
    }

    /// Whether a socket has read all of its datagrams that came before a [`bookmark`](Self::bookmark).
    pub fn has_read_up_to(&self, socket: SocketId, bookmark: u64) -> bool {
        let inbox = self.demux.sockets.get(&socket).map(|local| &local.inbox);
        self.frames_taken >= bookmark && inbox.is_none_or(Inbox::is_empty)
    }

    /// Whether a ring holds a frame. This only reads memory.
    #[inline]
    pub fn has_frames(&mut self) -> bool {
        self.queues.iter_mut().any(|queue| queue.rx.is_ready())
    }

    /// Adds a socket, or changes its claim. Every shard must be told, whichever is its home.
    ///
    /// `waker` is woken when the socket has something to read.
    pub fn join(&mut self, entry: &SocketEntry, waker: &Waker) {
        // Frames that were left for an earlier socket on the same port must not reach this one.
        self.drain_to_inboxes(usize::MAX);
        let Recipient { socket, home } = entry.recipient;
        self.demux.table.remove(socket);
        self.demux.table.insert(entry);
        if home == self.demux.shard {
            self.demux.sockets.entry(socket).or_insert_with(|| LocalSocket {
                inbox: Inbox::default(),
                waker: waker.clone(),
                verify: entry.claim.verify,
                buffer_bytes: entry.buffer_bytes.clone(),
            });
        }
    }

    /// Gives a socket no more datagrams from the rings. It may still read its inbox.
    pub fn withdraw(&mut self, socket: SocketId) {
        self.drain_to_inboxes(usize::MAX);
        self.demux.table.remove(socket);
    }

    /// Removes a socket, and counts what it has not read as dropped.
    pub fn leave(&mut self, socket: SocketId) {
        self.demux.table.remove(socket);
        if let Some(local) = self.demux.sockets.remove(&socket) {
            self.demux.counters.rx_dropped_no_socket.add(local.inbox.len());
        }
        self.drain_to_inboxes(usize::MAX);
    }

    /// Starts receiving from a queue.
    pub fn add_queue(&mut self, queue: RxQueue) {
        self.queues.push(queue);
    }

    /// Gives up a NIC's queues, once what is on them has gone to the inboxes.
    pub fn remove_queues(&mut self, nic: NicId) -> Vec<RxQueue> {
        self.drain_to_inboxes(usize::MAX);
        self.first_queue = 0;
        self.queues.extract_if(.., |queue| queue.nic == nic).collect()
    }

    /// Says that shards `0..count` have receive queues.
    pub fn set_receiving_shards(&mut self, count: usize) {
        self.demux.table.set_receiving_shards(count);
    }

    /// The ring of one queue, if this shard has it.
    pub fn ring(&mut self, nic: NicId, number: u32) -> Option<&mut GatedRx> {
        let is_wanted = |queue: &&mut RxQueue| queue.nic == nic && queue.number == number;
        self.queues.iter_mut().find(is_wanted).map(|queue| &mut queue.rx)
    }

    /// Where the frames of its queues are.
    pub fn count_frames(&self) -> FrameCount {
        self.queues.iter().map(|queue| queue.rx.count_frames()).sum()
    }

    /// Sees to it that frames on the rings reach their sockets, and says whether to come back.
    ///
    /// It wakes one socket, however many there are. A lone socket may leave its frames on the rings
    /// for as long as it likes. Of several, the last reader gets one turn to take its frames in
    /// place. If it does not keep up, the frames are copied to their inboxes.
    pub(crate) fn dispatch(&mut self) -> bool {
        let taken_at_wake = self.taken_at_wake.take();
        if !self.has_frames() {
            return false;
        }
        let sockets = &self.demux.sockets;
        if let Some(lone) = self.demux.table.lone().and_then(|socket| sockets.get(&socket)) {
            lone.waker.wake_by_ref();
            return false;
        }
        let keeps_up =
            taken_at_wake.is_none_or(|taken| self.frames_taken - taken >= MIN_PROGRESS_FRAMES);
        if keeps_up && let Some(reader) = self.last_reader.and_then(|socket| sockets.get(&socket)) {
            reader.waker.wake_by_ref();
            self.taken_at_wake = Some(self.frames_taken);
            return true;
        }
        self.last_reader = None;
        self.drain_to_inboxes(MAX_SHARED_BATCH)
    }

    /// Takes up to `max` packets off the rings. `each` gets the reader's, and inboxes get the rest.
    #[inline]
    fn drain(
        &mut self,
        mut reader: Option<Reader>,
        max: usize,
        each: &mut impl FnMut(&Datagram<'_>),
    ) -> Drained {
        let demux = &mut self.demux;
        let had_reader = reader.is_some();
        let verify = reader.map_or(Verify::Headers, |reader| reader.verify);
        let mut frames_taken = 0;
        let mut delivered = 0;
        let mut packets = 0;
        let mut bytes = 0;

        let (later, sooner) = self.queues.split_at_mut(self.first_queue);
        for &mut RxQueue { ref mut rx, device, is_virtual, .. } in sooner.iter_mut().chain(later) {
            if !rx.is_ready() {
                continue;
            }
            let (frames, system_calls) = rx.receive(max - frames_taken, |frame| {
                let Some((to, datagram)) = demux.classify(frame, device, is_virtual, verify) else {
                    return;
                };
                packets += 1;
                bytes += datagram.payload.len();
                let after_renewal = marked_slot(frame, AFTER_RENEWAL);
                if after_renewal.is_some() {
                    // This datagram waits in its inbox, so the socket's later ones must go there too.
                    reader.take_if(|reader| reader.socket == to.socket);
                }
                if reader
                    .is_some_and(|reader| reader.socket == to.socket && delivered < reader.room)
                {
                    delivered += 1;
                    each(&datagram);
                } else {
                    demux.enqueue(to, &datagram, after_renewal);
                }
            });
            demux.counters.rx_system_calls.add(system_calls);
            // A jumbo packet has several frames, so this can pass `max`.
            frames_taken += frames;
            if frames_taken >= max {
                break;
            }
        }

        self.first_queue += 1;
        if self.first_queue >= self.queues.len() {
            self.first_queue = 0;
        }
        self.frames_taken += frames_taken as u64;
        demux.counters.rx_xdp_packets.add(packets);
        demux.counters.rx_xdp_bytes.add(bytes);
        let awaits_renewal = had_reader && reader.is_none();
        Drained { delivered, more: frames_taken >= max || awaits_renewal }
    }
}

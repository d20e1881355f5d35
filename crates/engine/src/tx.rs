//! The sending half of a shard: picks the ring or the kernel for each transmit, and shares both.
//!
//! Frames go straight to the ring while it has room. Under a rate cap, or while the ring or the core
//! is the bottleneck, senders take turns by the bytes that they have sent, and a short backlog
//! interleaves their frames.

mod fences;
mod kick;
#[cfg(test)]
mod lease_tests;
mod limiter;
mod queue_limit;
mod ring;
mod rings;
mod scheduler;
#[cfg(test)]
mod tests;
mod turns;

use std::{
    hash::BuildHasher,
    net::{IpAddr, SocketAddr},
    sync::{Arc, atomic::AtomicU64},
    task::Waker,
};

use foldhash::{fast::FixedState, quality};
use qxdp_umem::{Frame, FrameError, Pool, Tx};
use qxdp_wire::{Protocol, Template};

use crate::{
    address::widen,
    claim::{Claim, SocketId},
    counters::{Counters, FrameCount},
    lease::{SendLeases, Standing, entry::FlowHash},
    message::{Message, NicId},
    paths::{FlowKey, Followup, LeaseRequest, Paths},
    tap::Tap,
    time::Nanos,
};
pub use fences::Fence;
use fences::Fences;
pub use kick::Kick;
use kick::Moment;
pub use limiter::Limiter;
use ring::Ring;
use rings::Rings;
pub use turns::{Demand, Next};
use turns::{LEAD, ROUND, Turns};

/// Names a [`Task`](crate::Task). Several may look after one sender.
pub type TaskId = u64;

/// The socket that a transmit comes from.
#[derive(Clone, Copy, Debug)]
pub struct Origin<'a> {
    /// The socket.
    pub socket: SocketId,
    /// Its addresses.
    pub claim: &'a Claim,
    /// It has left AF_XDP for good, or this transmit must take the kernel.
    pub released: bool,
    /// No earlier than when it last heard from this peer through the kernel, as it does under NAT.
    pub kernel_arrival: Nanos,
    /// Its flows must stay in order while they renew their leases, and each can wait on its own.
    pub keeps_order: bool,
}

/// Where a transmit's datagrams go, and how many there are.
#[derive(Clone, Copy, Debug)]
pub struct Envelope {
    /// The peer.
    pub destination: SocketAddr,
    /// The address to send from, if the caller chose one.
    pub source: Option<IpAddr>,
    /// The number of datagrams.
    pub count: usize,
    /// The bytes in the longest payload.
    pub longest: usize,
    /// The bytes in all payloads.
    pub bytes: usize,
}

/// What has become of a transmit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// All of its frames are on their way to the ring.
    Queued,
    /// The caller is to send it through the kernel now. The rate cap has been charged.
    Kernel,
    /// None of it was taken. [`Sender::poll_ready`] says when to try again.
    Blocked(Demand),
    /// None of it was taken, because it must renew its flow's lease behind the frames that are on
    /// the ring. [`Sender::poll_fence`] says when to try again.
    Fenced(Fence),
    /// None of it was taken. The caller is to send its first datagram alone, which renews the
    /// flow's lease, and then the rest. A whole transmit could wait in a qdisc and be overtaken.
    Split,
}

/// A transmit ring for each NIC, their paths, and the turns of those who send through the kernel.
pub struct Sender {
    rings: Rings,
    /// `None` until the first message, which a sender without a device never gets.
    paths: Option<Paths>,
    leases: SendLeases,
    fences: Fences,
    batch_size: usize,
    limiter: Option<Arc<Limiter>>,
    kernel_turns: Turns,
    /// The tasks that are awake and will look at the sender again.
    attendants: Vec<TaskId>,
    /// Datagrams and payload bytes queued since the last [`finish`](Self::finish).
    queued: (usize, usize),
    counters: Arc<Counters>,
    tap: Option<Tap>,
    seed: u64,
}

impl Sender {
    pub(crate) fn new(
        batch_size: usize,
        limiter: Option<Arc<Limiter>>,
        counters: Arc<Counters>,
        tap: Option<Tap>,
        seed: u64,
        lease_clock: Arc<AtomicU64>,
    ) -> Self {
        Self {
            rings: Rings::default(),
            paths: None,
            leases: SendLeases::new(lease_clock),
            fences: Fences::default(),
            batch_size,
            limiter,
            kernel_turns: Turns::default(),
            attendants: Vec::new(),
            queued: (0, 0),
            counters,
            tap,
            seed,
        }
    }

    /// Adds a NIC's ring, which carries nothing until [`Message::Exits`] names it.
    pub fn add_ring(&mut self, nic: NicId, name: String, tx: Tx) {
        let (limiter, counters) = (self.limiter.clone(), self.counters.clone());
        self.rings.add(Ring::new(nic, tx, name, limiter, counters, self.tap.clone()));
    }

    /// Gives a NIC no more transmits, and says whether it has sent all that it has.
    pub fn drain_ring(&mut self, nic: NicId, now: Nanos) -> bool {
        self.rings.withdraw(nic);
        self.rings.of(nic).is_none_or(|ring| {
            kick::consider(ring, Moment::Service, now);
            ring.is_drained()
        })
    }

    /// Gives up a NIC's ring, and counts what it has not sent as dropped.
    pub fn remove_ring(&mut self, nic: NicId) -> Option<Tx> {
        self.rings.remove(nic).map(Ring::close)
    }

    /// Takes all of a transmit or none, and never splits it between the paths.
    ///
    /// `build` writes the datagram of each index into a frame or a chain. `owner` names whoever is
    /// sending, and each owner gets an equal share for each of its peers. Call
    /// [`finish`](Self::finish) after the last transmit, and carry out `followup` after each.
    #[inline]
    pub fn send(
        &mut self,
        origin: Origin<'_>,
        envelope: &Envelope,
        followup: &mut Followup,
        owner: impl Fn() -> u64,
        mut build: impl FnMut(&Pool, &mut Frame, &Template, usize) -> Result<(), FrameError>,
        now: Nanos,
    ) -> Verdict {
        let (hasher, peer) = (FixedState::with_seed(self.seed), envelope.destination);
        let demand = |nic| {
            let ip = if peer.ip().to_canonical().is_ipv4() { 20 } else { 40 };
            let headers = ip + if origin.claim.protocol == Protocol::Udp { 8 } else { 0 };
            Demand {
                share: hasher.hash_one((owner(), peer.ip(), peer.port())),
                frames: envelope.count,
                bytes: envelope.bytes + envelope.count * headers,
                nic,
            }
        };
        let is_open = self.rings.iter().any(Ring::is_usable)
            && !origin.released
            && origin.claim.reaches(peer);
        let key = flow_key(origin, envelope);
        let fast = self.paths.as_mut().filter(|_| is_open).and_then(|paths| {
            let path = paths.find(&key, origin.kernel_arrival, followup, now)?;
            let flow = || hasher.hash_one((key.destination, key.port, origin.claim.port()));
            let ring = self.rings.choose(path.exit, flow)?;
            let len = path.template.header_len() + envelope.longest;
            let frames = ring.frames_for(envelope.count, len)?;
            (envelope.longest <= path.max_payload).then_some((ring, path, len, frames))
        });
        let Some((ring, path, len, frames)) = fast else {
            return self.admit_to_kernel(envelope.count, || demand(None), now);
        };
        if path.needs_lease {
            let flow = FlowHash(quality::FixedState::with_seed(self.seed).hash_one(key));
            let standing = self.leases.standing(flow);
            if standing == Standing::Due && origin.keeps_order {
                kick::consider(ring, Moment::Service, now);
                if !ring.is_drained() {
                    // Without a lease, the next try goes to the kernel and waits no more.
                    self.leases.revoke(flow);
                    return Verdict::Fenced(Fence::behind(ring, now));
                }
            }
            if standing != Standing::Held {
                if origin.keeps_order && envelope.count > 1 && self.leases.has_place(flow) {
                    return Verdict::Split;
                }
                followup.lease = Some(LeaseRequest(flow));
                return self.admit_to_kernel(envelope.count, || demand(None), now);
            }
        }
        let template = &path.template;

        if !ring.has_room(frames) {
            kick::consider(ring, Moment::RingFull, now);
        }
        let build = |pool: &Pool, frame: &mut Frame, index| build(pool, frame, template, index);
        let nic = ring.nic;
        let demand = || Demand { frames, ..demand(Some(nic)) };
        if let Err(demand) = ring.offer((envelope.count, len), frames, demand, build, now) {
            self.counters.tx_blocked.add(1);
            return Verdict::Blocked(demand);
        }
        self.queued.0 += envelope.count;
        self.queued.1 += envelope.bytes;
        kick::consider(ring, Moment::Queued { batch_size: self.batch_size }, now);
        Verdict::Queued
    }

    /// Ends a run of transmits, and says whether `task` must be woken to see to the rest.
    #[inline]
    #[must_use]
    pub fn finish(&mut self, task: TaskId, kick: Kick, now: Nanos) -> bool {
        let (packets, bytes) = std::mem::take(&mut self.queued);
        self.counters.tx_xdp_packets.add(packets);
        self.counters.tx_xdp_bytes.add(bytes);
        let attended = self.attendants.contains(&task);
        for ring in self.rings.iter_mut() {
            kick::consider(ring, Moment::Finished { kick, attended }, now);
            // The task does not follow such a caller, so it does not see the rounds end.
            if kick == Kick::Now && packets > 0 {
                ring.start_round();
            }
        }
        // A lazy sender needs the task awake, so that its next transmits can share a kick.
        let is_lazy = kick == Kick::Lazy && packets > 0;
        !attended
            && (is_lazy || self.kernel_turns.is_round_half_over() || self.has_work())
            && self.attend(task)
    }

    /// Says whether a blocked transmit is worth trying again, and otherwise keeps `waker`.
    ///
    /// The second value says whether `task` must be woken.
    #[must_use]
    pub fn poll_ready(
        &mut self,
        demand: Demand,
        waker: &Waker,
        task: TaskId,
        now: Nanos,
    ) -> (bool, bool) {
        let turns = match demand.nic {
            Some(nic) => self.rings.of(nic).and_then(|ring| ring.turns_unless_ready(&demand)),
            None if self.is_kernels_turn(&demand, now) => None,
            None => Some(&mut self.kernel_turns),
        };
        let Some(turns) = turns else {
            return (true, false);
        };
        turns.wait(demand, waker);
        (false, self.attend(task))
    }

    /// Like [`poll_ready`](Self::poll_ready), for a transmit that was [`Verdict::Fenced`].
    #[must_use]
    pub fn poll_fence(
        &mut self,
        fence: Fence,
        waker: &Waker,
        task: TaskId,
        now: Nanos,
    ) -> (bool, bool) {
        if fence.is_passed(&self.rings, now) {
            return (true, false);
        }
        self.fences.wait(fence, waker);
        (false, self.attend(task))
    }

    /// Takes news of the kernel's state. Follow a change of exits with [`service`](Self::service).
    pub fn tell(&mut self, message: &Message, now: Nanos) {
        let paths = self.paths.get_or_insert_with(|| Paths::new(self.seed, self.counters.clone()));
        match message {
            Message::Exits(exits) => self.rings.set_exits(exits),
            Message::Void => paths.void(),
            Message::Age => paths.age(),
            Message::Classes(classes) => paths.set_classes(classes.clone()),
            Message::Exceptions(changes) => paths.update_exceptions(changes),
            Message::Neighbours(changes) => paths.update_neighbours(changes),
            Message::TranslationsRead(at) => paths.set_translations_read(*at),
            Message::Answer(question, route) => paths.answer(question, route.clone(), now),
        }
    }

    /// Records that the kernel let out a transmit with a [`Followup::probe`] or a [`Followup::lease`].
    pub fn left_through_kernel(&mut self, followup: &Followup) {
        if let (Some(paths), Some(next_hop)) = (&mut self.paths, followup.probe) {
            paths.probed(next_hop);
        }
        if let Some(LeaseRequest(flow)) = followup.lease {
            self.leases.grant(flow);
        }
    }

    /// Sends what can be sent, wakes the senders whose turn it is, and says when to come back.
    pub fn service(&mut self, now: Nanos) -> Next {
        self.kernel_turns.start_round();
        let kernel = match &self.limiter {
            _ if self.kernel_turns.is_empty() => Next::Idle,
            Some(limiter) => match limiter.kernel_ready_at() {
                at if at > now => Next::At(at),
                _ => self.kernel_turns.wake(1 + limiter.spare_packets(now), usize::MAX, now),
            },
            None => self.kernel_turns.wake(ROUND, usize::MAX, now),
        };
        let next = self.rings.in_turn().fold(kernel, |next, ring| {
            let moved = kick::consider(ring, Moment::Service, now);
            ring.follow_up(moved, now).min(next)
        });
        next.min(self.fences.wake(&self.rings, now))
    }

    /// Forgets a task that has ended, and wakes every sender that may have relied on it.
    pub fn dismiss(&mut self, task: TaskId) {
        self.attendants.retain(|&other| other != task);
        self.wake_all();
    }

    /// The same for every task, once sockets have been dealt to the senders anew.
    pub fn dismiss_all(&mut self) {
        self.attendants.clear();
        self.wake_all();
    }

    /// Whether frames or senders are waiting.
    #[inline]
    pub fn has_work(&mut self) -> bool {
        !self.kernel_turns.is_empty()
            || !self.fences.is_empty()
            || self.rings.iter_mut().any(Ring::has_work)
    }

    /// Where the frames of its rings are.
    pub fn count_frames(&self) -> FrameCount {
        self.rings.iter().map(Ring::count_frames).sum()
    }

    /// One turn of `task`. `accepted` is the count of transmits that it saw last time.
    pub(crate) fn turn(&mut self, task: TaskId, accepted: &mut u64, now: Nanos) -> Next {
        self.rings.iter_mut().for_each(Ring::start_round);
        let count = self.rings.iter().map(Ring::accepted).sum();
        let holds = self.kernel_turns.is_empty() && kick::is_worth_holding(&self.rings, now);
        let growing = std::mem::replace(accepted, count) != count;
        let next = if growing && holds { Next::Again } else { self.service(now) };
        if growing || next == Next::Again {
            self.attend(task);
            return Next::Again;
        }
        self.attendants.retain(|&other| other != task);
        next
    }

    fn wake_all(&mut self) {
        self.kernel_turns.wake_all();
        self.fences.wake_all();
        self.rings.iter_mut().for_each(Ring::wake_all);
    }

    /// Returns whether `task` was not attending yet.
    #[inline]
    fn attend(&mut self, task: TaskId) -> bool {
        let absent = !self.attendants.contains(&task);
        if absent {
            self.attendants.push(task);
        }
        absent
    }

    fn admit_to_kernel(
        &mut self,
        count: usize,
        demand: impl FnOnce() -> Demand,
        now: Nanos,
    ) -> Verdict {
        if self.limiter.is_some() || self.kernel_turns.is_contended() {
            let demand = demand();
            if !self.is_kernels_turn(&demand, now) {
                self.counters.tx_blocked.add(1);
                return Verdict::Blocked(demand);
            }
            self.kernel_turns.admit(&demand);
            self.limiter.iter().for_each(|limiter| limiter.charge_kernel(demand.bytes, now));
        }
        self.kernel_turns.count(count);
        Verdict::Kernel
    }

    fn is_kernels_turn(&self, demand: &Demand, now: Nanos) -> bool {
        let turns = &self.kernel_turns;
        match &self.limiter {
            Some(limiter) => limiter.kernel_ready_at() <= now && turns.is_next(demand, 0),
            None => turns.fits_round(demand) && turns.is_next(demand, LEAD),
        }
    }
}

#[inline]
fn flow_key(origin: Origin<'_>, envelope: &Envelope) -> FlowKey {
    let source = envelope.source.filter(|ip| !ip.is_unspecified());
    FlowKey {
        destination: widen(envelope.destination.ip()),
        source: widen(source.unwrap_or(origin.claim.local.ip())),
        socket: origin.socket,
        scope: match envelope.destination {
            SocketAddr::V4(_) => 0,
            SocketAddr::V6(peer) => peer.scope_id(),
        },
        port: envelope.destination.port(),
    }
}

//! The sending half of a shard: it picks the ring or the kernel for each transmit, and shares both.
//!
//! A transmit takes a ring if its flow has a [path](crate::paths), and a [lease](crate::lease) where
//! the host's policy calls for one, unless [`choice`] finds a [`train`] through the kernel cheaper.
//! Its frames go straight to the ring while that has room.
//! Under a rate cap, or while the ring or the core is the bottleneck, the [`fair_queue`] decides who
//! may send, and the others are [`Blocked`].

mod choice;
#[cfg(test)]
mod choice_tests;
mod fair_queue;
mod fences;
mod kick;
#[cfg(test)]
mod lease_tests;
mod queue_limit;
mod rate_cap;
mod ring;
mod rings;
#[cfg(test)]
mod tests;
mod train;

use std::{hash::BuildHasher, net::SocketAddr, task::Waker};

use foldhash::{fast::FixedState, quality};
use qxdp_umem::Tx;
use qxdp_wire::Protocol;

use crate::{
    address::widen,
    claim::{Claim, SocketId},
    lease::{LeaseStatus, SendLeases, entry::FlowHash},
    message::{Message, NicId},
    paths::{FlowKey, Followup, LeaseRequest, Paths},
    shard::ShardConfig,
    stats::FrameCount,
    task::TaskId,
    time::Nanos,
    transmit::{Fill, Transmit},
};
use choice::{Choice, Choices};
use fair_queue::{BULK_FRAMES, FairQueue, LEAD_BYTES, ROUND_FRAMES};
pub use fair_queue::{Demand, Next};
pub use fences::Fence;
use fences::Fences;
use kick::{BURST_GAP, Moment};
pub use kick::{HOLD_TIME, KickTiming};
pub use rate_cap::RateCap;
use ring::Ring;
use rings::Rings;
pub use train::Train;

/// A transmit ring for each NIC, the flows' paths and leases, and the senders that wait.
pub struct Egress {
    config: ShardConfig,
    rings: Rings,
    /// `None` until the first message, which an interface on kernel sockets never sends.
    paths: Option<Paths>,
    leases: SendLeases,
    choices: Choices,
    fences: Fences,
    /// Shares the kernel path, as each ring's own fair queue shares that ring.
    kernel_queue: FairQueue,
    /// The tasks that will look at this egress again without being woken.
    awake_tasks: Vec<TaskId>,
    /// What has been queued since the last [`finish`](Self::finish), which adds it to the counters.
    uncounted_packets: usize,
    uncounted_bytes: usize,
    /// A lazy transmit before this time is part of a burst.
    burst_until: Nanos,
}

/// What the egress must know of the socket that sends a transmit.
#[derive(Clone, Copy)]
pub struct SendingSocket<'a> {
    /// The socket.
    pub id: SocketId,
    /// Counts the changes to its options. Routes and leases from before a change are not used.
    pub revision: u16,
    /// Its addresses.
    pub claim: &'a Claim,
    /// The transmit must take the kernel, whatever its route.
    pub needs_kernel: bool,
    /// A time no earlier than the last datagram that NAT may have translated for this peer.
    pub kernel_arrival: Nanos,
    /// The socket's flows stay in order when they change path, and may take trains. That needs senders
    /// which can each wait on their own and need no errors, and receivers which ignore duplicates.
    pub is_quic: bool,
    /// A train holds earlier datagrams for this peer.
    pub has_train: bool,
    /// Says whether the kernel has sent all that the socket gave it. It is seldom called.
    pub is_kernel_drained: &'a dyn Fn() -> bool,
}

impl<'a> SendingSocket<'a> {
    /// A socket with no special needs.
    #[inline]
    pub fn new(id: SocketId, claim: &'a Claim) -> Self {
        Self {
            id,
            revision: 0,
            claim,
            needs_kernel: false,
            kernel_arrival: 0,
            is_quic: false,
            has_train: false,
            is_kernel_drained: &|| true,
        }
    }
}

/// What has become of a transmit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// All of its frames are on their way to the ring.
    Queued,
    /// The caller is to send it through the kernel now, behind any train for its peer. The rate cap
    /// has been charged.
    Kernel,
    /// The same, but it may wait in a [`Train`] for its flow's next transmits.
    Train {
        /// A ring could have taken it.
        is_chosen: bool,
    },
    /// None of it was taken. [`Egress::poll_unblocked`] says when to try again.
    Blocked(Blocked),
    /// None of it was taken. The caller is to send its first datagram alone, which renews the
    /// flow's lease, and then the rest. A whole transmit could wait in a qdisc and be overtaken.
    Split,
}

/// What a transmit that was not taken must wait for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Blocked {
    /// Its turn in a fair queue.
    Turn(Demand),
    /// The frames that must leave before it takes the kernel.
    Fence(Fence),
    /// Room in a kernel socket's buffer, which had signalled room this many times before. Only the
    /// owner of that socket gives this reason, and waits it out.
    KernelBuffer(u64),
}

/// Whether a blocked transmit is worth trying again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub enum Readiness {
    /// Try again now.
    Ready,
    /// The sender's waker has been kept. The caller must wake the shard's task, which wakes the
    /// sender in turn.
    Pending,
}

impl Egress {
    pub(crate) fn new(config: &ShardConfig) -> Self {
        Self {
            config: config.clone(),
            rings: Rings::default(),
            paths: None,
            leases: SendLeases::new(config.lease_clock.clone()),
            choices: Choices::default(),
            fences: Fences::default(),
            kernel_queue: FairQueue::default(),
            awake_tasks: Vec::new(),
            uncounted_packets: 0,
            uncounted_bytes: 0,
            burst_until: 0,
        }
    }

    /// Takes all of a transmit or none, and never divides it between the ring and the kernel.
    ///
    /// `fill` writes the payloads of a transmit that is built in place. `owner` names whoever is
    /// sending, and each owner gets an equal share for each of its peers. Carry out `followup` after
    /// each transmit, and call [`finish`](Self::finish) after the last.
    #[inline]
    pub fn send(
        &mut self,
        socket: SendingSocket<'_>,
        transmit: &Transmit<'_>,
        fill: Option<&mut Fill<'_>>,
        followup: &mut Followup,
        owner: impl Fn() -> u64,
        now: Nanos,
    ) -> Verdict {
        let hasher = FixedState::with_seed(self.config.seed);
        let peer = transmit.destination;
        let (count, size) = transmit.segments();
        // A demand costs a hash and the owner's name, so it is made only where senders compete.
        let demand = |nic, frames| Demand {
            share: hasher.hash_one((owner(), peer.ip(), peer.port())),
            frames,
            bytes: transmit.payload_bytes() + count * header_bytes(socket.claim.protocol, peer),
            nic,
        };

        self.choices.settle(&self.rings, now);
        let may_take_ring = self.rings.iter().any(Ring::is_usable)
            && !socket.needs_kernel
            && socket.claim.reaches(peer);
        let key = flow_key(socket, transmit);
        let flow_hash = || hasher.hash_one((key.destination, key.port, socket.claim.port()));
        let fast_path = self.paths.as_mut().filter(|_| may_take_ring).and_then(|paths| {
            let path = paths.find(&key, socket.kernel_arrival, followup, now)?;
            let ring = self.rings.choose(path.exit, flow_hash)?;
            let frames = ring.frames_for(count, path.template.header_len() + size)?;
            (size <= path.max_payload).then_some((ring, path, frames))
        });
        let Some((ring, path, frames)) = fast_path else {
            // A follow-up must hear what the kernel made of this very transmit.
            let may_wait = socket.is_quic && followup.is_empty();
            let verdict =
                if may_wait { Verdict::Train { is_chosen: false } } else { Verdict::Kernel };
            return self.admit_to_kernel(verdict, count, || demand(None, count), now);
        };

        if socket.is_quic {
            let counters = &self.config.counters;
            let verdict =
                match self.choices.choose(flow_hash, socket, transmit, ring, counters, now) {
                    Choice::Train => Some(Verdict::Train { is_chosen: true }),
                    Choice::TrainAfter(fence) => return Verdict::Blocked(Blocked::Fence(fence)),
                    // The flow has only just got its path, and must not overtake its own train.
                    Choice::Ring if socket.has_train => Some(Verdict::Kernel),
                    Choice::Ring => None,
                };
            if let Some(verdict) = verdict {
                return self.admit_to_kernel(verdict, count, || demand(None, count), now);
            }
        }

        if path.needs_lease {
            let flow = FlowHash(quality::FixedState::with_seed(self.config.seed).hash_one(key));
            let status = self.leases.status(flow);
            if status == LeaseStatus::Due && socket.is_quic {
                kick::consider(ring, Moment::Service, now);
                if !ring.is_drained() {
                    // The lease ends here, so the next try goes to the kernel and is not fenced
                    // again by frames that other flows have queued since.
                    self.leases.revoke(flow);
                    return Verdict::Blocked(Blocked::Fence(Fence::behind(ring, now)));
                }
            }
            if status != LeaseStatus::Held {
                if socket.is_quic && count > 1 && self.leases.has_entry(flow) {
                    return Verdict::Split;
                }
                followup.lease = Some(LeaseRequest(flow));
                return self.admit_to_kernel(Verdict::Kernel, count, || demand(None, count), now);
            }
        }

        if !ring.has_room(frames) {
            kick::consider(ring, Moment::RingFull, now);
        }
        let nic = Some(ring.nic);
        let offered =
            ring.offer(transmit, fill, &path.template, frames, || demand(nic, frames), now);
        if let Err(demand) = offered {
            self.config.counters.tx_blocked.add(1);
            return Verdict::Blocked(Blocked::Turn(demand));
        }
        self.uncounted_packets += count;
        self.uncounted_bytes += transmit.payload_bytes();
        kick::consider(ring, Moment::Queued { batch_size: self.config.batch_size }, now);
        Verdict::Queued
    }

    /// Ends a run of transmits, and says whether `task` must be woken to see to the rest.
    #[inline]
    #[must_use]
    pub fn finish(&mut self, task: TaskId, timing: KickTiming, now: Nanos) -> bool {
        let packets = std::mem::take(&mut self.uncounted_packets);
        self.config.counters.tx_xdp_packets.add(packets);
        self.config.counters.tx_xdp_bytes.add(std::mem::take(&mut self.uncounted_bytes));

        // A burst needs the task awake, so that its next transmits can share a kick. A short transmit
        // on its own does not, and waking the task would cost as much as building its frames.
        let mut is_burst = false;
        if timing == KickTiming::Lazy && packets > 0 {
            is_burst = packets >= BULK_FRAMES || now < self.burst_until;
            self.burst_until = now + BURST_GAP;
        }
        let is_task_awake = self.awake_tasks.contains(&task);
        for ring in self.rings.iter_mut() {
            kick::consider(ring, Moment::Finished { timing, is_task_awake }, now);
            // A round normally ends when the task runs. A caller that kicks for itself does not
            // wake the task, so its round ends here.
            let kicks_for_itself = timing == KickTiming::Now || !is_task_awake && !is_burst;
            if kicks_for_itself && packets > 0 {
                ring.start_round();
            }
        }
        if is_task_awake {
            return false;
        }
        let needs_task = is_burst || self.kernel_queue.is_round_half_over() || self.has_work();
        needs_task && self.mark_awake(task)
    }

    /// Says whether a blocked transmit is worth trying again, and otherwise keeps `waker`.
    pub fn poll_unblocked(
        &mut self,
        blocked: Blocked,
        waker: &Waker,
        task: TaskId,
        now: Nanos,
    ) -> Readiness {
        match blocked {
            Blocked::Turn(demand) => match self.queue_to_wait_in(&demand, now) {
                Some(queue) => queue.wait(demand, waker),
                None => return Readiness::Ready,
            },
            Blocked::Fence(fence) if !fence.is_passed(&self.rings, now) => {
                self.fences.wait(fence, waker);
            }
            Blocked::Fence(_) | Blocked::KernelBuffer(_) => return Readiness::Ready,
        }
        self.mark_awake(task);
        Readiness::Pending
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

    /// Takes news of the kernel's state. Follow a change of exits with [`service`](Self::service).
    pub fn tell(&mut self, message: &Message, now: Nanos) {
        let config = &self.config;
        let paths = self.paths.get_or_insert_with(|| Paths::new(config.seed, &config.counters));
        match message {
            Message::Exits(exits) => self.rings.set_exits(exits),
            Message::BreakEven(nic, datagrams) => {
                // The ring paces a rate cap by the frame, and the kernel only by the transmit.
                if let Some(ring) = self.rings.of(*nic).filter(|_| config.rate_cap.is_none()) {
                    ring.break_even = *datagrams;
                }
            }
            Message::Void => paths.void(),
            Message::Age => paths.age(),
            Message::Classes(classes) => paths.set_classes(classes.clone()),
            Message::Exceptions(changes) => paths.update_exceptions(changes),
            Message::Neighbours(changes) => paths.update_neighbours(changes),
            Message::TranslationsRead(at) => paths.set_translations_read(*at),
            Message::Answer(question, route) => paths.answer(question, route.clone(), now),
        }
    }

    /// Sends what can be sent, wakes the senders whose turn it is, and says when to come back.
    pub fn service(&mut self, now: Nanos) -> Next {
        let mut next = self.service_kernel_queue(now);
        for ring in self.rings.in_turn() {
            let has_moved = kick::consider(ring, Moment::Service, now);
            next = next.min(ring.follow_up(has_moved, now));
        }
        next.min(self.fences.wake(&self.rings, now))
    }

    /// Adds a NIC's ring, which carries nothing until [`Message::Exits`] names the NIC.
    pub fn add_ring(&mut self, nic: NicId, name: String, tx: Tx) {
        self.rings.add(Ring::new(nic, name, tx, &self.config));
    }

    /// Gives a NIC no more transmits, and says whether it has sent all that it has.
    pub fn drain_ring(&mut self, nic: NicId, now: Nanos) -> bool {
        self.rings.withdraw(nic);
        let Some(ring) = self.rings.of(nic) else {
            return true;
        };
        kick::consider(ring, Moment::Service, now);
        ring.is_drained()
    }

    /// Gives up a NIC's ring, and counts what it has not sent as dropped.
    pub fn remove_ring(&mut self, nic: NicId) -> Option<Tx> {
        self.rings.remove(nic).map(Ring::close)
    }

    /// Forgets a task that has ended, and wakes every sender that may have relied on it.
    pub fn forget_task(&mut self, task: TaskId) {
        self.awake_tasks.retain(|&other| other != task);
        self.wake_all();
    }

    /// Forgets every task, once the sockets have been dealt to the shards anew.
    pub fn forget_tasks(&mut self) {
        self.awake_tasks.clear();
        self.wake_all();
    }

    /// Where the frames of its rings are.
    pub fn count_frames(&self) -> FrameCount {
        self.rings.iter().map(Ring::count_frames).sum()
    }

    /// One turn of `task`. `transmits_seen` is the count of transmits at its last turn.
    pub(crate) fn turn(&mut self, task: TaskId, transmits_seen: &mut u64, now: Nanos) -> Next {
        for ring in self.rings.iter_mut() {
            ring.start_round();
        }
        let transmits = self.rings.iter().map(Ring::transmits).sum();
        let is_burst_growing = std::mem::replace(transmits_seen, transmits) != transmits;

        // Nothing marks the end of quinn's bursts. So while transmits keep coming, the task leaves
        // the frames unkicked and goes to the back of the run queue, behind their senders.
        let holds = is_burst_growing
            && self.kernel_queue.is_empty()
            && kick::is_worth_holding(&self.rings, now);
        let next = if holds { Next::Again } else { self.service(now) };
        if is_burst_growing || next == Next::Again {
            self.mark_awake(task);
            return Next::Again;
        }
        self.awake_tasks.retain(|&other| other != task);
        next
    }

    /// Whether frames or senders are waiting.
    #[inline]
    fn has_work(&mut self) -> bool {
        !self.kernel_queue.is_empty()
            || !self.fences.is_empty()
            || self.rings.iter_mut().any(Ring::has_work)
    }

    fn wake_all(&mut self) {
        self.kernel_queue.wake_all();
        self.fences.wake_all();
        for ring in self.rings.iter_mut() {
            ring.wake_all();
        }
    }

    /// Returns whether `task` was asleep, in which case the caller must wake it.
    #[inline]
    fn mark_awake(&mut self, task: TaskId) -> bool {
        let was_asleep = !self.awake_tasks.contains(&task);
        if was_asleep {
            self.awake_tasks.push(task);
        }
        was_asleep
    }

    /// `None` if it is the demand's turn, or if its ring has gone and it must choose a path again.
    fn queue_to_wait_in(&mut self, demand: &Demand, now: Nanos) -> Option<&mut FairQueue> {
        match demand.nic {
            Some(nic) => self.rings.of(nic)?.queue_to_wait_in(demand),
            None if self.is_turn_on_kernel_path(demand, now) => None,
            None => Some(&mut self.kernel_queue),
        }
    }

    /// Returns `verdict` if it is the sender's turn.
    fn admit_to_kernel(
        &mut self,
        verdict: Verdict,
        count: usize,
        demand: impl FnOnce() -> Demand,
        now: Nanos,
    ) -> Verdict {
        if self.config.rate_cap.is_some() || self.kernel_queue.is_contended() {
            let demand = demand();
            if !self.is_turn_on_kernel_path(&demand, now) {
                self.config.counters.tx_blocked.add(1);
                return Verdict::Blocked(Blocked::Turn(demand));
            }
            self.kernel_queue.admit(&demand);
            if let Some(cap) = &self.config.rate_cap {
                cap.charge_kernel(demand.bytes, now);
            }
        }
        self.kernel_queue.count_in_round(count);
        verdict
    }

    fn is_turn_on_kernel_path(&self, demand: &Demand, now: Nanos) -> bool {
        let queue = &self.kernel_queue;
        match &self.config.rate_cap {
            Some(cap) => cap.kernel_ready_at() <= now && queue.is_next(demand, 0),
            None => queue.fits_round(demand) && queue.is_next(demand, LEAD_BYTES),
        }
    }

    fn service_kernel_queue(&mut self, now: Nanos) -> Next {
        self.kernel_queue.start_round();
        if self.kernel_queue.is_empty() {
            return Next::Idle;
        }
        let wanted = match &self.config.rate_cap {
            Some(cap) if cap.kernel_ready_at() > now => return Next::At(cap.kernel_ready_at()),
            Some(cap) => 1 + cap.spare_packets(now),
            None => ROUND_FRAMES,
        };
        self.kernel_queue.wake(wanted, usize::MAX, now)
    }
}

/// The bytes that each datagram adds to its payload as an IP packet. A TCP segment is a payload.
#[inline]
fn header_bytes(protocol: Protocol, peer: SocketAddr) -> usize {
    let ip = if peer.ip().to_canonical().is_ipv4() { 20 } else { 40 };
    if protocol == Protocol::Udp { ip + 8 } else { ip }
}

#[inline]
fn flow_key(socket: SendingSocket<'_>, transmit: &Transmit<'_>) -> FlowKey {
    let source = transmit.source_ip.filter(|ip| !ip.is_unspecified());
    FlowKey {
        destination: widen(transmit.destination.ip()),
        source: widen(source.unwrap_or(socket.claim.local.ip())),
        socket: socket.id,
        revision: socket.revision,
        scope: match transmit.destination {
            SocketAddr::V4(_) => 0,
            SocketAddr::V6(peer) => peer.scope_id(),
        },
        port: transmit.destination.port(),
    }
}

//! Sending: picks the ring or the companion for each transmit, and decides when to kick.

use std::{
    io,
    net::{IpAddr, SocketAddr},
    sync::{MutexGuard, atomic::Ordering},
    task::{Poll, Waker},
};

use qxdp_umem::{Frame, Pool};
use qxdp_wire::{Datagram, Ecn, Template};

use super::{
    Shared, Transmit,
    payloads::{Payloads, Segments},
};
use crate::{
    Direction, Nanos,
    control::{KernelSend, RouteRequest},
    interface::Attached,
    lock,
    tx::{self, Demand, Sender, paths::FlowKey},
    widen,
};

/// The longest UDP payload, which only IPv6 reaches.
const MAX_PAYLOAD: usize = 65_527;

/// Why a transmit was not taken.
#[derive(Debug)]
pub(super) enum Refusal {
    Blocked(Blocked),
    Failed(io::Error),
}

/// What a sender is waiting for.
#[derive(Clone, Copy, Debug)]
pub struct Blocked(Obstacle);

#[derive(Clone, Copy, Debug)]
enum Obstacle {
    Queue(Demand),
    /// Until the socket's `kernel_turn` moves past this.
    Kernel(u64),
}

/// Where a transmit's datagrams go, and how many there are.
#[derive(Clone, Copy)]
pub(super) struct Envelope {
    pub(super) destination: SocketAddr,
    pub(super) source: Option<IpAddr>,
    pub(super) ecn: Ecn,
    pub(super) count: usize,
    pub(super) longest: usize,
    pub(super) bytes: usize,
}

/// One hold of the sender's lock, for any number of transmits.
pub(super) struct Burst<'a> {
    socket: &'a Shared,
    now: Nanos,
    ring: Option<Ring<'a>>,
    /// Made once the transmit has been tried, so that it can say what the kernel did with it.
    request: Option<(FlowKey, KernelSend)>,
    packets: usize,
    bytes: usize,
}

struct Ring<'a> {
    attached: &'a Attached,
    sender: MutexGuard<'a, Sender>,
    cx: tx::Context<'a>,
}

impl<'a> Burst<'a> {
    #[inline]
    pub(super) fn new(socket: &'a Shared) -> Self {
        let now = socket.interface.common().now();
        let ring = socket.attached().map(|attached| Ring {
            attached,
            sender: lock(&attached.senders[socket.sender]),
            cx: attached.context(socket.counters(), now),
        });
        Self { socket, now, ring, request: None, packets: 0, bytes: 0 }
    }

    #[inline]
    pub(super) fn transmit(&mut self, transmit: &Transmit<'_>) -> Result<(), Refusal> {
        let bytes = transmit.contents.len();
        let (count, longest) = match transmit.segment_size {
            Some(size) if size > 0 && size < bytes => (bytes.div_ceil(size), size),
            _ => (1, bytes),
        };
        let envelope = Envelope {
            destination: transmit.destination,
            source: transmit.source_ip,
            ecn: transmit.ecn,
            count,
            longest,
            bytes,
        };
        self.send(&envelope, &mut Segments(transmit.contents, longest))
    }

    /// Takes all of the datagrams or none, and never splits them between the paths. Should the
    /// companion fill up part of the way through, the rest are dropped and counted.
    #[inline]
    pub(super) fn send(
        &mut self,
        envelope: &Envelope,
        payloads: &mut impl Payloads,
    ) -> Result<(), Refusal> {
        if envelope.count > Transmit::MAX_SEGMENTS {
            let problem = "a transmit holds more than 64 datagrams: split it";
            return Err(
                self.failed(io::Error::new(io::ErrorKind::InvalidInput, problem), envelope.count)
            );
        }
        let Some((flow, template)) = self.route(envelope) else {
            let outcome = self.send_through_kernel(envelope, payloads);
            self.request_route(Some(&outcome));
            return outcome;
        };
        if self.request.is_some() {
            self.request_route(None);
        }
        let demand = Demand { flow, frames: envelope.count };
        let build = |pool: &Pool, frame: &mut Frame, index| {
            payloads.build(index, pool, frame, &template, envelope.ecn)
        };
        if let Some(Ring { attached, sender, cx }) = &mut self.ring
            && sender.offer(cx, demand, build)
        {
            (self.packets, self.bytes) =
                (self.packets + envelope.count, self.bytes + envelope.bytes);
            if sender.unkicked() >= attached.batch_size {
                sender.flush(cx);
            }
            return Ok(());
        }
        Err(self.blocked(Obstacle::Queue(demand)))
    }

    /// Kicks now, so that the datagrams have left when the caller goes on.
    #[inline]
    pub(super) fn finish(mut self) {
        self.count();
        if let Some(Ring { sender, cx, .. }) = &mut self.ring {
            sender.flush(cx);
            if sender.has_work() {
                self.socket.driver.start_sending();
            } else {
                self.socket.driver.note_traffic();
            }
        }
    }

    /// Kicks at once after a pause, and otherwise leaves that to a full batch or to the driver.
    #[inline]
    pub(super) fn finish_lazily(mut self) {
        self.count();
        if let Some(Ring { sender, cx, .. }) = &mut self.ring
            && self.socket.driver.start_sending()
        {
            sender.flush(cx);
        }
    }

    #[inline]
    fn count(&self) {
        self.socket.counters().tx_xdp_packets.add(self.packets);
        self.socket.counters().tx_xdp_bytes.add(self.bytes);
    }

    #[inline]
    fn route(&mut self, envelope: &Envelope) -> Option<(u32, Template)> {
        let Ring { attached, sender, cx } = self.ring.as_mut()?;
        let (socket, claim) = (self.socket, &self.socket.companion.claim);
        let peer = envelope.destination;
        let reachable = match claim.local {
            SocketAddr::V4(_) => peer.is_ipv4(),
            SocketAddr::V6(_) => claim.dual_stack || peer.ip().to_canonical().is_ipv6(),
        };
        if !reachable || peer.port() == 0 || sender.is_stalled() {
            return None;
        }
        let source = envelope.source.filter(|ip| !ip.is_unspecified());
        let key = FlowKey {
            destination: widen(peer.ip()),
            source: widen(source.unwrap_or(claim.local.ip())),
            socket: socket.id,
            scope: match peer {
                SocketAddr::V4(_) => 0,
                SocketAddr::V6(peer) => peer.scope_id(),
            },
            port: peer.port(),
        };
        let ask = || self.request = Some((key, KernelSend::Unknown));
        let (flow, route) =
            sender.paths.route(&key, attached.control.generation(), cx.now, cx.counters, ask)?;
        if let Some((_, kernel)) = &mut self.request {
            *kernel = route.kernel;
        }
        if envelope.longest > route.max_payload {
            return None;
        }
        let mut template = route.template;
        template.set_destination_mac(route.neighbour.mac_for_sending()?);
        Some((flow, template))
    }

    /// `outcome` is the kernel's, if the transmit went that way.
    #[cold]
    fn request_route(&mut self, outcome: Option<&Result<(), Refusal>>) {
        let Some(((key, earlier), ring)) = self.request.take().zip(self.ring.as_ref()) else {
            return;
        };
        let kernel = match outcome {
            Some(Ok(())) => KernelSend::Sent(self.now),
            Some(Err(Refusal::Failed(error))) if error.raw_os_error() == Some(libc::EPERM) => {
                KernelSend::Refused
            }
            _ => earlier,
        };
        let (shard, options) = (self.socket.sender, self.socket.companion.options);
        match ring.attached.control.request(RouteRequest { shard, key, options, kernel }) {
            true => ring.cx.counters.path_lookups.add(1),
            false => ring.cx.counters.path_lookups_deferred.add(1),
        }
    }

    #[cold]
    fn send_through_kernel(
        &mut self,
        envelope: &Envelope,
        payloads: &mut impl Payloads,
    ) -> Result<(), Refusal> {
        if envelope.longest > MAX_PAYLOAD {
            return Err(self.failed(io::Error::from_raw_os_error(libc::EMSGSIZE), envelope.count));
        }
        // Earlier frames go first.
        if let Some(Ring { sender, cx, .. }) = &mut self.ring {
            sender.flush(cx);
        }
        let (socket, common) = (self.socket, self.socket.interface.common());
        let turn = Obstacle::Kernel(socket.driver.kernel_turn.load(Ordering::Acquire));
        if common.limiter.as_ref().is_some_and(|limiter| limiter.kernel_ready_at() > self.now) {
            return Err(self.blocked(turn));
        }
        let Envelope { destination, source, ecn, count, .. } = *envelope;
        for index in 0..count {
            let payload = payloads.bytes(index);
            match socket.companion.send(payload, destination, source, ecn) {
                Ok(()) => {}
                Err(error) if error.kind() != io::ErrorKind::WouldBlock => {
                    return Err(self.failed(error, count - index));
                }
                Err(_) if index == 0 => return Err(self.blocked(turn)),
                // A retry would send the first datagrams twice.
                Err(_) => {
                    socket.counters().tx_dropped_other.add(count - index);
                    break;
                }
            }
            socket.counters().tx_kernel_packets.add(1);
            socket.counters().tx_kernel_bytes.add(payload.len());
            if let Some(limiter) = &common.limiter {
                let headers = if destination.ip().to_canonical().is_ipv4() { 28 } else { 48 };
                limiter.charge_kernel(headers + payload.len(), self.now);
            }
            if let Some(tap) = &common.tap {
                let local = socket.companion.claim.local;
                let local = SocketAddr::new(source.unwrap_or(local.ip()), local.port());
                tap.datagram(Direction::Sent, &Datagram::new(local, destination, ecn, payload));
            }
        }
        Ok(())
    }

    #[cold]
    fn blocked(&self, obstacle: Obstacle) -> Refusal {
        self.socket.counters().tx_blocked.add(1);
        if let Obstacle::Kernel(_) = obstacle {
            self.socket.driver.await_kernel();
        }
        Refusal::Blocked(Blocked(obstacle))
    }

    #[cold]
    fn failed(&self, error: io::Error, datagrams: usize) -> Refusal {
        let counters = self.socket.counters();
        let counter = match error.raw_os_error() {
            Some(libc::EMSGSIZE) => &counters.tx_dropped_too_large,
            Some(libc::ENETUNREACH | libc::EHOSTUNREACH | libc::ENETDOWN) => {
                &counters.tx_dropped_no_route
            }
            _ => &counters.tx_dropped_other,
        };
        counter.add(datagrams);
        tracing::debug!(%error, datagrams, "could not send");
        Refusal::Failed(error)
    }
}

impl Shared {
    /// Ready once it is worth trying again.
    pub(super) fn poll_unblocked(
        &self,
        waker: &Waker,
        Blocked(obstacle): Blocked,
    ) -> Poll<io::Result<()>> {
        let ready = match (obstacle, self.attached()) {
            (Obstacle::Queue(demand), Some(attached)) => {
                let cx = attached.context(self.counters(), attached.common.now());
                let mut sender = lock(&attached.senders[self.sender]);
                let ready = sender.is_ready(&cx, demand, waker);
                if !ready {
                    self.driver.start_sending();
                }
                ready
            }
            (Obstacle::Queue(_), None) => true,
            (Obstacle::Kernel(turn), _) => self.driver.kernel_turn_passed(turn, waker),
        };
        self.driver.check()?;
        if ready { Poll::Ready(Ok(())) } else { Poll::Pending }
    }
}

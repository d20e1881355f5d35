//! Sending: holds the shard's sender for the ring, and lets go of it for the companion.

use std::{
    io,
    net::SocketAddr,
    sync::{MutexGuard, atomic::Ordering},
    task::{Poll, Waker},
};

use qxdp_engine::{Claim, Envelope, Followup, KernelSend, Kick, Nanos, Origin, Sender, Verdict};
use qxdp_wire::{Datagram, Ecn};

use super::{
    payloads::{Payloads, Segments},
    state::SocketState,
};
use crate::{
    tap::Direction,
    transmit::Transmit,
    xdp::{
        kernel_path,
        refusals::{BlockedReason, current_task},
    },
};

/// The longest UDP payload, which only IPv6 reaches.
const MAX_PAYLOAD: usize = 65_527;

/// Why a transmit was not taken.
#[derive(Debug)]
pub(super) enum Refusal {
    Blocked(BlockedReason),
    Failed(io::Error),
}

/// What is left to do about a transmit that was not refused.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Progress {
    Sent,
    /// As for [`Verdict::Split`], which only a QUIC sender's own transmits meet.
    MustSplit,
}

impl SocketState {
    /// Runs `send` for any number of transmits, which share one hold of the lock and one kick.
    #[inline]
    pub(super) fn burst<T>(&self, kick: Kick, send: impl FnOnce(&mut Burst<'_>) -> T) -> T {
        let (claim, now) = (self.claim(), self.shards.now());
        send(&mut Burst { socket: self, claim, now, kick, sender: None, queued: false })
    }

    /// Ready once it is worth trying again.
    pub(super) fn poll_unblocked(
        &self,
        waker: &Waker,
        reason: BlockedReason,
    ) -> Poll<io::Result<()>> {
        let (task, now) = (self.task.id, self.shards.now());
        let sender = || self.shards.sender_for(self.home);
        let (ready, wakes_task) = match reason {
            BlockedReason::Turn(demand) => sender().poll_ready(demand, waker, task, now),
            BlockedReason::Fence(fence) => sender().poll_fence(fence, waker, task, now),
            BlockedReason::Companion(seen) => {
                (self.companion.writers.poll_since(seen, waker), false)
            }
        };
        if wakes_task {
            self.task.start_sending();
        }
        self.task.check()?;
        if ready { Poll::Ready(Ok(())) } else { Poll::Pending }
    }
}

/// A run of transmits. Dropping it finishes them, even if a caller's closure has panicked.
pub(super) struct Burst<'a> {
    socket: &'a SocketState,
    claim: Claim,
    now: Nanos,
    kick: Kick,
    sender: Option<MutexGuard<'a, Sender>>,
    queued: bool,
}

impl Burst<'_> {
    #[inline]
    pub(super) fn transmit(&mut self, transmit: &Transmit<'_>) -> Result<(), Refusal> {
        let Transmit { destination, source_ip: source, ecn, contents, .. } = *transmit;
        let (count, longest) = transmit.segments();
        let envelope = Envelope { destination, source, count, longest, bytes: contents.len() };
        match self.send(&envelope, ecn, &mut Segments { contents, size: longest })? {
            Progress::Sent => Ok(()),
            Progress::MustSplit => self.transmit_first_alone(transmit, longest),
        }
    }

    /// If the rest must then wait, the caller repeats the first datagram too. QUIC ignores the copy.
    #[cold]
    fn transmit_first_alone(
        &mut self,
        transmit: &Transmit<'_>,
        size: usize,
    ) -> Result<(), Refusal> {
        let (first, rest) = transmit.contents.split_at(size);
        self.transmit(&Transmit { contents: first, ..*transmit })?;
        self.transmit(&Transmit { contents: rest, ..*transmit })
    }

    /// Takes all of the datagrams or none. Should the companion fill up part of the way through,
    /// the rest are dropped and counted.
    #[inline]
    pub(super) fn send(
        &mut self,
        envelope: &Envelope,
        ecn: Ecn,
        payloads: &mut impl Payloads,
    ) -> Result<Progress, Refusal> {
        if envelope.count > Transmit::MAX_SEGMENTS || envelope.longest > MAX_PAYLOAD {
            return Err(self.too_large(envelope));
        }
        let (socket, mut followup) = (self.socket, Followup::default());
        let mut verdict = Verdict::Kernel;
        // With neither a ring nor a cap, only those who poll for their turn take turns.
        if socket.interface.is_scheduled || self.kick == Kick::Lazy {
            let origin = Origin {
                socket: socket.id,
                claim: &self.claim,
                released: socket.released.load(Ordering::Relaxed),
                kernel_arrival: socket.kernel_arrival(envelope.destination).load(Ordering::Relaxed),
                keeps_order: self.kick == Kick::Lazy && socket.companion.quic,
            };
            verdict =
                self.sender.get_or_insert_with(|| socket.shards.sender_for(socket.home)).send(
                    origin,
                    envelope,
                    &mut followup,
                    current_task,
                    |pool, frame, template, index| {
                        payloads.build(index, pool, frame, template, ecn)
                    },
                    self.now,
                );
        }
        let outcome = match verdict {
            Verdict::Queued => Ok(Progress::Sent),
            Verdict::Split => Ok(Progress::MustSplit),
            Verdict::Fenced(fence) => Err(Refusal::Blocked(BlockedReason::Fence(fence))),
            Verdict::Blocked(demand) => Err(Refusal::Blocked(BlockedReason::Turn(demand))),
            Verdict::Kernel => {
                self.send_through_kernel(envelope, ecn, payloads).map(|()| Progress::Sent)
            }
        };
        self.queued |= verdict == Verdict::Queued;
        if !followup.is_empty() {
            let kernel = match (verdict, &outcome) {
                (Verdict::Kernel, Ok(_)) => KernelSend::Sent,
                (_, Err(Refusal::Failed(error))) => kernel_path::outcome(Some(error)),
                _ => KernelSend::Unknown,
            };
            let options = socket.companion.options;
            kernel_path::follow_up(&socket.interface, socket.home, options, followup, kernel);
        }
        outcome
    }

    #[inline]
    fn unlock(&mut self, kick: Kick) {
        let task = &self.socket.task;
        if self.sender.take().is_some_and(|mut sender| sender.finish(task.id, kick, self.now)) {
            task.start_sending();
        } else if self.queued {
            task.note_traffic();
        }
    }

    #[inline(never)]
    fn send_through_kernel(
        &mut self,
        envelope: &Envelope,
        ecn: Ecn,
        payloads: &mut impl Payloads,
    ) -> Result<(), Refusal> {
        // Earlier frames go first, and other sockets need not wait for the system call.
        self.unlock(Kick::Now);
        let (socket, counters) = (self.socket, self.socket.counters());
        let Envelope { destination, source, count, longest, .. } = *envelope;
        let mut transmit = Transmit::new(destination, payloads.contents());
        transmit.source_ip = source;
        transmit.ecn = ecn;
        transmit.segment_size = Some(longest);

        let signals = socket.companion.writers.signals();
        let (mut sent, mut bytes, mut outcome) = (0, 0, Ok(()));
        // Only a run of empty datagrams takes more than one round.
        while sent < count && outcome.is_ok() {
            let more;
            (more, bytes, outcome) = socket.companion.send(&transmit);
            sent += more;
        }
        counters.tx_kernel_packets.add(sent);
        counters.tx_kernel_bytes.add(bytes);
        if let Some(tap) = &socket.interface.tap {
            let local = SocketAddr::new(source.unwrap_or(self.claim.local.ip()), self.claim.port());
            for start in (0..sent).map(|index| index * longest) {
                let payload = &transmit.contents[start..bytes.min(start + longest)];
                tap.datagram(Direction::Sent, &Datagram::new(local, destination, ecn, payload));
            }
        }
        match outcome {
            Ok(()) => Ok(()),
            Err(error) if error.kind() != io::ErrorKind::WouldBlock => {
                Err(self.failed(error, count - sent))
            }
            Err(_) if sent == 0 => {
                counters.tx_blocked.add(1);
                Err(Refusal::Blocked(BlockedReason::Companion(signals)))
            }
            // A retry would send the first datagrams twice.
            Err(_) => {
                counters.tx_dropped_other.add(count - sent);
                Ok(())
            }
        }
    }

    #[cold]
    fn too_large(&self, envelope: &Envelope) -> Refusal {
        let problem = "a transmit holds more than 64 datagrams: split it";
        let error = match envelope.count > Transmit::MAX_SEGMENTS {
            true => io::Error::new(io::ErrorKind::InvalidInput, problem),
            false => io::Error::from_raw_os_error(libc::EMSGSIZE),
        };
        self.failed(error, envelope.count)
    }

    #[cold]
    fn failed(&self, error: io::Error, datagrams: usize) -> Refusal {
        kernel_path::count_failure(self.socket.counters(), &error, datagrams);
        Refusal::Failed(error)
    }
}

impl Drop for Burst<'_> {
    #[inline]
    fn drop(&mut self) {
        self.unlock(self.kick);
    }
}

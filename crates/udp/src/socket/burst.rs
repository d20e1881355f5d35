//! A run of transmits, each of which takes a ring or the kernel. UDP and TCP both send this way.

use std::{
    io::{self, ErrorKind},
    sync::MutexGuard,
    task::Waker,
};

use qxdp_engine::{
    Blocked, Counters, Egress, Fill, Followup, KernelSend, KickTiming, Nanos, Readiness,
    SendingSocket, Transmit, Verdict,
};

use super::membership::Membership;
use crate::{lock::lock, shards::current_task, sys};

/// The longest UDP payload, which only IPv6 reaches.
const MAX_PAYLOAD_BYTES: usize = 65_527;

/// Why a transmit was not taken.
#[derive(Debug)]
pub(crate) enum SendError {
    Blocked(Blocked),
    Failed(io::Error),
}

impl SendError {
    /// Counts `datagrams` as dropped, under the reason that `error` gives.
    #[cold]
    pub(crate) fn count_failure(counters: &Counters, error: io::Error, datagrams: usize) -> Self {
        let counter = match error.kind() {
            _ if error.raw_os_error() == Some(sys::EMSGSIZE) => &counters.tx_dropped_too_large,
            ErrorKind::NetworkUnreachable | ErrorKind::HostUnreachable | ErrorKind::NetworkDown => {
                &counters.tx_dropped_no_route
            }
            _ => &counters.tx_dropped_other,
        };
        counter.add(datagrams);
        tracing::debug!(%error, datagrams, "could not send");
        Self::Failed(error)
    }
}

impl From<SendError> for io::Error {
    fn from(error: SendError) -> Self {
        match error {
            SendError::Blocked(_) => ErrorKind::WouldBlock.into(),
            SendError::Failed(error) => error,
        }
    }
}

/// Transmits that share one hold of the egress's lock, and one kick.
///
/// Dropping the burst finishes them, even if a caller's closure has panicked.
pub(crate) struct Burst<'a> {
    member: &'a Membership,
    timing: KickTiming,
    now: Nanos,
    /// Is locked by the first transmit, and let go for each system call on the kernel path.
    egress: Option<MutexGuard<'a, Egress>>,
    has_queued: bool,
}

impl Membership {
    #[inline]
    pub(crate) fn burst(&self, timing: KickTiming) -> Burst<'_> {
        Burst { member: self, timing, now: self.shards.now(), egress: None, has_queued: false }
    }

    /// Says whether a transmit that the egress blocked is worth trying again, or else keeps `waker`.
    pub(crate) fn is_unblocked(&self, blocked: Blocked, waker: &Waker) -> bool {
        let now = self.shards.now();
        let readiness =
            self.shards.egress_for(self.home).poll_unblocked(blocked, waker, self.task.id, now);
        if readiness == Readiness::Pending {
            self.task.start_sending();
        }
        readiness == Readiness::Ready
    }
}

impl Burst<'_> {
    #[inline]
    pub(crate) fn timing(&self) -> KickTiming {
        self.timing
    }

    #[inline]
    pub(crate) fn now(&self) -> Nanos {
        self.now
    }

    /// Takes all of a transmit or none. If it takes no ring, `kernel` gets it, with its contents
    /// and the verdict.
    #[inline(always)]
    pub(crate) fn send(
        &mut self,
        socket: SendingSocket<'_>,
        transmit: &Transmit<'_>,
        mut fill: Option<&mut Fill<'_>>,
        kernel: &mut impl FnMut(&Transmit<'_>, Verdict) -> Result<(), SendError>,
    ) -> Result<(), SendError> {
        let (count, size) = transmit.segments();
        if count > Transmit::MAX_SEGMENTS || size > MAX_PAYLOAD_BYTES {
            return Err(self.too_large(count));
        }
        let member = self.member;
        let mut followup = Followup::default();
        // Without AF_XDP or a rate cap, `send_to` skips fair queueing. QUIC's senders still use it.
        let verdict = if member.interface.is_scheduled || self.timing == KickTiming::Lazy {
            let egress = self.egress.get_or_insert_with(|| member.shards.egress_for(member.home));
            egress.send(
                socket,
                transmit,
                fill.as_deref_mut(),
                &mut followup,
                current_task,
                self.now,
            )
        } else {
            Verdict::Kernel
        };

        let outcome = match verdict {
            Verdict::Queued => {
                self.has_queued = true;
                Ok(())
            }
            Verdict::Kernel | Verdict::Train { .. } => {
                self.send_through_kernel(transmit, fill, &mut |transmit| kernel(transmit, verdict))
            }
            Verdict::Blocked(blocked) => Err(SendError::Blocked(blocked)),
            Verdict::Split => self.send_first_alone(socket, transmit, kernel),
        };
        if !followup.is_empty() {
            self.follow_up(followup, verdict, &outcome);
        }
        outcome
    }

    /// If the rest must then wait, the caller repeats the first datagram too. QUIC ignores the copy.
    #[cold]
    fn send_first_alone(
        &mut self,
        socket: SendingSocket<'_>,
        transmit: &Transmit<'_>,
        kernel: &mut impl FnMut(&Transmit<'_>, Verdict) -> Result<(), SendError>,
    ) -> Result<(), SendError> {
        let (_, size) = transmit.segments();
        let (first, rest) = transmit.contents.split_at(size);
        for contents in [first, rest] {
            let mut part = *transmit;
            part.contents = contents;
            self.send(socket, &part, None, kernel)?;
        }
        Ok(())
    }

    #[inline(never)]
    fn send_through_kernel(
        &mut self,
        transmit: &Transmit<'_>,
        fill: Option<&mut Fill<'_>>,
        kernel: &mut impl FnMut(&Transmit<'_>) -> Result<(), SendError>,
    ) -> Result<(), SendError> {
        // Earlier frames go first, and other sockets need not wait for the system call.
        self.unlock(KickTiming::Now);
        let Some(fill) = fill else {
            return kernel(transmit);
        };
        let (count, size) = transmit.segments();
        let mut contents = vec![0; count * size];
        for index in 0..count {
            fill(index, &mut contents[index * size..][..size]);
        }
        let mut filled = *transmit;
        filled.contents = &contents;
        kernel(&filled)
    }

    /// Tells the egress what the kernel made of a transmit, and asks the control thread its questions.
    #[cold]
    fn follow_up(&self, mut followup: Followup, verdict: Verdict, outcome: &Result<(), SendError>) {
        let member = self.member;
        let Some(attached) = member.interface.attached() else {
            return;
        };
        let kernel = match outcome {
            _ if verdict != Verdict::Kernel => KernelSend::Unknown,
            Ok(()) => KernelSend::Sent,
            Err(SendError::Failed(error)) if error.raw_os_error() == Some(sys::EPERM) => {
                KernelSend::Refused
            }
            Err(_) => KernelSend::Unknown,
        };
        if kernel != KernelSend::Unknown
            && let Some(question) = &mut followup.flow
        {
            question.kernel = kernel;
        }
        // The egress was unlocked for the system call, so it can be locked again here.
        if kernel == KernelSend::Sent && (followup.probe.is_some() || followup.lease.is_some()) {
            member.shards.egress_for(member.home).left_through_kernel(&followup);
        }
        for question in followup.class.into_iter().chain(followup.flow) {
            let options = *lock(&member.options);
            if attached.ask(member.shard().sends_by(), question, options) {
                member.counters().path_lookups.add(1);
            } else {
                member.counters().path_lookups_deferred.add(1);
            }
        }
    }

    #[inline]
    fn unlock(&mut self, timing: KickTiming) {
        let task = &self.member.task;
        let needs_task =
            self.egress.take().is_some_and(|mut egress| egress.finish(task.id, timing, self.now));
        if needs_task {
            task.start_sending_soon();
        } else if self.has_queued {
            task.note_traffic();
        }
    }

    #[cold]
    fn too_large(&self, count: usize) -> SendError {
        let error = if count > Transmit::MAX_SEGMENTS {
            io::Error::new(
                ErrorKind::InvalidInput,
                "a transmit holds more than 64 datagrams: split it",
            )
        } else {
            io::Error::from_raw_os_error(sys::EMSGSIZE)
        };
        SendError::count_failure(self.member.counters(), error, count)
    }
}

impl Drop for Burst<'_> {
    #[inline]
    fn drop(&mut self) {
        self.unlock(self.timing);
    }
}

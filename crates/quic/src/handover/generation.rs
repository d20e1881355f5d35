//! The handle on a process's part in a chain of handovers.

use std::{
    fmt, io,
    os::fd::OwnedFd,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    thread::{self, JoinHandle},
};

use rustix::net::{SendFlags, send};
use tokio::sync::watch;

use super::{demux::Demux, incumbent::Incumbent, message::Message};
use crate::{HandoverStats, Phase};

/// A process that has [taken over](crate::Handover::take_over), and listens for its successor.
///
/// Keep it, or a clone, until the endpoints have closed. Dropping the last one tells the other
/// processes that this one has ended, and blocks while the queues are changing hands.
#[derive(Clone)]
#[must_use = "dropping it ends this process's part in handovers"]
pub struct Generation {
    running: Arc<Running>,
    /// Remembers which change of the phase this clone has seen.
    changes: watch::Receiver<Phase>,
}

impl Generation {
    /// What the process should be doing now.
    pub fn phase(&self) -> Phase {
        self.running.status.phase()
    }

    /// Waits for a change that this clone has not yet returned. It is safe to cancel.
    pub async fn changed(&mut self) -> Phase {
        _ = self.changes.changed().await;
        *self.changes.borrow_and_update()
    }

    /// Says that this process is stopping on purpose. If it is the newest, the older ones stop too.
    ///
    /// Without this call they take its end for a crash, and the newest of them serves again.
    pub fn stop(&self) {
        let status = &self.running.status;
        let was_newest = status.enter(Phase::Stopping) == Phase::Serving;
        if was_newest {
            let message = Message::Stop.emit();
            for (_, mailbox) in status.demux.older() {
                _ = send(&mailbox, &message, SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
            }
        }
    }

    /// The counters, since this process took over.
    pub fn stats(&self) -> HandoverStats {
        self.running.status.stats()
    }

    #[cfg(any(feature = "metrics", feature = "prometheus-client"))]
    pub(crate) fn downgrade(&self) -> WeakGeneration {
        WeakGeneration(Arc::downgrade(&self.running.status))
    }

    pub(super) fn start(incumbent: Incumbent) -> io::Result<Self> {
        let status = incumbent.status.clone();
        let closing = incumbent.closing.clone();
        let changes = status.phase.subscribe();
        let thread =
            thread::Builder::new().name("qxdp-handover".into()).spawn(|| incumbent.run())?;
        Ok(Self { running: Arc::new(Running { status, closing, thread: Some(thread) }), changes })
    }
}

impl fmt::Debug for Generation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Generation({}, {:?})", self.running.status.demux.generation, self.phase())
    }
}

/// Reads the counters of a [`Generation`], and does not keep it.
#[cfg(any(feature = "metrics", feature = "prometheus-client"))]
#[derive(Debug)]
pub(crate) struct WeakGeneration(std::sync::Weak<Status>);

#[cfg(any(feature = "metrics", feature = "prometheus-client"))]
impl WeakGeneration {
    pub(crate) fn stats(&self) -> Option<HandoverStats> {
        self.0.upgrade().map(|status| status.stats())
    }
}

/// What a process is doing, as its threads and its caller see it. The phase is held only here.
pub(super) struct Status {
    pub(super) demux: Arc<Demux>,
    pub(super) failures: AtomicU64,
    phase: watch::Sender<Phase>,
}

impl Status {
    pub(super) fn new(demux: Arc<Demux>) -> Self {
        Self { demux, failures: AtomicU64::new(0), phase: watch::Sender::new(Phase::Serving) }
    }

    pub(super) fn phase(&self) -> Phase {
        *self.phase.borrow()
    }

    fn stats(&self) -> HandoverStats {
        let demux = &self.demux;
        HandoverStats {
            generation: demux.generation,
            older_processes: demux.older().len(),
            forwarded: demux.forwarded.load(Relaxed),
            dropped: demux.dropped.load(Relaxed),
            failures: self.failures.load(Relaxed),
        }
    }

    /// Enters `next`, unless the process is stopping. Returns the phase before.
    pub(super) fn enter(&self, next: Phase) -> Phase {
        let mut before = next;
        self.phase.send_if_modified(|phase| {
            before = *phase;
            if before != Phase::Stopping {
                *phase = next;
            }
            *phase != before
        });
        before
    }
}

/// The incumbent's thread, which ends when the last [`Generation`] is dropped.
struct Running {
    status: Arc<Status>,
    closing: Arc<OwnedFd>,
    thread: Option<JoinHandle<()>>,
}

impl Drop for Running {
    fn drop(&mut self) {
        _ = rustix::io::write(&self.closing, &1u64.to_ne_bytes());
        _ = self.thread.take().map(JoinHandle::join);
        // An older process may now read the ports, and we would reset its clients.
        self.status.demux.withdraw();
    }
}

//! The handle on a process's part in a chain of handovers.

use std::{
    fmt, io,
    os::fd::OwnedFd,
    sync::{Arc, atomic::Ordering::Relaxed},
    thread::{self, JoinHandle},
};

use rustix::net::{SendFlags, send};
use tokio::sync::watch;

use super::{incumbent::Incumbent, message::Message, status::Status};
use crate::handover_status::{HandoverStats, Phase};

/// A process that has [taken over](crate::Handover::take_over), and listens for its successor.
///
/// Keep it, or a clone, until the endpoints have closed. Dropping the last one tells the other
/// processes that this one has ended, and blocks while the queues are changing hands.
#[derive(Clone)]
#[must_use = "dropping it ends this process's part in handovers"]
pub struct Generation {
    running: Arc<Running>,
    phase: watch::Receiver<Phase>,
}

struct Running {
    status: Arc<Status>,
    closing: Arc<OwnedFd>,
    thread: Option<JoinHandle<()>>,
}

impl Generation {
    /// What the process should be doing now.
    pub fn phase(&self) -> Phase {
        *self.phase.borrow()
    }

    /// Waits for a change that this clone has not yet returned. It is safe to cancel.
    pub async fn changed(&mut self) -> Phase {
        _ = self.phase.changed().await;
        *self.phase.borrow_and_update()
    }

    /// Says that this process is stopping on purpose. If it is the newest, the older ones stop too.
    ///
    /// Without this call they take its end for a crash, and the newest of them serves again.
    pub fn stop(&self) {
        let status = &self.running.status;
        if status.enter(Phase::Stopping) == Phase::Serving {
            for (_, mailbox) in status.switchboard.older() {
                _ = send(
                    &mailbox,
                    &Message::Stop.emit(),
                    SendFlags::DONTWAIT | SendFlags::NOSIGNAL,
                );
            }
        }
    }

    /// The counters, since this process took over.
    pub fn stats(&self) -> HandoverStats {
        let Status { switchboard, failures, .. } = &*self.running.status;
        HandoverStats {
            generation: switchboard.generation,
            older_processes: switchboard.older().len(),
            forwarded: switchboard.forwarded.load(Relaxed),
            dropped: switchboard.dropped.load(Relaxed),
            failures: failures.load(Relaxed),
        }
    }

    pub(super) fn start(incumbent: Incumbent) -> io::Result<Self> {
        let (status, closing) = (incumbent.status.clone(), incumbent.closing.clone());
        let phase = status.phase.subscribe();
        let thread =
            thread::Builder::new().name("qxdp-handover".into()).spawn(|| incumbent.run())?;
        Ok(Self { running: Arc::new(Running { status, closing, thread: Some(thread) }), phase })
    }
}

impl fmt::Debug for Generation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Generation({}, {:?})", self.running.status.switchboard.generation, self.phase())
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        _ = rustix::io::write(&self.closing, &1u64.to_ne_bytes());
        _ = self.thread.take().map(JoinHandle::join);
        // An older process may now read the ports, and we would reset its clients.
        self.status.switchboard.stop_reading(|_| true);
        self.status.switchboard.change_older(|older| older.clear());
    }
}

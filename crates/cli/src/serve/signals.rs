//! The signals that the server acts on, from the first moment of its start.

use std::{
    io,
    thread::{self, JoinHandle},
};

use tokio::{
    runtime,
    signal::unix::{Signal, SignalKind, signal},
    sync::oneshot,
};

use crate::{log, privileges};

/// What a signal asks of the server.
pub(super) enum Request {
    Reload,
    Stop,
}

/// The signals of a server that has started. Any running tokio runtime delivers them.
pub(super) struct Signals {
    terminate: Signal,
    interrupt: Signal,
    hangup: Signal,
}

impl Signals {
    pub(super) async fn next(&mut self) -> Request {
        tokio::select! {
            _ = self.terminate.recv() => Request::Stop,
            _ = self.interrupt.recv() => Request::Stop,
            _ = self.hangup.recv() => Request::Reload,
        }
    }
}

/// A thread that watches the signals while the start blocks, on a file or on an older process.
///
/// SIGHUP waits until the server runs. SIGTERM ends the process at once, so that cancelling an
/// upgrade leaves the old process serving. Had this one taken over first, it would stop them all.
pub(super) struct StartupWatch {
    started: oneshot::Sender<()>,
    thread: JoinHandle<io::Result<Signals>>,
}

impl StartupWatch {
    pub(super) fn begin() -> io::Result<Self> {
        let runtime = runtime::Builder::new_current_thread().enable_io().build()?;
        let mut signals = {
            let _runtime = runtime.enter();
            Signals {
                hangup: signal(SignalKind::hangup())?,
                terminate: signal(SignalKind::terminate())?,
                interrupt: signal(SignalKind::interrupt())?,
            }
        };
        let (started, has_started) = oneshot::channel();
        let watch = async move {
            privileges::drop_all()?;
            tokio::select! {
                biased;
                _ = has_started => return Ok(signals),
                _ = signals.terminate.recv() => {}
                _ = signals.interrupt.recv() => {}
            }
            tracing::info!("stopped before it began to serve");
            log::exit(0)
        };
        let builder = thread::Builder::new().name("qxdp-signals".into());
        Ok(Self { started, thread: builder.spawn(move || runtime.block_on(watch))? })
    }

    pub(super) fn end(self) -> io::Result<Signals> {
        drop(self.started);
        self.thread.join().unwrap_or_else(|payload| std::panic::resume_unwind(payload))
    }
}

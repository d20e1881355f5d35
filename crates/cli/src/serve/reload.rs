//! The thread that reads certificates, rules and keys again, so that serving never waits for it.

use std::{
    fs::File,
    path::Path,
    sync::{
        Arc, Weak,
        atomic::{AtomicU64, Ordering::Relaxed},
        mpsc::{self, Receiver, RecvTimeoutError, SyncSender},
    },
    thread,
    time::Duration,
};

use anyhow::{Context, Result};
use quinn_xdp::{IdRotation, Interface};
use qxdp_h3::Server;

use super::{
    balancer::Balancer, certificate::Certificates, filter::Filter, input_file::can_be_read_again,
};
use crate::{failure, privileges};

/// How often the certificates' files are looked at.
const CHECK_INTERVAL: Duration = Duration::from_millis(500);

pub(super) struct Reloadable {
    pub(super) certificates: Certificates,
    pub(super) filter: Filter,
    pub(super) balancer: Balancer,
    /// The process does not wait for this thread, which must not keep the interface from closing.
    pub(super) nic: Weak<Interface>,
    pub(super) rotation: IdRotation,
    pub(super) server: Server,
}

/// The thread ends when this is dropped.
pub(super) struct Reloader {
    requests: SyncSender<()>,
    failures: Arc<AtomicU64>,
}

impl Reloader {
    /// Call this while the process still has its capabilities.
    pub(super) fn start(mut state: Reloadable) -> Result<Self> {
        let (requests, requested) = mpsc::sync_channel(1);
        let (started, has_started) = mpsc::channel();
        let failures = Arc::<AtomicU64>::default();
        let counter = failures.clone();
        thread::Builder::new().name("qxdp-reload".into()).spawn(move || {
            let dropped = privileges::drop_all_unless_needed_by(|| state.unreadable().is_none());
            _ = started.send(dropped);
            state.run(&requested, &counter);
        })?;
        has_started.recv()?.context("cannot drop capabilities")?;
        Ok(Self { requests, failures })
    }

    /// Asks for a reload without waiting. All requests that come during one cause a single further one.
    pub(super) fn reload(&self) {
        _ = self.requests.try_send(());
    }

    pub(super) fn failures(&self) -> Arc<AtomicU64> {
        self.failures.clone()
    }
}

impl Reloadable {
    /// Reloads on each request, and watches the certificates in between.
    fn run(&mut self, requested: &Receiver<()>, failure_count: &AtomicU64) {
        if let Some(path) = self.unreadable() {
            tracing::warn!(
                "{path:?} cannot be read again without privileges: let this user read it"
            );
        }
        loop {
            let failures = match requested.recv_timeout(CHECK_INTERVAL) {
                Ok(()) => self.reload(),
                Err(RecvTimeoutError::Timeout) => self.certificates.refresh(false),
                Err(RecvTimeoutError::Disconnected) => return,
            };
            for error in failures {
                failure_count.fetch_add(1, Relaxed);
                tracing::error!("{}", failure::describe(&error));
            }
        }
    }

    fn reload(&mut self) -> Vec<anyhow::Error> {
        let mut failures = self.certificates.refresh(true);
        failures.extend(self.rotate_ids().context("keeping the old key").err());
        if let Some(nic) = self.nic.upgrade() {
            failures.extend(
                self.filter.reload(&nic, &self.server).context("keeping the old rules").err(),
            );
        }
        failures
    }

    fn rotate_ids(&mut self) -> Result<()> {
        if let Some(ids) = self.balancer.changed_ids()? {
            self.rotation.rotate(ids)?;
            tracing::info!("loaded a new key for connection IDs");
        }
        Ok(())
    }

    /// The first of the files that this thread cannot open.
    fn unreadable(&self) -> Option<&Path> {
        let mut files =
            self.certificates.files().chain(self.filter.files()).chain(self.balancer.file());
        files.find(|path| can_be_read_again(path) && File::open(path).is_err())
    }
}

//! A download that is only timed, for `qxdp doctor`.

use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use quinn_xdp::Interface;
use qxdp_h3::Trust;
use tokio::time::timeout;

use super::{Exit, Target, close, exit_code, fetch::Fetcher, open_client, output::Destination};

pub(crate) struct Sample {
    pub(crate) bytes: u64,
    /// The body ended within the time allowed.
    pub(crate) complete: bool,
    /// Without the handshake.
    time: Duration,
}

impl Sample {
    pub(crate) fn goodput_mbps(&self) -> f64 {
        self.bytes as f64 * 8.0 / 1e6 / self.time.as_secs_f64().max(1e-9)
    }
}

/// Fetches for up to `limit`, and keeps nothing. No socket is left on `nic` afterwards.
pub(crate) fn sample(
    nic: &Interface,
    url: &Target,
    trust: &Trust,
    limit: Duration,
) -> Result<Sample> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let (endpoint, client) = runtime.block_on(async { open_client(nic, trust) })?;
    let (url, nowhere) = (url.clone(), Destination::new(None, true)?);
    let outcome = runtime.block_on(runtime.spawn(async move {
        let (mut fetcher, started) = (Fetcher::new(client, limit, false), Instant::now());
        let outcome = timeout(limit, fetcher.fetch(&url, &nowhere, false)).await;
        let (elapsed, report) = (started.elapsed(), fetcher.into_report());
        close(&endpoint, matches!(outcome, Ok(Ok(())))).await;
        let complete = match outcome {
            Ok(outcome) => outcome.map(|()| true)?,
            Err(_) if report.bytes == 0 => {
                return Err(anyhow!("no data came").context(Exit::TimedOut));
            }
            Err(_) => false,
        };
        let time = elapsed.saturating_sub(report.connects.iter().sum());
        Ok(Sample { bytes: report.bytes, complete, time })
    }));
    // This drops the tasks, which hold the socket, but not a name lookup that is still running.
    runtime.shutdown_background();
    outcome?
}

/// Names a failure without any host or address.
pub(crate) fn failure_kind(error: &anyhow::Error) -> &'static str {
    match exit_code(error) {
        6 => "unknown host",
        7 => "refused",
        18 => "short body",
        22 => "HTTP error",
        28 => "time-out",
        47 => "redirect loop",
        60 => "certificate",
        _ => "other",
    }
}

//! A download that is only timed, for `qxdp doctor`.

use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use quinn_xdp::Interface;
use qxdp_h3::{Client, Trust};
use tokio::time::timeout;

use super::{Exit, Target, close, fetch::Fetcher, open_client, output::Destination, report};

pub(crate) struct Sample {
    pub(crate) bytes: u64,
    /// Whether the body ended within the time allowed.
    pub(crate) complete: bool,
    /// The time of the download, without the handshake.
    time: Duration,
}

impl Sample {
    pub(crate) fn goodput_mbps(&self) -> f64 {
        report::goodput_mbps(self.bytes, self.time)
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
    let url = url.clone();
    let outcome = runtime.block_on(runtime.spawn(async move {
        let outcome = fetch_for(limit, client, &url).await;
        close(&endpoint, outcome.as_ref().is_ok_and(|sample| sample.complete)).await;
        outcome
    }));
    // This drops the tasks, which hold the socket, but not a name lookup that is still running.
    runtime.shutdown_background();
    outcome?
}

async fn fetch_for(limit: Duration, client: Client, url: &Target) -> Result<Sample> {
    let mut fetcher = Fetcher::new(client, limit, false);
    let started = Instant::now();
    let complete = match timeout(limit, fetcher.fetch(url, &Destination::Discard, false)).await {
        Ok(outcome) => {
            outcome?;
            true
        }
        Err(_) => false,
    };
    let elapsed = started.elapsed();
    let report = fetcher.into_report();
    if !complete && report.bytes == 0 {
        return Err(anyhow!("no data came").context(Exit::TimedOut));
    }
    let time = elapsed.saturating_sub(report.connects.iter().sum());
    Ok(Sample { bytes: report.bytes, complete, time })
}

//! `qxdp doctor --try`: opens the interface in each mode, and reports what came of it.

use std::{
    fmt, thread,
    time::{Duration, Instant},
};

use quinn_xdp::{Builder, Datapath, Interface, Stats, XdpMode};
use qxdp_h3::Trust;
use qxdp_udp::internal::probe::Survey;
use serde_json::{Map, Value, json};

use crate::{
    failure,
    get::{self, Sample, Target},
};

/// Generic comes last, since it turns some offloads off for good.
const MODES: [XdpMode; 5] =
    [XdpMode::Off, XdpMode::Auto, XdpMode::ZeroCopy, XdpMode::Native, XdpMode::Generic];
/// How long a link may take to come back. Copper at 10 Gbit/s takes several seconds.
const CARRIER_TIME: Duration = Duration::from_secs(15);
const DOWNLOAD_TIME: Duration = Duration::from_secs(10);

pub(super) struct Trial {
    mode: XdpMode,
    /// How long opening took, or failing to.
    open: Duration,
    /// The error is why opening failed.
    outcome: Result<Opened, String>,
}

struct Opened {
    datapath: Datapath,
    kernel_reason: Option<String>,
    /// The time from the end of opening until the link was up.
    carrier: Option<Duration>,
    close: Duration,
    /// `None` without a peer. The error is the kind of failure.
    download: Option<Result<Sample, &'static str>>,
    stats: Stats,
}

/// The modes to try, in order. A kernel socket is tried only to compare its download.
pub(super) fn modes(has_peer: bool) -> impl Iterator<Item = XdpMode> {
    MODES.into_iter().filter(move |&mode| mode != XdpMode::Off || has_peer)
}

fn observe(nic: Interface, was_running: bool, peer: Option<(&Target, &Trust)>) -> Opened {
    let carrier = if was_running { wait_for(|| nic.stats().link_up == 1) } else { None };
    let download = peer.map(|(url, trust)| {
        get::sample(&nic, url, trust, DOWNLOAD_TIME).map_err(|error| {
            // The message may hold an address, so the report gets only its kind.
            tracing::warn!("the download failed: {}", failure::describe(&error));
            get::failure_kind(&error)
        })
    });
    let datapath = nic.datapath();
    let kernel_reason = nic.kernel_reason();
    let stats = nic.stats();
    let closing = Instant::now();
    drop(nic);
    Opened { datapath, kernel_reason, carrier, close: closing.elapsed(), download, stats }
}

/// The time until `condition` held, or `None` if it did not within [`CARRIER_TIME`].
fn wait_for(condition: impl Fn() -> bool) -> Option<Duration> {
    let started = Instant::now();
    while !condition() {
        if started.elapsed() > CARRIER_TIME {
            return None;
        }
        thread::sleep(Duration::from_millis(10));
    }
    Some(started.elapsed())
}

impl Trial {
    pub(super) fn run(
        builder: Builder,
        mode: XdpMode,
        nics: &[Survey],
        peer: Option<(&Target, &Trust)>,
    ) -> Self {
        let running: Vec<_> = nics.iter().filter(|nic| nic.device.running).collect();
        let started = Instant::now();
        let opened = builder.mode(mode).open();
        let open = started.elapsed();
        let outcome = match opened {
            Ok(nic) => Ok(observe(nic, !running.is_empty(), peer)),
            Err(error) => Err(error.to_string()),
        };
        // Closing may reset the link too, and the next trial should not be charged for that.
        wait_for(|| running.iter().all(|nic| Survey::is_running(&nic.device.name)));
        Self { mode, open, outcome }
    }

    /// Whether AF_XDP took effect, and carried the download if there was one.
    pub(super) fn succeeded(&self) -> bool {
        self.outcome.as_ref().is_ok_and(|opened| {
            opened.datapath != Datapath::Kernel && !matches!(opened.download, Some(Err(_)))
        })
    }

    pub(super) fn to_json(&self) -> Value {
        let opened = self.outcome.as_ref().ok();
        let download = |opened: &Opened| {
            let sample = opened.download.as_ref()?;
            let good = sample.as_ref().ok();
            Some(json!({
                "error": sample.as_ref().err(),
                "bytes": good.map(|sample| sample.bytes),
                "complete": good.is_some_and(|sample| sample.complete),
                "goodput_mbps": good.map(Sample::goodput_mbps),
                "xdp_share": opened.stats.xdp_share(),
            }))
        };
        let counters = |opened: &Opened| -> Map<_, _> {
            let used = opened.stats.metrics().filter(|metric| metric.value != 0);
            used.map(|metric| (metric.name.into(), metric.value.into())).collect()
        };
        json!({
            "mode": self.mode.to_string(),
            "error": self.outcome.as_ref().err(),
            "datapath": opened.map(|opened| opened.datapath.to_string()),
            "kernel_reason": opened.and_then(|opened| opened.kernel_reason.as_ref()),
            "open_ms": milliseconds(self.open),
            "carrier_ms": opened.and_then(|opened| opened.carrier).map(milliseconds),
            "close_ms": opened.map(|opened| milliseconds(opened.close)),
            "download": opened.and_then(download),
            "counters": opened.map(counters),
        })
    }
}

impl fmt::Display for Trial {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:<8} {:<14} ", "tried", self.mode)?;
        let opened = match &self.outcome {
            Ok(opened) => opened,
            Err(error) => return write!(f, "failed in {:.0?}: {error}", self.open),
        };
        write!(f, "{}", opened.datapath)?;
        if let Some(reason) = &opened.kernel_reason {
            write!(f, ", because {reason}")?;
        }
        write!(f, "; opened in {:.0?}, closed in {:.0?}", self.open, opened.close)?;
        match opened.carrier {
            Some(time) => write!(f, ", link up after {} ms", time.as_millis())?,
            None => write!(f, ", link down")?,
        }
        match &opened.download {
            Some(Ok(sample)) => write!(
                f,
                "; {} bytes at {:.1} Mbit/s, {:.1}% of packets on AF_XDP",
                sample.bytes,
                sample.goodput_mbps(),
                100.0 * opened.stats.xdp_share()
            ),
            Some(Err(kind)) => write!(f, "; the download failed: {kind}"),
            None => Ok(()),
        }
    }
}

fn milliseconds(time: Duration) -> f64 {
    time.as_micros() as f64 / 1e3
}

//! The counters of this stack's sockets, and what they say of the paths that datagrams took.

use std::{
    collections::BTreeMap,
    io::{Read, Write},
    net::{SocketAddr, TcpStream},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use quinn_xdp::Stats;
use serde::{Deserialize, Serialize};

use crate::spread::Spread;

/// The share of its datagrams that a contestant may leave to the kernel against its will.
const MOST_FALLBACK_SHARE: f64 = 0.01;
/// GSO takes no more datagrams than this in one call.
const MOST_TRAIN_DATAGRAMS: u64 = 64;
const SCRAPE_TIMEOUT: Duration = Duration::from_secs(60);

/// Counters by name. One that is missing is 0, so another build's counters can be read too.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub(crate) struct Counters(BTreeMap<String, u64>);

impl Counters {
    pub(crate) fn of(stats: &Stats) -> Self {
        let counters = stats.metrics().filter(|metric| !metric.is_gauge);
        Self(counters.map(|metric| (metric.name.to_owned(), metric.value)).collect())
    }

    /// Asks a `qxdp serve` that has this address as its `--metrics`.
    pub(crate) fn scrape(address: SocketAddr) -> Result<Self> {
        let fetch = || {
            let mut stream = TcpStream::connect_timeout(&address, SCRAPE_TIMEOUT)?;
            stream.set_read_timeout(Some(SCRAPE_TIMEOUT))?;
            stream.write_all(b"GET /metrics HTTP/1.0\r\n\r\n")?;
            let mut response = String::new();
            stream.read_to_string(&mut response).map(|_| response)
        };
        Ok(Self::from_metrics(&fetch().context("cannot read the server's metrics")?))
    }

    fn from_metrics(text: &str) -> Self {
        let counter = |line: &str| {
            let (name, value) = line.strip_prefix("qxdp_")?.split_once("_total ")?;
            Some((name.to_owned(), value.parse().ok()?))
        };
        Self(text.lines().filter_map(counter).collect())
    }

    /// The counters that have moved since `start`, and by how much.
    pub(crate) fn since(mut self, start: &Self) -> Self {
        for (name, value) in &mut self.0 {
            *value = value.saturating_sub(start.get(name));
        }
        self.0.retain(|_, value| *value > 0);
        self
    }

    pub(crate) fn get(&self, name: &str) -> u64 {
        self.0.get(name).copied().unwrap_or(0)
    }

    /// `None` if no datagram passed through this stack, as with a baseline.
    pub(crate) fn shares(&self) -> Option<Shares> {
        let by_xdp = self.get("rx_xdp_packets") + self.get("tx_xdp_packets");
        let sent_by_kernel = self.get("tx_kernel_packets");
        let by_kernel = self.get("rx_kernel_packets") + sent_by_kernel;
        let chosen = self.get("tx_chosen_kernel_packets");
        let all = by_xdp + by_kernel;
        // Without rings nothing is chosen, and no counter has the datagrams that joined a train.
        let in_trains = if by_xdp > 0 {
            chosen
        } else {
            sent_by_kernel.min(MOST_TRAIN_DATAGRAMS * self.get("tx_trains"))
        };
        (all > 0).then(|| Shares {
            xdp: by_xdp as f64 / all as f64,
            trains: in_trains as f64 / all as f64,
            fallback: by_kernel.saturating_sub(chosen) as f64 / all as f64,
        })
    }

    /// Fails unless the datagrams of an attached interface took the paths that its mode promises.
    pub(crate) fn check(&self, mode: ModeChoice) -> Result<()> {
        let Shares { xdp, fallback, .. } = self.shares().unwrap_or_default();
        ensure!(
            fallback <= MOST_FALLBACK_SHARE,
            "the run is void: {:.1}% of packets fell back to the kernel",
            100.0 * fallback
        );
        let least_on_xdp = match mode {
            ModeChoice::Auto => f64::MIN_POSITIVE,
            ModeChoice::Named => 1.0 - MOST_FALLBACK_SHARE,
        };
        ensure!(xdp >= least_on_xdp, "the run is void: {:.1}% of packets took AF_XDP", 100.0 * xdp);
        Ok(())
    }
}

/// Who chooses the path of a contestant's datagrams.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum ModeChoice {
    /// The socket does, and may send trains through the kernel.
    Auto,
    /// The contestant has named a mode, which keeps to its rings.
    Named,
}

impl ModeChoice {
    /// Reads the flags of a role or of `qxdp`.
    pub(crate) fn of(flags: &str) -> Self {
        let mut words = flags.split([' ', '=']).skip_while(|&word| word != "--xdp-mode");
        if words.nth(1).is_some_and(|mode| mode != "auto") { Self::Named } else { Self::Auto }
    }
}

/// Parts of all the datagrams that one end sent and received, from 0 to 1.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub(crate) struct Shares {
    pub(crate) xdp: f64,
    /// Sent through the kernel by choice. Without AF_XDP, the most that its trains can have held.
    pub(crate) trains: f64,
    /// Through the kernel, though not by choice.
    pub(crate) fallback: f64,
}

impl Shares {
    /// The median of each share, over the rounds that have any.
    pub(crate) fn median(rounds: impl IntoIterator<Item = Option<Self>>) -> Option<Self> {
        let rounds: Vec<Self> = rounds.into_iter().flatten().collect();
        (!rounds.is_empty()).then(|| Self {
            xdp: Spread::of(&rounds, |shares| shares.xdp).median,
            trains: Spread::of(&rounds, |shares| shares.trains).median,
            fallback: Spread::of(&rounds, |shares| shares.fallback).median,
        })
    }

    /// The cells under "By AF_XDP" and "By trains" in a table, which a baseline leaves empty.
    pub(crate) fn cells(shares: Option<Self>) -> [String; 2] {
        let Some(Self { xdp, trains, .. }) = shares else {
            return Default::default();
        };
        let bound = if xdp == 0.0 && trains > 0.0 { "up to " } else { "" };
        [format!("{:.0}%", 100.0 * xdp), format!("{bound}{:.0}%", 100.0 * trains)]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sent(by_xdp: u64, by_kernel: u64, chosen: u64) -> Counters {
        Counters::from_metrics(&format!(
            "# TYPE qxdp_tx_xdp_packets counter\n\
             qxdp_tx_xdp_packets_total {by_xdp}\n\
             qxdp_tx_kernel_packets_total {by_kernel}\n\
             qxdp_tx_chosen_kernel_packets_total {chosen}\n\
             qxdp_tx_trains_total 10\n\
             qxdp_queues 1\n"
        ))
    }

    #[test]
    fn trains_void_a_named_mode_and_a_fallback_voids_any() {
        let auto = ModeChoice::of("server --stack xdp --xdp-mode auto");
        let named = ModeChoice::of("server --xdp-mode=native --stack xdp");
        let with_trains = sent(100, 900, 895);
        with_trains.check(auto).unwrap();
        assert!(
            with_trains.check(named).unwrap_err().to_string().contains("10.0% of packets took")
        );
        assert!(sent(100, 900, 880).check(auto).unwrap_err().to_string().contains("2.0%"));
        sent(995, 5, 0).check(named).unwrap();
        assert!(Counters::default().check(auto).is_err());
    }

    #[test]
    fn shares_cover_only_the_time_since_the_start() {
        let shares = sent(350, 800, 750).since(&sent(100, 50, 0)).shares();
        assert_eq!(shares, Some(Shares { xdp: 0.25, trains: 0.75, fallback: 0.0 }));
        assert_eq!(Shares::cells(sent(0, 1000, 0).shares()), ["0%", "up to 64%"]);
        assert_eq!(sent(1, 1, 1).since(&sent(1, 1, 1)).shares(), None);
    }
}

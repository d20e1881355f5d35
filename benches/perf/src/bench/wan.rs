//! `qxdp serve` beside gtlsserver, over a matrix of slow, distant and lossy paths.
//!
//! A *case* is a path, a file and a client. Each case has a `Run` for each server in each round.

mod contestant;
mod download;
mod matrix;
mod results;
mod schedule;

use std::time::Instant;

use anyhow::{Context, Result, ensure};
use indicatif::ProgressBar;
use qxdp_lab::{cores, write_random_file};
use serde_json::json;

use super::{options::Options, summary::Report};
use crate::{
    counters::Shares,
    role::usage::idle_seconds,
    site::Site,
    testbed::{Link, Unavailable},
};
use contestant::{Contestant, Files, Run};
pub(super) use matrix::Selection;
use matrix::{Length, SERVERS, file_name};
use results::Case;
use schedule::{Job, run_together};

/// The share of the machine that runs are planned to take. With more, they would wait for cores.
const PLANNED_LOAD: f64 = 0.7;

pub(super) fn run(options: &Options) -> Result<Report> {
    ensure!(!options.hosts.are_real(), Unavailable::on_real_hosts());
    let selection = &options.wan;
    let sizes = selection.file_sizes();
    let site = Site::new(|www| {
        sizes
            .iter()
            .try_for_each(|&size| write_random_file(&www.join(file_name(size)), size as u64))
    })?;
    let files = Files { site: &site, selection };

    // A server dies with the thread that starts it, so this thread starts them all.
    let mut contestants = Vec::new();
    for scenario in selection.scenarios() {
        for client in selection.clients() {
            for (name, server) in SERVERS {
                contestants.push(Contestant::start(name, server, scenario, client, &site)?);
            }
        }
    }
    // A server's first handshake also sets up its crypto library, and finds its neighbour's address.
    let warm_ups = (0..contestants.len()).map(|index| Job { index, round: 0, cores: 0.2 });
    run_together(warm_ups.collect(), capacity()?, |job| contestants[job.index].warm_up(&files))?;

    let mut report = Report::new(options, Link::Wire);
    let mut cases = Vec::new();
    for length in selection.lengths() {
        let meter = LoadMeter::start()?;
        let runs = measure(&contestants, &files, length, length.rounds(options.rounds))?;
        meter.add_to(&mut report, length);
        for (rivals, runs) in contestants.chunks(SERVERS.len()).zip(runs.chunks(SERVERS.len())) {
            let Contestant { scenario, client, .. } = rivals[0];
            cases.push(Case { scenario, length, client, runs: runs.to_vec() });
        }
    }
    for contestant in &contestants {
        if let Some(shares) = contestant.checked_shares()? {
            let [by_xdp, by_trains] = Shares::cells(Some(shares));
            report
                .lines
                .push(format!("{by_xdp} by AF_XDP and {by_trains} by trains, {contestant}"));
            let Contestant { scenario, client, .. } = contestant;
            report.json["shares"][scenario.name][client.to_string()] = json!(shares);
        }
    }
    results::add_to(&mut report, selection, &cases);
    Ok(report)
}

/// Returns each contestant's runs, in the order of the rounds.
fn measure(
    contestants: &[Contestant],
    files: &Files<'_>,
    length: Length,
    rounds: u32,
) -> Result<Vec<Vec<Run>>> {
    // The servers of a case follow each other, so they meet the machine in the same state.
    let mut jobs = Vec::new();
    for round in 0..rounds {
        for first in (0..contestants.len()).step_by(SERVERS.len()) {
            for turn in 0..SERVERS.len() {
                // Another server starts first in each round.
                let index = first + (turn + round as usize) % SERVERS.len();
                jobs.push(Job { index, round, cores: contestants[index].scenario.cores(length) });
            }
        }
    }

    let progress = ProgressBar::new(jobs.len() as u64);
    let finished = run_together(jobs, capacity()?, |job| {
        let contestant = &contestants[job.index];
        let run = contestant.run(files, length, job.round);
        progress.inc(1);
        run.with_context(|| format!("cannot download {contestant}"))
    })?;
    progress.finish_and_clear();

    let mut runs = vec![Vec::new(); contestants.len()];
    for (job, run) in finished {
        runs[job.index].push(run);
    }
    Ok(runs)
}

/// The cores that all the runs at one time may take.
fn capacity() -> Result<f64> {
    Ok(PLANNED_LOAD * cores()?.len() as f64)
}

/// Measures how busy the machine was, with our runs or with anything else.
struct LoadMeter {
    cores: Vec<u16>,
    started: Instant,
    idle_before: f64,
}

impl LoadMeter {
    fn start() -> Result<Self> {
        let cores: Vec<u16> = cores()?.into_iter().map(|core| core as u16).collect();
        Ok(Self { idle_before: idle_seconds(&cores), started: Instant::now(), cores })
    }

    fn add_to(self, report: &mut Report, length: Length) {
        let seconds = self.started.elapsed().as_secs_f64();
        let idle = idle_seconds(&self.cores) - self.idle_before;
        let busy = 1.0 - idle / (seconds * self.cores.len() as f64);
        report.lines.push(format!(
            "The {length} downloads took {seconds:.0} s, and the cores were {:.0}% busy.",
            100.0 * busy
        ));
        report.json["busy_share"][length.to_string()] = busy.into();
    }
}

//! `qxdp serve` beside nginx and ngtcp2's server: the CPU time that the same h2load costs each.

mod contestant;
mod h2load;
pub(super) mod programs;

use std::fs;

use anyhow::{Context, Result};
use qxdp_lab::{random_bytes, write_random_file};
use serde_json::json;

use super::{costs::Costs, options::Options, rounds::in_turns, servers::Server, summary::Report};
use crate::{site::Site, testbed::Link};
use contestant::Contestant;
use h2load::Load;

/// The ratios say how good the first server is.
const SERVERS: [Server; 5] =
    [Server::Xdp, Server::Native, Server::Fallback, Server::Nginx, Server::Ngtcp2];
const SMALL_FILE_BYTES: u64 = 1024;
const LARGE_FILE_BYTES: u64 = 256 << 20;
const MANY_FILES: u64 = 10_000;
/// `--milliseconds` scales the work by these rates, which h2load reaches on one core.
const REQUESTS_A_SECOND: u64 = 40_000;
const HANDSHAKES_A_SECOND: u64 = 400;
/// With more unfinished handshakes than 64, `qxdp serve` would send a Retry.
const CONNECTIONS_IN_A_WAVE: u64 = 50;

/// The prefix of a case that runs at once, where the others wait for their files to age.
const FRESH: &str = "fresh/";

struct Case {
    /// What the names of its results start with.
    prefix: &'static str,
    title: &'static str,
    link: Link,
    load: Load,
}

/// What a benchmark's figures are given in.
struct Units {
    cpu: &'static str,
    rate: &'static str,
    /// Turn the seconds for a request, and the requests in a second, into those units.
    cpu_factor: f64,
    rate_factor: f64,
}

/// A download of a large file.
pub(super) fn peers(options: &Options) -> Result<Report> {
    let site = Site::new(|www| write_random_file(&www.join(file_name(0)), LARGE_FILE_BYTES))?;
    let load = Load {
        files: 1,
        file_bytes: LARGE_FILE_BYTES,
        waves: 1,
        connections: 1,
        requests: options.milliseconds.div_ceil(1000),
        streams: 1,
    };
    let units = Units {
        cpu: "Server CPU, s a GiB",
        rate: "Mbit/s",
        cpu_factor: f64::from(1 << 30) / LARGE_FILE_BYTES as f64,
        rate_factor: 8.0 * LARGE_FILE_BYTES as f64 / 1e6,
    };
    let title = "A file that was just written, on `segmenting`";
    let mut cases = vec![Case { prefix: FRESH, title, link: Link::Segmenting, load }];
    cases.extend(on_both_links(load));
    compare(options, &site, &units, &cases)
}

/// Requests for small files, on one connection.
pub(super) fn files(options: &Options) -> Result<Report> {
    let load = Load {
        files: 1,
        file_bytes: SMALL_FILE_BYTES,
        waves: 1,
        connections: 1,
        requests: REQUESTS_A_SECOND * options.milliseconds / 1000,
        streams: 100,
    };
    let mut cases = Vec::from(on_both_links(load));
    cases.push(Case {
        prefix: "many/",
        title: "10,000 files, on `wire`",
        link: Link::Wire,
        load: Load { files: MANY_FILES, ..load },
    });
    let units = Units {
        cpu: "Server CPU, µs a request",
        rate: "Requests a second",
        cpu_factor: 1e6,
        rate_factor: 1.0,
    };
    compare(options, &small_files(MANY_FILES)?, &units, &cases)
}

/// New connections, each with one request for a small file.
pub(super) fn handshakes(options: &Options) -> Result<Report> {
    let load = Load {
        files: 1,
        file_bytes: SMALL_FILE_BYTES,
        waves: (HANDSHAKES_A_SECOND * options.milliseconds / 1000).div_ceil(CONNECTIONS_IN_A_WAVE),
        connections: CONNECTIONS_IN_A_WAVE,
        requests: CONNECTIONS_IN_A_WAVE,
        streams: 1,
    };
    let units = Units {
        cpu: "Server CPU, µs a connection",
        rate: "Connections a second",
        cpu_factor: 1e6,
        rate_factor: 1.0,
    };
    compare(options, &small_files(1)?, &units, &on_both_links(load))
}

fn on_both_links(load: Load) -> [Case; 2] {
    [
        Case { prefix: "", title: "On `wire`", link: Link::Wire, load },
        Case { prefix: "segmenting/", title: "On `segmenting`", link: Link::Segmenting, load },
    ]
}

fn small_files(count: u64) -> Result<Site> {
    Site::new(|www| {
        (0..count).try_for_each(|file| {
            fs::write(www.join(file_name(file)), random_bytes(SMALL_FILE_BYTES as usize, file))
        })
    })
}

fn file_name(file: u64) -> String {
    format!("{file:04}.bin")
}

fn compare(options: &Options, site: &Site, units: &Units, cases: &[Case]) -> Result<Report> {
    let versions = programs::versions()?;
    let mut report = Report::new(options, Link::Wire);
    report.lines.push(format!("Debian's packages: {versions}"));
    report.json["versions"] = json!(versions);
    let mut costs = Costs::new(report, units.cpu, units.rate);
    let names = SERVERS.map(Server::name);
    for case in cases {
        if case.prefix != FRESH {
            site.wait_until_no_longer_fresh();
        }
        let label = |index: usize| format!("{}{}", case.prefix, names[index]);
        // A server stays for all the rounds, so that no round pays for filling its caches.
        let mut contestants = Vec::new();
        for (index, server) in SERVERS.into_iter().enumerate() {
            let contestant = Contestant::start(options, site, server, case.link, case.load);
            contestants.push(contestant.with_context(|| label(index))?);
        }
        let runs = in_turns(options, SERVERS.len(), |index| {
            let mut cost = contestants[index].measure().with_context(|| label(index))?;
            cost.cpu *= units.cpu_factor;
            cost.rate *= units.rate_factor;
            Ok(cost)
        })?;
        costs.add(case.title, case.prefix, &names, &runs);
    }
    Ok(costs.finish())
}

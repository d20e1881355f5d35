//! The CPU time that `qxdp serve` and other servers spend on a request for a small file.

use std::{fs, path::Path};

use anyhow::{Context, Result, ensure};
use qxdp_lab::{ngtcp2, random_bytes};
use serde::Serialize;
use serde_json::json;

use super::{
    options::Options,
    rounds::in_turns,
    servers::Server,
    summary::{Report, Spread},
};
use crate::{
    site::Site,
    testbed::{Link, TARGET},
};

const FILE_BYTES: u64 = 1024;
const REQUESTS: u64 = 40_000;
const MOST_FILES: u64 = 10_000;
/// An audit asks for every file, and makes at least this many requests.
const LEAST_AUDITED_REQUESTS: u64 = 2000;
/// What goes before a server's name in the results, and how many files the requests go through.
const CASES: [(&str, u64); 2] = [("", 1), ("many/", MOST_FILES)];
/// The ratios say how good the first server is.
const SERVERS: [Server; 4] =
    [Server::XdpBlocking, Server::Fallback, Server::GTLSSERVER, Server::Tquic];

#[derive(Serialize)]
struct Run {
    cpu_us_per_request: f64,
    thread_us_per_request: f64,
    requests_per_second: f64,
    packets_per_request: f64,
}

pub(super) fn run(options: &Options) -> Result<Report> {
    let site = Site::new(|www| {
        (0..MOST_FILES).try_for_each(|file| fs::write(www.join(name(file)), contents(file)))
    })?;
    let pairs: Vec<_> =
        CASES.iter().flat_map(|&(_, files)| SERVERS.map(|server| (server, files))).collect();
    for &(server, files) in &pairs {
        audit(options, &site, server, files).context(server.name())?;
    }
    let runs = in_turns(options, pairs.len(), |index| {
        let (server, files) = pairs[index];
        measure(options, &site, server, files).context(server.name())
    })?;

    let mut report = Report::new(options, Link::Wire);
    report.json["unit"] = json!("us of server CPU a request");
    let cpu = |run: &Run| run.cpu_us_per_request;
    let threads = |run: &Run| run.thread_us_per_request;
    for ((prefix, files), by_server) in CASES.iter().zip(runs.chunks(SERVERS.len())) {
        report.lines.push(format!("{REQUESTS} requests for {files} of the files:"));
        for (server, runs) in SERVERS.iter().zip(by_server) {
            let label = format!("{prefix}{}", server.name());
            let value = Spread::of(runs, cpu);
            let mut line = format!(
                "  {:<11} {value:.1} us a request, {:.1} in its threads, at {:.0} requests/s",
                server.name(),
                Spread::of(runs, threads).median,
                Spread::of(runs, |run| run.requests_per_second).median
            );
            if *server != SERVERS[0] {
                let ratio = Spread::of_ratios(runs, &by_server[0], cpu);
                line += &format!("; qxdp is {ratio} times as good");
                report.add_ratio(&label, ratio);
                report.json["thread_ratios"][&label] =
                    json!(Spread::of_ratios(runs, &by_server[0], threads).median);
            }
            report.lines.push(line);
            report.json["results"][&label] = json!({ "value": value, "runs": runs });
        }
    }
    Ok(report)
}

/// Checks each response of a run that is not timed, since logging and saving slow the client.
fn audit(options: &Options, site: &Site, server: Server, files: u64) -> Result<()> {
    let copies = tempfile::tempdir()?;
    let requests = files.max(LEAST_AUDITED_REQUESTS);
    let serving = server.start(options, site)?;
    let mut client =
        serving.gtlsclient(&format!("{} -n {requests}", ngtcp2::LOGGING_CLIENT_FLAGS))?;
    let served = serving.serve(client.args(urls(files)).arg("--download").arg(copies.path()))?;
    ngtcp2::check_responses(&served.client.stderr, requests, FILE_BYTES)?;
    check_copies(copies.path(), files)
}

fn check_copies(folder: &Path, files: u64) -> Result<()> {
    for file in 0..files {
        let is_whole = fs::read(folder.join(name(file))).is_ok_and(|copy| copy == contents(file));
        ensure!(is_whole, "the run is void: {} did not arrive as it is on disk", name(file));
    }
    Ok(())
}

fn measure(options: &Options, site: &Site, server: Server, files: u64) -> Result<Run> {
    let serving = server.start(options, site)?;
    let mut client =
        serving.gtlsclient(&format!("{} -n {REQUESTS}", ngtcp2::QUIET_CLIENT_FLAGS))?;
    let served = serving.serve(client.args(urls(files)))?;
    served.check_quiet_run(REQUESTS * FILE_BYTES)?;
    let requests = REQUESTS as f64;
    Ok(Run {
        cpu_us_per_request: 1e6 * served.core_seconds / requests,
        thread_us_per_request: 1e6 * served.thread_seconds / requests,
        requests_per_second: requests / served.seconds,
        packets_per_request: served.sent_packets as f64 / requests,
    })
}

fn urls(files: u64) -> impl Iterator<Item = String> {
    (0..files).map(|file| format!("https://{TARGET}/{}", name(file)))
}

fn name(file: u64) -> String {
    format!("{file:04}.bin")
}

fn contents(file: u64) -> Vec<u8> {
    random_bytes(FILE_BYTES as usize, file)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_missing_short_or_swapped_file_voids_the_run() {
        let copies = tempfile::tempdir().unwrap();
        let save = |file, bytes: &[u8]| fs::write(copies.path().join(name(file)), bytes).unwrap();
        save(0, &contents(0));
        assert!(check_copies(copies.path(), 2).is_err());
        for wrong in [&contents(1)[..1023], &contents(0)] {
            save(1, wrong);
            assert!(check_copies(copies.path(), 2).unwrap_err().to_string().contains("0001.bin"));
        }
        save(1, &contents(1));
        check_copies(copies.path(), 2).unwrap();
    }
}

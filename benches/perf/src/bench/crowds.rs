//! What crowds of clients cost `qxdp serve`: clients that all fetch at once, and that read nothing.

use std::{thread, time::Duration};

use anyhow::{Context, Result, ensure};
use qxdp_lab::{Process, Relay, write_random_file};
use serde::Serialize;
use serde_json::{Value, json};

use super::{
    options::Options,
    rounds::in_turns,
    servers::Server,
    summary::{Report, Spread},
};
use crate::{
    role::outcome::Outcome,
    site::Site,
    testbed::{End, Link, TARGET, Testbed, qxdp},
};

const MIB: u64 = 1 << 20;
/// How long after its clients have gone the server's memory is read again.
const RECOVERY_TIME: Duration = Duration::from_secs(15);
/// The ordinary client of `stalls` is this far away.
const ROUND_TRIP: Duration = Duration::from_millis(50);
/// The ordinary client's downloads in a row, which together give one goodput.
const DOWNLOADS: usize = 5;
const STALLED_CROWDS: [Crowd; 4] = [
    Crowd { label: "21", connections: 21, flags: "" },
    Crowd { label: "1000", connections: 1000, flags: "" },
    Crowd { label: "1000 that return", connections: 1000, flags: "--return-after 5" },
    Crowd { label: "10000", connections: 10_000, flags: "" },
];

struct Crowd {
    label: &'static str,
    connections: u16,
    /// Further flags for the `stall` role.
    flags: &'static str,
}

#[derive(Serialize)]
struct StallRun {
    alone_mbps: f64,
    /// The goodput while the server still works through the crowd's requests.
    rush_mbps: f64,
    crowded_mbps: f64,
    peak_resident_mib: f64,
    /// The crowd's connections that are open at the end.
    open: f64,
    cut_off: f64,
}

/// The server's memory before, while and after each of many clients fetches 1 MiB.
pub(super) fn clients(options: &Options) -> Result<Report> {
    let site = Site::new(|www| write_random_file(&www.join("file"), MIB))?;
    let mut report = Report::default();
    for count in [1, 100, 1000] {
        let testbed = options.testbed(Link::Wire)?;
        let mut server = Server::Xdp.spawn(&testbed.lab()?.server, None, &site)?;
        let idle = resident_mib(&server);
        let line = format!(
            "client --stack kernel --path /file --once --own-sockets --connections {count} \
             --milliseconds 120000"
        );
        let mut client = testbed.start(End::Client, &line)?;
        client.go()?;
        client.read::<Value>()?;
        let outcome: Outcome = client.read()?;

        let finished = outcome.bytes.iter().filter(|&&bytes| bytes == MIB).count();
        let seconds = outcome.usage.seconds;
        let peak = peak_resident_mib(&mut server);
        thread::sleep(RECOVERY_TIME);
        let after = resident_mib(&server);
        report.lines.push(format!(
            "{count:>4} clients: {finished} finished in {seconds:.2} s. The server had {idle:.0} MiB \
             before, {peak:.0} at its peak and {after:.0} afterwards"
        ));
        report.json["results"][count.to_string()] = json!({
            "finished": finished,
            "seconds": seconds,
            "idle_resident_mib": idle,
            "peak_resident_mib": peak,
            "later_resident_mib": after,
        });
    }
    Ok(report)
}

/// An ordinary client's goodput, alone and beside a crowd that reads nothing.
pub(super) fn stalls(options: &Options) -> Result<Report> {
    let site = Site::new(|www| write_random_file(&www.join("file"), 12 * MIB))?;
    let runs = in_turns(options, STALLED_CROWDS.len(), |index| {
        measure_stall(options, &site, &STALLED_CROWDS[index])
    })?;

    let mut report = Report::new(options, Link::Wire);
    for (Crowd { label, .. }, runs) in STALLED_CROWDS.iter().zip(&runs) {
        let kept = Spread::of(runs, |run| run.crowded_mbps / run.alone_mbps);
        let kept_in_rush = Spread::of(runs, |run| run.rush_mbps / run.alone_mbps);
        let alone = Spread::of(runs, |run| run.alone_mbps).median;
        let peak = Spread::of(runs, |run| run.peak_resident_mib);
        let open = Spread::of(runs, |run| run.open).median;
        let cut_off = Spread::of(runs, |run| run.cut_off).median;
        report.lines.push(format!(
            "{label:<16} keeps {kept} of {alone:.0} Mbit/s, and {kept_in_rush} in the rush; the \
             server peaked at {peak:.0} MiB; {open:.0} stayed and {cut_off:.0} were cut off"
        ));
        report.add_ratio(label, kept);
        report.json["results"][label] = json!(runs);
    }
    Ok(report)
}

fn measure_stall(options: &Options, site: &Site, crowd: &Crowd) -> Result<StallRun> {
    let Crowd { connections, flags, .. } = crowd;
    let testbed = options.testbed(Link::Wire)?;
    let core = testbed.cores[End::Server as usize];
    let mut server = Server::Xdp.spawn(&testbed.lab()?.server, Some(core), site)?;
    testbed.pin_interrupts()?;

    let alone_mbps = ordinary_goodput(&testbed)?;
    // The role is ready once the last of its connections has asked, so the rush starts here.
    let line = format!("stall --stack kernel --connections {connections} {flags}");
    let mut stallers = testbed.start(End::Client, &line)?;
    let rush_mbps = ordinary_goodput(&testbed)?;
    let crowded_mbps = ordinary_goodput(&testbed)?;

    stallers.go()?;
    let counts: Value = stallers.read()?;
    let open = counts["open"].as_f64().context("the crowd gave no count")?;
    let cut_off = counts["cut_off"].as_f64().context("the crowd gave no count")?;
    ensure!(
        open + cut_off >= 0.99 * f64::from(*connections),
        "the run is void: only {counts} of the crowd connected"
    );
    let peak_resident_mib = peak_resident_mib(&mut server);
    Ok(StallRun { alone_mbps, rush_mbps, crowded_mbps, peak_resident_mib, open, cut_off })
}

/// The goodput of new connections, from each request to its last byte, in Mbit/s.
fn ordinary_goodput(testbed: &Testbed<'_>) -> Result<f64> {
    let client = &testbed.lab()?.client;
    let relay = client.within(|| Relay::start(TARGET, ROUND_TRIP, 1e9))?;
    let line =
        format!("get -k --json --reconnect --repeat {DOWNLOADS} https://{}/file", relay.address);
    let mut get = client.pinned_command(testbed.cores[End::Client as usize], qxdp()?);
    let finished = Process::run(get.args(line.split(' ')));
    let report: Value = serde_json::from_str(&finished.stdout).unwrap_or_default();
    report["goodput_mbps"]
        .as_f64()
        .with_context(|| format!("the ordinary client failed: {}", finished.stderr))
}

fn peak_resident_mib(server: &mut Process) -> f64 {
    server.peak_resident() as f64 / MIB as f64
}

fn resident_mib(server: &Process) -> f64 {
    server.resident() as f64 / MIB as f64
}

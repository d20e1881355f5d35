//! An ordinary client of `qxdp serve`, alone and beside a crowd that reads nothing.

use std::{path::Path, time::Duration};

use anyhow::{Context, Result, ensure};
use qxdp_lab::{Process, Relay};
use serde::Serialize;
use serde_json::{Value, json};

use super::{
    options::Options,
    rounds::in_turns,
    summary::{Report, Spread},
};
use crate::testbed::{End, Link, TARGET, Testbed, qxdp};

const FILE_BYTES: u64 = 12 << 20;
const ROUND_TRIP: Duration = Duration::from_millis(50);
/// Each crowd's connections, and the seconds after which one that is cut off comes back.
const CROWDS: [(u16, Option<u64>); 4] = [(21, None), (1000, None), (1000, Some(5)), (10_000, None)];
/// Downloads in a row. One such run starts as the last of the crowd asks, and the next follows it.
const DOWNLOADS: usize = 5;

#[derive(Serialize)]
struct Run {
    alone_mbps: f64,
    /// While the server still works through the crowd's requests.
    rush_mbps: f64,
    crowded_mbps: f64,
    peak_resident_mib: f64,
    /// Connections of the crowd, at the end.
    open: f64,
    cut_off: f64,
}

pub(super) fn run(options: &Options) -> Result<Report> {
    let folder = tempfile::tempdir()?;
    qxdp_lab::write_random_file(&folder.path().join("file"), FILE_BYTES)?;
    let runs =
        in_turns(options, CROWDS.len(), |index| measure(options, folder.path(), CROWDS[index]))?;

    let mut report = Report::new(options, Link::Wire);
    for ((connections, return_after), runs) in CROWDS.into_iter().zip(runs) {
        let label =
            format!("{connections}{}", if return_after.is_some() { " that return" } else { "" });
        let kept = Spread::of(&runs, |run| run.crowded_mbps / run.alone_mbps);
        let median = |value: fn(&Run) -> f64| Spread::of(&runs, value).median;
        report.lines.push(format!(
            "{label:<16} keeps {kept} of {:.0} Mbit/s, and {} in the rush; the server peaked at {:.0} MiB; {:.0} stayed and {:.0} were cut off",
            median(|run| run.alone_mbps),
            Spread::of(&runs, |run| run.rush_mbps / run.alone_mbps),
            Spread::of(&runs, |run| run.peak_resident_mib),
            median(|run| run.open),
            median(|run| run.cut_off),
        ));
        report.add_ratio(&label, kept);
        report.json["results"][&label] = json!(runs);
    }
    Ok(report)
}

fn measure(
    options: &Options,
    folder: &Path,
    (connections, return_after): (u16, Option<u64>),
) -> Result<Run> {
    let testbed = options.testbed(Link::Wire)?;
    let mut serve = testbed.lab()?.server.pinned_command(testbed.cores[0], qxdp()?);
    serve.arg("serve").arg(folder).args(["--listen", &TARGET.to_string(), "--interface", "eth0"]);
    let mut server = Process::spawn(&mut serve);
    server.wait_for("through AF_XDP");
    testbed.pin_interrupts()?;

    let alone_mbps = goodput(&testbed)?;
    let returning =
        return_after.map(|seconds| format!("--return-after {seconds}")).unwrap_or_default();
    let (mut crowd, _) = testbed.start(
        End::Client,
        &format!("stall --stack kernel --connections {connections} {returning}"),
    )?;
    let rush_mbps = goodput(&testbed)?;
    let crowded_mbps = goodput(&testbed)?;
    crowd.go()?;
    let tally: Value = crowd.read()?;
    let count = |name: &str| tally[name].as_f64().context("the crowd gave no count");
    let (open, cut_off) = (count("open")?, count("cut_off")?);
    ensure!(
        open + cut_off >= 0.99 * f64::from(connections),
        "the run is void: only {tally} of the crowd connected"
    );
    let peak_resident_mib = server.peak_resident() as f64 / f64::from(1 << 20);
    Ok(Run { alone_mbps, rush_mbps, crowded_mbps, peak_resident_mib, open, cut_off })
}

/// Of new connections, from each request to its last byte.
fn goodput(testbed: &Testbed<'_>) -> Result<f64> {
    let client = &testbed.lab()?.client;
    let relay = client.within(|| Relay::start(TARGET, ROUND_TRIP, 1e9))?;
    let mut get = client.pinned_command(testbed.cores[1], qxdp()?);
    get.args([
        "get",
        "-k",
        "--json",
        "--reconnect",
        "--repeat",
        &DOWNLOADS.to_string(),
        &format!("https://{}/file", relay.address),
    ]);
    let finished = Process::run(&mut get);
    let report: Value = serde_json::from_str(&finished.stdout).unwrap_or_default();
    report["goodput_mbps"]
        .as_f64()
        .with_context(|| format!("the ordinary client failed: {}", finished.stderr))
}

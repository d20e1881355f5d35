//! One worker against two, on a device with several queues.

use anyhow::Result;
use serde_json::json;

use super::{
    options::Options,
    rounds::in_turns,
    summary::{Report, Spread},
};
use crate::testbed::{End, Link, Run, Testbed};

const QUEUES: u32 = 4;
const CLIENTS: u32 = 64;

pub(super) fn run(options: &Options) -> Result<Report> {
    let mut report = Report::new(options, Link::Wire);
    report.json["queues"] = json!(QUEUES);
    report.json["clients"] = json!(CLIENTS);
    for (name, size, figure) in [
        ("goodput_mbps", "1T", Run::goodput_mbps as fn(&Run) -> f64),
        ("requests_per_second", "1K", Run::requests_per_second),
    ] {
        let runs = in_turns(options, 2, |index| measure(options, size, index == 1))?;
        for (workers, runs) in (1..).zip(&runs) {
            let value = Spread::of(runs, figure);
            let server = Spread::of(runs, |run| run.server.process_share()).median;
            let client = Spread::of(runs, |run| run.client.usage.process_share()).median;
            report.lines.push(format!(
                "{name}, {workers} worker(s): {value:.0}; the server used {server:.2} cores and \
                 the client {client:.2}"
            ));
            report.json[name][format!("{workers}")] = json!({
                "value": value,
                "server_cores": server,
                "client_cores": client,
                "runs": runs,
            });
        }
        let ratio = Spread::of_ratios(&runs[1], &runs[0], figure);
        report.lines.push(format!("{name}, two against one: {ratio}"));
        report.add_ratio(name, ratio);
    }
    Ok(report)
}

fn measure(options: &Options, size: &str, has_second_worker: bool) -> Result<Run> {
    let testbed = Testbed::new(&options.hosts, Link::Wire, QUEUES)?;
    // The queues and the cores of real hosts are not known.
    testbed.lab()?;
    let mut server = String::from("server --stack xdp");
    if has_second_worker {
        server += &format!(" --workers 2 --cores {}", testbed.cores[End::Client as usize]);
    }
    // Kernel sockets spread over veth's queues by port. AF_XDP would use only one queue.
    let client = format!(
        "client --stack kernel --path /synthetic/{size} --connections {CLIENTS} --own-sockets \
         --milliseconds {}",
        options.milliseconds
    );
    testbed.measure(&server, &client)
}

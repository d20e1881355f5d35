//! How evenly a server divides its sending between many downloads.

use anyhow::Result;
use serde_json::json;

use super::{
    options::Options,
    rounds::in_turns,
    summary::{Report, Spread},
};
use crate::testbed::{Link, Run};

const CONNECTIONS: usize = 1000;
const CAP: &str = "--max-rate 200000000";
/// A name, the stack of both ends, and the server's cap.
const CASES: [(&str, &str, &str); 5] = [
    ("xdp-capped", "xdp", CAP),
    ("xdp", "xdp", ""),
    ("fallback-capped", "fallback", CAP),
    ("fallback", "fallback", ""),
    ("kernel", "kernel", ""),
];

pub(super) fn run(options: &Options) -> Result<Report> {
    // Under the cap a connection gets 17 packets a second, and quinn sends up to 10 at a time. So
    // even a fair server looks unfair over one second.
    let (warm_up, window) = (3 * options.milliseconds, 10 * options.milliseconds);
    let sockets = if options.own_sockets { "--own-sockets" } else { "" };
    let usual = CASES.map(|(name, stack, cap)| (name, format!("--stack {stack}"), cap));
    let chosen: Vec<_> =
        options.contestant.iter().map(|flags| (&flags[..], flags.clone(), "")).collect();
    let cases = if chosen.is_empty() { &usual[..] } else { &chosen };
    let runs = in_turns(options, cases.len(), |index| {
        let (_, flags, cap) = &cases[index];
        let client = format!(
            "client {flags} --path /synthetic/1T --connections {CONNECTIONS} {sockets} \
             --count-failures --warm-up {warm_up} --milliseconds {window}"
        );
        options.testbed(Link::Wire)?.measure(&format!("server {flags} {cap}"), &client)
    })?;

    let mut report = Report::new(options, Link::Wire);
    report.json["connections"] = json!(CONNECTIONS);
    report.json["own_sockets"] = json!(options.own_sockets);
    for ((name, ..), runs) in cases.iter().zip(&runs) {
        let [jain, goodput, failed, starved, server, client] = [
            Run::jain_index as fn(&Run) -> f64,
            Run::goodput_mbps,
            |run| run.client.failed as f64,
            |run| run.client.bytes.iter().filter(|&&bytes| bytes == 0).count() as f64,
            |run| run.server.core_share(),
            |run| run.client.usage.core_share(),
        ]
        .map(|value| Spread::of(runs, value));
        report.lines.push(format!(
            "{name:<16} Jain index {jain:.3} at {goodput:.0} Mbit/s; {failed:.0} failed and {starved:.0} got no byte; \
             the server used {:.2} of a core and the client {:.2}",
            server.median, client.median
        ));
        report.json["results"][name] = json!({
            "jain_index": jain,
            "goodput_mbps": goodput,
            "failed": failed,
            "without_a_byte": starved,
            "server_core_share": server,
            "client_core_share": client,
        });
        report.json["runs"][name] = json!(runs);
    }
    Ok(report)
}

//! What receiving costs, with the interrupts on the application's core and on another.

use anyhow::Result;
use serde_json::json;

use super::{
    chart::Chart,
    options::Options,
    rounds::in_turns,
    summary::{Report, Spread},
};
use crate::{
    testbed::{End, Link, Run},
    work,
};

const MODES: [(&str, &str); 3] = [
    ("generic", "--stack xdp --xdp-mode generic"),
    ("native", "--stack xdp --xdp-mode native"),
    ("kernel", "--stack kernel"),
];
const SAME_CORE: &str = "same core";
const OTHER_CORE: &str = "other core";

pub(super) fn run(options: &Options) -> Result<Report> {
    let cases = MODES.map(|(mode, flags)| [(mode, flags, SAME_CORE), (mode, flags, OTHER_CORE)]);
    let cases = cases.as_flattened();
    let runs = in_turns(options, cases.len(), |index| {
        let (_, flags, place) = cases[index];
        let mut testbed = options.testbed(Link::Wire)?;
        // The interrupts of real hosts are never moved.
        testbed.lab()?;
        if place == OTHER_CORE {
            testbed.napi_cores = other_cores(testbed.cores);
        }
        work::BULK.run(&testbed, flags, options.milliseconds)
    })?;

    let mut report = Report::new(options, Link::Wire);
    let mut goodputs = Vec::new();
    let mut percents = Vec::new();
    for ((mode, _, place), runs) in cases.iter().zip(&runs) {
        let label = format!("{mode}, {place}");
        let goodput = Spread::of(runs, Run::goodput_mbps);
        let percent = Spread::of(runs, |run| {
            100.0 * run.napi_shares.unwrap_or_default()[End::Client as usize]
        });
        report.lines.push(format!(
            "{label:<20} {goodput:.0} Mbit/s; \
             the receiver's interrupts took {percent:.0}% of a core"
        ));
        report.json["results"][&label] =
            json!({ "value": goodput, "interrupt_percent": percent, "runs": runs });
        goodputs.push((label.clone(), goodput));
        percents.push((label, percent));
    }
    report.charts.push(Chart::bars("Goodput by where interrupts run, Mbit/s", goodputs));
    report.charts.push(Chart::bars("The receiver's interrupt work, % of a core", percents));
    Ok(report)
}

/// Two spare cores. Without any, each end's interrupts go to the other end's core.
fn other_cores([server, client]: [usize; 2]) -> [usize; 2] {
    let mut spare = (1..client).filter(|&core| core != server);
    match (spare.next(), spare.next()) {
        (Some(first), Some(second)) => [first, second],
        _ => [client, server],
    }
}

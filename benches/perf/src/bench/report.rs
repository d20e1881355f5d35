//! The standard set of benchmarks, as JSON and as one page with plots.

use std::{fs, time::Instant};

use anyhow::{Context, Result};
use clap::ValueEnum;
use serde_json::json;

use super::{
    options::{Name, Options},
    summary::Report,
};
use crate::testbed::Link;

/// Each benchmark, with the most rounds that it gets, so that the whole takes under 15 minutes.
const STANDARD: [(Name, u32); 18] = [
    (Name::Noise, 7),
    (Name::Bulk, 7),
    (Name::BulkVeth, 7),
    (Name::Requests, 7),
    (Name::Latency, 7),
    (Name::LatencySpin, 7),
    (Name::Udp, 7),
    (Name::Matrix, 1),
    (Name::Batch, 3),
    (Name::Ring, 3),
    (Name::Checksum, 3),
    (Name::Spin, 3),
    (Name::Acks, 3),
    (Name::Interrupts, 3),
    (Name::Profile, 1),
    (Name::Load, 1),
    (Name::Connections, 1),
    (Name::Tune, 1),
];

const HEAD: &str = "<!doctype html>\n<html lang=\"en\">\n<meta charset=\"utf-8\">\n\
    <meta name=\"viewport\" content=\"width=device-width\">\n<title>quinn-xdp report</title>\n\
    <style>body{font:16px/1.4 sans-serif;max-width:1460px;margin:auto;padding:0 16px;color:#111;background:#fff}\
    svg{max-width:100%;height:auto;vertical-align:top}pre{overflow-x:auto;background:#f4f4f4;padding:8px}\
    h2{border-top:1px solid #ccc;padding-top:16px}</style>\n<h1>quinn-xdp report</h1>\n";

pub(super) fn run(options: &Options, measure: fn(&Options) -> Result<Report>) -> Result<Report> {
    let (folder, started) = (&options.output, Instant::now());
    let write = |name: &str, contents: &str| {
        fs::write(folder.join(name), contents)
            .with_context(|| format!("cannot write {name} in {folder:?}"))
    };
    fs::create_dir_all(folder)
        .with_context(|| format!("cannot create {folder:?}: change --output"))?;
    let mut page = format!(
        "{HEAD}<p>Linux {}. A figure is the median of its rounds, with their range in brackets or as a black line. \
         <b>A ratio means little unless it lies outside the range of <code>noise</code>.</b>\n",
        escape(&rustix::system::uname().release().to_string_lossy())
    );
    let (mut all, mut failed) = (json!({}), Vec::new());
    for (index, (name, rounds)) in STANDARD.into_iter().enumerate() {
        let (label, rounds) = (name.label(), options.rounds.min(rounds));
        eprintln!("[{}/{}] {label}, after {:.0?}", index + 1, STANDARD.len(), started.elapsed());
        // One failure must not cost the other results.
        let report =
            measure(&Options { name, rounds, ..options.clone() }).unwrap_or_else(|error| {
                failed.push(label.clone());
                Report::instead("failed", &format!("{error:#}"))
            });
        let about = name
            .to_possible_value()
            .and_then(|value| Some(value.get_help()?.to_string()))
            .unwrap_or_default();
        page += &format!(
            "<h2>{label}</h2>\n<p>{}. <code>cargo xtask bench {label} --rounds {rounds}</code></p>\n",
            escape(&about)
        );
        for (number, chart) in report.charts.iter().enumerate() {
            let svg = chart.svg()?;
            write(&format!("{label}-{}.svg", number + 1), &svg)?;
            page += &svg;
        }
        page += &format!("<pre>{}</pre>\n", escape(&report.lines.join("\n")));
        all[label] = report.json;
        write("report.html", &page)?;
        write("report.json", &all.to_string())?;
    }
    anyhow::ensure!(
        failed.is_empty(),
        "{} failed; {folder:?} has the reasons and the other results",
        failed.join(" and ")
    );
    let mut report = Report::new(options, Link::Wire);
    report.lines.push(format!(
        "wrote report.html and report.json in {} after {:.0?}",
        folder.display(),
        started.elapsed()
    ));
    report.json["benchmarks"] = all;
    Ok(report)
}

fn escape(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")
}

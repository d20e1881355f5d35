//! The standard set of benchmarks, as JSON and as one page with plots.

use std::{fs, time::Instant};

use anyhow::{Context, Result, ensure};
use serde_json::json;

use super::{
    kernel_release, measure,
    options::{Name, Options},
    summary::Report,
};
use crate::testbed::Link;

/// Each benchmark, with the most rounds that it gets, so that the whole takes under 15 minutes.
const STANDARD: [(Name, u32); 15] = [
    (Name::Noise, 7),
    (Name::Bulk, 7),
    (Name::BulkVeth, 7),
    (Name::Requests, 7),
    (Name::Latency, 7),
    (Name::LatencySpin, 7),
    (Name::Udp, 7),
    (Name::Batch, 3),
    (Name::Ring, 3),
    (Name::Checksum, 3),
    (Name::Spin, 3),
    (Name::Acks, 3),
    (Name::Interrupts, 3),
    (Name::Profile, 1),
    (Name::Load, 1),
];

const HEAD: &str = r#"<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width">
<title>quinn-xdp report</title>
<style>
body { font: 16px/1.4 sans-serif; max-width: 1460px; margin: auto; padding: 0 16px; color: #111; background: #fff }
svg { max-width: 100%; height: auto; vertical-align: top }
pre { overflow-x: auto; background: #f4f4f4; padding: 8px }
h2 { border-top: 1px solid #ccc; padding-top: 16px }
</style>
<h1>quinn-xdp report</h1>
<p>A figure is the median of its rounds, with their range in brackets or as a black line.
<b>A ratio means little unless it lies outside the range of <code>noise</code>.</b>
"#;

pub(super) fn run(options: &Options) -> Result<Report> {
    let folder = &options.output;
    fs::create_dir_all(folder)
        .with_context(|| format!("cannot create {folder:?}: change --output"))?;
    let write = |name: &str, contents: &str| {
        fs::write(folder.join(name), contents)
            .with_context(|| format!("cannot write {name} in {folder:?}"))
    };

    let started = Instant::now();
    let mut page = format!("{HEAD}<p>Linux {}.\n", escape(&kernel_release()));
    let mut benchmarks = json!({});
    let mut failed = Vec::new();
    for (index, (name, most_rounds)) in STANDARD.into_iter().enumerate() {
        let label = name.label();
        let rounds = options.rounds.min(most_rounds);
        eprintln!("[{}/{}] {label}, after {:.0?}", index + 1, STANDARD.len(), started.elapsed());
        let report = match measure(&Options { name, rounds, ..options.clone() }) {
            Ok(report) => report,
            // One failure must not cost the other results.
            Err(error) => {
                failed.push(label.clone());
                Report::without_results("failed", &format!("{error:#}"))
            }
        };

        page += &format!("<h2>{label}</h2>\n<p>{}.\n", escape(&name.about()));
        page += &format!("<code>cargo xtask bench {label} --rounds {rounds}</code></p>\n");
        for (number, chart) in (1..).zip(&report.charts) {
            let svg = chart.svg()?;
            write(&format!("{label}-{number}.svg"), &svg)?;
            page += &svg;
        }
        page += &format!("<pre>{}</pre>\n", escape(&report.lines.join("\n")));
        benchmarks[label] = report.json;
        // The files are rewritten each time, so that an interrupted run leaves what it has.
        write("report.html", &page)?;
        write("report.json", &benchmarks.to_string())?;
    }
    ensure!(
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
    report.json["benchmarks"] = benchmarks;
    Ok(report)
}

fn escape(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")
}

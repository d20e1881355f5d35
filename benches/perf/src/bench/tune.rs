//! Sweeps the settings that bear on latency, groups the results, and recommends flags.

use anyhow::{Context, Result};
use serde_json::json;

use super::{
    options::Options,
    rounds::{available, in_turns},
    summary::{Report, Spread},
};
use crate::{
    chart::{Chart, Shape},
    role::outcome::Latency,
    testbed::Link,
};

const GROUPS: usize = 3;
/// For each setting, its values: as flags of `qxdp`, and as flags of a role.
const SETTINGS: [&[(&str, &str)]; 4] = [
    &[
        ("--wait block", "--spin-time 0"),
        ("--wait adaptive", ""),
        ("--wait spin", "--spin"),
        (BUSY_POLL, "--busy-poll"),
    ],
    &[(NEED_WAKEUP, ""), ("--no-need-wakeup", "--no-need-wakeup")],
    &[
        ("--xdp-mode generic", "--xdp-mode generic"),
        ("--xdp-mode native", "--xdp-mode native"),
        ("--xdp-mode zero-copy", "--xdp-mode zero-copy"),
    ],
    &[("--batch-size 1", "--batch-size 1"), ("--batch-size 64", "--batch-size 64")],
];
const BUSY_POLL: &str = "--wait busy-poll";
/// The default, which has no flag.
const NEED_WAKEUP: &str = "(need-wakeup)";

/// The mean, the deviation and the quartiles.
type Features = [f64; 5];

pub(super) fn run(options: &Options) -> Result<Report> {
    let extend = |cases: Vec<Vec<_>>, values: &&[(&'static str, &'static str)]| {
        cases
            .iter()
            .flat_map(|case| values.iter().map(|value| [case, &[*value][..]].concat()))
            .collect()
    };
    let cases = SETTINGS.iter().fold(vec![Vec::new()], extend);
    let runs = in_turns(options, cases.len(), |index| {
        let flags = cases[index]
            .iter()
            .fold("--stack xdp".to_owned(), |flags, (_, flag)| format!("{flags} {flag}"));
        let client =
            format!("client {flags} --path /synthetic/64 --milliseconds {}", options.milliseconds);
        let run =
            available(options.testbed(Link::Veth)?.measure(&format!("server {flags}"), &client))?;
        let answered = run.ok().filter(|run| run.client.requests > 0);
        Ok(answered.filter(|run| cases[index][0].0 != BUSY_POLL || run.server.wait == "busy-poll"))
    })?;

    let mut measured: Vec<(Vec<&str>, Features)> = Vec::new();
    for (case, runs) in cases.iter().zip(&runs) {
        if let Some(runs) = runs.iter().map(Option::as_ref).collect::<Option<Vec<_>>>() {
            let features = |Latency { mean_us, deviation_us, p25_us, p50_us, p75_us, .. }| {
                [mean_us, deviation_us, p25_us, p50_us, p75_us]
            };
            let median =
                |feature| Spread::of(&runs, |run| features(run.client.latency)[feature]).median;
            measured
                .push((case.iter().map(|(name, _)| *name).collect(), std::array::from_fn(median)));
        }
    }
    measured.sort_by(|a, b| a.1[0].total_cmp(&b.1[0]));
    let best = measured.first().context("no setting works on this link")?;
    let recommended =
        best.0.iter().copied().filter(|name| *name != NEED_WAKEUP).collect::<Vec<_>>().join(" ");
    let assigned = k_means(&measured.iter().map(|(_, features)| *features).collect::<Vec<_>>());

    let (mut report, mut bars, mut groups) =
        (Report::new(options, Link::Veth), Vec::new(), Vec::new());
    for group in 0..GROUPS {
        let members: Vec<_> = measured
            .iter()
            .zip(&assigned)
            .filter(|(_, assigned)| **assigned == group)
            .map(|(case, _)| case)
            .collect();
        let Some((first, _)) = members.first() else { continue };
        let shared: Vec<_> = first
            .iter()
            .copied()
            .filter(|name| members.iter().all(|(names, _)| names.contains(name)))
            .collect();
        let (mean, label) = (
            Spread::of(&members, |(_, features)| features[0]),
            format!("group {}", groups.len() + 1),
        );
        let common = if shared.is_empty() { "no setting".into() } else { shared.join(" ") };
        report.lines.push(format!(
            "{label}: {} settings, mean {mean:.1} us, sharing {common}",
            members.len()
        ));
        bars.push(mean.bar(&label));
        groups.push(json!({ "mean_us": mean, "shared": shared, "members": members }));
    }
    let untried = SETTINGS.iter().flat_map(|values| values.iter().map(|(name, _)| *name));
    let unavailable: Vec<_> =
        untried.filter(|name| !measured.iter().any(|(names, _)| names.contains(name))).collect();
    report.lines.extend(unavailable.iter().map(|name| format!("unavailable: {name}")));
    report.lines.push(format!("for the lowest latency: {recommended}"));
    (report.json["groups"], report.json["unavailable"], report.json["recommended"]) =
        (json!(groups), json!(unavailable), json!(recommended));
    report.charts.push(Chart {
        title: "Mean request time of each group, us".into(),
        shape: Shape::Bars(bars),
    });
    Ok(report)
}

/// Lloyd's algorithm on standardised features. The centres start evenly spaced between the first
/// point and the last, so the result is repeatable.
fn k_means(points: &[Features]) -> Vec<usize> {
    let mean = |points: &[&Features]| -> Features {
        std::array::from_fn(|i| {
            points.iter().map(|point| point[i]).sum::<f64>() / points.len() as f64
        })
    };
    let middle = mean(&points.iter().collect::<Vec<_>>());
    let variance: Features =
        std::array::from_fn(|i| points.iter().map(|point| (point[i] - middle[i]).powi(2)).sum());
    let distance = |a: &Features, b: &Features| {
        (0..a.len()).map(|i| (a[i] - b[i]).powi(2) / variance[i].max(1e-9)).sum::<f64>()
    };

    let (first, last) = (points[0], points[points.len() - 1]);
    let along = |group: usize| {
        std::array::from_fn(|i| {
            first[i] + (last[i] - first[i]) * group as f64 / (GROUPS - 1) as f64
        })
    };
    let mut centres: [Features; GROUPS] = std::array::from_fn(along);
    let mut assigned = Vec::new();
    for _ in 0..100 {
        let nearest = |point| {
            (0..GROUPS).min_by(|&a, &b| {
                distance(point, &centres[a]).total_cmp(&distance(point, &centres[b]))
            })
        };
        assigned = points.iter().filter_map(nearest).collect();
        for (group, centre) in centres.iter_mut().enumerate() {
            let members: Vec<_> = points
                .iter()
                .zip(&assigned)
                .filter(|(_, assigned)| **assigned == group)
                .map(|(point, _)| point)
                .collect();
            if !members.is_empty() {
                *centre = mean(&members);
            }
        }
    }
    assigned
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn k_means_finds_groups_of_unequal_size() {
        let points = [10.0, 11.0, 12.0, 13.0, 14.0, 50.0, 52.0, 90.0].map(|value| [value; 5]);
        assert_eq!(k_means(&points), [0, 0, 0, 0, 0, 1, 1, 2]);
        assert_eq!(k_means(&points[..1]), [0]);
    }
}

//! One setting at a time, over the values that it can take. The defaults come from these.

use anyhow::Result;
use serde_json::json;

use super::{
    options::Options,
    rounds::in_turns,
    summary::{Report, Spread},
};
use crate::{
    chart::{Chart, Shape},
    testbed::{Link, Run},
};

pub(super) const BATCH: Sweep = Sweep {
    axis: "batch size",
    settings: &["1", "4", "16", "32", "64", "256", "1024"],
    flags: |size| format!("--batch-size {size} --tx-ring 1024"),
    works: &[GOODPUT],
};
pub(super) const RING: Sweep = Sweep {
    axis: "ring size",
    settings: &["64", "256", "1024", "4096"],
    flags: |size| format!("--rx-ring {size} --tx-ring {size}"),
    works: &[GOODPUT],
};
pub(super) const RX_RING: Sweep = Sweep {
    axis: "receive ring",
    settings: &["512", "2048", "4096", "8192"],
    flags: |size| format!("--rx-ring {size}"),
    works: &[GOODPUT, DATAGRAMS],
};
pub(super) const FRAME: Sweep = Sweep {
    axis: "frame size",
    settings: &["2048", "4096"],
    flags: |size| format!("--frame-size {size}"),
    works: &[GOODPUT],
};
pub(super) const CHECKSUM: Sweep = Sweep {
    axis: "UDP checksums",
    settings: &["on", "off"],
    flags: |state| if state == "on" { "" } else { "--no-ipv4-checksum" }.into(),
    works: &[GOODPUT],
};
pub(super) const SPIN: Sweep = Sweep {
    axis: "spin time (us)",
    settings: &["0", "25", "50", "100", "200"],
    flags: |time| format!("--spin-time {time}"),
    works: &[REQUEST, TRICKLE],
};
pub(super) const ACKS: Sweep = Sweep {
    axis: "packets for each ACK",
    settings: &["2", "8", "16", "32", "64", "256"],
    // QUIC's own rule is every second packet.
    flags: |packets| format!("--ack-every {}", if packets == "2" { "0" } else { packets }),
    works: &[GOODPUT, FIRST_FETCH],
};
pub(super) const WINDOW: Sweep = Sweep {
    axis: "receive window (KiB)",
    settings: &["128", "1024", "8192", "32768"],
    flags: |kib| format!("--window {kib}"),
    works: &[GOODPUT],
};

const GOODPUT: Work = Work {
    title: "Goodput, Mbit/s",
    link: Link::Wire,
    server: "server --stack xdp",
    client: "client --stack xdp --path /synthetic/1T",
    value: Run::goodput_mbps,
};
const DATAGRAMS: Work = Work {
    title: "Thousands of datagrams a second",
    server: "reflect --stack xdp --sink",
    client: "generate --stack xdp",
    value: |run| run.datagrams_per_second() / 1e3,
    ..GOODPUT
};
const REQUEST: Work = Work {
    title: "Median request time, us",
    link: Link::Veth,
    client: "client --stack xdp --path /synthetic/64",
    value: |run| run.client.latency(|latency| latency.p50_us),
    ..GOODPUT
};
const TRICKLE: Work = Work {
    title: "CPU at 1,000 packets a second, %",
    link: Link::Veth,
    server: "reflect --stack xdp",
    client: "generate --stack xdp --pattern poisson --rate 1000",
    value: |run| 100.0 * run.server.process_cpu_seconds / run.server.seconds,
};
/// On kernel sockets, because a flow this short would spend much of its life there anyway.
const FIRST_FETCH: Work = Work {
    title: "A new connection's first 256 KiB, ms",
    server: "server --stack kernel",
    client: "client --stack kernel --path /synthetic/256K --once",
    value: |run| run.client.latency(|latency| latency.p50_us) / 1e3,
    ..GOODPUT
};

pub(super) struct Sweep {
    axis: &'static str,
    settings: &'static [&'static str],
    /// The role flags that make a setting, at both ends.
    flags: fn(&str) -> String,
    works: &'static [Work],
}

struct Work {
    title: &'static str,
    link: Link,
    server: &'static str,
    client: &'static str,
    value: fn(&Run) -> f64,
}

impl Sweep {
    pub(super) fn run(&self, options: &Options) -> Result<Report> {
        let mut report = Report::new(options, self.works[0].link);
        for Work { title, link, server, client, value } in self.works {
            let runs = in_turns(options, self.settings.len(), |index| {
                let flags = (self.flags)(self.settings[index]);
                let client = format!("{client} {flags} --milliseconds {}", options.milliseconds);
                options.testbed(*link)?.measure(&format!("{server} {flags}"), &client)
            })?;
            let (heading, mut bars) = (format!("{title}, by {}", self.axis), Vec::new());
            report.lines.push(heading.clone());
            for (setting, runs) in self.settings.iter().zip(&runs) {
                let value = Spread::of(runs, value);
                report.lines.push(format!("{setting:>8}: {value:.1}"));
                report.json["results"][title][setting] = json!({ "value": value, "runs": runs });
                bars.push(value.bar(setting));
            }
            report.charts.push(Chart { title: heading, shape: Shape::Bars(bars) });
        }
        Ok(report)
    }
}

//! One setting at a time, over the values that it can take. The defaults come from these sweeps.

use anyhow::Result;
use serde_json::json;

use super::{
    chart::Chart,
    options::Options,
    rounds::in_turns,
    summary::{Report, Spread},
};
use crate::{
    testbed::XDP_ONLY,
    work::{self, Work},
};

const XDP: &str = "--stack xdp";

pub(super) const BATCH: Sweep = Sweep {
    axis: "batch size",
    settings: &["1", "4", "16", "32", "64", "256", "1024"],
    flags: |size| format!("--batch-size {size} --tx-ring 1024"),
    figures: &[RING_GOODPUT],
};
pub(super) const RING: Sweep = Sweep {
    axis: "ring size",
    settings: &["64", "256", "1024", "4096"],
    flags: |size| format!("--rx-ring {size} --tx-ring {size}"),
    figures: &[RING_GOODPUT],
};
pub(super) const RX_RING: Sweep = Sweep {
    axis: "receive ring",
    settings: &["512", "2048", "4096", "8192"],
    flags: |size| format!("--rx-ring {size}"),
    figures: &[RING_GOODPUT, DATAGRAMS],
};
pub(super) const FRAME: Sweep = Sweep {
    axis: "frame size",
    settings: &["2048", "4096"],
    flags: |size| format!("--frame-size {size}"),
    figures: &[RING_GOODPUT],
};
pub(super) const CHECKSUM: Sweep = Sweep {
    axis: "UDP checksums",
    settings: &["on", "off"],
    flags: |state| if state == "on" { "" } else { "--no-ipv4-checksum" }.into(),
    figures: &[RING_GOODPUT],
};
pub(super) const SPIN: Sweep = Sweep {
    axis: "spin time (us)",
    settings: &["0", "25", "50", "100", "200"],
    flags: |time| format!("--spin-time {time}"),
    figures: &[REQUEST_TIME, LIGHT_LOAD_CPU],
};
pub(super) const ACKS: Sweep = Sweep {
    axis: "packets for each ACK",
    settings: &["2", "8", "16", "32", "64", "256"],
    // QUIC's own rule is every second packet, so that setting asks for nothing.
    flags: |packets| format!("--ack-every {}", if packets == "2" { "0" } else { packets }),
    figures: &[GOODPUT, FIRST_FETCH],
};
pub(super) const WINDOW: Sweep = Sweep {
    axis: "receive window (KiB)",
    settings: &["128", "1024", "8192", "32768"],
    flags: |kib| format!("--window {kib}"),
    figures: &[GOODPUT],
};

const GOODPUT: Figure = Figure { title: "Goodput, Mbit/s", stack: XDP, work: work::BULK };
/// Trains would pass by the rings whose settings are swept.
const RING_GOODPUT: Figure = Figure { stack: XDP_ONLY, ..GOODPUT };
const DATAGRAMS: Figure = Figure {
    title: "Thousands of datagrams a second",
    stack: XDP_ONLY,
    work: Work { value: |run| run.datagrams_per_second() / 1e3, ..work::DATAGRAMS },
};
const REQUEST_TIME: Figure =
    Figure { title: "Median request time, us", stack: XDP, work: work::LATENCY };
const LIGHT_LOAD_CPU: Figure = Figure {
    title: "CPU at 1,000 packets a second, %",
    stack: XDP,
    work: Work {
        server: "reflect",
        client: "generate --pattern poisson --rate 1000",
        value: |run| 100.0 * run.server.process_share(),
        ..work::LATENCY
    },
};
/// This uses kernel sockets, because a flow so short would spend much of its life there anyway.
const FIRST_FETCH: Figure = Figure {
    title: "A new connection's first 256 KiB, ms",
    stack: "--stack kernel",
    work: Work {
        client: "client --path /synthetic/256K --once",
        value: |run| run.latency().p50_us / 1e3,
        ..work::BULK
    },
};

pub(super) struct Sweep {
    axis: &'static str,
    settings: &'static [&'static str],
    /// The role flags that make a setting, at both ends.
    flags: fn(&str) -> String,
    figures: &'static [Figure],
}

/// Something to measure at each setting.
struct Figure {
    /// The title has the unit, so the work's own is not shown.
    title: &'static str,
    /// The flags that choose the stack.
    stack: &'static str,
    work: Work,
}

impl Sweep {
    pub(super) fn run(&self, options: &Options) -> Result<Report> {
        let mut report = Report::new(options, self.figures[0].work.link);
        for Figure { title, stack, work } in self.figures {
            let runs = in_turns(options, self.settings.len(), |index| {
                let flags = format!("{stack} {}", (self.flags)(self.settings[index]));
                work.run(&options.testbed(work.link)?, &flags, options.milliseconds)
            })?;

            let heading = format!("{title}, by {}", self.axis);
            report.lines.push(heading.clone());
            let mut bars = Vec::new();
            for (&setting, runs) in self.settings.iter().zip(&runs) {
                let value = Spread::of(runs, work.value);
                report.lines.push(format!("{setting:>8}: {value:.1}"));
                report.json["results"][title][setting] = json!({ "value": value, "runs": runs });
                bars.push((setting.to_owned(), value));
            }
            report.charts.push(Chart::bars(heading, bars));
        }
        Ok(report)
    }
}

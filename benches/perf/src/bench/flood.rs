//! The filter: a download under a flood, and the time to load a long list of rules.

use std::{env, net::SocketAddr, time::Instant};

use anyhow::Result;
use quinn_xdp::{Interface, Rules};
use qxdp_lab::{Host, Lab};
use serde_json::{Value, json};

use super::{
    options::Options,
    rounds::in_turns,
    summary::{Report, Spread},
};
use crate::testbed::{End, Link, Role, Run, TARGET, Testbed};

/// The flood's source, which is a second address of a lab's client.
pub(super) const FLOODER: &str = "192.0.2.66";
/// The flood must also cover the client's warm-up.
const WARM_UP_MILLISECONDS: u64 = 300;

/// A name, the stack of both ends, and the flood.
const CASES: [(&str, &str, Flood); 8] = [
    ("xdp-quiet", "xdp", Flood::None),
    ("xdp-elsewhere", "xdp", Flood::Elsewhere),
    ("xdp-unfiltered", "xdp", Flood::Unfiltered),
    ("xdp-filtered", "xdp", Flood::Filtered),
    ("kernel-quiet", "kernel", Flood::None),
    ("kernel-elsewhere", "kernel", Flood::Elsewhere),
    ("kernel-unfiltered", "kernel", Flood::Unfiltered),
    ("kernel-filtered", "kernel", Flood::Filtered),
];
/// The name of each ratio, and the case that it compares `xdp-filtered` with.
const RATIOS: [(&str, &str); 4] = [
    ("quiet", "xdp-quiet"),
    ("elsewhere", "xdp-elsewhere"),
    ("unfiltered", "xdp-unfiltered"),
    ("kernel", "kernel-filtered"),
];

#[derive(Clone, Copy, PartialEq)]
enum Flood {
    None,
    /// The flood goes down another link, which shows what the flooder alone costs the two cores.
    Elsewhere,
    Unfiltered,
    Filtered,
}

pub(super) fn run(options: &Options) -> Result<Report> {
    let runs = in_turns(options, CASES.len(), |index| {
        let (_, stack, flood) = CASES[index];
        measure(options, stack, flood)
    })?;

    let mut report = Report::new(options, Link::Wire);
    report.json["unit"] = json!("Mbit/s");
    report.json["flood_packets_per_second"] = json!(options.flood_rate);
    let goodput = |(run, _): &(Run, Value)| run.goodput_mbps();
    for ((name, ..), runs) in CASES.iter().zip(&runs) {
        let flooder = |field: &str| {
            Spread::of(runs, |(_, flooder)| flooder[field].as_f64().unwrap_or(0.0)).median
        };
        let value = Spread::of(runs, goodput);
        let core_share = flooder("cpu_share");
        report.lines.push(format!(
            "{name:<18} {value:.0} Mbit/s; the flooder sent {:.0}/s with {:.0}% of a core",
            flooder("packets_per_second"),
            100.0 * core_share
        ));
        report.json["results"][name] = json!({ "value": value, "flooder_core_share": core_share });
        report.json["runs"][name] = json!(runs);
    }

    let runs_of = |name| &runs[CASES.iter().position(|case| case.0 == name).expect("it is a case")];
    for (name, other) in RATIOS {
        let ratio = Spread::of_ratios(runs_of("xdp-filtered"), runs_of(other), goodput);
        report.lines.push(format!("xdp-filtered against {other}: {ratio}"));
        report.add_ratio(name, ratio);
    }
    Ok(report)
}

pub(super) fn load_rules(options: &Options) -> Result<Report> {
    let lab = Lab::try_pair(1)?;
    let nic = lab.server.within(|| Interface::open("eth0"))?;
    let line =
        |_| format!("2001:db8:{:x}:{:x}::/64 # a comment\n", fastrand::u16(..), fastrand::u16(..));
    // Each load after the first also removes the rules before it.
    let rounds = in_turns(options, 1, |_| {
        let list: String = (0..100_000).map(line).collect();
        let mut rules = Rules::new();
        let started = Instant::now();
        rules.deny_list(list.as_bytes())?;
        nic.set_rules(rules)?;
        Ok(started.elapsed().as_secs_f64())
    })?;

    let seconds = Spread::of(&rounds[0], |&seconds| seconds);
    let mut report = Report::default();
    report.lines.push(format!("100,000 prefixes are read and loaded in {seconds} s"));
    report.json["seconds"] = json!(seconds);
    Ok(report)
}

/// Starts a flooder on the client's core. The flood begins with [`Role::go`].
pub(super) fn start_flooder(
    options: &Options,
    testbed: &Testbed<'_>,
    target: SocketAddr,
    milliseconds: u64,
) -> Result<Role> {
    let client = &testbed.lab()?.client;
    client.configure("eth0", &[&format!("{FLOODER}/24")])?;
    let line = format!(
        "flood --target {target} --source {FLOODER} --milliseconds {milliseconds} \
         --rate {} --cores {}",
        options.flood_rate,
        testbed.cores[End::Client as usize]
    );
    Role::start(client.command(env::current_exe()?).args(line.split(' ')))
}

/// Runs the roles beside a flooder, if there is one, and returns the flooder's report as well.
pub(super) fn measure_beside(
    flooder: Option<Role>,
    testbed: &Testbed<'_>,
    server: &str,
    client: &str,
) -> Result<(Run, Value)> {
    let Some(mut flooder) = flooder else {
        return Ok((testbed.measure(server, client)?, Value::Null));
    };
    let run = testbed.measure_with(server, client, || flooder.go())?;
    Ok((run, flooder.read()?))
}

fn measure(options: &Options, stack: &str, flood: Flood) -> Result<(Run, Value)> {
    let testbed = options.testbed(Link::Wire)?;
    let lab = testbed.lab()?;
    let sink = Host::new()?;
    let mut server = format!("server --stack {stack}");
    let mut target = TARGET;
    match flood {
        Flood::Filtered if stack == "xdp" => server += &format!(" --deny {FLOODER}"),
        Flood::Filtered => {
            // Ingress is the earliest hook that nftables has.
            lab.server.try_run(&format!(
                "nft 'add table netdev t
                      add chain netdev t c {{ type filter hook ingress device eth0 priority 0; }}
                      add rule netdev t c ip saddr {FLOODER} udp dport 4433 drop'"
            ))?;
        }
        Flood::Elsewhere => {
            lab.client.connect("eth1", &sink, "eth0", 1)?;
            lab.client.configure("eth1", &["203.0.113.2/24"])?;
            sink.configure("eth0", &[])?;
            lab.client.try_run(
                "ethtool -K eth1 tx-udp-segmentation off
                 ip neighbour add 203.0.113.1 lladdr 02:00:00:00:00:01 dev eth1",
            )?;
            target.set_ip([203, 0, 113, 1].into());
        }
        Flood::None | Flood::Unfiltered => {}
    }

    let milliseconds = options.milliseconds;
    let mut flooder = None;
    if flood != Flood::None {
        flooder =
            Some(start_flooder(options, &testbed, target, WARM_UP_MILLISECONDS + milliseconds)?);
    }
    let client =
        format!("client --stack {stack} --path /synthetic/1T --milliseconds {milliseconds}");
    measure_beside(flooder, &testbed, &server, &client)
}

//! Benchmarks of the filter, the scheduler, workers and memory.

use std::time::Instant;

use anyhow::Result;
use quinn_xdp::{Interface, Rules};
use qxdp_lab::{Host, Lab, Process};
use serde_json::{Value, json};

use super::{
    flooder::{self, ADDRESS as FLOODER},
    options::Options,
    rounds::in_turns,
    summary::{Report, Spread},
};
use crate::{
    role::outcome::Outcome,
    testbed::{End, Link, Role, Run, TARGET, Testbed, qxdp},
};

const CAP_MBPS: u64 = 200;

#[derive(Clone, Copy, PartialEq)]
enum Flood {
    None,
    /// Sent down another link, which shows what the flooder alone costs the two cores.
    Elsewhere,
    Unfiltered,
    Filtered,
}

pub(super) fn flood(options: &Options) -> Result<Report> {
    let floods = [
        ("quiet", Flood::None),
        ("elsewhere", Flood::Elsewhere),
        ("unfiltered", Flood::Unfiltered),
        ("filtered", Flood::Filtered),
    ];
    let cases: Vec<_> = ["xdp", "kernel"]
        .into_iter()
        .flat_map(|stack| floods.map(|(name, flood)| (stack, name, flood)))
        .collect();
    let runs =
        in_turns(options, cases.len(), |index| flooded(options, cases[index].0, cases[index].2))?;

    let goodput = |(run, _): &(Run, Value)| run.goodput_mbps();
    let mut report = Report {
        lines: Vec::new(),
        charts: Vec::new(),
        json: json!({ "link": options.hosts.describe(Link::Wire), "unit": "Mbit/s", "flood_packets_per_second": options.flood_rate }),
    };
    for ((stack, name, _), runs) in cases.iter().zip(&runs) {
        let (value, key) = (Spread::of(runs, goodput), format!("{stack}-{name}"));
        let flooder = |field: &str| {
            Spread::of(runs, |(_, flooder)| flooder[field].as_f64().unwrap_or(0.0)).median
        };
        let (rate, cpu) = (flooder("packets_per_second"), flooder("cpu_share"));
        report.lines.push(format!(
            "{key:<18} {value:.0} Mbit/s; the flooder sent {rate:.0}/s with {:.0}% of a core",
            100.0 * cpu
        ));
        report.json["results"][&key] = json!({ "value": value, "flooder_core_share": cpu });
        report.json["runs"][&key] = json!(runs);
    }
    for (name, other) in [("quiet", 0), ("elsewhere", 1), ("unfiltered", 2), ("kernel", 7)] {
        let ratio = Spread::of_ratios(&runs[3], &runs[other], goodput);
        report
            .lines
            .push(format!("xdp-filtered against {}-{}: {ratio}", cases[other].0, cases[other].1));
        report.add_ratio(name, ratio);
    }
    Ok(report)
}

fn flooded(options: &Options, stack: &str, flood: Flood) -> Result<(Run, Value)> {
    let (testbed, sink) = (options.testbed(Link::Wire)?, Host::new()?);
    let Lab { server, client, .. } = testbed.lab()?;
    let (mut server_flags, mut target) = (format!("server --stack {stack}"), TARGET);
    match (flood, stack) {
        (Flood::Filtered, "xdp") => server_flags += &format!(" --deny {FLOODER}"),
        // The earliest hook that nftables has.
        (Flood::Filtered, _) => drop(server.try_run(&format!(
            "nft 'add table netdev t; add chain netdev t c {{ type filter hook ingress device eth0 priority 0; }}; \
             add rule netdev t c ip saddr {FLOODER} udp dport 4433 drop'"
        ))?),
        (Flood::Elsewhere, _) => {
            client.connect("eth1", &sink, "eth0", 1)?;
            client.configure("eth1", &["203.0.113.2/24"])?;
            sink.configure("eth0", &[])?;
            client.try_run("ethtool -K eth1 tx-udp-segmentation off; ip neighbour add 203.0.113.1 lladdr 02:00:00:00:00:01 dev eth1")?;
            target.set_ip([203, 0, 113, 1].into());
        }
        _ => {}
    }
    let prepare = || flooder::prepare(options, &testbed, target, options.milliseconds + 300);
    let mut flooder = (flood != Flood::None).then(prepare).transpose()?;
    let work = format!(
        "client --stack {stack} --path /synthetic/1T --milliseconds {}",
        options.milliseconds
    );
    let run =
        testbed.measure_with(&server_flags, &work, || flooder.as_mut().map_or(Ok(()), Role::go))?;
    Ok((run, flooder.map_or(Ok(Value::Null), |mut flooder| flooder.read())?))
}

pub(super) fn fairness(options: &Options) -> Result<Report> {
    let server = format!("server --stack xdp --max-rate {CAP_MBPS}000000");
    let client = format!(
        "client --stack xdp --path /synthetic/1T --connections 8 --own-sockets --probe --milliseconds {}",
        2 * options.milliseconds
    );
    let builds = in_turns(options, 1 + usize::from(options.against.is_some()), |build| {
        options.testbed_of_build(Link::Wire, build)?.measure(&server, &client)
    })?;

    let mut report = fairness_of_build(&builds[0]);
    if let [ours, theirs] = &builds[..] {
        let other = fairness_of_build(theirs);
        report.lines.push("against:".into());
        report.lines.extend(other.lines);
        report.json["against"] = other.json;
        for (name, ratio) in [
            ("goodput_mbps", Spread::of_ratios(ours, theirs, Run::goodput_mbps)),
            ("jain_index", Spread::of_ratios(ours, theirs, Run::jain_index)),
            (
                "p99_ms",
                Spread::of_ratios(theirs, ours, |run| run.client.latency(|latency| latency.p99_us)),
            ),
        ] {
            report.lines.push(format!("{name}: this build is {ratio} times as good"));
            report.add_ratio(name, ratio);
        }
    }
    Ok(report)
}

fn fairness_of_build(runs: &[Run]) -> Report {
    let total = Spread::of(runs, |run| {
        let counter = |name| run.server.counter(name) as f64;
        (counter("tx_xdp_bytes") + 28.0 * counter("tx_xdp_packets")) * 8.0
            / 1e6
            / run.server.seconds
    });
    let jain = Spread::of(runs, Run::jain_index);
    let (goodput, p99) = (
        Spread::of(runs, Run::goodput_mbps),
        Spread::of(runs, |run| run.client.latency(|latency| latency.p99_us) / 1e3),
    );
    Report {
        charts: Vec::new(),
        lines: vec![
            format!("total        {total:.1} Mbit/s of IP packets, under a cap of {CAP_MBPS}"),
            format!("goodput      {goodput:.1} Mbit/s over eight downloads"),
            format!("Jain index   {jain:.4}"),
            format!("small p99    {p99} ms"),
        ],
        json: json!({ "cap_mbps": CAP_MBPS, "total_mbps": total, "goodput_mbps": goodput, "jain_index": jain, "p99_ms": p99, "runs": runs }),
    }
}

pub(super) fn workers(options: &Options) -> Result<Report> {
    let mut report = Report {
        lines: Vec::new(),
        charts: Vec::new(),
        json: json!({ "link": options.hosts.describe(Link::Wire), "queues": 4, "clients": 64 }),
    };
    for (name, size, value) in [
        ("goodput_mbps", "1T", Run::goodput_mbps as fn(&Run) -> f64),
        ("requests_per_second", "1K", Run::requests_per_second),
    ] {
        let runs = in_turns(options, 2, |extra| {
            let testbed = Testbed::new(&options.hosts, Link::Wire, 4)?;
            testbed.lab()?;
            let second = if extra == 1 {
                format!("--workers 2 --cores {}", testbed.cores[1])
            } else {
                String::new()
            };
            // Kernel sockets spread over veth's queues by port. AF_XDP would use only one.
            let client = format!(
                "client --stack kernel --path /synthetic/{size} --connections 64 --own-sockets --milliseconds {}",
                options.milliseconds
            );
            testbed.measure(&format!("server --stack xdp {second}"), &client)
        })?;
        for (count, runs) in [1, 2].into_iter().zip(&runs) {
            let share =
                |usage: &crate::role::usage::Usage| usage.process_cpu_seconds / usage.seconds;
            let [server, client] = [
                Spread::of(runs, |run| share(&run.server)).median,
                Spread::of(runs, |run| share(&run.client.usage)).median,
            ];
            let value = Spread::of(runs, value);
            report.lines.push(format!("{name}, {count} worker(s): {value:.0}; the server used {server:.2} cores and the client {client:.2}"));
            report.json[name][count.to_string()] = json!({ "value": value, "server_cores": server, "client_cores": client, "runs": runs });
        }
        let ratio = Spread::of_ratios(&runs[1], &runs[0], value);
        report.lines.push(format!("{name}, two against one: {ratio}"));
        report.add_ratio(name, ratio);
    }
    Ok(report)
}

pub(super) fn clients(options: &Options) -> Result<Report> {
    let folder = tempfile::tempdir()?;
    qxdp_lab::write_random_file(&folder.path().join("file"), 1 << 20)?;

    let mut report = Report { lines: Vec::new(), charts: Vec::new(), json: json!({}) };
    for count in [1, 100, 1000] {
        let testbed = options.testbed(Link::Wire)?;
        let mut server = Process::spawn(
            testbed.lab()?.server.command(qxdp()?).arg("serve").arg(folder.path()).args([
                "--listen",
                &TARGET.to_string(),
                "--interface",
                "eth0",
            ]),
        );
        server.wait_for("through AF_XDP");
        let flags = format!(
            "client --stack kernel --path /file --once --own-sockets --connections {count} --milliseconds 120000"
        );
        let (mut client, _) = testbed.start(End::Client, &flags)?;
        client.go()?;
        client.read::<Value>()?;
        let outcome: Outcome = client.read()?;
        let whole = outcome.bytes.iter().filter(|&&bytes| bytes == 1 << 20).count();
        let (resident, seconds) =
            (server.peak_resident() as f64 / f64::from(1 << 20), outcome.usage.seconds);
        report.lines.push(format!("{count:>4} clients: {whole} finished in {seconds:.2} s, and the server peaked at {resident:.0} MiB"));
        report.json["results"][count.to_string()] =
            json!({ "finished": whole, "seconds": seconds, "peak_resident_mib": resident });
        drop(client);
        server.signal("TERM");
        server.finish();
    }
    Ok(report)
}

pub(super) fn rules(options: &Options) -> Result<Report> {
    let lab = Lab::try_pair(1)?;
    let nic = lab.server.within(|| Interface::open("eth0"))?;
    let line =
        |_| format!("2001:db8:{:x}:{:x}::/64 # a comment\n", fastrand::u16(..), fastrand::u16(..));
    // Each load after the first also removes the rules before it.
    let seconds = in_turns(options, 1, |_| {
        let (list, mut rules) = ((0..100_000).map(line).collect::<String>(), Rules::new());
        let started = Instant::now();
        rules.deny_list(list.as_bytes())?;
        nic.set_rules(rules)?;
        Ok(started.elapsed().as_secs_f64())
    })?;
    let seconds = Spread::of(&seconds[0], |&seconds| seconds);
    Ok(Report {
        charts: Vec::new(),
        lines: vec![format!("100,000 prefixes are read and loaded in {seconds} s")],
        json: json!({ "seconds": seconds }),
    })
}

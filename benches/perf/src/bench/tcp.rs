//! Short HTTP/1.1 connections, which each fetch 64 bytes.

use std::{thread, time::Duration};

use anyhow::{Result, ensure};
use qxdp_lab::Process;
use serde::Serialize;
use serde_json::{Value, json};

use super::{
    flood::{FLOODER, measure_beside, start_flooder},
    options::Options,
    rounds::in_turns,
    summary::{Report, Spread},
};
use crate::{
    counters::ModeChoice,
    role::{
        fetch::{CLIENTS, WARM_UP_MILLISECONDS},
        population::{REFLECTOR_MAC, mac_text},
        usage::{Usage, idle_seconds},
    },
    testbed::{End, Link, TARGET, Testbed},
};

/// This server never spins, so all of its CPU time is work.
const XDP: &str = "--stack xdp --spin-time 0";
const KERNEL: &str = "--stack kernel";

struct Case {
    name: String,
    server: String,
    client: Client,
    is_flooded: bool,
}

/// A client, with its number of connections.
#[derive(Clone, Copy)]
enum Client {
    Fetch(u16),
    Wrk(u16),
}

#[derive(Serialize)]
struct Run {
    server: Usage,
    /// Whole responses a second.
    rate: f64,
    /// Connections that the client gave up.
    failed: u64,
    client_core_share: f64,
    flooder: Value,
}

impl Run {
    fn cpu_us_per_connection(&self) -> f64 {
        1e6 * self.server.core_share() / self.rate
    }

    /// Only packets on AF_XDP are counted.
    fn cpu_us_per_packet(&self) -> f64 {
        let packets = self.server.counter("rx_xdp_packets") + self.server.counter("tx_xdp_packets");
        1e6 * self.server.core_seconds / packets as f64
    }
}

pub(super) fn connections(options: &Options) -> Result<Report> {
    let works = [
        ("", Client::Fetch(400), ""),
        ("4000/", Client::Fetch(4000), ""),
        ("burn/", Client::Fetch(400), "--burn 20"),
        ("wrk/", Client::Wrk(400), ""),
        ("4MiB/", Client::Wrk(1), "--len 4194304"),
    ];
    let cases = works.map(|(prefix, client, work)| {
        [("xdp", XDP), ("kernel", KERNEL)].map(|(name, flags)| Case {
            name: format!("{prefix}{name}"),
            server: format!("{flags} {work}"),
            client,
            is_flooded: false,
        })
    });
    let (mut report, runs) = compare(options, cases.as_flattened(), 2)?;
    let with_400 = &runs[0];
    let with_4000 = &runs[2];
    let few = Spread::of(with_400, Run::cpu_us_per_packet);
    let many = Spread::of(with_4000, Run::cpu_us_per_packet);
    let growth = Spread::of_ratios(with_4000, with_400, Run::cpu_us_per_packet);
    report.lines.push(format!(
        "a packet takes xdp {few} us with 400 connections and {many} with 4,000: {growth} times"
    ));
    report.json["cpu_us_per_packet"] = json!({ "400": few, "4000": many, "growth": growth });
    Ok(report)
}

pub(super) fn flood(options: &Options) -> Result<Report> {
    let works = [("", "--udp sink"), ("burn/", "--udp sink --burn 20"), ("quic/", "--udp quic")];
    let deny = format!("--deny {FLOODER}");
    let floods = [("filtered", &*deny, true), ("unfiltered", "", true), ("quiet", "", false)];
    let cases = works.map(|(prefix, work)| {
        floods.map(|(name, filter, is_flooded)| Case {
            name: format!("{prefix}{name}"),
            server: format!("{XDP} {work} {filter}"),
            client: Client::Fetch(400),
            is_flooded,
        })
    });
    let (mut report, _) = compare(options, cases.as_flattened(), floods.len())?;
    report.json["flood_packets_per_second"] = json!(options.flood_rate);
    Ok(report)
}

/// The cases come in groups of `group`, and the ratios say how good the first of each group is.
fn compare(options: &Options, cases: &[Case], group: usize) -> Result<(Report, Vec<Vec<Run>>)> {
    let runs = in_turns(options, cases.len(), |index| measure(options, &cases[index]))?;
    let mut report = Report::new(options, Link::Wire);
    report.json["unit"] = json!("connections/s");
    for (index, (Case { name, .. }, theirs)) in cases.iter().zip(&runs).enumerate() {
        let rate = Spread::of(theirs, |run| run.rate);
        let cpu = Spread::of(theirs, Run::cpu_us_per_connection);
        let mut line = format!(
            "{name:<16} {rate:.0} a second, {cpu:.1} us of server CPU each, \
             cores {:.0}% and {:.0}%, {:.0} failed",
            100.0 * Spread::of(theirs, |run| run.server.core_share()).median,
            100.0 * Spread::of(theirs, |run| run.client_core_share).median,
            Spread::of(theirs, |run| run.failed as f64).median,
        );
        if index % group != 0 {
            let ours = &runs[index - index % group];
            let ratio = Spread::of_ratios(ours, theirs, |run| run.rate);
            let cpu_ratio = Spread::of_ratios(theirs, ours, Run::cpu_us_per_connection);
            line += &format!("; the ratio is {ratio}, and {cpu_ratio} in CPU");
            report.add_ratio(name, ratio);
            report.json["cpu_ratios"][name] = json!(cpu_ratio.median);
        }
        report.lines.push(line);
        report.json["results"][name] = json!({ "value": rate, "cpu_us_per_connection": cpu });
        report.json["runs"][name] = json!(theirs);
    }
    Ok((report, runs))
}

fn measure(options: &Options, case: &Case) -> Result<Run> {
    let testbed = options.testbed(Link::Wire)?;
    let server = format!("http1 {}", case.server);
    let lab = testbed.lab()?;
    // The kernel gets room for every handshake, and its cheapest congestion control. The client's
    // kernel ignores frames for that gateway's MAC address.
    lab.server.try_run(&format!(
        "cd /proc/sys/net; echo 16384 | tee core/somaxconn ipv4/tcp_max_syn_backlog
         echo reno > ipv4/tcp_congestion_control
         ip link set eth0 address {}
         ip neighbour add 192.0.2.254 lladdr 02:02:02:02:02:02 dev eth0
         ip route add {CLIENTS}/15 via 192.0.2.254",
        mac_text(REFLECTOR_MAC)
    ))?;
    let connections = match case.client {
        Client::Fetch(connections) => connections,
        Client::Wrk(connections) => return with_wrk(options, &testbed, &server, connections),
    };
    // Both devices defer their interrupts, as a NIC does. Otherwise each packet that the kernel's
    // TCP sends would wake a NAPI thread on the other core, which AF_XDP does once for a batch.
    for host in [&lab.server, &lab.client] {
        host.try_run(
            "cd /sys/class/net/eth0
             echo 50000 > gro_flush_timeout; echo 100 > napi_defer_hard_irqs",
        )?;
    }
    let mut flooder = None;
    if case.is_flooded {
        let milliseconds = WARM_UP_MILLISECONDS + options.milliseconds;
        flooder = Some(start_flooder(options, &testbed, TARGET, milliseconds)?);
    }
    let client =
        format!("fetch --connections {connections} --milliseconds {}", options.milliseconds);
    let (run, flooder) = measure_beside(flooder, &testbed, &server, &client)?;
    Ok(Run {
        rate: run.requests_per_second(),
        failed: run.client.failed,
        client_core_share: run.client.usage.core_share(),
        flooder,
        server: run.server,
    })
}

/// wrk runs for whole seconds, so the server counts the responses in the middle of that time.
fn with_wrk(
    options: &Options,
    testbed: &Testbed<'_>,
    server: &str,
    connections: u16,
) -> Result<Run> {
    let client = &testbed.lab()?.client;
    let core = testbed.cores[End::Client as usize];
    // Without these settings, wrk would run out of ports within a second or two.
    client.try_run(
        "cd /proc/sys/net/ipv4; echo 1024 65535 > ip_local_port_range; echo 1 > tcp_tw_reuse",
    )?;
    let mut server = testbed.start(End::Server, server)?;
    testbed.pin_interrupts()?;
    let seconds = (WARM_UP_MILLISECONDS + options.milliseconds + 200).div_ceil(1000);
    let line = format!("-t1 -c{connections} -d{seconds}s --timeout 30s http://{TARGET}/ -H");
    let wrk = Process::spawn(
        client.pinned_command(core, "wrk").args(line.split(' ')).arg("Connection: close"),
    );
    thread::sleep(Duration::from_millis(WARM_UP_MILLISECONDS));

    let idle_before = idle_seconds(&[core as u16]);
    server.go()?;
    thread::sleep(Duration::from_millis(options.milliseconds));
    let idle = idle_seconds(&[core as u16]) - idle_before;
    server.go()?;
    let usage: Usage = server.read()?;
    check(&wrk.finish().stdout, usage.packets)?;
    testbed.check_paths(&usage, ModeChoice::Auto)?;
    Ok(Run {
        rate: usage.packets as f64 / usage.seconds,
        failed: 0,
        client_core_share: 1.0 - idle / usage.seconds,
        flooder: Value::Null,
        server: usage,
    })
}

/// wrk ran for longer than the server was measured, so it must have had at least as many answers.
fn check(output: &str, answered: u64) -> Result<()> {
    let requests =
        output.lines().find_map(|line| line.split_once(" requests in ")?.0.trim().parse().ok());
    ensure!(
        requests >= Some(answered)
            && !output.contains("Socket errors")
            && !output.contains("Non-2xx"),
        "the run is void: the server gave {answered} answers, and wrk says:\n{output}"
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_error_or_a_missing_answer_voids_the_run() {
        let summary = "  500 requests in 2.00s, 1.00MB read\n";
        check(summary, 500).unwrap();
        check(summary, 501).unwrap_err();
        check("unable to connect", 0).unwrap_err();
        check(&format!("{summary}  Socket errors: connect 0, read 1"), 1).unwrap_err();
    }
}

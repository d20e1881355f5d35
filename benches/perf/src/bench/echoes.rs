//! 64-byte echoes from a reflector with many peers, or with many sockets.

use std::{
    fs,
    sync::mpsc::{self, Receiver, RecvTimeoutError},
    thread,
    time::Duration,
};

use anyhow::Result;
use qxdp_lab::Host;
use serde::Serialize;
use serde_json::json;

use super::{
    options::Options,
    rounds::in_turns,
    summary::{Report, Spread},
};
use crate::{
    role::population::{GATEWAYS, PREFIX_LEN, Population, REFLECTOR_MAC, mac_text},
    testbed::{Link, Run},
};

const ONE_PEER: Case = Case {
    name: "one-peer",
    population: Population { peers: 1, routes: 1, gateways: 1 },
    changes_routes: false,
    sockets: 1,
    busy_sockets: 1,
};
const MILLION: Case = Case {
    name: "one-gateway",
    population: Population { peers: 1_000_000, routes: 130_000, gateways: 1 },
    changes_routes: true,
    ..ONE_PEER
};
pub(super) const PEERS: [Case; 3] = [
    ONE_PEER,
    MILLION,
    Case {
        name: "two-gateways",
        population: Population { gateways: 2, ..MILLION.population },
        ..MILLION
    },
];
pub(super) const SOCKETS: [Case; 3] = [
    Case { name: "one-socket", ..ONE_PEER },
    Case { name: "one-of-1000", sockets: 1000, ..ONE_PEER },
    Case { name: "all-of-1000", sockets: 1000, busy_sockets: 1000, ..ONE_PEER },
];

pub(super) struct Case {
    name: &'static str,
    population: Population,
    changes_routes: bool,
    sockets: u16,
    /// How many of the sockets get traffic.
    busy_sockets: u16,
}

#[derive(Serialize)]
struct EchoRun {
    #[serde(flatten)]
    run: Run,
    route_changes: u32,
}

/// The ratios say how much of the first case's rate each other case keeps.
pub(super) fn run(options: &Options, cases: &[Case]) -> Result<Report> {
    let runs = in_turns(options, cases.len(), |index| measure(options, &cases[index]))?;

    let mut report = Report::new(options, Link::Wire);
    report.json["unit"] = json!("echoes/s");
    for (index, (Case { name, .. }, theirs)) in cases.iter().zip(&runs).enumerate() {
        let spread = |value: fn(&Run) -> f64| Spread::of(theirs, |echoes| value(&echoes.run));
        let rate = spread(Run::requests_per_second);
        let mut line = format!("{name:<13} {rate:.0} echoes/s");
        if index > 0 {
            let ratio =
                Spread::of_ratios(theirs, &runs[0], |echoes| echoes.run.requests_per_second());
            line += &format!("; {ratio} of {}", cases[0].name);
            report.add_ratio(name, ratio);
        }
        let cost = spread(|run| 1e6 * run.server.core_share() / run.requests_per_second());
        let by_xdp = spread(|run| {
            let xdp = run.server.counter("tx_xdp_packets") as f64;
            let kernel = run.server.counter("tx_kernel_packets") as f64;
            xdp / (xdp + kernel).max(1.0)
        });
        let lookups = spread(|run| run.server.counter("path_lookups") as f64 / run.server.seconds);
        let memory = spread(|run| run.server.peak_resident_mib);
        let reflector = spread(|run| run.server.core_share());
        let generator = spread(|run| run.client.usage.core_share());
        let waiting = spread(waiting_share);
        let generator_cost =
            spread(|run| 1e6 * (1.0 - waiting_share(run)) / run.requests_per_second());
        let lost = spread(|run| run.client.lost() as f64);
        report.lines.extend([
            line,
            format!(
                "    reflector: {reflector} of a core; {cost} us an echo; \
                 peaked at {memory:.0} MiB"
            ),
            format!(
                "    replies:   {by_xdp:.4} by AF_XDP; {lookups:.0} route lookups a second; \
                 {lost:.0} lost"
            ),
            format!(
                "    generator: {generator} of a core; waited {waiting} of the time; \
                 awake for {generator_cost} us an echo"
            ),
        ]);
        report.json["results"][name] = json!({
            "value": rate,
            "cpu_us_per_echo": cost,
            "xdp_share_of_replies": by_xdp,
            "route_lookups_per_second": lookups,
            "peak_resident_mib": memory,
            "lost": lost,
            "reflector_core_share": reflector,
            "generator_core_share": generator,
            "generator_waiting_share": waiting,
            "generator_awake_us_per_echo": generator_cost,
        });
        report.json["runs"][name] = json!(theirs);
    }
    Ok(report)
}

fn waiting_share(run: &Run) -> f64 {
    run.client.traffic.as_ref().and_then(|traffic| traffic.waiting_share).unwrap_or(0.0)
}

fn measure(options: &Options, case: &Case) -> Result<EchoRun> {
    let mut testbed = options.testbed(Link::Wire)?;
    testbed.target.set_ip(qxdp_lab::SERVER_V6);
    // The share that took AF_XDP is one of the results.
    testbed.needs_xdp = false;
    let host = &testbed.lab()?.server;
    add_routes(host, &case.population)?;

    let warm_up = options.milliseconds;
    let window = 3 * options.milliseconds;
    let Population { peers, routes, gateways } = case.population;
    let reflector = format!("reflect --stack xdp --xdp-mode native --sockets {}", case.sockets);
    let generator = format!(
        "gateway --peers {peers} --routes {routes} --gateways {gateways} --ports {} \
         --warm-up {warm_up} --milliseconds {window}",
        case.busy_sockets
    );
    thread::scope(|scope| {
        let (running, ended) = mpsc::channel();
        let mut changer = None;
        let run = testbed.measure_with(&reflector, &generator, || {
            // The first change falls inside the measurement, however short that is.
            let delay = Duration::from_millis(warm_up + options.milliseconds.min(1000) / 2);
            if case.changes_routes {
                let population = &case.population;
                changer = Some(scope.spawn(move || change_routes(host, population, delay, &ended)));
            }
            Ok(())
        });
        // Closing the channel ends the changes.
        drop(running);
        let changes = changer.map_or(Ok(0), |changer| changer.join().expect("it does not panic"));
        Ok(EchoRun { run: run?, route_changes: changes? })
    })
}

/// Adds the routes to the peers. There is no default route, so every reply depends on one of them.
pub(super) fn add_routes(host: &Host, population: &Population) -> Result<()> {
    let mut batch = format!("link set eth0 address {}\n", mac_text(REFLECTOR_MAC));
    for gateway in GATEWAYS {
        batch += &format!(
            "neighbour add {} lladdr {} dev eth0\n",
            gateway.address,
            mac_text(gateway.mac)
        );
    }
    for (prefix, gateway) in (0..population.routes).map(|index| population.route(index)) {
        batch += &format!("route add {prefix}/{PREFIX_LEN} via {} dev eth0\n", gateway.address);
    }
    let file = tempfile::NamedTempFile::new()?;
    fs::write(&file, batch)?;
    host.try_run(&format!("ip -batch '{}'", file.path().display()))?;
    Ok(())
}

/// Once a second, announces half of a prefix as a route of its own, or withdraws it again.
///
/// The gateway stays the same, so the generator still knows where each echo belongs.
fn change_routes(
    host: &Host,
    population: &Population,
    mut delay: Duration,
    ended: &Receiver<()>,
) -> Result<u32> {
    let mut changes = 0;
    while ended.recv_timeout(delay) == Err(RecvTimeoutError::Timeout) {
        let (prefix, gateway) = population.route(changes / 2 % population.routes);
        let verb = if changes % 2 == 0 { "add" } else { "delete" };
        host.try_run(&format!(
            "ip route {verb} {prefix}/{} via {}",
            PREFIX_LEN + 1,
            gateway.address
        ))?;
        changes += 1;
        delay = Duration::from_secs(1);
    }
    Ok(changes)
}

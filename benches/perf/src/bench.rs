//! The benchmarks, and how their results are summed up.
//!
//! Machines are noisy, so a result is a ratio within one run: contestants take turns, and the
//! median and the range of the rounds' ratios are reported.

mod compare;
mod echoes;
mod experiments;
mod files;
mod firewall;
mod flooder;
mod options;
mod peers;
mod profile;
mod report;
mod rounds;
mod scenarios;
mod servers;
mod shares;
mod site;
mod stalls;
mod summary;
mod sweep;
mod tcp;
mod tune;
mod wan;

use anyhow::{Result, ensure};
use serde_json::json;

use options::Name;
pub(crate) use options::Options;
use rounds::available;
use summary::Report;

pub(crate) fn run(options: &Options) -> Result<()> {
    ensure!(
        options.against.is_none() || options.name.compares_builds(),
        "`{}` cannot compare builds: drop --against, or choose a comparison such as `bulk`",
        options.name.label()
    );
    let report = measure(options)?;
    println!("{}", if options.json { report.json.to_string() } else { report.lines.join("\n") });
    Ok(())
}

fn measure(options: &Options) -> Result<Report> {
    let report = available(match options.name {
        Name::Report => report::run(options, measure),
        Name::Noise => compare::NOISE.run(options),
        Name::Bulk => compare::BULK.run(options),
        Name::BulkVeth => compare::BULK_VETH.run(options),
        Name::BulkJumbo => compare::BULK_JUMBO.run(options),
        Name::Requests if options.own_sockets => compare::REQUESTS_OWN_SOCKETS.run(options),
        Name::Requests => compare::REQUESTS.run(options),
        Name::BulkNoq => compare::BULK_NOQ.run(options),
        Name::RequestsNoq => compare::REQUESTS_NOQ.run(options),
        Name::Latency => compare::LATENCY.run(options),
        Name::LatencySpin => compare::LATENCY_SPIN.run(options),
        Name::Udp => compare::UDP.run(options),
        Name::UdpPeers => echoes::run(options, &echoes::PEERS),
        Name::Sockets => echoes::run(options, &echoes::SOCKETS),
        Name::Offload => compare::OFFLOAD.run(options),
        Name::OffloadInPlace => compare::OFFLOAD_IN_PLACE.run(options),
        Name::Tcp => tcp::connections(options),
        Name::TcpFlood => tcp::flood(options),
        Name::Loopback => compare::LOOPBACK.run(options),
        Name::Peers => peers::run(options),
        Name::Files => files::run(options),
        Name::Matrix => experiments::matrix(options),
        Name::Batch => sweep::BATCH.run(options),
        Name::Ring => sweep::RING.run(options),
        Name::RxRing => sweep::RX_RING.run(options),
        Name::Frame => sweep::FRAME.run(options),
        Name::Checksum => sweep::CHECKSUM.run(options),
        Name::Spin => sweep::SPIN.run(options),
        Name::Acks => sweep::ACKS.run(options),
        Name::Window => sweep::WINDOW.run(options),
        Name::Interrupts => experiments::interrupts(options),
        Name::Profile => profile::run(options),
        Name::Load => experiments::load(options),
        Name::Connections => experiments::connections(options),
        Name::Tune => tune::run(options),
        Name::Firewall => firewall::run(options),
        Name::Flood => scenarios::flood(options),
        Name::Fairness => scenarios::fairness(options),
        Name::Shares => shares::run(options),
        Name::Workers => scenarios::workers(options),
        Name::Clients => scenarios::clients(options),
        Name::Stalls => stalls::run(options),
        Name::Wan => wan::run(options),
        Name::Rules => scenarios::rules(options),
    })?;
    let mut report = report.unwrap_or_else(|reason| Report::instead("unavailable", &reason));
    report.json["name"] = json!(options.name.label());
    report.json["runner_kernel"] = json!(rustix::system::uname().release().to_string_lossy());
    Ok(report)
}

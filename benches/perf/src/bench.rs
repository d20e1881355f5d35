//! The benchmarks.
//!
//! Machines are noisy, so a result is a ratio within one run: contestants take turns, and the
//! median and the range of the rounds' ratios are reported. Each benchmark backs a figure or a
//! default in `docs/performance.md`.

mod browsers;
mod chart;
mod compare;
mod costs;
mod crowds;
mod echoes;
mod fairness;
mod firewall;
mod flood;
mod interrupts;
mod load;
mod opponents;
mod options;
mod profile;
mod report;
mod rounds;
mod servers;
mod summary;
mod sweep;
mod tcp;
mod threads;
mod viewers;
mod waits;
mod wan;
mod workers;

use anyhow::{Result, ensure};
use serde_json::json;

use crate::testbed::Unavailable;
use options::Name;
pub(crate) use options::Options;
use summary::Report;

pub(crate) fn run(options: &Options) -> Result<()> {
    ensure!(
        options.against.is_none() || options.name.compares_builds(),
        "`{}` cannot compare builds: drop --against, or choose a comparison such as `bulk`",
        options.name.label()
    );
    let report = measure(options)?;
    if options.json {
        println!("{}", report.json);
    } else {
        println!("{}", report.lines.join("\n"));
    }
    Ok(())
}

/// What the machine cannot measure becomes a report that says so, and is no error.
fn measure(options: &Options) -> Result<Report> {
    let mut report = match dispatch(options) {
        Ok(report) => report,
        Err(error) => {
            let Unavailable(reason) = error.downcast()?;
            Report::without_results("unavailable", &reason)
        }
    };
    report.json["name"] = json!(options.name.label());
    report.json["runner_kernel"] = json!(kernel_release());
    Ok(report)
}

fn dispatch(options: &Options) -> Result<Report> {
    match options.name {
        Name::Report => report::run(options),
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
        Name::Peers => opponents::peers(options),
        Name::Files => opponents::files(options),
        Name::Handshakes => opponents::handshakes(options),
        Name::Viewers => viewers::run(options),
        Name::Waits => waits::run(options),
        Name::Batch => sweep::BATCH.run(options),
        Name::Ring => sweep::RING.run(options),
        Name::RxRing => sweep::RX_RING.run(options),
        Name::Frame => sweep::FRAME.run(options),
        Name::Checksum => sweep::CHECKSUM.run(options),
        Name::Spin => sweep::SPIN.run(options),
        Name::Acks => sweep::ACKS.run(options),
        Name::Window => sweep::WINDOW.run(options),
        Name::Interrupts => interrupts::run(options),
        Name::Profile => profile::run(options),
        Name::Load => load::run(options),
        Name::Firewall => firewall::run(options),
        Name::Flood => flood::run(options),
        Name::Rules => flood::load_rules(options),
        Name::Fairness => fairness::under_a_cap(options),
        Name::Shares => fairness::shares(options),
        Name::Workers => workers::run(options),
        Name::Threads => threads::run(options),
        Name::Clients => crowds::clients(options),
        Name::Stalls => crowds::stalls(options),
        Name::Wan => wan::run(options),
        Name::Browsers => browsers::run(options),
    }
}

fn kernel_release() -> String {
    rustix::system::uname().release().to_string_lossy().into()
}

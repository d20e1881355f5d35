//! `qxdp doctor`: reports on a host, and changes nothing unless it is told to try the modes.

mod checks;
mod finding;
mod host;
mod steering;
mod trial;

use std::io::{self, Write};

use anyhow::{Result, ensure};
use clap::Args;
use quinn_xdp::Interface;
use qxdp_udp::internal::{
    QueueList,
    probe::{Survey, Surveys},
};
use serde_json::{Value, json};

use crate::get;
use finding::{Finding, Status};
use host::Host;
use trial::Trial;

/// Check whether an interface is ready for AF_XDP
///
/// Without --try, nothing is changed. Exits with 1 if something would keep AF_XDP from working,
/// or if no mode that was tried worked. Warnings alone do not.
#[derive(Args)]
#[command(after_help = "Example:
  qxdp doctor eth0
  qxdp doctor bond0 --queues 0-3 --port 443
  qxdp doctor eth0 --try --peer https://example.com/big.iso --json")]
pub(crate) struct Options {
    /// The interface, or `auto` for those of the default routes
    #[arg(value_name = "IF")]
    interface: String,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    /// Check the firewall and NAT for this UDP port [default: for any]
    #[arg(long)]
    port: Option<u16>,
    /// Check for a process that owns only these queues, and print its flow-steering rule
    #[arg(long, value_name = "LIST", value_parser = QueueList::parse)]
    queues: Option<QueueList>,
    /// Open the interface in each mode, which may reset its link several times. Nothing is tried
    /// while a check shows a problem
    #[arg(long = "try")]
    try_modes: bool,
    /// Also download this over HTTP/3 in each mode, for up to 10 s each
    #[arg(long, value_name = "URL", requires = "try_modes", value_parser = get::Target::parse)]
    peer: Option<get::Target>,
    #[command(flatten)]
    trust: get::TrustFlags,
}

pub(crate) fn run(options: &Options) -> Result<()> {
    let trust = options.peer.as_ref().map(|_| options.trust.get()).transpose()?;
    let queues = options.queues.as_ref().map(|list| list.0.clone());
    let Surveys { name, nics } = &Surveys::new(&options.interface, options.port, queues.clone())?;
    let reports: Vec<_> =
        nics.iter().map(|nic| NicReport::new(nic, queues.as_deref(), options.port)).collect();
    let is_healthy = reports.iter().all(NicReport::is_healthy);
    let mut stdout = io::stdout().lock();
    if !options.json {
        for report in &reports {
            report.print(&mut stdout, name)?;
        }
    }

    let mut trials = Vec::new();
    if options.try_modes && is_healthy {
        writeln!(
            io::stderr(),
            "Trying each mode on {name}. This may reset its link several times, which interrupts \
             all its traffic, and may leave LRO and hardware GRO off."
        )?;
        let mut builder = Interface::builder(&options.interface);
        if let Some(queues) = queues {
            builder = builder.queues(queues);
        }
        let peer = options.peer.as_ref().zip(trust.as_ref());
        for mode in trial::modes(peer.is_some()) {
            let trial = Trial::run(builder.clone(), mode, nics, peer);
            if !options.json {
                writeln!(stdout, "{trial}")?;
            }
            trials.push(trial);
        }
    }

    if options.json {
        let trials = options.try_modes.then_some(&trials[..]);
        writeln!(stdout, "{}", json_report(name, &reports, trials))?;
    }
    ensure!(is_healthy, "AF_XDP will not work on {name} until each problem above is fixed");
    ensure!(!options.try_modes || trials.iter().any(Trial::succeeded), "no mode worked on {name}");
    Ok(())
}

/// The findings for one of the NICs that carry the interface.
struct NicReport {
    name: String,
    findings: Vec<Finding>,
}

impl NicReport {
    fn new(survey: &Survey, queues: Option<&[u32]>, port: Option<u16>) -> Self {
        let device = &survey.device;
        let mut findings = checks::all(survey, &Host::read(device), queues.is_some());
        if let Some(queues) = queues {
            findings.push(steering::finding(device, queues, port));
        }
        Self { name: device.name.clone(), findings }
    }

    fn is_healthy(&self) -> bool {
        self.findings.iter().all(|finding| finding.status != Status::Problem)
    }

    fn print(&self, output: &mut impl Write, interface: &str) -> io::Result<()> {
        if self.name != interface {
            writeln!(output, "{}, which carries packets of {interface}:", self.name)?;
        }
        for Finding { name, status, summary, fix, .. } in &self.findings {
            writeln!(output, "{:<8} {:<14} {summary}", status.name(), name.replace('_', " "))?;
            if let Some(fix) = fix {
                writeln!(output, "{:<23} fix: {fix}", "")?;
            }
        }
        Ok(())
    }

    fn to_json(&self) -> Value {
        let checks: Vec<_> = self.findings.iter().map(Finding::to_json).collect();
        json!({ "interface": self.name, "checks": checks })
    }
}

fn json_report(interface: &str, reports: &[NicReport], trials: Option<&[Trial]>) -> String {
    let devices: Vec<_> = reports.iter().map(NicReport::to_json).collect();
    let checks = devices[0]["checks"].clone();
    let mut report = json!({ "interface": interface, "checks": checks, "devices": devices });
    let Some(trials) = trials else {
        return report.to_string();
    };
    report["version"] = env!("CARGO_PKG_VERSION").into();
    report["trials"] = trials.iter().map(Trial::to_json).collect();
    // This form is meant for bug reports, so it must hold no address.
    without_mac_names(&report.to_string())
}

/// udev names some devices after their MAC address, such as `enx020000000001`.
fn without_mac_names(text: &str) -> String {
    let words = text.split_inclusive(|c: char| !c.is_ascii_alphanumeric());
    let redact = |word: &str| match word.as_bytes().first_chunk::<15>() {
        Some([b'e', b'n', b'x', mac @ ..] | [b'w', b'l', b'x', mac @ ..])
            if mac.iter().all(u8::is_ascii_hexdigit) =>
        {
            format!("{}MAC{}", &word[..3], &word[15..])
        }
        _ => word.into(),
    };
    words.map(redact).collect()
}

//! `qxdp doctor`: reports on a host and changes nothing.

mod checks;
mod host;

use std::io::{self, Write};

use anyhow::{Result, ensure};
use clap::Args;
use qxdp_udp::probe::{Device, Privileges};
use serde_json::{Value, json};

use host::Host;

/// Check whether an interface is ready for AF_XDP, without changing anything
///
/// Exits with 1 if something would keep AF_XDP from working. Warnings alone do not.
#[derive(Args)]
#[command(after_help = "Example:\n  qxdp doctor eth0")]
pub(crate) struct Options {
    /// The interface
    #[arg(value_name = "IF")]
    interface: String,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

pub(crate) fn run(options: &Options) -> Result<()> {
    let device = Device::probe(&options.interface)?;
    let findings = checks::all(&device, &Host::read(&device), &Privileges::current());
    let mut stdout = io::stdout().lock();
    if options.json {
        let checks: Vec<_> = findings.iter().map(Finding::to_json).collect();
        writeln!(stdout, "{}", json!({ "interface": device.name, "checks": checks }))?;
    } else {
        for Finding { name, status, summary, fix, .. } in &findings {
            writeln!(stdout, "{:<8} {:<14} {summary}", status.name(), name.replace('_', " "))?;
            if let Some(fix) = fix {
                writeln!(stdout, "{:<23} fix: {fix}", "")?;
            }
        }
    }
    let problems = findings.iter().filter(|finding| finding.status == Status::Problem).count();
    ensure!(
        problems == 0,
        "AF_XDP will not work on {} until each problem above is fixed",
        device.name
    );
    Ok(())
}

struct Finding {
    name: &'static str,
    status: Status,
    summary: String,
    value: Value,
    fix: Option<String>,
}

impl Finding {
    fn ok(name: &'static str, value: impl Into<Value>, summary: impl Into<String>) -> Self {
        Self { name, status: Status::Ok, summary: summary.into(), value: value.into(), fix: None }
    }

    /// Marks the finding if `wrong` holds and nothing has marked it yet.
    fn unless(mut self, wrong: bool, status: Status, why: &str, fix: impl Into<String>) -> Self {
        if wrong && self.status == Status::Ok {
            (self.status, self.fix) = (status, Some(fix.into()));
            self.summary = format!("{}: {why}", self.summary);
        }
        self
    }

    fn to_json(&self) -> Value {
        json!({ "name": self.name, "status": self.status.name(), "value": self.value, "summary": self.summary, "fix": self.fix })
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Status {
    Ok,
    /// AF_XDP works, but not as well or not as one might expect.
    Warning,
    Problem,
}

impl Status {
    fn name(self) -> &'static str {
        match self {
            Self::Ok => "ok",
            Self::Warning => "warning",
            Self::Problem => "problem",
        }
    }
}

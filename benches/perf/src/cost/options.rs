//! The command line of `bench cost`.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::{Parser, ValueEnum, value_parser};

use super::cases::{Case, Contestant};

pub(crate) const VIEWERS: u32 = 40;

/// Count the instructions that a server runs in an emulated guest, with its kernel and NIC driver
#[derive(Parser)]
#[command(override_usage = "cargo xtask bench cost [OPTIONS]", args_override_self = true)]
pub(crate) struct Options {
    /// Print one JSON object
    #[arg(long)]
    pub(super) json: bool,
    /// Run only these cases
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    case: Vec<Case>,
    /// Run only these contestants
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    contestant: Vec<Contestant>,
    /// Counts for each contestant, of which the median is reported
    #[arg(long, default_value_t = 1, value_parser = value_parser!(u32).range(1..=100))]
    pub(super) rounds: u32,
    /// A third of the time for which `viewers` is counted
    #[arg(long, default_value_t = 1000, value_parser = value_parser!(u64).range(100..=30_000))]
    pub(super) milliseconds: u64,
    /// The clients in `viewers`. A slow host cannot keep the default's paths full
    #[arg(long, default_value_t = VIEWERS, value_parser = value_parser!(u32).range(1..=1000))]
    pub(super) viewers: u32,
    /// Measure this build of qxdp [default: the checkout's]
    #[arg(long, value_name = "PROGRAM")]
    pub(super) qxdp: Option<PathBuf>,
    /// The qxdp-perf that goes with it [default: the one in the same folder]
    #[arg(long, value_name = "PROGRAM", requires = "qxdp")]
    pub(super) perf: Option<PathBuf>,
}

impl Options {
    /// What to count, in order.
    pub(super) fn plan(&self) -> Result<Vec<(Case, Contestant)>> {
        let mut plan = Vec::new();
        for &case in Case::value_variants() {
            if !self.case.is_empty() && !self.case.contains(&case) {
                continue;
            }
            for &contestant in case.contestants() {
                if self.contestant.is_empty() || self.contestant.contains(&contestant) {
                    plan.push((case, contestant));
                }
            }
        }
        ensure!(!plan.is_empty(), "those cases have no such contestant: drop --contestant");
        Ok(plan)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn flags_narrow_the_plan_and_may_not_empty_it() {
        let plan = |line: &str| Options::try_parse_from(format!("cost {line}").split(' '))?.plan();
        assert_eq!(
            plan("--case udp,file --contestant xdp-only").unwrap(),
            [(Case::File, Contestant::XdpOnly), (Case::Udp, Contestant::XdpOnly)]
        );
        for line in ["--case udp --contestant gtlsserver", "--case nothing", "--rounds 0"] {
            assert!(plan(line).is_err(), "{line}");
        }
    }
}

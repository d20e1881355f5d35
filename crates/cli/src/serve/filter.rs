//! The flags that make the filter's rules.

use std::{
    fs::File,
    io::Read,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use clap::Args;
use quinn_xdp::{Interface, Rules};

const MAX_FILE: u64 = 64 << 20;

#[derive(Args)]
#[command(next_help_heading = "Filter (UDP only; the longest matching prefix wins)")]
pub(super) struct FilterFlags {
    /// Let in this address or prefix. Without --deny or --deny-file, all others are denied
    #[arg(long, value_name = "CIDR")]
    allow: Vec<String>,
    /// Drop packets from this address or prefix
    #[arg(long, value_name = "CIDR")]
    deny: Vec<String>,
    /// Deny each address or prefix in this file, one to a line. SIGHUP reads it again
    #[arg(long, value_name = "FILE")]
    deny_file: Option<PathBuf>,
    /// Packets a second from each IPv4 address or IPv6 /64
    #[arg(long, value_name = "PPS")]
    source_rate: Option<u32>,
}

impl FilterFlags {
    /// `None` if nothing is to be filtered, now or later.
    pub(super) fn rules(&self) -> Result<Option<Rules>> {
        let mut rules = Rules::new();
        for prefix in &self.allow {
            rules.allow(prefix).context("--allow")?;
        }
        for prefix in &self.deny {
            rules.deny(prefix).context("--deny")?;
        }
        if let Some(path) = &self.deny_file {
            read(path, &mut rules).with_context(|| format!("cannot use {path:?}"))?;
        } else if self.deny.is_empty() && !self.allow.is_empty() {
            for everyone in ["0.0.0.0/0", "::/0"] {
                // A prefix that is both allowed and denied would be denied.
                if !self.allow.iter().any(|prefix| {
                    prefix.ends_with("/0") && prefix.contains(':') == everyone.contains(':')
                }) {
                    rules.deny(everyone)?;
                }
            }
        }
        if let Some(rate) = self.source_rate {
            rules.source_rate(rate)?;
        }
        let wanted =
            rules.prefix_count() > 0 || self.deny_file.is_some() || self.source_rate.is_some();
        Ok(wanted.then_some(rules))
    }

    pub(super) fn reload(&self, nic: &Interface) {
        let reload = || {
            let rules = self
                .rules()?
                .filter(|_| self.deny_file.is_some())
                .context("there is no --deny-file")?;
            let count = rules.prefix_count();
            nic.set_rules(rules)?;
            anyhow::Ok(count)
        };
        match reload() {
            Ok(count) => tracing::info!("loaded {count} prefixes"),
            Err(error) => tracing::error!("keeping the old rules: {error:#}"),
        }
    }
}

fn read(path: &Path, rules: &mut Rules) -> Result<()> {
    let mut list = Vec::new();
    File::open(path)?.take(MAX_FILE + 1).read_to_end(&mut list)?;
    ensure!(list.len() as u64 <= MAX_FILE, "it is over 64 MiB: remove comments or entries");
    rules.deny_list(&list)?;
    Ok(())
}

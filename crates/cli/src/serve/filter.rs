//! The flags and the files that make the filter's rules.

use std::{
    borrow::Cow,
    fs::File,
    io::Read,
    net::IpAddr,
    path::{Path, PathBuf},
    sync::Weak,
};

use anyhow::{Context, Result, ensure};
use clap::Args;
use quinn_xdp::{Interface, Rules};
use qxdp_h3::{Server, SourceFilter};

use super::input_file::can_be_read_again;

const MAX_LIST_BYTES: u64 = 64 << 20;

#[derive(Args, Clone)]
#[command(
    next_help_heading = "Filter (for UDP and TCP, but not --metrics; the longest matching prefix wins)"
)]
pub(super) struct FilterFlags {
    /// Let in this address or prefix. Without --deny or --deny-file, all others are denied
    #[arg(long, value_name = "CIDR")]
    allow: Vec<String>,
    /// The same for each entry of this list. SIGHUP reads it again. Repeatable
    #[arg(long, value_name = "FILE")]
    allow_file: Vec<PathBuf>,
    /// Drop packets and reset TCP connections from this address or prefix
    #[arg(long, value_name = "CIDR")]
    deny: Vec<String>,
    /// Deny each address, prefix or range in this list. SIGHUP reads it again. Repeatable
    #[arg(long, value_name = "FILE")]
    deny_file: Vec<PathBuf>,
    /// Packets a second from each IPv4 address or IPv6 /64. Over TCP, each connection and each
    /// request counts as one
    #[arg(long, value_name = "PPS")]
    source_rate: Option<u32>,
}

impl FilterFlags {
    pub(super) fn source(&self) -> Filter {
        let mut lists = Vec::new();
        for (paths, allow) in [(&self.allow_file, true), (&self.deny_file, false)] {
            for path in paths {
                lists.push(List { path: path.clone(), allow, piped: None });
            }
        }
        Filter { flags: self.clone(), lists }
    }
}

pub(super) struct Filter {
    flags: FilterFlags,
    lists: Vec<List>,
}

struct List {
    path: PathBuf,
    allow: bool,
    /// What came from a pipe, which cannot be read twice.
    piped: Option<Rules>,
}

impl Filter {
    /// `None` if nothing is to be filtered, now or later.
    pub(super) fn rules(&mut self) -> Result<Option<Rules>> {
        let (rules, empty) = self.read(false)?;
        for path in empty {
            tracing::warn!("{path:?} has no entries: check that it was fetched whole");
        }
        Ok(rules)
    }

    pub(super) fn reload(&mut self, nic: &Interface, server: &Server) -> Result<()> {
        if self.lists.is_empty() {
            return Ok(());
        }
        let (rules, empty) = self.read(true)?;
        let rules = rules.unwrap_or_default();
        let count = rules.prefix_count();
        nic.set_rules(rules)?;
        server.recheck_sources();
        for path in empty {
            tracing::warn!(
                "{path:?} has no entries, so any rules that it had are gone: check that it was fetched whole"
            );
        }
        tracing::info!("loaded {count} prefixes");
        Ok(())
    }

    pub(super) fn files(&self) -> impl Iterator<Item = &Path> {
        self.lists.iter().map(|list| &*list.path)
    }

    /// The rules, and the lists that have no entry.
    fn read(&mut self, is_reload: bool) -> Result<(Option<Rules>, Vec<PathBuf>)> {
        let flags = &self.flags;
        let mut rules = Rules::new();
        let mut empty = Vec::new();
        for prefix in &flags.allow {
            rules.allow(prefix).context("--allow")?;
        }
        for prefix in &flags.deny {
            rules.deny(prefix).context("--deny")?;
        }
        for list in &mut self.lists {
            let path = list.path.clone();
            let context = || format!("cannot use {path:?}");
            let entries = list.read(is_reload).with_context(context)?;
            rules.merge(&entries).with_context(context)?;
            if entries.prefix_count() == 0 {
                empty.push(path);
            }
        }
        let allows = !flags.allow.is_empty() || !flags.allow_file.is_empty();
        if allows && flags.deny.is_empty() && flags.deny_file.is_empty() {
            rules.deny_others()?;
        }
        if let Some(rate) = flags.source_rate {
            rules.source_rate(rate)?;
        }
        let wanted =
            rules.prefix_count() > 0 || !self.lists.is_empty() || flags.source_rate.is_some();
        Ok((wanted.then_some(rules), empty))
    }
}

/// Applies the interface's rules to TCP, so that both transports share the rates and the counters.
///
/// The thread that reloads holds the server, and must not keep the interface from closing.
pub(super) struct TcpFilter(pub(super) Weak<Interface>);

impl SourceFilter for TcpFilter {
    fn admits(&self, source: IpAddr) -> bool {
        self.0.upgrade().is_some_and(|nic| nic.admits(source))
    }

    fn bans(&self, source: IpAddr) -> bool {
        self.0.upgrade().is_none_or(|nic| nic.denies(source))
    }
}

impl List {
    fn read(&mut self, is_reload: bool) -> Result<Cow<'_, Rules>> {
        if self.piped.is_none() {
            if can_be_read_again(&self.path) {
                return self.parse().map(Cow::Owned);
            }
            ensure!(!is_reload, "it is no longer a regular file");
            self.piped = Some(self.parse()?);
        }
        Ok(self.piped.as_ref().map(Cow::Borrowed).unwrap_or_default())
    }

    fn parse(&self) -> Result<Rules> {
        const TOO_LONG: &str = "it is over 64 MiB: remove comments or entries";
        let file = File::open(&self.path)?;
        ensure!(file.metadata()?.len() <= MAX_LIST_BYTES, TOO_LONG);
        // A pipe has no length, and a file may grow.
        let mut text = file.take(MAX_LIST_BYTES + 1);
        let parse = if self.allow { Rules::from_allow_list } else { Rules::from_deny_list };
        let rules = parse(&mut text);
        ensure!(text.limit() > 0, TOO_LONG);
        Ok(rules?)
    }
}

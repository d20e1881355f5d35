//! The flags that say where a benchmark's two ends run.

use std::{net::IpAddr, path::PathBuf, process::Command};

use anyhow::{Context, Result, ensure};
use clap::Args;
use rustix::thread::CpuSet;

use super::{End, Link};

/// By default, the ends run in namespaces on this machine.
#[derive(Args, Clone, Default)]
#[command(next_help_heading = "Two real hosts, in place of namespaces")]
pub(crate) struct Hosts {
    /// A command that runs its arguments as root on the server, such as 'ssh root@a'
    #[arg(long, requires_all = ["client_prefix", "server_address", "server_interface", "client_interface"])]
    server_prefix: Option<String>,
    /// The same for the client
    #[arg(long, requires = "server_prefix")]
    client_prefix: Option<String>,
    /// The server's address on the link to measure. UDP port 4433 is used
    #[arg(long, requires = "server_prefix")]
    pub(super) server_address: Option<IpAddr>,
    #[arg(long, requires = "server_prefix")]
    server_interface: Option<String>,
    #[arg(long, requires = "server_prefix")]
    client_interface: Option<String>,
    /// Have the contestants that keep to AF_XDP name the mode zero-copy, and not native
    #[arg(long, requires = "server_prefix")]
    pub(super) zero_copy: bool,
    /// The path of qxdp-perf on both hosts [default: the same as here]
    #[arg(long)]
    pub(super) program: Option<PathBuf>,
    /// The server's core [default: the first of this machine]
    #[arg(long)]
    server_core: Option<usize>,
    /// The client's core [default: the last of this machine]
    #[arg(long)]
    client_core: Option<usize>,
}

impl Hosts {
    pub(crate) fn on_cores(server: usize, client: usize) -> Self {
        Self { server_core: Some(server), client_core: Some(client), ..Self::default() }
    }

    pub(crate) fn are_real(&self) -> bool {
        self.server_prefix.is_some()
    }

    /// The name of the link that is really used.
    pub(crate) fn describe(&self, link: Link) -> &'static str {
        match link {
            _ if self.are_real() => "real hosts",
            Link::Wire => "wire",
            Link::Segmenting => "segmenting",
            Link::Veth => "veth",
            Link::Loopback => "loopback",
        }
    }

    /// The server's core and the client's.
    pub(super) fn cores(&self) -> Result<[usize; 2]> {
        const TOO_FEW: &str = "benchmarks need two cores";
        let mut free = qxdp_lab::cores()?.into_iter();
        let server = self.server_core.or_else(|| free.next()).context(TOO_FEW)?;
        let client = self.client_core.or_else(|| free.next_back()).context(TOO_FEW)?;
        ensure!(server.max(client) < CpuSet::MAX_CPU, "there is no such core");
        Ok([server, client])
    }

    pub(super) fn interface(&self, end: End) -> &str {
        let named = match end {
            End::Server => &self.server_interface,
            End::Client => &self.client_interface,
        };
        named.as_deref().unwrap_or("eth0")
    }

    /// A command that runs its arguments on a real host.
    pub(super) fn prefix(&self, end: End) -> Command {
        let prefix = match end {
            End::Server => &self.server_prefix,
            End::Client => &self.client_prefix,
        };
        let mut words = prefix.as_deref().unwrap_or_default().split_whitespace();
        let mut command = Command::new(words.next().unwrap_or("env"));
        command.args(words);
        command
    }
}

//! The command line of `bench`.

use std::path::PathBuf;

use anyhow::Result;
use clap::{Args, ValueEnum, value_parser};

use super::{viewers, wan};
use crate::testbed::{Hosts, Link, Testbed};

/// Run one benchmark
#[derive(Args, Clone)]
#[command(
    after_help = "`cargo xtask bench cost` counts instructions under QEMU, and has its own --help."
)]
pub(crate) struct Options {
    pub(super) name: Name,
    /// Print one JSON object, with every run and the settings that took effect
    #[arg(long)]
    pub(super) json: bool,
    /// Turns for each contestant
    #[arg(long, default_value_t = 7, value_parser = value_parser!(u32).range(1..=1000))]
    pub(super) rounds: u32,
    /// The length of one run
    #[arg(long, default_value_t = 1000, value_parser = value_parser!(u64).range(100..=30_000))]
    pub(super) milliseconds: u64,
    /// Packets a second in `flood` and `tcp-flood`
    #[arg(long, default_value_t = 100_000, value_parser = value_parser!(u32).range(1..=1_000_000))]
    pub(super) flood_rate: u32,
    /// Give each connection in `requests` or `shares` a socket of its own
    #[arg(long)]
    pub(super) own_sockets: bool,
    /// Role flags for both ends, such as '--stack xdp --batch-size 8'. Give it twice or more to
    /// replace the contestants of a comparison, of `threads`, or of `viewers` on `wire`
    #[arg(long, value_name = "FLAGS", allow_hyphen_values = true)]
    pub(super) contestant: Vec<String>,
    /// Another build of qxdp-perf, to take turns with this one in a comparison or in `fairness`
    #[arg(long, value_name = "PROGRAM")]
    pub(super) against: Option<PathBuf>,
    /// The folder for `report`
    #[arg(long, default_value = "report")]
    pub(super) output: PathBuf,
    #[command(flatten)]
    pub(super) viewers: viewers::Settings,
    #[command(flatten)]
    pub(super) wan: wan::Selection,
    #[command(flatten)]
    pub(super) hosts: Hosts,
}

impl Options {
    pub(super) fn testbed(&self, link: Link) -> Result<Testbed<'_>> {
        Testbed::new(&self.hosts, link, 1)
    }

    /// Each contestant's name and flags. Those of `--contestant` are named by their flags.
    pub(super) fn contestants_or<'a>(
        &'a self,
        defaults: &[(&'a str, &'a str)],
    ) -> Vec<(&'a str, &'a str)> {
        if self.contestant.is_empty() {
            return defaults.to_vec();
        }
        self.contestant.iter().map(|flags| (&**flags, &**flags)).collect()
    }

    /// Build 0 is this program. Build 1 is the program that `--against` names, if there is one.
    pub(super) fn testbed_of_build(&self, link: Link, build: usize) -> Result<Testbed<'_>> {
        let mut testbed = self.testbed(link)?;
        if let Some(program) = &self.against
            && build == 1
        {
            testbed.program.clone_from(program);
        }
        Ok(testbed)
    }
}

#[derive(Clone, Copy, ValueEnum)]
pub(super) enum Name {
    /// The main comparisons and sweeps, as JSON and as a page with plots
    Report,
    /// `kernel` against itself, which shows how far a ratio strays by chance
    Noise,
    /// Goodput and server CPU for one download, on `wire`
    Bulk,
    /// The same on a default veth pair, to a kernel socket and to this stack
    BulkVeth,
    /// The same on `wire` at an MTU of 9,000, against ourselves at 1,500 and `kernel` at 9,000
    BulkJumbo,
    /// Requests a second, with 200 connections that fetch 1 KiB in turn, on `wire`
    Requests,
    /// `bulk` with noq, on plain streams
    BulkNoq,
    /// `requests` with noq, on plain streams
    RequestsNoq,
    /// The median time of one 64-byte request at a time, on `veth`
    Latency,
    /// The same with the wait mode `spin`
    LatencySpin,
    /// 64-byte datagrams delivered a second, on `wire`
    Udp,
    /// 64-byte echoes a second with a million peers and 130,000 routes, against one peer
    UdpPeers,
    /// The cost of a 64-byte echo with 1,000 sockets on the interface, against one socket
    Sockets,
    /// The sender's CPU time for a 1,452-byte datagram, with checksum offload and without
    Offload,
    /// The same with `send_in_place`
    OffloadInPlace,
    /// Short HTTP/1.1 connections a second, on TCP in user space and on the kernel's
    Tcp,
    /// The same under a UDP flood, with and without the filter
    TcpFlood,
    /// Goodput of one download over loopback, with sockets of an attached interface and of none
    Loopback,
    /// Server CPU for a 256 MiB file, from `qxdp serve`, nginx and ngtcp2
    Peers,
    /// The same for a request for a 1 KiB file
    Files,
    /// The same for a new connection with one request
    Handshakes,
    /// Instructions in a guest, and server CPU on `wire`, for many clients on paths of 2 Mbit/s
    Viewers,
    /// Server CPU and latency under the default wait, against the wait mode `block`
    Waits,
    /// Goodput against batch size
    Batch,
    /// Goodput against ring size
    Ring,
    /// Goodput and datagrams a second against the size of the receive ring alone
    RxRing,
    /// Goodput against frame size
    Frame,
    /// Goodput with and without UDP checksums
    Checksum,
    /// Request latency, and CPU use under light load, against spin time
    Spin,
    /// Goodput, and the time of a new connection's first fetch, against the frequency of ACKs
    Acks,
    /// Goodput against QUIC's receive window
    Window,
    /// The application and its interrupts on one core and on two
    Interrupts,
    /// The server's CPU time by category, from perf
    Profile,
    /// Round-trip latency against offered load, for each wait mode of the reflector
    Load,
    /// Requests, and echoes to 100,000 flows, behind ufw and on a host with no rules
    Firewall,
    /// Goodput under a flood, with and without the filter
    Flood,
    /// Eight downloads and a ninth connection's small requests, under a cap of 200 Mbit/s
    Fairness,
    /// The Jain index of 1,000 downloads on each path, with and without a cap of 200 Mbit/s
    Shares,
    /// Goodput and requests a second with one worker and with two
    Workers,
    /// Server CPU for fan-out and ingest, with one endpoint on tokio's multi-threaded runtime
    Threads,
    /// The memory of `qxdp serve` before, while and after up to 1,000 clients fetch 1 MiB at once
    Clients,
    /// Goodput 50 ms away, and memory, beside up to 10,000 connections with 100 unread downloads each
    Stalls,
    /// Short and long downloads over ten slow, distant or lossy paths, against gtlsserver
    Wan,
    /// A page and five large files in Chromium and Firefox, 80 ms away, against gtlsserver
    Browsers,
    /// The time to load 100,000 prefixes into the filter
    Rules,
}

impl Name {
    pub(super) fn compares_builds(self) -> bool {
        use Name::*;
        matches!(self, Noise | Bulk | BulkVeth | Requests | Latency | LatencySpin | Udp | Fairness)
    }

    pub(super) fn label(self) -> String {
        self.to_possible_value().map(|name| name.get_name().into()).unwrap_or_default()
    }

    /// The benchmark's line in `--help`.
    pub(super) fn about(self) -> String {
        let help = self.to_possible_value().and_then(|name| name.get_help().cloned());
        help.unwrap_or_default().to_string()
    }
}

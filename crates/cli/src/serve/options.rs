//! The flags of `qxdp serve`.

use std::{net::SocketAddr, path::PathBuf, time::Duration};

use clap::{Args, value_parser};
use qxdp_h3::Limits;

use super::{
    access_log::Format, balancer::BalancerFlags, filter, folders::SiteFlags, workers::Congestion,
};
use crate::{datapath, units};

/// Serve a folder over HTTP/3
///
/// SIGTERM or SIGINT finishes the open requests and stops. SIGHUP reads the certificates, the
/// lists and the key file again, and reopens the access log.
#[derive(Args)]
#[command(after_help = "Example:
  qxdp serve /srv/www --listen '[::]:443' --interface eth0 --cert cert.pem --key key.pem

A mirror with two names, behind a router that forwards 443 to 4433 and 80 to 8080:
  qxdp serve /srv/a --host b.example.com=/srv/b --listen 192.0.2.1:4433 --listen '[2001:db8::1]:4433' \\
    --cert a.pem --key a.key --cert b.pem --key b.key --tcp --redirect '[::]:8080' --alt-svc-port 443 \\
    --hide-dotfiles --precompressed --header 'Cache-Control: max-age=60' --state-dir /var/lib/qxdp \\
    --deny-file drop.json --deny-file local.txt --allow-file friends.txt --response-memory 1024 \\
    --access-log access.log --access-log-format json --congestion cubic

A single-page app on several replicas, whose files a page from another origin may read:
  qxdp serve /srv/app --listen '[::]:443' --cert cert.pem --key key.pem --tcp --etag date \\
    --fallback-page /srv/app/index.html --not-found-page /srv/app/404.html --cors https://example.com

Upgrade with no outage, by running the same command again:
  qxdp serve /srv/www --listen '[::]:443' --interface eth0 --cert cert.pem --key key.pem \\
    --handover /run/qxdp.sock

On the uplinks, whatever becomes of them, and ahead of another XDP program:
  qxdp serve /srv/www --listen '[::]:443' --interface auto --follow-devices \\
    --next-program /sys/fs/bpf/firewall

On two queues of each of two NICs, whose hooks belong to a program that calls ours:
  qxdp serve /srv/www --listen '[::]:443' --interface eth0 --interface eth1 --queues 2-3 \\
    --pin-program /sys/fs/bpf/qxdp

Behind a QUIC-LB load balancer, whose key changes with SIGHUP:
  qxdp serve /srv/www --listen 203.0.113.1:443 --cert cert.pem --key key.pem \\
    --lb-host-id 0001 --lb-key-file lb.key --lb-id-lifetime 60")]
pub(crate) struct Options {
    /// A UDP address to listen on, such as [::]:4433 for IPv6 and IPv4. Repeatable
    #[arg(long, value_name = "ADDR:PORT", required = true, value_parser = units::socket_address)]
    pub(super) listen: Vec<SocketAddr>,
    /// A certificate chain, which is read again when it changes. Repeat it for other host names.
    /// Without it, the server makes a certificate and says how to trust it
    #[arg(long, value_name = "FILE")]
    pub(super) cert: Vec<PathBuf>,
    /// The private key of each --cert, unless the keys are in those files
    #[arg(long, value_name = "FILE", requires = "cert")]
    pub(super) key: Vec<PathBuf>,
    /// Also serve HTTP/1.1 and HTTP/2, with Alt-Svc, for browsers [default address: those of --listen]
    #[arg(long, value_name = "ADDR:PORT", require_equals = true, value_parser = units::socket_address)]
    pub(super) tcp: Option<Option<SocketAddr>>,
    /// Redirect plain HTTP on this address to HTTPS. Repeatable
    #[arg(long, value_name = "ADDR:PORT", value_parser = units::socket_address)]
    pub(super) redirect: Vec<SocketAddr>,
    /// The port that clients reach us on, for Alt-Svc and --redirect, if a router changes it
    #[arg(long, value_name = "PORT", value_parser = value_parser!(u16).range(1..))]
    pub(super) alt_svc_port: Option<u16>,
    /// Keep keys here, so that after a crash clients learn at once that their connections are gone
    #[arg(long, value_name = "DIR")]
    pub(super) state_dir: Option<PathBuf>,
    /// Take over from the process that listens on this Unix socket, if any, and then listen on it
    #[arg(long, value_name = "PATH")]
    pub(super) handover: Option<PathBuf>,
    /// Append a line for each response to this file, or to standard output for -
    #[arg(long, value_name = "FILE")]
    pub(super) access_log: Option<PathBuf>,
    /// The form of those lines
    #[arg(
        long,
        value_enum,
        value_name = "FORMAT",
        default_value = "text",
        requires = "access_log"
    )]
    pub(super) access_log_format: Format,
    /// Serve the counters in Prometheus format, over plain HTTP
    #[arg(long, value_name = "ADDR:PORT", value_parser = units::socket_address)]
    pub(super) metrics: Option<SocketAddr>,
    /// Endpoints to run, each on a thread of its own
    #[arg(long, value_name = "N", default_value_t = 1)]
    pub(super) workers: usize,
    /// The cores to pin the workers to, such as 2,3 or 0-7 [default: all in turn, for several workers]
    #[arg(long, value_name = "LIST", value_delimiter = ',', value_parser = super::cores::parse_range)]
    pub(super) cores: Vec<std::ops::RangeInclusive<usize>>,
    /// The congestion controller for HTTP/3
    #[arg(long, value_enum, value_name = "NAME", default_value = "bbr")]
    pub(super) congestion: Congestion,
    /// Cap the sending rate over UDP, and share it fairly, such as 100mbit
    #[arg(long, value_name = "RATE", value_parser = qxdp_udp::internal::units::rate)]
    pub(super) max_rate: Option<u64>,
    #[command(flatten)]
    pub(super) site: SiteFlags,
    #[command(flatten)]
    pub(super) datapath: datapath::Flags,
    #[command(flatten)]
    pub(super) filter: filter::FilterFlags,
    #[command(flatten)]
    pub(super) limits: LimitFlags,
    #[command(flatten)]
    pub(super) balancer: BalancerFlags,
}

#[derive(Args)]
#[command(next_help_heading = "Limits")]
pub(super) struct LimitFlags {
    /// Open connections. Past it, a stalled reader is cut off, or else the newcomer is refused
    /// [default: 10000, or as many as fit into memory]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    max_connections: Option<u32>,
    /// Unfinished handshakes, past which clients get a Retry. 0 means always
    #[arg(long, value_name = "N", default_value_t = 64)]
    max_handshakes: u32,
    /// Requests at once on one connection
    #[arg(long, value_name = "N", default_value_t = 100, value_parser = value_parser!(u32).range(1..=10_000))]
    max_streams: u32,
    /// Bytes of headers in a request
    #[arg(long, value_name = "BYTES", default_value_t = 16_384, value_parser = value_parser!(u32).range(1024..=1 << 20))]
    max_header_size: u32,
    /// Close a connection after this long without a request or a packet
    #[arg(long, value_name = "SECONDS", default_value = "30", value_parser = units::seconds)]
    idle_timeout: Duration,
    /// How long clients have to finish their downloads and close after SIGTERM
    #[arg(long, value_name = "SECONDS", default_value = "10", value_parser = units::seconds)]
    drain_timeout: Duration,
    /// Memory for all responses together. When it runs short, stalled readers are cut off first
    /// [default: 512, or half of the memory that is left]
    #[arg(long, value_name = "MIB", value_parser = value_parser!(u32).range(16..=1 << 20))]
    response_memory: Option<u32>,
}

impl LimitFlags {
    /// Lays the flags over the defaults in `limits`.
    pub(super) fn over(&self, mut limits: Limits) -> Limits {
        if let Some(connections) = self.max_connections {
            limits.connections = connections as usize;
        }
        limits.handshakes = self.max_handshakes as usize;
        limits.streams = self.max_streams;
        limits.header_bytes = self.max_header_size;
        limits.idle_timeout = self.idle_timeout;
        limits.drain_timeout = self.drain_timeout;
        if let Some(mebibytes) = self.response_memory {
            limits.response_memory = (mebibytes as usize) << 20;
        }
        limits
    }
}

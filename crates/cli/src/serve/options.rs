//! The flags of `qxdp serve`.

use std::{fs::File, io::Read, net::SocketAddr, path::PathBuf, time::Duration};

use anyhow::{Context, Result};
use clap::{Args, value_parser};
use quinn_xdp::ConnectionIds;
use qxdp_h3::Limits;

use super::filter;
use crate::{datapath, units};

/// Serve a folder over HTTP/3
///
/// SIGTERM or SIGINT finishes the open requests and stops. SIGHUP reads --deny-file again.
#[derive(Args)]
#[command(
    after_help = "Example:\n  qxdp serve /srv/www --listen '[::]:443' --interface eth0 --cert cert.pem --key key.pem"
)]
pub(crate) struct Options {
    /// The folder to serve
    #[arg(value_name = "DIR")]
    pub(super) folder: PathBuf,
    /// The UDP address to listen on, such as [::]:4433 for IPv6 and IPv4
    #[arg(long, value_name = "ADDR:PORT")]
    pub(super) listen: SocketAddr,
    /// The certificate chain. Without it, the server makes a certificate and says how to trust it
    #[arg(long, value_name = "FILE")]
    pub(super) cert: Option<PathBuf>,
    /// The private key, unless it is in the --cert file
    #[arg(long, value_name = "FILE", requires = "cert")]
    pub(super) key: Option<PathBuf>,
    /// List folders that have no index.html
    #[arg(long)]
    pub(super) listings: bool,
    /// Serve /synthetic/SIZE (such as 64, 1K or 2G) from memory
    #[arg(long)]
    pub(super) synthetic: bool,
    /// Also serve HTTPS over TCP, with Alt-Svc, for browsers [default address: that of --listen]
    #[arg(long, value_name = "ADDR:PORT", require_equals = true)]
    pub(super) tcp: Option<Option<SocketAddr>>,
    /// Append a line for each response to this file, or to standard output for -
    #[arg(long, value_name = "FILE")]
    pub(super) access_log: Option<PathBuf>,
    /// Serve the counters in Prometheus format, over plain HTTP
    #[arg(long, value_name = "ADDR:PORT")]
    pub(super) metrics: Option<SocketAddr>,
    /// Endpoints to run, each on a thread of its own
    #[arg(long, value_name = "N", default_value_t = 1)]
    pub(super) workers: usize,
    /// The cores to pin the workers to, such as 2,3 [default: all in turn, for several workers]
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    pub(super) cores: Vec<usize>,
    /// Cap the sending rate over UDP, and share it fairly, such as 100mbit
    #[arg(long, value_name = "RATE", value_parser = units::rate)]
    pub(super) max_rate: Option<u64>,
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
    /// Open connections, past which new ones are refused
    #[arg(long, value_name = "N", default_value_t = 10_000, value_parser = value_parser!(u32).range(1..))]
    max_connections: u32,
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
    /// How long open requests may take to finish after SIGTERM
    #[arg(long, value_name = "SECONDS", default_value = "10", value_parser = units::seconds)]
    drain_timeout: Duration,
}

impl LimitFlags {
    pub(super) fn get(&self) -> Limits {
        let mut limits = Limits::default();
        (limits.connections, limits.handshakes) =
            (self.max_connections as usize, self.max_handshakes as usize);
        (limits.streams, limits.header_bytes) = (self.max_streams, self.max_header_size);
        (limits.idle_timeout, limits.drain_timeout) = (self.idle_timeout, self.drain_timeout);
        limits
    }
}

#[derive(Args)]
#[command(next_help_heading = "QUIC-LB load balancer")]
pub(super) struct BalancerFlags {
    /// This host's server ID, in hex
    #[arg(long, value_name = "HEX", requires = "lb_key_file")]
    lb_host_id: Option<String>,
    /// A file with the balancer's key: 32 hex digits. Without it, the key is random
    #[arg(long, value_name = "FILE", requires = "lb_host_id")]
    lb_key_file: Option<PathBuf>,
    /// The balancer's configuration ID, 0 to 6
    #[arg(long, value_name = "N", default_value_t = 0)]
    lb_config_id: u8,
    /// Bytes in the nonce
    #[arg(long, value_name = "N", default_value_t = 6)]
    lb_nonce_len: usize,
}

impl BalancerFlags {
    pub(super) fn connection_ids(&self) -> Result<ConnectionIds> {
        let ids = match self.lb_host_id.as_ref().zip(self.lb_key_file.as_ref()) {
            Some((host_id, path)) => {
                let host_id = units::hex(host_id)
                    .context("--lb-host-id is not hex: write whole bytes, such as 002a")?;
                let mut text = Vec::new();
                let read = File::open(path).and_then(|file| file.take(4096).read_to_end(&mut text));
                read.with_context(|| format!("cannot read the key file {path:?}"))?;
                let key = units::hex(
                    String::from_utf8_lossy(&text).trim_start_matches('\u{feff}').trim(),
                );
                let key = key.and_then(|key| key.try_into().ok());
                let key = key.with_context(|| {
                    format!("{path:?} must hold 32 hex digits: make it with `openssl rand -hex 16`")
                })?;
                ConnectionIds::new(&host_id, key)?
            }
            None => ConnectionIds::random()?,
        };
        Ok(ids.config_id(self.lb_config_id)?.nonce_len(self.lb_nonce_len)?)
    }
}

//! Connecting to a server and fetching from it.

mod connection;
mod error;
mod request;
mod response;

use std::{
    collections::VecDeque,
    io,
    net::{Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket},
    sync::Arc,
    time::Duration,
};

use quinn::{Endpoint, TransportConfig, VarInt, crypto::rustls::QuicClientConfig};
use tokio::{
    task::JoinSet,
    time::{sleep, timeout},
};

use crate::{TlsError, Trust};
pub use connection::Connection;
pub use error::ClientError;
pub use response::Response;

/// The head start that each address has over the next (RFC 8305).
const STAGGER: Duration = Duration::from_millis(250);

/// Makes HTTP/3 connections from an endpoint.
///
/// ```no_run
/// use qxdp_h3::{Client, Trust};
///
/// # async fn run() -> Result<(), Box<dyn std::error::Error>> {
/// let endpoint = quinn::Endpoint::client("[::]:0".parse()?)?;
/// let client = Client::new(endpoint, &Trust::system(), Default::default())?;
/// let mut connection = client.connect("example.com", 443).await?;
/// let mut response = connection.send(http::Request::get("https://example.com/").body(())?).await?;
/// while let Some(chunk) = response.chunk().await? {
///     println!("{} bytes", chunk.len());
/// }
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
pub struct Client {
    endpoint: Endpoint,
    config: quinn::ClientConfig,
    connect_timeout: Duration,
    check_routes: bool,
}

impl Client {
    /// Uses `transport`, with the stream limits of HTTP/3 laid over it.
    ///
    /// Its receive windows stand. quinn's default holds a download to 100 Mbit/s over 100 ms.
    ///
    /// TLS secrets are written to `SSLKEYLOGFILE`, if that is set.
    pub fn new(
        endpoint: Endpoint,
        trust: &Trust,
        mut transport: TransportConfig,
    ) -> Result<Self, TlsError> {
        transport
            .max_concurrent_bidi_streams(VarInt::from_u32(0))
            .max_concurrent_uni_streams(8u32.into())
            .datagram_receive_buffer_size(None);
        let crypto = QuicClientConfig::try_from(trust.client_config()?).map_err(TlsError::other)?;
        let mut config = quinn::ClientConfig::new(Arc::new(crypto));
        config.transport_config(Arc::new(transport));
        Ok(Self { endpoint, config, connect_timeout: Duration::from_secs(10), check_routes: false })
    }

    /// The time that [`connect`](Self::connect) may take. 10 seconds by default.
    #[must_use]
    pub fn connect_timeout(mut self, time: Duration) -> Self {
        self.connect_timeout = time;
        self
    }

    /// Passes over an address that the kernel has no route to, rather than wait for it.
    ///
    /// Off by default, since it asks the calling thread's network namespace, with no socket options.
    #[must_use]
    pub fn check_routes(mut self, check: bool) -> Self {
        self.check_routes = check;
        self
    }

    /// Connects to a host name or address. All of a name's addresses are tried, and the first wins.
    ///
    /// An IPv6 address may have a zone, as in `fe80::1%eth0`.
    pub async fn connect(&self, host: &str, port: u16) -> Result<Connection, ClientError> {
        let name = host.trim_start_matches('[').trim_end_matches(']');
        let connect = async {
            let addresses = tokio::net::lookup_host((name, port)).await;
            let addresses =
                addresses.map_err(|error| ClientError::Resolve(format!("{host:?} ({error})")))?;
            let name = name.split('%').next().unwrap_or(name);
            Connection::new(self.race(name, interleave(addresses)).await?).await
        };
        let timed_out = |_| ClientError::TimedOut(format!("connecting to {host}:{port}"));
        timeout(self.connect_timeout, connect).await.map_err(timed_out)?
    }

    async fn race(
        &self,
        name: &str,
        mut waiting: VecDeque<SocketAddr>,
    ) -> Result<quinn::Connection, ClientError> {
        let mut attempts = JoinSet::new();
        let mut failure = ClientError::Resolve(format!("{name:?} (it has no address)"));
        while !waiting.is_empty() || !attempts.is_empty() {
            if let Some(address) = waiting.pop_front() {
                if self.check_routes
                    && let Some(error) = route_problem(address)
                {
                    if matches!(failure, ClientError::Resolve(_)) {
                        failure = ClientError::Connect(format!(
                            "{address} ({error}): check the routes of this host"
                        ));
                    }
                    continue;
                }
                match self.endpoint.connect_with(self.config.clone(), address, name) {
                    Ok(connecting) => {
                        _ = attempts.spawn(async move { (address, connecting.await) })
                    }
                    Err(error) => {
                        failure = ClientError::Connect(format!("{address} ({error})"));
                        continue;
                    }
                }
            }
            tokio::select! {
                Some(Ok((address, outcome))) = attempts.join_next() => match outcome {
                    Ok(connection) => return Ok(connection),
                    Err(error) => match ClientError::handshake(address, error) {
                        // The other addresses are the same server, or would only hide this.
                        error @ ClientError::Certificate(_) if waiting.is_empty() => return Err(error),
                        _ if matches!(failure, ClientError::Certificate(_)) => {}
                        error => failure = error,
                    },
                },
                () = sleep(STAGGER), if !waiting.is_empty() || matches!(failure, ClientError::Certificate(_)) => {
                    if waiting.is_empty() {
                        break;
                    }
                }
                else => break,
            }
        }
        Err(failure)
    }
}

/// Connecting a UDP socket sends nothing, but does look up the route.
fn route_problem(address: SocketAddr) -> Option<io::Error> {
    let any =
        if address.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    UdpSocket::bind(SocketAddr::new(any, 0)).ok()?.connect(address).err()
}

/// Alternates the families, so that one that is broken costs only one head start.
fn interleave(addresses: impl Iterator<Item = SocketAddr>) -> VecDeque<SocketAddr> {
    let mut seen = [0, 0];
    let rank = |address: SocketAddr| {
        let count = &mut seen[usize::from(address.is_ipv4())];
        *count += 1;
        (*count, address)
    };
    let mut ranked: Vec<_> = addresses.map(rank).collect();
    ranked.sort_by_key(|&(rank, _)| rank);
    ranked.into_iter().map(|(_, address)| address).collect()
}

//! Connecting to a server and fetching from it.

mod connection;
mod error;
mod icmp;
mod request;
mod response;

use std::{
    collections::VecDeque,
    io,
    net::{Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket},
    sync::Arc,
    time::Duration,
};

use quinn::{Connecting, Endpoint, TransportConfig, VarInt, crypto::rustls::QuicClientConfig};
use tokio::{
    task::JoinSet,
    time::{sleep, timeout},
};

use crate::{MAX_UNI_STREAMS, TlsError, Trust};
pub use connection::Connection;
pub use error::ClientError;
use icmp::{ErrorQueue, Watch};
pub use response::Response;

/// The head start that each address has over the next (RFC 8305).
const HEAD_START: Duration = Duration::from_millis(250);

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
    ip_version: Option<IpVersion>,
    icmp: Option<Arc<ErrorQueue>>,
}

/// The addresses that a [`Client`] [keeps to](Client::ip_version).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum IpVersion {
    /// Only those of IPv4.
    V4,
    /// Only those of IPv6.
    V6,
}

impl Client {
    /// Uses `transport`, with the stream limits of HTTP/3 laid over it.
    ///
    /// The receive windows of `transport` are kept, and quinn's default holds a download to
    /// 100 Mbit/s over 100 ms. TLS secrets are written to `SSLKEYLOGFILE`, if that is set.
    ///
    /// # Errors
    ///
    /// Fails if TLS cannot be set up.
    pub fn new(
        endpoint: Endpoint,
        trust: &Trust,
        mut transport: TransportConfig,
    ) -> Result<Self, TlsError> {
        transport
            .max_concurrent_bidi_streams(VarInt::from_u32(0))
            .max_concurrent_uni_streams(MAX_UNI_STREAMS)
            .datagram_receive_buffer_size(None);
        let crypto = QuicClientConfig::try_from(trust.client_config()?).map_err(TlsError::other)?;
        let mut config = quinn::ClientConfig::new(Arc::new(crypto));
        config.transport_config(Arc::new(transport));
        Ok(Self {
            endpoint,
            config,
            connect_timeout: Duration::from_secs(10),
            check_routes: false,
            ip_version: None,
            icmp: None,
        })
    }

    /// The time that [`connect`](Self::connect) may take. 10 seconds by default.
    #[must_use]
    pub fn connect_timeout(mut self, time: Duration) -> Self {
        self.connect_timeout = time;
        self
    }

    /// Passes over an address that the kernel has no route to, rather than wait for it.
    ///
    /// The route is looked up for a plain socket in the calling thread's network namespace. That
    /// says nothing of an endpoint in another namespace, in a VRF or on a socket of its own kind,
    /// so the check is off by default.
    #[must_use]
    pub fn check_routes(mut self, check: bool) -> Self {
        self.check_routes = check;
        self
    }

    /// Tries only a host's addresses of this version. By default, and with `None`, it tries all.
    #[must_use]
    pub fn ip_version(mut self, version: Option<IpVersion>) -> Self {
        self.ip_version = version;
        self
    }

    /// Gives up on an address as soon as ICMP says that it is unreachable, or that its port is
    /// closed, rather than wait for the time-out.
    ///
    /// `socket` is a copy of the endpoint's kernel socket. It has `IP_RECVERR` on only while a
    /// handshake waits for its first answer, so ICMP cannot end a connection.
    ///
    /// ```no_run
    /// # use qxdp_h3::{Client, IpVersion, Trust};
    /// # fn run() -> Result<(), Box<dyn std::error::Error>> {
    /// let socket = std::net::UdpSocket::bind("0.0.0.0:0")?;
    /// let runtime = std::sync::Arc::new(quinn::TokioRuntime);
    /// let endpoint = quinn::Endpoint::new(Default::default(), None, socket.try_clone()?, runtime)?;
    /// let client = Client::new(endpoint, &Trust::system(), Default::default())?
    ///     .ip_version(Some(IpVersion::V4))
    ///     .watch_icmp(socket);
    /// # Ok(()) }
    /// ```
    #[must_use]
    pub fn watch_icmp(mut self, socket: UdpSocket) -> Self {
        self.icmp = Some(ErrorQueue::new(socket));
        self
    }

    /// Connects to a host name or address. All of a name's addresses are tried, and the first wins.
    ///
    /// An IPv6 address may have a zone, as in `fe80::1%eth0`.
    ///
    /// # Errors
    ///
    /// Fails with [`Resolve`](ClientError::Resolve) if the name has no address,
    /// [`Certificate`](ClientError::Certificate) if the server is not trusted,
    /// [`Connect`](ClientError::Connect) if every address fails, and
    /// [`TimedOut`](ClientError::TimedOut) after the [time allowed](Self::connect_timeout).
    pub async fn connect(&self, host: &str, port: u16) -> Result<Connection, ClientError> {
        let name = host.trim_start_matches('[').trim_end_matches(']');
        let connect = async {
            let addresses = tokio::net::lookup_host((name, port)).await;
            let addresses =
                addresses.map_err(|error| ClientError::Resolve(format!("{host:?} ({error})")))?;
            let addresses = addresses.filter(|address| self.may_try(address));
            // A certificate names the address without its zone.
            let name = name.split('%').next().unwrap_or(name);
            Connection::new(self.race(name, interleave(addresses)).await?).await
        };
        let timed_out = |_| ClientError::TimedOut(format!("connecting to {host}:{port}"));
        timeout(self.connect_timeout, connect).await.map_err(timed_out)?
    }

    fn may_try(&self, address: &SocketAddr) -> bool {
        let is_ipv4 = address.ip().to_canonical().is_ipv4();
        self.ip_version.is_none_or(|version| is_ipv4 == (version == IpVersion::V4))
    }

    /// Starts a handshake with each address in turn, and returns the first that succeeds.
    ///
    /// If none does, the error is the most telling one: a refused certificate before a failed
    /// handshake, and that before a missing route.
    async fn race(
        &self,
        name: &str,
        mut waiting: VecDeque<SocketAddr>,
    ) -> Result<quinn::Connection, ClientError> {
        let mut attempts = JoinSet::new();
        let wanted = match self.ip_version {
            Some(IpVersion::V4) => "IPv4 address",
            Some(IpVersion::V6) => "IPv6 address",
            None => "address",
        };
        let mut failure = ClientError::Resolve(format!("{name:?} (it has no {wanted})"));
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
                // The watch begins before the first packet leaves. Without one, the time-out serves.
                let watch = self.icmp.as_ref().and_then(|queue| queue.watch().ok());
                match self.endpoint.connect_with(self.config.clone(), address, name) {
                    Ok(connecting) => {
                        attempts.spawn(handshake(connecting, address, watch));
                    }
                    Err(error) => {
                        failure = ClientError::Connect(format!("{address} ({error})"));
                        continue;
                    }
                }
            }
            // Once a certificate has been refused, the other attempts get only one more head start.
            // They most likely lead to the same server, and a time-out would hide the cause.
            let is_distrusted = matches!(failure, ClientError::Certificate(_));
            tokio::select! {
                Some(Ok(outcome)) = attempts.join_next() => {
                    let error = match outcome {
                        Ok(connection) => return Ok(connection),
                        Err(error) => error,
                    };
                    if matches!(error, ClientError::Certificate(_)) && waiting.is_empty() {
                        return Err(error);
                    }
                    if !is_distrusted {
                        failure = error;
                    }
                }
                () = sleep(HEAD_START), if !waiting.is_empty() || is_distrusted => {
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

async fn handshake(
    mut connecting: Connecting,
    address: SocketAddr,
    watch: Option<Watch>,
) -> Result<quinn::Connection, ClientError> {
    if let Some(watch) = watch {
        tokio::select! {
            biased;
            // This is ready once the server has answered, or the handshake has failed.
            _ = connecting.handshake_data() => {}
            Some(error) = watch.unreachable(address) => {
                return Err(ClientError::Connect(format!(
                    "{address} ({error}): check that a server listens for HTTP/3 on that UDP port"
                )));
            }
        }
    }
    connecting.await.map_err(|error| ClientError::handshake(address, error))
}

/// Connecting a UDP socket sends nothing, but does look up the route.
fn route_problem(address: SocketAddr) -> Option<io::Error> {
    let any =
        if address.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    UdpSocket::bind(SocketAddr::new(any, 0)).ok()?.connect(address).err()
}

/// Alternates the families, so that one that is broken costs only one head start.
fn interleave(addresses: impl Iterator<Item = SocketAddr>) -> VecDeque<SocketAddr> {
    let mut seen_ipv4 = 0;
    let mut seen_ipv6 = 0;
    let mut ranked = Vec::new();
    for address in addresses {
        let seen = if address.is_ipv4() { &mut seen_ipv4 } else { &mut seen_ipv6 };
        *seen += 1;
        ranked.push((*seen, address));
    }
    // The sort is stable, so the resolver's order decides between two addresses of one rank.
    ranked.sort_by_key(|&(rank, _)| rank);
    ranked.into_iter().map(|(_, address)| address).collect()
}

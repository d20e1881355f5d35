//! Connecting to a server and fetching from it.

mod error;

use std::{collections::VecDeque, net::SocketAddr, sync::Arc, time::Duration};

use bytes::{Buf, Bytes};
use http::{HeaderMap, Method, Request, StatusCode, header};
use quinn::{Endpoint, TransportConfig, VarInt, crypto::rustls::QuicClientConfig};
use tokio::{
    task::JoinSet,
    time::{sleep, timeout},
};

use crate::{
    TlsError, Trust,
    transport::{BidiStream, Transport},
};
pub use error::ClientError;

/// The head start that each address has over the next (RFC 8305).
const STAGGER: Duration = Duration::from_millis(250);
const MAX_HEADERS: u64 = 64 << 10;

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
        Ok(Self { endpoint, config, connect_timeout: Duration::from_secs(10) })
    }

    /// The time that [`connect`](Self::connect) may take. 10 seconds by default.
    #[must_use]
    pub fn connect_timeout(mut self, time: Duration) -> Self {
        self.connect_timeout = time;
        self
    }

    /// Connects to a host name or address. All of a name's addresses are tried, and the first wins.
    pub async fn connect(&self, host: &str, port: u16) -> Result<Connection, ClientError> {
        let name = host.trim_start_matches('[').trim_end_matches(']');
        let connect = async {
            let addresses = tokio::net::lookup_host((name, port)).await;
            let addresses =
                addresses.map_err(|error| ClientError::Resolve(format!("{host:?} ({error})")))?;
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

/// An HTTP/3 connection. It closes when it and its clones are dropped.
#[derive(Clone)]
pub struct Connection {
    requests: h3::client::SendRequest<Transport, Bytes>,
    quic: quinn::Connection,
}

impl Connection {
    async fn new(quic: quinn::Connection) -> Result<Self, ClientError> {
        let mut builder = h3::client::builder();
        builder.max_field_section_size(MAX_HEADERS).send_grease(false);
        let built = builder.build(Transport::new(quic.clone(), 2 * MAX_HEADERS)).await;
        let (mut control, requests) = built.map_err(|error| ClientError::request(&quic, error))?;
        tokio::spawn(async move { control.wait_idle().await });
        Ok(Self { requests, quic })
    }

    /// Sends a request without a body, and waits for the response's headers.
    pub async fn send(&mut self, request: Request<()>) -> Result<Response, ClientError> {
        let is_head = request.method() == Method::HEAD;
        let exchange = async {
            let mut stream = self.requests.send_request(request).await?;
            // A server that answers early may have stopped reading, which is no failure.
            _ = stream.finish().await;
            loop {
                let head = stream.recv_response().await?.into_parts().0;
                if !head.status.is_informational() {
                    return Ok::<_, h3::error::StreamError>((head, stream));
                }
            }
        };
        let (head, stream) =
            exchange.await.map_err(|error| ClientError::request(&self.quic, error))?;
        let declared = head
            .headers
            .get(header::CONTENT_LENGTH)
            .and_then(|len| len.to_str().ok()?.parse().ok());
        let bodiless =
            is_head || [StatusCode::NO_CONTENT, StatusCode::NOT_MODIFIED].contains(&head.status);
        Ok(Response {
            expected: if bodiless { Some(0) } else { declared },
            received: 0,
            head,
            stream,
            connection: self.clone(),
        })
    }

    /// The QUIC connection beneath, for its statistics and its peer.
    pub fn quic(&self) -> &quinn::Connection {
        &self.quic
    }
}

impl std::fmt::Debug for Connection {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Connection({})", self.quic.remote_address())
    }
}

/// A response whose body has yet to be read. It keeps its connection open.
pub struct Response {
    head: http::response::Parts,
    stream: h3::client::RequestStream<BidiStream, Bytes>,
    connection: Connection,
    expected: Option<u64>,
    received: u64,
}

impl Response {
    /// The status code.
    pub fn status(&self) -> StatusCode {
        self.head.status
    }

    /// The headers.
    pub fn headers(&self) -> &HeaderMap {
        &self.head.headers
    }

    /// The length of the body, if the server said.
    pub fn content_length(&self) -> Option<u64> {
        self.expected
    }

    /// The next part of the body. `None` means that all of it has come.
    pub async fn chunk(&mut self) -> Result<Option<Bytes>, ClientError> {
        let problem = match self.stream.recv_data().await {
            Ok(Some(mut chunk)) => {
                self.received += chunk.remaining() as u64;
                if self.expected.is_some_and(|expected| self.received > expected) {
                    return Err(ClientError::Protocol(
                        "the body is longer than its Content-Length".into(),
                    ));
                }
                return Ok(Some(chunk.copy_to_bytes(chunk.remaining())));
            }
            Ok(None) if self.expected.is_none_or(|expected| self.received == expected) => {
                return Ok(None);
            }
            Ok(None) => "the server ended the stream".into(),
            Err(error) => match ClientError::request(&self.connection.quic, error) {
                ClientError::Protocol(problem) => problem,
                other => return Err(other),
            },
        };
        let expected = self.expected.map(|expected| format!(" of {expected}")).unwrap_or_default();
        Err(ClientError::ShortBody(format!("{}{expected} bytes ({problem})", self.received)))
    }
}

impl std::fmt::Debug for Response {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.head.fmt(f)
    }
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

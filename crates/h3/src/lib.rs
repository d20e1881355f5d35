//! An HTTP/3 file server and client for any `quinn::Endpoint`.
//!
//! This crate owns HTTP and the set-up of TLS. It knows nothing of XDP: an endpoint from
//! `quinn_xdp` runs it on AF_XDP, and one from quinn runs it on a kernel socket. The `qxdp` command
//! is built on it.
//!
//! # Serving a folder
//!
//! A [`Site`] says what is served, an [`Identity`] is a certificate with its key, and a [`Server`]
//! holds the [`Limits`] that all of its endpoints share.
//!
//! ```no_run
//! use qxdp_h3::{Identity, Limits, Server, Site};
//!
//! # async fn run() -> Result<(), Box<dyn std::error::Error>> {
//! let site = Site::open("/srv/www")?
//!     .host("mirror.example.com", "/srv/mirror")?
//!     .header("cache-control", "max-age=60")?
//!     .listings(true)
//!     .precompressed(true)
//!     .hide_dotfiles(true);
//! let server = Server::new(site, Limits::default());
//!
//! let identity = Identity::load("cert.pem", "key.pem")?;
//! let config = server.quic_config(&identity, Default::default())?;
//! server.serve(quinn::Endpoint::server(config, "[::]:4433".parse()?)?).await;
//! # Ok(()) }
//! ```
//!
//! [`Site`] also has CORS, pages for missing files, and a choice of [`Etag`]. [`Limits::within`]
//! fits the limits into a container's memory.
//!
//! To use several cores, give a clone of the server to each worker's endpoint.
//! [`Server::shutdown`] makes every `serve` call drain and return. [`Server::set_retired`] instead
//! moves the clients to another process that has taken over the ports.
//!
//! # Browsers, and certificates that change
//!
//! A browser starts over TCP, where an `Alt-Svc` header tells it of HTTP/3. Any [`Listener`] can
//! supply the connections. [`Identities`] holds certificates that are chosen by name, and that can
//! be replaced while the server runs.
//!
//! ```no_run
//! use qxdp_h3::{Identities, Identity, Server};
//! use tokio::net::TcpListener;
//!
//! # async fn run(server: Server) -> Result<(), Box<dyn std::error::Error>> {
//! let identities = Identities::new(Identity::load("cert.pem", "key.pem")?);
//! identities.set(1, Identity::load("mirror.pem", "mirror.pem")?);
//! for identity in identities.all() {
//!     println!("a certificate expires at {:?}", identity.expiry());
//! }
//!
//! let config = server.quic_config(&identities, Default::default())?;
//! let endpoint = quinn::Endpoint::server(config, "[::]:443".parse()?)?;
//! let https = TcpListener::bind("[::]:443").await?;
//! let http = TcpListener::bind("[::]:80").await?;
//! let (_, outcome, _) = tokio::join!(
//!     server.serve(endpoint),
//!     server.serve_tcp(https, &identities, 443),
//!     server.serve_redirects(http, 443),
//! );
//! outcome?;
//! # Ok(()) }
//! ```
//!
//! # Watching and steering clients
//!
//! The access log is told of each response as an [`Access`], and [`Stats`] counts the rest. A
//! [`SourceFilter`] judges the clients that come over TCP. Call [`Server::recheck_sources`] when
//! its bans change. [`Server::choose_config`] gives some QUIC clients other transport settings.
//!
//! ```
//! use std::{net::IpAddr, sync::Arc};
//!
//! use qxdp_h3::{Server, SourceFilter};
//!
//! struct OnlyLoopback;
//!
//! impl SourceFilter for OnlyLoopback {
//!     fn admits(&self, source: IpAddr) -> bool {
//!         !self.bans(source)
//!     }
//!
//!     fn bans(&self, source: IpAddr) -> bool {
//!         !source.to_canonical().is_loopback()
//!     }
//! }
//!
//! # fn run(server: Server, for_ipv6: Arc<quinn::ServerConfig>) {
//! let server = server
//!     .access_log(|access| tracing::info!("{access}"))
//!     .source_filter(OnlyLoopback)
//!     .choose_config(move |client| client.remote_address().is_ipv6().then(|| for_ipv6.clone()));
//! println!("{} QUIC connections are open", server.stats().quic.open);
//! # }
//! ```
//!
//! # Fetching
//!
//! A [`Client`] makes a [`Connection`], which sends requests and returns each [`Response`] as its
//! headers arrive. The client believes the system's roots with [`Trust::system`], those of a file
//! with [`Trust::file`], any server with [`Trust::insecure`], or as here the holder of one
//! identity. This example also uses [`Site::synthetic`], which serves bodies of any size from
//! memory.
//!
//! ```
//! use std::time::Duration;
//!
//! use qxdp_h3::{Client, Identity, Limits, Server, Site, Trust};
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let loopback = "127.0.0.1:0".parse()?;
//! let identity = Identity::self_signed(["127.0.0.1"])?;
//! let server = Server::new(Site::open(".")?.synthetic(true), Limits::default());
//! let config = server.quic_config(&identity, Default::default())?;
//! let endpoint = quinn::Endpoint::server(config, loopback)?;
//! let port = endpoint.local_addr()?.port();
//! tokio::spawn(async move { server.serve(endpoint).await });
//!
//! let endpoint = quinn::Endpoint::client(loopback)?;
//! let client = Client::new(endpoint, &Trust::identity(&identity), Default::default())?
//!     .connect_timeout(Duration::from_secs(30))
//!     .check_routes(true);
//! let mut connection = client.connect("127.0.0.1", port).await?;
//! let request = http::Request::get("https://127.0.0.1/synthetic/1K").body(())?;
//! let mut response = connection.send(request).await?;
//! assert_eq!(response.status(), 200);
//! assert_eq!(response.headers()["content-type"], "application/octet-stream");
//!
//! let mut received = 0;
//! while let Some(chunk) = response.chunk().await? {
//!     received += chunk.len() as u64;
//! }
//! assert_eq!(response.content_length(), Some(received));
//! if connection.is_open() {
//!     println!("the round trip takes {:?}", connection.quic().rtt());
//! }
//! # Ok(()) }
//! ```
//!
//! A [`ClientError`] tells a failure that may pass from one that will not, and a [`TlsError`] names
//! the file at fault and the fix.
//!
//! # Inside
//!
//! | Module | Job |
//! |---|---|
//! | `protocol` | HTTP/3's frames and QPACK on quinn's streams, for the server and the client alike |
//! | `site` | Turns a request into a response, for any version of HTTP |
//! | `budget` | Shares out memory, descriptors and disk threads among the connections |
//! | `server` | Joins the three modules above over QUIC and TCP, and schedules the responses |
//! | `client` | Connects, and checks each response against its headers |
//! | `tls` | Loads certificates and keys, and makes rustls's configurations |

mod budget;
mod client;
#[cfg(any(test, feature = "fuzzing"))]
#[doc(hidden)]
pub mod fuzzing;
mod latch;
mod protocol;
mod server;
mod site;
mod tls;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use client::{Client, ClientError, Connection, IpVersion, Response};
use quinn::VarInt;
pub use server::{Access, ConnectionStats, Limits, Listener, Server, SourceFilter, Stats};
pub use site::{Etag, Site};
pub use tls::{Identities, Identity, TlsError, Trust};

/// The protocol name of HTTP/3 in TLS.
const ALPN: &[u8] = b"h3";
/// The unidirectional streams that a peer may have open. HTTP/3 needs three, and a peer may add
/// some of reserved types (RFC 9114, section 6.2).
const MAX_UNI_STREAMS: VarInt = VarInt::from_u32(8);

/// Locks without regard to poison, since no update in this crate is left half done by a panic.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

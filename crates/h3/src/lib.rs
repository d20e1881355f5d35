//! An HTTP/3 file server and client for any `quinn::Endpoint`.
//!
//! This crate owns HTTP and TLS set-up. It imports quinn and h3, and knows nothing of XDP.
//!
//! ```no_run
//! use qxdp_h3::{Identity, Limits, Server, Site};
//!
//! # async fn run() -> Result<(), Box<dyn std::error::Error>> {
//! let server = Server::new(Site::open("/srv/www")?, Limits::default());
//! let identity = Identity::load("cert.pem", "key.pem")?;
//! let config = server.quic_config(&identity, Default::default())?;
//! server.serve(quinn::Endpoint::server(config, "[::]:4433".parse()?)?).await;
//! # Ok(()) }
//! ```
//!
//! [`Client`] is the other side.

mod client;
mod server;
mod site;
mod tls;
mod transport;

pub use client::{Client, ClientError, Connection, Response};
pub use server::{Access, Limits, Server};
pub use site::Site;
pub use tls::{Identity, TlsError, Trust};

/// The protocol name of HTTP/3 in TLS.
const ALPN: &[u8] = b"h3";

//! An HTTP/3 file server and client for any `quinn::Endpoint`.
//!
//! This crate owns HTTP and TLS set-up. It imports quinn, and knows nothing of XDP.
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

mod budget;
mod client;
mod latch;
mod protocol;
mod server;
mod site;
mod tls;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use client::{Client, ClientError, Connection, Response};
pub use server::{Access, ConnectionStats, Limits, Listener, Server, SourceFilter, Stats};
pub use site::Site;
pub use tls::{Identities, Identity, TlsError, Trust};

/// The protocol name of HTTP/3 in TLS.
const ALPN: &[u8] = b"h3";

/// Locks without regard to poison, since no update here is left half done.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

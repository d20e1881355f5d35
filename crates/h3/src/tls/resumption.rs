//! What lets a client skip work when it returns, to any endpoint or listener of a server.

use std::sync::{Arc, OnceLock};

use quinn::crypto::rustls::QuicServerConfig;
use rustls::{ServerConfig, crypto::aws_lc_rs::Ticketer, server::ProducesTickets};

use super::{TlsError, sessions::Sessions};

/// One server's sessions, and its keys for tickets and tokens.
///
/// A client in 0-RTT keeps to the limits that came with its ticket, so servers must not share this.
/// rustls resumes a session only under the server name that it began with.
pub(crate) struct Resumption {
    quic_sessions: Arc<Sessions>,
    /// The first QUIC configuration. Cloning it is the one way to share quinn's key for address
    /// tokens, and its log of those that are spent.
    first_quic_config: OnceLock<quinn::ServerConfig>,
    /// Only TLS 1.2 uses these, for the clients that take no tickets.
    tcp_sessions: Arc<Sessions>,
    tcp_tickets: OnceLock<Arc<dyn ProducesTickets>>,
}

impl Resumption {
    /// Each of the two stores holds up to `sessions`.
    pub(crate) fn new(sessions: usize) -> Self {
        Self {
            quic_sessions: Arc::new(Sessions::new(sessions)),
            first_quic_config: OnceLock::new(),
            tcp_sessions: Arc::new(Sessions::new(sessions)),
            tcp_tickets: OnceLock::new(),
        }
    }

    /// Makes a QUIC configuration that resumes this server's sessions, and accepts early data.
    pub(crate) fn for_quic(&self, mut tls: ServerConfig) -> Result<quinn::ServerConfig, TlsError> {
        tls.session_storage = self.quic_sessions.clone();
        // Each connection replaces the ticket that it used. A second would mostly go unused, and
        // would take another client's place.
        tls.send_tls13_tickets = 1;
        // QUIC allows no other size, and bounds early data by flow control (RFC 9001, 4.6.1).
        tls.max_early_data_size = u32::MAX;
        let crypto = Arc::new(QuicServerConfig::try_from(tls).map_err(TlsError::other)?);
        let first = || {
            let mut config = quinn::ServerConfig::with_crypto(crypto.clone());
            // Like a ticket, a token works once and is replaced by the connection that uses it.
            config.validation_token.sent(1);
            config
        };
        let mut config = self.first_quic_config.get_or_init(first).clone();
        config.crypto = crypto;
        Ok(config)
    }

    /// Makes `tls` resume this server's sessions over TCP.
    ///
    /// There is no early data here, so a ticket may be used twice. It can therefore hold its own
    /// session, encrypted, and costs the server no memory.
    pub(crate) fn for_tcp(&self, mut tls: ServerConfig) -> Result<ServerConfig, TlsError> {
        let ticketer = Ticketer::new().map_err(TlsError::other)?;
        tls.ticketer = self.tcp_tickets.get_or_init(|| ticketer).clone();
        tls.session_storage = self.tcp_sessions.clone();
        Ok(tls)
    }
}

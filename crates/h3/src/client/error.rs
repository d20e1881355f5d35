//! Why a fetch failed.

use std::{fmt, net::SocketAddr};

use quinn::{ConnectionError, ReadError};

use crate::protocol::{Code, Fault};

/// A failure of the [`Client`](crate::Client). Text from the server is escaped.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ClientError {
    /// The host name has no address.
    #[error("cannot resolve {0}: check the host name")]
    Resolve(String),
    /// The server refused, or the handshake failed.
    #[error("cannot connect to {0}")]
    Connect(String),
    /// The server's certificate is not trusted, or is not for this host.
    #[error("the server's certificate was refused ({0})")]
    Certificate(String),
    /// The server fell silent.
    #[error("timed out {0}: check that the server speaks HTTP/3, and that UDP gets through")]
    TimedOut(String),
    /// The body ended before all of it had come.
    #[error("the body ended after {0}")]
    ShortBody(String),
    /// The server broke off a request, or broke the protocol.
    #[error("the request failed: {0}")]
    Protocol(String),
    /// The server did not process the request, so it can be sent again on a new connection.
    #[error("the request failed: the server is closing the connection, or rejected the request")]
    Rejected,
}

impl ClientError {
    pub(super) fn handshake(address: SocketAddr, error: ConnectionError) -> Self {
        match error {
            // quinn passes on only the text of rustls's error.
            ConnectionError::TransportError(error) if error.reason.contains("peer certificate") => {
                Self::Certificate(escape(
                    error.reason.trim_start_matches("invalid peer certificate: "),
                ))
            }
            ConnectionError::TimedOut => Self::TimedOut(format!("connecting to {address}")),
            other => Self::Connect(format!("{address} ({})", escape(other))),
        }
    }

    pub(super) fn from_fault(connection: &quinn::Connection, fault: Fault) -> Self {
        match fault {
            Fault::Quic(ReadError::Reset(code)) => {
                Self::Protocol(format!("the server reset the stream with {}", Code::from(code)))
            }
            Fault::Quic(ReadError::ConnectionLost(error)) => Self::request(connection, error),
            other => Self::Protocol(escape(other)),
        }
    }

    pub(super) fn request(connection: &quinn::Connection, error: impl fmt::Display) -> Self {
        match connection.close_reason() {
            Some(ConnectionError::TimedOut) => Self::TimedOut("waiting for the server".into()),
            _ => Self::Protocol(escape(error)),
        }
    }
}

fn escape(text: impl fmt::Display) -> String {
    text.to_string().replace(char::is_control, "\u{fffd}")
}

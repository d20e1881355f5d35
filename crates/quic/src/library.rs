//! What this crate needs of a QUIC library.

use std::{fmt::Debug, io};

use crate::{Generator, QuicSocket, ResetKey};

/// A QUIC library, as [`Workers`](crate::Workers) and [`Handover`](crate::Handover) use it.
pub trait Library {
    /// The library's endpoint.
    type Endpoint: Send + 'static;
    /// The settings of an endpoint that are the same for all its connections.
    type EndpointConfig: Clone + Debug;
    /// The settings for accepting connections.
    type ServerConfig: Clone;

    /// The library's default settings, with `reset_key`.
    fn endpoint_config(reset_key: ResetKey) -> Self::EndpointConfig;

    /// Makes an endpoint with `config` take its IDs from `ids`, and sign them with `reset_key`.
    fn set_keys(config: &mut Self::EndpointConfig, ids: Generator, reset_key: ResetKey);

    /// Starts an endpoint on the current tokio runtime.
    ///
    /// # Errors
    ///
    /// Returns the library's own error.
    fn endpoint(
        socket: QuicSocket,
        config: Self::EndpointConfig,
        server_config: Option<Self::ServerConfig>,
    ) -> io::Result<Self::Endpoint>;
}

/// A library whose connections can replace their IDs at an interval.
///
/// Only such a library has [`Workers::id_lifetime`](crate::Workers::id_lifetime).
pub trait ExpiringIds: Library {}

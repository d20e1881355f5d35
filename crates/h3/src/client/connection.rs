//! One connection to a server.

use std::{fmt, sync::Arc};

use super::ClientError;
use crate::protocol::control::{Control, GoAway};

pub(super) const MAX_HEADER_BYTES: usize = 64 << 10;

/// An HTTP/3 connection. It closes when it and its clones are dropped.
#[derive(Clone)]
pub struct Connection(Arc<Open>);

struct Open {
    quic: quinn::Connection,
    goaway: GoAway,
    _control: Control,
}

impl Connection {
    pub(super) async fn new(quic: quinn::Connection) -> Result<Self, ClientError> {
        let opened = Control::open(&quic, MAX_HEADER_BYTES, None).await;
        let (control, goaway) = opened.map_err(|error| ClientError::request(&quic, error))?;
        Ok(Self(Arc::new(Open { quic, goaway, _control: control })))
    }

    /// Whether the connection can take a request: it is not closed, and the server has sent no
    /// `GOAWAY`.
    pub fn is_open(&self) -> bool {
        self.quic().close_reason().is_none() && !self.refuses(u64::MAX)
    }

    /// The QUIC connection beneath, for its statistics and its peer.
    pub fn quic(&self) -> &quinn::Connection {
        &self.0.quic
    }

    /// Whether the server has said that it will not answer on this stream.
    pub(super) fn refuses(&self, stream: u64) -> bool {
        self.0.goaway.borrow().is_some_and(|first| first <= stream)
    }

    /// Ends once the server [`refuses`](Self::refuses) this stream, and never if it closes first.
    pub(super) async fn refused(&self, stream: u64) {
        let covers = |first: &Option<u64>| first.is_some_and(|first| first <= stream);
        if self.0.goaway.clone().wait_for(covers).await.is_err() {
            std::future::pending().await
        }
    }
}

impl fmt::Debug for Connection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Connection({})", self.quic().remote_address())
    }
}

//! One connection to a server.

use std::{fmt, sync::Arc};

use bytes::Bytes;

use super::ClientError;
use crate::transport::{ClientState, Transport};

const MAX_HEADERS: u64 = 64 << 10;

/// An HTTP/3 connection. It closes when it and its clones are dropped.
#[derive(Clone)]
pub struct Connection {
    pub(super) requests: h3::client::SendRequest<Transport, Bytes>,
    pub(super) state: Arc<ClientState>,
    pub(super) quic: quinn::Connection,
}

impl Connection {
    pub(super) async fn new(quic: quinn::Connection) -> Result<Self, ClientError> {
        let (mut builder, state) = (h3::client::builder(), Arc::<ClientState>::default());
        builder.max_field_section_size(MAX_HEADERS).send_grease(false);
        let transport = Transport::new(quic.clone(), 2 * MAX_HEADERS).for_client(state.clone());
        let built = builder.build(transport).await;
        let (mut control, requests) = built.map_err(|error| ClientError::request(&quic, error))?;
        tokio::spawn(async move { control.wait_idle().await });
        Ok(Self { requests, state, quic })
    }

    /// Whether it can take a request: it is not closed, and the server has sent no `GOAWAY`.
    pub fn is_open(&self) -> bool {
        self.quic.close_reason().is_none() && self.state.goaway.borrow().is_none()
    }

    /// The QUIC connection beneath, for its statistics and its peer.
    pub fn quic(&self) -> &quinn::Connection {
        &self.quic
    }
}

impl fmt::Debug for Connection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Connection({})", self.quic.remote_address())
    }
}

//! Sending requests on one connection.

use std::{fmt, sync::Arc};

use bytes::Bytes;
use h3::error::{Code, StreamError};
use http::{Method, Request};
use quinn::ReadError;

use super::{ClientError, Response};
use crate::transport::{ClientState, Fault, Transport};

const MAX_HEADERS: u64 = 64 << 10;

/// An HTTP/3 connection. It closes when it and its clones are dropped.
#[derive(Clone)]
pub struct Connection {
    requests: h3::client::SendRequest<Transport, Bytes>,
    state: Arc<ClientState>,
    quic: quinn::Connection,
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

    /// Sends a request without a body, and waits for the response's headers.
    pub async fn send(&mut self, request: Request<()>) -> Result<Response, ClientError> {
        let is_head = request.method() == Method::HEAD;
        let mut goaway = self.state.goaway.subscribe();
        // A server that has sent GOAWAY may allow no further stream, so opening one could hang.
        let mut stream = tokio::select! {
            biased;
            _ = goaway.wait_for(Option::is_some) => return Err(ClientError::Rejected),
            sent = self.requests.send_request(request) => sent.map_err(|error| match error {
                StreamError::RemoteTerminate { code, .. } if code == Code::H3_REQUEST_REJECTED => ClientError::Rejected,
                error => ClientError::request(&self.quic, error),
            })?,
        };
        let id = stream.id();
        let reader = self.state.reader(id).expect("the transport registers every request");
        // A server that answers early may have stopped reading, which is no failure.
        _ = stream.finish().await;

        let unprocessed = |first: &Option<u64>| first.is_some_and(|first| first <= id.into_inner());
        loop {
            let received = tokio::select! {
                biased;
                received = stream.recv_response() => received,
                _ = goaway.wait_for(unprocessed) => return Err(ClientError::Rejected),
            };
            let fault = reader.lock().fault.clone();
            let head = match (received, fault) {
                (Ok(head), _) => head.into_parts().0,
                (_, Some(Fault::Quic(ReadError::Reset(code))))
                    if u64::from(code) == Code::H3_REQUEST_REJECTED.value() =>
                {
                    return Err(ClientError::Rejected);
                }
                _ if unprocessed(&goaway.borrow()) => return Err(ClientError::Rejected),
                (_, Some(fault)) => return Err(ClientError::from_fault(&self.quic, fault)),
                (Err(error), None) => return Err(ClientError::request(&self.quic, error)),
            };
            // HTTP/3 has no 101, which the response then refuses.
            if !head.status.is_informational() || head.status.as_u16() == 101 {
                return Response::new(head, is_head, stream, reader, self.clone());
            }
        }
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

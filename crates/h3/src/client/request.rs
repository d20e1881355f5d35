//! Sending a request, and waiting for the head of its response.

use h3::error::{Code, StreamError};
use http::{Method, Request};
use quinn::ReadError;

use super::{ClientError, Connection, Response};
use crate::transport::Fault;

impl Connection {
    /// Sends a request without a body, and waits for the response's headers.
    pub async fn send(&mut self, request: Request<()>) -> Result<Response, ClientError> {
        let is_head = request.method() == Method::HEAD;
        let mut goaway = self.state.goaway.subscribe();
        // A server that has sent GOAWAY may allow no further stream, so opening one could hang.
        if goaway.borrow().is_some() {
            return Err(ClientError::Rejected);
        }
        let mut stream = tokio::select! {
            biased;
            sent = self.requests.send_request(request) => sent.map_err(|error| match error {
                StreamError::RemoteTerminate { code, .. } if code == Code::H3_REQUEST_REJECTED => ClientError::Rejected,
                error => ClientError::request(&self.quic, error),
            })?,
            _ = goaway.wait_for(Option::is_some) => return Err(ClientError::Rejected),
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
}

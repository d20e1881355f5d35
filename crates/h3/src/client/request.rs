//! Sending a request, and waiting for the head of its response.

use std::future::poll_fn;

use http::{Method, Request};
use quinn::{ReadError, SendStream, WriteError};

use super::{ClientError, Connection, Response, connection::MAX_HEADERS};
use crate::protocol::{Code, Fault, MessageReader, head};

impl Connection {
    /// Sends a request without a body, and waits for the response's headers.
    pub async fn send(&mut self, request: Request<()>) -> Result<Response, ClientError> {
        let frame = head::emit_request(&request);
        let frame = frame.map_err(|problem| ClientError::Protocol(problem.into()))?;
        // A server that has sent GOAWAY may allow no further stream, so opening one could hang.
        if self.refuses(u64::MAX) {
            return Err(ClientError::Rejected);
        }
        let (send, recv) = tokio::select! {
            biased;
            opened = self.quic().open_bi() => opened.map_err(|error| ClientError::request(self.quic(), error))?,
            () = self.refused(u64::MAX) => return Err(ClientError::Rejected),
        };
        let (id, mut reader) = (send.id().into(), MessageReader::response(recv, MAX_HEADERS));
        let exchange = async {
            write(send, frame).await?;
            loop {
                let (status, headers) =
                    poll_fn(|cx| reader.poll_head(cx, head::parse_response)).await?;
                if !status.is_informational() {
                    return Ok((status, headers));
                }
                tokio::task::coop::consume_budget().await;
            }
        };
        let outcome: Result<_, Fault> = tokio::select! {
            biased;
            outcome = exchange => outcome,
            () = self.refused(id) => return Err(ClientError::Rejected),
        };
        match outcome {
            Ok((status, headers)) => {
                let is_head = request.method() == Method::HEAD;
                Response::new(status, headers, is_head, reader, self.clone())
            }
            Err(Fault::Quic(ReadError::Reset(code)))
                if code == Code::H3_REQUEST_REJECTED.into() =>
            {
                Err(ClientError::Rejected)
            }
            Err(_) if self.refuses(id) => Err(ClientError::Rejected),
            Err(fault) => {
                reader.enforce(self.quic(), &fault);
                Err(ClientError::from_fault(self.quic(), fault))
            }
        }
    }
}

/// Dropping the stream ends it.
async fn write(mut stream: SendStream, frame: Vec<u8>) -> Result<(), ReadError> {
    match stream.write_chunk(frame.into()).await {
        Err(WriteError::Stopped(code)) if code == Code::H3_REQUEST_REJECTED.into() => {
            Err(ReadError::Reset(code))
        }
        // A server that answers early may stop reading. Any other failure shows in the response.
        _ => Ok(()),
    }
}

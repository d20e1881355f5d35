//! Sending a request, and waiting for the head of its response.

use std::future::poll_fn;

use http::{Method, Request};
use quinn::{ReadError, SendStream, WriteError};

use super::{ClientError, Connection, Response, connection::MAX_HEADER_BYTES};
use crate::protocol::{Code, Fault, MessageReader, head};

impl Connection {
    /// Sends a request without a body, and waits for the response's headers.
    ///
    /// What HTTP/3 forbids is left out: a user name in the URL, and headers such as `Connection`.
    ///
    /// # Errors
    ///
    /// Fails with [`Rejected`](ClientError::Rejected) if the request can be sent again on a new
    /// connection, [`TimedOut`](ClientError::TimedOut) if the connection's idle time-out passes,
    /// and [`Protocol`](ClientError::Protocol) if the request names no host, declares a body, or
    /// the server fails.
    pub async fn send(&mut self, request: Request<()>) -> Result<Response, ClientError> {
        let frame = head::emit_request(&request);
        let frame = frame.map_err(|problem| ClientError::Protocol(problem.into()))?;
        // A server that has sent GOAWAY may allow no further stream, so opening one could hang.
        if self.refuses(u64::MAX) {
            return Err(ClientError::Rejected);
        }
        let opened = tokio::select! {
            biased;
            opened = self.quic().open_bi() => opened,
            () = self.refused(u64::MAX) => return Err(ClientError::Rejected),
        };
        let (send, recv) = opened.map_err(|error| ClientError::request(self.quic(), error))?;
        let id = send.id().into();
        let mut reader = MessageReader::response(recv, MAX_HEADER_BYTES);
        let exchange = async {
            write(send, frame).await?;
            loop {
                let (status, headers) =
                    poll_fn(|cx| reader.poll_head(cx, head::parse_response)).await?;
                if !status.is_informational() {
                    return Ok((status, headers));
                }
                // A server could send informational responses without end.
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

/// Writes the request, and finishes the stream by dropping it.
async fn write(stream: SendStream, frame: Vec<u8>) -> Result<(), ReadError> {
    let mut sending = Sending { stream, is_whole: false };
    let outcome = sending.stream.write_chunk(frame.into()).await;
    sending.is_whole = outcome.is_ok();
    match outcome {
        Err(WriteError::Stopped(code)) if code == Code::H3_REQUEST_REJECTED.into() => {
            Err(ReadError::Reset(code))
        }
        // A server that answers early may stop reading. Any other failure shows in the response.
        _ => Ok(()),
    }
}

/// Cancels a request that is dropped half written. quinn would finish the stream inside a frame,
/// for which the server must close the whole connection.
struct Sending {
    stream: SendStream,
    is_whole: bool,
}

impl Drop for Sending {
    fn drop(&mut self) {
        if !self.is_whole {
            _ = self.stream.reset(Code::H3_REQUEST_CANCELLED.into());
        }
    }
}

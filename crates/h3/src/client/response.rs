//! A response, checked against what its headers promise.

use std::{fmt, future::poll_fn};

use bytes::Bytes;
use http::{HeaderMap, StatusCode};

use super::{ClientError, Connection};
use crate::protocol::{Code, Fault, MessageReader, head};

/// A response whose body has yet to be read. It keeps its connection open.
pub struct Response {
    status: StatusCode,
    headers: HeaderMap,
    reader: MessageReader,
    connection: Connection,
    expected: Option<u64>,
    received: u64,
    /// What ended the body, for every later call.
    fault: Option<Fault>,
}

impl Response {
    pub(super) fn new(
        status: StatusCode,
        headers: HeaderMap,
        is_head: bool,
        mut reader: MessageReader,
        connection: Connection,
    ) -> Result<Self, ClientError> {
        let declared = head::declared_length(&headers).map_err(|violation| {
            reader.stop(violation.code);
            ClientError::from_fault(connection.quic(), violation.into())
        })?;
        let bodiless =
            is_head || [StatusCode::NO_CONTENT, StatusCode::NOT_MODIFIED].contains(&status);
        let expected = if bodiless { Some(0) } else { declared };
        Ok(Self { status, headers, reader, connection, expected, received: 0, fault: None })
    }

    /// The status code.
    pub fn status(&self) -> StatusCode {
        self.status
    }

    /// The headers.
    pub fn headers(&self) -> &HeaderMap {
        &self.headers
    }

    /// The length of the body, if the server said.
    pub fn content_length(&self) -> Option<u64> {
        self.expected
    }

    /// The next part of the body. `None` means that all of it has come.
    ///
    /// # Errors
    ///
    /// Fails with [`ShortBody`](ClientError::ShortBody) if the body is cut, is malformed or does
    /// not match its `Content-Length`, and with [`TimedOut`](ClientError::TimedOut) if the
    /// connection's idle time-out passes. Every later call fails too.
    pub async fn chunk(&mut self) -> Result<Option<Bytes>, ClientError> {
        let read = match &self.fault {
            Some(fault) => Err(fault.clone()),
            None => poll_fn(|cx| self.reader.poll_body(cx)).await,
        };
        let error = match read {
            Ok(Some(chunk)) => {
                self.received += chunk.len() as u64;
                if self.expected.is_some_and(|expected| self.received > expected) {
                    let reason = "the body is longer than its Content-Length";
                    return Err(self.fail(Code::H3_MESSAGE_ERROR.because(reason).into()));
                }
                return Ok(Some(chunk));
            }
            Ok(None) if self.expected.is_none_or(|expected| self.received == expected) => {
                return Ok(None);
            }
            Ok(None) => ClientError::Protocol("the server ended the stream".into()),
            Err(fault) => self.fail(fault),
        };
        let ClientError::Protocol(problem) = error else {
            return Err(error);
        };
        let expected = self.expected.map(|expected| format!(" of {expected}")).unwrap_or_default();
        Err(ClientError::ShortBody(format!("{}{expected} bytes ({problem})", self.received)))
    }

    /// Ends the stream or the connection at the first fault, and remembers the fault.
    fn fail(&mut self, fault: Fault) -> ClientError {
        if self.fault.replace(fault.clone()).is_none() {
            self.reader.enforce(self.connection.quic(), &fault);
        }
        ClientError::from_fault(self.connection.quic(), fault)
    }
}

impl fmt::Debug for Response {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut debug = f.debug_struct("Response");
        debug.field("status", &self.status).field("headers", &self.headers).finish()
    }
}

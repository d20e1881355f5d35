//! A response, checked against what its headers promise.

use std::{fmt, future::poll_fn};

use bytes::Bytes;
use h3::error::Code;
use http::{HeaderMap, StatusCode, header, response::Parts};

use super::{ClientError, Connection};
use crate::transport::{BidiStream, Reader};

/// Fields that only HTTP/1.1 has (RFC 9114, section 4.2).
const CONNECTION_FIELDS: [&str; 5] =
    ["connection", "keep-alive", "proxy-connection", "transfer-encoding", "upgrade"];

type Stream = h3::client::RequestStream<BidiStream, Bytes>;

/// A response whose body has yet to be read. It keeps its connection open.
pub struct Response {
    head: Parts,
    stream: Stream,
    reader: Reader,
    connection: Connection,
    expected: Option<u64>,
    received: u64,
}

impl Response {
    pub(super) fn new(
        head: Parts,
        is_head: bool,
        stream: Stream,
        reader: Reader,
        connection: Connection,
    ) -> Result<Self, ClientError> {
        let declared = declared_length(&head).map_err(|problem| {
            ClientError::from_fault(
                connection.quic(),
                reader.lock().fail(Code::H3_MESSAGE_ERROR, problem),
            )
        })?;
        let bodiless =
            is_head || [StatusCode::NO_CONTENT, StatusCode::NOT_MODIFIED].contains(&head.status);
        let expected = if bodiless { Some(0) } else { declared };
        Ok(Self { head, stream, reader, connection, expected, received: 0 })
    }

    /// The status code.
    pub fn status(&self) -> StatusCode {
        self.head.status
    }

    /// The headers.
    pub fn headers(&self) -> &HeaderMap {
        &self.head.headers
    }

    /// The length of the body, if the server said.
    pub fn content_length(&self) -> Option<u64> {
        self.expected
    }

    /// The next part of the body. `None` means that all of it has come.
    pub async fn chunk(&mut self) -> Result<Option<Bytes>, ClientError> {
        let error = match poll_fn(|cx| self.reader.lock().poll_body(cx)).await {
            Ok(Some(chunk)) => {
                self.received += chunk.len() as u64;
                if self.expected.is_some_and(|expected| self.received > expected) {
                    let fault = self
                        .reader
                        .lock()
                        .fail(Code::H3_MESSAGE_ERROR, "the body is longer than its Content-Length");
                    return Err(ClientError::from_fault(self.connection.quic(), fault));
                }
                return Ok(Some(chunk));
            }
            Ok(None) if self.expected.is_none_or(|expected| self.received == expected) => {
                return self.check_trailers().await.map(|()| None);
            }
            Ok(None) => ClientError::Protocol("the server ended the stream".into()),
            Err(fault) => ClientError::from_fault(self.connection.quic(), fault),
        };
        let ClientError::Protocol(problem) = error else {
            return Err(error);
        };
        let expected = self.expected.map(|expected| format!(" of {expected}")).unwrap_or_default();
        Err(ClientError::ShortBody(format!("{}{expected} bytes ({problem})", self.received)))
    }

    async fn check_trailers(&mut self) -> Result<(), ClientError> {
        if !self.reader.lock().has_trailers() {
            return Ok(());
        }
        let trailers = self.stream.recv_trailers().await;
        trailers.map(drop).map_err(|error| ClientError::request(self.connection.quic(), error))
    }
}

impl fmt::Debug for Response {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.head.fmt(f)
    }
}

/// Fails for a head that RFC 9114 calls malformed.
fn declared_length(head: &Parts) -> Result<Option<u64>, &'static str> {
    if head.status == StatusCode::SWITCHING_PROTOCOLS
        || CONNECTION_FIELDS.iter().any(|name| head.headers.contains_key(*name))
    {
        return Err("the response has a status or a header that only HTTP/1.1 has");
    }
    let values = head.headers.get_all(header::CONTENT_LENGTH).into_iter();
    // A list is allowed, if all its numbers are the same.
    let mut lengths =
        values.flat_map(|value| value.as_bytes().split(|&byte| byte == b',')).map(|digits| {
            let digits = str::from_utf8(digits.trim_ascii()).ok()?;
            digits.parse::<u64>().ok().filter(|_| !digits.starts_with('+'))
        });
    match lengths.next() {
        Some(first) if first.is_none() || lengths.any(|other| other != first) => {
            Err("the Content-Length is not one number")
        }
        first => Ok(first.flatten()),
    }
}

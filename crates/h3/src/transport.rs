//! h3 on quinn.
//!
//! This stands in for the h3-quinn crate, which copies every body, panics if a stream is stopped
//! while a read is pending, and lets a peer make h3 buffer a frame of any length.

mod client_state;
mod errors;
mod fields;
mod frames;
mod response;
mod stream;

use std::{
    pin::Pin,
    sync::{Arc, Mutex},
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use h3::{
    error::Code,
    quic::{self, ConnectionErrorIncoming, StreamErrorIncoming},
};
use quinn::ConnectionError;

use crate::{
    latch::{Latch, latched},
    lock,
};
pub(crate) use client_state::{ClientState, Reader};
pub(crate) use errors::code_of;
use errors::{connection_error, lost};
use frames::FrameLimit;
pub(crate) use response::Fault;
pub(crate) use stream::{BidiStream, Writer};
use stream::{RecvStream, SendStream};

type Operation<T> = Pin<Box<dyn Future<Output = Result<T, ConnectionError>> + Send + Sync>>;
type Pending<T> = Option<Operation<T>>;
type Bidi = (quinn::SendStream, quinn::RecvStream);

/// Holds the [`Writer`] of the request that was accepted last, which h3 does not hand out.
#[derive(Clone, Default)]
pub(crate) struct LatestWriter(Arc<Mutex<Option<Writer>>>);

impl LatestWriter {
    pub(crate) fn replace(&self, writer: Option<Writer>) -> Option<Writer> {
        std::mem::replace(&mut lock(&self.0), writer)
    }
}

pub(crate) struct Transport {
    /// `None` on a server.
    client: Option<Arc<ClientState>>,
    connection: quinn::Connection,
    max_frame: u64,
    latest: LatestWriter,
    accept_bi: Pending<Bidi>,
    /// Made on first use, since a client clones its transport for each request.
    accept_bi_latch: Option<Latch>,
    accept_uni: Pending<quinn::RecvStream>,
    open_bi: Pending<Bidi>,
    open_uni: Pending<quinn::SendStream>,
}

impl Transport {
    /// A frame other than `DATA` that is longer than `max_frame` ends its stream.
    pub(crate) fn new(connection: quinn::Connection, max_frame: u64) -> Self {
        Self {
            client: None,
            connection,
            max_frame,
            latest: LatestWriter::default(),
            accept_bi: None,
            accept_bi_latch: None,
            accept_uni: None,
            open_bi: None,
            open_uni: None,
        }
    }

    pub(crate) fn for_client(self, client: Arc<ClientState>) -> Self {
        Self { client: Some(client), ..self }
    }

    pub(crate) fn latest_writer(&self) -> LatestWriter {
        self.latest.clone()
    }

    fn bidi(&self, (send, recv): Bidi) -> BidiStream {
        let recv = match &self.client {
            Some(client) => {
                RecvStream::response(recv, self.connection.clone(), self.max_frame, client.clone())
            }
            None => RecvStream::new(recv, FrameLimit::request(self.max_frame), None),
        };
        BidiStream { send: SendStream::new(send), recv }
    }
}

impl Clone for Transport {
    fn clone(&self) -> Self {
        Self { client: self.client.clone(), ..Self::new(self.connection.clone(), self.max_frame) }
    }
}

impl quic::Connection<Bytes> for Transport {
    type RecvStream = RecvStream;
    type OpenStreams = Self;

    fn poll_accept_recv(
        &mut self,
        cx: &mut Context<'_>,
    ) -> Poll<Result<RecvStream, ConnectionErrorIncoming>> {
        let start = async |connection: quinn::Connection| latched(connection.accept_uni()).await;
        let stream = ready!(poll(&mut self.accept_uni, &self.connection, start, cx))
            .map_err(connection_error)?;
        let limit = FrameLimit::unidirectional(self.max_frame);
        Poll::Ready(Ok(RecvStream::new(stream, limit, self.client.clone()).seldom_read()))
    }

    fn poll_accept_bidi(
        &mut self,
        cx: &mut Context<'_>,
    ) -> Poll<Result<BidiStream, ConnectionErrorIncoming>> {
        let start = async |connection: quinn::Connection| connection.accept_bi().await;
        let latch = self.accept_bi_latch.get_or_insert_default();
        let streams =
            ready!(latch.poll(cx, |cx| poll(&mut self.accept_bi, &self.connection, start, cx)))
                .map_err(connection_error)?;
        let stream = self.bidi(streams);
        self.latest.replace(Some(stream.send.writer()));
        Poll::Ready(Ok(stream))
    }

    fn opener(&self) -> Self {
        self.clone()
    }
}

impl quic::OpenStreams<Bytes> for Transport {
    type BidiStream = BidiStream;
    type SendStream = SendStream;

    fn poll_open_bidi(
        &mut self,
        cx: &mut Context<'_>,
    ) -> Poll<Result<BidiStream, StreamErrorIncoming>> {
        let start = async |connection: quinn::Connection| connection.open_bi().await;
        let streams = ready!(poll(&mut self.open_bi, &self.connection, start, cx)).map_err(lost)?;
        Poll::Ready(Ok(self.bidi(streams)))
    }

    fn poll_open_send(
        &mut self,
        cx: &mut Context<'_>,
    ) -> Poll<Result<SendStream, StreamErrorIncoming>> {
        let start = async |connection: quinn::Connection| connection.open_uni().await;
        poll(&mut self.open_uni, &self.connection, start, cx).map_ok(SendStream::new).map_err(lost)
    }

    fn close(&mut self, code: Code, reason: &[u8]) {
        self.connection.close(code_of(code.value()), reason);
    }
}

/// Polls one of quinn's futures, which must be kept in order to be woken.
fn poll<T, F>(
    pending: &mut Pending<T>,
    connection: &quinn::Connection,
    start: impl FnOnce(quinn::Connection) -> F,
    cx: &mut Context<'_>,
) -> Poll<Result<T, ConnectionError>>
where
    F: Future<Output = Result<T, ConnectionError>> + Send + Sync + 'static,
{
    let future = pending.get_or_insert_with(|| Box::pin(start(connection.clone())));
    let result = ready!(future.as_mut().poll(cx));
    *pending = None;
    Poll::Ready(result)
}

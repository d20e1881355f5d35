//! quinn's streams, as h3 wants them.

use std::{
    future::poll_fn,
    pin::{Pin, pin},
    sync::{Arc, Mutex, MutexGuard},
    task::{Context, Poll, Waker, ready},
};

use bytes::{Buf, Bytes};
use h3::{
    error::Code,
    quic::{self, StreamErrorIncoming, StreamId, WriteBuf},
};
use quinn::{ReadError, StoppedError, VarInt, WriteError};

use super::{
    ClientState, Fault, Reader,
    errors::{code_of, lost},
    frames::FrameLimit,
    response::ResponseReader,
};
use crate::{latch::Latch, lock};

/// `HEADERS` frames with nothing but a status: 400 from QPACK's static table, and a literal 431.
const BAD_REQUEST: &[u8] = &[0x01, 4, 0, 0, 0xff, 0x04];
const HEADERS_TOO_LARGE: &[u8] = &[0x01, 8, 0, 0, 0x5f, 0x09, 3, b'4', b'3', b'1'];

/// Direct access to a request's sending side, so that quinn can keep body bytes uncopied.
#[derive(Clone)]
pub(crate) struct Writer(Arc<Mutex<quinn::SendStream>>);

impl Writer {
    /// Announces a `DATA` frame. If fewer bytes follow, no client takes the body for complete.
    pub(crate) async fn start_data(&self, len: u64) -> Result<(), WriteError> {
        let header = [&[0x00][..], &(len | 0b11 << 62).to_be_bytes()].concat();
        self.write(header.into(), |_| {}).await
    }

    /// `progress` gets the size of each part that had to wait for the reader.
    pub(crate) async fn write(
        &self,
        bytes: Bytes,
        progress: impl Fn(usize),
    ) -> Result<(), WriteError> {
        let (mut chunks, mut waited) = ([bytes], false);
        while !chunks[0].is_empty() {
            // quinn keeps the waker itself, so its future need not outlive the poll.
            let written =
                poll_fn(|cx| pin!(self.lock().write_chunks(&mut chunks)).poll(cx)).await?;
            if std::mem::replace(&mut waited, true) {
                progress(written.bytes);
            }
        }
        Ok(())
    }

    /// Ends the stream. The future waits until the peer has all of it, or gives its code to stop.
    pub(crate) fn finish(
        &self,
    ) -> impl Future<Output = Result<Option<VarInt>, StoppedError>> + use<> {
        let mut stream = self.lock();
        _ = stream.finish();
        stream.stopped()
    }

    pub(crate) fn reset(&self, code: Code) {
        _ = self.lock().reset(code_of(code.value()));
    }

    /// Whether the peer has acknowledged its end or its reset.
    pub(crate) fn is_closed(&self) -> bool {
        self.lock().priority().is_err()
    }

    /// Answers a request that h3 could not read. Returns false if there is no room to.
    pub(crate) fn refuse(&self, too_large: bool) -> bool {
        let frame = if too_large { HEADERS_TOO_LARGE } else { BAD_REQUEST };
        let mut stream = self.lock();
        let written =
            Pin::new(&mut *stream).poll_write(&mut Context::from_waker(Waker::noop()), frame);
        written == Poll::Ready(Ok(frame.len())) && stream.finish().is_ok()
    }

    fn lock(&self) -> MutexGuard<'_, quinn::SendStream> {
        lock(&self.0)
    }
}

pub(crate) struct SendStream {
    writer: Writer,
    id: StreamId,
    pending: Option<WriteBuf<Bytes>>,
    untouched: bool,
}

impl SendStream {
    pub(super) fn new(stream: quinn::SendStream) -> Self {
        Self {
            id: stream_id(stream.id()),
            writer: Writer(Arc::new(Mutex::new(stream))),
            pending: None,
            untouched: true,
        }
    }

    pub(super) fn writer(&self) -> Writer {
        self.writer.clone()
    }
}

impl quic::SendStream<Bytes> for SendStream {
    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), StreamErrorIncoming>> {
        while let Some(frame) = self.pending.as_mut().filter(|frame| frame.has_remaining()) {
            let written = ready!(Pin::new(&mut *self.writer.lock()).poll_write(cx, frame.chunk()));
            frame.advance(written.map_err(|error| match error {
                WriteError::Stopped(code) => {
                    StreamErrorIncoming::StreamTerminated { error_code: code.into() }
                }
                WriteError::ConnectionLost(error) => lost(error),
                other => StreamErrorIncoming::Unknown(other.into()),
            })?);
        }
        self.pending = None;
        Poll::Ready(Ok(()))
    }

    fn send_data<T: Into<WriteBuf<Bytes>>>(&mut self, data: T) -> Result<(), StreamErrorIncoming> {
        if self.pending.is_some() {
            return Err(StreamErrorIncoming::Unknown(
                "an earlier frame is still being written".into(),
            ));
        }
        self.pending = Some(data.into());
        self.untouched = false;
        Ok(())
    }

    fn poll_finish(&mut self, _: &mut Context<'_>) -> Poll<Result<(), StreamErrorIncoming>> {
        Poll::Ready(
            self.writer.lock().finish().map_err(|error| StreamErrorIncoming::Unknown(error.into())),
        )
    }

    fn reset(&mut self, code: u64) {
        // h3 only resets a malformed request. RFC 9114 allows a response, which tells more.
        if !(self.untouched && code == Code::H3_MESSAGE_ERROR.value() && self.writer.refuse(false))
        {
            _ = self.writer.lock().reset(code_of(code));
        }
    }

    fn send_id(&self) -> StreamId {
        self.id
    }
}

pub(crate) struct RecvStream {
    source: Source,
    id: StreamId,
    client: Option<Arc<ClientState>>,
    latch: Option<Latch>,
}

enum Source {
    /// h3 gets every byte.
    Direct { stream: quinn::RecvStream, limit: FrameLimit },
    /// h3 gets the `HEADERS` frames.
    Response(Reader),
}

impl RecvStream {
    pub(super) fn new(
        stream: quinn::RecvStream,
        limit: FrameLimit,
        client: Option<Arc<ClientState>>,
    ) -> Self {
        Self {
            id: stream_id(stream.id()),
            source: Source::Direct { stream, limit },
            client,
            latch: None,
        }
    }

    /// For a stream that h3 polls with every request, and that seldom has data.
    pub(super) fn seldom_read(mut self) -> Self {
        self.latch = Some(Latch::default());
        self
    }

    pub(super) fn response(
        stream: quinn::RecvStream,
        connection: quinn::Connection,
        max_headers: u64,
        client: Arc<ClientState>,
    ) -> Self {
        let id = stream_id(stream.id());
        let reader =
            Reader(Arc::new(Mutex::new(ResponseReader::new(stream, connection, max_headers))));
        lock(&client.readers).insert(id, reader.clone());
        Self { source: Source::Response(reader), id, client: Some(client), latch: None }
    }
}

impl quic::RecvStream for RecvStream {
    type Buf = Bytes;

    fn poll_data(
        &mut self,
        cx: &mut Context<'_>,
    ) -> Poll<Result<Option<Bytes>, StreamErrorIncoming>> {
        let (stream, limit) = match &mut self.source {
            Source::Direct { stream, limit } => (stream, limit),
            Source::Response(reader) => {
                return reader.lock().poll_headers(cx).map_err(|fault| match fault {
                    Fault::Quic(error) => read_error(error),
                    violation => StreamErrorIncoming::Unknown(violation.into()),
                });
            }
        };
        let mut read = |cx: &mut Context<'_>| pin!(stream.read_chunk(usize::MAX, true)).poll(cx);
        let chunk = match &mut self.latch {
            Some(latch) => ready!(latch.poll(cx, read)),
            None => ready!(read(cx)),
        };
        let chunk = chunk.map_err(read_error)?;
        if chunk.as_ref().is_some_and(|chunk| !limit.admits(&chunk.bytes)) {
            _ = stream.stop(code_of(Code::H3_EXCESSIVE_LOAD.value()));
            return Poll::Ready(Err(StreamErrorIncoming::Unknown(
                "a header frame is too long".into(),
            )));
        }
        if let Some((client, id)) = self.client.as_ref().zip(limit.goaway.take()) {
            client.goaway.send_replace(Some(id));
        }
        Poll::Ready(Ok(chunk.map(|chunk| chunk.bytes)))
    }

    fn stop_sending(&mut self, code: u64) {
        match &mut self.source {
            Source::Direct { stream, .. } => _ = stream.stop(code_of(code)),
            Source::Response(reader) => reader.lock().stop(code),
        }
    }

    fn recv_id(&self) -> StreamId {
        self.id
    }
}

impl Drop for RecvStream {
    fn drop(&mut self) {
        if let Some(client) = &self.client {
            lock(&client.readers).remove(&self.id);
        }
    }
}

fn read_error(error: ReadError) -> StreamErrorIncoming {
    match error {
        ReadError::Reset(code) => StreamErrorIncoming::StreamTerminated { error_code: code.into() },
        ReadError::ConnectionLost(error) => lost(error),
        other => StreamErrorIncoming::Unknown(other.into()),
    }
}

pub(crate) struct BidiStream {
    pub(super) send: SendStream,
    pub(super) recv: RecvStream,
}

impl quic::SendStream<Bytes> for BidiStream {
    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), StreamErrorIncoming>> {
        self.send.poll_ready(cx)
    }

    fn send_data<T: Into<WriteBuf<Bytes>>>(&mut self, data: T) -> Result<(), StreamErrorIncoming> {
        self.send.send_data(data)
    }

    fn poll_finish(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), StreamErrorIncoming>> {
        self.send.poll_finish(cx)
    }

    fn reset(&mut self, code: u64) {
        self.send.reset(code);
    }

    fn send_id(&self) -> StreamId {
        self.send.send_id()
    }
}

impl quic::RecvStream for BidiStream {
    type Buf = Bytes;

    fn poll_data(
        &mut self,
        cx: &mut Context<'_>,
    ) -> Poll<Result<Option<Bytes>, StreamErrorIncoming>> {
        self.recv.poll_data(cx)
    }

    fn stop_sending(&mut self, code: u64) {
        self.recv.stop_sending(code);
    }

    fn recv_id(&self) -> StreamId {
        self.recv.recv_id()
    }
}

fn stream_id(id: quinn::StreamId) -> StreamId {
    u64::from(id).try_into().expect("both crates hold a stream ID to 62 bits")
}

//! One response's place in the queue, and its writes.

use std::{
    future::poll_fn,
    pin::pin,
    sync::{Arc, OnceLock, atomic::Ordering::Relaxed},
    task::{Context, Poll, Wake, Waker},
};

use bytes::{Buf, Bytes};
use quinn::{SendStream, WriteError};

use super::{
    SMALL_BODY_BYTES, Scheduler,
    queue::{Part, Room},
};
use crate::{lock, protocol::Priority, server::exchange::QuicClient};

/// A response leaves the queue when this is dropped.
///
/// After a write the response keeps its place, and others may be waiting behind it. So whatever it
/// awaits between two writes must go through [`aside`](Self::aside).
pub(in crate::server) struct Ticket<'a> {
    client: &'a QuicClient,
    part: Part,
    member: Arc<Member>,
    /// The waker that quinn is given. It wakes `member`.
    unblock: Waker,
}

impl<'a> Ticket<'a> {
    /// A ticket for what goes before every body.
    pub(in crate::server) fn for_head(client: &'a QuicClient, stream: &SendStream) -> Self {
        let this = Self::new(client, stream, Part::Head, false);
        lock(&client.scheduler.state).queue.add_head(this.member.stream);
        this
    }

    /// `priority` is the request's own, which a `PRIORITY_UPDATE` overrides.
    pub(in crate::server) fn for_body(
        client: &'a QuicClient,
        stream: &SendStream,
        priority: Priority,
        len: u64,
    ) -> Self {
        let this = Self::new(client, stream, Part::Body, len > SMALL_BODY_BYTES);
        let mut state = lock(&client.scheduler.state);
        let priority = state.early_updates.remove(&this.member.stream).unwrap_or(priority);
        state.queue.add_body(this.member.stream, priority, len);
        this
    }

    /// Writes all of `chunk`.
    pub(in crate::server) async fn write(
        &self,
        stream: &mut SendStream,
        mut chunk: Bytes,
    ) -> Result<(), WriteError> {
        let chunk_bytes = chunk.len() as u64;
        while !chunk.is_empty() {
            if self.part == Part::Body {
                let path = self.client.quic.stats().path;
                let budget = &self.client.server.0.budget;
                lock(&self.member.scheduler.state).queue.window.update(&path, chunk_bytes, budget);
            }
            let mut has_waited = false;
            let write_piece = poll_fn(|cx| {
                let polled = self.poll_write_piece(cx, stream, &chunk);
                has_waited |= polled.is_pending();
                polled
            });
            let written = write_piece.await?;
            chunk.advance(written);
            // Only the reader can make room, so a write that had to wait shows its progress.
            if has_waited {
                self.client.account.activity.note_taken(written);
            }
        }
        Ok(())
    }

    /// Awaits `future`, and lets other responses have the turns if that takes any waiting.
    pub(in crate::server) async fn aside<T>(&self, future: impl Future<Output = T>) -> T {
        let mut future = pin!(future);
        poll_fn(|cx| {
            let polled = future.as_mut().poll(cx);
            if polled.is_pending() {
                lock(&self.member.scheduler.state).queue.stand_aside(self.member.stream);
            }
            polled
        })
        .await
    }

    fn new(client: &'a QuicClient, stream: &SendStream, part: Part, is_large: bool) -> Self {
        let scheduler = client.scheduler.clone();
        scheduler.large_responses.fetch_add(is_large.into(), Relaxed);
        let member = Arc::new(Member { scheduler, stream: stream.id().into(), is_large });
        Self { client, part, unblock: member.clone().into(), member }
    }

    /// Writes the start of `chunk` if it is this response's turn, and returns how much that was.
    fn poll_write_piece(
        &self,
        cx: &Context<'_>,
        stream: &mut SendStream,
        chunk: &Bytes,
    ) -> Poll<Result<usize, WriteError>> {
        let Member { scheduler, stream: id, .. } = &*self.member;
        let (turn, send_priority) = {
            let queue = &mut lock(&scheduler.state).queue;
            let Some(turn) = queue.ask(*id, cx.waker()) else {
                return Poll::Pending;
            };
            (turn, queue.send_priority(turn))
        };
        if let Some(send_priority) = send_priority {
            stream.set_priority(send_priority)?;
        }

        let len = turn.max_bytes.min(chunk.len() as u64) as usize;
        let piece = Arc::new(Piece {
            bytes: chunk.slice(..len),
            member: self.member.clone(),
            room: OnceLock::new(),
        });
        let chunks = &mut [Bytes::from_owner(SharedPiece(piece.clone()))];
        let polled =
            pin!(stream.write_chunks(chunks)).poll(&mut Context::from_waker(&self.unblock));
        let Poll::Ready(written) = polled? else {
            lock(&scheduler.state).queue.block(*id);
            return Poll::Pending;
        };
        let room = lock(&scheduler.state).queue.wrote(*id, turn, written.bytes as u64);
        piece.room.get_or_init(|| room);
        Poll::Ready(Ok(written.bytes))
    }
}

impl Drop for Ticket<'_> {
    fn drop(&mut self) {
        lock(&self.member.scheduler.state).queue.remove(self.member.stream);
    }
}

/// What a ticket shares with quinn. It must not refer to the connection, which holds it.
struct Member {
    scheduler: Arc<Scheduler>,
    stream: u64,
    is_large: bool,
}

/// When the client raises the connection's limit, quinn wakes every stream that waits for it. The
/// wake-ups go to the queue, so that the streams write in the queue's order and not in quinn's.
impl Wake for Member {
    fn wake(self: Arc<Self>) {
        lock(&self.scheduler.state).queue.unblock(self.stream);
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        self.scheduler.large_responses.fetch_sub(self.is_large.into(), Relaxed);
    }
}

/// What was offered to quinn in one turn. quinn drops it once the client has acknowledged it.
struct Piece {
    bytes: Bytes,
    member: Arc<Member>,
    /// Set after the write, since flow control may let quinn take only a part, or nothing.
    room: OnceLock<Room>,
}

impl Drop for Piece {
    fn drop(&mut self) {
        if let Some(&room) = self.room.get() {
            lock(&self.member.scheduler.state).queue.release(room);
        }
    }
}

struct SharedPiece(Arc<Piece>);

impl AsRef<[u8]> for SharedPiece {
    fn as_ref(&self) -> &[u8] {
        &self.0.bytes
    }
}

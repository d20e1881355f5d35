//! What a connection is doing, and when it last made progress.

use std::{
    sync::atomic::{
        AtomicBool, AtomicU64, AtomicUsize,
        Ordering::{Relaxed, SeqCst},
    },
    time::{Duration, Instant},
};

use tokio::time::sleep;

use super::wait_queue::Counted;

/// A reader that has made no progress for this long is stalled.
pub(super) const STALL_TIME: Duration = Duration::from_secs(2);
/// A reader makes progress by taking this much for each response that it has open.
const PROGRESS_BYTES: usize = 1 << 10;

/// Tells an idle connection, and a stalled reader, from one that is at work or that we hold up.
pub(crate) struct Activity {
    responses: AtomicUsize,
    has_responded: AtomicBool,
    /// Whether the connection is open only for its client to read what it has been sent.
    is_lingering: AtomicBool,
    /// The chunks that the transport holds.
    chunks: AtomicUsize,
    /// The responses that wait for memory or for the disk.
    delayed: AtomicUsize,
    /// The memory of the requests that wait for admission.
    queued_bytes: AtomicUsize,
    opened: Instant,
    /// The time of the latest progress, in milliseconds since `opened`.
    progressed_at_ms: AtomicU64,
    /// What the reader has taken since the latest progress.
    taken_bytes: AtomicUsize,
}

impl Activity {
    pub(super) fn new(opened: Instant) -> Self {
        Self {
            responses: AtomicUsize::new(0),
            has_responded: AtomicBool::new(false),
            is_lingering: AtomicBool::new(false),
            chunks: AtomicUsize::new(0),
            delayed: AtomicUsize::new(0),
            queued_bytes: AtomicUsize::new(0),
            opened,
            progressed_at_ms: AtomicU64::new(0),
            taken_bytes: AtomicUsize::new(0),
        }
    }

    /// The number of responses under way.
    pub(crate) fn responses(&self) -> usize {
        self.responses.load(SeqCst)
    }

    /// Records that the reader has made room for `bytes` more.
    pub(crate) fn note_taken(&self, bytes: usize) {
        let taken = self.taken_bytes.fetch_add(bytes, Relaxed) + bytes;
        if taken >= PROGRESS_BYTES * self.responses() {
            self.note_progress();
        }
    }

    /// Ends once the connection has had no response, and no queued request, for `time`.
    ///
    /// The timer is set for the earliest moment at which that could be so, and set again if there
    /// was a request meanwhile. So a request never has to touch the timer.
    pub(crate) async fn idle_for(&self, time: Duration) {
        loop {
            let is_busy = self.responses() > 0 || self.has_queued_requests();
            let quiet = if is_busy { Duration::ZERO } else { self.progressed_at().elapsed() };
            let Some(left) = time.checked_sub(quiet) else {
                return;
            };
            sleep(left.max(Duration::from_millis(10))).await;
        }
    }

    /// Whether the connection has ever had a response.
    pub(crate) fn has_responded(&self) -> bool {
        self.has_responded.load(Relaxed)
    }

    /// Like [`idle_for`](Self::idle_for), for a connection that takes no more requests. From now
    /// on, the connection gives way to a new one if places run short.
    pub(crate) async fn linger_for(&self, time: Duration) {
        self.is_lingering.store(true, Relaxed);
        self.idle_for(time).await;
    }

    pub(super) fn is_lingering(&self) -> bool {
        self.is_lingering.load(Relaxed)
    }

    /// Returns the number of responses, this one included.
    pub(super) fn begin_response(&self) -> usize {
        let responses = self.responses.fetch_add(1, SeqCst) + 1;
        if responses == 1 {
            self.has_responded.store(true, Relaxed);
            self.note_progress();
        }
        responses
    }

    /// Returns the number of responses that are left.
    pub(super) fn end_response(&self) -> usize {
        let responses = self.responses.fetch_sub(1, SeqCst) - 1;
        if responses == 0 {
            self.note_progress();
        }
        responses
    }

    pub(super) fn begin_chunk(&self) {
        self.chunks.fetch_add(1, SeqCst);
    }

    /// Records that the transport has dropped a chunk of `len` bytes, and returns how many are
    /// left.
    pub(super) fn end_chunk(&self, len: usize) -> usize {
        let chunks = self.chunks.fetch_sub(1, SeqCst) - 1;
        self.note_taken(len);
        chunks
    }

    pub(super) fn has_chunks(&self) -> bool {
        self.chunks.load(SeqCst) > 0
    }

    /// Counts a request of `memory` bytes as waiting for admission, until the guard is dropped.
    pub(super) fn queue_request(&self, memory: usize) -> Counted<'_> {
        Counted::add(&self.queued_bytes, memory)
    }

    pub(super) fn has_queued_requests(&self) -> bool {
        self.queued_bytes.load(Relaxed) > 0
    }

    /// Counts a response as held up by the server, until the guard is dropped.
    pub(super) fn delay(&self) -> Delay<'_> {
        self.delayed.fetch_add(1, Relaxed);
        Delay(self)
    }

    /// Whether the reader has had something to take, and has made no progress for [`STALL_TIME`].
    pub(super) fn is_stalled(&self) -> bool {
        !self.waits_for_the_server() && self.progressed_at().elapsed() >= STALL_TIME
    }

    /// When the reader last made progress, or the first response began, or the last one ended.
    pub(super) fn progressed_at(&self) -> Instant {
        self.opened + Duration::from_millis(self.progressed_at_ms.load(Relaxed))
    }

    pub(super) fn note_progress(&self) {
        self.progressed_at_ms.store(self.opened.elapsed().as_millis() as u64, Relaxed);
        self.taken_bytes.store(0, Relaxed);
    }

    /// Forgets all progress since the connection was opened.
    #[cfg(test)]
    pub(super) fn rewind(&self) {
        self.progressed_at_ms.store(0, Relaxed);
    }

    /// Whether the server holds up every response, so that the reader has nothing to take.
    fn waits_for_the_server(&self) -> bool {
        !self.has_chunks() && self.delayed.load(Relaxed) >= self.responses().max(1)
    }
}

/// A response that waits for memory or for the disk.
pub(super) struct Delay<'a>(&'a Activity);

impl Drop for Delay<'_> {
    fn drop(&mut self) {
        // The time in which the reader had nothing to take must not count against the reader.
        if self.0.waits_for_the_server() {
            self.0.note_progress();
        }
        self.0.delayed.fetch_sub(1, Relaxed);
    }
}

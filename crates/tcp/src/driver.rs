//! The task that moves one stack's segments and runs its timers.
//!
//! Streams only copy to and from buffers, and schedule their connection. So all that the ready
//! tasks have written leaves in one batch, with one system call.
//!
//! The stack's lock comes before the interface's locks and the directory's.

use std::{
    io,
    pin::Pin,
    sync::{Arc, Mutex},
    task::{Context, Poll, Waker},
};

use qxdp_udp::internal::lock;
use qxdp_udp::{Segment, SegmentSocket};
use tokio::{
    io::Interest,
    task::{JoinSet, coop},
    time::{Sleep, sleep_until},
};

use crate::{
    addresses::{FourTuple, Path},
    port::Port,
    stack::{Nanos, Stack},
    sys,
};

/// The segments that are read from the rings, and from the mailbox, before other tasks get a turn.
const BATCH_SEGMENTS: usize = 64;
/// The longest IP packet. GRO merges segments up to this size before a raw socket sees them.
const MAX_PACKET_BYTES: usize = 1 << 16;

pub(crate) type SharedStack = Arc<Mutex<Stack>>;

/// Starts a stack on the current runtime, once `prepare` has given it something to do.
///
/// The driver ends as soon as its stack has no listener and no connection, so it cannot start first.
pub(crate) fn start<T>(
    port: &Arc<Port>,
    worker: Option<usize>,
    prepare: impl FnOnce(&mut Stack) -> io::Result<T>,
) -> io::Result<(SharedStack, T)> {
    let socket = SegmentSocket::claim(&port.interface, &port.companion.holder, port.peer, worker)?;
    // This panics at once if the runtime has no timers, as tokio's own types do.
    let timer = Box::pin(sleep_until(port.instant(0).into()));
    let worker = worker.unwrap_or(0);
    if !port.directory.join(worker) {
        let problem = format!("worker {worker} has a listener already: give each worker one");
        return Err(io::Error::new(io::ErrorKind::AddrInUse, problem));
    }
    let mut stack = port.new_stack(worker);
    let prepared = prepare(&mut stack).inspect_err(|_| port.directory.leave(worker))?;
    let stack = Arc::new(Mutex::new(stack));
    tokio::spawn(Driver {
        stack: stack.clone(),
        socket: Arc::new(socket),
        port: port.clone(),
        worker,
        timer,
        timer_at: None,
        readers: JoinSet::new(),
    });
    Ok((stack, prepared))
}

struct Driver {
    stack: SharedStack,
    socket: Arc<SegmentSocket>,
    port: Arc<Port>,
    worker: usize,
    timer: Pin<Box<Sleep>>,
    /// The time that `timer` is set for.
    timer_at: Option<Nanos>,
    /// A task for each raw socket, if this worker reads them. The tasks end with the driver.
    readers: JoinSet<io::Result<()>>,
}

impl Future for Driver {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        let this = &mut *self;
        let mut stack = lock(&this.stack);
        let now = this.port.now();
        stack.driver.get_or_insert_with(|| cx.waker().clone());

        // Any segment may draw a reply, so nothing is read while the outbox is full.
        let may_read = !stack.outbox.is_full();
        if may_read && this.receive(&mut stack, cx, now).is_err() {
            return Poll::Ready(());
        }
        stack.transmit(now);
        let has_sent_all = this.flush(&mut stack, cx);
        if stack.is_finished() {
            return Poll::Ready(());
        }
        let due_at = stack.due_at();
        drop(stack);

        // While segments remain in the outbox, the socket wakes this task when it has room.
        if has_sent_all {
            // A poll that did not read has left no waker for arrivals, so it must run again.
            if !may_read || due_at.is_some_and(|due_at| due_at <= now) {
                cx.waker().wake_by_ref();
            } else if let Some(due_at) = due_at {
                this.wake_at(due_at, cx);
            }
        }
        if this.readers.is_empty() && this.port.directory.reads_companion(this.worker) {
            this.spawn_readers();
        }
        Poll::Pending
    }
}

impl Driver {
    fn spawn_readers(&mut self) {
        for socket_index in 0..self.port.companion.raw_sockets.len() {
            self.readers.spawn(read_companion(
                self.port.clone(),
                socket_index,
                self.socket.clone(),
                self.stack.clone(),
                self.worker,
            ));
        }
    }

    /// Gives the stack a batch from the rings, and a batch from this worker's mailbox.
    fn receive(&self, stack: &mut Stack, cx: &mut Context<'_>, now: Nanos) -> io::Result<()> {
        self.socket.receive(cx, BATCH_SEGMENTS, |segment| {
            let tuple = FourTuple::new(segment.destination, segment.source);
            stack.receive(Path { tuple, through_kernel: false }, segment.payload, true, now);
        })?;
        for _ in 0..BATCH_SEGMENTS {
            let Some(segment) = self.port.directory.dequeue(self.worker, cx.waker()) else {
                return Ok(());
            };
            stack.receive(segment.path, &segment.bytes, segment.may_hand_over, now);
        }
        // The mailbox may hold more, and wakes nobody for those.
        cx.waker().wake_by_ref();
        Ok(())
    }

    /// Sends from the outbox until the socket has no room, and says whether the outbox is now empty.
    fn flush(&self, stack: &mut Stack, cx: &mut Context<'_>) -> bool {
        let companion = &self.port.companion;
        let mut too_long = Vec::new();
        let segments = stack.outbox.iter().map(|(path, bytes)| {
            let mut segment = Segment::new(path.tuple.local.ip(), path.tuple.peer, bytes);
            segment.through_kernel = path.through_kernel;
            segment
        });
        let sent = self.socket.send(cx, segments, |segment| {
            companion.send(segment).inspect_err(|error| {
                if error.raw_os_error() == Some(libc::EMSGSIZE) {
                    let local = (segment.source, self.port.local.port()).into();
                    too_long.push(FourTuple::new(local, segment.destination));
                }
            })
        });
        stack.outbox.consume(sent);

        // The kernel has refused these segments because it has learnt a smaller MTU from ICMP.
        too_long.dedup();
        for tuple in too_long {
            if let Ok(mtu) = companion.path_mtu(tuple.peer) {
                stack.set_path_mtu(&tuple, mtu as usize);
            }
        }
        stack.outbox.is_empty()
    }

    /// Has this task polled no later than `at`.
    ///
    /// A running timer is only ever brought forward: an early poll costs less than a reset for each
    /// segment would.
    fn wake_at(&mut self, at: Nanos, cx: &mut Context<'_>) {
        if self.timer_at.is_none_or(|set| at < set) || self.timer.is_elapsed() {
            self.timer_at = Some(at);
            self.timer.as_mut().reset(self.port.instant(at).into());
        }
        if self.timer.as_mut().poll(cx).is_ready() {
            cx.waker().wake_by_ref();
        }
    }
}

impl Drop for Driver {
    /// If the runtime is shutting down, each peer gets a reset as far as there is room to send it.
    fn drop(&mut self) {
        let mut stack = lock(&self.stack);
        stack.driver = None;
        stack.shut_down();
        while stack.due_at() == Some(0) || !stack.outbox.is_empty() {
            stack.transmit(self.port.now());
            self.flush(&mut stack, &mut Context::from_waker(Waker::noop()));
            // Nothing can wait here, so a segment that found no room is lost.
            stack.outbox.clear();
        }
        self.port.directory.leave(self.worker);
    }
}

/// Moves the segments that came through the kernel from one raw socket to `worker`'s mailbox.
async fn read_companion(
    port: Arc<Port>,
    socket_index: usize,
    socket: Arc<SegmentSocket>,
    stack: SharedStack,
    worker: usize,
) -> io::Result<()> {
    let raw_socket = &port.companion.raw_sockets[socket_index];
    let mut buffer = vec![0; MAX_PACKET_BYTES];
    let interest = Interest::READABLE | Interest::ERROR;
    let registered = sys::register(&raw_socket.raw, interest)
        .inspect_err(|error| tracing::warn!(%error, "cannot receive TCP through the kernel"))?;
    loop {
        let mut ready = registered.ready(interest).await?;
        raw_socket.discard_errors();
        loop {
            coop::consume_budget().await;
            let mut received = match raw_socket.receive(&mut buffer) {
                Ok(Some(received)) => received,
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => break,
                // An error comes from ICMP, and does not say which connection it is about.
                Ok(None) | Err(_) => continue,
            };
            // This segment has bypassed the XDP program, so it has yet to be filtered and counted.
            let Some(segment) = socket.screen(
                received.source.ip(),
                received.destination,
                received.device,
                received.segment,
            ) else {
                continue;
            };
            // Only the raw socket's address has the scope that a link-local peer needs.
            received.source.set_port(segment.source.port());
            let path = Path {
                tuple: FourTuple::new(segment.destination, received.source),
                through_kernel: true,
            };
            if !port.directory.enqueue(worker, path, segment.payload, true) {
                lock(&stack).stats.dropped_mailbox_full += 1;
            }
        }
        ready.clear_ready();
    }
}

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
    ends::{Ends, Path},
    port::Port,
    stack::{Nanos, Stack},
    sys,
};

/// Segments that are read from each source before other tasks get their turn.
const BATCH: usize = 64;

pub(crate) type SharedStack = Arc<Mutex<Stack>>;

/// Starts a stack on the current runtime, once `prepare` has given it something to do.
pub(crate) fn start<T>(
    port: &Arc<Port>,
    worker: Option<usize>,
    prepare: impl FnOnce(&mut Stack) -> T,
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
    let prepared = prepare(&mut stack);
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
    timer_at: Option<Nanos>,
    /// One for each raw socket, if this worker reads them.
    readers: JoinSet<io::Result<()>>,
}

impl Future for Driver {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        let this = &mut *self;
        let (mut stack, now) = (lock(&this.stack), this.port.now());
        stack.driver.get_or_insert_with(|| cx.waker().clone());
        let is_reading = !stack.outbox.is_full();
        if is_reading && this.receive(&mut stack, cx, now).is_err() {
            return Poll::Ready(());
        }
        stack.transmit(now);
        // Otherwise the socket wakes this task when it has room.
        let has_sent_all = this.flush(&mut stack, cx);
        if stack.is_finished() {
            return Poll::Ready(());
        }
        let due_at = stack.due_at();
        drop(stack);

        match due_at {
            _ if !has_sent_all => {}
            _ if !is_reading => cx.waker().wake_by_ref(),
            Some(due_at) if due_at <= now => cx.waker().wake_by_ref(),
            Some(due_at) => this.wake_at(due_at, cx),
            None => {}
        }
        if this.readers.is_empty() && this.port.directory.reads_companion(this.worker) {
            for family in 0..this.port.companion.families.len() {
                let (port, socket, stack) =
                    (this.port.clone(), this.socket.clone(), this.stack.clone());
                this.readers.spawn(read_companion(port, family, socket, stack, this.worker));
            }
        }
        Poll::Pending
    }
}

impl Driver {
    fn receive(&self, stack: &mut Stack, cx: &mut Context<'_>, now: Nanos) -> io::Result<()> {
        self.socket.receive(cx, BATCH, |segment| {
            let ends = Ends::new(segment.destination, segment.source);
            stack.receive(Path { ends, through_kernel: false }, segment.payload, true, now);
        })?;
        for _ in 0..BATCH {
            let Some(letter) = self.port.directory.collect(self.worker, cx.waker()) else {
                return Ok(());
            };
            stack.receive(letter.path, &letter.bytes, letter.may_hand_over, now);
        }
        cx.waker().wake_by_ref();
        Ok(())
    }

    /// Says whether the outbox is now empty.
    fn flush(&self, stack: &mut Stack, cx: &mut Context<'_>) -> bool {
        let (companion, mut too_long) = (&self.port.companion, Vec::new());
        let segments = stack.outbox.iter().map(|(path, bytes)| {
            let mut segment = Segment::new(path.ends.local.ip(), path.ends.peer, bytes);
            segment.through_kernel = path.through_kernel;
            segment
        });
        let sent = self.socket.send(cx, segments, |segment| {
            companion.send(segment).inspect_err(|error| {
                if error.raw_os_error() == Some(libc::EMSGSIZE) {
                    too_long.push(Ends::new(
                        (segment.source, self.port.local.port()).into(),
                        segment.destination,
                    ));
                }
            })
        });
        stack.outbox.consume(sent);
        too_long.dedup();
        for ends in too_long {
            if let Ok(mtu) = companion.path_mtu(ends.peer) {
                stack.set_path_mtu(&ends, mtu as usize);
            }
        }
        stack.outbox.is_empty()
    }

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
            let unsent = stack.outbox.iter().count();
            stack.outbox.consume(unsent);
        }
        self.port.directory.leave(self.worker);
    }
}

async fn read_companion(
    port: Arc<Port>,
    family: usize,
    socket: Arc<SegmentSocket>,
    stack: SharedStack,
    worker: usize,
) -> io::Result<()> {
    let (family, mut buffer) = (&port.companion.families[family], vec![0; 1 << 16]);
    let interest = Interest::READABLE | Interest::ERROR;
    let registered = sys::register(&family.raw, interest)
        .inspect_err(|error| tracing::warn!(%error, "cannot receive TCP through the kernel"))?;
    loop {
        let mut ready = registered.ready(interest).await?;
        family.discard_errors();
        loop {
            coop::consume_budget().await;
            let mut received = match family.receive(&mut buffer) {
                Ok(Some(received)) => received,
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => break,
                // What ICMP reports is of no one connection.
                Ok(None) | Err(_) => continue,
            };
            let Some(segment) = socket.screen(
                received.source.ip(),
                received.destination,
                received.device,
                received.segment,
            ) else {
                continue;
            };
            received.source.set_port(segment.source.port());
            let path = Path {
                ends: Ends::new(segment.destination, received.source),
                through_kernel: true,
            };
            if !port.directory.post(worker, path, segment.payload, true) {
                lock(&stack).stats.dropped_mailbox_full += 1;
            }
        }
        ready.clear_ready();
    }
}

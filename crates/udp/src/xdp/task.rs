//! Runs the engine's [`Task`] for one shard on tokio. Its states are described there.

use std::{
    cell::RefCell,
    io,
    os::fd::OwnedFd,
    pin::{Pin, pin},
    sync::{
        Arc, Mutex, OnceLock,
        atomic::{AtomicBool, AtomicU64, Ordering},
    },
    task::{Context, Poll, Waker},
    time::Duration,
};

use qxdp_base::lock;
use qxdp_device::{Attached, ShardSockets, SuspendedQueues};
use qxdp_engine::{Halves, Nanos, Receiver, Sender, Signals, Task, TaskId, Wait};
use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, timerfd_create, timerfd_settime,
};
use tokio::io::{Interest, unix::AsyncFd};

use crate::xdp::{shards::Shards, sys};

/// What all tasks of an interface work on.
#[derive(Clone)]
pub(crate) struct Site {
    pub(crate) shards: Arc<Shards>,
    pub(crate) attached: Option<Arc<Attached>>,
    pub(crate) waiting: Arc<Waiting>,
}

/// How an interface's tasks wait.
pub(crate) struct Waiting {
    pub(crate) interface: String,
    pub(crate) wait: Wait,
    pub(crate) spin_time: Nanos,
    /// Running the driver's poll has proved impossible.
    pub(crate) cannot_poll: AtomicBool,
}

impl Waiting {
    #[inline]
    pub(crate) fn in_effect(&self, attached: &Attached) -> Wait {
        match self.wait {
            Wait::BusyPoll if self.cannot_poll.load(Ordering::Relaxed) => Wait::Spin,
            Wait::IrqSuspend
                if !attached.can_suspend() || self.cannot_poll.load(Ordering::Relaxed) =>
            {
                Wait::Adaptive
            }
            wait => wait,
        }
    }
}

/// The part of a task that its sockets reach.
pub(crate) struct TaskHandle {
    pub(crate) id: TaskId,
    /// Set before the first turn, which looks at the sender whether or not it was asked to.
    waker: OnceLock<Waker>,
    sending: AtomicBool,
    traffic: AtomicBool,
    /// The task needs waking in order to start spinning.
    dozing: AtomicBool,
    ended: AtomicBool,
    /// The task's hold on the rings. Taking it away waits for the current turn, so that an
    /// interface closes at once even if the task's runtime is not running.
    lease: Mutex<Option<Duty>>,
}

impl TaskHandle {
    pub(crate) fn new(site: &Site, shard: usize) -> io::Result<Arc<Self>> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let id = NEXT_ID.fetch_add(1, Ordering::Relaxed);
        let flags = TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK;
        let mut duty = Duty {
            timer: Watched::new(timerfd_create(TimerfdClockId::Monotonic, flags)?),
            rings: None,
            task: Task::new(id, site.waiting.spin_time),
            busy_poll_checked: false,
            place: Place {
                site: site.clone(),
                shard,
                sockets: ShardSockets::default(),
                suspended: RefCell::new(None),
            },
        };
        duty.watch_rings()?;
        Ok(Arc::new(Self {
            id,
            waker: OnceLock::new(),
            sending: AtomicBool::new(false),
            traffic: AtomicBool::new(false),
            dozing: AtomicBool::new(false),
            ended: AtomicBool::new(false),
            lease: Mutex::new(Some(duty)),
        }))
    }

    /// The future to spawn. It calls `orphaned` if it is dropped before [`end`](Self::end).
    pub(crate) fn run(
        self: Arc<Self>,
        orphaned: impl FnOnce() + Send + 'static,
    ) -> impl Future<Output = ()> + Send {
        Running { handle: self, orphaned: Some(Box::new(orphaned)) }
    }

    /// Follows a change of the shard's queues, and lets go of those that have been given up.
    pub(crate) fn rearrange(&self) {
        if let Some(Err(error)) = lock(&self.lease).as_mut().map(Duty::watch_rings) {
            tracing::warn!(%error, "cannot wait for some queues, so they are not read");
        }
        self.start_sending();
    }

    /// Has the task look at the sender.
    #[inline]
    pub(crate) fn start_sending(&self) {
        self.sending.store(true, Ordering::Release);
        self.wake();
    }

    /// Restarts the adaptive spin. A race here costs only that spin.
    #[inline]
    pub(crate) fn note_traffic(&self) {
        self.traffic.store(true, Ordering::Relaxed);
        if self.dozing.load(Ordering::Relaxed) {
            self.dozing.store(false, Ordering::Relaxed);
            self.wake();
        }
    }

    /// Fails once nobody is left to wake the socket's users.
    pub(crate) fn check(&self) -> io::Result<()> {
        match self.ended.load(Ordering::SeqCst) {
            false => Ok(()),
            true => Err(io::Error::other(
                "the tokio runtime that this socket was bound on has shut down",
            )),
        }
    }

    /// Ends the task, and says whether it was still on duty.
    pub(crate) fn end(&self) -> bool {
        self.ended.store(true, Ordering::SeqCst);
        let Some(Duty { place, .. }) = lock(&self.lease).take() else {
            return false;
        };
        place.site.shards.sender_for(place.shard).dismiss(self.id);
        self.wake();
        true
    }

    #[inline]
    fn wake(&self) {
        if let Some(waker) = self.waker.get() {
            waker.wake_by_ref();
        }
    }
}

struct Running {
    handle: Arc<TaskHandle>,
    orphaned: Option<Box<dyn FnOnce() + Send>>,
}

impl Future for Running {
    type Output = ();

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        self.handle.waker.get_or_init(|| cx.waker().clone());
        match lock(&self.handle.lease).as_mut().map(|duty| duty.turn(&self.handle, cx)) {
            Some(Ok(())) => return Poll::Pending,
            Some(Err(error)) => tracing::debug!(%error, "a shard's task cannot wait"),
            None => {}
        }
        Poll::Ready(())
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        if self.handle.end()
            && let Some(orphaned) = self.orphaned.take()
        {
            orphaned();
        }
    }
}

struct Duty {
    /// Finer than tokio's millisecond timers, and independent of them.
    timer: Watched,
    rings: Option<Watched>,
    task: Task,
    busy_poll_checked: bool,
    place: Place,
}

impl Duty {
    fn watch_rings(&mut self) -> io::Result<()> {
        let Place { site, shard, sockets, suspended } = &mut self.place;
        self.rings = None;
        *sockets = site.attached.as_ref().map(|it| it.sockets_of(*shard)).unwrap_or_default();
        self.rings = sockets.readiness()?.map(Watched::new);
        let Waiting { interface, wait, cannot_poll, .. } = &*site.waiting;
        let report = |error: &io::Error| {
            if !cannot_poll.swap(true, Ordering::Relaxed) {
                tracing::warn!(interface, %error, "waiting as `adaptive`, because epoll cannot poll the queues");
            }
        };
        let open = || SuspendedQueues::new(sockets).inspect_err(report).ok();
        *suspended.get_mut() = (*wait == Wait::IrqSuspend).then(open).flatten();
        Ok(())
    }

    fn turn(&mut self, handle: &TaskHandle, cx: &mut Context<'_>) -> io::Result<()> {
        // Reading first spares a spinning task the cost of an atomic swap.
        let take =
            |flag: &AtomicBool| flag.load(Ordering::Relaxed) && flag.swap(false, Ordering::Acquire);
        let signals = Signals {
            timer: self.timer.has_fired(cx)?,
            frames: self.rings.as_mut().map_or(Ok(false), |rings| rings.has_fired(cx))?,
            sending: take(&handle.sending),
            traffic: take(&handle.traffic),
        };
        let Site { shards, attached, waiting } = &self.place.site;
        shards.all[self.place.shard].counters.rx_wakeups.add(signals.frames.into());
        let attached =
            attached.as_ref().filter(|device| self.rings.is_some() && device.is_running());
        let (wait, now) = (attached.map_or(Wait::Block, |it| waiting.in_effect(it)), shards.now());

        let plan = self.task.turn(&mut &self.place, signals, wait, now);

        handle.dozing.store(plan.dozing, Ordering::Relaxed);
        if let Some(at) = plan.timer {
            self.timer.set(at.saturating_sub(now))?;
        }
        if plan.again {
            cx.waker().wake_by_ref();
        } else if plan.spin {
            // Unlike a plain wake-up, this lets tokio run everything else first, I/O included.
            _ = pin!(tokio::task::yield_now()).poll(cx);
        }
        if plan.arrived
            && wait == Wait::BusyPoll
            && !std::mem::replace(&mut self.busy_poll_checked, true)
            && !self.place.sockets.can_busy_poll()
            && !waiting.cannot_poll.swap(true, Ordering::Relaxed)
        {
            tracing::warn!(
                interface = waiting.interface,
                "the socket has no NAPI id, so it spins instead of busy polling"
            );
        }
        Ok(())
    }
}

/// The shard that a task looks after.
struct Place {
    site: Site,
    shard: usize,
    sockets: ShardSockets,
    suspended: RefCell<Option<SuspendedQueues>>,
}

impl Halves for &Place {
    #[inline]
    fn with_sender<T>(&mut self, work: impl FnOnce(&mut Sender) -> T) -> T {
        work(&mut self.site.shards.sender_for(self.shard))
    }

    #[inline]
    fn with_receiver<T>(&mut self, work: impl FnOnce(&mut Receiver) -> T) -> T {
        self.site.shards.with_receiver(self.shard, work)
    }

    #[inline]
    fn has_frames(&mut self) -> bool {
        self.site.shards.has_frames(self.shard)
    }

    fn busy_poll(&mut self) {
        self.sockets.busy_poll();
    }

    fn poll_suspended(&mut self, signalled: bool) -> bool {
        self.suspended.borrow_mut().as_mut().is_some_and(|queues| queues.poll(signalled))
    }
}

/// A descriptor that is registered on the first turn, and so with the task's own runtime.
struct Watched {
    waiting: Option<OwnedFd>,
    registered: Option<AsyncFd<OwnedFd>>,
}

impl Watched {
    fn new(fd: OwnedFd) -> Self {
        Self { waiting: Some(fd), registered: None }
    }

    /// Whether it has signalled since the last call. Registers for its next signal.
    fn has_fired(&mut self, cx: &mut Context<'_>) -> io::Result<bool> {
        if let Some(fd) = self.waiting.take() {
            self.registered = Some(sys::register(fd, Interest::READABLE)?);
        }
        let mut fired = false;
        while let Some(Poll::Ready(ready)) =
            self.registered.as_ref().map(|fd| fd.poll_read_ready(cx))
        {
            let mut ready = ready?;
            // This state never clears.
            if ready.ready().is_read_closed() {
                break;
            }
            ready.clear_ready();
            fired = true;
        }
        Ok(fired)
    }

    /// Sets a timer to fire once.
    fn set(&self, delay: Nanos) -> io::Result<()> {
        let it_value = Duration::from_nanos(delay.max(1)).try_into().unwrap_or_default();
        let timer = Itimerspec { it_interval: Default::default(), it_value };
        if let Some(fd) = &self.registered {
            timerfd_settime(fd, TimerfdTimerFlags::empty(), &timer)?;
        }
        Ok(())
    }
}

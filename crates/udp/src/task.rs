//! Runs the engine's [`Task`] for one shard on tokio. The engine describes the task's states.

mod registry;
mod requeue;

use std::{
    io,
    pin::Pin,
    sync::{
        Arc, Mutex, OnceLock,
        atomic::{AtomicBool, AtomicU64, Ordering},
    },
    task::{Context, Poll, Waker},
    time::Duration,
};

use qxdp_engine::{Egress, Halves, Ingress, Nanos, Signals, Task, TaskId, Wait};
pub(crate) use registry::{OnShutdown, TaskRegistry};
pub(crate) use requeue::Requeue;
use tokio::runtime::Handle;

use crate::{
    lock::lock,
    nic::{Attached, ShardQueues},
    options::Options,
    shards::Shards,
    sys::Timer,
};

/// What all tasks of an interface have in common.
pub(crate) struct TaskContext {
    /// The interface's name, for the log.
    interface: String,
    shards: Arc<Shards>,
    attached: Option<Arc<Attached>>,
    wait: Wait,
    spin_time: Nanos,
    /// Running the driver's poll has proved impossible.
    cannot_poll: AtomicBool,
}

impl TaskContext {
    pub(crate) fn new(
        interface: String,
        options: &Options,
        shards: Arc<Shards>,
        attached: Option<Arc<Attached>>,
    ) -> Self {
        let spin_time = options.spin_time.as_nanos() as Nanos;
        Self {
            interface,
            shards,
            attached,
            wait: options.wait,
            spin_time,
            cannot_poll: false.into(),
        }
    }

    /// The mode that was asked for, or the nearest one that the device allows.
    #[inline]
    pub(crate) fn wait_in_effect(&self, attached: &Attached) -> Wait {
        let can_poll = || !self.cannot_poll.load(Ordering::Relaxed);
        match self.wait {
            Wait::BusyPoll if !can_poll() => Wait::Spin,
            Wait::IrqSuspend if !can_poll() || !attached.can_suspend() => Wait::Adaptive,
            wait => wait,
        }
    }

    /// Returns true the first time, so that the caller warns once.
    fn give_up_polling(&self) -> bool {
        !self.cannot_poll.swap(true, Ordering::Relaxed)
    }
}

/// The part of a task that its sockets reach.
pub(crate) struct TaskHandle {
    pub(crate) id: TaskId,
    /// Is set at the first turn. A wake-up before that is not lost, since the first turn looks at
    /// both halves whether or not it was asked to.
    waker: OnceLock<Waker>,
    /// This becomes the one of the [`Signals`] that has the same name.
    sending: AtomicBool,
    /// The task sleeps, and traffic would make it spin.
    wake_on_traffic: AtomicBool,
    has_ended: AtomicBool,
    /// The state keeps the shard's queues bound. It lives here and not in the future, so that an
    /// interface can close at once even while the task's runtime is not running.
    state: Mutex<Option<TaskState>>,
}

impl TaskHandle {
    /// Has the task look at the egress.
    #[inline]
    pub(crate) fn start_sending(&self) {
        self.sending.store(true, Ordering::Release);
        self.wake();
    }

    /// The same, but only after the senders that are ready, whose frames can then share a kick.
    #[inline]
    pub(crate) fn start_sending_soon(&self) {
        self.sending.store(true, Ordering::Release);
        if let Some(waker) = self.waker.get() {
            Requeue::current().schedule(waker);
        }
    }

    /// Restarts the adaptive spin. A race with the task's turn costs only that spin.
    #[inline]
    pub(crate) fn note_traffic(&self) {
        if self.wake_on_traffic.load(Ordering::Relaxed) {
            self.wake_on_traffic.store(false, Ordering::Relaxed);
            self.wake();
        }
    }

    /// Fails once the task has ended, since nobody is left to wake the socket's users.
    pub(crate) fn check(&self) -> io::Result<()> {
        if self.has_ended.load(Ordering::SeqCst) {
            let problem = "the tokio runtime that this socket was bound on has shut down";
            return Err(io::Error::other(problem));
        }
        Ok(())
    }

    /// All that can fail is done here, where the error reaches whoever binds a socket. So a task
    /// that has started ends only with its runtime, or when the registry ends it.
    fn new(context: &Arc<TaskContext>, shard: usize, runtime: &Handle) -> io::Result<Arc<Self>> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let id = NEXT_ID.fetch_add(1, Ordering::Relaxed);
        let _entered = runtime.enter();
        let mut state = TaskState {
            context: context.clone(),
            shard,
            runtime: runtime.clone(),
            requeue: Requeue::on(runtime),
            task: Task::new(id, context.spin_time),
            timer: Timer::new()?,
            has_timer_failed: false,
            queues: ShardQueues::default(),
            has_checked_busy_poll: false,
        };
        state.watch_queues()?;
        Ok(Arc::new(Self {
            id,
            waker: OnceLock::new(),
            sending: AtomicBool::new(false),
            wake_on_traffic: AtomicBool::new(false),
            has_ended: AtomicBool::new(false),
            state: Mutex::new(Some(state)),
        }))
    }

    /// Follows a change of the shard's queues, and lets go of those that have been given up.
    fn rearrange(&self) {
        if let Some(state) = &mut *lock(&self.state)
            && let Err(error) = state.watch_queues()
        {
            tracing::warn!(%error, "cannot wait for some queues, so they are not read");
        }
        self.start_sending();
    }

    /// Ends the task, once any turn that is under way is over. Says whether it was still running.
    fn end(&self) -> bool {
        self.has_ended.store(true, Ordering::SeqCst);
        let Some(state) = lock(&self.state).take() else {
            return false;
        };
        state.context.shards.egress_for(state.shard).forget_task(self.id);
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

/// What the runtime runs.
struct TaskFuture {
    handle: Arc<TaskHandle>,
    /// Is called if the runtime drops the task before the registry has ended it.
    on_shutdown: Option<Box<dyn FnOnce() + Send>>,
}

impl Future for TaskFuture {
    type Output = ();

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        let handle = &self.handle;
        handle.waker.get_or_init(|| cx.waker().clone());
        match lock(&handle.state).as_mut().map(|state| state.turn(handle, cx)) {
            Some(Ok(())) => Poll::Pending,
            Some(Err(_)) | None => Poll::Ready(()),
        }
    }
}

impl Drop for TaskFuture {
    fn drop(&mut self) {
        if self.handle.end()
            && let Some(on_shutdown) = self.on_shutdown.take()
        {
            on_shutdown();
        }
    }
}

struct TaskState {
    context: Arc<TaskContext>,
    shard: usize,
    runtime: Handle,
    requeue: Requeue,
    task: Task,
    timer: Timer,
    /// The timer could not be set, so the next turn stands in for it.
    has_timer_failed: bool,
    queues: ShardQueues,
    has_checked_busy_poll: bool,
}

impl TaskState {
    fn watch_queues(&mut self) -> io::Result<()> {
        let context = &self.context;
        self.queues = ShardQueues::default();
        if let Some(attached) = &context.attached {
            let _entered = self.runtime.enter();
            self.queues = attached.queues_of(self.shard)?;
        }
        if context.wait == Wait::IrqSuspend
            && let Err(error) = self.queues.allow_suspension()
            && context.give_up_polling()
        {
            let interface = &context.interface;
            tracing::warn!(interface, %error, "waiting as `adaptive`, because epoll cannot poll the queues");
        }
        Ok(())
    }

    /// Fails only if the runtime is shutting down.
    fn turn(&mut self, handle: &TaskHandle, cx: &mut Context<'_>) -> io::Result<()> {
        // Reading first spares a spinning task the cost of an atomic swap.
        let take =
            |flag: &AtomicBool| flag.load(Ordering::Relaxed) && flag.swap(false, Ordering::Acquire);
        let shards = &*self.context.shards;
        let counters = &shards.get(self.shard).counters;
        let signals = Signals {
            timer: self.timer.has_fired(cx)? || self.has_timer_failed,
            frames: self.queues.has_fired(cx)?,
            sending: take(&handle.sending),
            packets: counters.rx_xdp_packets.get() + counters.tx_xdp_packets.get(),
        };
        counters.rx_wakeups.add(signals.frames.into());
        // No frame can arrive without a queue or a link, so spinning would be in vain.
        let wait = match &self.context.attached {
            Some(attached) if !self.queues.is_empty() && attached.is_running() => {
                self.context.wait_in_effect(attached)
            }
            _ => Wait::Block,
        };

        let now = shards.now();
        let mut shard = TaskShard { shards, index: self.shard, queues: &mut self.queues };
        let plan = self.task.turn(&mut shard, signals, wait, now);

        handle.wake_on_traffic.store(plan.wake_on_traffic, Ordering::Relaxed);
        self.has_timer_failed = plan.timer.is_some_and(|at| {
            self.timer.set(Duration::from_nanos(at.saturating_sub(now)), cx).is_err()
        });
        if plan.again {
            self.requeue.schedule(cx.waker());
        } else if plan.spin || self.has_timer_failed {
            // Unlike a plain wake-up, this lets tokio run everything else first, I/O included.
            Requeue::Yield.schedule(cx.waker());
        }
        if plan.arrived && wait == Wait::BusyPoll && !self.has_checked_busy_poll {
            self.check_busy_poll();
        }
        Ok(())
    }

    #[cold]
    fn check_busy_poll(&mut self) {
        self.has_checked_busy_poll = true;
        if !self.queues.can_busy_poll() && self.context.give_up_polling() {
            tracing::warn!(
                interface = self.context.interface,
                "the socket has no NAPI id, so it spins instead of busy polling"
            );
        }
    }
}

/// The shard that a task looks after, for the length of one turn.
struct TaskShard<'a> {
    shards: &'a Shards,
    index: usize,
    queues: &'a mut ShardQueues,
}

impl Halves for TaskShard<'_> {
    #[inline]
    fn with_egress<T>(&mut self, work: impl FnOnce(&mut Egress) -> T) -> T {
        work(&mut self.shards.egress_for(self.index))
    }

    #[inline]
    fn with_ingress<T>(&mut self, work: impl FnOnce(&mut Ingress) -> T) -> T {
        work(&mut self.shards.ingress(self.index))
    }

    #[inline]
    fn has_frames(&mut self) -> bool {
        self.shards.get(self.index).has_frames()
    }

    fn busy_poll(&mut self) {
        self.queues.busy_poll();
    }

    fn poll_suspended(&mut self, signalled: bool) -> bool {
        self.queues.poll_suspended(signalled)
    }
}

//! Stops the whole server as soon as one worker dies.
//!
//! The packets of a dead worker's connections still go to its socket, which nobody reads. A
//! process that fails can be restarted, while one that serves only some clients goes unnoticed.

use std::{
    collections::BTreeSet,
    sync::{
        Mutex, MutexGuard, PoisonError,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    thread::{self, JoinHandle},
};

use anyhow::{Result, bail};

pub(super) struct Supervisor {
    shut_down: Box<dyn Fn() + Send + Sync>,
    stopping: AtomicBool,
    /// The numbers of the workers that have died.
    dead: Mutex<BTreeSet<usize>>,
}

impl Supervisor {
    /// `shut_down` asks every worker to finish its requests and end. It may be called repeatedly.
    pub(super) fn new(shut_down: impl Fn() + Send + Sync + 'static) -> Self {
        Self {
            shut_down: Box::new(shut_down),
            stopping: AtomicBool::new(false),
            dead: Mutex::default(),
        }
    }

    /// Shuts the workers down. From now on, one that ends without a panic has not died.
    pub(super) fn stop(&self) {
        self.stopping.store(true, SeqCst);
        (self.shut_down)();
    }

    /// Runs a task of `worker` that must last until [`stop`](Self::stop).
    ///
    /// A worker has such a task for each address, so its thread may outlive a task that fails.
    pub(super) async fn watch(&self, worker: usize, task: impl Future<Output = ()>) {
        let _watch = Watch { supervisor: self, worker };
        task.await;
    }

    /// Waits for the threads, which are in order of worker, and fails if any worker died.
    pub(super) fn join<T>(&self, threads: Vec<JoinHandle<T>>) -> Result<()> {
        for (worker, thread) in threads.into_iter().enumerate() {
            self.note_end(worker, thread.join().is_err());
        }
        let dead: Vec<_> = self.dead().iter().map(|worker| format!("worker {worker}")).collect();
        if !dead.is_empty() {
            bail!("{} died: start the server again, and report the log above", dead.join(" and "));
        }
        Ok(())
    }

    fn note_end(&self, worker: usize, panicked: bool) {
        let has_died = panicked || !self.stopping.load(SeqCst);
        if has_died && self.dead().insert(worker) {
            let how = if panicked { "panicked" } else { "ended early" };
            tracing::error!("worker {worker} {how}; finishing the open requests, then stopping");
            self.stop();
        }
    }

    fn dead(&self) -> MutexGuard<'_, BTreeSet<usize>> {
        self.dead.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Reports the end of a task, whether it returns, panics or is cancelled.
struct Watch<'a> {
    supervisor: &'a Supervisor,
    worker: usize,
}

impl Drop for Watch<'_> {
    fn drop(&mut self) {
        self.supervisor.note_end(self.worker, thread::panicking());
    }
}

#[cfg(test)]
mod tests {
    use std::{sync::Arc, time::Duration};

    use tokio::{sync::watch, task::JoinSet, time::timeout};

    use super::*;

    #[derive(Clone, Copy)]
    enum Task {
        Serves,
        Panics,
        Returns,
        PanicsWhileStopping,
    }
    use Task::*;

    /// Runs a thread for each list of tasks, as `qxdp serve` does, and returns the error.
    fn supervise(workers: &[&'static [Task]], signalled: bool) -> Option<String> {
        let (stop, stopped) = watch::channel(false);
        let supervisor = Arc::new(Supervisor::new(move || _ = stop.send_replace(true)));
        let start = |(worker, &tasks): (usize, &&'static [Task])| {
            let supervisor = supervisor.clone();
            let stopped = stopped.clone();
            let run = move |&task| {
                let supervisor = supervisor.clone();
                let stopped = stopped.clone();
                async move { supervisor.watch(worker, act(task, stopped)).await }
            };
            thread::spawn(move || {
                let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build();
                let all = async { tasks.iter().map(run).collect::<JoinSet<_>>().join_all().await };
                runtime.unwrap().block_on(all);
            })
        };
        let threads = workers.iter().enumerate().map(start).collect();
        if signalled {
            supervisor.stop();
        }
        let error = supervisor.join(threads).err()?.to_string();
        error.split(':').next().map(Into::into)
    }

    async fn act(task: Task, mut stopped: watch::Receiver<bool>) {
        if let Serves | PanicsWhileStopping = task {
            let waited = timeout(Duration::from_secs(30), stopped.wait_for(|stop| *stop)).await;
            assert!(waited.is_ok(), "nothing stopped this worker");
        }
        assert!(!matches!(task, Panics | PanicsWhileStopping), "a planted panic");
    }

    #[test]
    fn a_later_worker_that_dies_stops_the_earlier_ones() {
        for last in [&[Panics][..], &[Returns], &[Serves, Panics], &[Serves, Returns]] {
            assert_eq!(supervise(&[&[Serves], &[Serves], last], false).unwrap(), "worker 2 died");
        }
    }

    #[test]
    fn after_a_signal_only_a_panic_is_a_failure() {
        assert_eq!(supervise(&[&[Serves], &[Serves, Serves]], true), None);
        assert_eq!(supervise(&[&[Serves], &[PanicsWhileStopping]], true).unwrap(), "worker 1 died");
    }
}

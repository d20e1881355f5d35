//! Decides which tasks an interface needs.
//!
//! A shard normally has one task. A socket may rely only on its own runtime to keep running, so a
//! shard that receives for sockets on several runtimes has a task on each. A shard with queues and
//! no socket gets its task from any runtime that has a socket, so that a worker which ends takes
//! nobody's traffic with it.

use std::{
    collections::{HashMap, hash_map::Entry},
    io,
    sync::{Arc, Mutex},
};

use qxdp_engine::SocketId;
use tokio::runtime::{self, Handle};

use super::{TaskContext, TaskFuture, TaskHandle};
use crate::{lock::lock, shards::Shards};

pub(crate) struct TaskRegistry {
    context: Arc<TaskContext>,
    tasks: Mutex<Tasks>,
}

/// Is called if a socket's runtime shuts down before the socket closes.
pub(crate) type OnShutdown = Box<dyn FnOnce() + Send>;

struct Tasks {
    context: Arc<TaskContext>,
    /// By shard and runtime.
    entries: HashMap<(usize, runtime::Id), TaskEntry>,
    /// New tasks, which are spawned once the lock has been released.
    unspawned: Vec<(Arc<TaskHandle>, Handle)>,
}

/// One task, and the sockets that rely on it.
struct TaskEntry {
    task: Arc<TaskHandle>,
    runtime: Handle,
    /// `None` for a socket that only receives from this shard, and has its home in another.
    sockets: HashMap<SocketId, Option<HomeSocket>>,
}

struct HomeSocket {
    worker: Option<usize>,
    on_shutdown: OnShutdown,
}

impl TaskRegistry {
    pub(crate) fn new(context: TaskContext) -> Arc<Self> {
        let context = Arc::new(context);
        let tasks = Tasks { context: context.clone(), entries: HashMap::new(), unspawned: vec![] };
        Arc::new(Self { context, tasks: Mutex::new(tasks) })
    }

    pub(crate) fn context(&self) -> &TaskContext {
        &self.context
    }

    pub(crate) fn shards(&self) -> &Arc<Shards> {
        &self.context.shards
    }

    /// Starts the tasks that a new socket needs, and returns that of its home shard.
    ///
    /// The socket must [`unregister`](Self::unregister) in the end.
    pub(crate) fn register(
        self: &Arc<Self>,
        socket: SocketId,
        worker: Option<usize>,
        runtime: &Handle,
        on_shutdown: OnShutdown,
    ) -> io::Result<Arc<TaskHandle>> {
        let registered = self.change(|tasks| {
            tasks.ensure_receiving_tasks(socket, worker, runtime)?;
            let home = tasks.ensure_task(worker.unwrap_or(0), runtime)?;
            home.sockets.insert(socket, Some(HomeSocket { worker, on_shutdown }));
            Ok(home.task.clone())
        });
        registered.inspect_err(|_| self.unregister(socket))
    }

    pub(crate) fn unregister(self: &Arc<Self>, socket: SocketId) {
        self.change(|tasks| {
            for entry in tasks.entries.values_mut() {
                entry.sockets.remove(&socket);
            }
        });
    }

    /// Follows a change of the shards' queues, after which a socket may receive from other shards.
    pub(crate) fn rearrange(self: &Arc<Self>) {
        let running: Vec<_> = self.change(|tasks| {
            let mut sockets = Vec::new();
            for entry in tasks.entries.values_mut() {
                entry.sockets.retain(|&socket, home| {
                    if let Some(HomeSocket { worker, .. }) = home {
                        sockets.push((socket, *worker, entry.runtime.clone()));
                    }
                    home.is_some()
                });
            }
            for (socket, worker, runtime) in sockets {
                if let Err(error) = tasks.ensure_receiving_tasks(socket, worker, &runtime) {
                    tracing::warn!(%error, "cannot start a task, so some queues are not read");
                }
            }
            tasks.entries.values().map(|entry| entry.task.clone()).collect()
        });
        for task in running {
            task.rearrange();
        }
    }

    /// Forgets the tasks of a runtime that has shut down, and tells its sockets.
    fn remove_runtime(self: &Arc<Self>, runtime: runtime::Id) {
        let lost: Vec<_> =
            self.change(|tasks| tasks.entries.extract_if(|&(_, id), _| id == runtime).collect());
        for (_, entry) in lost {
            entry.task.end();
            for socket in entry.sockets.into_values().flatten() {
                (socket.on_shutdown)();
            }
        }
    }

    /// Makes a change, and then starts and ends the tasks that it calls for.
    fn change<T>(self: &Arc<Self>, change: impl FnOnce(&mut Tasks) -> T) -> T {
        let mut tasks = lock(&self.tasks);
        let outcome = change(&mut tasks);
        let needless = tasks.balance();
        let unspawned = std::mem::take(&mut tasks.unspawned);
        // A runtime that has shut down drops a new task at once, and that takes this lock again.
        drop(tasks);

        for entry in needless {
            entry.task.end();
        }
        for (handle, runtime) in unspawned {
            let registry = Arc::downgrade(self);
            let id = runtime.id();
            let on_shutdown = move || {
                if let Some(registry) = registry.upgrade() {
                    registry.remove_runtime(id);
                }
            };
            runtime.spawn(TaskFuture { handle, on_shutdown: Some(Box::new(on_shutdown)) });
        }
        outcome
    }
}

impl Tasks {
    /// A worker's socket receives from the shard that the worker is dealt to, and any other socket
    /// from every shard that has queues.
    fn ensure_receiving_tasks(
        &mut self,
        socket: SocketId,
        worker: Option<usize>,
        runtime: &Handle,
    ) -> io::Result<()> {
        let shards = &self.context.shards;
        let receiving = (0..shards.count()).filter(|&shard| shards.get(shard).has_queues()).count();
        for shard in 0..receiving {
            if worker.is_none_or(|worker| worker % receiving == shard) {
                self.ensure_task(shard, runtime)?.sockets.entry(socket).or_insert(None);
            }
        }
        Ok(())
    }

    fn ensure_task(&mut self, shard: usize, runtime: &Handle) -> io::Result<&mut TaskEntry> {
        match self.entries.entry((shard, runtime.id())) {
            Entry::Occupied(entry) => Ok(entry.into_mut()),
            Entry::Vacant(vacancy) => {
                let task = TaskHandle::new(&self.context, shard, runtime)?;
                self.unspawned.push((task.clone(), runtime.clone()));
                let runtime = runtime.clone();
                Ok(vacancy.insert(TaskEntry { task, runtime, sockets: HashMap::new() }))
            }
        }
    }

    /// Gives every shard with queues a task, and returns the tasks that are no longer needed.
    fn balance(&mut self) -> Vec<TaskEntry> {
        let shards = self.context.shards.clone();
        let mut runtimes_in_use = Vec::new();
        let mut has_task = vec![false; shards.count()];
        for (&(shard, _), entry) in &self.entries {
            if !entry.sockets.is_empty() {
                runtimes_in_use.push(entry.runtime.clone());
                has_task[shard] = true;
            }
        }

        // A task without sockets stays only as the one task of a shard with queues, and only on a
        // runtime that some socket still uses.
        let is_needless = |&(shard, id): &(usize, runtime::Id), entry: &mut TaskEntry| {
            if !entry.sockets.is_empty() {
                return false;
            }
            let stays = shards.get(shard).has_queues()
                && !has_task[shard]
                && runtimes_in_use.iter().any(|runtime| runtime.id() == id);
            has_task[shard] |= stays;
            !stays
        };
        let needless = self.entries.extract_if(is_needless).map(|(_, entry)| entry).collect();

        let unattended =
            (0..shards.count()).filter(|&shard| !has_task[shard] && shards.get(shard).has_queues());
        for (shard, runtime) in unattended.zip(runtimes_in_use.iter().cycle()) {
            if let Err(error) = self.ensure_task(shard, runtime) {
                tracing::warn!(%error, shard, "cannot start a task, so some queues are not read");
            }
        }
        needless
    }
}

//! Decides which tasks an interface needs.
//!
//! A shard has one task. If it receives for sockets on several runtimes it has one on each, since a
//! socket may rely only on its own runtime to run. A shard with queues and no socket gets its task
//! from any runtime that has a socket, so that a worker which ends takes nobody's traffic with it.

use std::{
    collections::HashMap,
    io,
    sync::{Arc, Mutex},
};

use qxdp_base::lock;
use qxdp_engine::SocketId;
use tokio::runtime::{self, Handle};

use crate::xdp::task::{Site, TaskHandle};

pub(crate) struct Roster {
    site: Site,
    posts: Mutex<Posts>,
}

/// Called if a socket's runtime shuts down before the socket closes.
type Orphaned = Box<dyn FnOnce() + Send>;

#[derive(Default)]
struct Posts(HashMap<(usize, runtime::Id), Post>);

/// One task, and the sockets that rely on it.
struct Post {
    task: Arc<TaskHandle>,
    runtime: Handle,
    /// `None` for those whose home is another shard.
    sockets: HashMap<SocketId, Option<Resident>>,
}

struct Resident {
    worker: Option<usize>,
    orphaned: Orphaned,
}

impl Roster {
    pub(crate) fn new(site: Site) -> Arc<Self> {
        Arc::new(Self { site, posts: Mutex::default() })
    }

    /// Returns the task of a new socket's home. The socket must [`leave`](Self::leave) in the end.
    pub(crate) fn enrol(
        self: &Arc<Self>,
        socket: SocketId,
        worker: Option<usize>,
        runtime: &Handle,
        orphaned: Orphaned,
    ) -> io::Result<Arc<TaskHandle>> {
        let enrolled = self.change(|posts, started| {
            posts.staff_sources(&self.site, socket, worker, runtime, started)?;
            let home = posts.staff(&self.site, worker.unwrap_or(0), runtime, started)?;
            home.sockets.insert(socket, Some(Resident { worker, orphaned }));
            Ok(home.task.clone())
        });
        enrolled.inspect_err(|_| self.leave(socket))
    }

    pub(crate) fn leave(self: &Arc<Self>, socket: SocketId) {
        self.change(|posts, _| {
            posts.0.values_mut().for_each(|post| _ = post.sockets.remove(&socket));
        });
    }

    /// Follows a change of the shards' queues.
    pub(crate) fn rearrange(self: &Arc<Self>) {
        let tasks: Vec<_> = self.change(|posts, started| {
            let mut residents = Vec::new();
            for Post { sockets, runtime, .. } in posts.0.values_mut() {
                sockets.retain(|&socket, resident| {
                    residents
                        .extend(resident.as_ref().map(|it| (socket, it.worker, runtime.clone())));
                    resident.is_some()
                });
            }
            for (socket, worker, runtime) in residents {
                if let Err(error) =
                    posts.staff_sources(&self.site, socket, worker, &runtime, started)
                {
                    tracing::warn!(%error, "cannot start a task, so some queues are not read");
                }
            }
            posts.0.values().map(|post| post.task.clone()).collect()
        });
        tasks.iter().for_each(|task| task.rearrange());
    }

    fn lose(self: &Arc<Self>, runtime: runtime::Id) {
        let lost: Vec<_> =
            self.change(|posts, _| posts.0.extract_if(|key, _| key.1 == runtime).collect());
        for (_, post) in lost {
            post.task.end();
            post.sockets.into_values().flatten().for_each(|resident| (resident.orphaned)());
        }
    }

    /// Makes a change, and then starts and ends the tasks that it calls for.
    fn change<T>(
        self: &Arc<Self>,
        change: impl FnOnce(&mut Posts, &mut Vec<(Arc<TaskHandle>, Handle)>) -> T,
    ) -> T {
        let (mut posts, mut started) = (lock(&self.posts), Vec::new());
        let outcome = change(&mut posts, &mut started);
        let ended = posts.balance(&self.site, &mut started);
        // A runtime that has shut down drops a new task at once, which comes back here.
        drop(posts);
        ended.iter().for_each(|post| _ = post.task.end());
        for (task, runtime) in started {
            let (roster, id) = (Arc::downgrade(self), runtime.id());
            runtime.spawn(task.run(move || roster.upgrade().iter().for_each(|it| it.lose(id))));
        }
        outcome
    }
}

impl Posts {
    /// A worker's socket receives from the shard that it is dealt to, and any other from all.
    fn staff_sources(
        &mut self,
        site: &Site,
        socket: SocketId,
        worker: Option<usize>,
        runtime: &Handle,
        started: &mut Vec<(Arc<TaskHandle>, Handle)>,
    ) -> io::Result<()> {
        let receiving = site.shards.all.iter().filter(|shard| shard.has_queues()).count();
        for shard in (0..receiving).filter(|&at| worker.is_none_or(|it| it % receiving == at)) {
            self.staff(site, shard, runtime, started)?.sockets.entry(socket).or_insert(None);
        }
        Ok(())
    }

    fn staff(
        &mut self,
        site: &Site,
        shard: usize,
        runtime: &Handle,
        started: &mut Vec<(Arc<TaskHandle>, Handle)>,
    ) -> io::Result<&mut Post> {
        use std::collections::hash_map::Entry;

        match self.0.entry((shard, runtime.id())) {
            Entry::Occupied(post) => Ok(post.into_mut()),
            Entry::Vacant(vacancy) => {
                let task = TaskHandle::new(site, shard)?;
                started.push((task.clone(), runtime.clone()));
                Ok(vacancy.insert(Post { task, runtime: runtime.clone(), sockets: HashMap::new() }))
            }
        }
    }

    /// Gives every shard with queues a task, and returns the posts that are no longer needed.
    fn balance(&mut self, site: &Site, started: &mut Vec<(Arc<TaskHandle>, Handle)>) -> Vec<Post> {
        let (mut runtimes, mut staffed) = (Vec::new(), vec![false; site.shards.all.len()]);
        for (&(shard, _), post) in self.0.iter().filter(|(_, post)| !post.sockets.is_empty()) {
            runtimes.push(post.runtime.clone());
            staffed[shard] = true;
        }
        let is_needless = |&(shard, id): &(usize, runtime::Id), post: &mut Post| {
            post.sockets.is_empty()
                && (!site.shards.all[shard].has_queues()
                    || !runtimes.iter().any(|runtime| runtime.id() == id)
                    || std::mem::replace(&mut staffed[shard], true))
        };
        let ended = self.0.extract_if(is_needless).map(|(_, post)| post).collect();
        let vacant =
            (0..staffed.len()).filter(|&at| !staffed[at] && site.shards.all[at].has_queues());
        for (shard, runtime) in vacant.zip(runtimes.iter().cycle()) {
            if let Err(error) = self.staff(site, shard, runtime, started) {
                tracing::warn!(%error, shard, "cannot start a task, so some queues are not read");
            }
        }
        ended
    }
}

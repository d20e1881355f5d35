//! How a role sets up its own process.

use std::{
    io,
    net::{Ipv4Addr, Ipv6Addr, SocketAddr},
};

use rustix::{
    process::{Resource, Rlimit, getrlimit, setrlimit},
    thread::{CpuSet, sched_setaffinity},
};
use tokio::runtime::{Builder, Runtime};

/// Keeps this thread, and the threads that it starts, on `cores`. An empty list changes nothing.
pub(crate) fn pin(cores: &[u16]) -> io::Result<()> {
    if cores.is_empty() {
        return Ok(());
    }
    let mut set = CpuSet::new();
    for &core in cores {
        set.set(core.into());
    }
    Ok(sched_setaffinity(None, &set)?)
}

/// Makes room for a thousand sockets.
pub(crate) fn raise_file_limit() {
    let files = getrlimit(Resource::Nofile);
    _ = setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files });
}

/// A runtime on one thread, as a worker has.
pub(crate) fn runtime() -> io::Result<Runtime> {
    Builder::new_current_thread().enable_all().build()
}

/// As a task, this keeps its runtime from sleeping, so the runtime polls epoll without pause.
pub(super) async fn keep_polling() {
    loop {
        tokio::task::yield_now().await;
    }
}

/// The address that a client of `target` binds.
pub(super) fn wildcard_for(target: SocketAddr) -> SocketAddr {
    match target {
        SocketAddr::V4(_) => (Ipv4Addr::UNSPECIFIED, 0).into(),
        SocketAddr::V6(_) => (Ipv6Addr::UNSPECIFIED, 0).into(),
    }
}

//! The capabilities that attaching needs. They belong to each thread, and pass to those it starts.

use std::{
    fs, io,
    os::unix::fs::MetadataExt,
    sync::mpsc,
    thread::{self, JoinHandle},
};

use rustix::thread::{
    CapabilitySet, CapabilitySets, capabilities, set_capabilities, set_no_new_privs,
};

use crate::error::Error;

/// The kernel gives the host's own user namespace this inode (`PROC_USER_INIT_INO`).
const HOST_USER_NAMESPACE: u64 = 0xefff_fffd;

/// Fails unless this thread may open an interface.
pub(super) fn check() -> Result<(), Error> {
    if is_in_user_namespace() {
        return Err(Error::UserNamespace);
    }
    let missing = missing();
    if missing.is_empty() { Ok(()) } else { Err(Error::Capabilities { missing }) }
}

/// Whether this process's capabilities hold only inside a user namespace, and not on the host.
pub fn is_in_user_namespace() -> bool {
    fs::metadata("/proc/self/ns/user").is_ok_and(|file| file.ino() != HOST_USER_NAMESPACE)
}

/// The capabilities that opening an interface needs and this thread lacks.
pub(super) fn missing() -> Vec<&'static str> {
    let loading = CapabilitySet::BPF | CapabilitySet::SYS_ADMIN;
    let mut held = held();
    // The kernel checks the right to load a program against the host's namespace.
    if is_in_user_namespace() {
        held.remove(loading);
    }
    let needed = [
        ("CAP_NET_RAW", CapabilitySet::NET_RAW),
        ("CAP_NET_ADMIN", CapabilitySet::NET_ADMIN),
        ("CAP_BPF", loading),
    ];
    needed.into_iter().filter(|(_, any)| !held.intersects(*any)).map(|(name, _)| name).collect()
}

/// The capabilities of this thread that attaching uses.
pub(super) fn for_attaching() -> CapabilitySet {
    let loading = if held().contains(CapabilitySet::BPF) {
        CapabilitySet::BPF
    } else {
        CapabilitySet::SYS_ADMIN
    };
    held() & (CapabilitySet::NET_RAW | CapabilitySet::NET_ADMIN | CapabilitySet::IPC_LOCK | loading)
}

/// Starts a thread, and waits until it has no capability but `kept`. Nobody else could drop them.
pub(super) fn spawn(
    name: &str,
    kept: CapabilitySet,
    work: impl FnOnce() + Send + 'static,
) -> io::Result<JoinHandle<()>> {
    let (dropped, has_dropped) = mpsc::channel();
    let thread = thread::Builder::new().name(name.into()).spawn(move || {
        keep_only(kept);
        drop(dropped);
        work();
    })?;
    // Nothing is ever sent: the wait ends when the thread drops its end.
    let _: Result<(), _> = has_dropped.recv();
    Ok(thread)
}

/// Gives up this thread's other capabilities for good.
pub(super) fn keep_only(kept: CapabilitySet) {
    let inheritable = CapabilitySet::empty();
    _ = set_no_new_privs(true);
    _ = set_capabilities(None, CapabilitySets { effective: kept, permitted: kept, inheritable });
}

fn held() -> CapabilitySet {
    capabilities(None).map_or(CapabilitySet::empty(), |sets| sets.effective)
}

//! The capabilities that attaching needs. They belong to each thread, and pass to those it starts.

use std::{
    io,
    sync::mpsc,
    thread::{self, JoinHandle},
};

use rustix::thread::{
    CapabilitySet, CapabilitySets, capabilities, set_capabilities, set_no_new_privs,
};

/// The capabilities that opening an interface needs and this thread lacks.
pub(crate) fn missing() -> Vec<&'static str> {
    let needed = [
        ("CAP_NET_RAW", CapabilitySet::NET_RAW),
        ("CAP_NET_ADMIN", CapabilitySet::NET_ADMIN),
        ("CAP_BPF", CapabilitySet::BPF | CapabilitySet::SYS_ADMIN),
    ];
    needed.into_iter().filter(|(_, any)| !held().intersects(*any)).map(|(name, _)| name).collect()
}

/// Those of this thread's that attaching uses.
pub(crate) fn for_attaching() -> CapabilitySet {
    let loading = if held().contains(CapabilitySet::BPF) {
        CapabilitySet::BPF
    } else {
        CapabilitySet::SYS_ADMIN
    };
    held() & (CapabilitySet::NET_RAW | CapabilitySet::NET_ADMIN | CapabilitySet::IPC_LOCK | loading)
}

/// Starts a thread, and waits until it has no capability but `kept`. Nobody else could drop them.
pub(crate) fn spawn(
    name: &str,
    kept: CapabilitySet,
    work: impl FnOnce() + Send + 'static,
) -> io::Result<JoinHandle<()>> {
    let (dropped, has_dropped) = mpsc::channel();
    let thread = thread::Builder::new().name(name.into()).spawn(move || {
        let inheritable = CapabilitySet::empty();
        _ = set_no_new_privs(true);
        _ = set_capabilities(
            None,
            CapabilitySets { effective: kept, permitted: kept, inheritable },
        );
        drop(dropped);
        work();
    })?;
    let _: Result<(), _> = has_dropped.recv();
    Ok(thread)
}

fn held() -> CapabilitySet {
    capabilities(None).map_or(CapabilitySet::empty(), |sets| sets.effective)
}

//! Making and entering namespaces.

use std::{
    fs::File,
    io,
    os::{
        fd::{AsFd, OwnedFd},
        unix::process::CommandExt,
    },
    process::Command,
    sync::Arc,
    thread,
};

use rustix::{
    mount::{MountFlags, MountPropagationFlags, mount, mount_change},
    process::{Signal, set_parent_process_death_signal},
    thread::{LinkNameSpaceType, UnshareFlags, move_into_link_name_space, unshare_unsafe},
};

pub(crate) fn current_namespace() -> io::Result<OwnedFd> {
    File::open("/proc/thread-self/ns/net").map(OwnedFd::from)
}

pub(crate) fn new_namespace() -> io::Result<OwnedFd> {
    let make = || {
        // SAFETY: only unsharing the descriptor table is unsound, and this does not.
        unsafe { unshare_unsafe(UnshareFlags::NEWNET) }?;
        current_namespace()
    };
    thread::spawn(make).join().map_err(|_| io::ErrorKind::Other)?
}

pub(crate) fn enter(namespace: &OwnedFd) -> io::Result<()> {
    Ok(move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network))?)
}

/// Gives this thread a mount namespace of its own.
pub(crate) fn make_mounts_private() -> io::Result<()> {
    // SAFETY: only unsharing the descriptor table is unsound, and this does not.
    unsafe { unshare_unsafe(UnshareFlags::NEWNS) }?;
    Ok(mount_change(c"/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)?)
}

/// Runs `command` in `namespace` with that namespace's `/sys`, and kills it if this thread ends.
pub(crate) fn confine(command: &mut Command, namespace: Arc<OwnedFd>) {
    let setup = move || {
        enter(&namespace)?;
        // SAFETY: as above.
        unsafe { unshare_unsafe(UnshareFlags::NEWNS) }?;
        mount_change(c"/sys", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)?;
        mount(c"sysfs", c"/sys", c"sysfs", MountFlags::empty(), None)?;
        Ok(set_parent_process_death_signal(Some(Signal::KILL))?)
    };
    // SAFETY: the closure only makes system calls. It neither allocates nor locks.
    unsafe { command.pre_exec(setup) };
}

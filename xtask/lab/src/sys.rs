//! Making and entering namespaces and cgroups, attaching BPF programs, and setting socket options.

use std::{
    fs::File,
    io,
    os::{
        fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd},
        unix::process::CommandExt,
    },
    process::Command,
    sync::Arc,
    thread,
};

use nix::libc;
use rustix::{
    fs::CWD,
    mount::{
        MountFlags, MountPropagationFlags, MoveMountFlags, OpenTreeFlags, mount, mount_change,
        move_mount, open_tree,
    },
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
        // SAFETY: only unsharing the descriptor table is unsound, and this does not.
        unsafe { unshare_unsafe(UnshareFlags::NEWNS) }?;
        mount_change(c"/sys", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)?;
        // The new `/sys` would hide the cgroups, which a program on a real host can see.
        let copy = OpenTreeFlags::OPEN_TREE_CLONE
            | OpenTreeFlags::AT_RECURSIVE
            | OpenTreeFlags::OPEN_TREE_CLOEXEC;
        let cgroups = open_tree(CWD, c"/sys/fs/cgroup", copy)?;
        mount(c"sysfs", c"/sys", c"sysfs", MountFlags::empty(), None)?;
        move_mount(cgroups, c"", CWD, c"/sys/fs/cgroup", MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)?;
        Ok(set_parent_process_death_signal(Some(Signal::KILL))?)
    };
    // SAFETY: the closure only makes system calls. It neither allocates nor locks.
    unsafe { command.pre_exec(setup) };
}

/// Has `command` write itself into a cgroup's list of `members` before it starts.
pub(crate) fn join_cgroup(command: &mut Command, members: OwnedFd) {
    let join = move || Ok(rustix::io::write(&members, b"0").map(drop)?);
    // SAFETY: the closure only makes a system call. It neither allocates nor locks.
    unsafe { command.pre_exec(join) };
}

pub(crate) fn set_option<T: ?Sized>(
    socket: BorrowedFd<'_>,
    level: i32,
    name: i32,
    value: &T,
) -> io::Result<()> {
    let len = size_of_val(value) as libc::socklen_t;
    let pointer = std::ptr::from_ref(value).cast();
    // SAFETY: the pointer is valid for the length stated, and the kernel only reads through it.
    match unsafe { libc::setsockopt(socket.as_raw_fd(), level, name, pointer, len) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

/// Loads a program and links it to `target`, which is a cgroup's descriptor or a device's index.
///
/// `details` are the first words of what `bpf_attr.link_create` has for this kind of link.
pub(crate) fn attach_bpf(
    kind: u32,
    attach_type: u32,
    target: u32,
    details: [u32; 3],
    instructions: &[u64],
) -> io::Result<OwnedFd> {
    const PROG_LOAD: i32 = 5;
    const LINK_CREATE: i32 = 28;

    /// The start of `bpf_attr`, as `BPF_PROG_LOAD` reads it.
    #[repr(C)]
    struct Load {
        kind: u32,
        instruction_count: u32,
        instructions: u64,
        license: u64,
        unused: [u32; 11],
        attach_type: u32,
    }

    let load = Load {
        kind,
        instruction_count: instructions.len() as u32,
        instructions: instructions.as_ptr() as u64,
        license: c"Dual MIT/GPL".as_ptr() as u64,
        unused: [0; 11],
        attach_type,
    };
    // SAFETY: the instructions have the length stated, and the licence ends in a NUL.
    let program = unsafe { bpf(PROG_LOAD, &load) }?;
    let [first, second, third] = details;
    let link = [program.as_raw_fd() as u32, target, attach_type, 0, first, second, third];
    // SAFETY: the array is the start of `bpf_attr.link_create`, and holds no pointer.
    unsafe { bpf(LINK_CREATE, &link) }
}

/// # Safety
///
/// `attributes` suits a command that only reads them and returns a descriptor.
unsafe fn bpf<T>(command: i32, attributes: &T) -> io::Result<OwnedFd> {
    // SAFETY: the pointer is valid for the length stated, and the caller vouches for the rest.
    match unsafe { libc::syscall(libc::SYS_bpf, command, attributes, size_of::<T>()) } {
        ..0 => Err(io::Error::last_os_error()),
        // SAFETY: the descriptor is new, so nothing else owns it.
        descriptor => Ok(unsafe { OwnedFd::from_raw_fd(descriptor as i32) }),
    }
}

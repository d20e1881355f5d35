//! Keeps the socket that libxdp makes away from child processes.
//!
//! libxdp calls `socket` without `SOCK_CLOEXEC`, and xsk-rs neither takes a descriptor from us nor
//! shows us its own before the bind. A child spawned in between would keep the queue bound.
//!
//! So the socket is made on a thread with a private descriptor table, which no child inherits.
//! libxdp remembers the socket by number, so that number must be the same in both tables:
//!
//! 1. The caller reserves a number in the process's table, with one end of a Unix socket pair.
//! 2. The thread makes that number the lowest free one in its table, and runs libxdp.
//! 3. The thread sends the socket over the pair, and the caller puts it at the reserved number.

use std::{
    ffi::c_uint,
    io::{self, IoSlice, IoSliceMut},
    mem::MaybeUninit,
    os::{
        fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, IntoRawFd, OwnedFd, RawFd},
        unix::net::UnixDatagram,
    },
    panic, ptr, thread,
};

use rustix::{
    io::{DupFlags, dup, dup3},
    net::{
        AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
        SendAncillaryMessage, SendFlags, recvmsg, sendmsg, sockopt::socket_domain,
    },
};

/// The first number after standard input, output and error.
const FIRST_FREE_FD: RawFd = 3;

/// Runs `create`, so that the socket it makes never appears in the process without close-on-exec.
///
/// Where a thread or a private table is refused, this just calls `create`.
///
/// # Safety
///
/// `create` uses no descriptor that is already open. On success it leaves exactly one open, an
/// AF_XDP socket that `T` closes on drop, and on failure none.
pub(super) unsafe fn with_socket<T: Send>(
    create: impl Fn() -> io::Result<T> + Sync,
) -> io::Result<T> {
    let (inbox, outbox) = UnixDatagram::pair()?;
    let mut reserved = rustix::io::fcntl_dupfd_cloexec(outbox, FIRST_FREE_FD)?;
    let number = reserved.as_raw_fd();
    let created = thread::scope(|scope| {
        let in_private_table = || {
            // SAFETY: this thread ends with this closure, and runs only `create` and the code here.
            if !unsafe { unshare_descriptors(number) } {
                return None;
            }
            // SAFETY: the table is private and has `number` open, and the caller vouches for
            // `create`.
            Some(unsafe { create_and_send(number, &create) })
        };
        let builder = thread::Builder::new().name("qxdp-umem".into());
        let thread = builder.spawn_scoped(scope, in_private_table).ok()?;
        thread.join().unwrap_or_else(|payload| panic::resume_unwind(payload))
    });
    let created = match created {
        Some(created) => created?,
        None => return create(),
    };
    let placed =
        receive(&inbox).and_then(|socket| Ok(dup3(socket, &mut reserved, DupFlags::CLOEXEC)?));
    // `created` closes this number, whether or not the socket has arrived there.
    _ = reserved.into_raw_fd();
    placed.map(|()| created)
}

/// Gives this thread a table of its own, with only `kept` and the standard streams in it.
///
/// # Safety
///
/// If this returns true, the thread never again uses another of the process's descriptors.
unsafe fn unshare_descriptors(kept: RawFd) -> bool {
    let mut signals = MaybeUninit::uninit();
    // A signal handler on this thread would write to the wrong table's descriptors.
    // SAFETY: the first call initialises the set, and the second only reads it.
    unsafe {
        libc::sigfillset(signals.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_BLOCK, signals.as_ptr(), ptr::null_mut());
    }
    // Container runtimes allow `close_range`, but not `unshare`.
    let close_range = |first: RawFd, last: RawFd| {
        let first = first as c_uint;
        let last = last as c_uint;
        // SAFETY: the flag makes the table private before anything is closed.
        unsafe { libc::syscall(libc::SYS_close_range, first, last, libc::CLOSE_RANGE_UNSHARE) == 0 }
    };
    // The private table starts as a copy. Its descriptors would keep files open after other threads
    // have closed them, so they are closed at once.
    close_range(kept + 1, RawFd::MAX)
        && (kept == FIRST_FREE_FD || close_range(FIRST_FREE_FD, kept - 1))
}

/// Runs `create` so that its socket gets `number`, and sends the socket back to the caller's thread.
///
/// On entry, `number` is the sending end of the socket pair.
///
/// # Safety
///
/// The thread has a private table, in which `number` is open and has no owner. `create` is as for
/// [`with_socket`].
unsafe fn create_and_send<T>(number: RawFd, create: impl Fn() -> io::Result<T>) -> io::Result<T> {
    // SAFETY: the caller gives us this table's copy.
    let reserved = unsafe { OwnedFd::from_raw_fd(number) };
    // A new descriptor gets the lowest free number, so fill all lower ones.
    let mut fillers = Vec::new();
    let outbox = loop {
        let copy = dup(&reserved)?;
        if copy.as_raw_fd() > number {
            break copy;
        }
        fillers.push(copy);
    };
    drop(reserved);

    let created = create()?;
    // SAFETY: `create` has left one descriptor open, and it took the lowest free number.
    let socket = unsafe { BorrowedFd::borrow_raw(number) };
    if socket_domain(socket)? != AddressFamily::XDP {
        return Err(io::Error::other("libxdp opened another descriptor before its socket"));
    }
    send(&outbox, socket)?;
    // SAFETY: `created` now leaves this thread, and its number then means the process's table.
    drop(unsafe { OwnedFd::from_raw_fd(number) });
    Ok(created)
}

fn send(outbox: impl AsFd, socket: BorrowedFd<'_>) -> io::Result<()> {
    let sockets = [socket];
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(&sockets));
    sendmsg(outbox, &[IoSlice::new(&[0])], &mut control, SendFlags::DONTWAIT)?;
    Ok(())
}

fn receive(inbox: impl AsFd) -> io::Result<OwnedFd> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let flags = RecvFlags::CMSG_CLOEXEC | RecvFlags::DONTWAIT;
    recvmsg(inbox, &mut [IoSliceMut::new(&mut [0])], &mut control, flags)?;
    let socket = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut sockets) => sockets.next(),
        _ => None,
    });
    // The kernel leaves a descriptor out when the table has no room for it.
    socket.ok_or_else(|| io::Error::from_raw_os_error(libc::EMFILE))
}

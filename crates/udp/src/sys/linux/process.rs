//! A child process that holds on to nothing of its parent's but one socket.
//!
//! The child is a fork of a process that may have other threads, so the code that it runs must not
//! allocate, lock or panic.

use std::{
    ffi::CStr,
    io,
    mem::MaybeUninit,
    os::fd::{AsRawFd, BorrowedFd},
    ptr,
};

use rustix::{
    fs::{Mode, OFlags},
    process::{DumpableBehavior, chdir, set_dumpable_behavior},
    thread::{CapabilitySet, CapabilitySets, set_capabilities, set_name, set_no_new_privs},
};

use super::socket::check;

/// Dropping this kills the child, and waits for it.
///
/// The child's end raises no `SIGCHLD`, and the application's own calls of `wait` do not see it.
pub(crate) struct Child(libc::pid_t);

impl Child {
    /// Starts a child that runs `work` on `socket`, with no capability but `kept`.
    ///
    /// The child blocks every signal, so that one for the whole process group or cgroup leaves it
    /// running for as long as its parent drains.
    pub(crate) fn start(
        name: &CStr,
        kept: CapabilitySet,
        socket: BorrowedFd<'_>,
        work: fn(BorrowedFd<'_>),
    ) -> io::Result<Self> {
        // Signals are blocked before the fork, so that no handler of ours ever runs in the child.
        let mut all = MaybeUninit::uninit();
        let mut before = MaybeUninit::uninit();
        // SAFETY: each set is written before it is read. A `clone` without flags is a fork that
        // runs no handlers. Its child calls only code that is safe there, and never returns.
        unsafe {
            libc::sigfillset(all.as_mut_ptr());
            libc::pthread_sigmask(libc::SIG_SETMASK, all.as_ptr(), before.as_mut_ptr());
            let pid = check(
                libc::syscall(libc::SYS_clone, 0usize, 0usize, 0usize, 0usize, 0usize) as isize
            );
            if matches!(pid, Ok(0)) {
                if isolate(name, kept, socket).is_ok() {
                    work(socket);
                }
                libc::_exit(0);
            }
            libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), ptr::null_mut());
            pid.map(|pid| Self(pid as libc::pid_t))
        }
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        // SAFETY: the ID is still that of our child, since nothing else reaps it. If our user has
        // changed, the signal fails, and the child ends because its socket has closed.
        unsafe {
            libc::kill(self.0, libc::SIGKILL);
            while check(libc::waitpid(self.0, ptr::null_mut(), libc::__WALL) as isize)
                .is_err_and(|error| error.kind() == io::ErrorKind::Interrupted)
            {}
        }
    }
}

/// # Safety
///
/// This runs in the child, which afterwards uses no descriptor but `socket`, and no memory but its
/// stack and its program's own.
unsafe fn isolate(name: &CStr, kept: CapabilitySet, socket: BorrowedFd<'_>) -> io::Result<()> {
    let own = socket.as_raw_fd() as u32;
    // SAFETY: the caller vouches that the other descriptors and mappings are not used again.
    unsafe {
        if own > 0 {
            check(libc::syscall(libc::SYS_close_range, 0u32, own - 1, 0u32) as isize)?;
        }
        check(libc::syscall(libc::SYS_close_range, own + 1, u32::MAX, 0u32) as isize)?;
        unmap_parents_data()?;
    }
    chdir(c"/")?;
    set_name(name)?;
    set_no_new_privs(true)?;
    let inheritable = CapabilitySet::empty();
    set_capabilities(None, CapabilitySets { effective: kept, permitted: kept, inheritable })?;
    Ok(set_dumpable_behavior(DumpableBehavior::NotDumpable)?)
}

/// Unmaps the heap, the other threads' stacks and all shared memory.
///
/// A copy of the heap would double whatever the parent writes later, and a mapping of a ring would
/// keep its queue bound.
///
/// # Safety
///
/// As for [`isolate`].
unsafe fn unmap_parents_data() -> io::Result<()> {
    let maps = rustix::fs::open(c"/proc/self/maps", OFlags::RDONLY, Mode::empty())?;
    let mut chunk = [0; 4096];
    // The start of a line holds all of the fields that matter.
    let mut line = [0; 128];
    let mut len = 0;
    let mut image_end = 0;
    // SAFETY: the call only returns the address of this thread's `errno`.
    let in_use = [chunk.as_ptr() as usize, unsafe { libc::__errno_location() } as usize];
    loop {
        let count = rustix::io::read(&maps, &mut chunk)?;
        if count == 0 {
            return Ok(());
        }
        for &byte in chunk.iter().take(count) {
            if byte != b'\n' {
                if let Some(place) = line.get_mut(len) {
                    *place = byte;
                    len += 1;
                }
                continue;
            }
            let text = line.get(..std::mem::take(&mut len)).unwrap_or_default();
            let Some(region) = Region::parse(text) else {
                continue;
            };
            // A program's zeroed data is a nameless mapping just behind its file's.
            let is_zeroed_data = region.start == image_end && region.kind == Kind::Anonymous;
            if region.kind == Kind::Image {
                image_end = region.end;
            } else if !is_zeroed_data && !in_use.iter().any(|&address| region.is_near(address)) {
                // SAFETY: the caller vouches that this memory is not used again.
                _ = unsafe { rustix::mm::munmap(region.start as _, region.end - region.start) };
            }
        }
    }
}

/// One line of `/proc/self/maps`.
struct Region {
    start: usize,
    end: usize,
    kind: Kind,
}

#[derive(Debug, PartialEq, Eq)]
enum Kind {
    /// A private mapping of a file, or one that the kernel made, such as the first stack.
    Image,
    Anonymous,
    Other,
}

impl Region {
    fn parse(line: &[u8]) -> Option<Self> {
        let mut fields = line.split(|&byte| byte == b' ').filter(|field| !field.is_empty());
        let (start, end) = str::from_utf8(fields.next()?).ok()?.split_once('-')?;
        let is_shared = fields.next()?.ends_with(b"s");
        let kind = match fields.nth(3) {
            _ if is_shared => Kind::Other,
            None => Kind::Anonymous,
            Some(b"[heap]" | b"/anon_hugepage") => Kind::Other,
            Some(name) if name.starts_with(b"[anon") => Kind::Anonymous,
            Some(_) => Kind::Image,
        };
        let address = |text| usize::from_str_radix(text, 16).ok();
        Some(Self { start: address(start)?, end: address(end)?, kind })
    }

    /// A thread's control block lies within a page or two of its `errno`.
    fn is_near(&self, address: usize) -> bool {
        const MARGIN: usize = 16 << 10;
        self.start <= address.saturating_add(MARGIN) && address.saturating_sub(MARGIN) < self.end
    }
}

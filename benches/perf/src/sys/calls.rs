//! Counting this process's system calls.

use std::{
    ffi::{c_int, c_long, c_uint, c_void},
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

static CALLS: AtomicU64 = AtomicU64::new(0);

/// Replaces libc's functions for this whole program. Tracing the calls would cost the kernel's
/// contestants more than ours, since they make more of them.
macro_rules! counted {
    ($($name:ident($($argument:ident: $kind:ty),*) -> $result:ty = $number:ident($($extra:expr),*);)*) => {$(
        // SAFETY: the signature is libc's, and the function does what libc's does.
        #[unsafe(no_mangle)]
        pub(super) unsafe extern "C" fn $name($($argument: $kind),*) -> $result {
            CALLS.fetch_add(1, Relaxed);
            // SAFETY: the caller's arguments go to the kernel unchanged.
            unsafe { libc::syscall(libc::$number, $($argument as c_long,)* $($extra as c_long),*) as $result }
        }
    )*};
}

counted! {
    sendmsg(fd: c_int, message: *const c_void, flags: c_int) -> isize = SYS_sendmsg();
    recvmsg(fd: c_int, message: *mut c_void, flags: c_int) -> isize = SYS_recvmsg();
    sendmmsg(fd: c_int, messages: *mut c_void, count: c_uint, flags: c_int) -> c_int = SYS_sendmmsg();
    recvmmsg(fd: c_int, messages: *mut c_void, count: c_uint, flags: c_int, timeout: *mut c_void) -> c_int = SYS_recvmmsg();
    sendto(fd: c_int, bytes: *const c_void, len: usize, flags: c_int, to: *const c_void, to_len: c_uint) -> isize = SYS_sendto();
    recv(fd: c_int, bytes: *mut c_void, len: usize, flags: c_int) -> isize = SYS_recvfrom(0, 0);
    epoll_wait(fd: c_int, events: *mut c_void, count: c_int, timeout: c_int) -> c_int = SYS_epoll_pwait(0, 8);
}

/// The calls made so far to send, receive or wait for packets.
pub(crate) fn system_calls() -> u64 {
    CALLS.load(Relaxed)
}

//! Counting system calls, hardware counters, and `sendmmsg` and `recvmmsg` for the baseline.

use std::{
    ffi::{c_int, c_long, c_uint, c_void},
    fs::File,
    io::{self, Read},
    mem,
    net::{SocketAddr, UdpSocket},
    os::fd::{AsRawFd, FromRawFd},
    ptr,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

use socket2::{SockAddr, SockAddrStorage};

pub(crate) const BATCH: usize = 32;

static CALLS: AtomicU64 = AtomicU64::new(0);

/// Replaces libc's functions for this whole program. Tracing them would cost the kernel's
/// contestants more than ours, since they make more calls.
macro_rules! counted {
    ($($name:ident($($argument:ident: $kind:ty),*) -> $result:ty = $number:ident($($extra:expr),*);)*) => {$(
        // SAFETY: the signature is libc's, and the function does what libc's does.
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: $kind),*) -> $result {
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

/// The times that a thread has slept, and the most KiB that have been resident.
pub(crate) fn sleeps_and_peak_memory() -> (u64, u64) {
    // SAFETY: a zeroed `rusage` is valid, and the pointer is to one.
    let usage = unsafe {
        let mut usage: libc::rusage = mem::zeroed();
        libc::getrusage(libc::RUSAGE_SELF, &mut usage);
        usage
    };
    (usage.ru_nvcsw as u64, usage.ru_maxrss as u64)
}

/// A `perf` counter over everything that one core runs.
pub(crate) struct CoreCounter(File);

impl CoreCounter {
    pub(crate) const CYCLES: [u64; 2] = [0, 0];
    pub(crate) const INSTRUCTIONS: [u64; 2] = [0, 1];

    /// `None` where the machine has no such counter.
    pub(crate) fn open([kind, event]: [u64; 2], core: u16) -> Option<Self> {
        const CLOSE_ON_EXEC: c_long = 8;
        let [low, high] = [(kind as u32).to_ne_bytes(), 64u32.to_ne_bytes()];
        let head = u64::from_ne_bytes(*[low, high].as_flattened().first_chunk()?);
        let attributes = [head, event, 0, 0, 0, 0, 0, 0];
        // SAFETY: the array is the first version of `perf_event_attr`, and states its own size.
        let fd = unsafe {
            libc::syscall(
                libc::SYS_perf_event_open,
                attributes.as_ptr(),
                -1,
                c_int::from(core),
                -1,
                CLOSE_ON_EXEC,
            )
        };
        // SAFETY: the descriptor is new, so nothing else owns it.
        (fd >= 0).then(|| Self(unsafe { File::from_raw_fd(fd as c_int) }))
    }

    pub(crate) fn read(&self) -> Option<u64> {
        let mut count = [0; 8];
        (&self.0).read_exact(&mut count).ok().map(|()| u64::from_ne_bytes(count))
    }
}

/// Sends up to [`BATCH`] datagrams in one call, and returns how many.
pub(crate) fn send_batch(
    socket: &UdpSocket,
    datagrams: &[(&[u8], SocketAddr)],
) -> io::Result<usize> {
    let mut parts: [_; BATCH] = std::array::from_fn(|index| {
        let (payload, address) = datagrams.get(index)?;
        Some((
            libc::iovec { iov_base: payload.as_ptr().cast_mut().cast(), iov_len: payload.len() },
            SockAddr::from(*address),
        ))
    });
    // SAFETY: a zeroed `mmsghdr` is valid.
    let mut headers: [libc::mmsghdr; BATCH] = unsafe { mem::zeroed() };
    for (header, (vector, address)) in headers.iter_mut().zip(parts.iter_mut().flatten()) {
        (header.msg_hdr.msg_iov, header.msg_hdr.msg_iovlen) = (vector, 1);
        (header.msg_hdr.msg_name, header.msg_hdr.msg_namelen) =
            (address.as_ptr().cast_mut().cast(), address.len());
    }
    let count = datagrams.len().min(BATCH) as c_uint;
    // SAFETY: the first `count` headers point to memory that outlives the call, which only reads it.
    let sent = unsafe { sendmmsg(socket.as_raw_fd(), headers.as_mut_ptr().cast(), count, 0) };
    usize::try_from(sent).map_err(|_| io::Error::last_os_error())
}

/// Receives up to [`BATCH`] datagrams in one call, and shows each to `each`.
pub(crate) fn receive_batch(
    socket: &UdpSocket,
    buffers: &mut [[u8; 2048]; BATCH],
    wait: bool,
    mut each: impl FnMut(&[u8], SocketAddr),
) -> io::Result<usize> {
    let mut addresses: [_; BATCH] = std::array::from_fn(|_| SockAddrStorage::zeroed());
    let mut vectors = buffers
        .each_mut()
        .map(|buffer| libc::iovec { iov_base: buffer.as_mut_ptr().cast(), iov_len: buffer.len() });
    // SAFETY: a zeroed `mmsghdr` is valid.
    let mut headers: [libc::mmsghdr; BATCH] = unsafe { mem::zeroed() };
    for ((header, vector), address) in headers.iter_mut().zip(&mut vectors).zip(&mut addresses) {
        (header.msg_hdr.msg_iov, header.msg_hdr.msg_iovlen) = (vector, 1);
        (header.msg_hdr.msg_namelen, header.msg_hdr.msg_name) =
            (address.size_of(), ptr::from_mut(address).cast());
    }
    let flags = if wait { libc::MSG_WAITFORONE } else { libc::MSG_DONTWAIT };
    // SAFETY: every header points to exclusive memory of the length that it states.
    let count = unsafe {
        recvmmsg(
            socket.as_raw_fd(),
            headers.as_mut_ptr().cast(),
            BATCH as c_uint,
            flags,
            ptr::null_mut(),
        )
    };
    let count = usize::try_from(count).map_err(|_| io::Error::last_os_error())?;
    for ((header, buffer), address) in headers.iter().zip(buffers).zip(addresses).take(count) {
        // SAFETY: the kernel wrote an address of this length.
        let address = unsafe { SockAddr::new(address, header.msg_hdr.msg_namelen) };
        if let Some(source) = address.as_socket() {
            each(&buffer[..header.msg_len as usize], source);
        }
    }
    Ok(count)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn calls_from_other_crates_are_counted() {
        let (socket, before) = (UdpSocket::bind("127.0.0.1:0").unwrap(), system_calls());
        socket.send_to(b"x", socket.local_addr().unwrap()).unwrap();
        assert_eq!(
            receive_batch(&socket, &mut [[0; 2048]; BATCH], true, |payload, _| assert_eq!(
                payload,
                b"x"
            ))
            .unwrap(),
            1
        );
        assert!(system_calls() >= before + 2);
    }

    #[test]
    #[ignore = "needs root"]
    fn a_core_counter_counts() {
        const CPU_CLOCK: [u64; 2] = [1, 0];
        let counter = CoreCounter::open(CPU_CLOCK, 0).unwrap();
        std::thread::sleep(std::time::Duration::from_millis(20));
        assert!(counter.read().unwrap() > 10_000_000);
    }
}

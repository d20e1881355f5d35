//! The crate's unsafe code: memory for buffers, and registering a descriptor.

use std::{ffi::c_void, io, ptr, slice};

use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap_anonymous, munmap};
use smoltcp::{
    iface::{SocketHandle, SocketSet},
    socket::tcp::{self, SocketBuffer},
};
use socket2::Socket;
use tokio::io::{Interest, unix::AsyncFd};

/// A smoltcp socket with its buffers, which outlive a connection.
///
/// A short connection touches one page of each. An allocator might clear all the others, or put them
/// on a huge page, so they are mapped here.
pub(crate) struct Buffers {
    /// It borrows the mapping, so neither it nor its socket may be moved out.
    pub(crate) sockets: SocketSet<'static>,
    pub(crate) handle: SocketHandle,
    _mapping: Mapping,
}

impl Buffers {
    pub(crate) fn new(receive_len: usize, send_len: usize) -> io::Result<Self> {
        let (len, access) = (receive_len + send_len, ProtFlags::READ | ProtFlags::WRITE);
        // SAFETY: the kernel picks the address, so nothing is replaced.
        let start = unsafe { mmap_anonymous(ptr::null_mut(), len, access, MapFlags::PRIVATE) }?;
        let mapping = Mapping { start, len };
        // SAFETY: this advice changes no contents.
        _ = unsafe { madvise(start, len, Advice::LinuxNoHugepage) };
        // SAFETY: the memory is zeroed, only the socket reaches it, and that is dropped first.
        let bytes = unsafe { slice::from_raw_parts_mut(start.cast::<u8>(), len) };
        let (receive, send) = bytes.split_at_mut(receive_len);
        let mut sockets = SocketSet::new(Vec::with_capacity(1));
        let handle =
            sockets.add(tcp::Socket::new(SocketBuffer::new(receive), SocketBuffer::new(send)));
        Ok(Self { sockets, handle, _mapping: mapping })
    }
}

struct Mapping {
    start: *mut c_void,
    len: usize,
}

// SAFETY: any thread may unmap it, and it gives no access to the memory.
unsafe impl Send for Mapping {}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: it is ours, and the socket that borrowed it has been dropped.
        _ = unsafe { munmap(self.start, self.len) };
    }
}

/// Watches a copy of `socket` on the current runtime.
pub(crate) fn register(socket: &Socket, interest: Interest) -> io::Result<AsyncFd<Socket>> {
    // SAFETY: the copy owns its descriptor, and is never borrowed mutably to replace it.
    Ok(unsafe { AsyncFd::register_with_interest(socket.try_clone()?, interest) }?)
}

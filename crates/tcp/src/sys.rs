//! The crate's unsafe code: memory for buffers, and registering a descriptor.

use std::{ffi::c_void, io, ptr, slice};

use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap_anonymous, munmap};
use smoltcp::{
    iface::{SocketHandle, SocketSet},
    socket::tcp::{self, SocketBuffer},
};
use socket2::Socket;
use tokio::io::{Interest, unix::AsyncFd};

/// A smoltcp socket with its two buffers, which are reused from one connection to the next.
///
/// A short connection touches one page of each buffer. An allocator might clear all the other pages,
/// or put them on a huge page, so the buffers are mapped here.
///
/// The socket borrows the mapping, though its type says `'static`. Whoever had a `&mut` of that type
/// could swap the socket out, and keep it past the `munmap`. So the socket is lent for changes only
/// to a closure that must work for any lifetime, and such a closure has nowhere to keep it.
///
/// ```
/// # use smoltcp::socket::tcp::{Socket, SocketBuffer};
/// # let empty = || Socket::new(SocketBuffer::new(vec![]), SocketBuffer::new(vec![]));
/// let mut buffers = qxdp_tcp::Buffers::new(4096, 4096).unwrap();
/// let mut kept = empty();
/// buffers.with_socket(|socket| assert_ne!(socket.recv_capacity(), kept.recv_capacity()));
/// ```
///
/// ```compile_fail,E0521
/// # use smoltcp::socket::tcp::{Socket, SocketBuffer};
/// # let empty = || Socket::new(SocketBuffer::new(vec![]), SocketBuffer::new(vec![]));
/// let mut buffers = qxdp_tcp::Buffers::new(4096, 4096).unwrap();
/// let mut kept = empty();
/// buffers.with_socket(|socket| std::mem::swap(socket, &mut kept));
/// ```
pub struct Buffers {
    sockets: SocketSet<'static>,
    handle: SocketHandle,
    // Fields are dropped in order, so the mapping outlives the socket.
    _mapping: Mapping,
}

impl Buffers {
    /// Maps the buffers, and makes a closed socket on them.
    ///
    /// # Errors
    ///
    /// The kernel refuses the mapping.
    pub fn new(receive_len: usize, send_len: usize) -> io::Result<Self> {
        let len = receive_len + send_len;
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel picks the address, so nothing is replaced.
        let start = unsafe { mmap_anonymous(ptr::null_mut(), len, access, MapFlags::PRIVATE) }?;
        let mapping = Mapping { start, len };
        // SAFETY: this advice changes no contents.
        _ = unsafe { madvise(start, len, Advice::LinuxNoHugepage) };
        // SAFETY: the memory is zeroed, and only the socket reaches it. The socket cannot leave
        // `Self`, and is dropped before the mapping.
        let bytes = unsafe { slice::from_raw_parts_mut(start.cast::<u8>(), len) };
        let (receive, send) = bytes.split_at_mut(receive_len);
        let mut sockets = SocketSet::new(Vec::with_capacity(1));
        let handle =
            sockets.add(tcp::Socket::new(SocketBuffer::new(receive), SocketBuffer::new(send)));
        Ok(Self { sockets, handle, _mapping: mapping })
    }

    /// Lends the socket to `change`.
    #[inline]
    pub fn with_socket<T>(&mut self, change: impl for<'a> FnOnce(&mut tcp::Socket<'a>) -> T) -> T {
        change(self.sockets.get_mut(self.handle))
    }

    /// Lends the set that holds the socket, which is what a smoltcp interface polls.
    #[inline]
    pub(crate) fn with_set<T>(&mut self, poll: impl for<'a> FnOnce(&mut SocketSet<'a>) -> T) -> T {
        poll(&mut self.sockets)
    }

    /// Nothing can be moved out through a shared reference, so reading needs no closure.
    #[inline]
    pub(crate) fn socket(&self) -> &tcp::Socket<'static> {
        self.sockets.get(self.handle)
    }

    #[inline]
    pub(crate) fn set(&self) -> &SocketSet<'static> {
        &self.sockets
    }
}

/// Watches a copy of `socket` on the current runtime.
pub(crate) fn register(socket: &Socket, interest: Interest) -> io::Result<AsyncFd<Socket>> {
    // tokio 1.52 lacks the replacement. This call is sound because the clone owns its descriptor.
    #[allow(deprecated)]
    AsyncFd::with_interest(socket.try_clone()?, interest)
}

/// A range of addresses, which is unmapped on drop.
struct Mapping {
    start: *mut c_void,
    len: usize,
}

// SAFETY: any thread may unmap the memory, and this type gives no access to it.
unsafe impl Send for Mapping {}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and the socket that borrowed it has been dropped.
        _ = unsafe { munmap(self.start, self.len) };
    }
}

//! `sendmmsg` and `recvmmsg`, for the baseline.

use std::{
    ffi::c_uint,
    io, mem,
    net::{SocketAddr, UdpSocket},
    os::fd::AsRawFd,
    ptr,
};

use socket2::{SockAddr, SockAddrStorage};

use super::calls::{recvmmsg, sendmmsg};

pub(crate) const BATCH: usize = 32;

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
        header.msg_hdr.msg_iov = vector;
        header.msg_hdr.msg_iovlen = 1;
        header.msg_hdr.msg_name = address.as_ptr().cast_mut().cast();
        header.msg_hdr.msg_namelen = address.len();
    }
    let count = datagrams.len().min(BATCH) as c_uint;
    // SAFETY: the first `count` headers point to memory that outlives the call. The call only
    // reads that memory.
    let sent = unsafe { sendmmsg(socket.as_raw_fd(), headers.as_mut_ptr().cast(), count, 0) };
    usize::try_from(sent).map_err(|_| io::Error::last_os_error())
}

/// Receives up to [`BATCH`] datagrams in one call, and shows each to `each`, with its IP source.
pub(crate) fn receive_batch(
    socket: &impl AsRawFd,
    buffers: &mut [[u8; 2048]; BATCH],
    wait: bool,
    mut each: impl FnMut(&[u8], Option<SocketAddr>),
) -> io::Result<usize> {
    let mut addresses: [_; BATCH] = std::array::from_fn(|_| SockAddrStorage::zeroed());
    let mut vectors = buffers
        .each_mut()
        .map(|buffer| libc::iovec { iov_base: buffer.as_mut_ptr().cast(), iov_len: buffer.len() });
    // SAFETY: a zeroed `mmsghdr` is valid.
    let mut headers: [libc::mmsghdr; BATCH] = unsafe { mem::zeroed() };
    for ((header, vector), address) in headers.iter_mut().zip(&mut vectors).zip(&mut addresses) {
        header.msg_hdr.msg_iov = vector;
        header.msg_hdr.msg_iovlen = 1;
        header.msg_hdr.msg_namelen = address.size_of();
        header.msg_hdr.msg_name = ptr::from_mut(address).cast();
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
        each(&buffer[..header.msg_len as usize], address.as_socket());
    }
    Ok(count)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sys::calls::system_calls;

    #[test]
    fn calls_from_other_crates_are_counted() {
        let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
        let before = system_calls();
        socket.send_to(b"x", socket.local_addr().unwrap()).unwrap();
        let check = |payload: &[u8], _| assert_eq!(payload, b"x");
        assert_eq!(receive_batch(&socket, &mut [[0; 2048]; BATCH], true, check).unwrap(), 1);
        assert!(system_calls() >= before + 2);
    }
}

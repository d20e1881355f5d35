//! Packet sockets, to read the frames that reach a device or only to count them.

use std::{
    io::{self, Read},
    os::fd::AsRawFd,
};

use socket2::{Domain, SockAddr, SockAddrStorage, SockFilter, Socket, Type};

/// A packet socket with a small buffer. The kernel counts the frames that do not fit, at little
/// cost, and those that do are a sample.
pub(crate) struct FrameCounter(Socket);

impl FrameCounter {
    /// Counts IPv6 frames of `len` bytes that hold UDP.
    pub(crate) fn open(device: &str, len: u32) -> io::Result<Self> {
        use libc::{BPF_ABS, BPF_B, BPF_JEQ, BPF_JMP, BPF_LD, BPF_LEN, BPF_RET};
        const NEXT_HEADER_OFFSET: u32 = 20;

        // With no protocol, the socket receives nothing until it is bound.
        let socket = Socket::new(Domain::PACKET, Type::RAW.nonblocking(), None)?;
        socket.set_recv_buffer_size(8 << 10)?;
        let step =
            |code: u32, skip_if_false, value| SockFilter::new(code as u16, 0, skip_if_false, value);
        // Both tests jump to the last step if they fail, and that step rejects the frame.
        socket.attach_filter(&[
            step(BPF_LD | BPF_LEN, 0, 0),
            step(BPF_JMP | BPF_JEQ, 3, len),
            step(BPF_LD | BPF_B | BPF_ABS, 0, NEXT_HEADER_OFFSET),
            step(BPF_JMP | BPF_JEQ, 1, libc::IPPROTO_UDP as u32),
            step(BPF_RET, 0, len),
            step(BPF_RET, 0, 0),
        ])?;

        bind(&socket, device, libc::ETH_P_IPV6)?;
        Ok(Self(socket))
    }

    /// The frames that have come since the last call, whether or not they fitted.
    pub(crate) fn take_count(&self) -> io::Result<u64> {
        let mut stats = libc::tpacket_stats { tp_packets: 0, tp_drops: 0 };
        let mut len = size_of_val(&stats) as libc::socklen_t;
        // SAFETY: the kernel writes at most `len` bytes, which is the size of `stats`.
        let result = unsafe {
            libc::getsockopt(
                self.0.as_raw_fd(),
                libc::SOL_PACKET,
                libc::PACKET_STATISTICS,
                (&raw mut stats).cast(),
                &mut len,
            )
        };
        if result == 0 { Ok(stats.tp_packets.into()) } else { Err(io::Error::last_os_error()) }
    }

    /// The oldest frame in the buffer, if there is one.
    pub(crate) fn sample<'a>(&self, buffer: &'a mut [u8]) -> Option<&'a [u8]> {
        let len = (&self.0).read(buffer).ok()?;
        Some(&buffer[..len])
    }
}

/// A packet socket that gets every IPv4 frame.
pub(crate) fn ipv4_frames(device: &str) -> io::Result<Socket> {
    let socket = Socket::new(Domain::PACKET, Type::RAW, None)?;
    rustix::net::sockopt::set_socket_recv_buffer_size_force(&socket, 8 << 20)?;
    bind(&socket, device, libc::ETH_P_IP).map(|()| socket)
}

fn bind(socket: &Socket, device: &str, ether_type: libc::c_int) -> io::Result<()> {
    let mut storage = SockAddrStorage::zeroed();
    // SAFETY: `sockaddr_ll` is one of this platform's address types, and is valid when zeroed.
    let link = unsafe { storage.view_as::<libc::sockaddr_ll>() };
    link.sll_family = libc::AF_PACKET as u16;
    link.sll_protocol = (ether_type as u16).to_be();
    link.sll_ifindex = rustix::net::netdevice::name_to_index(socket, device)? as i32;
    // SAFETY: the storage holds an address of this family and length.
    socket.bind(&unsafe { SockAddr::new(storage, size_of::<libc::sockaddr_ll>() as u32) })
}

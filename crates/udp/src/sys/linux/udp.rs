//! A kernel UDP socket, as a companion uses it.

use std::{
    io::{self, IoSlice, IoSliceMut},
    mem::{self, MaybeUninit},
    net::SocketAddr,
    os::fd::AsRawFd,
    ptr,
};

use qxdp_engine::Transmit;
use qxdp_wire::Ecn;
use socket2::{MsgHdr, SockAddr, SockAddrStorage, SockRef, Socket};
use tokio::net::UdpSocket;

use super::{
    ancillary::ControlBuffer,
    socket::{option, set_option},
};
use crate::sys::{Details, Received};

/// The kernel divides a port's flows among the sockets of a reuse-port group.
pub(crate) const HAS_REUSE_PORT_GROUPS: bool = true;
/// The most messages that one call receives.
pub(crate) const RECEIVE_BATCH: usize = 32;
pub(crate) const EMSGSIZE: i32 = libc::EMSGSIZE;
pub(crate) const EDESTADDRREQ: i32 = libc::EDESTADDRREQ;
/// What a send fails with when netfilter or a cgroup program drops the packet.
pub(crate) const EPERM: i32 = libc::EPERM;

/// Whole transfers can take the kernel. Without `CAP_NET_ADMIN`, `rmem_max` and `wmem_max` cap this.
const BUFFER_BYTES: i32 = 8 << 20;

/// Makes the buffers of a new socket as large as the host allows, up to [`BUFFER_BYTES`]. A host's
/// default that is larger stays.
pub(crate) fn enlarge_buffers(socket: &Socket) {
    for (forced, capped) in
        [(libc::SO_RCVBUFFORCE, libc::SO_RCVBUF), (libc::SO_SNDBUFFORCE, libc::SO_SNDBUF)]
    {
        let size = || option(socket, libc::SOL_SOCKET, capped).map_or(0, i32::from_ne_bytes);
        // The kernel reports twice the size that is set.
        let bytes = BUFFER_BYTES.max(size() / 2);
        let set = |name| set_option(socket, libc::SOL_SOCKET, name, bytes);
        _ = set(forced).or_else(|_| set(capped));
    }
}

/// Returns another member of the group of `member`, for which `new` is an unbound socket.
pub(crate) fn join_group(member: &Socket, new: Socket) -> io::Result<Socket> {
    member.set_reuse_port(true)?;
    new.set_reuse_port(true)?;
    new.bind(&member.local_addr()?)?;
    Ok(new)
}

pub(crate) fn is_udp(socket: &Socket) -> bool {
    socket.protocol().is_ok_and(|protocol| protocol == Some(socket2::Protocol::UDP))
}

/// Whether another socket may bind the same address and port.
pub(crate) fn is_reusable(socket: &Socket) -> bool {
    socket.reuse_port().unwrap_or(false) || socket.reuse_address().unwrap_or(false)
}

/// A number that a socket's copies have in common, and no other socket has.
pub(crate) fn identity_of(socket: &Socket) -> Option<u64> {
    socket.cookie().ok()
}

/// Whether a socket shares its port's flows with others.
pub(crate) fn is_in_group(socket: &Socket, _is_workers: bool) -> io::Result<bool> {
    socket.reuse_port()
}

/// Whether a send might succeed one datagram at a time.
///
/// GSO fails under IPsec, without checksum offload, and where fragments are needed.
pub(crate) fn may_be_gso_failure(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::EIO | libc::EINVAL | libc::EMSGSIZE))
}

/// The calls that send and receive on one socket.
pub(crate) struct UdpCalls {
    may_fragment: bool,
}

impl UdpCalls {
    /// Asks the kernel for the control messages that [`Details`] holds.
    pub(crate) fn configure(socket: &Socket, local: SocketAddr, quic: bool) -> io::Result<Self> {
        let set = |level, name, value| set_option(socket, level, name, value);
        set(libc::SOL_SOCKET, libc::SO_RXQ_OVFL, 1)?;
        // A sandbox such as gVisor has no GRO, and is only slower for it.
        _ = set(libc::IPPROTO_UDP, libc::UDP_GRO, quic.into());
        set(libc::IPPROTO_IP, libc::IP_RECVTOS, 1)?;
        if local.is_ipv4() {
            set(libc::IPPROTO_IP, libc::IP_PKTINFO, 1)?;
        } else {
            set(libc::IPPROTO_IPV6, libc::IPV6_RECVPKTINFO, 1)?;
            set(libc::IPPROTO_IPV6, libc::IPV6_RECVTCLASS, 1)?;
        }
        // QUIC finds the path's MTU itself, so it sets don't-fragment and ignores what ICMP claims.
        if quic {
            set(libc::IPPROTO_IP, libc::IP_MTU_DISCOVER, libc::IP_PMTUDISC_PROBE)?;
        }
        if quic && local.is_ipv6() {
            set(libc::IPPROTO_IPV6, libc::IPV6_MTU_DISCOVER, libc::IPV6_PMTUDISC_PROBE)?;
            set(libc::IPPROTO_IPV6, libc::IPV6_DONTFRAG, 1)?;
        }
        Ok(Self { may_fragment: !quic })
    }

    pub(crate) fn may_fragment(&self) -> bool {
        self.may_fragment
    }

    /// The most datagrams for one call of [`send`](Self::send).
    pub(crate) fn max_segments(&self) -> usize {
        Transmit::MAX_SEGMENTS
    }

    /// Makes one system call. `traffic_class` is the socket's own.
    pub(crate) fn send(
        &self,
        socket: &UdpSocket,
        transmit: &Transmit<'_>,
        traffic_class: u8,
    ) -> io::Result<()> {
        let with_ecn = match transmit.ecn {
            Ecn::NotEct => traffic_class,
            ecn => traffic_class & !0b11 | ecn as u8,
        };
        // A class in a control message would overrule the socket's `SO_PRIORITY`. QUIC needs one all
        // the same, to clear ECN bits that the socket may have.
        let is_plain = self.may_fragment && with_ecn == traffic_class;
        let control = ControlBuffer::for_sending(
            transmit.destination.ip(),
            transmit.source_ip,
            (!is_plain).then_some(with_ecn),
            transmit.segment_size.map(|size| size as u16),
        );
        let address = SockAddr::from(transmit.destination);
        let buffers = [IoSlice::new(transmit.contents)];
        let message = MsgHdr::new().with_addr(&address).with_buffers(&buffers);
        let message = message.with_control(&control.bytes[..control.len]);
        SockRef::from(socket).sendmsg(&message, libc::MSG_DONTWAIT).map(drop)
    }

    /// Whether the kernel has freed every packet that the socket has sent.
    pub(crate) fn is_drained(&self, socket: &UdpSocket) -> bool {
        let mut bytes: libc::c_int = 0;
        // SAFETY: on a socket this request is `SIOCOUTQ`, which writes one integer.
        let result = unsafe { libc::ioctl(socket.as_raw_fd(), libc::TIOCOUTQ, &raw mut bytes) };
        result == 0 && bytes == 0
    }

    /// Receives a message into each of the first buffers, at most [`RECEIVE_BATCH`], and returns how
    /// many. `each` then gets all of the buffers, and each message with its index.
    pub(crate) fn receive(
        &self,
        socket: &UdpSocket,
        buffers: &mut [IoSliceMut<'_>],
        mut each: impl FnMut(&mut [IoSliceMut<'_>], usize, Received),
    ) -> io::Result<usize> {
        // These arrays are 14 KiB, so only as much of them is written as there are buffers.
        let mut addresses = [const { MaybeUninit::<SockAddrStorage>::uninit() }; RECEIVE_BATCH];
        let mut controls = [const { MaybeUninit::<ControlBuffer>::uninit() }; RECEIVE_BATCH];
        let mut headers = [const { MaybeUninit::<libc::mmsghdr>::uninit() }; RECEIVE_BATCH];
        let wanted = buffers.len().min(RECEIVE_BATCH);
        for (index, buffer) in buffers[..wanted].iter_mut().enumerate() {
            let address = addresses[index].write(SockAddrStorage::zeroed());
            let control = controls[index].write(ControlBuffer::EMPTY);
            // SAFETY: a zeroed `mmsghdr` is valid.
            let header = &mut headers[index].write(unsafe { mem::zeroed() }).msg_hdr;
            header.msg_namelen = address.size_of();
            header.msg_name = ptr::from_mut(address).cast();
            // `IoSliceMut` has the layout of `iovec`.
            header.msg_iov = ptr::from_mut(buffer).cast();
            header.msg_iovlen = 1;
            header.msg_controllen = control.bytes.len() as _;
            header.msg_control = control.bytes.as_mut_ptr().cast();
        }
        let fd = socket.as_raw_fd();
        let first = headers.as_mut_ptr().cast();
        // SAFETY: `wanted` headers are written, and each pointer in them is valid for its length.
        let count = unsafe {
            libc::recvmmsg(fd, first, wanted as _, libc::MSG_DONTWAIT as _, ptr::null_mut())
        };
        let count = usize::try_from(count).map_err(|_| io::Error::last_os_error())?;

        for index in 0..count {
            // SAFETY: the first `wanted` of each array were written, and the kernel has set the
            // address and its length for the first `count`. Each address is read once.
            let (header, control, source) = unsafe {
                let header = headers[index].assume_init_ref();
                let address = addresses[index].assume_init_read();
                let source = SockAddr::new(address, header.msg_hdr.msg_namelen);
                (header, controls[index].assume_init_ref(), source)
            };
            let (control, _) = control.bytes.split_at(header.msg_hdr.msg_controllen as _);
            let details = Details::parse(control);
            if let Some(source) = source.as_socket() {
                each(buffers, index, Received { len: header.msg_len as usize, source, details });
            }
        }
        Ok(count)
    }
}

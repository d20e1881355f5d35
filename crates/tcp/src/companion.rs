//! The kernel's sockets beside a port of ours.
//!
//! A listening socket that drops everything holds the port, so the kernel neither resets our
//! connections nor gives the port away. A raw socket for each family carries what AF_XDP cannot:
//! loopback, other devices, NAT, IPsec, and the first segments of a new route.

use std::{
    io::{self, IoSlice, IoSliceMut},
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener},
    os::fd::{AsFd, AsRawFd},
    sync::Mutex,
};

use nix::sys::socket::{
    ControlMessage, ControlMessageOwned, MsgFlags, SockaddrStorage, recvmsg, sendmsg, setsockopt,
    sockopt,
};
use qxdp_udp::Segment;
use qxdp_udp::internal::lock;
use rustix::net::sockopt::{Ipv4PathMtuDiscovery, Ipv6PathMtuDiscovery};
use smoltcp::wire::{IPV4_HEADER_LEN, Ipv4Packet};
use socket2::{Domain, Protocol, SockFilter, Socket, Type};

use crate::addresses::canonical;

/// The size of a raw socket's buffers, which whole transfers may pass through. Without
/// `CAP_NET_ADMIN`, `rmem_max` and `wmem_max` cap it.
const SOCKET_BUFFER_BYTES: usize = 4 << 20;

pub(crate) struct Companion {
    /// The listening socket that holds the port.
    pub(crate) holder: TcpListener,
    /// One for each address family that the port takes.
    pub(crate) raw_sockets: Vec<RawSocket>,
}

/// The raw socket of one address family.
pub(crate) struct RawSocket {
    pub(crate) raw: Socket,
    is_ipv4: bool,
    /// A UDP socket. Connecting it shows a path's MTU, and sends nothing.
    probe: Mutex<Socket>,
}

/// A segment from a raw socket. The source has no port.
pub(crate) struct Received<'a> {
    pub(crate) source: SocketAddr,
    pub(crate) destination: IpAddr,
    /// The index of the device that the segment came by.
    pub(crate) device: u32,
    pub(crate) segment: &'a [u8],
}

impl Companion {
    /// With a `peer`, the raw socket hears only that host.
    pub(crate) fn bind(address: SocketAddr, peer: Option<SocketAddr>) -> io::Result<Self> {
        let holder = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
        holder.set_reuse_address(true)?;
        // The filter drops every segment before the kernel's TCP can answer it.
        holder.attach_filter(&[SockFilter::new(libc::BPF_RET as u16, 0, 0, 0)])?;
        holder.bind(&address.into())?;
        holder.listen(1)?;

        let local = canonical(holder.local_addr()?.as_socket().unwrap_or(address));
        let mut raw_sockets = vec![RawSocket::open(local, peer)?];
        if local.ip() == Ipv6Addr::UNSPECIFIED && !holder.only_v6()? {
            raw_sockets.push(RawSocket::open((Ipv4Addr::UNSPECIFIED, local.port()).into(), peer)?);
        }
        Ok(Self { holder: holder.into(), raw_sockets })
    }

    /// Sends a segment from its own source address, whatever the raw socket is bound to.
    pub(crate) fn send(&self, segment: &Segment<'_>) -> io::Result<()> {
        let mut destination = segment.destination;
        // A raw socket would take the port for a protocol number.
        destination.set_port(0);
        let raw = self.raw_socket(destination)?.raw.as_raw_fd();
        let destination = SockaddrStorage::from(destination);
        let bytes = [IoSlice::new(segment.bytes)];
        let send = |source| sendmsg(raw, &bytes, &[source], MsgFlags::empty(), Some(&destination));
        match segment.source {
            IpAddr::V4(ip) => send(ControlMessage::Ipv4PacketInfo(&libc::in_pktinfo {
                ipi_ifindex: 0,
                ipi_spec_dst: libc::in_addr { s_addr: ip.to_bits().to_be() },
                ipi_addr: libc::in_addr { s_addr: 0 },
            })),
            IpAddr::V6(ip) => send(ControlMessage::Ipv6PacketInfo(&libc::in6_pktinfo {
                ipi6_addr: libc::in6_addr { s6_addr: ip.octets() },
                ipi6_ifindex: 0,
            })),
        }?;
        Ok(())
    }

    /// The MTU that the kernel has learnt for a peer.
    pub(crate) fn path_mtu(&self, peer: SocketAddr) -> io::Result<u32> {
        let probe = &*lock(&self.raw_socket(peer)?.probe);
        // A socket that stayed connected would keep the source address of the last peer.
        rustix::net::connect_unspec(probe)?;
        probe.connect(&peer.into())?;
        Ok(match peer {
            SocketAddr::V4(_) => rustix::net::sockopt::ip_mtu(probe)?,
            SocketAddr::V6(_) => rustix::net::sockopt::ipv6_mtu(probe)?,
        })
    }

    fn raw_socket(&self, peer: SocketAddr) -> io::Result<&RawSocket> {
        let of_family = self.raw_sockets.iter().find(|socket| socket.is_ipv4 == peer.is_ipv4());
        of_family.ok_or_else(|| io::Error::from_raw_os_error(libc::EAFNOSUPPORT))
    }
}

impl RawSocket {
    /// Reads a segment for the port. `None` if what came was something else.
    pub(crate) fn receive<'a>(&self, buffer: &'a mut [u8]) -> io::Result<Option<Received<'a>>> {
        let mut control = nix::cmsg_space!(libc::in6_pktinfo);
        let mut buffers = [IoSliceMut::new(buffer)];
        let fd = self.raw.as_raw_fd();
        let message =
            recvmsg::<SockaddrStorage>(fd, &mut buffers, Some(&mut control), MsgFlags::empty())?;
        let ipv6_source = message.address.and_then(|address| address.as_sockaddr_in6().copied());
        let mut ipv6_destination = None;
        let mut device = 0;
        for control in message.cmsgs()? {
            match control {
                ControlMessageOwned::Ipv4PacketInfo(info) => device = info.ipi_ifindex as u32,
                ControlMessageOwned::Ipv6PacketInfo(info) => {
                    ipv6_destination = Some(info.ipi6_addr.s6_addr.into());
                    device = info.ipi6_ifindex;
                }
                _ => {}
            }
        }
        let len = message.bytes;
        let packet = &buffer[..len];
        // A raw socket gives IPv6's addresses beside the segment, and IPv4's in the IP header.
        let received = match ipv6_source.zip(ipv6_destination) {
            Some((source, destination)) => Some(Received {
                source: SocketAddr::V6(source.into()),
                destination,
                device,
                segment: packet,
            }),
            None => Received::after_ipv4_header(packet, device),
        };
        Ok(received.filter(Received::is_unicast))
    }

    /// Empties the queue of ICMP errors, which would otherwise take the room for segments.
    pub(crate) fn discard_errors(&self) {
        let flags = rustix::net::RecvFlags::ERRQUEUE;
        while rustix::net::recv(&self.raw, &mut [0; 1], flags).is_ok() {}
    }

    fn open(local: SocketAddr, peer: Option<SocketAddr>) -> io::Result<Self> {
        let domain = Domain::for_address(local);
        let is_ipv4 = local.is_ipv4();
        let raw = Socket::new(domain, Type::RAW.nonblocking(), Some(Protocol::TCP))
            .map_err(name_capability)?;
        raw.attach_filter(&port_filter(local))?;
        // Until it had the filter, the socket queued every TCP packet of the host.
        while rustix::net::recv(&raw, &mut [0; 1], rustix::net::RecvFlags::empty()).is_ok() {}
        if setsockopt(&raw, sockopt::RcvBufForce, &SOCKET_BUFFER_BYTES).is_err() {
            _ = setsockopt(&raw, sockopt::RcvBuf, &SOCKET_BUFFER_BYTES);
        }
        if setsockopt(&raw, sockopt::SndBufForce, &SOCKET_BUFFER_BYTES).is_err() {
            _ = setsockopt(&raw, sockopt::SndBuf, &SOCKET_BUFFER_BYTES);
        }
        // A segment that exceeds the path's MTU must fail with `EMSGSIZE`, and not be fragmented,
        // since that is how the driver learns to send shorter ones.
        if is_ipv4 {
            rustix::net::sockopt::set_ip_mtu_discover(raw.as_fd(), Ipv4PathMtuDiscovery::DO)?;
            setsockopt(&raw, sockopt::Ipv4PacketInfo, &true)?;
        } else {
            rustix::net::sockopt::set_ipv6_mtu_discover(raw.as_fd(), Ipv6PathMtuDiscovery::DO)?;
            setsockopt(&raw, sockopt::Ipv6RecvPacketInfo, &true)?;
            // Without this, the kernel would not learn a path's MTU from ICMP.
            setsockopt(&raw, sockopt::Ipv6RecvErr, &true)?;
        }
        let without_port = |mut address: SocketAddr| {
            address.set_port(0);
            address.into()
        };
        raw.bind(&without_port(local))?;
        if let Some(peer) = peer {
            raw.connect(&without_port(peer))?;
        }
        let probe = Mutex::new(Socket::new(domain, Type::DGRAM, None)?);
        Ok(Self { raw, is_ipv4, probe })
    }
}

impl<'a> Received<'a> {
    /// Reads the addresses from an IPv4 header. The kernel has checked it, and joined any fragments.
    fn after_ipv4_header(packet: &'a [u8], device: u32) -> Option<Self> {
        // The total length is not checked, since it is 0 in a packet that GRO has merged past 64 KiB.
        let header = Ipv4Packet::new_unchecked(packet.get(..IPV4_HEADER_LEN)?);
        Some(Self {
            source: (header.src_addr(), 0).into(),
            destination: header.dst_addr().into(),
            device,
            segment: packet.get(header.header_len().into()..)?,
        })
    }

    /// TCP is only for single hosts, but a raw socket also hears multicast and broadcast.
    fn is_unicast(&self) -> bool {
        [self.source.ip(), self.destination]
            .iter()
            .all(|ip| !ip.is_multicast() && !ip.is_unspecified() && *ip != Ipv4Addr::BROADCAST)
    }
}

fn name_capability(error: io::Error) -> io::Error {
    if error.kind() != io::ErrorKind::PermissionDenied {
        return error;
    }
    io::Error::new(error.kind(), "TCP in user space needs CAP_NET_RAW: bind before dropping it")
}

/// A classic BPF program that passes the segments for one port.
fn port_filter(local: SocketAddr) -> [SockFilter; 5] {
    use libc::{
        BPF_B, BPF_H, BPF_IMM, BPF_IND, BPF_JEQ, BPF_JMP, BPF_LD, BPF_LDX, BPF_MSH, BPF_RET,
    };

    let step = |code: u32, jump, value| SockFilter::new(code as u16, jump, 0, value);
    // An IPv4 packet comes with its IP header, and an IPv6 packet starts at the TCP header.
    let ip_header_len = if local.is_ipv4() { BPF_B | BPF_MSH } else { BPF_IMM };
    [
        // Load the IP header's length, and then the destination port, 2 bytes after that header.
        step(BPF_LDX | ip_header_len, 0, 0),
        step(BPF_LD | BPF_H | BPF_IND, 0, 2),
        // If the port is ours, jump over the drop and keep the whole packet.
        step(BPF_JMP | BPF_JEQ, 1, local.port().into()),
        step(BPF_RET, 0, 0),
        step(BPF_RET, 0, u32::MAX),
    ]
}

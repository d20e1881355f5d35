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
    ControlMessage, ControlMessageOwned, MsgFlags, SockaddrIn6, SockaddrStorage, recvmsg, sendmsg,
    setsockopt, sockopt,
};
use qxdp_udp::Segment;
use qxdp_udp::internal::lock;
use rustix::net::sockopt::{Ipv4PathMtuDiscovery, Ipv6PathMtuDiscovery};
use socket2::{Domain, Protocol, SockFilter, Socket, Type};

use crate::ends::canonical;

/// Whole transfers can come this way. Without `CAP_NET_ADMIN`, `rmem_max` and `wmem_max` cap it.
const BUFFER: usize = 4 << 20;

pub(crate) struct Companion {
    pub(crate) holder: TcpListener,
    pub(crate) families: Vec<Family>,
}

pub(crate) struct Family {
    pub(crate) raw: Socket,
    is_ipv4: bool,
    /// Connecting it shows a path's MTU, and sends nothing.
    probe: Mutex<Socket>,
}

/// A segment from a raw socket. The source has no port.
pub(crate) struct Received<'a> {
    pub(crate) source: SocketAddr,
    pub(crate) destination: IpAddr,
    /// The index of the device that it came by.
    pub(crate) device: u32,
    pub(crate) segment: &'a [u8],
}

impl Companion {
    /// With a `peer`, the raw socket hears only that host.
    pub(crate) fn bind(address: SocketAddr, peer: Option<SocketAddr>) -> io::Result<Self> {
        let holder = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
        holder.set_reuse_address(true)?;
        holder.attach_filter(&[SockFilter::new(libc::BPF_RET as u16, 0, 0, 0)])?;
        holder.bind(&address.into())?;
        holder.listen(1)?;

        let local = canonical(holder.local_addr()?.as_socket().unwrap_or(address));
        let mut families = vec![Family::open(local, peer)?];
        if local.ip() == Ipv6Addr::UNSPECIFIED && !holder.only_v6()? {
            families.push(Family::open((Ipv4Addr::UNSPECIFIED, local.port()).into(), peer)?);
        }
        Ok(Self { holder: holder.into(), families })
    }

    pub(crate) fn send(&self, segment: &Segment<'_>) -> io::Result<()> {
        let mut destination = segment.destination;
        // A raw socket takes the port for a protocol.
        destination.set_port(0);
        let (raw, bytes) =
            (self.family(destination)?.raw.as_raw_fd(), [IoSlice::new(segment.bytes)]);
        let send = |source| {
            sendmsg(
                raw,
                &bytes,
                &[source],
                MsgFlags::empty(),
                Some(&SockaddrStorage::from(destination)),
            )
        };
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
        let probe = &*lock(&self.family(peer)?.probe);
        // Otherwise it would keep the source address of the last peer.
        rustix::net::connect_unspec(probe)?;
        probe.connect(&peer.into())?;
        Ok(match peer {
            SocketAddr::V4(_) => rustix::net::sockopt::ip_mtu(probe)?,
            SocketAddr::V6(_) => rustix::net::sockopt::ipv6_mtu(probe)?,
        })
    }

    fn family(&self, peer: SocketAddr) -> io::Result<&Family> {
        let family = self.families.iter().find(|family| family.is_ipv4 == peer.is_ipv4());
        family.ok_or_else(|| io::Error::from_raw_os_error(libc::EAFNOSUPPORT))
    }
}

impl Family {
    /// Reads a segment for the port. `None` if what came was something else.
    pub(crate) fn receive<'a>(&self, buffer: &'a mut [u8]) -> io::Result<Option<Received<'a>>> {
        let (mut control, mut buffers) =
            (nix::cmsg_space!(libc::in6_pktinfo), [IoSliceMut::new(buffer)]);
        let fd = self.raw.as_raw_fd();
        let message =
            recvmsg::<SockaddrStorage>(fd, &mut buffers, Some(&mut control), MsgFlags::empty())?;
        let source =
            message.address.and_then(|it| it.as_sockaddr_in6().copied()).map(SockaddrIn6::into);
        let (mut destination, mut device) = (None, 0);
        for control in message.cmsgs()? {
            match control {
                ControlMessageOwned::Ipv4PacketInfo(info) => device = info.ipi_ifindex as u32,
                ControlMessageOwned::Ipv6PacketInfo(info) => {
                    destination = Some(info.ipi6_addr.s6_addr.into());
                    device = info.ipi6_ifindex;
                }
                _ => {}
            }
        }
        let len = message.bytes;
        let packet = &buffer[..len];
        let received = match source.zip(destination) {
            Some((source, destination)) => Some(Received {
                source: SocketAddr::V6(source),
                destination,
                device,
                segment: packet,
            }),
            None => Received::after_ipv4_header(packet, device),
        };
        let is_unicast =
            |ip: IpAddr| !ip.is_multicast() && !ip.is_unspecified() && ip != Ipv4Addr::BROADCAST;
        Ok(received.filter(|it| is_unicast(it.source.ip()) && is_unicast(it.destination)))
    }

    /// Empties the queue of ICMP errors, which would otherwise take the room for segments.
    pub(crate) fn discard_errors(&self) {
        let flags = rustix::net::RecvFlags::ERRQUEUE;
        while rustix::net::recv(&self.raw, &mut [0; 1], flags).is_ok() {}
    }

    fn open(local: SocketAddr, peer: Option<SocketAddr>) -> io::Result<Self> {
        let (domain, is_ipv4) = (Domain::for_address(local), local.is_ipv4());
        let raw =
            Socket::new(domain, Type::RAW.nonblocking(), Some(Protocol::TCP)).map_err(|error| {
                match error.kind() {
                    io::ErrorKind::PermissionDenied => io::Error::new(
                        error.kind(),
                        "TCP in user space needs CAP_NET_RAW: bind before dropping it",
                    ),
                    _ => error,
                }
            })?;
        raw.attach_filter(&port_filter(local))?;
        // It has had every TCP packet of the host until now.
        while rustix::net::recv(&raw, &mut [0; 1], rustix::net::RecvFlags::empty()).is_ok() {}
        _ = setsockopt(&raw, sockopt::RcvBufForce, &BUFFER)
            .or_else(|_| setsockopt(&raw, sockopt::RcvBuf, &BUFFER));
        _ = setsockopt(&raw, sockopt::SndBufForce, &BUFFER)
            .or_else(|_| setsockopt(&raw, sockopt::SndBuf, &BUFFER));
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
        peer.map_or(Ok(()), |peer| raw.connect(&without_port(peer)))?;
        Ok(Self { raw, is_ipv4, probe: Mutex::new(Socket::new(domain, Type::DGRAM, None)?) })
    }
}

impl<'a> Received<'a> {
    /// The kernel has checked the header, and joined any fragments.
    fn after_ipv4_header(packet: &'a [u8], device: u32) -> Option<Self> {
        let address = |at| Some(IpAddr::from(*packet.get(at..)?.first_chunk::<4>()?));
        let segment = packet.get(4 * usize::from(packet.first()? & 0xf)..)?;
        Some(Self { source: (address(12)?, 0).into(), destination: address(16)?, device, segment })
    }
}

/// A classic BPF program that passes the segments for one port. Only IPv4 comes with its header.
fn port_filter(local: SocketAddr) -> [SockFilter; 5] {
    use libc::{
        BPF_B, BPF_H, BPF_IMM, BPF_IND, BPF_JEQ, BPF_JMP, BPF_LD, BPF_LDX, BPF_MSH, BPF_RET,
    };

    let step = |code: u32, jump, value| SockFilter::new(code as u16, jump, 0, value);
    [
        step(BPF_LDX | if local.is_ipv4() { BPF_B | BPF_MSH } else { BPF_IMM }, 0, 0),
        step(BPF_LD | BPF_H | BPF_IND, 0, 2),
        step(BPF_JMP | BPF_JEQ, 1, local.port().into()),
        step(BPF_RET, 0, 0),
        step(BPF_RET, 0, u32::MAX),
    ]
}

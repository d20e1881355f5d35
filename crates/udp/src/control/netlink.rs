//! Netlink requests and events.
//!
//! Callers pick out the attributes that they need and leave the rest unparsed, so that what a
//! newer kernel adds cannot make a whole message unreadable.

use std::{
    io,
    net::IpAddr,
    os::fd::{AsFd, BorrowedFd},
    time::Duration,
};

use netlink_packet_core::{
    NLM_F_DUMP, NLM_F_REQUEST, NLMSG_DONE, NLMSG_ERROR, NetlinkBuffer, NlasIterator,
};
use netlink_sys::{Socket, SocketAddr};
use rustix::net::sockopt;

pub(crate) struct Netlink {
    socket: Socket,
    sequence: u32,
    buffer: Vec<u8>,
}

impl Netlink {
    /// Opens a socket in this thread's network namespace, and joins the multicast `groups`.
    pub(crate) fn open(protocol: isize, groups: &[u32]) -> io::Result<Self> {
        let mut socket = Socket::new(protocol)?;
        socket.bind_auto()?;
        socket.connect(&SocketAddr::new(0, 0))?;
        sockopt::set_socket_timeout(&socket, sockopt::Timeout::Recv, Some(Duration::from_secs(5)))?;
        if !groups.is_empty() {
            _ = sockopt::set_socket_recv_buffer_size_force(&socket, 4 << 20);
        }
        for &group in groups {
            socket.add_membership(group)?;
        }
        Ok(Self { socket, sequence: 0, buffer: Vec::with_capacity(64 << 10) })
    }

    /// Asks for one object, and returns the payload of the reply.
    pub(crate) fn get(
        &mut self,
        kind: u16,
        header: &[u8],
        attributes: &[(u16, &[u8])],
    ) -> io::Result<Vec<u8>> {
        let mut reply = Vec::new();
        self.send(kind, 0, header, attributes)?;
        self.read_reply(|payload| {
            reply = payload.to_vec();
            true
        })?;
        Ok(reply)
    }

    /// Asks for all objects of a kind.
    pub(crate) fn dump(
        &mut self,
        kind: u16,
        header: &[u8],
        mut each: impl FnMut(&[u8]),
    ) -> io::Result<()> {
        self.send(kind, NLM_F_DUMP, header, &[])?;
        self.read_reply(|payload| {
            each(payload);
            false
        })
    }

    /// Reads a bounded number of waiting events, and says whether the kernel has lost any.
    pub(crate) fn events(&mut self, mut each: impl FnMut(u16, &[u8])) -> bool {
        let mut lost = false;
        for _ in 0..4096 {
            match self.receive(libc::MSG_DONTWAIT) {
                Ok(()) => messages(&self.buffer).for_each(|(kind, _, payload)| each(kind, payload)),
                Err(error) if error.raw_os_error() == Some(libc::ENOBUFS) => lost = true,
                Err(_) => break,
            }
        }
        lost
    }

    fn send(
        &mut self,
        kind: u16,
        flags: u16,
        header: &[u8],
        attributes: &[(u16, &[u8])],
    ) -> io::Result<()> {
        self.sequence = self.sequence.wrapping_add(1);
        let mut bytes = [&[0; 16], header].concat();
        for (kind, value) in attributes {
            bytes.extend((4 + value.len() as u16).to_ne_bytes());
            bytes.extend(kind.to_ne_bytes());
            bytes.extend(*value);
            bytes.resize(bytes.len().next_multiple_of(4), 0);
        }
        let len = bytes.len() as u32;
        let mut message = NetlinkBuffer::new(&mut bytes);
        message.set_length(len);
        message.set_message_type(kind);
        message.set_flags(NLM_F_REQUEST | flags);
        message.set_sequence_number(self.sequence);
        self.socket.send(&bytes, 0).map(drop)
    }

    /// Reads until `each` returns true, or the reply ends.
    fn read_reply(&mut self, mut each: impl FnMut(&[u8]) -> bool) -> io::Result<()> {
        loop {
            match self.receive(0) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                result => result?,
            }
            for (kind, sequence, payload) in messages(&self.buffer) {
                if sequence != self.sequence {
                    continue;
                }
                if kind == NLMSG_DONE || kind == NLMSG_ERROR {
                    return match u32_at(payload, 0).unwrap_or(0) as i32 {
                        0.. => Ok(()),
                        code => Err(io::Error::from_raw_os_error(code.saturating_neg())),
                    };
                }
                if each(payload) {
                    return Ok(());
                }
            }
        }
    }

    fn receive(&mut self, flags: i32) -> io::Result<()> {
        self.buffer.clear();
        self.socket.recv(&mut self.buffer, flags).map(drop)
    }
}

impl AsFd for Netlink {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

/// The attributes that follow a fixed header.
#[derive(Clone, Copy)]
pub(crate) struct Attributes<'a>(&'a [u8]);

impl<'a> Attributes<'a> {
    pub(crate) fn after(header_len: usize, payload: &'a [u8]) -> Self {
        Self(payload.get(header_len..).unwrap_or_default())
    }

    pub(crate) fn bytes(self, kind: u16) -> Option<&'a [u8]> {
        let mut attributes = NlasIterator::new(self.0).map_while(Result::ok);
        let found = attributes.find(|attribute| attribute.kind() == kind)?;
        let len = usize::from(found.length());
        found.into_inner().get(4..len)
    }

    pub(crate) fn nested(self, kind: u16) -> Self {
        Self(self.bytes(kind).unwrap_or_default())
    }

    pub(crate) fn u16(self, kind: u16) -> Option<u16> {
        u16_at(self.bytes(kind)?, 0)
    }

    pub(crate) fn u32(self, kind: u16) -> Option<u32> {
        u32_at(self.bytes(kind)?, 0)
    }

    pub(crate) fn ip(self, kind: u16) -> Option<IpAddr> {
        ip_from(self.bytes(kind)?)
    }

    pub(crate) fn text(self, kind: u16) -> Option<String> {
        let bytes = self.bytes(kind)?.split(|&byte| byte == 0).next()?;
        Some(String::from_utf8_lossy(bytes).into_owned())
    }
}

pub(crate) fn u16_at(bytes: &[u8], at: usize) -> Option<u16> {
    Some(u16::from_ne_bytes(*bytes.get(at..)?.first_chunk()?))
}

pub(crate) fn u32_at(bytes: &[u8], at: usize) -> Option<u32> {
    Some(u32::from_ne_bytes(*bytes.get(at..)?.first_chunk()?))
}

pub(crate) fn ip_from(bytes: &[u8]) -> Option<IpAddr> {
    let v4 = <[u8; 4]>::try_from(bytes).map(IpAddr::from);
    v4.or_else(|_| <[u8; 16]>::try_from(bytes).map(IpAddr::from)).ok()
}

/// The address family and the bytes of an address.
pub(crate) fn encode_ip(ip: IpAddr) -> (u8, Vec<u8>) {
    match ip {
        IpAddr::V4(ip) => (libc::AF_INET as u8, ip.octets().into()),
        IpAddr::V6(ip) => (libc::AF_INET6 as u8, ip.octets().into()),
    }
}

/// The type, sequence number and payload of each message in a datagram.
fn messages(mut bytes: &[u8]) -> impl Iterator<Item = (u16, u32, &[u8])> {
    std::iter::from_fn(move || {
        let message = NetlinkBuffer::new_checked(bytes).ok()?;
        let len = message.length() as usize;
        let item = (message.message_type(), message.sequence_number(), bytes.get(16..len)?);
        bytes = bytes.get(len.next_multiple_of(4)..).unwrap_or_default();
        Some(item)
    })
}

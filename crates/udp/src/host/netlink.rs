//! Netlink requests and events.
//!
//! Callers pick out the attributes that they need and leave the rest unparsed, so that what a
//! newer kernel adds cannot make a whole message unreadable.

use std::{
    io,
    net::IpAddr,
    os::fd::{AsFd, BorrowedFd},
    sync::Arc,
    thread,
    time::Duration,
};

use netlink_packet_core::{
    NLM_F_DUMP, NLM_F_DUMP_INTR, NLM_F_REQUEST, NLMSG_DONE, NLMSG_ERROR, NetlinkBuffer,
    NlasIterator,
};
use netlink_sys::{Socket, SocketAddr, protocols::NETLINK_ROUTE};
use rustix::net::sockopt;

use super::policy::Reader;
use crate::sys::Query;

/// How often a dump is tried while its table keeps changing.
const DUMP_ATTEMPTS: usize = 20;
/// The most that one call of [`Netlink::events`] reads.
const MAX_EVENTS: usize = 4096;
/// The length of `nlmsghdr`.
pub(super) const MESSAGE_HEADER: usize = 16;
/// The length of `nlattr`. Attributes and messages are also padded to a multiple of this.
const ATTRIBUTE_HEADER: usize = 4;
const REPLY_TIMEOUT: Duration = Duration::from_secs(5);
/// Room for the events that come while the thread is busy.
const EVENT_BUFFER_BYTES: usize = 16 << 20;

pub(crate) struct Netlink {
    socket: Socket,
    sequence: u32,
    buffer: Vec<u8>,
    /// Sends the requests, if they need a capability that this thread may lack.
    reader: Option<Arc<Reader>>,
}

impl Netlink {
    /// Opens a socket in this thread's network namespace, and joins the multicast `groups`.
    pub(crate) fn open(protocol: isize, groups: &[u32]) -> io::Result<Self> {
        let mut socket = Socket::new(protocol)?;
        socket.bind_auto()?;
        socket.connect(&SocketAddr::new(0, 0))?;
        sockopt::set_socket_timeout(&socket, sockopt::Timeout::Recv, Some(REPLY_TIMEOUT))?;
        if !groups.is_empty() {
            _ = sockopt::set_socket_recv_buffer_size_force(&socket, EVENT_BUFFER_BYTES);
        }
        for &group in groups {
            socket.add_membership(group)?;
        }
        Ok(Self { socket, sequence: 0, buffer: Vec::with_capacity(64 << 10), reader: None })
    }

    /// Opens a socket for requests about devices, addresses and routes.
    pub(crate) fn route() -> io::Result<Self> {
        Self::open(NETLINK_ROUTE, &[])
    }

    /// Like [`route`](Self::route), but the kernel applies the filters in a dump's header.
    pub(super) fn strict_route() -> io::Result<Self> {
        let netlink = Self::route()?;
        netlink.socket.set_netlink_get_strict_chk(true)?;
        Ok(netlink)
    }

    /// Opens a socket for requests that need `CAP_NET_ADMIN`, which `reader` sends for us.
    pub(super) fn privileged(protocol: isize, reader: &Arc<Reader>) -> io::Result<Self> {
        Ok(Self { reader: Some(reader.clone()), ..Self::open(protocol, &[])? })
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

    /// Asks for all objects of a kind, and folds them into a `T`.
    ///
    /// A dump during which the table changed may lack objects that were there all along, so it
    /// starts again with a new `T`.
    pub(crate) fn dump<T: Default>(
        &mut self,
        kind: u16,
        header: &[u8],
        mut each: impl FnMut(&mut T, &[u8]),
    ) -> io::Result<T> {
        for attempt in 0..DUMP_ATTEMPTS {
            let mut objects = T::default();
            self.send(kind, NLM_F_DUMP, header, &[])?;
            let flags = self.read_reply(|payload| {
                each(&mut objects, payload);
                false
            })?;
            if flags & NLM_F_DUMP_INTR == 0 {
                return Ok(objects);
            }
            thread::sleep(Duration::from_millis(attempt as u64));
        }
        Err(io::Error::new(io::ErrorKind::Interrupted, "the table kept changing while it was read"))
    }

    /// Shows `each` the first `count` objects of a kind. The rest go with the socket.
    pub(super) fn dump_first(
        mut self,
        mut count: usize,
        kind: u16,
        header: &[u8],
        attributes: &[(u16, &[u8])],
        mut each: impl FnMut(&[u8]),
    ) -> io::Result<()> {
        self.send(kind, NLM_F_DUMP, header, attributes)?;
        let each = |payload: &[u8]| {
            each(payload);
            count = count.saturating_sub(1);
            count == 0
        };
        self.read_reply(each).map(drop)
    }

    /// Gives `each` the kind, the flags and the payload of a bounded number of waiting events.
    pub(crate) fn events(&mut self, mut each: impl FnMut(u16, u16, &[u8])) -> Events {
        let mut lost = false;
        for _ in 0..MAX_EVENTS {
            match self.receive(libc::MSG_DONTWAIT) {
                Ok(()) => {
                    for message in messages(&self.buffer) {
                        each(message.kind, message.flags, message.payload);
                    }
                }
                Err(error) if error.raw_os_error() == Some(libc::ENOBUFS) => lost = true,
                Err(_) => return Events { lost, more: false },
            }
        }
        Events { lost, more: true }
    }

    fn send(
        &mut self,
        kind: u16,
        flags: u16,
        header: &[u8],
        attributes: &[(u16, &[u8])],
    ) -> io::Result<()> {
        self.sequence = self.sequence.wrapping_add(1);
        let mut bytes = with_attributes(&[&[0; MESSAGE_HEADER], header].concat(), attributes);
        let len = bytes.len() as u32;
        let mut message = NetlinkBuffer::new(&mut bytes);
        message.set_length(len);
        message.set_message_type(kind);
        message.set_flags(NLM_F_REQUEST | flags);
        message.set_sequence_number(self.sequence);
        match &self.reader {
            Some(reader) => reader.ask(Query::Netlink(&bytes), self.socket.as_fd()).map(drop),
            None => self.socket.send(&bytes, 0).map(drop),
        }
    }

    /// Reads until `each` returns true or the reply ends, and returns the flags of its messages.
    fn read_reply(&mut self, mut each: impl FnMut(&[u8]) -> bool) -> io::Result<u16> {
        let mut all_flags = 0;
        loop {
            match self.receive(0) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                result => result?,
            }
            for Message { kind, flags, sequence, payload } in messages(&self.buffer) {
                // The reply to a request that timed out may still be in the socket.
                if sequence != self.sequence {
                    continue;
                }
                all_flags |= flags;
                if kind == NLMSG_DONE || kind == NLMSG_ERROR {
                    // Both kinds of message start with a negated error number, which is 0 on success.
                    return match u32_at(payload, 0).unwrap_or(0) as i32 {
                        0.. => Ok(all_flags),
                        code => Err(io::Error::from_raw_os_error(code.saturating_neg())),
                    };
                }
                if each(payload) {
                    return Ok(all_flags);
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

/// How a read of events has ended.
pub(crate) struct Events {
    /// The kernel had no room for some events, and has dropped them.
    pub(crate) lost: bool,
    /// More may be waiting.
    pub(crate) more: bool,
}

/// The attributes that follow a fixed header.
#[derive(Clone, Copy)]
pub(crate) struct Attributes<'a>(&'a [u8]);

impl<'a> Attributes<'a> {
    pub(crate) fn after(header_len: usize, payload: &'a [u8]) -> Self {
        Self(payload.get(header_len..).unwrap_or_default())
    }

    /// The type and the value of each attribute.
    pub(crate) fn iter(self) -> impl Iterator<Item = (u16, &'a [u8])> {
        NlasIterator::new(self.0).map_while(|attribute| {
            let attribute = attribute.ok()?;
            let kind = attribute.kind();
            let len = usize::from(attribute.length());
            Some((kind, attribute.into_inner().get(ATTRIBUTE_HEADER..len)?))
        })
    }

    pub(crate) fn bytes(self, kind: u16) -> Option<&'a [u8]> {
        self.iter().find_map(|(found, value)| (found == kind).then_some(value))
    }

    pub(super) fn nested(self, kind: u16) -> Self {
        Self(self.bytes(kind).unwrap_or_default())
    }

    pub(crate) fn u16(self, kind: u16) -> Option<u16> {
        u16_at(self.bytes(kind)?, 0)
    }

    pub(crate) fn u32(self, kind: u16) -> Option<u32> {
        u32_at(self.bytes(kind)?, 0)
    }

    /// Netfilter's integers are in network byte order.
    pub(super) fn be32(self, kind: u16) -> Option<u32> {
        self.u32(kind).map(u32::from_be)
    }

    pub(crate) fn ip(self, kind: u16) -> Option<IpAddr> {
        ip_from(self.bytes(kind)?)
    }

    pub(crate) fn text(self, kind: u16) -> Option<String> {
        let bytes = self.bytes(kind)?.split(|&byte| byte == 0).next()?;
        Some(String::from_utf8_lossy(bytes).into_owned())
    }
}

/// `rtmsg`, with which every message about a route begins.
#[derive(Clone, Copy, Default)]
pub(super) struct RouteHeader {
    pub(super) family: u8,
    pub(super) destination_len: u8,
    pub(super) source_len: u8,
    pub(super) tos: u8,
    pub(super) table: u8,
    /// Who added the route, as one of the `RTPROT_` values.
    pub(super) protocol: u8,
    pub(super) scope: u8,
    /// One of the `RTN_` values.
    pub(super) kind: u8,
    pub(super) flags: u32,
}

impl RouteHeader {
    pub(super) const LEN: usize = 12;

    pub(super) fn parse(payload: &[u8]) -> Option<Self> {
        let (fields, rest) = payload.split_first_chunk()?;
        let [family, destination_len, source_len, tos, table, protocol, scope, kind] = *fields;
        let flags = u32_at(rest, 0)?;
        Some(Self { family, destination_len, source_len, tos, table, protocol, scope, kind, flags })
    }

    pub(super) fn to_bytes(self) -> Vec<u8> {
        let Self { family, destination_len, source_len, tos, table, protocol, scope, kind, flags } =
            self;
        let fields = [family, destination_len, source_len, tos, table, protocol, scope, kind];
        [&fields[..], &flags.to_ne_bytes()].concat()
    }
}

/// A fixed header, followed by these attributes.
pub(super) fn with_attributes(header: &[u8], attributes: &[(u16, &[u8])]) -> Vec<u8> {
    let mut bytes = header.to_vec();
    for (kind, value) in attributes {
        bytes.extend(((ATTRIBUTE_HEADER + value.len()) as u16).to_ne_bytes());
        bytes.extend(kind.to_ne_bytes());
        bytes.extend(*value);
        bytes.resize(bytes.len().next_multiple_of(ATTRIBUTE_HEADER), 0);
    }
    bytes
}

pub(super) fn u16_at(bytes: &[u8], at: usize) -> Option<u16> {
    Some(u16::from_ne_bytes(*bytes.get(at..)?.first_chunk()?))
}

pub(super) fn u32_at(bytes: &[u8], at: usize) -> Option<u32> {
    Some(u32::from_ne_bytes(*bytes.get(at..)?.first_chunk()?))
}

pub(super) fn ip_from(bytes: &[u8]) -> Option<IpAddr> {
    let v4 = <[u8; 4]>::try_from(bytes).map(IpAddr::from);
    v4.or_else(|_| <[u8; 16]>::try_from(bytes).map(IpAddr::from)).ok()
}

/// The address family and the bytes of an address.
pub(super) fn encode_ip(ip: IpAddr) -> (u8, Vec<u8>) {
    match ip {
        IpAddr::V4(ip) => (libc::AF_INET as u8, ip.octets().into()),
        IpAddr::V6(ip) => (libc::AF_INET6 as u8, ip.octets().into()),
    }
}

pub(super) struct Message<'a> {
    pub(super) kind: u16,
    pub(super) flags: u16,
    sequence: u32,
    pub(super) payload: &'a [u8],
}

pub(super) fn messages(mut bytes: &[u8]) -> impl Iterator<Item = Message<'_>> {
    std::iter::from_fn(move || {
        let header = NetlinkBuffer::new_checked(bytes).ok()?;
        let len = header.length() as usize;
        let message = Message {
            kind: header.message_type(),
            flags: header.flags(),
            sequence: header.sequence_number(),
            payload: bytes.get(MESSAGE_HEADER..len)?,
        };
        bytes = bytes.get(len.next_multiple_of(4)..).unwrap_or_default();
        Some(message)
    })
}

#[cfg(test)]
mod tests {
    use qxdp_lab::Host;

    use super::*;

    #[test]
    fn messages_and_attributes_are_read_up_to_the_first_that_is_cut_short() {
        let attribute =
            |len: u16, kind: u16| [len.to_ne_bytes(), kind.to_ne_bytes(), [7; 2], [7; 2]];
        let payload = [attribute(5, 1), attribute(8, 2), attribute(9, 3)].concat().concat();
        let header = |len: u32| [&len.to_ne_bytes()[..], &24u16.to_ne_bytes(), &[0; 10]].concat();
        for last in [0, 15, 41, u32::MAX] {
            let bytes = [header(40), payload.clone(), header(last), payload.clone()].concat();
            let [message] = &messages(&bytes).collect::<Vec<_>>()[..] else { panic!("{last}") };
            let found: Vec<_> = Attributes::after(0, message.payload).iter().collect();
            assert_eq!((message.kind, found), (24, vec![(1, &[7][..]), (2, &[7; 4])]));
        }
        assert_eq!(Attributes::after(0, &payload).u32(1), None, "it is too short for one");
        assert_eq!(Attributes::after(99, &payload).iter().count(), 0);
    }

    #[test]
    #[ignore = "needs root"]
    fn a_dump_that_a_change_interrupts_starts_again() {
        let host = Host::new().unwrap();
        let add = "for n in $(seq 2000); do echo address add 198.18.$((n / 250)).$((n % 250)) dev lo; done";
        host.run(&format!("{add} | ip -batch -"));
        let mut netlink = host.within(Netlink::route).unwrap();

        // The kernel goes on from a position, so removing what it has sent makes it skip others.
        let mut changed = false;
        let header = [libc::AF_INET as u8, 0, 0, 0, 0, 0, 0, 0];
        let listed = netlink.dump(libc::RTM_GETADDR, &header, |all: &mut Vec<IpAddr>, payload| {
            if !std::mem::replace(&mut changed, true) {
                host.run("ip address flush dev lo to 198.18.0.0/24");
            }
            all.extend(Attributes::after(header.len(), payload).ip(libc::IFA_LOCAL));
        });
        let mut listed: Vec<_> = listed.unwrap().iter().map(|ip| format!("{ip}")).collect();
        let present = host.run("ip -4 -o address show | tr / ' ' | awk '{ print $4 }'");
        let mut present: Vec<_> = present.lines().collect();
        listed.sort();
        present.sort();
        assert!(listed == present, "{} listed, {} present", listed.len(), present.len());
    }
}

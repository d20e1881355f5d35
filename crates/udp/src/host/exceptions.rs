//! The peers for which the kernel may have a path MTU or a redirect of their own.
//!
//! The kernel announces neither, so this watches the ICMP messages that cause them. Such a peer is
//! then looked up on its own, and the kernel decides whether to believe the message.

use std::{
    collections::{HashMap, VecDeque},
    io::{self, Read},
    net::{IpAddr, Ipv6Addr},
    os::fd::{AsFd, BorrowedFd},
};

use qxdp_engine::{Nanos, SECOND, widen};
use socket2::{Domain, Protocol, SockFilter, Socket, Type};

use super::netlink::{Attributes, Netlink, RouteHeader};

/// Past this many peers, the oldest is forgotten. Its next large packet then draws a new ICMP message.
const MAX_PEERS: usize = 16_384;
/// The kernel keeps a path MTU for ten minutes by default.
const LIFETIME: Nanos = 15 * 60 * SECOND;
/// Messages read from each socket before other work goes on.
const MESSAGES_PER_TURN: usize = 256;
/// Enough of a message for the header of the packet that it quotes.
const SNAPSHOT_BYTES: usize = 128;

const UNREACHABLE: u8 = 3;
const FRAGMENTATION_NEEDED: u8 = 4;
const REDIRECT: u8 = 5;
const PACKET_TOO_BIG: u8 = 2;
const REDIRECT_V6: u8 = 137;
// Where each message has the destination. The first two quote an IP header behind their own 8 bytes.
const QUOTED_V4_DESTINATION_AT: usize = 8 + 16;
const QUOTED_V6_DESTINATION_AT: usize = 8 + 24;
const REDIRECT_V6_DESTINATION_AT: usize = 24;

pub(crate) struct Exceptions {
    v4: Socket,
    /// `None` if the kernel has no IPv6.
    v6: Option<Socket>,
    peers: Peers,
}

impl Exceptions {
    /// Starts to watch, and takes in the exceptions that the kernel already has.
    pub(crate) fn open(now: Nanos) -> io::Result<Self> {
        let v6 = match listen(Domain::IPV6, Protocol::ICMPV6, [PACKET_TOO_BIG, 0], REDIRECT_V6) {
            Err(error) if error.raw_os_error() == Some(libc::EAFNOSUPPORT) => None,
            socket => Some(socket?),
        };
        let v4 =
            listen(Domain::IPV4, Protocol::ICMPV4, [UNREACHABLE, FRAGMENTATION_NEEDED], REDIRECT)?;
        let mut peers = Peers::default();
        for family in [libc::AF_INET, libc::AF_INET6] {
            let header = RouteHeader {
                family: family as u8,
                flags: libc::RTM_F_CLONED,
                ..RouteHeader::default()
            };
            // IPv4 lists an exception once for each route that shares its next hop.
            let netlink = Netlink::strict_route()?;
            netlink.dump_first(
                4 * MAX_PEERS,
                libc::RTM_GETROUTE,
                &header.to_bytes(),
                &[],
                |route| {
                    if let Some(peer) = Attributes::after(RouteHeader::LEN, route).ip(libc::RTA_DST)
                    {
                        peers.add(peer, now);
                    }
                },
            )?;
        }
        Ok(Self { v4, v6, peers })
    }

    pub(crate) fn sockets(&self) -> [Option<BorrowedFd<'_>>; 2] {
        [Some(self.v4.as_fd()), self.v6.as_ref().map(AsFd::as_fd)]
    }

    /// Reads waiting messages. Returns, in order, the peers that they name (true) or that have expired.
    pub(crate) fn update(&mut self, now: Nanos) -> Vec<(Ipv6Addr, bool)> {
        let mut buffer = [0; SNAPSHOT_BYTES];
        for (socket, ipv4) in [(Some(&self.v4), true), (self.v6.as_ref(), false)] {
            for _ in 0..MESSAGES_PER_TURN {
                let Some(Ok(len)) = socket.map(|mut socket| socket.read(&mut buffer)) else {
                    break;
                };
                if let Some(peer) = peer_of(&buffer[..len], ipv4) {
                    self.peers.add(peer, now);
                }
            }
        }
        self.peers.expire(now);
        std::mem::take(&mut self.peers.changes)
    }
}

/// The destination that a message is about. Only an IPv4 message comes with its IP header.
pub(super) fn peer_of(packet: &[u8], ipv4: bool) -> Option<IpAddr> {
    let ip_header_len = if ipv4 { 4 * usize::from(packet.first()? & 0xf) } else { 0 };
    let message = packet.get(ip_header_len..)?;
    let v6_at = |at| Some(IpAddr::from(*message.get(at..)?.first_chunk::<16>()?));
    match (ipv4, *message.first_chunk()?) {
        (true, [UNREACHABLE, FRAGMENTATION_NEEDED] | [REDIRECT, _]) => {
            Some(IpAddr::from(*message.get(QUOTED_V4_DESTINATION_AT..)?.first_chunk::<4>()?))
        }
        (false, [PACKET_TOO_BIG, _]) => v6_at(QUOTED_V6_DESTINATION_AT),
        (false, [REDIRECT_V6, _]) => v6_at(REDIRECT_V6_DESTINATION_AT),
        _ => None,
    }
}

/// A raw socket whose classic BPF filter lets only two messages wake us: one type with its code,
/// and one type with any.
fn listen(
    domain: Domain,
    protocol: Protocol,
    too_big: [u8; 2],
    redirect: u8,
) -> io::Result<Socket> {
    use libc::{
        BPF_B, BPF_H, BPF_IMM, BPF_IND, BPF_JEQ, BPF_JMP, BPF_LD, BPF_LDX, BPF_MSH, BPF_RET,
    };

    let step = |code: u32, jump, value| SockFilter::new(code as u16, jump, 0, value);
    let socket = Socket::new(domain, Type::RAW.nonblocking(), Some(protocol))?;
    // The index register gets the offset of the ICMP header, which for IPv4 follows the IP header.
    let start = if domain == Domain::IPV4 { BPF_B | BPF_MSH } else { BPF_IMM };
    socket.attach_filter(&[
        step(BPF_LDX | start, 0, 0),
        step(BPF_LD | BPF_H | BPF_IND, 0, 0),
        step(BPF_JMP | BPF_JEQ, 3, u16::from_be_bytes(too_big).into()),
        step(BPF_LD | BPF_B | BPF_IND, 0, 0),
        step(BPF_JMP | BPF_JEQ, 1, redirect.into()),
        step(BPF_RET, 0, 0),
        step(BPF_RET, 0, SNAPSHOT_BYTES as u32),
    ])?;
    Ok(socket)
}

#[derive(Default)]
struct Peers {
    /// When an ICMP message last named each peer.
    heard: HashMap<Ipv6Addr, Nanos>,
    /// Each peer once, with the time that it was put here.
    queue: VecDeque<(Ipv6Addr, Nanos)>,
    changes: Vec<(Ipv6Addr, bool)>,
}

impl Peers {
    fn add(&mut self, peer: IpAddr, now: Nanos) {
        let peer = widen(peer);
        if self.heard.insert(peer, now).is_none() {
            self.queue.push_back((peer, now));
        }
        // A further message may lower the MTU again.
        if self.changes.last() != Some(&(peer, true)) {
            self.changes.push((peer, true));
        }
        if self.queue.len() > MAX_PEERS
            && let Some((oldest, _)) = self.queue.pop_front()
        {
            self.remove(oldest);
        }
    }

    fn expire(&mut self, now: Nanos) {
        while self.queue.front().is_some_and(|(_, at)| now >= *at + LIFETIME)
            && let Some((peer, at)) = self.queue.pop_front()
        {
            // A peer that has been named again since it was queued goes to the back.
            match self.heard.get(&peer) {
                Some(&heard) if heard > at => self.queue.push_back((peer, heard)),
                _ => self.remove(peer),
            }
        }
    }

    fn remove(&mut self, peer: Ipv6Addr) {
        self.heard.remove(&peer);
        self.changes.push((peer, false));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_messages_that_change_a_route_name_a_peer() {
        let v4 = |kind, code| [&[0x46; 24][..], &[kind, code], &[0; 22], &[192, 0, 2, 9]].concat();
        assert_eq!(peer_of(&v4(3, 4), true), "192.0.2.9".parse().ok());
        assert_eq!(peer_of(&v4(5, 1), true), "192.0.2.9".parse().ok());
        assert_eq!(peer_of(&v4(3, 3), true), None, "port unreachable");
        assert_eq!(peer_of(&v4(3, 4)[..51], true), None, "cut short");

        let peer: Ipv6Addr = "2001:db8::9".parse().unwrap();
        let v6 = |kind, at: usize| [&[kind][..], &vec![0; at - 1], &peer.octets()].concat();
        assert_eq!(peer_of(&v6(2, 32), false), Some(peer.into()));
        assert_eq!(peer_of(&v6(137, 24), false), Some(peer.into()));
        assert_eq!(peer_of(&v6(1, 32), false), None);
    }

    #[test]
    fn peers_are_bounded_and_last_until_their_latest_message_is_old() {
        let mut peers = Peers::default();
        let address = |n: u128| Ipv6Addr::from(n).into();
        for n in 0..2 * MAX_PEERS as u128 {
            peers.add(address(n), 0);
        }
        assert_eq!(peers.heard.len(), MAX_PEERS);
        peers.add(address(20_000), SECOND);
        peers.expire(LIFETIME);
        assert_eq!(peers.heard.len(), 1);
        peers.expire(LIFETIME + SECOND);
        let latest: HashMap<_, _> = peers.changes.iter().copied().collect();
        assert!(peers.heard.is_empty() && latest.values().all(|&is_present| !is_present));
    }
}

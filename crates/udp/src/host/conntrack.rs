//! The UDP flows that this host's kernel translates, mirrored from conntrack.
//!
//! We never translate a packet, so a flow that NAT changes must stay in the kernel. The rules only
//! show that a port's flows *could* be translated, and conntrack shows which are. With this mirror,
//! the other flows of such a port can still take the rings.
//!
//! An entry has two tuples: the original one, and the one that replies will have. A datagram that a
//! socket sends is translated if its addresses match either. A datagram that arrives is translated
//! if its destination is a [target](NatTargets).
//!
//! The mirror keeps only keyed hashes, to bound its memory. A collision, which a peer cannot aim
//! for, leaves one more flow in the kernel.

use std::{
    collections::{HashMap, HashSet, hash_map::Entry},
    hash::{BuildHasher, RandomState},
    io,
    net::SocketAddr,
    os::fd::{AsFd, BorrowedFd},
    sync::Arc,
};

use netlink_sys::protocols::NETLINK_NETFILTER;
use socket2::{SockFilter, SockRef};

use super::{
    net_setting,
    netlink::{Attributes, MESSAGE_HEADER, Netlink, with_attributes},
    policy::Reader,
};

// The names are those of `linux/netfilter/nfnetlink_conntrack.h`.
const NFNLGRP_CONNTRACK_NEW: u32 = 1;
const NFNLGRP_CONNTRACK_DESTROY: u32 = 3;
const SUBSYSTEM: u16 = 1 << 8;
const CT_NEW: u16 = SUBSYSTEM;
const CT_GET: u16 = SUBSYSTEM | 1;
const CT_GET_STATS: u16 = SUBSYSTEM | 5;
const CTA_TUPLE_ORIG: u16 = 1;
const CTA_TUPLE_REPLY: u16 = 2;
const CTA_STATUS: u16 = 3;
const CTA_STATUS_MASK: u16 = 26;
const CTA_TUPLE_IP: u16 = 1;
const CTA_TUPLE_PROTO: u16 = 2;
const CTA_IP_V4_SRC: u16 = 1;
const CTA_IP_V4_DST: u16 = 2;
const CTA_IP_V6_SRC: u16 = 3;
const CTA_IP_V6_DST: u16 = 4;
const CTA_PROTO_NUM: u16 = 1;
const CTA_PROTO_SRC_PORT: u16 = 2;
const CTA_PROTO_DST_PORT: u16 = 3;
const IPS_SRC_NAT: u32 = 1 << 4;
const IPS_DST_NAT: u32 = 1 << 5;

/// The length of `nfgenmsg`.
const HEADER: usize = 4;
/// Each flow takes two tuples. This many take 18 MiB, and their sources and targets up to 68 more.
const MAX_TUPLES: usize = 1 << 20;
/// The batches of events that are read before other work goes on.
const MAX_BATCHES: usize = 16;

pub(crate) struct Translations {
    /// `None` if the kernel has no conntrack to subscribe to.
    events: Option<Netlink>,
    reader: Arc<Reader>,
    flows: Flows,
    /// No event has been missed since the last dump, and every flow has found room.
    is_complete: bool,
}

/// What a read of events has brought.
#[derive(Default)]
pub(crate) struct NatChanges {
    /// The source of each new tuple, and whether no other tuple had that source before.
    pub(crate) sources: HashMap<SocketAddr, bool>,
    /// The target of each flow that has begun (true) or ended, in order, for [`AddressCounts::count`].
    pub(crate) targets: Vec<(SocketAddr, bool)>,
}

/// The destinations that the kernel rewrites on arrival, each with the number of its flows.
///
/// Masquerading can give another program's flow the port of one of our sockets, and the replies to
/// that flow are then not ours. This table is apart from [`Translations`], since `bind` needs it.
pub(crate) type NatTargets = AddressCounts;

impl Translations {
    /// Subscribes even if no rule translates yet, since subscribing needs a capability.
    ///
    /// The table is dumped only if a rule `may_translate`.
    pub(crate) fn open(reader: &Arc<Reader>, may_translate: bool) -> (Self, NatTargets) {
        let events =
            subscribe().inspect_err(|error| tracing::debug!(%error, "cannot follow conntrack"));
        let mut translations = Self {
            is_complete: events.is_ok() && events_are_on(),
            events: events.ok(),
            reader: reader.clone(),
            flows: Flows::default(),
        };
        let mut targets = NatTargets::default();
        if may_translate && translations.is_complete {
            match translations.dump() {
                Ok(dumped) => targets = dumped,
                Err(error) => tracing::debug!(%error, "cannot read conntrack's table"),
            }
        }
        (translations, targets)
    }

    pub(crate) fn is_complete(&self) -> bool {
        self.is_complete
    }

    /// The socket to wait on. Events are of no use while the mirror needs a dump.
    pub(crate) fn source(&self) -> Option<BorrowedFd<'_>> {
        self.events.as_ref().filter(|_| self.is_complete).map(AsFd::as_fd)
    }

    /// Whether the kernel changes a datagram that a socket sends from `local` to `peer`.
    pub(crate) fn contains(&self, local: SocketAddr, peer: SocketAddr) -> bool {
        self.flows.tuples.contains(&self.flows.hasher.hash_one((local, peer)))
    }

    /// Whether the kernel changes any flow that a socket sends from `local`.
    pub(crate) fn has_source(&self, local: SocketAddr) -> bool {
        self.flows.sources.contains(local)
    }

    /// Reads waiting events into `changes`, and returns whether none is left.
    pub(crate) fn update(&mut self, changes: &mut NatChanges) -> bool {
        for _ in 0..MAX_BATCHES {
            let Some(events) = self.events.as_mut().filter(|_| self.is_complete) else {
                return true;
            };
            let read = events.events(|kind, _, entry| self.flows.apply(kind, entry, changes));
            self.is_complete = !read.lost && !self.flows.is_full();
            if !read.more {
                return true;
            }
        }
        false
    }

    /// Looks at conntrack's setting, and returns whether a dump would make the mirror complete.
    pub(crate) fn needs_dump(&mut self) -> bool {
        // A flow that begins while events are off is never announced.
        if !events_are_on() {
            self.is_complete = false;
            return false;
        }
        !self.is_complete && self.events.is_some()
    }

    /// Replaces the mirror with conntrack's table, and returns the targets of its flows.
    pub(crate) fn dump(&mut self) -> io::Result<NatTargets> {
        self.is_complete = false;
        // The queued events are older than the dump. Those that come during it are read afterwards,
        // and do no harm, since adding or removing a tuple twice changes nothing.
        let events = self.events.as_mut().ok_or(io::ErrorKind::Unsupported)?;
        if (0..MAX_BATCHES).all(|_| events.events(|_, _, _| {}).more) {
            return Err(io::Error::other("events come faster than they can be read"));
        }

        let mut requests = Netlink::privileged(NETLINK_NETFILTER, &self.reader)?;
        let mut flows = Flows::default();
        let mut targets = NatTargets::default();
        // The kernel's filter needs all of a mask's bits, so each kind of NAT takes a dump.
        for status in [IPS_SRC_NAT, IPS_DST_NAT].map(u32::to_be_bytes) {
            let filter = [(CTA_STATUS, &status[..]), (CTA_STATUS_MASK, &status[..])];
            requests.dump(
                CT_GET,
                &with_attributes(&[0; HEADER], &filter),
                |(): &mut (), entry| {
                    let mut changes = NatChanges::default();
                    flows.apply(CT_NEW, entry, &mut changes);
                    for (target, is_added) in changes.targets {
                        targets.count(target, is_added);
                    }
                },
            )?;
        }
        if flows.is_full() {
            return Err(io::ErrorKind::OutOfMemory.into());
        }
        self.flows = flows;
        self.is_complete = true;
        Ok(targets)
    }
}

#[derive(Default)]
struct Flows {
    /// The hash of each tuple's source and destination.
    tuples: HashSet<u64>,
    sources: AddressCounts,
    hasher: RandomState,
}

impl Flows {
    fn is_full(&self) -> bool {
        self.tuples.len() >= MAX_TUPLES
    }

    fn apply(&mut self, kind: u16, entry: &[u8], changes: &mut NatChanges) {
        let entry = Attributes::after(HEADER, entry);
        let status = entry.be32(CTA_STATUS).unwrap_or(0);
        if status & (IPS_SRC_NAT | IPS_DST_NAT) == 0 {
            return;
        }
        let is_added = kind == CT_NEW;
        // DNAT rewrites the destination of the original packets, and SNAT that of the replies.
        for (direction, rewrites_destination) in
            [(CTA_TUPLE_ORIG, IPS_DST_NAT), (CTA_TUPLE_REPLY, IPS_SRC_NAT)]
        {
            let Some((source, destination)) = udp_tuple(entry.nested(direction)) else {
                continue;
            };
            let hash = self.hasher.hash_one((source, destination));
            let is_news = if is_added {
                !self.is_full() && self.tuples.insert(hash)
            } else {
                self.tuples.remove(&hash)
            };
            if !is_news {
                continue;
            }
            let is_first = self.sources.count(source, is_added);
            if is_added {
                *changes.sources.entry(source).or_default() |= is_first;
            }
            if status & rewrites_destination != 0 {
                changes.targets.push((destination, is_added));
            }
        }
    }
}

/// A number of flows for each address, by the address's keyed hash.
#[derive(Default)]
pub(crate) struct AddressCounts {
    counts: HashMap<u64, u32>,
    hasher: RandomState,
}

impl AddressCounts {
    pub(super) fn contains(&self, address: SocketAddr) -> bool {
        self.counts.contains_key(&self.hasher.hash_one(address))
    }

    /// Counts a flow in or out, and returns whether it was the address's first or last.
    pub(crate) fn count(&mut self, address: SocketAddr, is_added: bool) -> bool {
        let entry = self.counts.entry(self.hasher.hash_one(address));
        if is_added {
            let count = entry.or_insert(0);
            *count += 1;
            return *count == 1;
        }
        let Entry::Occupied(mut entry) = entry else {
            return false;
        };
        *entry.get_mut() -= 1;
        let is_last = *entry.get() == 0;
        if is_last {
            entry.remove();
        }
        is_last
    }
}

fn subscribe() -> io::Result<Netlink> {
    let groups = [NFNLGRP_CONNTRACK_NEW, NFNLGRP_CONNTRACK_DESTROY];
    let events = Netlink::open(NETLINK_NETFILTER, &groups)?;
    SockRef::from(&events).attach_filter(&translated_udp_only())?;
    // Joining succeeds even on a kernel that will never send anything, but a request does not.
    Netlink::open(NETLINK_NETFILTER, &[])?.get(CT_GET_STATS, &[0; HEADER], &[])?;
    Ok(events)
}

fn events_are_on() -> bool {
    net_setting("netfilter/nf_conntrack_events") != Some(0)
}

/// The source and the destination of a tuple, if it is one of UDP.
fn udp_tuple(tuple: Attributes<'_>) -> Option<(SocketAddr, SocketAddr)> {
    let ips = tuple.nested(CTA_TUPLE_IP);
    let protocol = tuple.nested(CTA_TUPLE_PROTO);
    if protocol.bytes(CTA_PROTO_NUM)? != [libc::IPPROTO_UDP as u8] {
        return None;
    }
    let address = |v4, v6, port| {
        let ip = ips.ip(v4).or_else(|| ips.ip(v6))?;
        Some(SocketAddr::new(ip, u16::from_be(protocol.u16(port)?)))
    };
    let source = address(CTA_IP_V4_SRC, CTA_IP_V6_SRC, CTA_PROTO_SRC_PORT)?;
    let destination = address(CTA_IP_V4_DST, CTA_IP_V6_DST, CTA_PROTO_DST_PORT)?;
    Some((source, destination))
}

/// A classic BPF program, so that a busy host's other flows never wake us or fill our buffer.
fn translated_udp_only() -> Vec<SockFilter> {
    use libc::{
        BPF_ABS, BPF_B, BPF_IMM, BPF_IND, BPF_JEQ, BPF_JMP, BPF_JSET, BPF_LD, BPF_LDX, BPF_MISC,
        BPF_RET, BPF_TAX,
    };

    let step = |code: u32, value| SockFilter::new(code as u16, 0, 0, value);
    let start = || step(BPF_LD | BPF_IMM, (MESSAGE_HEADER + HEADER) as u32);
    // Each of these leaves the attribute's offset in the accumulator.
    let search = |how: i32, attribute: u16| {
        [
            step(BPF_LDX | BPF_IMM, attribute.into()),
            step(BPF_LD | BPF_ABS, (libc::SKF_AD_OFF + how) as u32),
        ]
    };
    let value = |size| [step(BPF_MISC | BPF_TAX, 0), step(BPF_LD | BPF_IND | size, 4)];
    let drop_unless =
        |test, value| [SockFilter::new((BPF_JMP | test) as u16, 1, 0, value), step(BPF_RET, 0)];

    let mut program = vec![start()];
    program.extend(search(libc::SKF_AD_NLATTR, CTA_STATUS));
    program.extend(value(libc::BPF_W));
    program.extend(drop_unless(BPF_JSET, IPS_SRC_NAT | IPS_DST_NAT));
    program.push(start());
    program.extend(search(libc::SKF_AD_NLATTR, CTA_TUPLE_ORIG));
    program.extend(search(libc::SKF_AD_NLATTR_NEST, CTA_TUPLE_PROTO));
    program.extend(search(libc::SKF_AD_NLATTR_NEST, CTA_PROTO_NUM));
    program.extend(value(BPF_B));
    program.extend(drop_unless(BPF_JEQ, libc::IPPROTO_UDP as u32));
    program.push(step(BPF_RET, u32::MAX));
    program
}

#[cfg(test)]
mod tests {
    use std::net::UdpSocket;

    use qxdp_lab::Host;
    use rustix::net::sockopt;

    use super::*;

    #[test]
    #[ignore = "needs root"]
    fn a_mirror_that_has_lost_events_is_complete_again_after_a_dump() {
        let host = Host::new().unwrap();
        host.run(
            "nft 'table ip nat { chain out { type nat hook output priority 0; \
             udp dport 1000-2000 dnat to 127.0.0.2; }; }'",
        );
        host.within(|| {
            let reader = Arc::new(Reader::start_helper().unwrap());
            let (mut translations, _) = Translations::open(&reader, true);
            sockopt::set_socket_recv_buffer_size(translations.source().unwrap(), 0).unwrap();
            let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
            let local = socket.local_addr().unwrap();
            let peer = |port| SocketAddr::from(([127, 0, 0, 3], port));
            for port in 1000..1200 {
                socket.send_to(b"x", peer(port)).unwrap();
            }
            translations.update(&mut NatChanges::default());
            assert!(!translations.is_complete() && translations.needs_dump());

            let targets = translations.dump().unwrap();
            for port in 1000..1200 {
                assert!(translations.contains(local, peer(port)) && targets.contains(peer(port)));
            }
            socket.send_to(b"x", peer(2000)).unwrap();
            translations.update(&mut NatChanges::default());
            assert!(translations.is_complete() && translations.contains(local, peer(2000)));
        });
    }
}

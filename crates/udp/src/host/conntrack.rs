//! The UDP flows that this host's kernel translates, mirrored from conntrack.

use std::{
    collections::{HashMap, HashSet, hash_map::Entry},
    fs,
    hash::{BuildHasher, RandomState},
    io,
    net::SocketAddr,
    os::fd::{AsFd, BorrowedFd},
};

use netlink_sys::protocols::NETLINK_NETFILTER;
use socket2::{SockFilter, SockRef};

use crate::host::netlink::{Attributes, MAX_EVENTS, Netlink};

const GROUP_NEW: u32 = 1;
const GROUP_DESTROY: u32 = 3;
const SUBSYSTEM: u16 = 1 << 8;
const NEW: u16 = SUBSYSTEM;
const GET: u16 = SUBSYSTEM | 1;
const GET_STATS: u16 = SUBSYSTEM | 5;

/// The length of `nfgenmsg`.
const HEADER: usize = 4;
const ORIGINAL: u16 = 1;
const REPLY: u16 = 2;
const STATUS: u16 = 3;
const STATUS_MASK: u16 = 26;
const TUPLE_IP: u16 = 1;
const TUPLE_PROTOCOL: u16 = 2;
const PROTOCOL_NUMBER: u16 = 1;
const SOURCE_NAT: u32 = 1 << 4;
const DESTINATION_NAT: u32 = 1 << 5;

/// Each flow takes two, one for each direction. So many take 18 MiB, and their sources and
/// targets up to 68 more.
const MAX_TUPLES: usize = 1 << 20;
/// Turns of [`MAX_EVENTS`] before other work goes on.
const MAX_TURNS: usize = 16;

/// The destinations that the kernel rewrites on arrival, each with the number of its flows.
///
/// Masquerading can give another program's flow the port of one of our sockets.
#[derive(Default)]
pub(crate) struct Targets {
    flows: HashMap<u64, u32>,
    hasher: RandomState,
    /// The ports of those that have come or gone.
    pub(crate) changed: HashSet<u16>,
}

impl Targets {
    pub(super) fn contains(&self, destination: SocketAddr) -> bool {
        self.flows.contains_key(&self.hasher.hash_one(destination))
    }

    fn count(&mut self, destination: SocketAddr, added: bool) {
        if count(&mut self.flows, self.hasher.hash_one(destination), added) {
            self.changed.insert(destination.port());
        }
    }
}

/// Counts a flow in or out, and says whether it was the first or the last under this key.
fn count(flows: &mut HashMap<u64, u32>, key: u64, added: bool) -> bool {
    match (flows.entry(key), added) {
        (Entry::Vacant(entry), true) => *entry.insert(1) == 1,
        (Entry::Occupied(entry), false) if *entry.get() == 1 => entry.remove() == 1,
        (Entry::Occupied(mut entry), _) => {
            *entry.get_mut() = if added { entry.get() + 1 } else { entry.get() - 1 };
            false
        }
        (Entry::Vacant(_), false) => false,
    }
}

pub(crate) struct Translations {
    /// `None` if some flows may have been missed.
    events: Option<Netlink>,
    /// Keyed hashes of each direction's source and destination.
    tuples: HashSet<u64>,
    /// The number of those from each source, by its keyed hash.
    sources: HashMap<u64, u32>,
    hasher: RandomState,
}

impl Translations {
    /// Subscribes even if no rule translates yet, since that needs a capability.
    pub(crate) fn open(may_translate: bool, targets: &mut Targets) -> Self {
        let mut this = Self {
            events: None,
            tuples: HashSet::new(),
            sources: HashMap::new(),
            hasher: RandomState::new(),
        };
        if let Err(error) = this.subscribe(may_translate, targets) {
            tracing::debug!(%error, "cannot follow conntrack");
            this.events = None;
        }
        this.check_setting();
        this
    }

    pub(crate) fn is_complete(&self) -> bool {
        self.events.is_some()
    }

    pub(crate) fn events(&self) -> Option<BorrowedFd<'_>> {
        self.events.as_ref().map(AsFd::as_fd)
    }

    /// Whether the kernel changes a datagram that a socket sends from `local` to `peer`.
    pub(crate) fn contains(&self, local: SocketAddr, peer: SocketAddr) -> bool {
        !self.tuples.is_empty() && self.tuples.contains(&self.hasher.hash_one((local, peer)))
    }

    /// Whether the kernel changes any flow that a socket sends from `local`.
    pub(crate) fn has_source(&self, local: SocketAddr) -> bool {
        self.sources.contains_key(&self.hasher.hash_one(local))
    }

    /// Reads waiting events, and says whether it read all.
    ///
    /// `added` gets the source of each new flow, and whether it is the only one from there.
    pub(crate) fn update(
        &mut self,
        targets: &mut Targets,
        mut added: impl FnMut(SocketAddr, bool),
    ) -> bool {
        for _ in 0..MAX_TURNS {
            let Some(mut events) = self.events.take() else {
                return true;
            };
            let mut count = 0;
            let lost = events.events(|kind, entry| {
                count += 1;
                self.apply(kind, entry, targets, &mut added);
            });
            self.events = Some(events).filter(|_| !lost && self.tuples.len() < MAX_TUPLES);
            if count < MAX_EVENTS {
                return true;
            }
        }
        false
    }

    /// A flow that begins while events are off is never announced.
    pub(crate) fn check_setting(&mut self) {
        let setting = fs::read_to_string("/proc/sys/net/netfilter/nf_conntrack_events");
        self.events.take_if(|_| setting.is_ok_and(|setting| setting.trim() == "0"));
    }

    fn subscribe(&mut self, read_table: bool, targets: &mut Targets) -> io::Result<()> {
        let events = Netlink::open(NETLINK_NETFILTER, &[GROUP_NEW, GROUP_DESTROY])?;
        SockRef::from(&events).attach_filter(&translated_udp_only())?;
        self.events = Some(events);
        // Joining succeeds even on a kernel that will never send anything.
        let mut requests = Netlink::open(NETLINK_NETFILTER, &[])?;
        requests.get(GET_STATS, &[0; HEADER], &[])?;
        for status in [SOURCE_NAT, DESTINATION_NAT].into_iter().filter(|_| read_table) {
            let attribute = |kind: u16| {
                [&8u16.to_ne_bytes()[..], &kind.to_ne_bytes(), &status.to_be_bytes()].concat()
            };
            let request = [vec![0; HEADER], attribute(STATUS), attribute(STATUS_MASK)].concat();
            requests.dump(GET, &request, |(): &mut (), entry| {
                self.apply(NEW, entry, targets, &mut |_, _| {})
            })?;
        }
        match self.tuples.len() < MAX_TUPLES {
            true => Ok(()),
            false => Err(io::ErrorKind::OutOfMemory.into()),
        }
    }

    fn apply(
        &mut self,
        kind: u16,
        entry: &[u8],
        targets: &mut Targets,
        added: &mut impl FnMut(SocketAddr, bool),
    ) {
        let entry = Attributes::after(HEADER, entry);
        let status = entry.be32(STATUS).unwrap_or(0);
        if status & (SOURCE_NAT | DESTINATION_NAT) == 0 {
            return;
        }
        for (direction, rewrites_destination) in [(ORIGINAL, DESTINATION_NAT), (REPLY, SOURCE_NAT)]
        {
            let Some(tuple) = udp_tuple(entry.nested(direction)) else {
                continue;
            };
            let hash = self.hasher.hash_one(tuple);
            let changed = match kind {
                NEW => self.tuples.len() < MAX_TUPLES && self.tuples.insert(hash),
                _ => self.tuples.remove(&hash),
            };
            if !changed {
                continue;
            }
            let first = count(&mut self.sources, self.hasher.hash_one(tuple.0), kind == NEW);
            if kind == NEW {
                added(tuple.0, first);
            }
            if status & rewrites_destination != 0 {
                targets.count(tuple.1, kind == NEW);
            }
        }
    }
}

/// The source and the destination.
fn udp_tuple(tuple: Attributes<'_>) -> Option<(SocketAddr, SocketAddr)> {
    let (ips, protocol) = (tuple.nested(TUPLE_IP), tuple.nested(TUPLE_PROTOCOL));
    let end = |v4, v6, port| {
        Some(SocketAddr::new(ips.ip(v4).or_else(|| ips.ip(v6))?, u16::from_be(protocol.u16(port)?)))
    };
    let is_udp = protocol.bytes(PROTOCOL_NUMBER)? == [libc::IPPROTO_UDP as u8];
    end(1, 3, 2).zip(end(2, 4, 3)).filter(|_| is_udp)
}

/// A classic BPF program, so that a busy host's other flows never wake us or fill our buffer.
fn translated_udp_only() -> Vec<SockFilter> {
    use libc::{
        BPF_ABS, BPF_B, BPF_IMM, BPF_IND, BPF_JEQ, BPF_JMP, BPF_JSET, BPF_LD, BPF_LDX, BPF_MISC,
        BPF_RET, BPF_TAX,
    };

    let step = |code: u32, value| SockFilter::new(code as u16, 0, 0, value);
    let start = || step(BPF_LD | BPF_IMM, 16 + HEADER as u32);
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
    program.extend(search(libc::SKF_AD_NLATTR, STATUS));
    program.extend(value(libc::BPF_W));
    program.extend(drop_unless(BPF_JSET, SOURCE_NAT | DESTINATION_NAT));
    program.push(start());
    program.extend(search(libc::SKF_AD_NLATTR, ORIGINAL));
    program.extend(search(libc::SKF_AD_NLATTR_NEST, TUPLE_PROTOCOL));
    program.extend(search(libc::SKF_AD_NLATTR_NEST, PROTOCOL_NUMBER));
    program.extend(value(BPF_B));
    program.extend(drop_unless(BPF_JEQ, libc::IPPROTO_UDP as u32));
    program.push(step(BPF_RET, u32::MAX));
    program
}

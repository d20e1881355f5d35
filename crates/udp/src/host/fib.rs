//! A mirror of the kernel's routing tables, which divides the address space into classes.
//!
//! The mirror never decides where a packet goes: it only shows which destinations the kernel cannot
//! tell apart.
//!
//! Each route is reduced to a *signature*, a hash of everything but its destination. Two
//! addresses are in one class if the prefixes that cover them, from the shortest to the longest,
//! have the same signatures. Whenever it is in doubt, it makes more classes, which is always right.

mod route;
mod rules;
#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeMap, btree_map::Entry},
    hash::{BuildHasher, Hash},
    io,
    net::{IpAddr, Ipv6Addr},
};

use foldhash::quality::FixedState;
use ipnet::{IpNet, Ipv6Net};
use qxdp_engine::{Class, Classes};
use route::{Rank, RouteEntry};
pub(super) use rules::Rules;

use super::netlink::{Netlink, RouteHeader};

/// With more routes than this, each flow is looked up on its own. This many take about 130 MiB.
const MAX_ROUTES: usize = 1_500_000;
/// Destinations that the kernel treats specially, whatever the routes say.
const SPECIAL: [&str; 7] = [
    "0.0.0.0/8",
    "127.0.0.0/8",
    "224.0.0.0/4",
    "255.255.255.255/32",
    "::/64",
    "fe80::/9",
    "ff00::/8",
];

const FIRST_V6: (IpNet, Rank) =
    (IpNet::V6(Ipv6Net::new_assert(Ipv6Addr::UNSPECIFIED, 0)), Rank::FIRST);
/// This many routes fit the first part of a dump, and a dump can skip routes only between parts.
const ROUTES_IN_ONE_PART: usize = 16;

#[derive(Default)]
pub(super) struct Fib {
    /// A prefix sorts before all that it covers.
    slots: BTreeMap<(IpNet, Rank), Slot>,
    /// The prefixes that rules and policies name, which are among the slots.
    marks: Vec<IpNet>,
    rules: Rules,
    /// Counts the events that may have removed routes unannounced.
    era: u32,
    /// The routes whose removal could not be followed.
    unmatched: usize,
    /// The latest dump may have skipped routes.
    unconfirmed: bool,
    overflowed: bool,
}

#[derive(Clone, Copy)]
struct Slot {
    signature: u64,
    /// A route that is added later must not share a class with one that may have gone.
    era: u32,
    kind: Kind,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    Ordinary,
    /// The prefix has a class to itself, since it may expire, or stands for several routes.
    Unique,
    /// Each destination in the prefix is looked up on its own.
    PerFlow,
    /// Like `Unique`, for a route that one dump has not shown. It goes if the next does not either.
    Missed,
}

/// The class of a prefix's addresses, and the signature of the prefix itself.
#[derive(Clone, Copy)]
struct Cover {
    hash: u64,
    signature: u64,
    shared: bool,
}

impl Fib {
    pub(super) fn read(netlink: &mut Netlink) -> io::Result<Self> {
        let each = |fib: &mut Self, payload: &[u8]| fib.apply(libc::RTM_NEWROUTE, 0, payload);
        netlink.dump(libc::RTM_GETROUTE, &[0; RouteHeader::LEN], each)
    }

    /// Makes up for what a dump may have skipped, given the mirror from before it.
    ///
    /// An IPv6 dump goes on from a count, so a removal during it skips routes without a word. So
    /// it takes two dumps to remove a route, and a first dump is followed by a second.
    pub(super) fn reconcile(mut self, earlier: Option<&Self>) -> Self {
        self.unconfirmed =
            earlier.is_none() && self.slots.range(FIRST_V6..).nth(ROUTES_IN_ONE_PART).is_some();
        for (&key, &slot) in earlier.into_iter().flat_map(|fib| fib.slots.range(FIRST_V6..)) {
            if let Entry::Vacant(entry) = self.slots.entry(key)
                && slot.kind != Kind::Missed
                && key.1 != Rank::MARK
            {
                entry.insert(Slot { kind: Kind::Missed, ..slot });
                self.unconfirmed = true;
            }
        }
        self
    }

    /// Takes an event, or a route from a dump.
    pub(super) fn apply(&mut self, kind: u16, flags: u16, payload: &[u8]) {
        let Some(RouteEntry { prefix, rank, signature, expires }) = RouteEntry::parse(payload)
        else {
            return;
        };
        let added = kind == libc::RTM_NEWROUTE;
        let full = self.slots.len() >= MAX_ROUTES;
        let kind = if expires { Kind::Unique } else { Kind::Ordinary };
        let slot = Slot { signature, era: self.era, kind };
        match self.slots.entry((prefix, rank)) {
            Entry::Vacant(_) if !added => {}
            Entry::Vacant(_) if full => self.overflowed = true,
            Entry::Vacant(entry) => _ = entry.insert(slot),
            Entry::Occupied(mut entry) => {
                let old = *entry.get();
                // With `NLM_F_EXCL`, the kernel had no route of this rank: ours went unannounced.
                let replaces = flags & libc::NLM_F_EXCL as u16 != 0
                    || flags & libc::NLM_F_REPLACE as u16 != 0 && old.kind == Kind::Ordinary;
                if old.signature == signature && !added {
                    entry.remove();
                } else if added && (old.signature == signature || replaces) {
                    entry.insert(slot);
                } else {
                    // Routes of equal rank, or a next hop among several. No event has this
                    // signature, so the slot stays until the table is read again.
                    self.unmatched += usize::from(!added);
                    let signature = hash((old.signature, signature, added));
                    entry.insert(Slot { signature, kind: Kind::Unique, ..slot });
                }
            }
        }
    }

    /// IPv4 does not announce the routes that go with a device, an address or a next hop.
    ///
    /// Routes of one signature go together, so the classes stay right.
    pub(super) fn suspect_silent_removals(&mut self) {
        self.era = self.era.saturating_add(1);
    }

    /// Whether reading the table again could free memory, or make fewer classes.
    pub(super) fn has_leftovers(&self) -> bool {
        self.era > 0
            || self.unmatched > 0
            || self.unconfirmed
            || self.overflowed && self.slots.len() < MAX_ROUTES * 9 / 10
    }

    /// `protected` are the destinations of IPsec policies.
    pub(super) fn set_rules(&mut self, rules: Rules, protected: &[IpNet]) {
        for prefix in self.marks.drain(..) {
            self.slots.remove(&(prefix, Rank::MARK));
        }
        let named =
            rules.destinations.iter().chain(protected).map(|net| (net.trunc(), Kind::Unique));
        let special = SPECIAL.iter().filter_map(|net| Some((net.parse().ok()?, Kind::PerFlow)));
        for (prefix, kind) in named.chain(special) {
            self.slots.insert((prefix, Rank::MARK), Slot { signature: 0, era: 0, kind });
            self.marks.push(prefix);
        }
        self.rules = rules;
    }

    /// The class of every address. `None` if there are too many routes.
    pub(super) fn classes(&self) -> Option<Classes> {
        if self.overflowed {
            return None;
        }
        let mut classes = Classes { port_ranges: self.rules.port_ranges(), ..Classes::default() };
        self.paint(true, self.slots.range(..FIRST_V6), |start, class| {
            classes.v4.push(start as u32, class);
        });
        self.paint(false, self.slots.range(FIRST_V6..), |start, class| {
            classes.v6.push(start, class)
        });
        Some(classes)
    }

    /// The class of one address, as [`classes`](Self::classes) would give it.
    pub(super) fn class_of(&self, address: IpAddr) -> Class {
        if self.overflowed {
            return Class::UNKNOWN;
        }
        let prefixes = (0..=128).map_while(|len| Some(IpNet::new(address, len).ok()?.trunc()));
        let cover = prefixes.fold(self.root(address.is_ipv4()), |cover, prefix| {
            let mut slots =
                self.slots.range((prefix, Rank::FIRST)..=(prefix, Rank::MARK)).peekable();
            match slots.peek() {
                Some(_) => self.narrow(cover, prefix, slots.map(|(_, slot)| slot)),
                None => cover,
            }
        });
        cover.class()
    }

    /// Walks one family's prefixes in order, and reports each address where the class may change.
    fn paint<'a>(
        &self,
        ipv4: bool,
        slots: impl Iterator<Item = (&'a (IpNet, Rank), &'a Slot)>,
        mut begin: impl FnMut(u128, Class),
    ) {
        let bits = |address| match address {
            IpAddr::V4(address) => u128::from(address.to_bits()),
            IpAddr::V6(address) => address.to_bits(),
        };
        let root = self.root(ipv4);
        let highest = if ipv4 { u32::MAX.into() } else { u128::MAX };
        // The prefixes that cover the current address, each with its last address.
        let mut open: Vec<(u128, Cover)> = Vec::new();
        let innermost = |open: &[(u128, Cover)]| open.last().map_or(root, |&(_, cover)| cover);
        let mut slots = slots.peekable();
        begin(0, root.class());
        loop {
            let next = slots.peek().map(|((prefix, _), _)| *prefix);
            let start = next.map_or(highest, |prefix| bits(prefix.addr()));
            // Behind the end of a prefix, the class of the prefix around it holds again.
            while let Some((last, _)) = open.pop_if(|(last, _)| *last < start) {
                begin(last + 1, innermost(&open).class());
            }
            let Some(prefix) = next else {
                return;
            };
            let own = std::iter::from_fn(|| slots.next_if(|((other, _), _)| *other == prefix));
            let cover = self.narrow(innermost(&open), prefix, own.map(|(_, slot)| slot));
            begin(start, cover.class());
            open.push((bits(prefix.broadcast()), cover));
        }
    }

    fn root(&self, ipv4: bool) -> Cover {
        Cover { hash: hash(ipv4), signature: 0, shared: !self.rules.opaque }
    }

    /// The cover of `prefix`, which has these slots and lies inside `outer`.
    fn narrow<'a>(
        &self,
        outer: Cover,
        prefix: IpNet,
        slots: impl Iterator<Item = &'a Slot>,
    ) -> Cover {
        let mut shared = outer.shared;
        let mut signature = u64::from(prefix.prefix_len().min(self.rules.lengths_that_matter));
        for slot in slots {
            let unique = (slot.kind != Kind::Ordinary).then_some(prefix);
            signature = hash((signature, slot.signature, slot.era, unique));
            shared &= slot.kind != Kind::PerFlow;
        }
        // A more specific prefix with the same routes changes nothing, so it joins the outer class.
        if signature == outer.signature {
            return outer;
        }
        Cover { hash: hash((outer.hash, signature)), signature, shared }
    }
}

impl Cover {
    fn class(self) -> Class {
        Class::new(self.hash, self.shared)
    }
}

fn hash(value: impl Hash) -> u64 {
    FixedState::default().hash_one(value)
}

//! Finds a datagram's socket as the kernel does, at a cost that does not grow with their number.
//!
//! A connected socket comes before one that is bound to the address, and that before a wildcard.
//! The sockets of a reuse-port group divide the flows among them, as the kernel has
//! [picked](crate::Picks) or else by a hash.

use std::{
    hash::BuildHasher,
    net::Ipv6Addr,
    sync::{Arc, atomic::AtomicUsize},
};

use foldhash::{HashMap, fast::FixedState};
use qxdp_wire::{Datagram, Protocol};

use crate::{
    address::widen,
    claim::{Claim, SocketId},
};

/// A socket, and its home: the shard that has its inbox.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Recipient {
    /// The socket.
    pub socket: SocketId,
    /// The shard.
    pub home: usize,
}

/// What a shard must know of a socket.
pub struct SocketEntry {
    /// Where its datagrams go.
    pub recipient: Recipient,
    /// Which datagrams those are.
    pub claim: Claim,
    /// Overrides the choice within its reuse-port group.
    pub steer: Option<Box<dyn Steer>>,
    /// The size of a kernel socket's buffer, which its inbox must at least match.
    pub buffer_bytes: Arc<AtomicUsize>,
}

impl SocketEntry {
    /// A socket that does not steer, and whose inbox has the usual limits.
    pub fn new(recipient: Recipient, claim: Claim) -> Self {
        Self { recipient, claim, steer: None, buffer_bytes: Arc::default() }
    }
}

/// Reads from a payload which member of a reuse-port group should have it.
pub trait Steer: Send {
    /// The home shard of that member, or `None` to go by the flow.
    fn home(&mut self, payload: &[u8]) -> Option<usize>;
    /// A copy for another shard.
    fn duplicate(&self) -> Box<dyn Steer>;
}

impl<F: FnMut(&[u8]) -> Option<usize> + Clone + Send + 'static> Steer for F {
    #[inline]
    fn home(&mut self, payload: &[u8]) -> Option<usize> {
        self(payload)
    }

    fn duplicate(&self) -> Box<dyn Steer> {
        Box::new(self.clone())
    }
}

pub(super) struct Table {
    /// By the local port, and the peer's address and port.
    connected: HashMap<(u16, Ipv6Addr, u16), Vec<Group>>,
    bound: HashMap<(u16, Ipv6Addr), Vec<Group>>,
    wildcard: HashMap<u16, Vec<Group>>,
    sockets: HashMap<SocketId, (Recipient, Claim)>,
    /// The only entry of `sockets`, while there is just one. Finding it takes no hash.
    lone: Option<(Recipient, Claim)>,
    shard: usize,
    receiving_shards: usize,
    hasher: FixedState,
}

/// One socket, or several with the same claim and `SO_REUSEPORT`.
pub(super) struct Group {
    claim: Claim,
    /// In order of their homes, and never empty.
    members: Vec<Recipient>,
    /// The members that this shard's queues serve, or all of them if there is no such member.
    near: Vec<Recipient>,
    steer: Option<Box<dyn Steer>>,
}

impl Table {
    pub(super) fn new(shard: usize, seed: u64) -> Self {
        Self {
            connected: HashMap::default(),
            bound: HashMap::default(),
            wildcard: HashMap::default(),
            sockets: HashMap::default(),
            lone: None,
            shard,
            receiving_shards: 1,
            hasher: FixedState::with_seed(seed),
        }
    }

    pub(super) fn set_receiving_shards(&mut self, count: usize) {
        self.receiving_shards = count.max(1);
        let lists = self.connected.values_mut().chain(self.bound.values_mut());
        for group in lists.chain(self.wildcard.values_mut()).flatten() {
            group.find_near(self.shard, self.receiving_shards);
        }
    }

    #[inline]
    pub(super) fn len(&self) -> usize {
        self.sockets.len()
    }

    #[inline]
    pub(super) fn lone(&self) -> Option<SocketId> {
        self.lone.as_ref().map(|(recipient, _)| recipient.socket)
    }

    pub(super) fn insert(&mut self, entry: &SocketEntry) {
        let SocketEntry { recipient, claim, ref steer, .. } = *entry;
        self.sockets.insert(recipient.socket, (recipient, claim));
        self.note_lone();

        let Self { shard, receiving_shards, .. } = *self;
        let groups = self.groups(&claim);
        let joined = groups.iter().position(|group| claim.reuse_port && group.claim == claim);
        let index = joined.unwrap_or_else(|| {
            // The kernel prefers a socket that is bound to a device, then an IPv4 socket over a
            // dual-stack one, and among equals the one that was bound last.
            let rank = |claim: &Claim| (claim.device.is_some(), claim.local.is_ipv4());
            let index = groups.partition_point(|group| rank(&group.claim) > rank(&claim));
            groups.insert(index, Group { claim, members: vec![], near: vec![], steer: None });
            index
        });

        let group = &mut groups[index];
        let index = group.members.partition_point(|other| other.home <= recipient.home);
        group.members.insert(index, recipient);
        if group.steer.is_none() {
            group.steer = steer.as_ref().map(|steer| steer.duplicate());
        }
        group.find_near(shard, receiving_shards);
    }

    pub(super) fn remove(&mut self, socket: SocketId) {
        let Some((_, claim)) = self.sockets.remove(&socket) else {
            return;
        };
        self.note_lone();

        let Self { shard, receiving_shards, .. } = *self;
        let groups = self.groups(&claim);
        groups.retain_mut(|group| {
            group.members.retain(|member| member.socket != socket);
            group.find_near(shard, receiving_shards);
            !group.members.is_empty()
        });
        if groups.is_empty() {
            match Key::of(&claim) {
                Key::Connected(key) => self.connected.remove(&key),
                Key::Bound(key) => self.bound.remove(&key),
                Key::Wildcard(port) => self.wildcard.remove(&port),
            };
        }
    }

    /// `picked` is the socket that the kernel gave the flow's latest packet.
    #[inline(always)]
    pub(super) fn find(
        &mut self,
        protocol: Protocol,
        datagram: &Datagram<'_>,
        device: u32,
        picked: Option<SocketId>,
    ) -> Option<(Recipient, &Claim)> {
        let Datagram { source, destination, .. } = *datagram;
        let port = destination.port();
        let fits = |claim: &Claim| {
            claim.protocol == protocol
                && claim.accepts(destination)
                && claim.device.is_none_or(|own| own == device)
        };
        if let Some((recipient, claim)) = &self.lone
            && claim.peer.is_none()
        {
            return fits(claim).then_some((*recipient, claim));
        }
        let takes = |group: &&mut Group| fits(&group.claim);
        let mut group = None;
        if !self.connected.is_empty() {
            let groups = self.connected.get_mut(&(port, widen(source.ip()), source.port()));
            group = groups.and_then(|groups| groups.iter_mut().find(takes));
        }
        // A socket may have connected since the kernel's pick, which is then out of date.
        if group.is_none()
            && let Some((recipient, claim)) = picked.and_then(|socket| self.sockets.get(&socket))
            && claim.peer.is_none()
            && claim.accepts(destination)
        {
            return Some((*recipient, claim));
        }
        if group.is_none() && !self.bound.is_empty() {
            let groups = self.bound.get_mut(&(port, widen(destination.ip())));
            group = groups.and_then(|groups| groups.iter_mut().find(takes));
        }
        let group = match group {
            Some(group) => group,
            None => self.wildcard.get_mut(&port)?.iter_mut().find(takes)?,
        };
        Some((group.choose(datagram, &self.hasher), &group.claim))
    }

    /// The member of `socket`'s group that gets a datagram.
    pub(super) fn member_for(
        &mut self,
        socket: SocketId,
        datagram: &Datagram<'_>,
    ) -> Option<Recipient> {
        let hasher = self.hasher.clone();
        Some(self.group_of(socket)?.choose(datagram, &hasher))
    }

    pub(super) fn group_of(&mut self, socket: SocketId) -> Option<&mut Group> {
        let (_, claim) = *self.sockets.get(&socket)?;
        self.groups(&claim).iter_mut().find(|group| group.claim == claim)
    }

    fn note_lone(&mut self) {
        self.lone = if self.len() == 1 { self.sockets.values().next().copied() } else { None };
    }

    fn groups(&mut self, claim: &Claim) -> &mut Vec<Group> {
        match Key::of(claim) {
            Key::Connected(key) => self.connected.entry(key).or_default(),
            Key::Bound(key) => self.bound.entry(key).or_default(),
            Key::Wildcard(port) => self.wildcard.entry(port).or_default(),
        }
    }
}

impl Group {
    /// The member that the payload names, or else the one that the flow hashes to.
    #[inline]
    fn choose(&mut self, datagram: &Datagram<'_>, hasher: &FixedState) -> Recipient {
        if let [only] = self.members[..] {
            return only;
        }
        self.steer(datagram.payload).unwrap_or_else(|| {
            let hash = hasher.hash_one((datagram.source, datagram.destination.ip()));
            self.near[((u128::from(hash) * self.near.len() as u128) >> 64) as usize]
        })
    }

    /// The member that a payload names.
    #[inline]
    pub(super) fn steer(&mut self, payload: &[u8]) -> Option<Recipient> {
        let home = self.steer.as_mut()?.home(payload)?;
        let index = self.members.binary_search_by_key(&home, |member| member.home).ok()?;
        Some(self.members[index])
    }

    /// With more workers than queues, workers are dealt to the shards that have some in turn.
    fn find_near(&mut self, shard: usize, receiving_shards: usize) {
        self.near.clone_from(&self.members);
        self.near.retain(|member| member.home % receiving_shards == shard);
        if self.near.is_empty() {
            self.near.clone_from(&self.members);
        }
    }
}

enum Key {
    Connected((u16, Ipv6Addr, u16)),
    Bound((u16, Ipv6Addr)),
    Wildcard(u16),
}

impl Key {
    fn of(claim: &Claim) -> Self {
        let ip = claim.local.ip();
        let port = claim.port();
        match claim.peer {
            Some(peer) => Self::Connected((port, widen(peer.ip()), peer.port())),
            None if ip.to_canonical().is_unspecified() => Self::Wildcard(port),
            None => Self::Bound((port, widen(ip))),
        }
    }
}

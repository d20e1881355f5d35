//! Finds the headers for a flow, without ever waiting for the kernel.
//!
//! Destinations that the kernel cannot tell apart form a [`Class`], and one answer serves them
//! all. So the work grows with the kinds of route, and not with the peers. Where the kernel can
//! tell peers apart (multipath, a path MTU, NAT, IPsec), each flow has an answer of its own.
//! Until an answer comes, the flow goes through the kernel.

mod cache;
mod classes;
mod neighbours;
mod route;
#[cfg(test)]
mod tests;

use std::{
    net::{Ipv6Addr, SocketAddr},
    sync::Arc,
};

use foldhash::HashMap;
use qxdp_wire::Template;

use crate::{
    address::widen,
    lease::entry::FlowHash,
    stats::Counters,
    time::{MILLISECOND, Nanos},
};
use cache::{Cache, Generation};
pub use classes::{Class, Classes, Intervals};
use neighbours::Neighbours;
pub use neighbours::{Neighbour, NextHop};
pub use route::{FlowKey, KernelSend, Question, Route, Subject};

/// The most flows that have an answer of their own, for each shard.
const MAX_FLOWS: usize = 16_384;
/// The most combinations of class, socket and source address that have an answer.
const MAX_SHARED_ANSWERS: usize = 8192;
/// For this long, the next transmit of the same flow skips every lookup.
const RECENT_TIME: Nanos = MILLISECOND;

/// What the caller must do once a transmit has been tried, outside any lock.
#[derive(Clone, Copy, Debug, Default)]
pub struct Followup {
    /// A question about the destination's class.
    pub class: Option<Question>,
    /// A question about the flow. If the transmit took the kernel, add what became of it.
    pub flow: Option<Question>,
    /// The transmit takes the kernel so that it probes this neighbour. Report it if it was sent.
    pub probe: Option<NextHop>,
    /// The transmit takes the kernel so that its flow earns a lease. Report it if it was sent.
    pub lease: Option<LeaseRequest>,
}

/// Names a flow that wants a lease for sending.
#[derive(Clone, Copy, Debug)]
pub struct LeaseRequest(pub(crate) FlowHash);

impl Followup {
    /// Whether there is nothing to do.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.class.is_none() && self.flow.is_none() && self.probe.is_none() && self.lease.is_none()
    }
}

pub(crate) struct Paths {
    classes: Option<Arc<Classes>>,
    /// Keyed by [`shared_key`].
    shared: Cache,
    flows: Cache,
    /// How often ICMP has told of a path MTU or a redirect for each peer.
    exceptions: HashMap<Ipv6Addr, u32>,
    neighbours: Neighbours,
    generation: Generation,
    translations_read: Nanos,
    recent: Option<Recent>,
}

/// How to send one flow.
pub(crate) struct Path {
    pub(crate) template: Template,
    pub(crate) max_payload: usize,
    pub(crate) exit: u8,
    pub(crate) needs_lease: bool,
}

/// The path of the latest flow.
struct Recent {
    key: FlowKey,
    path: Path,
    until: Nanos,
}

impl Paths {
    pub(crate) fn new(seed: u64, counters: &Arc<Counters>) -> Self {
        Self {
            classes: None,
            shared: Cache::new(MAX_SHARED_ANSWERS, seed, counters.clone()),
            flows: Cache::new(MAX_FLOWS, seed, counters.clone()),
            exceptions: HashMap::default(),
            neighbours: Neighbours::default(),
            generation: Generation::default(),
            translations_read: 0,
            recent: None,
        }
    }

    /// The flow's path, or `None` to use the kernel.
    #[inline(always)]
    pub(crate) fn find(
        &mut self,
        key: &FlowKey,
        kernel_arrival: Nanos,
        followup: &mut Followup,
        now: Nanos,
    ) -> Option<&Path> {
        if !self.recent.as_ref().is_some_and(|recent| recent.key == *key && now < recent.until) {
            self.recent = self.look_up(key, kernel_arrival, followup, now);
        }
        self.recent.as_ref().map(|recent| &recent.path)
    }

    pub(crate) fn answer(&mut self, question: &Question, route: Option<Route>, now: Nanos) {
        let generation = Generation { class: question.class, ..self.generation };
        match question.subject {
            Subject::Flow => {
                let generation = Generation { icmp: self.icmp_about(&question.flow), ..generation };
                self.flows.answer(&question.flow, route, generation, now);
            }
            Subject::Class { ports } => {
                let key = shared_key(&question.flow, question.class, ports);
                self.shared.answer(&key, route, generation, now);
            }
        }
        self.recent = None;
    }

    pub(crate) fn void(&mut self) {
        self.generation.voided = self.generation.voided.wrapping_add(1);
        self.recent = None;
    }

    pub(crate) fn age(&mut self) {
        self.generation.aged = self.generation.aged.wrapping_add(1);
        self.recent = None;
    }

    pub(crate) fn set_classes(&mut self, classes: Option<Arc<Classes>>) {
        self.classes = classes;
        self.recent = None;
    }

    pub(crate) fn update_exceptions(&mut self, changes: &[(Ipv6Addr, bool)]) {
        for &(peer, present) in changes {
            if present {
                // 0 stands for a peer with no exception, so the count wraps round to 1.
                let count = self.exceptions.entry(peer).or_default();
                *count = count.checked_add(1).unwrap_or(1);
            } else {
                self.exceptions.remove(&peer);
            }
        }
        self.recent = None;
    }

    pub(crate) fn update_neighbours(&mut self, changes: &[(NextHop, Option<Neighbour>)]) {
        for &(next_hop, neighbour) in changes {
            self.neighbours.set(next_hop, neighbour);
        }
        self.recent = None;
    }

    pub(crate) fn set_translations_read(&mut self, at: Nanos) {
        self.translations_read = at;
    }

    pub(crate) fn probed(&mut self, next_hop: NextHop) {
        self.neighbours.probed(next_hop);
    }

    #[inline]
    fn icmp_about(&self, key: &FlowKey) -> u32 {
        self.exceptions.get(&key.destination).copied().unwrap_or(0)
    }

    #[inline]
    fn look_up(
        &mut self,
        key: &FlowKey,
        kernel_arrival: Nanos,
        followup: &mut Followup,
        now: Nanos,
    ) -> Option<Recent> {
        let (class, ports) = match &self.classes {
            Some(classes) => (classes.of(key.destination), classes.port_range(key.port)),
            None => (Class::UNKNOWN, 0),
        };
        let generation = Generation { class, ..self.generation };
        let question = |subject, kernel| Some(Question { flow: *key, class, subject, kernel });

        // A flow that NAT translates arrives through the kernel before conntrack tells us of it. So
        // a peer that has been heard that way gets no shared answer until conntrack has been read.
        let icmp = self.icmp_about(key);
        let shares = class.is_shared() && kernel_arrival < self.translations_read && icmp == 0;
        let mut route = None;
        if shares {
            let ask = |kernel| followup.class = question(Subject::Class { ports }, kernel);
            route = self.shared.route(&shared_key(key, class, ports), generation, now, ask);
        }
        if route.is_none() {
            let ask = |kernel| followup.flow = question(Subject::Flow, kernel);
            route = self.flows.route(key, Generation { icmp, ..generation }, now, ask);
        }
        let route = route?;

        let address = route.gateway.map_or(key.destination, widen);
        let next_hop = NextHop { device: route.device, address };
        let (mac, is_fresh) = self.neighbours.resolve(next_hop, &mut followup.probe)?;
        let mut template = route.template;
        template.set_destination_mac(mac);
        if !template.set_destination(SocketAddr::new(key.destination.to_canonical(), key.port)) {
            return None;
        }
        let Route { max_payload, exit, needs_lease, .. } = *route;
        Some(Recent {
            key: *key,
            path: Path { template, max_payload, exit, needs_lease },
            // The next transmit to a stale neighbour must reach the table, to become its probe.
            until: if is_fresh { now + RECENT_TIME } else { 0 },
        })
    }
}

/// The key that all flows of one class, socket and source have in common.
#[inline]
fn shared_key(flow: &FlowKey, class: Class, ports: u16) -> FlowKey {
    FlowKey { destination: u128::from(class.bits()).into(), port: ports, ..*flow }
}

//! Decides whether a flow, or a whole class of flows, may use the route that the kernel names.

use std::{io, mem, net::SocketAddr, sync::mpsc};

use qxdp_engine::{KernelSend, Message, Nanos, Route, SECOND, Subject};

use super::{Announcer, devices::DeviceWatcher};
use crate::{
    host::{IpsecPolicies, Resolver, SocketOptions, Translations, Treatment},
    lock::lock,
    nic::{attached::Attached, channel::RouteRequest},
    options::Options,
};

/// The kernel's events get a turn after this many requests.
const REQUESTS_PER_TURN: usize = 64;
/// A flow that NAT could translate is looked up again after a pause this long. It has lost its
/// lease by then, so the lookup cannot reorder its packets.
const NAT_IDLE_TIME: Nanos = 2 * SECOND;

pub(super) struct Answers {
    pub(super) resolver: Resolver,
    requests: mpsc::Receiver<RouteRequest>,
    /// Requests whose answers a change overtook. They go first in the next turn.
    overtaken: Vec<RouteRequest>,
}

/// What the other parts of the control thread know, as of this turn.
pub(super) struct Facts<'a> {
    pub(super) attached: &'a Attached,
    pub(super) devices: &'a DeviceWatcher,
    pub(super) ipsec: &'a IpsecPolicies,
    pub(super) translations: &'a Translations,
    pub(super) watches_icmp: bool,
}

impl Answers {
    pub(super) fn new(
        requests: mpsc::Receiver<RouteRequest>,
        options: &Options,
    ) -> io::Result<Self> {
        Ok(Self {
            resolver: Resolver::open(options.ipv4_checksum)?,
            requests,
            overtaken: Vec::new(),
        })
    }

    /// The requests for one turn. If more may be waiting, the thread is woken for another.
    pub(super) fn take_requests(&mut self, attached: &Attached) -> Vec<RouteRequest> {
        let mut requests = mem::take(&mut self.overtaken);
        let room = REQUESTS_PER_TURN.saturating_sub(requests.len());
        requests.extend(self.requests.try_iter().take(room));
        if requests.len() == REQUESTS_PER_TURN {
            attached.control.mailbox.wake();
        }
        requests
    }

    pub(super) fn ask_again(&mut self, request: RouteRequest, attached: &Attached) {
        self.overtaken.push(request);
        attached.control.mailbox.wake();
    }

    /// `None` leaves a flow to the kernel. For a class, it has the shard ask about each flow.
    pub(super) fn resolve(
        &mut self,
        request: &RouteRequest,
        facts: &Facts<'_>,
        announcer: &mut Announcer,
    ) -> Option<Route> {
        let RouteRequest { question, options, .. } = *request;
        let Facts { attached, devices, ipsec, translations, watches_icmp } = *facts;
        let protocol = options.protocol;
        let (mut route, local, peer) = self.resolver.resolve(
            &question,
            &options,
            devices.topology(),
            devices.frame_capacities(),
        )?;
        let policy = lock(&attached.steering).assessment(question.flow.socket, route.device)?;
        let treatment = policy.rulings.outbound.treatment;
        if treatment == Treatment::Kernel {
            return None;
        }
        route.needs_lease |= treatment == Treatment::Leased;
        // If a rule can set the mark, an IPsec policy for any mark might apply.
        let mark = (!policy.sets_marks).then_some(options.mark);

        if question.subject != Subject::Flow {
            let tells_flows_apart = policy.may_translate
                || !watches_icmp
                || translations.has_source(local)
                || ipsec.cover_outbound(protocol, local, peer.ip(), None, mark);
            return (!tells_flows_apart).then_some(route);
        }
        if ipsec.cover_outbound(protocol, local, peer.ip(), Some(peer.port()), mark)
            || translations.contains(local, peer)
        {
            return None;
        }
        if question.kernel == KernelSend::Refused && treatment == Treatment::Direct {
            note_refusal(attached, &options, peer, announcer);
            return None;
        }
        if policy.may_translate {
            route.longest_idle = NAT_IDLE_TIME;
            // Conntrack says whether it translates a flow only once a packet of it has left.
            return (question.kernel == KernelSend::Sent).then_some(route);
        }
        Some(route)
    }
}

/// The kernel has refused a packet that no policy we can read applies to. So something else judges
/// our packets, such as a security module, and each flow of the protocol must earn a lease.
fn note_refusal(
    attached: &Attached,
    options: &SocketOptions,
    peer: SocketAddr,
    announcer: &mut Announcer,
) {
    let SocketOptions { protocol, port, .. } = *options;
    let mut steering = lock(&attached.steering);
    if !steering.policy.refused.insert(protocol) {
        return;
    }
    let rulings_changed = steering.reassess();
    drop(steering);
    tracing::warn!(
        interface = attached.name,
        port,
        "the kernel refused a packet to {peer}, so an output rule of the firewall or a cgroup \
         drops it: allow {protocol} from this port"
    );
    if rulings_changed {
        announcer.tell(Message::Void);
    }
}

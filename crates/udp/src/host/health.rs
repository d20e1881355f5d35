//! Watches whether AF_XDP really carries the traffic, and steps aside where it does not.

use std::{
    collections::{HashMap, HashSet},
    sync::atomic::Ordering,
    thread,
    time::Duration,
};

use qxdp_engine::{Gate, GatedRx, Nanos, NicId, SECOND};

use super::audit::{Audit, Tally};
use crate::{
    lock::lock,
    nic::{
        attached::{Attached, KernelReason},
        bound::{BoundQueue, Nic},
        program::layout,
    },
    shards::{PathCounts, Shards, Traffic},
};

/// How often one audit waits for a socket to finish its batch, over all queues. A reader may be
/// stuck in its closure, and routes must be answered all the same.
const WAITS: usize = 50;
/// After so many datagrams through the kernel and none through AF_XDP, it is no accident.
const PATIENCE: u64 = 32;

#[derive(Default)]
pub(super) struct Health {
    /// One for each queue of each NIC.
    audits: HashMap<NicId, Vec<Audit>>,
    other_device: bool,
    was_unbound: bool,
    /// The datagrams that took the kernel before the queues were bound, as in a handover.
    before_binding: u64,
    /// For receiving, and for sending.
    droughts: [Drought; 2],
    /// The reasons that come and go with the traffic, of which each is logged once.
    warned_of: HashSet<&'static str>,
}

/// A stretch of time in which one direction has had no datagram on AF_XDP.
#[derive(Default)]
struct Drought {
    /// The counts at its start.
    counts: PathCounts,
    /// When the first of its datagrams took the kernel.
    first_at: Option<Nanos>,
}

impl Drought {
    /// Says whether this direction's traffic is staying off the rings.
    ///
    /// A burst of new flows takes the kernel for a moment, so it must have gone on for a second.
    fn update(&mut self, counts: PathCounts, now: Nanos) -> bool {
        if counts.xdp != self.counts.xdp {
            *self = Self { counts, first_at: None };
        }
        let datagrams = counts.kernel - self.counts.kernel;
        datagrams > 0 && now >= *self.first_at.get_or_insert(now) + SECOND && datagrams >= PATIENCE
    }
}

const NOT_RECEIVING: &str = "datagrams arrive only through the kernel: they may come by another device or \
    another process's queue, skip the XDP hook (as behind Cilium's bpf_redirect_peer), need NAT, IPsec or \
    reassembly, or belong to flows that end before they earn a lease";
const NOT_SENDING: &str = "datagrams leave only through the kernel: their routes may name another \
    device, or they need NAT, IPsec or fragments, or belong to flows that end before they earn a lease";

impl Health {
    /// Takes the socket of a deaf queue from the program, which then passes its packets on.
    pub(super) fn audit(&mut self, attached: &Attached, shards: &Shards) {
        let (nics, mut waits) = (attached.nics(), 0);
        self.audits.retain(|id, _| nics.iter().any(|nic| nic.id == *id));
        for nic in &nics {
            let audits = self.of(nic);
            for (queue, audit) in nic.queues.iter().zip(audits.iter_mut()) {
                let was_deaf = audit.deaf;
                while !try_audit(nic.id, queue, shards, audit) && waits < WAITS {
                    waits += 1;
                    thread::sleep(Duration::from_micros(20));
                }
                if was_deaf != audit.deaf {
                    _ = nic.set_steered(queue, !audit.deaf);
                }
            }
            if publish(nic, audits) {
                tracing::warn!(
                    interface = nic.name,
                    "the XDP program redirects packets that no socket receives, so the queues \
                     concerned now receive through the kernel: try another XDP mode, and report \
                     the output of `qxdp doctor --try`"
                );
            }
        }
        if !self.other_device && attached.verdicts.total(layout::OTHER_DEVICE) > 0 {
            self.other_device = true;
            tracing::warn!(
                interface = attached.name,
                "packets arrive by a device beneath this one, which our sockets cannot receive \
                 from, so they go through the kernel: open it again, or follow devices"
            );
        }
    }

    /// Gives deaf queues another chance, since a change to the device may have cured them.
    pub(super) fn retry(&mut self, attached: &Attached) {
        for nic in attached.nics() {
            let audits = self.of(&nic);
            for (queue, audit) in nic.queues.iter().zip(audits.iter_mut()).filter(|it| it.1.deaf) {
                audit.deaf = nic.set_steered(queue, true).is_err();
            }
            publish(&nic, audits);
        }
    }

    /// Brings [`Attached::kernel_reason`] up to date.
    pub(super) fn explain(&mut self, attached: &Attached, traffic: Traffic) {
        let is_deaf =
            |nic: &Nic| nic.deaf_queues.load(Ordering::Relaxed) == nic.queues.len() as u64;
        let deaf = attached.nics().iter().all(|nic| is_deaf(nic));
        let deaf = deaf.then(|| "none of its queues delivers to our sockets".into());
        let unbound = attached.why_unbound();
        let total = traffic.total();
        if std::mem::replace(&mut self.was_unbound, unbound.is_some()) {
            self.before_binding = total.kernel;
            self.droughts = [traffic.inbound, traffic.outbound]
                .map(|counts| Drought { counts, first_at: None });
        }
        let steering = lock(&attached.steering);
        let elsewhere = (total.kernel >= self.before_binding + PATIENCE).then_some(
            "all datagrams so far have passed other devices (such as loopback, a tunnel or a \
             macvlan), have skipped the XDP hook, or have needed the kernel for NAT, IPsec or \
             fragments",
        );
        let doubt = steering.doubt().or(elsewhere).filter(|_| total.xdp == 0);
        let inbound = self.droughts[0].update(traffic.inbound, attached.now());
        let outbound = self.droughts[1].update(traffic.outbound, attached.now());
        let reason = if unbound.is_some() {
            unbound
        } else if let Some(obstacle) = steering.obstacle().or(deaf) {
            Some(KernelReason::Certain(obstacle))
        } else if let Some(restriction) = steering.restriction() {
            Some(KernelReason::Restricted(restriction))
        } else if let Some(doubt) = doubt {
            Some(KernelReason::UntilFirstPacket(doubt))
        } else if inbound {
            Some(KernelReason::NotReceiving { text: NOT_RECEIVING, xdp: traffic.inbound.xdp })
        } else if outbound {
            Some(KernelReason::NotSending { text: NOT_SENDING, xdp: traffic.outbound.xdp })
        } else {
            None
        };
        drop(steering);

        let earlier = std::mem::replace(&mut *lock(&attached.kernel_reason), reason.clone());
        let interface = &attached.name;
        match (reason, earlier) {
            (Some(KernelReason::Intended(_) | KernelReason::Declined(_)), _)
            | (None, Some(KernelReason::Intended(_))) => {}
            (
                Some(
                    KernelReason::NotReceiving { text, .. } | KernelReason::NotSending { text, .. },
                ),
                _,
            ) => {
                let is_news = self.warned_of.insert(text);
                if is_news {
                    tracing::warn!(interface, "{text}");
                }
            }
            // The line on the port's treatment has said so.
            (Some(KernelReason::Restricted(_)), _) => {}
            (None, Some(earlier)) if earlier.is_partial() => {}
            (Some(reason), earlier) if earlier.as_ref() != Some(&reason) => {
                tracing::warn!(interface, "nothing takes AF_XDP, because {}", reason.text());
            }
            (None, Some(_)) => tracing::info!(interface, "AF_XDP is in use"),
            _ => {}
        }
    }

    fn of(&mut self, nic: &Nic) -> &mut [Audit] {
        let fresh = || nic.queues.iter().map(|_| Audit::default()).collect();
        self.audits.entry(nic.id).or_insert_with(fresh)
    }
}

/// Updates a NIC's counters, and says whether its first queue has just become deaf.
fn publish(nic: &Nic, audits: &[Audit]) -> bool {
    let deaf = audits.iter().filter(|audit| audit.deaf).count() as u64;
    nic.undelivered.fetch_max(audits.iter().map(|it| it.undelivered).sum(), Ordering::Relaxed);
    nic.deaf_queues.swap(deaf, Ordering::Relaxed) == 0 && deaf > 0
}

/// Runs one round of a queue's audit, unless its shard is in use. An idle queue costs nothing.
fn try_audit(nic: NicId, queue: &BoundQueue, shards: &Shards, audit: &mut Audit) -> bool {
    let redirected = queue.gate.redirected();
    if !audit.is_due(redirected) {
        return true;
    }
    let dropped = queue.socket.stats().map_or(0, |kernel| kernel.rx_dropped + kernel.rx_ring_full);
    let check = |rx: &mut GatedRx| {
        audit.check(Tally { redirected, arrived: rx.arrived(), dropped });
        rx.set_written_off(audit.written_off());
    };
    shards.try_with_ring(queue.shard, nic, queue.number, check)
}

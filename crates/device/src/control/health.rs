//! Watches whether AF_XDP really carries the traffic, and steps aside where it does not.

use std::{collections::HashMap, sync::atomic::Ordering, thread, time::Duration};

use qxdp_base::lock;
use qxdp_engine::{GatedRx, NicId};

use super::audit::{Audit, Tally};
use crate::{
    attached::{Attached, KernelReason},
    nic::{BoundQueue, Nic},
    program::layout,
    shards::{Shards, Traffic},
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
}

impl Health {
    /// Takes the socket of a deaf queue from the program, which then passes its packets on.
    pub(super) fn audit(&mut self, attached: &Attached, shards: &dyn Shards) {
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
        if std::mem::replace(&mut self.was_unbound, unbound.is_some()) {
            self.before_binding = traffic.kernel;
        }
        let steering = lock(&attached.steering);
        let elsewhere = (traffic.kernel >= self.before_binding + PATIENCE).then_some(
            "all datagrams so far have passed other devices (such as loopback, a tunnel or a \
             macvlan), or have needed the kernel for NAT, IPsec or fragments",
        );
        let reason = match steering.obstacle().or(deaf) {
            _ if unbound.is_some() => unbound,
            Some(reason) => Some(KernelReason::Certain(reason)),
            None if traffic.xdp > 0 => None,
            None => steering.doubt().or(elsewhere).map(KernelReason::UntilFirstPacket),
        };
        drop(steering);

        let earlier = std::mem::replace(&mut *lock(&attached.kernel_reason), reason.clone());
        let interface = &attached.name;
        match (reason, earlier) {
            (Some(KernelReason::Intended(_) | KernelReason::Declined(_)), _)
            | (None, Some(KernelReason::Intended(_))) => {}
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
fn try_audit(nic: NicId, queue: &BoundQueue, shards: &dyn Shards, audit: &mut Audit) -> bool {
    let redirected = queue.gate.redirected();
    if !audit.is_due(redirected) {
        return true;
    }
    let dropped = queue.socket.stats().map_or(0, |kernel| kernel.rx_dropped + kernel.rx_ring_full);
    let mut check = |rx: &mut GatedRx| {
        audit.check(Tally { redirected, arrived: rx.arrived(), dropped });
        rx.set_written_off(audit.written_off());
    };
    shards.try_with_queue(queue.shard, (nic, queue.number), &mut check)
}

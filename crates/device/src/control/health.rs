//! Watches whether AF_XDP really carries the traffic, and steps aside where it does not.

use std::{sync::atomic::Ordering, thread, time::Duration};

use qxdp_engine::GatedRx;

use super::audit::{Audit, Tally};
use crate::{
    attached::{Attached, KernelReason},
    lock::lock,
    program::{Sockets, layout},
    shards::{Shards, Traffic},
};

/// How often one audit waits for a socket to finish its batch, over all queues. A reader may be
/// stuck in its closure, and routes must be answered all the same.
const WAITS: usize = 50;
/// After so many datagrams through the kernel and none through AF_XDP, it is no accident.
const PATIENCE: u64 = 32;

pub(super) struct Health {
    sockets: Sockets,
    /// One for each queue.
    audits: Vec<Audit>,
    other_device: bool,
}

impl Health {
    pub(super) fn new(sockets: Sockets, queues: usize) -> Self {
        Self {
            sockets,
            audits: (0..queues).map(|_| Audit::default()).collect(),
            other_device: false,
        }
    }

    /// Takes the socket of a deaf queue from the program, which then passes its packets on.
    pub(super) fn audit(&mut self, attached: &Attached, shards: &dyn Shards) {
        let (before, mut waits) = (self.deaf_queues(), 0);
        for (queue, audit) in self.audits.iter_mut().enumerate() {
            let was_deaf = audit.deaf;
            while !try_audit(attached, shards, queue, audit) && waits < WAITS {
                waits += 1;
                thread::sleep(Duration::from_micros(20));
            }
            match (was_deaf, audit.deaf) {
                (false, true) => _ = self.sockets.unset(queue),
                (true, false) => _ = self.sockets.set(queue, &attached.sockets[queue]),
                _ => {}
            }
        }
        let interface = &attached.name;
        if before == 0 && self.deaf_queues() > 0 {
            tracing::warn!(
                interface,
                "the XDP program redirects packets that no socket receives, so the queues \
                 concerned now receive through the kernel: try another XDP mode, and report the \
                 output of `qxdp doctor --try`"
            );
        }
        if !self.other_device && attached.verdicts.total(layout::OTHER_DEVICE) > 0 {
            self.other_device = true;
            tracing::warn!(
                interface,
                "packets arrive by a device beneath this one, which our sockets cannot receive \
                 from, so they go through the kernel: use the XDP mode `generic`"
            );
        }
        self.publish(attached);
    }

    /// Gives deaf queues another chance, since a change to the device may have cured them.
    pub(super) fn retry(&mut self, attached: &Attached) {
        for (queue, audit) in self.audits.iter_mut().enumerate().filter(|(_, audit)| audit.deaf) {
            audit.deaf = self.sockets.set(queue, &attached.sockets[queue]).is_err();
        }
        self.publish(attached);
    }

    /// Brings [`Attached::kernel_reason`] up to date.
    pub(super) fn explain(&self, attached: &Attached, traffic: Traffic) {
        let steering = lock(&attached.steering);
        let deaf = (self.deaf_queues() == self.audits.len())
            .then(|| "none of its queues delivers to our sockets".into());
        let elsewhere = (traffic.kernel >= PATIENCE).then_some(
            "all datagrams so far have passed other devices (such as loopback, a tunnel or a \
             macvlan), or have needed the kernel for NAT, IPsec or fragments",
        );
        let reason = match steering.obstacle().or(deaf) {
            Some(reason) => Some(KernelReason::Certain(reason)),
            None if traffic.xdp > 0 => None,
            None => steering.doubt().or(elsewhere).map(KernelReason::UntilFirstPacket),
        };
        drop(steering);

        let earlier = std::mem::replace(&mut *lock(&attached.kernel_reason), reason.clone());
        let interface = &attached.name;
        match reason {
            Some(reason) if earlier.as_ref() != Some(&reason) => {
                tracing::warn!(interface, "nothing takes AF_XDP, because {}", reason.text());
            }
            None if earlier.is_some() => tracing::info!(interface, "AF_XDP is in use"),
            _ => {}
        }
    }

    fn deaf_queues(&self) -> usize {
        self.audits.iter().filter(|audit| audit.deaf).count()
    }

    fn publish(&self, attached: &Attached) {
        let undelivered = self.audits.iter().map(|audit| audit.undelivered).sum();
        attached.undelivered.fetch_max(undelivered, Ordering::Relaxed);
        attached.deaf_queues.store(self.deaf_queues() as u64, Ordering::Relaxed);
    }
}

/// Runs one round of a queue's audit, unless its shard is in use. An idle queue costs nothing.
fn try_audit(attached: &Attached, shards: &dyn Shards, queue: usize, audit: &mut Audit) -> bool {
    let redirected = attached.gates[queue].redirected();
    if !audit.is_due(redirected) {
        return true;
    }
    let kernel = attached.sockets[queue].stats();
    let dropped = kernel.map_or(0, |kernel| kernel.rx_dropped + kernel.rx_ring_full);
    let mut check = |rx: &mut GatedRx| {
        audit.check(Tally { redirected, arrived: rx.arrived(), dropped });
        rx.set_written_off(audit.written_off());
    };
    let count = attached.receiving_shards;
    shards.try_with_queue(queue % count, queue / count, &mut check)
}

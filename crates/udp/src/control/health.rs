//! Watches whether AF_XDP really carries the traffic, and steps aside where it does not.

use std::sync::atomic::Ordering;

use super::audit::Audit;
use crate::{
    Stats,
    interface::{Attached, KernelReason},
    lock,
    program::{Sockets, layout},
};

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
    pub(super) fn audit(&mut self, attached: &Attached) {
        let before = self.deaf_queues();
        for (queue, audit) in self.audits.iter_mut().enumerate() {
            let was_deaf = audit.deaf;
            attached.audit(queue, audit);
            match (was_deaf, audit.deaf) {
                (false, true) => _ = self.sockets.unset(queue),
                (true, false) => _ = self.sockets.set(queue, attached.socket(queue)),
                _ => {}
            }
        }
        let interface = &attached.common.name;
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
            audit.deaf = self.sockets.set(queue, attached.socket(queue)).is_err();
        }
        self.publish(attached);
    }

    /// Brings [`Interface::kernel_reason`](crate::Interface::kernel_reason) up to date.
    pub(super) fn explain(&self, attached: &Attached) {
        let mut stats = Stats::default();
        attached.common.add_to(&mut stats);
        let kernel = stats.rx_kernel_packets + stats.tx_kernel_packets;
        let steering = lock(&attached.steering);
        let deaf = (self.deaf_queues() == self.audits.len())
            .then(|| "none of its queues delivers to our sockets".into());
        let elsewhere = (kernel >= PATIENCE).then_some(
            "all datagrams so far have passed other devices (such as loopback, a tunnel or a \
             macvlan), or have needed the kernel for NAT, IPsec or fragments",
        );
        let reason = match steering.obstacle().or(deaf) {
            Some(reason) => Some(KernelReason::Certain(reason)),
            None if stats.rx_xdp_packets + stats.tx_xdp_packets > 0 => None,
            None => steering.doubt().or(elsewhere).map(KernelReason::UntilFirstPacket),
        };
        drop(steering);

        let earlier = std::mem::replace(&mut *lock(&attached.kernel_reason), reason.clone());
        let interface = &attached.common.name;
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

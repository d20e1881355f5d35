//! Works out why traffic stays in the kernel, if it does, and logs each change.

use std::{
    collections::HashSet,
    mem::{self, Discriminant},
};

use qxdp_engine::{Nanos, SECOND};

use crate::{
    lock::lock,
    nic::{
        attached::Attached,
        reason::{ALL_DEAF, KernelReason},
    },
    shards::{PathCounts, Traffic},
    watched::TELLING_DATAGRAMS,
};

const ALL_ELSEWHERE: &str = "all datagrams so far have passed other devices (such as loopback, a \
    tunnel or a macvlan), have skipped the XDP hook, or have needed the kernel for NAT, IPsec or \
    fragments";

#[derive(Default)]
pub(super) struct Diagnosis {
    was_unbound: bool,
    /// The datagrams that took the kernel before the queues were bound, as in a handover.
    before_binding: u64,
    inbound: KernelStreak,
    outbound: KernelStreak,
    /// The reasons that come and go with the traffic are each logged only once.
    warned_of: HashSet<Discriminant<KernelReason>>,
}

impl Diagnosis {
    /// Brings [`Attached::kernel_reason`] up to date.
    pub(super) fn update(&mut self, attached: &Attached, traffic: Traffic) {
        let reason = self.find_reason(attached, traffic);
        let earlier = mem::replace(&mut *lock(&attached.status.kernel_reason), reason.clone());
        self.log(&attached.name, reason, earlier);
    }

    /// The most certain of the reasons that hold.
    fn find_reason(&mut self, attached: &Attached, traffic: Traffic) -> Option<KernelReason> {
        let unbound = lock(&attached.inventory).why_unbound();
        let total = traffic.total();
        if self.was_unbound {
            self.before_binding = total.kernel;
            self.inbound = KernelStreak::starting_at(traffic.inbound);
            self.outbound = KernelStreak::starting_at(traffic.outbound);
        }
        self.was_unbound = unbound.is_some();
        let is_not_receiving = self.inbound.update(traffic.inbound, attached.now());
        let is_not_sending = self.outbound.update(traffic.outbound, attached.now());
        if unbound.is_some() {
            return unbound;
        }

        let all_are_deaf = attached.are_all_deaf();
        let is_telling = total.kernel >= self.before_binding + TELLING_DATAGRAMS as u64;
        let steering = lock(&attached.steering);
        if let Some(obstacle) = steering.obstacle() {
            Some(KernelReason::Certain(obstacle))
        } else if all_are_deaf {
            Some(KernelReason::Certain(ALL_DEAF.into()))
        } else if let Some(restriction) = steering.restriction() {
            Some(KernelReason::Restricted(restriction))
        } else if total.xdp == 0
            && let Some(doubt) = steering.doubt().or(is_telling.then_some(ALL_ELSEWHERE))
        {
            Some(KernelReason::UntilFirstPacket(doubt))
        } else if is_not_receiving {
            Some(KernelReason::NotReceiving { xdp: traffic.inbound.xdp })
        } else if is_not_sending {
            Some(KernelReason::NotSending { xdp: traffic.outbound.xdp })
        } else {
            None
        }
    }

    fn log(
        &mut self,
        interface: &str,
        reason: Option<KernelReason>,
        earlier: Option<KernelReason>,
    ) {
        let Some(reason) = reason else {
            let was_warned_of = |earlier: KernelReason| {
                !earlier.is_partial() && !matches!(earlier, KernelReason::Intended(_))
            };
            if earlier.is_some_and(was_warned_of) {
                tracing::info!(interface, "AF_XDP is in use");
            }
            return;
        };
        match reason {
            // The binder and the steering have logged these themselves.
            KernelReason::Intended(_) | KernelReason::Declined(_) | KernelReason::Restricted(_) => {
            }
            KernelReason::NotReceiving { .. } | KernelReason::NotSending { .. } => {
                if self.warned_of.insert(mem::discriminant(&reason)) {
                    tracing::warn!(interface, "{}", reason.text());
                }
            }
            KernelReason::Certain(_) | KernelReason::UntilFirstPacket(_) => {
                if earlier.as_ref() != Some(&reason) {
                    tracing::warn!(interface, "nothing takes AF_XDP, because {}", reason.text());
                }
            }
        }
    }
}

/// A stretch of time in which one direction has had no datagram on AF_XDP.
#[derive(Default)]
struct KernelStreak {
    counts_at_start: PathCounts,
    /// When the first datagram of the streak was seen to take the kernel.
    first_at: Option<Nanos>,
}

impl KernelStreak {
    fn starting_at(counts: PathCounts) -> Self {
        Self { counts_at_start: counts, first_at: None }
    }

    /// Returns whether this direction's traffic is staying off the rings.
    fn update(&mut self, counts: PathCounts, now: Nanos) -> bool {
        if counts.xdp != self.counts_at_start.xdp {
            *self = Self::starting_at(counts);
        }
        let datagrams = counts.kernel.saturating_sub(self.counts_at_start.kernel);
        if datagrams == 0 {
            return false;
        }
        // A burst of new flows takes the kernel for a moment, so the streak must last a second.
        let first_at = *self.first_at.get_or_insert(now);
        now >= first_at + SECOND && datagrams >= TELLING_DATAGRAMS as u64
    }
}

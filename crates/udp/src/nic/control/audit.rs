//! Notices a queue that is *deaf*: the program redirects its packets, and its socket gets none.
//!
//! The kernel counts only some of the ways that this can happen. But each queue's
//! [gate](crate::nic::layout::Gate) counts the frames that the program has redirected, so the audit
//! compares that with what has reached the receive ring. It has two uses for the difference.
//!
//! - A frame that never arrives is never given back, so it would narrow the gate for good. The audit
//!   *writes it off*, and the ring then opens the gate by that much.
//! - If the losses last, the audit takes the queue's socket from the program, which then passes the
//!   queue's packets to the kernel. The queue is tried again later.

use std::{collections::HashMap, sync::atomic::Ordering, thread, time::Duration};

use qxdp_engine::{Gate as _, GatedRx, NicId};

use crate::{
    nic::{
        attached::Attached,
        inventory::{BoundQueue, Nic},
        layout,
    },
    shards::Shards,
};

/// The rounds after which a deaf queue is first tried again. Each try doubles them.
const FIRST_RETRY_ROUNDS: u64 = 300;
/// How often one round waits for a socket to finish its batch, over all queues. A reader may be
/// stuck in its closure, and routes must be answered all the same.
const MAX_WAITS: usize = 50;
const WAIT_TIME: Duration = Duration::from_micros(20);

#[derive(Default)]
pub(super) struct Auditor {
    /// An audit for each queue of each NIC.
    audits: HashMap<NicId, Vec<Audit>>,
    has_warned_of_other_device: bool,
}

impl Auditor {
    /// Runs one round for every queue.
    pub(super) fn run(&mut self, attached: &Attached, shards: &Shards) {
        let nics = attached.nics();
        self.audits.retain(|id, _| nics.iter().any(|nic| nic.id == *id));
        let mut waits = 0;
        for nic in &nics {
            let audits = self.audits_of(nic);
            for (queue, audit) in nic.queues.iter().zip(audits.iter_mut()) {
                let was_deaf = audit.deaf;
                while !try_audit(nic.id, queue, shards, audit) && waits < MAX_WAITS {
                    waits += 1;
                    thread::sleep(WAIT_TIME);
                }
                if was_deaf != audit.deaf {
                    _ = nic.set_steered(queue, !audit.deaf);
                }
            }
            if update_counters(nic, audits) {
                tracing::warn!(
                    interface = nic.name,
                    "the XDP program redirects packets that no socket receives, so the queues \
                     concerned now receive through the kernel: try another XDP mode, and report \
                     the output of `qxdp doctor --try`"
                );
            }
        }
        if !self.has_warned_of_other_device && attached.verdicts.total(layout::OTHER_DEVICE) > 0 {
            self.has_warned_of_other_device = true;
            tracing::warn!(
                interface = attached.name,
                "packets arrive by a device beneath this one, which our sockets cannot receive \
                 from, so they go through the kernel: open it again, or follow devices"
            );
        }
    }

    /// Gives deaf queues another chance, since a change to the device may have cured them.
    pub(super) fn retry_deaf_queues(&mut self, attached: &Attached) {
        for nic in attached.nics() {
            let audits = self.audits_of(&nic);
            for (queue, audit) in nic.queues.iter().zip(audits.iter_mut()) {
                if audit.deaf {
                    audit.deaf = nic.set_steered(queue, true).is_err();
                }
            }
            update_counters(&nic, audits);
        }
    }

    fn audits_of(&mut self, nic: &Nic) -> &mut [Audit] {
        let fresh = || nic.queues.iter().map(|_| Audit::default()).collect();
        self.audits.entry(nic.id).or_insert_with(fresh)
    }
}

/// Returns whether the NIC has just got its first deaf queue.
fn update_counters(nic: &Nic, audits: &[Audit]) -> bool {
    let undelivered = audits.iter().map(|audit| audit.undelivered).sum();
    // Frames that were only late lower the sum again, but a counter must never go back.
    nic.undelivered.fetch_max(undelivered, Ordering::Relaxed);
    let deaf = audits.iter().filter(|audit| audit.deaf).count() as u64;
    nic.deaf_queues.swap(deaf, Ordering::Relaxed) == 0 && deaf > 0
}

/// Runs one round of a queue's audit. Returns false if a socket is draining the queue's shard.
fn try_audit(nic: NicId, queue: &BoundQueue, shards: &Shards, audit: &mut Audit) -> bool {
    let redirected = queue.gate.redirected();
    // An idle queue costs neither a system call nor a lock.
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

/// A queue's counts of frames, since it opened.
#[derive(Clone, Copy, Debug, Default)]
struct Tally {
    /// Counted by the program. This is read before the other counts.
    redirected: u64,
    /// On the receive ring, or taken off it.
    arrived: u64,
    /// Dropped by the kernel, which counted them. It counts a chain once, so the chain's other
    /// frames are written off as undelivered.
    dropped: u64,
}

#[derive(Debug, Default)]
struct Audit {
    previous: Tally,
    /// Frames that vanished uncounted.
    undelivered: u64,
    /// The last round found losses too.
    losing: bool,
    deaf: bool,
    deaf_rounds: u64,
    retries: u32,
}

impl Audit {
    /// Whether there is anything to check, given the program's count.
    fn is_due(&self, redirected: u64) -> bool {
        self.deaf || self.losing || redirected != self.previous.arrived + self.written_off()
    }

    /// Frames that the program has counted and that will never arrive.
    fn written_off(&self) -> u64 {
        self.undelivered + self.previous.dropped
    }

    /// Call this in rounds that are far longer than a frame takes to reach the ring.
    fn check(&mut self, now: Tally) {
        let previous = std::mem::replace(&mut self.previous, now);
        let missing = |redirected: u64| redirected.saturating_sub(now.arrived + now.dropped);
        // Frames that were redirected since the last round may still be on their way, so only older
        // ones can be new losses. Earlier losses stand for as long as that many frames are missing.
        let still_missing = self.undelivered.min(missing(now.redirected));
        let undelivered = missing(previous.redirected).max(still_missing);
        let vanished = undelivered > self.undelivered;
        let silent = now.arrived == previous.arrived;
        let losing = vanished || silent && now.dropped > previous.dropped;
        if undelivered < self.undelivered {
            // The frames were only late, as on a virtual machine that was paused.
            self.deaf = false;
        } else if vanished && silent || losing && self.losing {
            // One round is enough if nothing at all arrived. Otherwise it takes two in a row, since
            // a link reset loses a few frames too.
            self.deaf = true;
        }
        self.deaf_rounds = if self.deaf { self.deaf_rounds + 1 } else { 0 };
        if self.deaf_rounds > FIRST_RETRY_ROUNDS << self.retries {
            self.deaf = false;
            self.retries += 1;
        }
        self.undelivered = undelivered;
        self.losing = losing;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Whether the queue is deaf after each round of `[redirected, arrived, dropped]`.
    fn play(rounds: &[[u64; 3]]) -> (Vec<bool>, u64) {
        let mut audit = Audit::default();
        let verdicts = rounds.iter().map(|&[redirected, arrived, dropped]| {
            if audit.is_due(redirected) {
                audit.check(Tally { redirected, arrived, dropped });
            }
            audit.deaf
        });
        (verdicts.collect(), audit.undelivered)
    }

    #[test]
    fn every_kind_of_lasting_loss_is_deafness() {
        assert_eq!(play(&[[1, 0, 0], [1, 0, 0]]), (vec![false, true], 1), "a lone packet");
        assert_eq!(play(&[[9, 0, 9], [20, 0, 20]]), (vec![false, true], 0), "the kernel drops all");
        let half = [[100, 50, 0], [300, 60, 0], [400, 110, 0]];
        assert_eq!(play(&half).0, [false, false, true], "most of the flows");
    }

    #[test]
    fn frames_in_flight_and_passing_losses_are_not() {
        assert_eq!(play(&[[64, 0, 0], [200, 150, 0], [200, 200, 0]]), (vec![false; 3], 0));
        let reset = [[10, 5, 0], [11, 6, 0], [11, 6, 0], [30, 25, 0], [30, 25, 0]];
        assert_eq!(play(&reset).1, 5);
        assert_eq!(play(&[[10, 5, 5], [20, 10, 10], [30, 15, 15]]).0, [false; 3]);
    }

    #[test]
    fn a_deaf_queue_is_tried_again_ever_more_rarely() {
        let rounds = [vec![[1, 0, 0]; 400], vec![[2, 0, 0]; 700]].concat();
        let deaf = play(&rounds).0;
        let changes: Vec<_> =
            (1..deaf.len()).filter(|&round| deaf[round] != deaf[round - 1]).collect();
        assert_eq!(changes, [1, 301, 401, 1001]);
    }

    #[test]
    fn frames_that_were_only_late_end_it() {
        assert_eq!(play(&[[3, 0, 0], [3, 0, 0], [3, 3, 0]]), (vec![false, true, false], 0));
    }
}

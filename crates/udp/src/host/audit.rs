//! Notices a queue that is deaf: the program redirects its packets, and its socket gets none.
//!
//! The kernel counts only some of the ways that this can happen. So the audit compares what the
//! program has redirected with what has reached the receive ring.

/// The rounds after which a deaf queue is first tried again. Each try doubles them.
const FIRST_RETRY: u64 = 300;

/// A queue's counts of frames, since it opened.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Tally {
    /// By the program. Read before the others.
    pub(crate) redirected: u64,
    /// On the receive ring, or taken off it.
    pub(crate) arrived: u64,
    /// Dropped by the kernel, which counted them. It counts a chain once, so the chain's other
    /// frames are written off as undelivered.
    pub(crate) dropped: u64,
}

#[derive(Debug, Default)]
pub(crate) struct Audit {
    previous: Tally,
    /// Frames that vanished uncounted.
    pub(crate) undelivered: u64,
    /// The last round found losses too.
    losing: bool,
    pub(crate) deaf: bool,
    deaf_rounds: u64,
    retries: u32,
}

impl Audit {
    /// Whether there is anything to check, given the program's count.
    pub(crate) fn is_due(&self, redirected: u64) -> bool {
        self.deaf || self.losing || redirected != self.previous.arrived + self.written_off()
    }

    /// Frames that the program has counted and that will never arrive.
    pub(crate) fn written_off(&self) -> u64 {
        self.undelivered + self.previous.dropped
    }

    /// Call this in rounds that are far longer than a frame takes to reach the ring.
    pub(crate) fn check(&mut self, now: Tally) {
        let previous = std::mem::replace(&mut self.previous, now);
        // Frames that were redirected since the last round may still be on their way.
        let missing = |redirected: u64| redirected.saturating_sub(now.arrived + now.dropped);
        let undelivered =
            missing(previous.redirected).max(self.undelivered.min(missing(now.redirected)));
        let vanished = undelivered > self.undelivered;
        let silent = now.arrived == previous.arrived;
        let losing = vanished || silent && now.dropped > previous.dropped;
        if undelivered < self.undelivered {
            // They were only late, as on a virtual machine that was paused.
            self.deaf = false;
        } else if vanished && silent || losing && self.losing {
            self.deaf = true;
        }
        self.deaf_rounds = if self.deaf { self.deaf_rounds + 1 } else { 0 };
        if self.deaf_rounds > FIRST_RETRY << self.retries {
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

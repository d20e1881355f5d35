//! The limit on challenge ACKs (RFC 5961, section 7).

use super::time::{Nanos, SECOND};

/// A connection may send `BURST` challenges at once, and then one in each `INTERVAL`.
const BURST: u64 = 5;
const INTERVAL: Nanos = SECOND / 2;

/// Each connection has its own limit. With a shared one, an attacker could count the challenges on
/// its own connection, and so learn whether a guess at another had drawn one (CVE-2016-5696).
#[derive(Clone, Copy, Default)]
pub(super) struct ChallengeLimit {
    /// When the whole burst is available again.
    refilled_at: Nanos,
}

impl ChallengeLimit {
    /// Counts a challenge, if one may be sent now.
    pub(super) fn admit(&mut self, now: Nanos) -> bool {
        let refilled_at = self.refilled_at.max(now) + INTERVAL;
        if refilled_at > now + BURST * INTERVAL {
            return false;
        }
        self.refilled_at = refilled_at;
        true
    }
}

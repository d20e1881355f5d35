//! Decides when new flows must give way, so that established ones can renew their leases.
//!
//! Every new flow starts in the companion, and renewals pass through it too. Under a flood that the
//! reader cannot keep up with, a renewal would be dropped there or read too late, and its flow would
//! join the flood. So while the companion has a standing queue, the XDP program drops the packets of
//! flows that have never taken the rings. A kernel socket would be dropping as many, at random.

use qxdp_engine::{MILLISECOND, Nanos};

/// A queue that lasts this long, and for this many datagrams, is more than a burst.
const STANDING_QUEUE: Nanos = 100 * MILLISECOND;
const LEAST_DATAGRAMS: usize = 256;
/// For as long as a flood goes on, the queue is kept far shorter than a lease's grace.
const QUEUE_UNDER_FLOOD: Nanos = 5 * MILLISECOND;
/// A flood is over once it has not filled the queue for this long.
const CALM: Nanos = 50 * MILLISECOND;

#[derive(Default)]
pub(super) struct Overload {
    /// When the companion was first read since it was last empty, and the datagrams read since.
    queue: Option<(Nanos, usize)>,
    flooded_until: Nanos,
    is_shedding: bool,
}

impl Overload {
    /// Takes one read of the companion. Returns whether to shed new flows, if that must be said.
    pub(super) fn note_read(&mut self, count: usize, is_empty: bool, now: Nanos) -> Option<bool> {
        if is_empty {
            self.queue = None;
            return std::mem::take(&mut self.is_shedding).then_some(false);
        }
        let (since, datagrams) = self.queue.get_or_insert((now, 0));
        *datagrams += count;
        self.is_shedding |= if now < self.flooded_until {
            now >= *since + QUEUE_UNDER_FLOOD
        } else {
            now >= *since + STANDING_QUEUE && *datagrams >= LEAST_DATAGRAMS
        };
        if self.is_shedding {
            self.flooded_until = now + CALM;
        }
        self.is_shedding.then_some(true)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Reads 32 datagrams each millisecond, and returns the time at which shedding began.
    fn first_shed(overload: &mut Overload, milliseconds: std::ops::Range<Nanos>) -> Option<Nanos> {
        milliseconds
            .into_iter()
            .find(|time| overload.note_read(32, false, time * MILLISECOND).is_some())
    }

    #[test]
    fn a_burst_is_queued_and_a_flood_is_shed_sooner_once_it_is_known() {
        let mut overload = Overload::default();
        assert_eq!(first_shed(&mut overload, 0..90), None);
        assert_eq!(overload.note_read(1, true, 90 * MILLISECOND), None);
        assert_eq!(first_shed(&mut overload, 100..999), Some(200));
        assert_eq!(overload.note_read(1, true, 210 * MILLISECOND), Some(false));
        assert_eq!(first_shed(&mut overload, 210..999), Some(215));
        overload.note_read(1, true, 220 * MILLISECOND);
        assert_eq!(first_shed(&mut overload, 300..390), None, "the flood is over");
    }

    #[test]
    fn a_reader_that_takes_its_time_over_a_few_datagrams_sheds_nothing() {
        let mut overload = Overload::default();
        assert!((0..100).all(|time| overload.note_read(1, false, time * STANDING_QUEUE).is_none()));
    }
}

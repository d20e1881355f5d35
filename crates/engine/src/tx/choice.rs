//! Chooses the cheaper path for each flow that may take either: its ring, or trains.
//!
//! A ring costs a little for each datagram, and the kernel a lot for each call. So the kernel is
//! cheaper for a train above some length, the NIC's *break-even*. Each flow keeps a score of what
//! trains would have saved, counted in datagrams. It moves to trains when the score is high and
//! back when the score is gone, so traffic near the break-even stays where it is.
//!
//! Neither move lets a datagram overtake an earlier one, which QUIC would take for a loss. A flow
//! leaves its ring behind a [`Fence`], and returns only when the kernel holds nothing of its socket.

use super::{
    SendingSocket,
    fences::Fence,
    kick::{self, HOLD_TIME, Moment},
    ring::Ring,
    rings::Rings,
    train::Train,
};
use crate::{
    stats::Counters,
    time::{Nanos, SECOND},
    transmit::Transmit,
};

/// Flows whose hashes collide in a table of this size share a score, and so move together.
const SLOTS: usize = 1 << 13;
/// A flow moves to trains at this score, which a response of under about 200 KB never reaches.
const SCORE_FOR_TRAINS: u8 = 128;
/// A flow that could not return to its ring tries again once it has used up this score.
const SCORE_AFTER_REFUSAL: u8 = 32;
/// A flow that pauses for this long starts with no score, as does the next flow in its slot.
const IDLE_TIME: Nanos = SECOND;

/// The path for one transmit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Choice {
    Ring,
    Train,
    /// Trains, once the ring has sent the flow's earlier frames.
    TrainAfter(Fence),
}

#[derive(Default)]
pub(super) struct Choices {
    /// The table is allocated for the first transmit that a train would make cheaper.
    slots: Vec<Slot>,
    /// The slot that is leaving its ring, and the fence that its flows wait for. One leaves at a time.
    leaving: Option<(usize, Fence)>,
}

#[derive(Clone, Copy, Default)]
struct Slot {
    sent_at: Nanos,
    score: u8,
    takes_trains: bool,
    /// The latest transmit could have been joined by the next.
    is_open: bool,
}

impl Choices {
    /// Ends a move whose fence has been passed. Call this before [`choose`](Self::choose).
    #[inline]
    pub(super) fn settle(&mut self, rings: &Rings, now: Nanos) {
        self.leaving.take_if(|(_, fence)| fence.is_passed(rings, now));
    }

    /// Scores a transmit that `ring` could take. `flow_hash` names its flow.
    #[inline]
    pub(super) fn choose(
        &mut self,
        flow_hash: impl FnOnce() -> u64,
        socket: SendingSocket<'_>,
        transmit: &Transmit<'_>,
        ring: &mut Ring,
        counters: &Counters,
        now: Nanos,
    ) -> Choice {
        if self.slots.is_empty() {
            let could_gain =
                |datagrams| transmit.segments().0 > datagrams || Train::can_start_with(transmit);
            if !ring.break_even.is_some_and(could_gain) {
                return Choice::Ring;
            }
            self.slots = vec![Slot::default(); SLOTS];
        }
        let index = flow_hash() as usize % SLOTS;
        if let Some((_, fence)) = self.leaving.filter(|&(leaving, _)| leaving == index) {
            return Choice::TrainAfter(fence);
        }

        let slot = &mut self.slots[index];
        slot.add_to_score(transmit, ring.break_even, now);
        if slot.takes_trains {
            if slot.score > 0 {
                return Choice::Train;
            }
            if socket.has_train || !(socket.is_kernel_drained)() {
                slot.score = SCORE_AFTER_REFUSAL;
                return Choice::Train;
            }
            slot.takes_trains = false;
            counters.tx_path_switches.add(1);
            return Choice::Ring;
        }
        if slot.score < SCORE_FOR_TRAINS || self.leaving.is_some() {
            return Choice::Ring;
        }
        kick::consider(ring, Moment::Service, now);
        // A fence counts frames in the order of the ring, and the backlog has another order.
        if ring.has_backlog() {
            return Choice::Ring;
        }
        slot.takes_trains = true;
        counters.tx_path_switches.add(1);
        if ring.is_drained() {
            return Choice::Train;
        }
        let fence = Fence::behind(ring, now);
        self.leaving = Some((index, fence));
        Choice::TrainAfter(fence)
    }
}

impl Slot {
    fn add_to_score(&mut self, transmit: &Transmit<'_>, break_even: Option<usize>, now: Nanos) {
        let pause = now.saturating_sub(self.sent_at);
        let earlier = if pause < IDLE_TIME { usize::from(self.score) } else { 0 };
        let joins_train = self.is_open && pause < HOLD_TIME;
        let score = match break_even {
            None => 0,
            Some(_) if joins_train => earlier + transmit.segments().0,
            Some(datagrams) => (earlier + transmit.segments().0).saturating_sub(datagrams),
        };
        self.score = u8::try_from(score).unwrap_or(u8::MAX);
        self.is_open = Train::can_start_with(transmit);
        self.sent_at = now;
    }
}

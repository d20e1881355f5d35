//! How much of a connection's bodies quinn may hold, and in what pieces it gets them.

use std::time::Duration;

use quinn::PathStats;

use crate::budget::{Budget, MIN_WINDOW_BYTES};

const MIN_PIECE_BYTES: u64 = 4 << 10;
const MAX_PIECE_BYTES: u64 = 256 << 10;
/// On a short path a piece lasts this long, since smaller ones would cost CPU and gain nothing.
const MIN_PIECE_TIME: Duration = Duration::from_millis(5);

/// quinn keeps a piece until all of its stream up to the piece's end is acknowledged. So after a
/// loss it keeps a little over two round trips of data: one until the loss is found, and one until
/// the repair is acknowledged. The third is for a congestion window that grows meanwhile.
const ROUND_TRIPS: u64 = 3;
/// Where packets are being lost, a repair may be lost too.
const ROUND_TRIPS_UNDER_LOSS: u64 = 4;

pub(super) struct Window {
    /// What quinn may hold, sent or not.
    pub(super) bytes: u64,
    /// The largest piece. Room comes back a piece at a time, so this bounds the wait for a turn.
    pub(super) piece_bytes: u64,
    /// What `bytes` would be if memory were plentiful.
    wanted_bytes: u64,
    lost_packets: u64,
}

impl Window {
    /// Follows the path, before a write from a chunk of `chunk_bytes`.
    pub(super) fn update(&mut self, path: &PathStats, chunk_bytes: u64, budget: &Budget) {
        let round_trips_per_piece = MIN_PIECE_TIME.div_duration_f32(path.rtt).max(0.25);
        let piece_bytes = (path.cwnd as f32 * round_trips_per_piece) as u64;
        self.piece_bytes = piece_bytes.clamp(MIN_PIECE_BYTES, MAX_PIECE_BYTES);

        let has_lost = path.lost_packets != self.lost_packets;
        self.lost_packets = path.lost_packets;
        let round_trips = if has_lost { ROUND_TRIPS_UNDER_LOSS } else { ROUND_TRIPS };
        let piece_bytes = self.piece_bytes.min(chunk_bytes);
        let wanted_bytes = path.cwnd.saturating_mul(round_trips).saturating_add(piece_bytes);
        self.wanted_bytes = self.wanted_bytes.max(wanted_bytes);
        self.bytes = budget.send_window(self.wanted_bytes);
    }

    /// Lets the window fall, by less than was written. It is needed most just after a loss, when
    /// the congestion window has been cut, and a model-based controller soon undoes its cuts.
    pub(super) fn decay(&mut self, written_bytes: u64) {
        self.wanted_bytes = self.wanted_bytes.saturating_sub(written_bytes / 2);
    }

    /// Forgets the past, when quinn holds nothing.
    pub(super) fn restart(&mut self) {
        self.wanted_bytes = 0;
    }
}

impl Default for Window {
    fn default() -> Self {
        Self {
            bytes: MIN_WINDOW_BYTES,
            piece_bytes: MIN_PIECE_BYTES,
            wanted_bytes: 0,
            lost_packets: 0,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const CHUNK_BYTES: u64 = 64 << 10;

    fn path(cwnd: u64, rtt: Duration, lost_packets: u64) -> PathStats {
        let mut path = PathStats::default();
        path.cwnd = cwnd;
        path.rtt = rtt;
        path.lost_packets = lost_packets;
        path
    }

    #[test]
    fn a_piece_is_a_quarter_of_a_long_round_trip_and_a_whole_chunk_on_a_short_one() {
        let budget = Budget::new(512 << 20);
        let mut window = Window::default();
        for (cwnd, rtt_us, expected) in [
            (100_000, 40_000, 25_000),
            (3000, 40_000, MIN_PIECE_BYTES),
            (30_000, 100, MAX_PIECE_BYTES),
            (u64::MAX, 0, MAX_PIECE_BYTES),
        ] {
            window.update(&path(cwnd, Duration::from_micros(rtt_us), 0), CHUNK_BYTES, &budget);
            assert_eq!(window.piece_bytes, expected);
        }
    }

    #[test]
    fn the_window_grows_at_once_with_the_path_or_a_loss_and_falls_slowly() {
        // This is 100 Mbit/s over 300 ms.
        const CWND: u64 = 3_750_000;
        let budget = Budget::new(512 << 20);
        let mut window = Window::default();
        let mut after = |written_bytes, cwnd, lost_packets| {
            window.decay(written_bytes);
            window.update(&path(cwnd, Duration::from_millis(300), lost_packets), 0, &budget);
            window.bytes
        };
        assert_eq!(after(0, CWND, 0), 3 * CWND);
        assert_eq!(after(0, CWND, 1), 4 * CWND);
        assert_eq!(after(2 * CWND, CWND / 2, 1), 3 * CWND);
        assert_eq!(after(10 * CWND, CWND / 2, 1), 3 * CWND / 2);
    }
}

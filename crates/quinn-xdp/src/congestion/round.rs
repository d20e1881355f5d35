//! Measures a connection one round trip at a time.
//!
//! A round ends when a packet that was sent during it is acknowledged. quinn keeps no state for a
//! controller in its packets, and one sample for each round needs none.

use std::time::Instant;

/// The round trip of a smaller round depends too much on one delayed ACK to be used.
pub(super) const MIN_ROUND_PACKETS: f64 = 4.0;
/// [`StandingRtt`] looks at one to two groups of this size, which is about one of quinn's bursts.
const GROUP_PACKETS: u32 = 8;

/// What one round delivered. Times are in seconds.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Round {
    pub(super) duration: f64,
    pub(super) bytes: f64,
    /// The delivery rate, in bytes a second.
    pub(super) rate: f64,
    /// The mean time from sending a byte to its acknowledgement.
    pub(super) rtt: f64,
    /// The shortest round trip of any packet.
    pub(super) shortest_rtt: f64,
    /// The most that a packet's round trip exceeded that of the packet before, beyond what a
    /// growing queue explains.
    pub(super) largest_rise: f64,
    /// Whether something other than the window held the sender back, so that the path may carry
    /// more than `rate`.
    pub(super) is_app_limited: bool,
}

impl Round {
    pub(super) fn has_reliable_rtt(&self, mtu: f64) -> bool {
        self.bytes >= MIN_ROUND_PACKETS * mtu
    }
}

#[derive(Clone, Debug)]
pub(super) struct RoundMeter {
    started: Instant,
    /// When the newest acknowledged packet was sent, as of the round's start and as of now.
    first_sent: Instant,
    last_sent: Instant,
    bytes: f64,
    /// The sum of each byte's round trip.
    byte_seconds: f64,
    shortest_rtt: f64,
    last_rtt: f64,
    largest_rise: f64,
    /// Whether the sender left its window unused in this round, and in the round before, which sent
    /// the packets that this one delivers.
    is_app_limited: bool,
    was_app_limited: bool,
    /// Whether half of the window has been in flight in this round.
    has_used_window: bool,
    /// The delivered bytes of the burst that was sent at `last_sent`, and of the largest burst yet.
    burst: f64,
    longest_burst: f64,
}

impl RoundMeter {
    pub(super) fn new(now: Instant) -> Self {
        Self {
            started: now,
            first_sent: now,
            last_sent: now,
            bytes: 0.0,
            byte_seconds: 0.0,
            shortest_rtt: f64::MAX,
            last_rtt: f64::MAX,
            largest_rise: 0.0,
            is_app_limited: true,
            was_app_limited: true,
            has_used_window: false,
            burst: 0.0,
            longest_burst: 0.0,
        }
    }

    pub(super) fn on_ack(&mut self, sent: Instant, bytes: f64, rtt: f64) {
        // Other flows may have lengthened the queue between the two packets, but only so fast.
        let rise = rtt - self.last_rtt - 2.0 * seconds(self.last_sent, sent);
        self.largest_rise = self.largest_rise.max(rise);
        self.last_rtt = rtt;
        self.burst = if sent == self.last_sent { self.burst + bytes } else { bytes };
        self.longest_burst = self.longest_burst.max(self.burst);
        self.last_sent = self.last_sent.max(sent);
        self.bytes += bytes;
        self.byte_seconds += bytes * rtt;
        self.shortest_rtt = self.shortest_rtt.min(rtt);
    }

    /// Takes the share of the window that was in flight before an ACK, and whether quinn had run
    /// out of data. quinn does not say when the sender's core or socket is the limit.
    pub(super) fn note_use(&mut self, share: f64, is_out_of_data: bool) {
        self.is_app_limited |= is_out_of_data && share < 0.75;
        self.has_used_window |= share >= 0.5;
    }

    /// The most bytes that were sent at one instant and delivered.
    pub(super) fn longest_burst(&self) -> f64 {
        self.longest_burst
    }

    /// The most that the round so far shows the path to deliver in `rtt`.
    pub(super) fn delivered_in(&self, rtt: f64, now: Instant) -> f64 {
        self.bytes * rtt / seconds(self.started, now).max(rtt)
    }

    /// Returns the round if this ACK has ended it, and starts the next.
    pub(super) fn on_end_acks(&mut self, now: Instant) -> Option<Round> {
        if self.last_sent < self.started || self.bytes == 0.0 {
            return None;
        }
        let duration = seconds(self.started, now);
        // ACKs that were held up arrive faster than the path delivers, but no path delivers faster
        // than we send.
        let interval = duration.max(seconds(self.first_sent, self.last_sent)).max(1e-6);
        let round = Round {
            duration,
            bytes: self.bytes,
            rate: self.bytes / interval,
            rtt: self.byte_seconds / self.bytes,
            shortest_rtt: self.shortest_rtt,
            largest_rise: self.largest_rise,
            is_app_limited: self.is_app_limited || self.was_app_limited || !self.has_used_window,
        };
        *self = Self {
            started: now,
            first_sent: self.last_sent,
            bytes: 0.0,
            byte_seconds: 0.0,
            shortest_rtt: f64::MAX,
            largest_rise: 0.0,
            is_app_limited: false,
            was_app_limited: self.is_app_limited,
            has_used_window: false,
            ..*self
        };
        Some(round)
    }
}

/// The shortest round trip of the latest packets, in seconds.
///
/// The first packet of a burst does not wait behind the others, so this shows only a queue that stands.
#[derive(Clone, Debug, Default)]
pub(super) struct StandingRtt {
    /// The shortest of the group that is being filled, and of the group before it.
    groups: [f64; 2],
    packets: u32,
}

impl StandingRtt {
    pub(super) fn note(&mut self, rtt: f64) {
        let [current, previous] = self.groups;
        self.groups = match self.packets {
            0 if current == 0.0 => [rtt; 2],
            0 => [rtt, current],
            _ => [current.min(rtt), previous],
        };
        self.packets = (self.packets + 1) % GROUP_PACKETS;
    }

    /// Returns 0 before the first packet.
    pub(super) fn get(&self) -> f64 {
        self.groups[0].min(self.groups[1])
    }
}

pub(super) fn seconds(from: Instant, to: Instant) -> f64 {
    to.saturating_duration_since(from).as_secs_f64()
}

//! Joins a flow's consecutive transmits, so that the kernel takes up to 64 KiB in one call.
//!
//! quinn hands over at most ten datagrams at a time. Most of what GSO costs is paid for each call,
//! so a *train* of 45 costs little more than those ten.

use std::net::{IpAddr, SocketAddr};

use qxdp_wire::Ecn;

use crate::transmit::Transmit;

/// A transmit with fewer datagrams is all that its sender had, so nothing is held for it.
const LONG_TRANSMIT_DATAGRAMS: usize = 8;

/// Datagrams for one peer that wait to leave together. An empty train keeps its buffer.
#[derive(Debug, Default)]
pub struct Train {
    /// `None` while the train is empty.
    head: Option<Head>,
    contents: Vec<u8>,
}

/// What all datagrams of one GSO call must have in common.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Head {
    destination: SocketAddr,
    source_ip: Option<IpAddr>,
    ecn: Ecn,
    segment_size: usize,
}

impl Head {
    fn of(transmit: &Transmit<'_>, segment_size: usize) -> Self {
        let Transmit { destination, source_ip, ecn, .. } = *transmit;
        Self { destination, source_ip, ecn, segment_size }
    }

    /// The bytes of a train that is as long as one call allows.
    fn full_bytes(&self) -> usize {
        self.segment_size * Transmit::segments_per_call(self.segment_size)
    }
}

impl Train {
    /// Whether more is likely to follow a transmit, and could join it.
    #[inline]
    pub fn can_start_with(transmit: &Transmit<'_>) -> bool {
        let (count, size) = transmit.segments();
        count >= LONG_TRANSMIT_DATAGRAMS && transmit.contents.len() == count * size
    }

    /// Whether no datagram waits.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.head.is_none()
    }

    /// The number of datagrams that wait.
    pub fn datagrams(&self) -> usize {
        self.all().map_or(0, |all| all.segments().0)
    }

    /// Whether a transmit can go behind the datagrams that wait. None can while some are due.
    pub fn can_take(&self, transmit: &Transmit<'_>) -> bool {
        let Some(head) = self.head else {
            return false;
        };
        let (count, size) = transmit.segments();
        // Only the last datagram of a call may be shorter than the others, and none may be empty.
        let fits =
            size == head.segment_size || count == 1 && (1..head.segment_size).contains(&size);
        fits && head == Head::of(transmit, head.segment_size) && self.due().is_none()
    }

    /// Adds a transmit that the train [can take](Self::can_take), or starts an empty train with it.
    pub fn push(&mut self, transmit: &Transmit<'_>) {
        self.head.get_or_insert_with(|| Head::of(transmit, transmit.segments().1));
        self.contents.extend_from_slice(transmit.contents);
    }

    /// The datagrams that would gain nothing by waiting: those that fill whole calls, or all of
    /// them once a short one has ended the train.
    pub fn due(&self) -> Option<Transmit<'_>> {
        let head = self.head?;
        let bytes = self.contents.len();
        if !bytes.is_multiple_of(head.segment_size) {
            return self.all();
        }
        self.first(bytes - bytes % head.full_bytes())
    }

    /// All datagrams that wait.
    pub fn all(&self) -> Option<Transmit<'_>> {
        self.first(self.contents.len())
    }

    /// Forgets the first `count` datagrams, which have been sent or dropped.
    pub fn remove(&mut self, count: usize) {
        let size = self.head.map_or(0, |head| head.segment_size);
        self.contents.drain(..self.contents.len().min(count * size));
        if self.contents.is_empty() {
            self.head = None;
        }
    }

    fn first(&self, bytes: usize) -> Option<Transmit<'_>> {
        let head = self.head.filter(|_| bytes > 0)?;
        let mut transmit = Transmit::new(head.destination, &self.contents[..bytes]);
        transmit.source_ip = head.source_ip;
        transmit.ecn = head.ecn;
        transmit.segment_size = Some(head.segment_size);
        Some(transmit)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::address;

    fn transmit(contents: &[u8], size: usize) -> Transmit<'_> {
        let mut transmit = Transmit::new(address("192.0.2.2:2"), contents);
        transmit.segment_size = Some(size);
        transmit
    }

    #[test]
    fn only_a_long_transmit_of_whole_datagrams_starts_a_train() {
        let starts = |bytes: usize| Train::can_start_with(&transmit(&[0; 1000][..bytes], 100));
        assert_eq!(
            [0, 100, 700, 800, 999, 1000].map(starts),
            [false, false, false, true, false, true]
        );
    }

    #[test]
    fn transmits_of_ten_leave_in_calls_of_64_kib() {
        let mut train = Train::default();
        let mut calls = Vec::new();
        for _ in 0..9 {
            train.push(&transmit(&[0; 14_520], 1452));
            let due = train.due().map_or(0, |due| due.segments().0);
            calls.push(due);
            train.remove(due);
        }
        assert_eq!(calls, [0, 0, 0, 0, 45, 0, 0, 0, 45]);
        assert!(train.is_empty());
    }

    /// Each datagram, with all that its receiver could tell it by.
    fn datagrams(transmit: &Transmit<'_>) -> Vec<(Head, Vec<u8>)> {
        let (count, size) = transmit.segments();
        let datagram = |index| (Head::of(transmit, 0), transmit.payloads(index, 1, size).to_vec());
        (0..count).map(datagram).collect()
    }

    #[test]
    fn joining_changes_no_datagram_and_no_order() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut train = Train::default();
        let mut offered = Vec::new();
        let mut sent = Vec::new();
        let mut joined = 0;
        for round in 0..2000 {
            let mut is_rare = || random.u8(..12) == 0;
            let size = if is_rare() { 9000 } else { 40 };
            let count = if is_rare() { 1 } else { 10 };
            let bytes = count * size - if is_rare() { size / 2 } else { 0 };
            let contents = vec![round as u8; if is_rare() { 0 } else { bytes }];
            let mut next = transmit(&contents, size);
            next.ecn = if is_rare() { Ecn::NotEct } else { Ecn::Ect0 };
            next.source_ip = is_rare().then(|| address("192.0.2.9:9").ip());
            next.destination.set_port(if is_rare() { 3 } else { 2 });
            offered.extend(datagrams(&next));

            if train.can_take(&next) {
                joined += 1;
            } else {
                sent.extend(train.all().iter().flat_map(datagrams));
                train.remove(Transmit::MAX_SEGMENTS * 2);
                if !Train::can_start_with(&next) {
                    sent.extend(datagrams(&next));
                    continue;
                }
            }
            train.push(&next);
            // The kernel takes any number of those that are due.
            let mut due = train.due().as_ref().map_or(Vec::new(), datagrams);
            due.truncate(random.usize(..200));
            train.remove(due.len());
            sent.extend(due);
        }
        sent.extend(train.all().iter().flat_map(datagrams));
        assert!(sent == offered && joined > 400, "{joined}");
    }
}

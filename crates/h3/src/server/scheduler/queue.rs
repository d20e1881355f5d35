//! Which response writes next, and how much. This module has no I/O, lock or clock.
//!
//! Responses are ranked in *levels*: by urgency, and within an urgency the short before the long.
//! Of the responses that can write, those of the best level *lead*, and take turns. That is the
//! first one that is not incremental, which is of no use until it is whole, or else all of them. The
//! rest take turns at a small share.

use std::task::Waker;

use super::window::Window;
use crate::protocol::Priority;

const LEVELS: usize = 2 * (Priority::LEAST_URGENT as usize + 1);
/// A body up to this size delays the others so little that it goes first within its urgency.
const SHORT_BODY_BYTES: u64 = 16 << 10;
/// Leaders divide a piece among them, but not below this, since each turn costs CPU.
const MIN_DIVIDED_PIECE_BYTES: u64 = 16 << 10;
/// The most that a response writes in a turn of the small share.
const SHARE_PIECE_BYTES: u64 = 8 << 10;
/// The leaders write this many bytes for each byte of a response that is just as urgent.
const LEAD_OVER_EQUAL: u64 = 3;
/// The leaders write this many bytes for each byte of a less urgent response.
const LEAD_OVER_LESS_URGENT: u64 = 15;
/// The least that a piece counts for, so that a reader cannot make tiny ones without bound.
const MIN_COUNTED_BYTES: u64 = 512;
/// The clock advances by this much for each window of bytes that is written.
const TICKS_PER_WINDOW: u64 = 1 << 16;
/// quinn's priorities have 32 bits, so they are coarser than the clock.
const TICKS_PER_PRIORITY: u64 = 1 << 8;

/// What a response is writing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Part {
    /// Goes before every body, and needs no room in the window.
    Head,
    Body,
}

/// The right to write one piece.
#[derive(Clone, Copy, Debug)]
pub(super) struct Turn {
    pub(super) max_bytes: u64,
    /// The level that the piece counts under. A turn of the small share borrows the leaders'.
    level: usize,
    role: Role,
}

#[derive(Clone, Copy, Debug)]
enum Role {
    Head,
    Leader,
    /// The leaders are owed `lead` bytes for each byte of this turn.
    Sharer {
        lead: u64,
    },
}

/// The room that a piece takes in the window.
#[derive(Clone, Copy)]
pub(super) struct Room {
    level: usize,
    bytes: u64,
}

struct Writer {
    stream: u64,
    priority: Priority,
    is_short: bool,
    part: Part,
    /// False while the response waits for flow control, the disk or memory.
    is_ready: bool,
    /// Whether quinn has asked for another try since the current turn began.
    is_unblocked: bool,
    /// The writer with the lowest number has waited longest.
    queue_number: u64,
    /// What the writer has written since it got that number.
    written_bytes: u64,
    task: Waker,
}

impl Writer {
    fn level(&self) -> usize {
        2 * usize::from(self.priority.urgency) + usize::from(!self.is_short)
    }
}

#[derive(Default)]
pub(super) struct Queue {
    pub(super) window: Window,
    writers: Vec<Writer>,
    /// What quinn holds of each level.
    held_bytes: [u64; LEVELS],
    /// What the leaders may write before the next turn of the small share.
    lead_bytes: u64,
    last_queue_number: u64,
    clock_ticks: u64,
}

impl Queue {
    pub(super) fn add_head(&mut self, stream: u64) {
        self.add(stream, Part::Head, Priority { urgency: 0, is_incremental: false }, true);
    }

    pub(super) fn add_body(&mut self, stream: u64, priority: Priority, len: u64) {
        self.add(stream, Part::Body, priority, len <= SHORT_BODY_BYTES);
    }

    pub(super) fn remove(&mut self, stream: u64) {
        self.writers.retain(|writer| writer.stream != stream);
        self.wake_next();
    }

    /// Returns `false` if the body of that stream is not in the queue.
    pub(super) fn set_priority(&mut self, stream: u64, priority: Priority) -> bool {
        let Some(writer) = self.writer(stream).filter(|writer| writer.part == Part::Body) else {
            return false;
        };
        writer.priority = priority;
        self.wake_next();
        true
    }

    /// Gives a response its turn, or else wakes `task` when it is worth asking again.
    pub(super) fn ask(&mut self, stream: u64, task: &Waker) -> Option<Turn> {
        let writer = self.writer(stream)?;
        writer.is_ready = true;
        writer.is_unblocked = false;
        writer.task.clone_from(task);
        let (next, turn) = self.next()?;
        if next.stream != stream {
            next.task.wake_by_ref();
            return None;
        }
        Some(turn)
    }

    /// The priority for quinn of a stream that is about to write in `turn`. Heads keep quinn's
    /// default of 0, which goes before any other.
    ///
    /// quinn holds round trips of unsent data, and always sends from the stream with the highest
    /// priority. A priority for each level would strand that data behind a long urgent response.
    /// So the priority is a deadline, a window later for each level: urgent data overtakes what
    /// quinn holds, but only for so long.
    pub(super) fn send_priority(&self, turn: Turn) -> Option<i32> {
        if matches!(turn.role, Role::Head) {
            return None;
        }
        let deadline = self.clock_ticks + turn.level as u64 * TICKS_PER_WINDOW;
        Some(-1 - i32::try_from(deadline / TICKS_PER_PRIORITY).unwrap_or(i32::MAX))
    }

    /// Records that quinn took `bytes` in a turn. The caller must later [`release`](Self::release)
    /// their room, and must next ask again, stand aside or leave.
    pub(super) fn wrote(&mut self, stream: u64, turn: Turn, bytes: u64) -> Room {
        let room = Room { level: turn.level, bytes: bytes.max(MIN_COUNTED_BYTES) };
        self.held_bytes[room.level] += room.bytes;
        self.window.decay(bytes);
        self.clock_ticks += (bytes * TICKS_PER_WINDOW).div_ceil(self.window.bytes);
        match turn.role {
            Role::Head => return room,
            Role::Leader => self.lead_bytes = self.lead_bytes.saturating_sub(bytes),
            Role::Sharer { lead } => self.lead_bytes += lead * bytes,
        }
        // A writer keeps its place until it has had a full piece, whatever the size of its chunks.
        self.last_queue_number += 1;
        let queue_number = self.last_queue_number;
        if let Some(writer) = self.writer(stream) {
            writer.written_bytes += bytes;
            if writer.written_bytes >= turn.max_bytes {
                writer.written_bytes = 0;
                writer.queue_number = queue_number;
            }
        }
        room
    }

    /// Records that quinn has dropped a piece.
    pub(super) fn release(&mut self, room: Room) {
        self.held_bytes[room.level] -= room.bytes;
        self.wake_next();
    }

    /// Passes a response over until it asks again.
    pub(super) fn stand_aside(&mut self, stream: u64) {
        if let Some(writer) = self.writer(stream) {
            writer.is_ready = false;
        }
        self.wake_next();
    }

    /// Records that flow control let quinn take nothing in a turn.
    pub(super) fn block(&mut self, stream: u64) {
        if let Some(writer) = self.writer(stream) {
            // On another thread, quinn may have unblocked the stream already.
            writer.is_ready = writer.is_unblocked;
        }
        self.wake_next();
    }

    /// Records that quinn may take more of a stream.
    pub(super) fn unblock(&mut self, stream: u64) {
        if let Some(writer) = self.writer(stream) {
            writer.is_ready = true;
            writer.is_unblocked = true;
        }
        self.wake_next();
    }

    fn add(&mut self, stream: u64, part: Part, priority: Priority, is_short: bool) {
        if self.writers.is_empty() && self.held_bytes == [0; LEVELS] {
            self.window.restart();
            self.clock_ticks = 0;
            // A connection's first round trips are short of room, and belong to the leaders.
            self.lead_bytes = LEAD_OVER_LESS_URGENT * SHARE_PIECE_BYTES;
        }
        self.last_queue_number += 1;
        self.writers.push(Writer {
            stream,
            priority,
            is_short,
            part,
            is_ready: false,
            is_unblocked: false,
            queue_number: self.last_queue_number,
            written_bytes: 0,
            task: Waker::noop().clone(),
        });
    }

    fn wake_next(&self) {
        if let Some((next, _)) = self.next() {
            next.task.wake_by_ref();
        }
    }

    fn next(&self) -> Option<(&Writer, Turn)> {
        let ready = || self.writers.iter().filter(|writer| writer.is_ready);
        let first = ready().min_by_key(|writer| {
            (writer.part, writer.level(), writer.priority.is_incremental, writer.stream)
        })?;
        let level = first.level();
        if first.part == Part::Head {
            return Some((first, Turn { max_bytes: u64::MAX, level, role: Role::Head }));
        }
        if !self.has_room(level) {
            return None;
        }

        let mut leader = first;
        let mut leaders = 0;
        let mut sharer: Option<&Writer> = None;
        for writer in ready() {
            let is_in_order = first.priority.is_incremental || writer.stream == first.stream;
            if writer.level() == level && is_in_order {
                leaders += 1;
                if writer.queue_number < leader.queue_number {
                    leader = writer;
                }
            } else if sharer.is_none_or(|sharer| writer.queue_number < sharer.queue_number) {
                sharer = Some(writer);
            }
        }

        let piece_bytes = self.window.piece_bytes;
        if let Some(sharer) = sharer.filter(|_| self.lead_bytes == 0) {
            let is_equal = sharer.priority.urgency == first.priority.urgency;
            let lead = if is_equal { LEAD_OVER_EQUAL } else { LEAD_OVER_LESS_URGENT };
            let max_bytes = piece_bytes.min(SHARE_PIECE_BYTES);
            return Some((sharer, Turn { max_bytes, level, role: Role::Sharer { lead } }));
        }
        let mut max_bytes = piece_bytes / leaders;
        if sharer.is_some() {
            max_bytes = max_bytes.min(self.lead_bytes);
        }
        let max_bytes = max_bytes.max(MIN_DIVIDED_PIECE_BYTES).min(piece_bytes);
        Some((leader, Turn { max_bytes, level, role: Role::Leader }))
    }

    /// Where lower levels have filled the window, a higher one may exceed it by half, and so need
    /// not wait for an acknowledgement.
    fn has_room(&self, level: usize) -> bool {
        let ahead: u64 = self.held_bytes[..=level].iter().sum();
        let behind: u64 = self.held_bytes[level + 1..].iter().sum();
        ahead < self.window.bytes && ahead + behind < self.window.bytes + self.window.bytes / 2
    }

    fn writer(&mut self, stream: u64) -> Option<&mut Writer> {
        self.writers.iter_mut().find(|writer| writer.stream == stream)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LONG: u64 = 1 << 30;

    /// A queue in which writer `n` has stream `n`, and all are ready.
    fn queue(writers: &[(u8, bool, u64)]) -> Queue {
        let mut queue = Queue::default();
        for (stream, &(urgency, is_incremental, len)) in (0..).zip(writers) {
            queue.add_body(stream, Priority { urgency, is_incremental }, len);
            queue.ask(stream, Waker::noop());
        }
        queue
    }

    /// Takes the next turn in full. Returns its stream, its priority for quinn, and its room.
    fn take_turn(queue: &mut Queue) -> Option<(u64, i32, Room)> {
        let (writer, turn) = queue.next()?;
        let stream = writer.stream;
        let priority = queue.send_priority(turn)?;
        Some((stream, priority, queue.wrote(stream, turn, turn.max_bytes)))
    }

    /// The percentage of many turns that each writer gets.
    fn shares(queue: &mut Queue) -> Vec<u64> {
        let mut turns = vec![0; queue.writers.len()];
        for _ in 0..10_000 {
            let (stream, _, room) = take_turn(queue).unwrap();
            turns[stream as usize] += 1;
            queue.release(room);
        }
        turns.iter().map(|turns| (turns + 50) / 100).collect()
    }

    #[test]
    fn each_mixture_of_priorities_gets_its_shares() {
        for (writers, expected) in [
            (&[(3, true, LONG); 4][..], &[25, 25, 25, 25][..]),
            (&[(3, false, LONG); 6], &[75, 5, 5, 5, 5, 5]),
            (&[(5, true, LONG), (0, false, LONG), (7, false, LONG)], &[3, 94, 3]),
            (&[(3, false, LONG), (3, true, LONG)], &[75, 25]),
            (&[(3, true, LONG), (3, true, 100)], &[25, 75]),
            (&[(2, true, LONG), (3, true, 100)], &[94, 6]),
        ] {
            assert_eq!(shares(&mut queue(writers)), expected, "{writers:?}");
        }
    }

    #[test]
    fn a_writer_that_waits_for_its_reader_or_the_disk_is_passed_over() {
        let mut queue = queue(&[(0, false, LONG), (0, false, LONG), (7, false, LONG)]);
        queue.block(0);
        queue.stand_aside(1);
        assert_eq!(shares(&mut queue), [0, 0, 100]);
        queue.unblock(0);
        assert_eq!(shares(&mut queue), [94, 0, 6]);
    }

    #[test]
    fn a_wake_up_that_overtakes_the_news_of_the_block_is_not_lost() {
        let mut queue = queue(&[(3, true, LONG)]);
        queue.unblock(0);
        queue.block(0);
        assert!(queue.next().is_some());
    }

    #[test]
    fn a_full_window_admits_heads_and_half_as_much_again_of_more_urgent_bodies() {
        let mut queue = queue(&[(5, true, LONG)]);
        let fill = |queue: &mut Queue| -> u64 {
            std::iter::from_fn(|| take_turn(queue)).map(|(_, _, room)| room.bytes).sum()
        };
        assert_eq!(fill(&mut queue), queue.window.bytes);
        for (stream, urgency, expected) in [(1, 5, 0), (2, 1, queue.window.bytes / 2), (3, 0, 0)] {
            queue.add_head(stream);
            assert!(queue.ask(stream, Waker::noop()).is_some());
            queue.remove(stream);
            queue.add_body(stream, Priority { urgency, is_incremental: true }, LONG);
            queue.ask(stream, Waker::noop());
            assert_eq!(fill(&mut queue), expected);
        }
    }

    #[test]
    fn urgent_data_overtakes_what_quinn_holds_for_two_windows_a_step() {
        let mut queue = queue(&[(5, true, LONG)]);
        let (_, overtaken, _) = take_turn(&mut queue).unwrap();
        queue.remove(0);
        queue.add_body(1, Priority { urgency: 3, is_incremental: false }, LONG);
        queue.ask(1, Waker::noop());
        let mut overtaking_bytes = 0;
        while let Some((_, _, room)) = take_turn(&mut queue).filter(|turn| turn.1 >= overtaken) {
            overtaking_bytes += room.bytes;
            queue.release(room);
        }
        assert_eq!(overtaking_bytes, 4 * queue.window.bytes);
    }
}

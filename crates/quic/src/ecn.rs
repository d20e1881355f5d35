//! Connecting over a path that drops the packets which carry an ECN mark (RFC 9000, 13.4.2).
//!
//! quinn and noq mark from their first packet, and stop only when an acknowledgement fails to count
//! the marks. On such a path no acknowledgement ever comes. So once a connection has had to repeat
//! its Initial packet, the socket leaves the mark off all that the connection sends. The first
//! acknowledgement then makes the library stop marking too.
//!
//! The socket goes on removing marks after that, since the library starts to mark again for each
//! new address of its peer. A connection is known by the tokio task that sends for it, which is
//! the one thing that outlasts its addresses and its connection IDs.
//!
//! Both tables are shared by the process's sockets, so that a connection can move to another
//! socket. They take 640 KiB at most, and no memory until they are written to.

use std::{
    hash::{BuildHasher, Hash},
    sync::{
        LazyLock,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    time::Instant,
};

use foldhash::quality::FixedState;
use qxdp_udp::{Ecn, Transmit};

use crate::header;

/// An Initial that comes this long after the first with the same IDs is taken for a repeat. The
/// packets of one flight are closer together, and the first probe timeout is a second by default.
const REPEAT_AFTER_MS: u32 = 500;

/// With 10,000 new connections a second, five entries in six last until the first probe timeout. A
/// handshake that has lost its entry gets another, and so waits for one more timeout.
static FIRST_INITIALS: FirstInitials<{ 1 << 16 }> = FirstInitials::new();
static UNMARKED_TASKS: TaskSet<{ 1 << 14 }> = TaskSet::new();
static EPOCH: LazyLock<Instant> = LazyLock::new(Instant::now);

/// A copy of `transmit` without its mark, if it has a mark that its path may drop.
#[inline]
pub(crate) fn without_doubtful_mark<'a>(transmit: &Transmit<'a>) -> Option<Transmit<'a>> {
    let is_doubtful = (header::is_long_header(transmit.contents) || !UNMARKED_TASKS.is_empty())
        && transmit.ecn != Ecn::NotEct
        && is_on_doubtful_path(transmit);
    is_doubtful.then(|| {
        let mut unmarked = *transmit;
        unmarked.ecn = Ecn::NotEct;
        unmarked
    })
}

fn is_on_doubtful_path(transmit: &Transmit<'_>) -> bool {
    let task = tokio::task::try_id();
    // A client's destination ID changes once it has heard from the server. So the Initial of its
    // second flight is no repeat, however long the round trip is.
    let is_repeat = header::initial_ids(transmit.contents).is_some_and(|ids| {
        let now_ms = EPOCH.elapsed().as_millis() as u32;
        FIRST_INITIALS.age_ms((transmit.destination, ids), now_ms) >= REPEAT_AFTER_MS
    });
    let Some(task) = task else {
        return is_repeat;
    };
    if is_repeat {
        UNMARKED_TASKS.insert(task);
    }
    is_repeat || UNMARKED_TASKS.contains(task)
}

/// When each recent handshake sent its first Initial. A newer handshake replaces an older one with
/// the same index.
///
/// An entry has the upper half of the handshake's hash, and then the time in milliseconds.
struct FirstInitials<const N: usize>([AtomicU64; N]);

impl<const N: usize> FirstInitials<N> {
    const fn new() -> Self {
        Self([const { AtomicU64::new(0) }; N])
    }

    /// The time since the first call for `handshake`.
    fn age_ms(&self, handshake: impl Hash, now_ms: u32) -> u32 {
        let hash = hash_of(handshake);
        let slot = &self.0[hash as usize % N];
        let entry = slot.load(Relaxed);
        if entry >> 32 == hash >> 32 {
            return now_ms.wrapping_sub(entry as u32);
        }
        slot.store(hash >> 32 << 32 | u64::from(now_ms), Relaxed);
        0
    }
}

/// A set of hashes of tasks' IDs, in which a newer member replaces an older one with the same index.
///
/// A task looks only for the entry that it made itself, so relaxed ordering is enough.
struct TaskSet<const N: usize> {
    /// Until this is set, a packet with a short header costs no lookup.
    has_members: AtomicBool,
    hashes: [AtomicU64; N],
}

impl<const N: usize> TaskSet<N> {
    const fn new() -> Self {
        Self { has_members: AtomicBool::new(false), hashes: [const { AtomicU64::new(0) }; N] }
    }

    #[inline]
    fn is_empty(&self) -> bool {
        !self.has_members.load(Relaxed)
    }

    fn insert(&self, task: tokio::task::Id) {
        let hash = hash_of(task);
        self.hashes[hash as usize % N].store(hash, Relaxed);
        self.has_members.store(true, Relaxed);
    }

    fn contains(&self, task: tokio::task::Id) -> bool {
        let hash = hash_of(task);
        self.hashes[hash as usize % N].load(Relaxed) == hash
    }
}

/// The hash needs no secret, since a peer chooses neither a task's ID nor our connection ID.
fn hash_of(value: impl Hash) -> u64 {
    FixedState::default().hash_one(value)
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    const INITIAL: u8 = 0xc0;
    const HANDSHAKE: u8 = 0xe0;
    const SHORT: u8 = 0x40;

    fn keeps_its_mark(first_byte: u8, destination_id: u8, source_id: u8) -> bool {
        let packet = [first_byte, 0, 0, 0, 1, 1, destination_id, 1, source_id, 0];
        let mut transmit = Transmit::new("192.0.2.1:443".parse().unwrap(), &packet);
        transmit.ecn = Ecn::Ect0;
        without_doubtful_mark(&transmit).is_none()
    }

    #[tokio::test]
    async fn only_a_repeated_initial_ends_the_marks_and_only_of_its_own_connection() {
        let wait = || tokio::time::sleep(Duration::from_millis(u64::from(REPEAT_AFTER_MS) + 2));
        let unanswered = tokio::spawn(async move {
            assert!(keeps_its_mark(INITIAL, 1, 1));
            wait().await;
            assert!(keeps_its_mark(SHORT, 1, 1));
            for first_byte in [INITIAL, HANDSHAKE, SHORT] {
                assert!(!keeps_its_mark(first_byte, 1, 1));
            }
            // A Retry changes the destination ID.
            assert!(!keeps_its_mark(INITIAL, 2, 1));
        });
        let distant = tokio::spawn(async move {
            assert!(keeps_its_mark(INITIAL, 1, 2));
            assert!(keeps_its_mark(HANDSHAKE, 2, 2));
            unanswered.await.unwrap();
            for first_byte in [INITIAL, HANDSHAKE, SHORT] {
                assert!(keeps_its_mark(first_byte, 2, 2));
            }
        });
        distant.await.unwrap();
    }

    #[test]
    fn an_age_survives_the_clock_s_wrap_and_starts_again_after_a_collision() {
        let table = FirstInitials::<1>::new();
        assert_eq!(table.age_ms("first", u32::MAX - 99), 0);
        assert_eq!(table.age_ms("first", 900), 1000);
        assert_eq!(table.age_ms("second", 950), 0);
        assert_eq!(table.age_ms("first", 2900), 0);
        assert_eq!(table.age_ms("first", 6900), 4000);
    }
}

//! The sessions that a server's clients can resume.

use std::{
    collections::BTreeMap,
    fmt,
    sync::Mutex,
    time::{Duration, Instant},
};

use rustls::server::StoresServerSessions;

use crate::lock;

/// rustls tells clients that a ticket lasts this long, but leaves it to the store to refuse one.
const LIFETIME: Duration = Duration::from_secs(24 * 60 * 60);

/// rustls makes both tickets and session IDs of this many random bytes.
type Id = [u8; 32];

/// A store of sessions, which grows with its use up to its capacity.
///
/// rustls takes a TLS 1.3 session out of the store to resume it. So of all the copies of a first
/// flight, only one can have its early data accepted (RFC 8446, section 8.1). A client that returns
/// gives up one place and gets one, and so pushes nobody else out.
pub(crate) struct Sessions {
    epoch: Instant,
    entries: Mutex<Entries>,
}

impl Sessions {
    /// Past `capacity` sessions, the oldest is forgotten.
    pub(crate) fn new(capacity: usize) -> Self {
        Self { epoch: Instant::now(), entries: Mutex::new(Entries::new(capacity)) }
    }
}

impl StoresServerSessions for Sessions {
    fn put(&self, id: Vec<u8>, session: Vec<u8>) -> bool {
        let Ok(id) = id.try_into() else {
            return false;
        };
        // A copy has the exact size, where shrinking would leave a gap in the heap.
        lock(&self.entries).insert(id, session[..].into(), self.epoch.elapsed());
        true
    }

    fn get(&self, id: &[u8]) -> Option<Vec<u8>> {
        lock(&self.entries).get(id.try_into().ok()?, self.epoch.elapsed()).map(Vec::from)
    }

    fn take(&self, id: &[u8]) -> Option<Vec<u8>> {
        lock(&self.entries).take(id.try_into().ok()?, self.epoch.elapsed()).map(Vec::from)
    }

    fn can_cache(&self) -> bool {
        true
    }
}

/// Shows none of the secrets.
impl fmt::Debug for Sessions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Sessions").finish_non_exhaustive()
    }
}

/// These are trees, since a hash table would hold up every worker's handshakes while it grew.
struct Entries {
    capacity: usize,
    by_id: BTreeMap<Id, Entry>,
    by_expiry: BTreeMap<u64, Id>,
}

struct Entry {
    /// Nanoseconds since the store's epoch. No two entries have the same.
    expiry_ns: u64,
    session: Box<[u8]>,
}

impl Entries {
    fn new(capacity: usize) -> Self {
        Self { capacity, by_id: BTreeMap::new(), by_expiry: BTreeMap::new() }
    }

    fn insert(&mut self, id: Id, session: Box<[u8]>, now: Duration) {
        self.take(&id, now);
        // Two go for each that comes, so that expired sessions leave without a long pause.
        for _ in 0..2 {
            if let Some(oldest) = self.by_expiry.first_entry()
                && (*oldest.key() <= nanoseconds(now) || self.by_id.len() >= self.capacity)
            {
                self.by_id.remove(&oldest.remove());
            }
        }
        let after_newest = self.by_expiry.last_key_value().map_or(0, |(newest, _)| newest + 1);
        let expiry_ns = nanoseconds(now + LIFETIME).max(after_newest);
        self.by_expiry.insert(expiry_ns, id);
        self.by_id.insert(id, Entry { expiry_ns, session });
    }

    fn get(&self, id: &Id, now: Duration) -> Option<&[u8]> {
        let entry = self.by_id.get(id)?;
        (entry.expiry_ns > nanoseconds(now)).then_some(&entry.session)
    }

    fn take(&mut self, id: &Id, now: Duration) -> Option<Box<[u8]>> {
        let entry = self.by_id.remove(id)?;
        self.by_expiry.remove(&entry.expiry_ns);
        (entry.expiry_ns > nanoseconds(now)).then_some(entry.session)
    }
}

fn nanoseconds(time: Duration) -> u64 {
    time.as_nanos() as u64
}

#[cfg(test)]
mod tests {
    use super::*;

    const MAX_SESSIONS: usize = 1 << 17;

    fn id(number: usize) -> Id {
        let mut id = [0; 32];
        id[..8].copy_from_slice(&(number as u64).to_le_bytes());
        id
    }

    #[test]
    fn the_oldest_session_gives_way_to_a_new_client_but_not_to_one_that_returns() {
        let sessions = Sessions::new(MAX_SESSIONS);
        let put = |number| assert!(sessions.put(id(number).into(), id(number).into()));
        for number in 0..MAX_SESSIONS {
            put(number);
        }
        for number in MAX_SESSIONS..MAX_SESSIONS + 1000 {
            assert_eq!(sessions.take(&id(number - 1)).unwrap(), id(number - 1));
            put(number);
        }
        assert_eq!(sessions.get(&id(0)).unwrap(), id(0));

        put(2 * MAX_SESSIONS);
        assert_eq!(sessions.get(&id(0)), None);
        assert_eq!(sessions.get(&id(1)).unwrap(), id(1));
        let entries = lock(&sessions.entries);
        assert_eq!([entries.by_id.len(), entries.by_expiry.len()], [MAX_SESSIONS; 2]);
    }

    #[test]
    fn a_session_is_taken_once_and_only_by_its_whole_id() {
        let sessions = Sessions::new(MAX_SESSIONS);
        assert!(!sessions.put(vec![0; 31], vec![7]));
        assert!(sessions.put(id(0).into(), vec![7]));
        for len in [0, 31, 33, 65_535] {
            assert_eq!(sessions.take(&vec![0; len]), None);
        }
        assert_eq!(sessions.take(&id(0)), Some(vec![7]));
        assert_eq!(sessions.take(&id(0)), None);
    }

    #[test]
    fn a_session_expires_after_a_day_and_then_leaves_the_store() {
        let mut entries = Entries::new(MAX_SESSIONS);
        for number in 0..5 {
            entries.insert(id(number), [7].into(), Duration::ZERO);
        }
        let early = LIFETIME - Duration::from_secs(1);
        let late = LIFETIME + Duration::from_secs(1);
        assert!(entries.get(&id(0), early).is_some());
        assert!(entries.get(&id(0), late).is_none());
        assert!(entries.take(&id(0), late).is_none());
        for number in 5..7 {
            entries.insert(id(number), [7].into(), late);
        }
        assert!(entries.by_id.into_keys().eq([id(5), id(6)]));
    }
}

//! Who answers each handshake, for the packets whose ID the client chose.
//!
//! A client's first flight can take several datagrams, and may be sent again. If two endpoints each
//! answered a part, the client would mix their packet numbers and the handshake could stall.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::{cipher::Cipher, owner::Owner};

const ENTRIES: usize = 1 << 16;
/// The seconds for which an ID keeps its owner.
const LIFETIME_SECONDS: u8 = 10;

/// A table of fixed size, in which a newer handshake replaces an older one with the same index.
///
/// From the top, an entry has 40 bits of the ID's hash, and a byte each for the time in seconds,
/// the generation and the worker. Tables with the same key and clock can exchange entries.
pub(super) struct Handshakes {
    cipher: Cipher,
    entries: Box<[AtomicU64]>,
}

impl Handshakes {
    /// An empty table. `key` must be secret, so that a peer cannot aim at another's entry.
    pub(super) fn new(key: [u8; 16]) -> Self {
        Self { cipher: Cipher::new(key), entries: (0..ENTRIES).map(|_| 0.into()).collect() }
    }

    /// The owner of `id`, which is `claimant` unless another has claimed it lately.
    pub(super) fn claim(&self, id: &[u8], claimant: Owner, seconds: u64) -> Owner {
        let hash = id.chunks(16).fold(id.len() as u128, |hash, chunk| {
            let mut block = [0; 16];
            block[..chunk.len()].copy_from_slice(chunk);
            self.cipher.derive(hash ^ u128::from_le_bytes(block))
        });
        let ours = (hash as u64) << 24
            | u64::from(seconds as u8) << 16
            | u64::from(claimant.generation) << 8
            | u64::from(claimant.worker);
        let replace = |old: u64| {
            let is_claimed = old >> 24 == ours >> 24 && is_fresh(old, seconds);
            (!is_claimed).then_some(ours)
        };
        match self.slot(ours).fetch_update(Relaxed, Relaxed, replace) {
            Ok(_) => claimant,
            Err(entry) => Owner { generation: (entry >> 8) as u8, worker: entry as u8 },
        }
    }

    /// The entries that still count.
    pub(super) fn export(&self, seconds: u64) -> Vec<u64> {
        let entries = self.entries.iter().map(|entry| entry.load(Relaxed));
        entries.filter(|&entry| is_fresh(entry, seconds)).collect()
    }

    /// Adds the entries of another table.
    pub(super) fn import(&self, entries: &[u64]) {
        for &entry in entries {
            self.slot(entry).store(entry, Relaxed);
        }
    }

    fn slot(&self, entry: u64) -> &AtomicU64 {
        &self.entries[(entry >> 24) as usize % ENTRIES]
    }
}

/// Another thread may have read the clock a moment later, so an entry can be a second ahead.
fn is_fresh(entry: u64, seconds: u64) -> bool {
    entry != 0
        && (seconds as u8).wrapping_add(1).wrapping_sub((entry >> 16) as u8) <= LIFETIME_SECONDS + 1
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_claim_holds_for_ten_seconds_and_in_the_next_table() {
        let [first, second] = [1, 2].map(|n| Owner { generation: n, worker: 10 * n });
        let [table, next] = [(); 2].map(|()| Handshakes::new([3; 16]));
        assert_eq!(table.claim(&[7; 20], first, 250), first);
        assert_eq!(table.claim(&[7; 20], second, 249), first);
        assert_eq!(table.claim(&[7; 19], second, 250), second);
        next.import(&table.export(255));
        assert_eq!(next.claim(&[7; 20], second, 260), first);
        assert_eq!(next.claim(&[7; 20], second, 261), second);
        assert!(table.export(261).is_empty());
    }
}

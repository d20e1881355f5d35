//! The IDs that a worker makes once it has used every nonce of its key.
//!
//! Their configuration ID is 0b111, which tells a balancer to route by address and port. So the
//! body needs no host ID, and holds the worker and a counter of at least 4 bytes. Its key never
//! rotates, and only this process and those that it hands over to have it. An ID is ours if its
//! worker's counter has passed it.

use crate::{
    cipher::Cipher,
    counters::Counters,
    id::{ConnectionId, MAX_BODY},
    owner::{Owner, stamp},
};

const CONFIG_ID: u8 = 0b111;
/// The IDs by which an older process's counter may have run ahead of ours.
const MAX_LEAD_IDS: u128 = 1 << 24;

pub(crate) struct Unroutable {
    cipher: Cipher,
    pub(crate) counters: Counters,
}

impl Unroutable {
    pub(crate) fn new(key: [u8; 16]) -> Self {
        Self { cipher: Cipher::new(key), counters: Counters::new() }
    }

    pub(crate) fn generate(
        &self,
        worker: u8,
        generation: Option<u8>,
        body_len: usize,
    ) -> ConnectionId {
        let mut body = [0; MAX_BODY];
        body[0] = worker;
        let counter = stamp(self.counters.take(worker, 1).into(), generation);
        body[1..17].copy_from_slice(&counter.to_le_bytes());
        self.cipher.seal(CONFIG_ID, &mut body[..body_len])
    }

    pub(crate) fn owner(
        &self,
        id: &[u8],
        generation: Option<u8>,
        body_len: usize,
    ) -> Option<Owner> {
        // An ID that was not made under this key decrypts to noise, which the two checks reject.
        let [worker, counter @ .., 0, 0] = self.cipher.open(CONFIG_ID, body_len, id)? else {
            return None;
        };
        let owner = Owner::read(worker, counter[0], generation.is_some());
        let lead =
            if generation.is_some_and(|own| own != owner.generation) { MAX_LEAD_IDS } else { 0 };
        let end = u128::from(self.counters.taken(worker)) + lead;
        (u128::from_le_bytes(counter) < stamp(end, generation.map(|_| 0))).then_some(owner)
    }
}

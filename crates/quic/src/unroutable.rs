//! The IDs that a worker makes once it has used every nonce of its key.
//!
//! Their configuration ID is 0b111, which tells a balancer to route by address and port. So the
//! body needs no host ID, and holds the worker and a counter of at least 4 bytes. Its key is this
//! process's alone and never rotates. An ID is ours if its worker's counter has passed it.

use crate::{
    cipher::Cipher,
    counters::Counters,
    id::{ConnectionId, MAX_BODY},
};

const CONFIG_ID: u8 = 0b111;

pub(crate) struct Unroutable {
    cipher: Cipher,
    counters: Counters,
}

impl Unroutable {
    pub(crate) fn new(key: [u8; 16]) -> Self {
        Self { cipher: Cipher::new(key), counters: Counters::new() }
    }

    pub(crate) fn generate(&self, worker: u8, body_len: usize) -> ConnectionId {
        let mut body = [0; MAX_BODY];
        body[0] = worker;
        body[1..9].copy_from_slice(&self.counters.take(worker, 1).to_le_bytes());
        self.cipher.seal(CONFIG_ID, &mut body[..body_len])
    }

    pub(crate) fn worker(&self, id: &[u8], body_len: usize) -> Option<usize> {
        let [worker, counter @ .., 0, 0] = self.cipher.open(CONFIG_ID, body_len, id)? else {
            return None;
        };
        (u128::from_le_bytes(counter) < self.counters.taken(worker).into()).then_some(worker.into())
    }
}

//! Buffers for reading files. Full-sized ones are used again, which saves clearing them.

use std::{
    cell::RefCell,
    ops::{Deref, DerefMut},
};

pub(super) const FULL_BYTES: usize = 64 << 10;
/// A download frees about one buffer for each that it takes, so a few spares are enough.
const MAX_SPARE_BUFFERS: usize = 8;

thread_local! {
    static SPARE: RefCell<Vec<Box<[u8]>>> = const { RefCell::new(Vec::new()) };
}

pub(super) struct Buffer {
    bytes: Box<[u8]>,
    len: usize,
}

impl Buffer {
    /// The buffer may hold another file's bytes, so the caller must [`truncate`](Self::truncate) it
    /// to what was read.
    pub(super) fn new(len: usize) -> Self {
        let spare = if len == FULL_BYTES { SPARE.with_borrow_mut(Vec::pop) } else { None };
        Self { bytes: spare.unwrap_or_else(|| vec![0; len].into()), len }
    }

    pub(super) fn truncate(&mut self, len: usize) {
        self.len = self.len.min(len);
    }
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.bytes[..self.len]
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.bytes[..self.len]
    }
}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        // A thread that is ending has no list any more.
        _ = SPARE.try_with(|spare| {
            let mut spare = spare.borrow_mut();
            if self.bytes.len() == FULL_BYTES && spare.len() < MAX_SPARE_BUFFERS {
                spare.push(std::mem::take(&mut self.bytes));
            }
        });
    }
}

//! Whom a connection ID names.

/// The processes that can share a port. Each has a number below this, its *generation*.
pub(crate) const GENERATIONS: usize = 1 << GENERATION_BITS;
/// A generation takes the low bits of an ID's counter.
pub(crate) const GENERATION_BITS: u32 = 7;

/// The process and the worker that a connection belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Owner {
    /// Always 0 under a keyring that has no generation.
    pub(crate) generation: u8,
    /// The worker, which need not exist if a peer chose the ID.
    pub(crate) worker: u8,
}

impl Owner {
    /// Reads the owner from a worker's byte and the first byte of the counter after it.
    pub(crate) fn read(worker: u8, counter: u8, has_generations: bool) -> Self {
        Self { generation: if has_generations { counter % GENERATIONS as u8 } else { 0 }, worker }
    }
}

/// The counter that an ID carries.
pub(crate) fn stamp(count: u128, generation: Option<u8>) -> u128 {
    generation.map_or(count, |generation| count << GENERATION_BITS | u128::from(generation))
}

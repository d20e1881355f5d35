//! A packet's bytes as one slice, whether they lie in one frame or in a chain.

use std::{cell::Cell, fmt, mem, ops::Deref};

use crate::layout::Layout;

/// The bytes of one link-layer packet. It dereferences to `[u8]`.
///
/// A packet in one frame is read in place. A chain is copied into a buffer that its queue reuses,
/// so nothing is allocated unless two chains of one [`Batch`](crate::Batch) or
/// [`Pool`](crate::Pool) are held at once.
pub struct Packet<'a>(Contents<'a>);

impl<'a> Packet<'a> {
    #[inline]
    pub(crate) fn in_place(bytes: &'a [u8]) -> Self {
        Self(Contents::InPlace(bytes))
    }
}

impl Deref for Packet<'_> {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        match &self.0 {
            Contents::InPlace(bytes) => bytes,
            Contents::Joined(joined) => &joined.bytes,
        }
    }
}

impl fmt::Debug for Packet<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.deref().fmt(f)
    }
}

/// The buffer in which one half of a queue joins chains. It is empty while a [`Packet`] has it.
pub(crate) struct JoinBuffer(Cell<Vec<u8>>);

impl JoinBuffer {
    pub(crate) fn new(layout: Layout) -> Self {
        let capacity = if layout.chains { Layout::MAX_CHAIN_BYTES } else { 0 };
        Self(Cell::new(Vec::with_capacity(capacity)))
    }

    /// Copies the parts of a chain together. It is not inlined, to keep its callers' loops short.
    #[inline(never)]
    pub(crate) fn join<'part>(&self, parts: impl Iterator<Item = &'part [u8]>) -> Packet<'_> {
        let mut bytes = self.0.take();
        bytes.clear();
        for part in parts {
            bytes.extend_from_slice(part);
        }
        Packet(Contents::Joined(Joined { bytes, home: self }))
    }
}

enum Contents<'a> {
    InPlace(&'a [u8]),
    Joined(Joined<'a>),
}

struct Joined<'a> {
    bytes: Vec<u8>,
    home: &'a JoinBuffer,
}

impl Drop for Joined<'_> {
    #[inline]
    fn drop(&mut self) {
        self.home.0.set(mem::take(&mut self.bytes));
    }
}

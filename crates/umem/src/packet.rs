//! A packet's bytes as one slice, whether they lie in one frame or in a chain.

use std::{cell::Cell, fmt, ops::Deref};

use crate::layout::Layout;

/// The bytes of one link-layer packet. It dereferences to `[u8]`.
///
/// A packet in one frame is read in place. A chain is copied into a buffer that its queue reuses,
/// so nothing is allocated unless two chains of one [`Batch`](crate::Batch) or
/// [`Pool`](crate::Pool) are held at once.
// Every field is a plain word, so that a packet in one frame is passed on in registers. With a `Vec`,
// the compiler would build each packet in memory and copy it.
pub struct Packet<'a> {
    /// The bytes, unless the packet is a chain.
    in_place: &'a [u8],
    joined: Option<Box<Joined>>,
    /// Where `joined` goes on drop.
    home: &'a JoinBuffer,
}

impl Deref for Packet<'_> {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        match &self.joined {
            None => self.in_place,
            Some(joined) => &joined.0,
        }
    }
}

impl Drop for Packet<'_> {
    #[inline]
    fn drop(&mut self) {
        if let Some(joined) = self.joined.take() {
            self.home.0.set(Some(joined));
        }
    }
}

impl fmt::Debug for Packet<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.deref().fmt(f)
    }
}

/// The buffer in which one half of a queue joins chains. It is empty while a [`Packet`] has it.
pub(crate) struct JoinBuffer(Cell<Option<Box<Joined>>>);

impl JoinBuffer {
    pub(crate) fn new(layout: Layout) -> Self {
        Self(Cell::new(layout.chains.then(Joined::new)))
    }

    /// A packet that lies in one frame.
    #[inline]
    pub(crate) fn in_place<'a>(&'a self, bytes: &'a [u8]) -> Packet<'a> {
        Packet { in_place: bytes, joined: None, home: self }
    }

    /// A packet that is a copy of the parts of a chain.
    #[inline]
    pub(crate) fn join<'part>(&self, parts: impl Iterator<Item = &'part [u8]>) -> Packet<'_> {
        Packet { in_place: &[], joined: Some(self.fill(parts)), home: self }
    }

    /// This is not inlined, to keep the loops over packets short.
    #[inline(never)]
    fn fill<'part>(&self, parts: impl Iterator<Item = &'part [u8]>) -> Box<Joined> {
        let mut joined = self.0.take().unwrap_or_else(Joined::new);
        joined.0.clear();
        for part in parts {
            joined.0.extend_from_slice(part);
        }
        joined
    }
}

/// The bytes of a chain, end to end.
struct Joined(Vec<u8>);

impl Joined {
    fn new() -> Box<Self> {
        Box::new(Self(Vec::with_capacity(Layout::MAX_CHAIN_BYTES)))
    }
}

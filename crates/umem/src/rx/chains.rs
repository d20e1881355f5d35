//! Gathers the descriptors of a receive ring into whole packets.

use crate::{
    layout::Layout,
    memory::{Memory, Span},
};

/// No driver cuts a packet into more frames than the kernel's buffers have fragments.
const MAX_PARTS: usize = 18;

/// The chain whose end has yet to arrive, and the buffer in which chains are joined.
pub(super) struct Chains {
    open: Option<Progress>,
    /// The frames of the open chain, which no batch sees until it ends.
    parts: Vec<Span>,
    joined: Vec<u8>,
}

#[derive(Default)]
struct Progress {
    bytes: usize,
    /// A part was invalid, or there was too much. The rest is skipped up to the chain's end, since
    /// it would otherwise be read as a packet with headers of the sender's choosing.
    broken: bool,
}

impl Chains {
    pub(super) fn new() -> Self {
        Self {
            open: None,
            parts: Vec::with_capacity(MAX_PARTS),
            joined: Vec::with_capacity(Layout::MAX_CHAIN_BYTES),
        }
    }

    /// The frames that wait for the end of their chain.
    pub(super) fn unfinished(&self) -> usize {
        self.parts.len()
    }

    /// Takes the ring's next descriptor, which `owns` its frame unless the driver is faulty.
    ///
    /// A whole packet is appended to `packets`, and a broken one as one empty frame. Every other
    /// frame goes to `discard`.
    #[inline]
    pub(super) fn push(
        &mut self,
        span: Span,
        owns: bool,
        packets: &mut Vec<Span>,
        mut discard: impl FnMut(Span),
    ) {
        if self.open.is_none() && !span.continues {
            return packets.extend(owns.then_some(span));
        }
        let Progress { bytes, broken } = self.open.get_or_insert_default();
        *bytes = bytes.saturating_add(span.len as usize);
        *broken |= !owns
            || span.len == 0
            || *bytes > Layout::MAX_CHAIN_BYTES
            || self.parts.len() == MAX_PARTS;
        if *broken {
            let mut frames = self.parts.drain(..).chain(owns.then_some(span));
            let first = frames.next();
            frames.for_each(&mut discard);
            self.parts.extend(first.map(|first| Span::new(first.offset, 0)));
        } else {
            self.parts.push(span);
        }
        if !span.continues {
            self.open = None;
            packets.append(&mut self.parts);
        }
    }

    /// Copies the parts of one packet together.
    ///
    /// # Safety
    ///
    /// Nothing writes to the frames of `parts` during the call.
    pub(super) unsafe fn join(&mut self, memory: &Memory, parts: &[Span]) -> &[u8] {
        self.joined.clear();
        for &part in parts {
            // SAFETY: the caller excludes writers.
            self.joined.extend_from_slice(unsafe { memory.get(part) });
        }
        &self.joined
    }
}

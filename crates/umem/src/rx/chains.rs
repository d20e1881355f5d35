//! Gathers the descriptors of a receive ring into whole packets.

use crate::{layout::Layout, memory::Span};

/// No driver cuts a packet into more frames than a kernel buffer has: a head and 17 fragments.
const MAX_PARTS: usize = 18;

/// The chain whose end has yet to arrive. It can stay open from one batch to the next.
pub(super) struct Chains {
    open: Option<Progress>,
    /// The frames of the open chain, which no batch sees until the chain ends.
    parts: Vec<Span>,
}

#[derive(Default)]
struct Progress {
    bytes: usize,
    /// A part was invalid, or the chain is too long. The rest is skipped up to the chain's end,
    /// since it would otherwise be read as a packet with headers of the sender's choosing.
    is_broken: bool,
}

impl Chains {
    pub(super) fn new() -> Self {
        // The part that makes a chain too long is pushed before the chain is cut back.
        Self { open: None, parts: Vec::with_capacity(MAX_PARTS + 1) }
    }

    /// The number of frames that wait for the end of their chain.
    pub(super) fn unfinished(&self) -> usize {
        self.parts.len()
    }

    /// Takes the ring's next descriptor. `owns_frame` is false only if the driver is faulty.
    ///
    /// A whole packet is appended to `packets`, and a broken one as one empty frame. Every other
    /// frame goes to `discard`.
    #[inline]
    pub(super) fn push(
        &mut self,
        span: Span,
        owns_frame: bool,
        packets: &mut Vec<Span>,
        mut discard: impl FnMut(Span),
    ) {
        if self.open.is_none() && !span.continues {
            if owns_frame {
                packets.push(span);
            }
            return;
        }

        let progress = self.open.get_or_insert_default();
        progress.bytes = progress.bytes.saturating_add(span.len as usize);
        progress.is_broken |= !owns_frame
            || span.len == 0
            || progress.bytes > Layout::MAX_CHAIN_BYTES
            || self.parts.len() == MAX_PARTS;
        if owns_frame {
            self.parts.push(span);
        }
        // A broken chain keeps one frame, so that the reader sees a packet and can count the loss.
        // The other frames go back at once, or an endless chain would starve the device.
        if progress.is_broken && !self.parts.is_empty() {
            for part in self.parts.drain(1..) {
                discard(part);
            }
            self.parts[0] = Span::new(self.parts[0].offset, 0);
        }
        if !span.continues {
            self.open = None;
            packets.append(&mut self.parts);
        }
    }
}

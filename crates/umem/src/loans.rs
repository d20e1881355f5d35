//! The record of which frames the kernel holds.

use std::ops::Range;

/// The frames that are on loan to the kernel. A driver that returns a frame twice would otherwise
/// give it two owners.
///
/// One flag for each frame would not do. A frame may be lent again before its repeated descriptor
/// has been read, and the repeat would then end the new loan while the device uses the frame. So
/// the entries of the returning ring are numbered from 0 by their *position*, and only an entry that
/// was queued after a loan began can end that loan.
pub(crate) struct Loans {
    first_index: u32,
    /// For each frame, the first position that can return it.
    due_from: Box<[u64]>,
    count: usize,
}

impl Loans {
    /// No position reaches this value, so no entry can return such a frame.
    const NOT_LENT: u64 = u64::MAX;

    pub(crate) fn new(frames: Range<u32>) -> Self {
        let due_from = vec![Self::NOT_LENT; frames.len()].into();
        Self { first_index: frames.start, due_from, count: 0 }
    }

    /// Begins a loan. The caller must read `next_position`, the position of the returning ring's
    /// next entry, before the frame leaves, since the kernel may return the frame at once.
    #[inline]
    pub(crate) fn lend(&mut self, index: u32, next_position: u64) {
        self.due_from[(index - self.first_index) as usize] = next_position;
        self.count += 1;
    }

    /// Ends a loan, or returns false if the entry at `position` has no loan to end.
    #[inline]
    pub(crate) fn end(&mut self, index: u32, position: u64) -> bool {
        // An index below our range wraps round to one that is far above it.
        match self.due_from.get_mut(index.wrapping_sub(self.first_index) as usize) {
            Some(due_from) if position >= *due_from => {
                *due_from = Self::NOT_LENT;
                self.count -= 1;
                true
            }
            _ => false,
        }
    }

    #[inline]
    pub(crate) fn count(&self) -> usize {
        self.count
    }
}

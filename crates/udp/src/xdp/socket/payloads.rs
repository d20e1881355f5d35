//! The payloads of a transmit, for frames or for the companion.

use qxdp_umem::{Frame, FrameError, Pool};
use qxdp_wire::{Ecn, Template};

pub(super) trait Payloads {
    /// Writes the datagram of one index into a frame.
    fn build(
        &mut self,
        index: usize,
        pool: &Pool,
        frame: &mut Frame,
        template: &Template,
        ecn: Ecn,
    ) -> Result<(), FrameError>;
    /// All of them, back to back.
    fn contents(&mut self) -> &[u8];
}

/// Payloads that lie back to back.
pub(super) struct Segments<'a> {
    pub(super) contents: &'a [u8],
    /// The length of all but the last.
    pub(super) size: usize,
}

impl Payloads for Segments<'_> {
    #[inline]
    fn build(
        &mut self,
        index: usize,
        pool: &Pool,
        frame: &mut Frame,
        template: &Template,
        ecn: Ecn,
    ) -> Result<(), FrameError> {
        let rest = &self.contents[index * self.size..];
        pool.build(frame, template, &rest[..self.size.min(rest.len())], ecn)
    }

    #[inline]
    fn contents(&mut self) -> &[u8] {
        self.contents
    }
}

/// Payloads that the caller writes on demand.
pub(super) struct Generated<F> {
    pub(super) fill: F,
    pub(super) count: usize,
    pub(super) len: usize,
    /// Stands in for the frames on the kernel path.
    pub(super) spare: Vec<u8>,
}

impl<F: FnMut(usize, &mut [u8])> Payloads for Generated<F> {
    #[inline]
    fn build(
        &mut self,
        index: usize,
        pool: &Pool,
        frame: &mut Frame,
        template: &Template,
        ecn: Ecn,
    ) -> Result<(), FrameError> {
        pool.build_with(frame, template, self.len, ecn, |payload| (self.fill)(index, payload))
    }

    fn contents(&mut self) -> &[u8] {
        self.spare.clear();
        self.spare.resize(self.count * self.len, 0);
        for index in 0..self.count {
            (self.fill)(index, &mut self.spare[index * self.len..][..self.len]);
        }
        &self.spare
    }
}

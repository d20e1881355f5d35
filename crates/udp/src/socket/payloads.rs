//! The payloads of a transmit by index, for a frame or for the companion.

use qxdp_umem::{Frame, FrameError, Pool};
use qxdp_wire::{Ecn, Template};

pub(super) trait Payloads {
    fn build(
        &mut self,
        index: usize,
        pool: &Pool,
        frame: &mut Frame,
        template: &Template,
        ecn: Ecn,
    ) -> Result<(), FrameError>;
    fn bytes(&mut self, index: usize) -> &[u8];
}

/// Payloads that lie back to back, and the length of all but the last.
pub(super) struct Segments<'a>(pub(super) &'a [u8], pub(super) usize);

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
        pool.build(frame, template, self.bytes(index), ecn)
    }

    #[inline]
    fn bytes(&mut self, index: usize) -> &[u8] {
        let rest = &self.0[index * self.1..];
        &rest[..self.1.min(rest.len())]
    }
}

/// Payloads that the caller writes on demand.
pub(super) struct Generated<F> {
    pub(super) fill: F,
    pub(super) len: usize,
    /// Stands in for a frame on the kernel path.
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

    fn bytes(&mut self, index: usize) -> &[u8] {
        self.spare.clear();
        self.spare.resize(self.len, 0);
        (self.fill)(index, &mut self.spare);
        &self.spare
    }
}

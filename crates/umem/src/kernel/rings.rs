//! The kernel's four rings.

use std::{io, os::fd::AsRawFd, sync::Arc};

use xsk_rs::{CompQueue, FillQueue, FrameDesc, RxQueue, TxQueue, Umem};

use super::socket::{poll_driver, wake_sender};
use crate::{
    layout::Layout,
    memory::Span,
    rx::RxRing,
    tx::{TxRing, Wake},
};

/// Descriptors moved to or from a ring in one step.
const STEP: usize = 64;
const XDP_PKT_CONTD: u32 = 1;

pub(crate) struct Sender {
    ring: TxQueue,
    completion: CompQueue,
    umem: Umem,
    /// One for each frame, since xsk-rs cannot make a descriptor from an offset.
    descs: Arc<[FrameDesc]>,
    scratch: [FrameDesc; STEP],
    layout: Layout,
    need_wakeup: bool,
}

impl Sender {
    pub(super) fn new(
        ring: TxQueue,
        completion: CompQueue,
        umem: Umem,
        descs: Arc<[FrameDesc]>,
        layout: Layout,
        need_wakeup: bool,
    ) -> Self {
        Self {
            ring,
            completion,
            umem,
            descs,
            scratch: [FrameDesc::default(); STEP],
            layout,
            need_wakeup,
        }
    }
}

// SAFETY: the kernel only reads a frame from the transmit ring, and has finished with it when it
// puts it on the completion ring.
unsafe impl TxRing for Sender {
    fn publish(&mut self, spans: &[Span]) -> usize {
        let count = spans.len().min(self.ring.nb_free(spans.len() as u32) as usize);
        let shift = self.layout.frame_size.trailing_zeros();
        let mut published = 0;
        // A driver may look at the ring between two steps, so each ends where a packet does.
        while let Some(last) =
            spans[published..count.min(published + STEP)].iter().rposition(|span| !span.continues)
        {
            let step = &spans[published..][..=last];
            for (desc, span) in self.scratch.iter_mut().zip(step) {
                *desc = self.descs[(span.offset >> shift) as usize];
                desc.set_options(if span.continues { XDP_PKT_CONTD } else { 0 });
                // SAFETY: the frame is this memory's and was given up, so nothing borrows it.
                unsafe { self.umem.data_mut(desc) }.cursor().set_pos(span.len as usize);
            }
            // SAFETY: the frames are this memory's, and stay untouched until they complete.
            match unsafe { self.ring.produce(&self.scratch[..step.len()]) } {
                0 => break,
                produced => published += produced,
            }
        }
        published
    }

    fn wake(&mut self) -> io::Result<Wake> {
        if self.need_wakeup && !self.ring.needs_wakeup() {
            return Ok(Wake::Needless);
        }
        // `TxQueue::wakeup` hides the errors that matter.
        wake_sender(self.ring.fd().as_raw_fd())
    }

    fn complete(&mut self, offsets: &mut Vec<u32>) {
        while offsets.len() < self.layout.tx_ring as usize {
            // SAFETY: the descriptors are overwritten with this memory's.
            let count = unsafe { self.completion.consume(&mut self.scratch) };
            if count == 0 {
                return;
            }
            offsets.extend(self.scratch[..count].iter().map(offset));
        }
    }

    fn completed(&mut self) -> usize {
        self.completion.nb_avail_exact() as usize
    }

    fn unsent(&mut self) -> usize {
        self.layout.tx_ring.saturating_sub(self.ring.nb_free_exact()) as usize
    }
}

pub(crate) struct Receiver {
    ring: RxQueue,
    fill: FillQueue,
    descs: Arc<[FrameDesc]>,
    scratch: [FrameDesc; STEP],
    layout: Layout,
}

impl Receiver {
    pub(super) fn new(
        ring: RxQueue,
        fill: FillQueue,
        descs: Arc<[FrameDesc]>,
        layout: Layout,
    ) -> Self {
        Self { ring, fill, descs, scratch: [FrameDesc::default(); STEP], layout }
    }
}

// SAFETY: the kernel writes only to frames from the fill ring, and has finished with one when it
// puts it on the receive ring.
unsafe impl RxRing for Receiver {
    fn fill(&mut self, indexes: &[u32]) -> usize {
        let count = indexes.len().min(self.fill.nb_free(indexes.len() as u32) as usize);
        let mut filled = 0;
        for step in indexes[..count].chunks(STEP) {
            for (desc, &index) in self.scratch.iter_mut().zip(step) {
                *desc = self.descs[index as usize];
            }
            // SAFETY: the frames are this memory's, and stay untouched until they are received.
            filled += unsafe { self.fill.produce(&self.scratch[..step.len()]) };
        }
        filled
    }

    fn consume(&mut self, max: usize, spans: &mut Vec<Span>) {
        let max = max.min(self.layout.rx_ring as usize);
        // A short step does not mean that the ring is empty: libxdp caches the producer's position.
        while spans.len() < max {
            let step = &mut self.scratch[..STEP.min(max - spans.len())];
            // SAFETY: the descriptors are overwritten with this memory's.
            let count = unsafe { self.ring.consume(step) };
            if count == 0 {
                return;
            }
            spans.extend(step[..count].iter().map(|desc| Span {
                offset: offset(desc),
                len: desc.lengths().data() as u32,
                continues: desc.options() & XDP_PKT_CONTD != 0,
            }));
        }
    }

    fn is_ready(&mut self) -> bool {
        self.ring.nb_avail(1) > 0
    }

    fn waiting(&mut self) -> usize {
        self.ring.nb_avail_exact() as usize
    }

    fn wake(&mut self) -> bool {
        let asked = self.fill.needs_wakeup();
        if asked {
            poll_driver(self.ring.fd().as_raw_fd());
        }
        asked
    }
}

/// An address that is out of range must stay so, and not wrap round to a frame.
#[inline]
fn offset(desc: &FrameDesc) -> u32 {
    desc.addr().try_into().unwrap_or(u32::MAX)
}

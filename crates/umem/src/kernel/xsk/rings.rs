//! A socket's four rings, as xsk-rs presents them.

use std::{io, os::fd::AsRawFd, sync::Arc};

use xsk_rs::{CompQueue, FillQueue, FrameDesc, RxQueue, TxQueue, Umem};

use crate::{
    kernel::{
        offset,
        socket::{poll_driver, wake_sender},
    },
    layout::Layout,
    memory::Span,
    rx::RxRing,
    tx::{TxRing, Wake},
};

/// The most descriptors that move to or from a ring in one call of xsk-rs.
const STEP_DESCRIPTORS: usize = 64;
const XDP_PKT_CONTD: u32 = 1;

pub(super) struct XskTx {
    ring: TxQueue,
    completion: CompQueue,
    umem: Umem,
    /// A descriptor for each frame, since xsk-rs cannot make a descriptor from an offset.
    descs: Arc<[FrameDesc]>,
    scratch: [FrameDesc; STEP_DESCRIPTORS],
    layout: Layout,
    need_wakeup: bool,
}

impl XskTx {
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
            scratch: [FrameDesc::default(); STEP_DESCRIPTORS],
            layout,
            need_wakeup,
        }
    }
}

// SAFETY: the kernel only reads a frame from the transmit ring, and has finished with it when it
// puts it on the completion ring.
unsafe impl TxRing for XskTx {
    fn publish(&mut self, spans: &[Span]) -> usize {
        let count = spans.len().min(self.ring.nb_free(spans.len() as u32) as usize);
        let shift = self.layout.frame_size.trailing_zeros();
        let mut published = 0;
        loop {
            // A driver may read the ring between two steps, so a step must end where a packet does.
            let fitting = &spans[published..count.min(published + STEP_DESCRIPTORS)];
            let step = Span::whole_packets(fitting);
            if step.is_empty() {
                break;
            }
            for (desc, span) in self.scratch.iter_mut().zip(step) {
                *desc = self.descs[(span.offset >> shift) as usize];
                desc.set_options(if span.continues { XDP_PKT_CONTD } else { 0 });
                // A descriptor's length can be set only through a cursor over its frame.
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
        // `TxQueue::wakeup` hides `EAGAIN` and `EBUSY`, which say whether to call again.
        wake_sender(self.ring.fd().as_raw_fd())
    }

    fn complete(&mut self, offsets: &mut Vec<u32>) {
        while offsets.len() < self.layout.tx_ring as usize {
            // SAFETY: the descriptors are overwritten with this memory's.
            let count = unsafe { self.completion.consume(&mut self.scratch) };
            if count == 0 {
                return;
            }
            offsets.extend(self.scratch[..count].iter().map(|desc| offset(desc.addr() as u64)));
        }
    }

    fn completed(&mut self) -> usize {
        self.completion.nb_avail_exact() as usize
    }

    fn unsent(&mut self) -> usize {
        self.layout.tx_ring.saturating_sub(self.ring.nb_free_exact()) as usize
    }
}

pub(super) struct XskRx {
    ring: RxQueue,
    fill: FillQueue,
    descs: Arc<[FrameDesc]>,
    scratch: [FrameDesc; STEP_DESCRIPTORS],
    layout: Layout,
}

impl XskRx {
    pub(super) fn new(
        ring: RxQueue,
        fill: FillQueue,
        descs: Arc<[FrameDesc]>,
        layout: Layout,
    ) -> Self {
        Self { ring, fill, descs, scratch: [FrameDesc::default(); STEP_DESCRIPTORS], layout }
    }
}

// SAFETY: the kernel writes only to frames from the fill ring, and has finished with one when it
// puts it on the receive ring.
unsafe impl RxRing for XskRx {
    fn fill(&mut self, indexes: &[u32]) -> usize {
        let count = indexes.len().min(self.fill.nb_free(indexes.len() as u32) as usize);
        let mut filled = 0;
        for step in indexes[..count].chunks(STEP_DESCRIPTORS) {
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
            let step = &mut self.scratch[..STEP_DESCRIPTORS.min(max - spans.len())];
            // SAFETY: the descriptors are overwritten with this memory's.
            let count = unsafe { self.ring.consume(step) };
            if count == 0 {
                return;
            }
            spans.extend(step[..count].iter().map(|desc| Span {
                offset: offset(desc.addr() as u64),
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

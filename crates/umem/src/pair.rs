//! The rings behind [`Queue::pair`](crate::Queue::pair), in ordinary memory.
//!
//! A kick copies frames straight to the other queue, as the kernel does in copy mode. A test can put
//! a model of a real driver between the two.

mod mlx5;

use std::{
    collections::VecDeque,
    io,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use crate::{
    layout::Layout,
    memory::{Memory, Span},
    rx::RxRing,
    tx::{TxRing, Wake},
};
pub(crate) use mlx5::Mlx5;

/// The most frames that one call sends, which is the kernel's default for copy mode.
const FRAMES_PER_CALL: usize = 32;

/// One direction of a link.
pub(crate) fn cable(
    from: Arc<Memory>,
    to: Arc<Memory>,
    layout: Layout,
    device: Option<Mlx5>,
) -> (PairTx, PairRx) {
    let receiver = PairRx(Arc::new(Mutex::new(Inbound {
        fill: VecDeque::with_capacity(layout.rx_frames() as usize),
        received: VecDeque::with_capacity(layout.rx_ring as usize),
        ring_size: layout.rx_ring as usize,
        device,
    })));
    let sender = PairTx {
        from,
        to,
        ring: VecDeque::with_capacity(layout.tx_ring as usize),
        completed: Vec::with_capacity(layout.tx_ring as usize),
        receiver: PairRx(receiver.0.clone()),
    };
    (sender, receiver)
}

pub(crate) struct PairTx {
    from: Arc<Memory>,
    to: Arc<Memory>,
    ring: VecDeque<Span>,
    completed: Vec<u32>,
    receiver: PairRx,
}

// SAFETY: only `wake` reads a frame, as it moves it from the ring to the completed ones.
unsafe impl TxRing for PairTx {
    fn publish(&mut self, spans: &[Span]) -> usize {
        self.ring.extend(spans);
        spans.len()
    }

    fn wake(&mut self) -> io::Result<Wake> {
        let Inbound { fill, received, ring_size, device } = &mut *self.receiver.lock();
        let copy = |sent: Span, index| {
            let target = Span { offset: self.to.offset_of(index), ..sent };
            // SAFETY: both frames are on loan to this ring, and have the same capacity.
            unsafe { self.to.get_mut(target).copy_from_slice(self.from.get(sent)) };
            target
        };
        let mut count = FRAMES_PER_CALL.min(self.ring.len());
        // A plain pair loses nothing, so frames wait here until the receiver has room for them.
        if device.is_none() {
            count = count.min(fill.len()).min(*ring_size - received.len());
        }
        for sent in self.ring.drain(..count) {
            self.completed.push(sent.offset);
            let index = match device {
                // SAFETY: the frame is on loan to this ring, so nothing writes to it.
                Some(device) => device.receive(unsafe { self.from.get(sent) }),
                None => fill.pop_front(),
            };
            if let Some(index) = index {
                // Linux 6.12 frees such a frame twice, after which two packets may share it.
                assert!(received.len() < *ring_size, "a frame was redirected to a full ring");
                received.push_back(copy(sent, index));
            }
        }
        if let Some(device) = device {
            device.refill(fill);
        }
        Ok(if self.ring.is_empty() { Wake::Done } else { Wake::Again })
    }

    fn complete(&mut self, offsets: &mut Vec<u32>) {
        offsets.append(&mut self.completed);
    }

    fn completed(&mut self) -> usize {
        self.completed.len()
    }

    fn unsent(&mut self) -> usize {
        self.ring.len()
    }
}

pub(crate) struct PairRx(Arc<Mutex<Inbound>>);

impl PairRx {
    fn lock(&self) -> MutexGuard<'_, Inbound> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

// SAFETY: the sender writes a frame under the lock, as it moves it from the fill ring or the device
// to the received ones.
unsafe impl RxRing for PairRx {
    fn fill(&mut self, indexes: &[u32]) -> usize {
        self.lock().fill.extend(indexes);
        indexes.len()
    }

    fn consume(&mut self, max: usize, spans: &mut Vec<Span>) {
        let received = &mut self.lock().received;
        spans.extend(received.drain(..max.min(received.len())));
    }

    fn is_ready(&mut self) -> bool {
        !self.lock().received.is_empty()
    }

    fn waiting(&mut self) -> usize {
        self.lock().received.len()
    }

    fn wake(&mut self) -> bool {
        let Inbound { fill, device: Some(device), .. } = &mut *self.lock() else {
            return false;
        };
        let asked = device.needs_wakeup();
        if asked {
            device.refill(fill);
        }
        asked
    }
}

struct Inbound {
    fill: VecDeque<u32>,
    received: VecDeque<Span>,
    ring_size: usize,
    /// The model of a driver that takes frames from `fill`, if there is one.
    device: Option<Mlx5>,
}

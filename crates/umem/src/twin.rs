//! Rings in ordinary memory, which act as the kernel does in copy mode.

use std::{
    collections::VecDeque,
    io,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use crate::{
    Layout,
    memory::{Memory, Span},
    rx::RxRing,
    tx::{TxRing, Wake},
};

/// The frames that the kernel sends in one call.
const BUDGET: usize = 32;

/// One direction of a link.
pub(crate) fn cable(from: Arc<Memory>, to: Arc<Memory>, layout: Layout) -> (Sender, Receiver) {
    let receiver = Receiver(Arc::new(Mutex::new(Inbound {
        fill: VecDeque::with_capacity(layout.rx_ring as usize),
        received: VecDeque::with_capacity(layout.rx_ring as usize),
    })));
    let sender = Sender {
        from,
        to,
        ring: VecDeque::with_capacity(layout.tx_ring as usize),
        completed: Vec::with_capacity(layout.tx_ring as usize),
        receiver: Receiver(receiver.0.clone()),
    };
    (sender, receiver)
}

pub(crate) struct Sender {
    from: Arc<Memory>,
    to: Arc<Memory>,
    ring: VecDeque<Span>,
    completed: Vec<u32>,
    receiver: Receiver,
}

impl TxRing for Sender {
    fn publish(&mut self, spans: &[Span]) -> usize {
        self.ring.extend(spans);
        spans.len()
    }

    fn wake(&mut self) -> io::Result<Wake> {
        let inbound = &mut *self.receiver.lock();
        let count = BUDGET.min(self.ring.len()).min(inbound.fill.len());
        for (sent, index) in self.ring.drain(..count).zip(inbound.fill.drain(..count)) {
            let received = Span { offset: self.to.offset_of(index), len: sent.len };
            // SAFETY: both frames are on loan to this ring, and have the same capacity.
            unsafe { self.to.get_mut(received).copy_from_slice(self.from.get(sent)) };
            inbound.received.push_back(received);
            self.completed.push(sent.offset);
        }
        Ok(if self.ring.is_empty() { Wake::Done } else { Wake::Again })
    }

    fn complete(&mut self, offsets: &mut Vec<u32>) {
        offsets.append(&mut self.completed);
    }

    fn unsent(&mut self) -> usize {
        self.ring.len()
    }
}

pub(crate) struct Receiver(Arc<Mutex<Inbound>>);

impl Receiver {
    fn lock(&self) -> MutexGuard<'_, Inbound> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl RxRing for Receiver {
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

    fn wake(&mut self) {}
}

struct Inbound {
    fill: VecDeque<u32>,
    received: VecDeque<Span>,
}

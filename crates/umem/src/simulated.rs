//! Rings in ordinary memory, whose device a test drives by hand.

use std::{
    collections::VecDeque,
    fmt, io, mem,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    thread,
};

use crate::{
    layout::Layout,
    memory::{Memory, Span},
    rx::RxRing,
    tx::{TxRing, Wake},
};

/// The device behind [`Queue::simulated`](crate::Queue::simulated).
///
/// It has no clock and no randomness, so the same calls always have the same result. It panics,
/// inside the call to the queue, if the queue gives it a frame that it already holds.
///
/// ```
/// let (mut queue, device) = qxdp_umem::Queue::simulated(Default::default())?;
/// assert!(device.receive(b"in"));
/// assert_eq!(queue.rx.receive(32).iter().next().as_deref(), Some(&b"in"[..]));
///
/// let mut frame = queue.tx.take(3).expect("every frame is free");
/// queue.tx.pool().copy(&mut frame, b"out")?;
/// queue.tx.submit(frame)?;
/// queue.tx.kick()?;
/// assert_eq!(device.transmit(32), [b"out"]);
/// assert_eq!(device.complete(32), 1);
/// assert_eq!(queue.tx.reclaim(), 1);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct SimulatedDevice {
    rings: Rings,
}

impl SimulatedDevice {
    /// Copies `frame` into a frame from the fill ring, and puts that on the receive ring.
    ///
    /// If the layout has chains, it takes as many frames as it needs. Returns false, and takes
    /// none, if there are too few free frames, the receive ring lacks room, or `frame` is too long.
    pub fn receive(&self, frame: &[u8]) -> bool {
        let state = &mut *self.rings.lock();
        let capacity = state.layout.frame_capacity();
        let frames = frame.len().div_ceil(capacity).max(1);
        let room = (state.layout.rx_ring as usize - state.received.len()).min(state.fill.len());
        if frame.len() > state.layout.packet_capacity() || frames > room {
            return false;
        }
        for index in 0..frames {
            let rest = &frame[index * capacity..];
            state.receive(&rest[..capacity.min(rest.len())], index + 1 < frames);
        }
        true
    }

    /// Like [`receive`](Self::receive) for one frame of a chain, which need not be full.
    pub fn receive_part(&self, part: &[u8], continues: bool) -> bool {
        self.rings.lock().receive(part, continues)
    }

    /// Picks up to `max` packets that were published and kicked, and returns their bytes.
    ///
    /// The queue gets the frames back only after [`complete`](Self::complete).
    pub fn transmit(&self, max: usize) -> Vec<Vec<u8>> {
        let state = &mut *self.rings.lock();
        state.pick_up(max.saturating_sub(state.sent.len()));
        let count = max.min(state.sent.len());
        state.sent.drain(..count).collect()
    }

    /// Puts up to `max` picked-up frames on the completion ring, oldest first, and counts them.
    pub fn complete(&self, max: usize) -> usize {
        self.rings.lock().complete(max)
    }

    /// Makes each kick pick up and complete all that is published, as copy mode does.
    ///
    /// The bytes wait for [`transmit`](Self::transmit).
    pub fn set_synchronous(&self, on: bool) {
        self.rings.lock().synchronous = on;
    }

    /// Makes kicks fail as on a link that is down.
    pub fn set_down(&self, down: bool) {
        self.rings.lock().down = down;
    }

    /// A fault: completes the latest completed frame again, unless it has been published since.
    pub fn repeat_completion(&self) {
        let state = &mut *self.rings.lock();
        state.completions.extend(state.latest_completed.map(Entry::Faulty));
    }

    /// A fault: puts the latest received frame on the receive ring again, if it is still there
    /// and the ring has room.
    pub fn repeat_receive(&self) {
        let state = &mut *self.rings.lock();
        let latest = state.received.iter().rfind(|entry| matches!(entry, Entry::Genuine(_)));
        if let Some(&Entry::Genuine(span)) = latest
            && !state.receive_ring_is_full()
        {
            state.received.push_back(Entry::Faulty(span));
        }
    }

    /// A fault: puts a descriptor that is out of range on the completion ring, and on the receive
    /// ring if that has room.
    pub fn bogus_descriptor(&self) {
        let state = &mut *self.rings.lock();
        let past_the_end = state.memory.offset_of(state.layout.frames());
        let entry = Entry::Faulty(Span::new(past_the_end, 64));
        state.completions.push_back(entry);
        if !state.receive_ring_is_full() {
            state.received.push_back(entry);
        }
    }

    /// The frames published and not picked up, and the frames picked up and not completed.
    pub fn pending(&self) -> (usize, usize) {
        let state = self.rings.lock();
        (state.published.len(), state.picked_up.len())
    }
}

impl fmt::Debug for SimulatedDevice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (published, picked_up) = self.pending();
        write!(f, "SimulatedDevice({published} published, {picked_up} picked up)")
    }
}

/// A device on `memory`, and the queue's side of its rings.
pub(crate) fn device(memory: Arc<Memory>, layout: Layout) -> (SimulatedDevice, Rings) {
    let state = State {
        memory,
        layout,
        held: vec![false; layout.frames() as usize],
        fill: VecDeque::new(),
        received: VecDeque::new(),
        published: VecDeque::new(),
        kicked: 0,
        picked_up: VecDeque::new(),
        sent: VecDeque::new(),
        completions: VecDeque::new(),
        latest_completed: None,
        synchronous: false,
        down: false,
    };
    let rings = Rings { state: Arc::new(Mutex::new(state)) };
    (SimulatedDevice { rings: rings.clone() }, rings)
}

#[derive(Clone)]
pub(crate) struct Rings {
    state: Arc<Mutex<State>>,
}

impl Rings {
    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

// SAFETY: a frame is written only as it moves from `fill` to `received`, under the lock. A faulty
// entry is out of range, or is queued while its frame is still in `received`.
unsafe impl RxRing for Rings {
    fn fill(&mut self, indexes: &[u32]) -> usize {
        let state = &mut *self.lock();
        for &index in indexes {
            if state.hold(index) {
                state.fill.push_back(index);
            }
        }
        indexes.len()
    }

    fn consume(&mut self, max: usize, spans: &mut Vec<Span>) {
        let state = &mut *self.lock();
        for _ in 0..max {
            let Some(entry) = state.received.pop_front() else { return };
            spans.push(state.release(entry));
        }
    }

    fn is_ready(&mut self) -> bool {
        self.waiting() > 0
    }

    fn waiting(&mut self) -> usize {
        self.lock().received.len()
    }

    fn wake(&mut self) -> bool {
        false
    }
}

// SAFETY: a frame is read only as it moves from `published` to `picked_up`, under the lock. A
// faulty entry is out of range, or is queued before its frame is published again.
unsafe impl TxRing for Rings {
    fn publish(&mut self, spans: &[Span]) -> usize {
        let state = &mut *self.lock();
        for &span in spans {
            if state.hold(state.memory.index_of(span.offset)) {
                state.latest_completed.take_if(|latest| latest.offset == span.offset);
                state.published.push_back(span);
            }
        }
        spans.len()
    }

    fn wake(&mut self) -> io::Result<Wake> {
        let state = &mut *self.lock();
        if state.down {
            return Err(io::ErrorKind::NetworkDown.into());
        }
        state.kicked = state.published.len();
        if state.synchronous {
            state.pick_up(usize::MAX);
            state.complete(usize::MAX);
        }
        Ok(Wake::Done)
    }

    fn complete(&mut self, offsets: &mut Vec<u32>) {
        let state = &mut *self.lock();
        while let Some(entry) = state.completions.pop_front() {
            offsets.push(state.release(entry).offset);
        }
    }

    fn completed(&mut self) -> usize {
        self.lock().completions.len()
    }

    fn unsent(&mut self) -> usize {
        self.lock().published.len()
    }
}

struct State {
    memory: Arc<Memory>,
    layout: Layout,
    /// For each frame, whether the queue has given it to the device and not yet taken it back.
    held: Vec<bool>,
    fill: VecDeque<u32>,
    received: VecDeque<Entry>,
    published: VecDeque<Span>,
    /// How many of `published` the device has been told about.
    kicked: usize,
    picked_up: VecDeque<Span>,
    /// The bytes of picked-up packets that `transmit` has not returned.
    sent: VecDeque<Vec<u8>>,
    completions: VecDeque<Entry>,
    /// Cleared when that frame is published again.
    latest_completed: Option<Span>,
    synchronous: bool,
    down: bool,
}

impl State {
    fn receive_ring_is_full(&self) -> bool {
        self.received.len() >= self.layout.rx_ring as usize
    }

    /// Reads up to `max` whole packets from the frames that have been kicked.
    fn pick_up(&mut self, max: usize) {
        let mut packet = Vec::new();
        let mut count = 0;
        while count < max
            && self.kicked > 0
            && let Some(span) = self.published.pop_front()
        {
            self.kicked -= 1;
            // SAFETY: the frame is published and not completed, so nothing writes to it.
            packet.extend_from_slice(unsafe { self.memory.get(span) });
            self.picked_up.push_back(span);
            if !span.continues {
                self.sent.push_back(mem::take(&mut packet));
                count += 1;
            }
        }
        assert!(packet.is_empty(), "a chain was published without its end");
    }

    fn receive(&mut self, part: &[u8], continues: bool) -> bool {
        if part.len() > self.memory.capacity() as usize || self.receive_ring_is_full() {
            return false;
        }
        let Some(index) = self.fill.pop_front() else {
            return false;
        };
        let span = Span { offset: self.memory.offset_of(index), len: part.len() as u32, continues };
        // SAFETY: the frame came from the fill ring, so it is on loan to us, and the span fits it.
        unsafe { self.memory.get_mut(span) }.copy_from_slice(part);
        self.received.push_back(Entry::Genuine(span));
        true
    }

    fn complete(&mut self, max: usize) -> usize {
        let count = max.min(self.picked_up.len());
        for span in self.picked_up.drain(..count) {
            self.completions.push_back(Entry::Genuine(span));
            self.latest_completed = Some(span);
        }
        count
    }

    /// Records that the device has a frame, and returns false if it had the frame already.
    fn hold(&mut self, index: u32) -> bool {
        let was_held = mem::replace(&mut self.held[index as usize], true);
        // A batch returns its frames while a test unwinds, when a second panic would abort.
        assert!(!was_held || thread::panicking(), "frame {index} has two owners");
        !was_held
    }

    fn release(&mut self, entry: Entry) -> Span {
        match entry {
            Entry::Genuine(span) => {
                self.held[self.memory.index_of(span.offset) as usize] = false;
                span
            }
            Entry::Faulty(span) => span,
        }
    }
}

/// A descriptor on the receive ring or the completion ring.
#[derive(Clone, Copy)]
enum Entry {
    /// The descriptor gives its frame back.
    Genuine(Span),
    /// A test has injected the descriptor, which gives nothing back.
    Faulty(Span),
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rings() -> Rings {
        let layout = Layout::default();
        device(Arc::new(Memory::on_heap(layout.frames(), layout.frame_size)), layout).1
    }

    #[test]
    #[should_panic = "two owners"]
    fn filling_a_frame_twice_panics() {
        rings().fill(&[3, 3]);
    }

    #[test]
    #[should_panic = "two owners"]
    fn publishing_a_frame_twice_panics() {
        rings().publish(&[Span::new(256, 1); 2]);
    }
}

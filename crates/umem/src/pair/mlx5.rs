//! A model of how mlx5 refills a striding receive queue in zero-copy, as of Linux 6.12.
//!
//! The queue is a circle of work queue entries (WQEs), each of which takes 64 frames or none. A
//! frame whose packet was not redirected is freed only when its WQE is about to be refilled, a
//! lap later. With fewer frames than the circle holds, the refill never gets that far.

use std::collections::VecDeque;

const FRAMES_PER_WQE: usize = 64;
const MIN_WQES: usize = 4;
/// The driver waits until this many WQEs can be refilled.
const MIN_REFILL_WQES: usize = 2;

type Program = Box<dyn FnMut(&[u8]) -> bool + Send>;

pub(crate) struct Mlx5 {
    /// The frames of each WQE that have not been redirected.
    wqes: Vec<Vec<Option<u32>>>,
    /// The next WQE to refill.
    head: usize,
    /// The WQE that receives the next packet.
    tail: usize,
    /// The frames of the tail WQE that have had a packet.
    used: usize,
    /// The WQEs that the device can receive into.
    posted: usize,
    /// The kernel's free list, which is drawn on before the fill ring.
    free: Vec<u32>,
    needs_wakeup: bool,
    redirects: Program,
}

impl Mlx5 {
    #[cfg_attr(not(feature = "simulation"), expect(dead_code))]
    pub(crate) fn new(descriptors: usize, redirects: Program) -> Self {
        Self {
            wqes: vec![Vec::new(); (descriptors / FRAMES_PER_WQE).max(MIN_WQES)],
            head: 0,
            tail: 0,
            used: 0,
            posted: 0,
            free: Vec::new(),
            needs_wakeup: true,
            redirects,
        }
    }

    /// Returns the frame that `packet` is redirected in, unless it is lost, passed or dropped.
    pub(super) fn receive(&mut self, packet: &[u8]) -> Option<u32> {
        if self.posted == 0 {
            return None;
        }
        let frame = self.wqes[self.tail][self.used].take_if(|_| (self.redirects)(packet));
        self.used += 1;
        if self.used == FRAMES_PER_WQE {
            self.used = 0;
            self.tail = (self.tail + 1) % self.wqes.len();
            self.posted -= 1;
        }
        frame
    }

    /// What the driver does at the end of each poll. One WQE always stays unposted.
    pub(super) fn refill(&mut self, fill: &mut VecDeque<u32>) {
        let missing = self.wqes.len() - 1 - self.posted;
        self.needs_wakeup = false;
        if missing < MIN_REFILL_WQES {
            return;
        }
        for _ in 0..missing {
            let wqe = &mut self.wqes[self.head];
            self.free.extend(wqe.drain(..).flatten());
            if self.free.len() + fill.len() < FRAMES_PER_WQE {
                self.needs_wakeup = true;
                return;
            }
            wqe.extend((0..FRAMES_PER_WQE).map(|_| self.free.pop().or_else(|| fill.pop_front())));
            self.head = (self.head + 1) % self.wqes.len();
            self.posted += 1;
        }
    }

    pub(super) fn needs_wakeup(&self) -> bool {
        self.needs_wakeup
    }
}

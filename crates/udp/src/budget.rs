//! Fits the frames of every queue into one memory budget.

use qxdp_umem::Layout;

use crate::{Builder, Error};

const DEFAULT_BUDGET: usize = 64 << 20;
const DEFAULT_RX_RING: u32 = 2048;
const DEFAULT_TX_RING: u32 = 256;
/// Rings do not shrink below this unless the caller asks.
const MIN_RING: u32 = 64;
/// Enough for two of the longest transmits, however small the ring.
const MIN_TX_FRAMES: u32 = 128;

/// The layouts of all queues. The first `senders` queues transmit; all of them receive.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Plan {
    layout: Layout,
    pub(crate) queues: u32,
    pub(crate) senders: u32,
    budget: usize,
}

impl Plan {
    /// `lock_limit` is `RLIMIT_MEMLOCK`, where it applies.
    pub(crate) fn new(
        options: &Builder,
        frame_size: u32,
        queues: u32,
        senders: u32,
        lock_limit: Option<usize>,
    ) -> Result<Self, Error> {
        let wanted = options.memory_budget.unwrap_or(DEFAULT_BUDGET);
        let mut plan = Self {
            layout: Layout::default(),
            queues,
            senders,
            budget: wanted.min(lock_limit.unwrap_or(usize::MAX)),
        };
        plan.layout.frame_size = frame_size;
        let mut ring = DEFAULT_RX_RING;
        loop {
            plan.layout.rx_ring = options.rx_ring.unwrap_or(ring);
            plan.layout.tx_ring = options.tx_ring.unwrap_or(ring.min(DEFAULT_TX_RING));
            // Beyond the ring's own frames, the rest wait in the scheduler.
            let backlog = (2 * ring).min(3 * DEFAULT_TX_RING);
            plan.layout.tx_frames = (plan.layout.tx_ring + backlog).max(MIN_TX_FRAMES);
            if plan.bytes() <= plan.budget {
                return Ok(plan);
            }
            if ring == MIN_RING {
                break;
            }
            ring /= 2;
        }
        let needed = plan.bytes();
        Err(match lock_limit {
            Some(limit) if needed <= wanted => Error::LockedMemory { needed, limit },
            _ => Error::Invalid(format!(
                "{queues} queues need {} KiB of frames, but the memory budget is {} KiB: raise \
                 the budget, or use smaller rings or fewer queues",
                needed / 1024,
                wanted / 1024
            )),
        })
    }

    pub(crate) fn layout(&self, queue: u32) -> Layout {
        let mut layout = self.layout;
        if queue >= self.senders {
            (layout.tx_ring, layout.tx_frames) = (1, 0);
        }
        layout
    }

    /// The most that a queue may take when it rounds up to huge pages.
    pub(crate) fn allowance(&self, queue: u32) -> usize {
        self.layout(queue).bytes() + (self.budget - self.bytes()) / self.queues as usize
    }

    pub(crate) fn bytes(&self) -> usize {
        (0..self.queues).map(|queue| self.layout(queue).bytes()).sum()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_default_budget_holds_at_every_queue_count() {
        for queues in 1..=64 {
            for (frame_size, senders) in [(2048, 1), (4096, 1), (4096, queues)] {
                let plan =
                    Plan::new(&Builder::new("x"), frame_size, queues, senders, None).unwrap();
                let most: usize = (0..queues).map(|queue| plan.allowance(queue)).sum();
                assert!(plan.bytes() <= most && most <= 64 << 20);
                assert!(plan.layout(0).tx_frames > plan.layout(0).tx_ring);
            }
        }
    }

    #[test]
    fn rings_shrink_to_the_lock_limit_but_chosen_sizes_do_not() {
        let plan = Plan::new(&Builder::new("x"), 2048, 4, 1, Some(8 << 20)).unwrap();
        assert_eq!(plan.layout(3).rx_ring, 512);

        let chosen = Builder::new("x").rx_ring(2048);
        let error = Plan::new(&chosen, 2048, 4, 1, Some(8 << 20)).unwrap_err();
        assert!(matches!(error, Error::LockedMemory { .. }), "{error}");
        let error = Plan::new(&chosen.memory_budget(1 << 20), 2048, 4, 1, None).unwrap_err();
        assert!(error.to_string().contains("budget is 1024 KiB"), "{error}");
    }
}

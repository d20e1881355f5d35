//! Fits the frames of every queue into the memory that may be used.

mod limits;
#[cfg(test)]
mod mlx5_tests;

use std::fmt;

pub(crate) use limits::Limits;
use qxdp_umem::Layout;

use crate::{error::Error, options::Options};

/// For our own rings. What the device's rings need in zero-copy comes on top.
const DEFAULT_BUDGET: usize = 64 << 20;
const DEFAULT_RX_RING: u32 = 2048;
const DEFAULT_TX_RING: u32 = 256;
/// In zero-copy, the default budget does not shrink rings below this, since that would save
/// little beside the reserve.
const ROOMY_RING: u32 = 512;
/// A driver's poll delivers up to this many packets at once, so a smaller ring drops bursts.
const SMALL_RING: u32 = 64;
/// In the copy modes, receive rings shrink this far, so that 128 queues fit the usual 8 MiB of
/// `RLIMIT_MEMLOCK`. Zero-copy stops at [`SMALL_RING`], since a copy mode is then the better choice.
const MIN_RING: u32 = 16;
/// Enough for two of the longest transmits, however small the ring. A transmit of chains that
/// needs more frames than there are goes through the kernel.
const MIN_TX_FRAMES: u32 = 128;

/// What a device asks of a [`Plan`].
#[derive(Clone, Copy, Debug)]
pub(super) struct Shape {
    pub(super) frame_size: u32,
    pub(super) queues: u32,
    /// Queues `0..senders` transmit. All queues receive.
    pub(super) senders: u32,
    /// Frames on each queue for the device's own ring, which never shrink.
    pub(super) reserve: u32,
    /// Packets may take several frames. The plan has no chains if its rings are too small for one.
    pub(super) chains: bool,
}

/// The layouts of all queues.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Plan {
    layout: Layout,
    pub(super) queues: u32,
    pub(super) senders: u32,
    /// What receive rings of [`SMALL_RING`] would need, if ours had to be smaller.
    pub(super) cramped: Option<Shortfall>,
    budget: usize,
}

impl Plan {
    /// Picks the largest rings that fit.
    pub(super) fn new(options: &Options, shape: Shape, limits: Limits) -> Result<Self, Shortfall> {
        let with_ring = |ring: u32| {
            let mut layout = Layout::default();
            layout.frame_size = shape.frame_size;
            layout.rx_ring = options.rx_ring.unwrap_or(ring);
            layout.rx_reserve = shape.reserve;
            // Few queues transmit, so smaller transmit rings would save little.
            let ring = ring.max(SMALL_RING);
            layout.tx_ring = options.tx_ring.unwrap_or(ring.min(DEFAULT_TX_RING));
            layout.chains = shape.chains;
            if layout.rx_ring.min(layout.tx_ring) < layout.longest_chain() {
                layout.chains = false;
            }
            // Beyond the ring's own frames, the rest wait in the scheduler.
            let backlog = (2 * ring).min(3 * DEFAULT_TX_RING);
            layout.tx_frames = (layout.tx_ring + backlog).max(MIN_TX_FRAMES);
            Self { layout, queues: shape.queues, senders: shape.senders, cramped: None, budget: 0 }
        };
        // Only zero-copy has a reserve.
        let reserve = shape.queues as usize * shape.reserve as usize * shape.frame_size as usize;
        let default = match reserve {
            0 => DEFAULT_BUDGET,
            _ => (DEFAULT_BUDGET + reserve).max(with_ring(ROOMY_RING).bytes()),
        };
        let bounds = [
            Some(Bound::Budget(options.memory_budget.unwrap_or(default))),
            limits.locked.map(Bound::Locked),
            limits.available.filter(|_| options.memory_budget.is_none()).map(Bound::Available),
        ];
        let bounds = || bounds.into_iter().flatten();
        // This NIC's share of a bound. The default budget is for each NIC, and the frames that are in
        // use have already been taken off the available memory.
        let share = |bound: Bound| match bound {
            Bound::Budget(bytes) if options.memory_budget.is_none() => bytes,
            Bound::Available(_) => bound.bytes() / limits.nics(),
            _ => bound.bytes().saturating_sub(limits.in_use) / limits.nics(),
        };
        let budget = bounds().map(share).min().unwrap_or(default);

        // The first bound that rings of this size would break, with what all NICs together would need.
        let shortfall = |ring: u32| {
            let needed = with_ring(ring).bytes();
            let bound = bounds().find(|bound| share(*bound) < needed)?;
            let needed = needed * limits.nics() + limits.in_use;
            Some(Shortfall { queues: shape.queues, needed, bound })
        };

        let smallest = if shape.reserve == 0 { MIN_RING } else { SMALL_RING };
        if let Some(shortfall) = shortfall(smallest) {
            return Err(shortfall);
        }
        // The smallest rings fit, so this loop ends.
        let mut ring = DEFAULT_RX_RING;
        while with_ring(ring).bytes() > budget {
            ring /= 2;
        }
        Ok(Self { budget, cramped: shortfall(SMALL_RING), ..with_ring(ring) })
    }

    pub(super) fn layout(&self, queue: u32) -> Layout {
        let mut layout = self.layout;
        if queue >= self.senders {
            layout.tx_ring = 1;
            layout.tx_frames = 0;
        }
        layout
    }

    pub(super) fn has_chains(&self) -> bool {
        self.layout.chains
    }

    /// The most that a queue may take when it rounds up to huge pages.
    pub(super) fn allowance(&self, queue: u32) -> usize {
        self.layout(queue).bytes() + (self.budget - self.bytes()) / self.queues as usize
    }

    pub(super) fn bytes(&self) -> usize {
        (0..self.queues).map(|queue| self.layout(queue).bytes()).sum()
    }
}

/// Even the smallest rings do not fit.
#[derive(Clone, Copy, Debug)]
pub(super) struct Shortfall {
    queues: u32,
    needed: usize,
    bound: Bound,
}

#[derive(Clone, Copy, Debug)]
enum Bound {
    Budget(usize),
    Locked(usize),
    Available(usize),
}

impl Bound {
    fn bytes(self) -> usize {
        match self {
            Self::Budget(bytes) | Self::Locked(bytes) => bytes,
            // Locked memory cannot be reclaimed, and the application needs some too.
            Self::Available(bytes) => bytes / 2,
        }
    }
}

impl fmt::Display for Shortfall {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let needed = self.needed.div_ceil(1 << 20);
        write!(f, "at least {needed} MiB of frames, but ")?;
        match self.bound {
            Bound::Budget(bytes) => {
                write!(
                    f,
                    "the memory budget is {} KiB: raise the budget to {needed} MiB",
                    bytes / 1024
                )
            }
            Bound::Locked(bytes) => write!(
                f,
                "RLIMIT_MEMLOCK is {} KiB: raise it to {needed} MiB (`ulimit -l {}`, or \
                 LimitMEMLOCK={needed}M under systemd), or lift it with `sudo setcap \
                 cap_net_raw,cap_net_admin,cap_bpf,cap_ipc_lock+ep PROGRAM`",
                bytes / 1024,
                needed * 1024
            ),
            Bound::Available(bytes) => write!(
                f,
                "that is over half of the {} MiB that this host or cgroup has free: give it more, \
                 or set a memory budget of {needed} MiB",
                bytes >> 20
            ),
        }
    }
}

impl From<Shortfall> for Error {
    fn from(shortfall: Shortfall) -> Self {
        match shortfall.bound {
            Bound::Locked(limit) => Self::LockedMemory { needed: shortfall.needed, limit },
            _ => Self::Invalid(format!(
                "{} queues need {shortfall}, or use smaller rings or fewer queues",
                shortfall.queues
            )),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn copying(frame_size: u32, queues: u32, senders: u32) -> Shape {
        Shape { frame_size, queues, senders, reserve: 0, chains: false }
    }

    #[test]
    fn the_default_budget_holds_at_every_queue_count() {
        for queues in 1..=64 {
            for (frame_size, senders) in [(2048, 1), (4096, 1), (4096, queues)] {
                let shape =
                    Shape { chains: frame_size == 4096, ..copying(frame_size, queues, senders) };
                let plan = Plan::new(&Options::new("x"), shape, Limits::default()).unwrap();
                let most: usize = (0..queues).map(|queue| plan.allowance(queue)).sum();
                assert!(plan.bytes() <= most && most <= 64 << 20);
                assert!(plan.layout(0).tx_frames > plan.layout(0).tx_ring);
            }
        }
    }

    #[test]
    fn the_ports_of_a_bond_share_a_budget_and_the_lock_limit() {
        let budget = Options { memory_budget: Some(16 << 20), ..Options::new("x") };
        for (options, locked) in [(budget, None), (Options::new("x"), Some(16 << 20))] {
            let mut limits = Limits { locked, ..Limits::default() };
            let rings = [3, 2, 1, 0].map(|others| {
                let plan = Plan::new(&options, copying(2048, 4, 1), Limits { others, ..limits });
                limits.in_use += plan.unwrap().bytes();
                plan.unwrap().layout(3).rx_ring
            });
            assert!(
                limits.in_use <= 16 << 20 && rings.iter().all(|&ring| ring >= 256),
                "{rings:?}"
            );
        }
    }

    #[test]
    fn rings_shrink_to_the_lock_limit_but_chosen_sizes_do_not() {
        let shape = copying(2048, 4, 1);
        let limits = Limits { locked: Some(8 << 20), ..Limits::default() };
        let plan = Plan::new(&Options::new("x"), shape, limits).unwrap();
        assert_eq!(plan.layout(3).rx_ring, 512);

        let chosen = Options { rx_ring: Some(2048), ..Options::new("x") };
        let error = Error::from(Plan::new(&chosen, shape, limits).unwrap_err());
        assert!(matches!(error, Error::LockedMemory { .. }), "{error}");
        let tight = Options { memory_budget: Some(1 << 20), ..chosen };
        let error = Plan::new(&tight, shape, limits).unwrap_err();
        assert!(error.to_string().contains("budget is 1024 KiB"), "{error}");
    }
}

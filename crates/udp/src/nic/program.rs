//! Loading the XDP program, and reaching its maps.
//!
//! Each NIC has a program of its own, with its own sockets, gates and bindings. The filter, the
//! leases and the counters are shared, so that a source has one rate limit whichever NIC it uses.
//!
//! | Map | Holds | Reached through |
//! |---|---|---|
//! | `BINDINGS`, `CONNECTED` | The addresses, ports and flows that are steered | [`Bindings`], [`ConnectedFlows`] |
//! | `SOCKETS` | Each queue's AF_XDP socket | [`Sockets`] |
//! | `GATES` | How many frames each queue may still take | [`Gate`], in shared memory |
//! | `LEASES`, `TERMS` | The flows that may skip the kernel, their clock, and the ports that spill | [`Leases`], in shared memory |
//! | `FILTER`, `RULES`, `SOURCES` | The filter's rules, and each source's rate | [`KernelFilter`] |
//! | `PROGRAMS` | The programs that ours calls | [`Slots`] |
//! | `VERDICTS` | Counters | [`Verdicts`] |

mod bindings;
mod filter;
pub(crate) mod layout;
mod leases;
mod object;
mod slots;
#[cfg(test)]
mod tests;

use std::{
    io,
    os::fd::{AsFd, AsRawFd, OwnedFd},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::Instant,
};

use aya::maps::{MapData, PerCpuArray, XskMap};
use bindings::PortMap;
pub(crate) use bindings::{Bindings, ConnectedFlows};
pub(crate) use filter::KernelFilter;
pub(crate) use leases::Leases;
pub(crate) use object::{DISPATCHER, NAME};
use object::{Maps, os_error};
pub(crate) use slots::{NextProgram, Slots};

use crate::sys::Mapping;

type Gates = Mapping<layout::Gate<AtomicU64>>;

/// The maps that the programs of all NICs use.
pub(crate) struct SharedMaps(Maps);

impl SharedMaps {
    pub(crate) fn new() -> io::Result<Self> {
        let names = ["CONNECTED", "FILTER", "LEASES", "RULES", "SOURCES", "TERMS", "VERDICTS"];
        Maps::default().with(&names.map(|name| (name, None))).map(Self)
    }

    /// Call this once, since it picks the secret of the table's hash.
    pub(crate) fn leases(&self, epoch: Instant) -> io::Result<Leases> {
        Leases::new(self.0.descriptor("LEASES")?, self.0.descriptor("TERMS")?, epoch)
    }

    pub(super) fn connected_flows(&self) -> io::Result<ConnectedFlows> {
        self.0
            .typed("CONNECTED")
            .map(|map| PortMap::new(map, |flow: &layout::FlowId| flow.local_port))
    }

    pub(crate) fn filter(&self) -> io::Result<KernelFilter> {
        Ok(KernelFilter::new(self.0.typed("FILTER")?, self.0.typed("RULES")?))
    }

    pub(super) fn verdicts(&self) -> io::Result<Verdicts> {
        self.0.typed("VERDICTS").map(Verdicts)
    }
}

/// One NIC's maps, for which the program can be loaded.
pub(crate) struct Program {
    maps: Maps,
    gates: Arc<Gates>,
}

/// Where the program runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Hook {
    /// In the driver, which then refuses any MTU that does not fit one buffer.
    Native,
    /// In the driver, with jumbo frames in several buffers.
    NativeWithFrags,
    Generic,
}

impl Program {
    pub(crate) fn new(shared: &SharedMaps, queues: u32) -> io::Result<Self> {
        let own = [("SOCKETS", Some(queues)), ("GATES", Some(queues)), ("BINDINGS", None)];
        let maps = shared.0.clone().with(&own)?;
        let gates = Arc::new(Mapping::new(maps.descriptor("GATES")?, queues as usize)?);
        Ok(Self { maps, gates })
    }

    pub(crate) fn sockets(&self) -> io::Result<Sockets> {
        self.maps.typed("SOCKETS").map(Sockets)
    }

    /// The map must be empty.
    pub(super) fn bindings(&self) -> io::Result<Bindings> {
        self.maps
            .typed("BINDINGS")
            .map(|map| PortMap::new(map, |binding: &layout::Binding| binding.port))
    }

    /// Loads a copy that gives what it passes to the next program in `slots`.
    pub(crate) fn load(&self, slots: &Slots) -> io::Result<OwnedFd> {
        object::load(NAME, slots.frags, |name| self.maps.descriptor(name).unwrap_or(slots.as_fd()))
    }

    pub(super) fn gate(&self, queue: usize) -> Gate {
        Gate { mapping: self.gates.clone(), queue }
    }
}

/// The socket of each queue. The traffic of a queue without one goes to the kernel.
pub(crate) struct Sockets(XskMap<MapData>);

impl Sockets {
    pub(crate) fn set(&mut self, queue: usize, socket: impl AsFd) -> io::Result<()> {
        self.0.set(queue as u32, socket.as_fd().as_raw_fd(), 0).map_err(os_error)
    }

    pub(crate) fn unset(&mut self, queue: usize) -> io::Result<()> {
        self.0.unset(queue as u32).map_err(os_error)
    }
}

/// One queue's [`layout::Gate`].
#[derive(Clone)]
pub(crate) struct Gate {
    mapping: Arc<Gates>,
    queue: usize,
}

impl Gate {
    /// Starts counting afresh, for a queue that has no socket now.
    pub(super) fn reset(&self) {
        self.words().redirected.store(0, Ordering::Release);
        self.words().dropped.store(0, Ordering::Release);
        self.set_frame_bytes(0);
    }

    /// The packets that the program has dropped because the gate was closed.
    pub(super) fn dropped(&self) -> u64 {
        self.words().dropped.load(Ordering::Relaxed)
    }

    /// Has the program count one frame for every `bytes` of a packet.
    pub(super) fn set_frame_bytes(&self, bytes: usize) {
        self.words().frame_bytes.store(bytes as u64, Ordering::Release);
    }

    #[inline]
    fn words(&self) -> &layout::Gate<AtomicU64> {
        &self.mapping.values()[self.queue]
    }
}

impl qxdp_engine::Gate for Gate {
    fn set_limit(&self, limit: u64) {
        self.words().limit.store(limit, Ordering::Release);
    }

    fn redirected(&self) -> u64 {
        self.words().redirected.load(Ordering::Acquire)
    }
}

#[cfg(test)]
impl Gate {
    pub(crate) fn detached() -> Self {
        Self { mapping: Arc::new(Mapping::detached(1).unwrap()), queue: 0 }
    }

    /// What the program does for each of our packets.
    pub(super) fn pass(&self, len: usize) -> bool {
        let frame_bytes = self.words().frame_bytes.load(Ordering::Acquire);
        let frames = layout::frames_for(len as u64, frame_bytes);
        let open = qxdp_engine::Gate::redirected(self) + frames
            <= self.words().limit.load(Ordering::Acquire);
        self.words().redirected.fetch_add(if open { frames } else { 0 }, Ordering::Release);
        open
    }
}

/// The program's counters.
pub(crate) struct Verdicts(PerCpuArray<MapData, u64>);

impl Verdicts {
    pub(crate) fn total(&self, verdict: u32) -> u64 {
        self.0.get(&verdict, 0).map_or(0, |cores| cores.iter().sum())
    }
}

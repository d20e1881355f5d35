//! Loading the XDP program, and reaching its maps.

mod bindings;
mod error;
mod filter;
pub(crate) mod layout;
#[cfg(test)]
mod tests;

use std::{
    io,
    os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
};

use aya::{
    Ebpf, EbpfLoader,
    maps::{Map, MapData, MapError, PerCpuArray, XskMap},
};
use aya_obj::Object;

use crate::sys::{self, GateMapping};
pub(crate) use bindings::{Bindings, Leases};
use error::os_error;
pub(crate) use filter::KernelFilter;

/// The program's name, as `ip link` shows it.
pub(crate) const NAME: &str = "quinn_xdp";

/// Built from `xdp-ebpf` by `cargo xtask build-ebpf`.
static OBJECT: &[u8] = aya::include_bytes_aligned!("program/quinn_xdp.o");

pub(crate) struct Program {
    /// Relocated to the maps below.
    object: Object,
    /// The program for packets in one buffer, which also keeps every map alive.
    loaded: OwnedFd,
    /// Holds the descriptors of the maps that only the program uses.
    _ebpf: Ebpf,
    gates: Arc<GateMapping>,
    pub(crate) sockets: Sockets,
    pub(crate) bindings: Bindings,
    pub(crate) leases: Leases,
    pub(crate) filter: KernelFilter,
    pub(crate) verdicts: Verdicts,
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
    /// `flows` is the most that can have a lease.
    pub(crate) fn load(queues: u32, flows: u32) -> io::Result<Self> {
        // The program needs no type information, and parsing the kernel's takes time and memory.
        let mut loader = EbpfLoader::new();
        loader.btf(None).map_max_entries("LEASES", flows);
        loader.map_max_entries("SOCKETS", queues).map_max_entries("GATES", queues);
        let mut ebpf = loader.load(OBJECT).map_err(os_error)?;
        let object = relocate(&ebpf)?;
        Ok(Self {
            loaded: load(&object, false)?,
            object,
            gates: Arc::new(GateMapping::new(descriptor(&ebpf, "GATES")?, queues as usize)?),
            sockets: Sockets(take(&mut ebpf, "SOCKETS")?),
            bindings: Bindings::new(take(&mut ebpf, "BINDINGS")?),
            leases: Leases { flows: take(&mut ebpf, "LEASES")?, clock: take(&mut ebpf, "CLOCK")? },
            filter: KernelFilter::new(take(&mut ebpf, "FILTER")?, take(&mut ebpf, "RULES")?),
            verdicts: Verdicts(take(&mut ebpf, "VERDICTS")?),
            _ebpf: ebpf,
        })
    }

    /// Attaches until the returned link is closed, which even `SIGKILL` does.
    pub(crate) fn attach(&self, ifindex: u32, hook: Hook) -> io::Result<OwnedFd> {
        let with_frags = (hook == Hook::NativeWithFrags).then(|| load(&self.object, true));
        let with_frags = with_frags.transpose()?;
        let program = with_frags.as_ref().unwrap_or(&self.loaded);
        // aya's own attach falls back to netlink, which outlives the process.
        sys::link_xdp(program.as_fd(), ifindex, hook != Hook::Generic)
    }

    pub(crate) fn gate(&self, queue: usize) -> Gate {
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
    mapping: Arc<GateMapping>,
    queue: usize,
}

impl Gate {
    pub(crate) fn redirected(&self) -> u64 {
        self.words().redirected.load(Ordering::Acquire)
    }

    /// Has the program count one frame for every so many bytes of a packet.
    pub(crate) fn set_frame_bytes(&self, bytes: usize) {
        self.words().frame_bytes.store(bytes as u64, Ordering::Release);
    }

    #[inline]
    fn words(&self) -> &layout::Gate<AtomicU64> {
        &self.mapping.gates()[self.queue]
    }
}

impl qxdp_engine::Gate for Gate {
    fn set_limit(&self, limit: u64) {
        self.words().limit.store(limit, Ordering::Release);
    }
}

#[cfg(test)]
impl Gate {
    pub(crate) fn detached() -> Self {
        Self { mapping: Arc::new(GateMapping::detached(1).unwrap()), queue: 0 }
    }

    /// What the program does for each of our packets.
    pub(crate) fn pass(&self, len: usize) -> bool {
        let frame_bytes = self.words().frame_bytes.load(Ordering::Acquire);
        let frames = layout::frames_for(len as u64, frame_bytes);
        let open = self.redirected() + frames <= self.words().limit.load(Ordering::Acquire);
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

/// Points the object's instructions at the maps that aya has made.
fn relocate(ebpf: &Ebpf) -> io::Result<Object> {
    let mut object = Object::parse(OBJECT).map_err(os_error)?;
    let maps = std::mem::take(&mut object.maps);
    let mut descriptors = Vec::new();
    for (name, map) in &maps {
        descriptors.push((name.as_str(), descriptor(ebpf, name)?.as_raw_fd(), map));
    }
    let sections = object.functions.keys().map(|&(section, _)| section).collect();
    object.relocate_maps(descriptors.into_iter(), &sections).map_err(os_error)?;
    object.relocate_calls(&sections).map_err(os_error)?;
    Ok(object)
}

/// aya's own load leaves the program without a name, unless the caller has `CAP_PERFMON`.
fn load(object: &Object, frags: bool) -> io::Result<OwnedFd> {
    let program = object.programs.get(NAME).ok_or(io::ErrorKind::NotFound)?;
    let function = object.functions.get(&program.function_key()).ok_or(io::ErrorKind::NotFound)?;
    sys::load_xdp(NAME, &function.instructions, &program.license, frags)
}

fn descriptor<'a>(ebpf: &'a Ebpf, name: &str) -> io::Result<BorrowedFd<'a>> {
    match ebpf.map(name) {
        Some(
            Map::Array(map)
            | Map::HashMap(map)
            | Map::LpmTrie(map)
            | Map::LruHashMap(map)
            | Map::PerCpuArray(map)
            | Map::XskMap(map),
        ) => Ok(map.fd().as_fd()),
        _ => Err(io::ErrorKind::NotFound.into()),
    }
}

fn take<M: TryFrom<Map, Error = MapError>>(ebpf: &mut Ebpf, name: &str) -> io::Result<M> {
    M::try_from(ebpf.take_map(name).ok_or(io::ErrorKind::NotFound)?).map_err(os_error)
}

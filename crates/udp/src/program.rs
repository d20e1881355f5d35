//! Loading the XDP program, and writing its maps.

pub(crate) mod layout;
#[cfg(test)]
mod tests;

use std::{
    collections,
    error::Error,
    io,
    net::IpAddr,
    os::fd::{AsFd, AsRawFd, OwnedFd},
};

use aya::{
    Ebpf, EbpfLoader,
    maps::{
        Array, HashMap, Map, MapData, MapError, PerCpuArray, XskMap,
        lpm_trie::{Key, LpmTrie},
    },
    programs::Xdp,
};

use crate::{Rules, Stats, sys, widen};
use layout::{Admission, Binding, FilterState, RuleKey};

/// The program's name, as `ip link` shows it.
pub(crate) const NAME: &str = "quinn_xdp";

/// Built from `xdp-ebpf` by `cargo xtask build-ebpf`.
static OBJECT: &[u8] = aya::include_bytes_aligned!("program/quinn_xdp.o");

pub(crate) struct Program {
    ebpf: Ebpf,
    sockets: XskMap<MapData>,
    pub(crate) bindings: Bindings,
    pub(crate) filter: KernelFilter,
}

impl Program {
    pub(crate) fn load(queues: u32) -> io::Result<Self> {
        // The program needs no type information, and parsing the kernel's takes time and memory.
        let mut loader = EbpfLoader::new();
        loader.btf(None).map_max_entries("SOCKETS", queues);
        let mut ebpf = loader.load(OBJECT).map_err(os_error)?;
        let program = ebpf.program_mut(NAME).ok_or(io::ErrorKind::NotFound)?;
        <&mut Xdp>::try_from(program).and_then(Xdp::load).map_err(os_error)?;
        Ok(Self {
            sockets: take(&mut ebpf, "SOCKETS")?,
            bindings: Bindings {
                map: take(&mut ebpf, "BINDINGS")?,
                installed: collections::HashMap::new(),
            },
            filter: KernelFilter {
                state: take(&mut ebpf, "FILTER")?,
                rules: take(&mut ebpf, "RULES")?,
                verdicts: take(&mut ebpf, "VERDICTS")?,
                set: 0,
                installed: Vec::new(),
            },
            ebpf,
        })
    }

    /// Attaches until the returned link is closed, which even `SIGKILL` does.
    pub(crate) fn attach(&self, ifindex: u32, native: bool) -> io::Result<OwnedFd> {
        // aya's own attach falls back to netlink, which outlives the process.
        let program = self.ebpf.program(NAME).ok_or(io::ErrorKind::NotFound)?;
        sys::link_xdp(program.fd().map_err(os_error)?.as_fd(), ifindex, native)
    }

    pub(crate) fn set_socket(&mut self, queue: u32, socket: impl AsFd) -> io::Result<()> {
        self.sockets.set(queue, socket.as_fd().as_raw_fd(), 0).map_err(os_error)
    }
}

/// The addresses and ports that the program steers.
pub(crate) struct Bindings {
    map: HashMap<MapData, Binding, Admission>,
    installed: collections::HashMap<Binding, Admission>,
}

impl Binding {
    pub(crate) fn new(ip: IpAddr, port: u16, vlan: u16) -> Self {
        Self { address: words(ip), port: port.to_be(), vlan }
    }
}

impl Admission {
    pub(crate) fn new(mac: [u8; 6], max_packet: u16, local: impl Iterator<Item = IpAddr>) -> Self {
        let bits = local.filter(IpAddr::is_ipv4).map(|ip| layout::address_bit(words(ip)));
        Self {
            own_addresses: bits.fold(0, |all, bit| all | bit),
            mac: std::array::from_fn(|word| u16::from_ne_bytes([mac[2 * word], mac[2 * word + 1]])),
            max_packet,
        }
    }
}

fn words(ip: IpAddr) -> layout::Address {
    widen(ip).segments().map(u16::to_be)
}

impl Bindings {
    /// Makes the map hold `wanted`. Traffic for an entry that does not fit goes to the kernel.
    pub(crate) fn replace(&mut self, wanted: &collections::HashMap<Binding, Admission>) {
        let stale = |binding: &Binding| !wanted.contains_key(binding);
        self.installed.retain(|binding, _| !stale(binding) || self.map.remove(binding).is_err());
        for (binding, admission) in wanted {
            if self.installed.get(binding) == Some(admission) {
                continue;
            }
            if let Err(error) = self.map.insert(binding, admission, 0) {
                let (error, limit) = (os_error(error), layout::MAX_BINDINGS);
                tracing::warn!(%error, limit, "some addresses and ports go through the kernel");
                return;
            }
            self.installed.insert(*binding, *admission);
        }
    }
}

/// The filter's maps.
pub(crate) struct KernelFilter {
    state: Array<MapData, FilterState>,
    rules: LpmTrie<MapData, RuleKey, u32>,
    verdicts: PerCpuArray<MapData, u64>,
    set: u8,
    installed: Vec<Key<RuleKey>>,
}

impl KernelFilter {
    /// Writes `rules` beside the old ones and then switches, so no packet sees a mixture.
    pub(crate) fn replace(&mut self, rules: &Rules) -> io::Result<()> {
        let set = self.set % 2 + 1;
        let mut keys = Vec::with_capacity(rules.prefix_count());
        let written = self.install(rules, set, &mut keys);
        if written.is_ok() {
            self.set = set;
            std::mem::swap(&mut self.installed, &mut keys);
        }
        for key in &keys {
            _ = self.rules.remove(key);
        }
        written.map_err(os_error)
    }

    pub(crate) fn add_to(&self, stats: &mut Stats) {
        let total = |verdict| self.verdicts.get(&verdict, 0).map_or(0, |cores| cores.iter().sum());
        stats.rx_allowed += total(layout::ALLOWED);
        stats.rx_dropped_denied += total(layout::DENIED);
        stats.rx_dropped_source_rate += total(layout::RATE_LIMITED);
    }

    fn install(
        &mut self,
        rules: &Rules,
        set: u8,
        keys: &mut Vec<Key<RuleKey>>,
    ) -> Result<(), MapError> {
        for (net, allow) in rules.prefixes() {
            let data = RuleKey {
                set,
                ipv4: net.addr().is_ipv4().into(),
                zero: [0; 2],
                address: widen(net.addr()).octets(),
            };
            let host_bits = u32::from(net.max_prefix_len() - net.prefix_len());
            let key = Key::new(layout::RULE_KEY_HEAD_BITS + 128 - host_bits, data);
            self.rules.insert(&key, if allow { layout::ALLOWED } else { layout::DENIED }, 0)?;
            keys.push(key);
        }
        let state =
            FilterState { rule_set: if keys.is_empty() { 0 } else { set.into() }, ..rules.rate() };
        self.state.set(0, state, 0)
    }
}

/// Describes an attached program. Reading its name takes `CAP_SYS_ADMIN`.
pub(crate) fn describe(id: u32) -> String {
    let mut programs = aya::programs::loaded_programs().map_while(Result::ok);
    let program = programs.find(|program| program.id() == id);
    match program.as_ref().and_then(|program| program.name_as_str()) {
        Some(NAME) => format!("{NAME:?} (id {id}, another user of quinn-xdp)"),
        Some(name) => format!("{name:?} (id {id})"),
        None => format!("with id {id}"),
    }
}

fn take<M: TryFrom<Map, Error = MapError>>(ebpf: &mut Ebpf, name: &str) -> io::Result<M> {
    M::try_from(ebpf.take_map(name).ok_or(io::ErrorKind::NotFound)?).map_err(os_error)
}

/// Keeps aya's message, with the kind of the system error beneath it.
fn os_error(error: impl Error + 'static) -> io::Error {
    let mut causes = std::iter::successors(Some(&error as &dyn Error), |&error| error.source());
    match causes.find_map(|cause| cause.downcast_ref::<io::Error>()) {
        Some(cause) => io::Error::new(cause.kind(), format!("{error}: {cause}")),
        None => io::Error::other(error.to_string()),
    }
}

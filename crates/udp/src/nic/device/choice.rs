//! Decides what stands in the way of each mode, from a device's facts alone.

use std::{fmt, io};

use qxdp_umem::Layout;

use super::{
    Device, Driver, Version,
    drivers::{Need, ZeroCopy},
    quote,
};
use crate::{
    error::Error,
    modes::{Datapath, XdpMode},
    nic::{
        budget::{Limits, Plan, Shape},
        program::Hook,
    },
    options::Options,
};

/// What the kernel adds to the MTU when it checks that a zero-copy frame will do: its headroom,
/// an Ethernet header, two VLAN tags and a checksum.
const FRAME_OVERHEAD: u32 = 256 + 26;
/// mlx5 makes its ring no smaller than this, whatever ethtool says.
const LEAST_RING: u32 = 256;
/// Drivers take frames in groups of up to this many.
const REFILL_GROUP: u32 = 64;
/// An Ethernet header with one VLAN tag.
const TAGGED_HEADER: usize = 18;
/// The largest MTU whose packets fit a chain of frames.
const MAX_CHAINED_MTU: u32 = (Layout::MAX_CHAIN_BYTES - TAGGED_HEADER) as u32;
/// The largest MTU whose packets fit a frame of 2,048 bytes, behind the kernel's 256 of headroom.
const SMALL_FRAME_MTU: u32 = 2048 - 256 - TAGGED_HEADER as u32;
/// A driver gives XDP an IP packet of up to this length in one buffer.
const ONE_BUFFER_BYTES: usize = 3000;
/// The first kernel whose sockets take a packet in several frames.
const CHAINS_SINCE: Version = (6, 6);
/// The room that some kernels keep at the end of each zero-copy frame of a chain: for their list
/// of its fragments, and to leave a multiple of 128 bytes.
const CHAIN_TAILROOM: usize = 384;

/// Why a mode cannot be had.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Obstacle {
    /// Completes a sentence that ends in "because".
    pub reason: String,
    /// A command that removes it.
    pub fix: Option<String>,
    /// The driver would accept the mode and then do harm, so it must not even be tried.
    pub(crate) harmful: bool,
    /// The driver lacks the mode, which is nothing to warn of.
    pub absent: bool,
}

impl Obstacle {
    pub(crate) fn new(reason: impl Into<String>) -> Self {
        Self { reason: reason.into(), fix: None, harmful: false, absent: false }
    }

    pub(crate) fn absent(reason: String) -> Self {
        Self { absent: true, ..Self::new(reason) }
    }

    /// Another program or process has the hook, in a mode that only a caller may choose.
    pub fn generic_hook() -> Self {
        Self::new("its XDP hook is held in generic mode, until the holder attaches natively")
    }

    pub(crate) fn fix(self, command: String) -> Self {
        Self { fix: Some(command), ..self }
    }

    fn harmful(self, harmful: bool) -> Self {
        Self { harmful, ..self }
    }

    /// One obstacle that has the reasons and the fixes of all.
    pub(crate) fn join(all: Vec<Self>) -> Option<Self> {
        all.into_iter().reduce(|first, next| Self {
            reason: format!("{}, and {}", first.reason, next.reason),
            fix: first.fix.zip(next.fix).map(|(first, next)| format!("{first}; {next}")),
            harmful: first.harmful || next.harmful,
            absent: first.absent || next.absent,
        })
    }
}

impl fmt::Display for Obstacle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.reason)?;
        if let Some(fix) = &self.fix {
            write!(f, " (to change that, run `{fix}`)")?;
        }
        Ok(())
    }
}

/// What the mode `auto` should come to, as far as can be told without attaching.
#[derive(Debug)]
pub struct Forecast {
    /// The mode that `auto` would take.
    pub datapath: Datapath,
    /// The better modes, each with what stands in its way.
    pub passed: Vec<(Datapath, Obstacle)>,
    /// Bytes of frames, unless the NIC is left to the kernel.
    pub memory: Option<usize>,
    /// The longest IP packet that would arrive by AF_XDP, if any would.
    pub longest_packet: Option<usize>,
}

impl Device {
    pub(crate) fn facts(&self) -> &'static Driver {
        Driver::of(self)
    }

    pub(crate) fn forecast(&self, options: &Options, limits: Limits) -> Forecast {
        let native = self.native_obstacle();
        let zero_copy = match &native {
            Some(_) => Err(Obstacle::absent("it needs native mode".into())),
            None => self.zero_copy_plan(options, limits),
        };
        let copying = match native {
            Some(obstacle) => Err(obstacle),
            None => {
                self.copy_plan(options, limits).map_err(|error| Obstacle::new(error.to_string()))
            }
        };
        let mut passed = Vec::new();
        for (datapath, plan) in [(Datapath::ZeroCopy, zero_copy), (Datapath::Native, copying)] {
            match plan {
                Ok(plan) => {
                    let memory = Some(plan.bytes());
                    let longest_packet = Some(self.longest_steered_packet(datapath, &plan));
                    return Forecast { datapath, passed, memory, longest_packet };
                }
                Err(obstacle) => passed.push((datapath, obstacle)),
            }
        }
        Forecast { datapath: Datapath::Kernel, passed, memory: None, longest_packet: None }
    }

    /// The ways to attach natively, in the order to try them.
    ///
    /// Without the frags flag comes first: zero-copy without chains needs it, and it keeps the MTU
    /// from being raised past our frames later. A veth whose peer has a jumbo MTU refuses it all
    /// the same.
    pub(crate) fn native_hooks(&self) -> &'static [Hook] {
        if self.mtu > self.facts().mtu {
            &[Hook::NativeWithFrags]
        } else {
            &[Hook::Native, Hook::NativeWithFrags]
        }
    }

    /// Unless it is harmful, the mode is still worth trying, since drivers gain features.
    pub(crate) fn native_obstacle(&self) -> Option<Obstacle> {
        let facts = self.facts();
        let driver = self.driver_name();
        let name = self.shell_name();
        let offered = self.offers.filter(|offers| offers.native);
        if offered.is_none() && !self.has(facts.native_since) {
            return Some(self.lacks_native());
        }
        // No setting helps such a device, so the driver's other needs would be wrong advice.
        let withheld = self.offers.is_some_and(|offers| !offers.native);
        if withheld && let Some(obstacle) = self.unsupported_model() {
            return Some(obstacle);
        }
        let mut all = Vec::new();
        let frags = offered.map_or(self.has(facts.frags_since), |offers| offers.frags);
        if self.mtu > facts.mtu && !frags {
            let mtu = self.mtu;
            let most = facts.mtu;
            let reason = format!(
                "the {driver} driver takes no MTU over {most} with XDP here, and it is {mtu}"
            );
            all.push(
                Obstacle::new(reason)
                    .fix(format!("ip link set dev {name} mtu {most}"))
                    .harmful(facts.needs.contains(&Need::MtuCheckedByUs)),
            );
        }
        all.extend(facts.needs.iter().filter_map(|&need| self.unmet(need)));
        // Both rules about queues have one cure.
        all.dedup_by(|next, first| next.fix.is_some() && next.fix == first.fix);
        Obstacle::join(all).or_else(|| withheld.then(|| self.lacks_native()))
    }

    fn lacks_native(&self) -> Obstacle {
        let mut reason = format!("the {} driver offers no native XDP here", self.driver_name());
        let facts = self.facts();
        if let Some((major, minor)) = facts.native_since.filter(|_| !self.has(facts.native_since)) {
            let owner = if facts.out_of_tree { "its release" } else { "Linux" };
            reason += &format!(", and gains it in {owner} {major}.{minor}");
        }
        self.with_hint(Obstacle::absent(reason))
    }

    /// For a device that advertises no XDP: says so if its driver serves only other models.
    fn unsupported_model(&self) -> Option<Obstacle> {
        self.facts().needs.iter().find_map(|&need| match need {
            Need::GqiBefore(since @ (major, minor)) if !self.has(Some(since)) => {
                Some(Obstacle::absent(format!(
                    "the {} driver offers no native XDP with this machine's queue format: those \
                     with DQO queues, such as C3, have it in Linux {major}.{minor}",
                    self.driver_name()
                )))
            }
            _ => None,
        })
    }

    /// Why the driver refused a native attach that its facts allowed.
    pub(crate) fn explain_refusal(&self, refusal: &io::Error) -> Obstacle {
        let driver = self.driver_name();
        match (refusal.raw_os_error(), self.mtu) {
            (Some(libc::EEXIST), _) => Obstacle::new(
                "a device above it has an XDP program, which `ip link` shows and which must go first",
            ),
            (_, mtu @ 3001..) if !self.facts().is_known() => Obstacle::new(format!(
                "the {driver} driver refuses XDP at an MTU of {mtu} ({refusal})"
            ))
            .fix(format!("ip link set dev {} mtu 3000", self.shell_name())),
            (Some(libc::EOPNOTSUPP), _) => self.lacks_native(),
            _ => self.with_hint(Obstacle::new(format!(
                "the {driver} driver refused the program ({refusal})"
            ))),
        }
    }

    /// Adds what else this driver is known to want.
    pub(crate) fn with_hint(&self, mut obstacle: Obstacle) -> Obstacle {
        if let Some(hint) = self.facts().hint {
            obstacle.reason = format!("{}; {hint}", obstacle.reason);
        }
        obstacle
    }

    /// Packets keep their port's queue number, and the kernel warns of one that is out of range.
    pub(crate) fn generic_obstacle(&self) -> Option<Obstacle> {
        let own = self.rx_queues;
        let (port, queues) =
            self.widest_port.as_ref().filter(|(_, queues)| own > 1 && *queues > own)?;
        let reason = format!(
            "{port} beneath it has {queues} receive queues to its {own}, which under generic XDP \
             makes the kernel log a warning, or panic if it is set to"
        );
        let fix = format!("ethtool -L {} combined {own}", quote(port));
        Some(Obstacle::new(reason).fix(fix).harmful(true))
    }

    /// For a device that has native XDP.
    pub(crate) fn zero_copy_plan(
        &self,
        options: &Options,
        limits: Limits,
    ) -> Result<Plan, Obstacle> {
        let facts = self.facts();
        let driver = self.driver_name();
        let name = self.shell_name();
        let zero_copy = self.zero_copy().ok_or_else(|| self.lacks_zero_copy())?;
        if let (Some(controller), XdpMode::Auto) = (&self.controller, options.mode) {
            let reason = format!("it would only slow the traffic of {controller}");
            return Err(Obstacle::absent(reason));
        }
        // Drivers round a frame's room down, some as far as 1,024 bytes of 2,048.
        let frame_size = options.frame_size.unwrap_or(4096);
        if frame_size < zero_copy.least_frame {
            return Err(Obstacle::new(format!(
                "{driver} cuts packets short in frames of {frame_size} bytes, and needs {}",
                zero_copy.least_frame
            )));
        }
        // Older kernels bind all the same, and then drop every program's larger packets.
        let unchained = facts.mtu.min(frame_size - FRAME_OVERHEAD);
        let can_chain = self.can_chain_in_zero_copy(zero_copy, frame_size);
        let most = if can_chain { MAX_CHAINED_MTU } else { unchained };
        let too_large = |most| {
            let reason = format!("zero-copy takes no MTU over {most} here, and it is {}", self.mtu);
            Obstacle::absent(reason).fix(format!("ip link set dev {name} mtu {most}"))
        };
        if self.mtu > most {
            return Err(too_large(most));
        }
        let chains = self.mtu > unchained;
        let ring = self.rx_descriptors.unwrap_or(zero_copy.ring);
        let shape = Shape { frame_size, reserve: reserve_for(ring), chains, ..self.shape(options) };
        let plan = Plan::new(options, shape, limits).map_err(|shortfall| {
            Obstacle::new(format!(
                "the device's {} rings of {ring} entries need {shortfall}, or make them fewer \
                 (`ethtool -L`) or smaller (`ethtool -G`)",
                shape.queues
            ))
        })?;
        if chains && !plan.has_chains() { Err(too_large(unchained)) } else { Ok(plan) }
    }

    pub(crate) fn copy_plan(&self, options: &Options, limits: Limits) -> Result<Plan, Error> {
        // The smallest rings are no danger to a host that is short of memory.
        let least = Limits { available: None, ..limits };
        let plan = |limits| Plan::new(options, self.shape(options), limits);
        Ok(plan(limits).or_else(|_| plan(least))?)
    }

    pub(crate) fn zero_copy(&self) -> Option<ZeroCopy> {
        let known = self.facts().zero_copy;
        match self.offers {
            // A driver that has gained zero-copy gets the careful facts of an unknown driver.
            Some(offers) if offers.zero_copy => known.or(Driver::of(&Self::default()).zero_copy),
            Some(_) => None,
            None => known.filter(|zero_copy| self.has(Some(zero_copy.since))),
        }
    }

    pub(crate) fn lacks_zero_copy(&self) -> Obstacle {
        Obstacle::absent(format!("the {} driver offers no zero-copy here", self.driver_name()))
    }

    /// The largest receive ring that the device can have with `plan` and still receive.
    pub(crate) fn largest_safe_ring(&self, plan: &Plan) -> Option<u32> {
        let reserve = plan.layout(0).rx_reserve;
        self.zero_copy().filter(|facts| facts.needs_whole_ring && reserve > 0).map(|_| reserve)
    }

    /// The largest MTU that it can be given while attached. Most drivers refuse a larger one.
    pub(crate) fn largest_safe_mtu(&self, datapath: Datapath, plan: &Plan) -> u32 {
        let facts = self.facts();
        let unchecked = facts.needs.contains(&Need::MtuCheckedByUs) && self.mtu <= facts.mtu;
        match datapath {
            Datapath::ZeroCopy if plan.has_chains() => MAX_CHAINED_MTU,
            Datapath::ZeroCopy => facts.mtu.min(plan.layout(0).frame_size - FRAME_OVERHEAD),
            Datapath::Native if unchecked => facts.mtu,
            _ => u32::MAX,
        }
    }

    /// The longest IP packet that the program may redirect to the frames of `plan`.
    pub(crate) fn longest_steered_packet(&self, datapath: Datapath, plan: &Plan) -> usize {
        // Most of a sender's batches would fit a chain, and the kernel alone can split them.
        let capacity = if datapath == Datapath::Generic && self.facts().passes_batches {
            plan.layout(0).frame_capacity()
        } else {
            plan.layout(0).packet_capacity()
        };
        // Older kernels silently drop a packet in several buffers.
        let one_buffer = if self.kernel < CHAINS_SINCE { ONE_BUFFER_BYTES } else { usize::MAX };
        one_buffer.min(capacity - TAGGED_HEADER)
    }

    /// The least that the kernel puts in each frame of a received chain, apart from the last.
    pub(crate) fn chained_frame_bytes(datapath: Datapath, plan: &Plan) -> Option<usize> {
        let tailroom = if datapath == Datapath::ZeroCopy { CHAIN_TAILROOM } else { 0 };
        plan.has_chains().then(|| plan.layout(0).frame_capacity() - tailroom)
    }

    pub(crate) fn can_prefer_busy_poll(&self, datapath: Datapath) -> bool {
        datapath != Datapath::ZeroCopy
            || self.zero_copy().is_some_and(|facts| facts.can_prefer_busy_poll)
    }

    /// Why the device cannot be left to finish our checksums, if it cannot.
    pub fn offload_obstacle(&self, zero_copy: bool) -> Option<&'static str> {
        if self.kernel < (6, 11) {
            Some("TX metadata needs Linux 6.11")
        } else if zero_copy {
            let is_offered = self.offers.is_some_and(|offers| offers.tx_checksum);
            (!is_offered).then_some("the driver offers no checksums in zero-copy")
        } else if self.facts().checksums_copies_since.is_none_or(|since| self.kernel < since) {
            Some("the driver is not known to checksum AF_XDP's copied frames on this kernel")
        } else {
            (!self.checksums_anywhere).then_some("tx-checksum-ip-generic is off")
        }
    }

    pub(crate) fn driver_name(&self) -> &str {
        self.driver.as_deref().unwrap_or("unknown")
    }

    /// For the copy modes.
    fn shape(&self, options: &Options) -> Shape {
        let frame_size =
            options.frame_size.unwrap_or(if self.mtu > SMALL_FRAME_MTU { 4096 } else { 2048 });
        let mut layout = Layout::default();
        layout.frame_size = frame_size;
        let queues = self.queue_numbers(options);
        // A socket past the last transmit queue would silently send nothing.
        let senders = queues.iter().filter(|&&queue| queue < self.tx_queues).count();
        Shape {
            frame_size,
            queues: queues.len().max(1) as u32,
            senders: senders.min(options.workers) as u32,
            reserve: 0,
            chains: self.kernel >= CHAINS_SINCE
                && self.mtu as usize + TAGGED_HEADER > layout.frame_capacity(),
        }
    }

    /// Intel's devices receive into at most five frames, which is too few of the small ones.
    fn can_chain_in_zero_copy(&self, zero_copy: ZeroCopy, frame_size: u32) -> bool {
        const FRAMES: u32 = 3;
        frame_size == 4096
            && self.has(zero_copy.chains_since)
            && self.offers.is_some_and(|offers| offers.frags && offers.zero_copy_chain >= FRAMES)
    }

    /// Whether this driver has a feature that came with the version `since`, or never if `None`.
    fn has(&self, since: Option<Version>) -> bool {
        let own = self.own_version.filter(|_| self.facts().out_of_tree);
        // An older kernel that runs at all has had its drivers backported.
        since.is_some_and(|since| own.unwrap_or(self.kernel.max((6, 1))) >= since)
    }

    /// The obstacle, if the device does not meet one of its driver's needs.
    fn unmet(&self, need: Need) -> Option<Obstacle> {
        let driver = self.driver_name();
        let name = self.shell_name();
        let refuses = |what: &str| Obstacle::new(format!("the {driver} driver refuses XDP {what}"));
        let resize = || {
            let channels = self.channels?;
            let count = channels.rx.min(channels.tx).min(channels.max_tx / 2).max(1);
            let counts = if channels.combined {
                format!("combined {count}")
            } else {
                format!("rx {count} tx {count}")
            };
            let what = format!(
                "unless it uses at most {} of its {} queues in each direction, as many in both",
                channels.max_tx / 2,
                channels.max_tx
            );
            Some(refuses(&what).fix(format!("ethtool -L {name} {counts}")))
        };
        match need {
            Need::HalfTheQueues if self.channels.is_some_and(|all| 2 * all.tx > all.max_tx) => {
                resize()
            }
            Need::HalfTheQueuesBefore(since) if !self.has(Some(since)) => {
                self.unmet(Need::HalfTheQueues)
            }
            Need::EqualQueues if self.channels.is_some_and(|all| all.rx != all.tx) => resize(),
            Need::CombinedChannels if self.channels.is_some_and(|all| !all.combined) => Some(
                refuses("with separate receive and transmit channels")
                    .fix(format!("ethtool -L {name} rx 0 tx 0 combined {}", self.rx_queues)),
            ),
            Need::NoLro if self.large_receive_offload => {
                Some(refuses("while LRO is on").fix(format!("ethtool -K {name} lro off")))
            }
            Need::NoHardwareGro if self.hardware_gro => Some(
                refuses("while hardware GRO is on").fix(format!("ethtool -K {name} rx-gro-hw off")),
            ),
            Need::NoSriov if self.has_virtual_functions => Some(
                refuses("while SR-IOV is on")
                    .fix(format!("echo 0 > /sys/class/net/{name}/device/sriov_numvfs")),
            ),
            Need::MostCpus(most) if self.cpus > most => {
                Some(refuses(&format!("on a host with more than {most} CPUs")))
            }
            // A bond may get its ports later.
            Need::NoPorts if driver == "bonding" => {
                let reason = "a bond cannot deliver to AF_XDP natively. Its ports can, if they are \
                              NICs, it is no port itself, and its mode is active-backup, 802.3ad, \
                              balance-xor or balance-rr";
                Some(Obstacle::new(reason).harmful(true))
            }
            Need::NoPorts => self.widest_port.as_ref().map(|(port, _)| {
                let reason = format!(
                    "the {driver} driver hands its program to the virtual function {port}, whose \
                     packets cannot be delivered to AF_XDP natively"
                );
                Obstacle::new(reason).harmful(true)
            }),
            _ => None,
        }
    }
}

/// The frames that a device with this ring must always have, beyond those on our own ring.
fn reserve_for(ring: u32) -> u32 {
    ring.max(LEAST_RING).saturating_add(REFILL_GROUP)
}

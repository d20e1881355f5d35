//! The options of an interface.

use std::{path::PathBuf, time::Duration};

use crate::{
    error::Error,
    modes::{Wait, XdpMode},
    rules::Rules,
    tap::{Direction, Tap},
};

/// The most that Linux gives a device.
const MAX_QUEUES: usize = 4096;
const MAX_RING: u32 = 65_536;

/// Options for an [`Interface`](crate::Interface). The defaults suit most hosts.
///
/// ```no_run
/// use qxdp_udp::{Interface, Wait};
///
/// let nic = Interface::builder("eth0").wait(Wait::Block).fallback(true).open()?;
/// println!("using {}", nic.datapath());
/// # Ok::<(), qxdp_udp::Error>(())
/// ```
///
/// They also come from text, by [`set`](Self::set) and `parse`, and from a configuration file with
/// the feature `serde`.
#[derive(Clone, Debug)]
#[must_use]
pub struct Builder {
    pub(crate) names: Vec<String>,
    pub(crate) mode: XdpMode,
    pub(crate) fallback: bool,
    bypass_host_policy: bool,
    pub(crate) wait: Wait,
    pub(crate) spin_time: Duration,
    pub(crate) need_wakeup: bool,
    pub(crate) rx_ring: Option<u32>,
    pub(crate) tx_ring: Option<u32>,
    pub(crate) frame_size: Option<u32>,
    pub(crate) batch_size: usize,
    pub(crate) memory_budget: Option<usize>,
    pub(crate) ipv4_checksum: bool,
    pub(crate) checksum_offload: bool,
    pub(crate) workers: usize,
    pub(crate) max_rate: Option<u64>,
    pub(crate) rules: Option<Rules>,
    pub(crate) tap: Option<Tap>,
    /// In rising order.
    queues: Option<Vec<u32>>,
    follow_devices: bool,
    pub(crate) standby: bool,
    next_program: Option<PathBuf>,
    pin_program: Option<PathBuf>,
}

impl Builder {
    pub(crate) fn new(name: &str) -> Self {
        Self {
            names: vec![name.into()],
            mode: XdpMode::Auto,
            fallback: false,
            bypass_host_policy: false,
            wait: Wait::Adaptive,
            spin_time: Duration::from_micros(100),
            need_wakeup: true,
            rx_ring: None,
            tx_ring: None,
            frame_size: None,
            batch_size: 64,
            memory_budget: None,
            ipv4_checksum: true,
            checksum_offload: false,
            workers: 1,
            max_rate: None,
            rules: None,
            tap: None,
            queues: None,
            follow_devices: false,
            standby: false,
            next_program: None,
            pin_program: None,
        }
    }

    /// Adds a further interface, up to 64. Each packet leaves by the one that its route names.
    pub fn interface(mut self, name: &str) -> Self {
        self.names.push(name.into());
        self
    }

    /// Binds only these queues of each NIC, and shares its XDP hook with other processes that do so.
    ///
    /// Packets that reach another queue come through the kernel.
    pub fn queues(mut self, queues: impl IntoIterator<Item = u32>) -> Self {
        // One too many is enough for the error.
        let mut queues: Vec<_> = queues.into_iter().take(MAX_QUEUES + 1).collect();
        if queues.len() <= MAX_QUEUES {
            queues.sort_unstable();
            queues.dedup();
        }
        self.queues = Some(queues);
        self
    }

    /// Binds queues that are added, and devices that are made again under their name. Off by default.
    ///
    /// One thread, which handles no packets, then keeps the capabilities that opening needs.
    pub fn follow_devices(mut self, follow: bool) -> Self {
        self.follow_devices = follow;
        self
    }

    /// Attaches to nothing until [`Interface::take_queues`](crate::Interface::take_queues). Until
    /// then, sockets work through the kernel. Off by default.
    ///
    /// One thread, which handles no packets, then keeps the capabilities that opening needs.
    pub fn standby(mut self, standby: bool) -> Self {
        self.standby = standby;
        self
    }

    /// Gives all that our XDP program passes to the one that is pinned at this path.
    pub fn next_program(mut self, path: impl Into<PathBuf>) -> Self {
        self.next_program = Some(path.into());
        self
    }

    /// Leaves the XDP hook to its owner, and pins our program in this folder for it to call.
    ///
    /// The folder must be in a BPF file system. Each NIC has two copies: `eth0`, and `eth0_frags`
    /// for a caller that is built for jumbo frames.
    pub fn pin_program(mut self, folder: impl Into<PathBuf>) -> Self {
        self.pin_program = Some(folder.into());
        self
    }

    /// How to attach. The default is [`XdpMode::Auto`].
    pub fn mode(mut self, mode: XdpMode) -> Self {
        self.mode = mode;
        self
    }

    /// Use kernel sockets, and log why, if AF_XDP cannot be had. Off by default.
    pub fn fallback(mut self, fallback: bool) -> Self {
        self.fallback = fallback;
        self
    }

    /// Takes the rings whatever the host's firewall, tc and cgroup programs, qdiscs and `rp_filter`
    /// say. Off by default, so that the host refuses us what it would refuse a kernel socket.
    ///
    /// This opens a port that the firewall has closed. NAT and IPsec are still honoured, and so are
    /// output rules that refuse a whole flow. Where those ask conntrack, each flow still starts in
    /// the kernel, so the port must be open.
    pub fn bypass_host_policy(mut self, bypass: bool) -> Self {
        self.bypass_host_policy = bypass;
        self
    }

    /// How sockets wait for packets. The default is [`Wait::Adaptive`].
    pub fn wait(mut self, wait: Wait) -> Self {
        self.wait = wait;
        self
    }

    /// How long [`Wait::Adaptive`] spins after traffic: at most a second.
    ///
    /// The default is 100 µs, which usually outlasts a nearby peer's HTTP/3 reply on a slow core.
    pub fn spin_time(mut self, time: Duration) -> Self {
        self.spin_time = time;
        self
    }

    /// Make system calls only when the driver asks for them. On by default.
    pub fn need_wakeup(mut self, need_wakeup: bool) -> Self {
        self.need_wakeup = need_wakeup;
        self
    }

    /// Entries in each receive ring: a power of two up to 65,536.
    ///
    /// The default is 2,048, or less where the memory budget demands it. Less drops more packets
    /// under overload, and more gains no speed.
    pub fn rx_ring(mut self, entries: u32) -> Self {
        self.rx_ring = Some(entries);
        self
    }

    /// Entries in each transmit ring: a power of two up to 65,536.
    ///
    /// The default is 256, or less where the memory budget demands it. More gains no speed, and
    /// frames on the ring are past the fair scheduler.
    pub fn tx_ring(mut self, entries: u32) -> Self {
        self.tx_ring = Some(entries);
        self
    }

    /// Bytes in a frame: 2,048 or 4,096. A longer packet takes a chain of frames, or goes through
    /// the kernel before Linux 6.6.
    ///
    /// The default is 4,096 for zero-copy or a large MTU, and otherwise 2,048, which is as fast
    /// in half the memory.
    pub fn frame_size(mut self, bytes: u32) -> Self {
        self.frame_size = Some(bytes);
        self
    }

    /// Frames that are gathered for one system call under load: 1 to 4,096.
    ///
    /// The default is 64, about the burst of segmentation offload. More gains no speed.
    pub fn batch_size(mut self, frames: usize) -> Self {
        self.batch_size = frames;
        self
    }

    /// The most memory to lock for the frames of all queues of all NICs together.
    ///
    /// The default is 64 MiB for each NIC, plus what the device's own rings need in zero-copy. It gives way to
    /// `RLIMIT_MEMLOCK` where that applies, and to half of the free memory. Where zero-copy does
    /// not fit, [`XdpMode::Auto`] steps down and logs what would.
    pub fn memory_budget(mut self, bytes: usize) -> Self {
        self.memory_budget = Some(bytes);
        self
    }

    /// Whether IPv4 packets on AF_XDP carry a UDP checksum. On by default; IPv6 always has one.
    pub fn ipv4_checksum(mut self, checksum: bool) -> Self {
        self.ipv4_checksum = checksum;
        self
    }

    /// Leaves UDP and TCP checksums to each NIC that can finish them. Off by default.
    ///
    /// [`Device::checksum_offload`](crate::Device::checksum_offload) says where it took effect.
    /// IPv4 then has checksums too, and a [`tap`](Self::tap) sees them unfinished.
    pub fn checksum_offload(mut self, offload: bool) -> Self {
        self.checksum_offload = offload;
        self
    }

    /// Divides the queues among this many workers, from 1 (the default) to 256.
    pub fn workers(mut self, workers: usize) -> Self {
        self.workers = workers;
        self
    }

    /// Caps what all sockets send together, in bits of IP packets a second: at least 8,000.
    ///
    /// Each task gets an equal share for each of its peers, and one that sends little goes first.
    pub fn max_rate(mut self, bits_per_second: u64) -> Self {
        self.max_rate = Some(bits_per_second);
        self
    }

    /// Filters what the sockets receive. [`Interface::set_rules`](crate::Interface::set_rules) changes the rules later.
    pub fn rules(mut self, rules: Rules) -> Self {
        self.rules = Some(rules);
        self
    }

    /// Shows `tap` every Ethernet frame that the sockets send or receive, which tcpdump cannot.
    ///
    /// Datagrams that go through the kernel get made-up headers with zero MAC addresses. `tap`
    /// runs on the packet path: it must be quick. It may call [`Interface::stats`](crate::Interface::stats), but must not
    /// otherwise use the interface or its sockets. A panic in it is caught.
    pub fn tap(mut self, tap: impl Fn(Direction, &[u8]) + Send + Sync + 'static) -> Self {
        self.tap = Some(Tap::new(tap));
        self
    }

    /// `None` if no device is to be attached to.
    pub(crate) fn for_device(&self) -> Option<qxdp_base::Options> {
        Some(qxdp_base::Options {
            names: self.names.clone(),
            fallback: self.fallback,
            bypass_host_policy: self.bypass_host_policy,
            queues: self.queues.clone(),
            follow_devices: self.follow_devices,
            standby: self.standby,
            next_program: self.next_program.clone(),
            pin_program: self.pin_program.clone(),
            mode: self.mode.to_device()?,
            busy_poll: self.wait == Wait::BusyPoll,
            irq_suspend: self.wait == Wait::IrqSuspend,
            checksum_offload: self.checksum_offload,
            need_wakeup: self.need_wakeup,
            rx_ring: self.rx_ring,
            tx_ring: self.tx_ring,
            frame_size: self.frame_size,
            memory_budget: self.memory_budget,
            ipv4_checksum: self.ipv4_checksum,
            workers: self.workers,
        })
    }

    pub(crate) fn check(&self) -> Result<(), Error> {
        let mut rings = self.rx_ring.into_iter().chain(self.tx_ring);
        let problem = if let Some(size) = self.frame_size.filter(|it| ![2048, 4096].contains(it)) {
            format!("a frame size of {size} is not possible: use 2048 or 4096")
        } else if let Some(size) = rings.find(|&it| !it.is_power_of_two() || it > MAX_RING) {
            format!(
                "a ring size of {size} is not possible: use a power of two up to {MAX_RING}, such as 512"
            )
        } else if !(1..=4096).contains(&self.batch_size) {
            format!("a batch size of {} is not possible: use 1 to 4096", self.batch_size)
        } else if !(1..=256).contains(&self.workers) {
            format!("{} workers are not possible: use 1 to 256", self.workers)
        } else if self.spin_time > Duration::from_secs(1) {
            "the spin time is over a second: shorten it, or use the wait mode `spin`".into()
        } else if self.queues.as_ref().is_some_and(|all| !(1..=MAX_QUEUES).contains(&all.len())) {
            format!("that list of queues is not possible: choose 1 to {MAX_QUEUES} of them")
        } else if self.mode == XdpMode::Off
            && self.next_program.as_ref().or(self.pin_program.as_ref()).is_some()
        {
            "a next or a pinned XDP program needs an interface to attach to, and the mode is `off`"
                .into()
        } else if let Some(rate @ ..8000) = self.max_rate {
            format!("a rate of {rate} bit/s is too low: use at least 8000")
        } else {
            return Ok(());
        };
        Err(Error::Invalid(problem))
    }
}

//! The options of an interface. Each is declared once, in the table below.

#[cfg(feature = "serde")]
mod deserialize;
mod flags;
mod queue_list;
mod text;
pub mod units;

use std::{path::PathBuf, time::Duration};

pub use flags::{Flag, FlagForm};
use queue_list::MAX_QUEUES;
pub use queue_list::QueueList;
use qxdp_engine::{Direction, Wait};
pub use text::Setting;

use crate::{capture::Capture, error::Error, modes::XdpMode, rules::Rules};

const MAX_RING_ENTRIES: u32 = 65_536;

/// Options for an [`Interface`](crate::Interface). The defaults suit most hosts.
///
/// ```no_run
/// # use qxdp_udp::{Error, Interface, Wait};
/// let nic = Interface::builder("eth0").wait(Wait::Block).fallback(true).open()?;
/// println!("using {}", nic.datapath());
/// # Ok::<(), Error>(())
/// ```
///
/// They also come from text, by [`set`](Self::set) and `parse`, and from a configuration file with
/// the feature `serde`.
///
/// ```
/// # use qxdp_udp::{Builder, Error};
/// let options: Builder = "eth0 eth1 mode=native workers=4".parse()?;
/// let options = options.set("memory-budget", "256MiB")?;
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Builder {
    pub(crate) options: Options,
    pub(crate) rules: Option<Rules>,
    pub(crate) capture: Option<Capture>,
}

/// Makes of each entry a field of [`Options`], a method of [`Builder`] and a row of [`SETTINGS`],
/// from which its forms for text, serde and the command line follow.
///
/// An entry gives the method's documentation and signature, then the field's type and default.
/// `text` parses the method's argument, and `store` converts it where `into` will not do.
macro_rules! options {
    ($(
        $(#[$doc:meta])*
        $name:ident($argument:ident: $argument_type:ty) -> $field_type:ty = $default:expr,
        text: $parse:expr
        $(, store: $store:expr)?
        $(, flag: $flag:expr)?;
    )*) => {
        /// What a [`Builder`] has been told, apart from the rules and the tap.
        #[derive(Clone, Debug)]
        pub(crate) struct Options {
            pub(crate) names: Vec<String>,
            $(pub(crate) $name: $field_type,)*
        }

        impl Options {
            /// The defaults, for the named interface.
            pub(crate) fn new(name: &str) -> Self {
                Self { names: vec![name.into()], $($name: $default,)* }
            }
        }

        impl Builder {$(
            $(#[$doc])*
            pub fn $name(mut self, $argument: $argument_type) -> Self {
                $(let $argument = $store;)?
                self.options.$name = $argument.into();
                self
            }
        )*}

        /// Every option that can be given as text.
        pub const SETTINGS: &[Setting] = &[
            Setting::new("interface", |builder, text| Ok(builder.interface(text))),
            $(
                Setting::new(stringify!($name), |builder, text| Ok(builder.$name($parse(text)?)))
                    $(.with_flag($flag))?,
            )*
            Setting::new("allow", |builder, text| builder.edit_rules(|rules| rules.allow(text))),
            Setting::new("deny", |builder, text| builder.edit_rules(|rules| rules.deny(text))),
            Setting::new("source_rate", |builder, text| {
                let rate = text::number(text)?;
                builder.edit_rules(|rules| rules.source_rate(rate))
            }),
        ];
    };
}

options! {
    /// How to attach. The default is [`XdpMode::Auto`].
    mode(mode: XdpMode) -> XdpMode = XdpMode::Auto,
    text: text::mode,
    // The command's way to say `off`, which is the last, is to name no interface.
    flag: Flag::word("xdp-mode", XdpMode::NAMES.split_at(4).0, "How to attach");

    /// Use kernel sockets, and log why, if AF_XDP cannot be had. Off by default.
    ///
    /// If another user of this library has the queues, as in a rolling restart, they are taken once it
    /// has gone. One thread, which handles no packets, keeps the capabilities for that until then.
    fallback(fallback: bool) -> bool = false,
    text: text::switch,
    flag: Flag::on("fallback", "Use a kernel socket if AF_XDP cannot be had");

    /// Takes the rings whatever the host's firewall, tc and cgroup programs, qdiscs and `rp_filter`
    /// say. Off by default, so that the host refuses us what it would refuse a kernel socket.
    ///
    /// This opens a port that the firewall has closed. NAT and IPsec are still honoured, and so are
    /// output rules that refuse a whole flow. Where those ask conntrack, each flow still starts in
    /// the kernel, so the port must be open.
    bypass_host_policy(bypass: bool) -> bool = false,
    text: text::switch,
    flag: Flag::on(
        "bypass-host-policy",
        "Take AF_XDP whatever the host's firewall says. This opens a port that the firewall has \
         closed. Example: -i eth0 --bypass-host-policy",
    )
    .needing_interface();

    /// How sockets wait for packets. The default is [`Wait::Adaptive`].
    wait(wait: Wait) -> Wait = Wait::Adaptive,
    text: text::wait,
    flag: Flag::word("wait", &Wait::NAMES, "How to wait for packets");

    /// How long [`Wait::Adaptive`] spins after traffic: at most a second.
    ///
    /// The default is 100 µs, which usually outlasts a nearby peer's HTTP/3 reply on a slow core.
    spin_time(time: Duration) -> Duration = Duration::from_micros(100),
    text: units::time;

    /// Divides the queues among this many workers, from 1 (the default) to 256.
    workers(workers: usize) -> usize = 1,
    text: text::number;

    /// Binds only these queues of each NIC, and shares its XDP hook with other processes that do so.
    ///
    /// Packets that reach another queue come through the kernel.
    queues(queues: impl IntoIterator<Item = u32>) -> Option<Vec<u32>> = None,
    text: |text| QueueList::parse(text).map(|list| list.0),
    store: queue_list::in_order(queues),
    flag: Flag::value(
        "queues",
        "LIST",
        "Own only these queues, such as 0-3,8, and leave the others to other processes",
    )
    .needing_interface();

    /// Binds queues that are added, and devices that are made again under their name. Off by default.
    ///
    /// One thread, which handles no packets, then keeps the capabilities that opening needs.
    follow_devices(follow: bool) -> bool = false,
    text: text::switch,
    flag: Flag::on("follow-devices", "Keep the rights to bind queues and devices that appear later")
        .needing_interface();

    /// Attaches to nothing until [`Interface::take_queues`](crate::Interface::take_queues). Until
    /// then, sockets work through the kernel. Off by default.
    ///
    /// One thread, which handles no packets, then keeps the capabilities that opening needs.
    standby(standby: bool) -> bool = false,
    text: text::switch;

    /// Tail-calls the XDP program that is pinned at `path`, for each packet that we do not take.
    next_program(path: impl Into<PathBuf>) -> Option<PathBuf> = None,
    text: text::path,
    store: Some(path.into()),
    flag: Flag::value("next-program", "PATH", "A pinned XDP program that gets all that ours passes")
        .needing_interface();

    /// Leaves the XDP hook to its owner, and pins our program in this folder for the owner to call.
    ///
    /// The folder must be in a BPF file system. Each NIC has two copies: `eth0`, and `eth0_frags`
    /// for a caller that is built for jumbo frames.
    pin_program(folder: impl Into<PathBuf>) -> Option<PathBuf> = None,
    text: text::path,
    store: Some(folder.into()),
    flag: Flag::value(
        "pin-program",
        "DIR",
        "Leave the XDP hook to its owner, and pin our program in this folder for it to call",
    )
    .needing_interface();

    /// Entries in each receive ring: a power of two up to 65,536.
    ///
    /// The default is 2,048, or less where the memory budget demands it. Less drops more packets
    /// under overload, and more gains no speed.
    rx_ring(entries: u32) -> Option<u32> = None,
    text: text::number,
    flag: Flag::value(
        "rx-ring",
        "N",
        "Entries in each receive ring, a power of two [default: 2048, or what fits]",
    );

    /// Entries in each transmit ring: a power of two up to 65,536.
    ///
    /// The default is 256, or less where the memory budget demands it. More gains no speed, and
    /// frames on the ring are past the fair scheduler.
    tx_ring(entries: u32) -> Option<u32> = None,
    text: text::number,
    flag: Flag::value(
        "tx-ring",
        "N",
        "Entries in each transmit ring, a power of two [default: 256, or what fits]",
    );

    /// Bytes in a frame: 2,048 or 4,096. A longer packet takes a chain of frames, or goes through
    /// the kernel before Linux 6.6.
    ///
    /// The default is 4,096 for zero-copy or a large MTU, and otherwise 2,048, which is as fast
    /// in half the memory.
    frame_size(bytes: u32) -> Option<u32> = None,
    text: text::number,
    flag: Flag::value(
        "frame-size",
        "BYTES",
        "Bytes in a frame, 2048 or 4096 [default: what the mode needs]",
    );

    /// Frames that are gathered for one system call under load: 1 to 4,096.
    ///
    /// The default is 64, about the burst of segmentation offload. More gains no speed.
    batch_size(frames: usize) -> usize = 64,
    text: text::number,
    flag: Flag::value(
        "batch-size",
        "N",
        "Frames gathered for one system call under load [default: 64]",
    );

    /// The most memory to lock for the frames of all queues of all NICs together.
    ///
    /// The default is 64 MiB for each NIC, plus what the device's own rings need in zero-copy. It
    /// gives way to `RLIMIT_MEMLOCK` where that applies, and to half of the free memory. Where
    /// zero-copy does not fit, [`XdpMode::Auto`] steps down and logs what would.
    memory_budget(bytes: usize) -> Option<usize> = None,
    text: units::size,
    flag: Flag::mebibytes(
        "memory-budget",
        "The most memory to lock for frames [default: 64 for each NIC, plus what zero-copy needs \
         for the device]",
    );

    /// Make system calls only when the driver asks for them. On by default.
    need_wakeup(need_wakeup: bool) -> bool = true,
    text: text::switch,
    flag: Flag::off(
        "no-need-wakeup",
        "Make a system call for every batch, whether or not the driver asks",
    );

    /// Whether IPv4 packets on AF_XDP carry a UDP checksum. On by default; IPv6 always has one.
    ipv4_checksum(checksum: bool) -> bool = true,
    text: text::switch,
    flag: Flag::off("no-ipv4-checksum", "Send IPv4 without UDP checksums");

    /// Leaves UDP and TCP checksums to each NIC that can finish them. Off by default.
    ///
    /// [`Device::checksum_offload`](crate::Device::checksum_offload) says where it took effect.
    /// IPv4 then has checksums too, and a [`tap`](Self::tap) sees them unfinished.
    checksum_offload(offload: bool) -> bool = false,
    text: text::switch,
    flag: Flag::on("checksum-offload", "Leave checksums to each NIC that can finish them");

    /// Caps what all sockets send together, in bits of IP packets a second: at least 8,000.
    ///
    /// Each task gets an equal share for each of its peers, and one that sends little goes first.
    max_rate(bits_per_second: u64) -> Option<u64> = None,
    text: units::rate;
}

impl Builder {
    /// Adds a further interface, up to 64. Each packet leaves by the one that its route names.
    pub fn interface(mut self, name: &str) -> Self {
        self.options.names.push(name.into());
        self
    }

    /// Filters what the sockets receive. [`Interface::set_rules`](crate::Interface::set_rules)
    /// changes the rules later.
    pub fn rules(mut self, rules: Rules) -> Self {
        self.rules = Some(rules);
        self
    }

    /// Shows `tap` every Ethernet frame that the sockets send or receive, which tcpdump cannot see.
    ///
    /// Datagrams that go through the kernel get made-up headers with zero MAC addresses. `tap` runs
    /// on the packet path, so it must be quick. It may call
    /// [`Interface::stats`](crate::Interface::stats), but must not otherwise use the interface or
    /// its sockets. A panic in it is caught.
    pub fn tap(mut self, tap: impl Fn(Direction, &[u8]) + Send + Sync + 'static) -> Self {
        self.capture = Some(Capture::new(tap));
        self
    }

    pub(crate) fn new(name: &str) -> Self {
        Self { options: Options::new(name), rules: None, capture: None }
    }
}

impl Options {
    /// Whether queues may be bound after opening.
    pub(crate) fn keeps_rights(&self) -> bool {
        self.follow_devices || self.standby
    }

    /// Whether our program is to run beside another.
    pub(crate) fn chains_programs(&self) -> bool {
        self.next_program.is_some() || self.pin_program.is_some()
    }

    /// Refuses values that are out of range, and options that conflict.
    pub(crate) fn check(&self) -> Result<(), Error> {
        let refuse = |problem: String| Err(Error::Invalid(problem));
        if let Some(size) = self.frame_size
            && ![2048, 4096].contains(&size)
        {
            return refuse(format!("a frame size of {size} is not possible: use 2048 or 4096"));
        }
        for size in self.rx_ring.into_iter().chain(self.tx_ring) {
            if !size.is_power_of_two() || size > MAX_RING_ENTRIES {
                return refuse(format!(
                    "a ring size of {size} is not possible: use a power of two up to \
                     {MAX_RING_ENTRIES}, such as 512"
                ));
            }
        }
        if !(1..=4096).contains(&self.batch_size) {
            let size = self.batch_size;
            return refuse(format!("a batch size of {size} is not possible: use 1 to 4096"));
        }
        if !(1..=256).contains(&self.workers) {
            return refuse(format!("{} workers are not possible: use 1 to 256", self.workers));
        }
        if self.spin_time > Duration::from_secs(1) {
            return refuse(
                "the spin time is over a second: shorten it, or use the wait mode `spin`".into(),
            );
        }
        if self.queues.as_ref().is_some_and(|queues| !(1..=MAX_QUEUES).contains(&queues.len())) {
            return refuse(format!(
                "that list of queues is not possible: choose 1 to {MAX_QUEUES} of them"
            ));
        }
        if self.mode == XdpMode::Off && self.chains_programs() {
            return refuse(
                "a next or a pinned XDP program needs an interface to attach to, and the mode is \
                 `off`"
                    .into(),
            );
        }
        if let Some(rate @ ..8000) = self.max_rate {
            return refuse(format!("a rate of {rate} bit/s is too low: use at least 8000"));
        }
        Ok(())
    }
}

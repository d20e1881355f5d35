//! What each driver does, read from its source in Linux 6.1, 6.12 and 7.3.
//!
//! A version here is the oldest of those three that has the feature. Where the kernel advertises
//! its features, that counts instead. Sizes are for 4 KiB pages. A test keeps the table in
//! `docs/drivers.md` equal to this one.

use super::{Device, Version};

#[derive(Debug)]
pub(crate) struct Driver {
    /// As `ethtool -i` names it.
    pub(crate) name: &'static str,
    /// The row is for the vendor's own driver, and its versions are that driver's.
    pub(super) out_of_tree: bool,
    /// The tests run it. The others have only been read.
    #[cfg_attr(not(test), expect(dead_code, reason = "only the manual shows it"))]
    pub(super) tested: bool,
    pub(super) native_since: Option<Version>,
    /// The largest MTU at which it runs a program that takes packets in one buffer only.
    pub(crate) mtu: u32,
    /// From when it runs a program with the frags flag at any MTU.
    pub(super) frags_since: Option<Version>,
    /// What else native XDP depends on.
    pub(crate) needs: &'static [Need],
    /// What to suspect if it refuses the program though every need is met.
    pub(crate) hint: Option<&'static str>,
    /// Attaching and detaching interrupt all traffic.
    pub(crate) resets: bool,
    /// A sender's GSO batch can arrive whole, and generic mode takes it for one datagram.
    pub(super) passes_batches: bool,
    /// From when it can checksum a frame that AF_XDP has copied. The kernel marks no network header
    /// in such a packet, and Intel's drivers count their offsets from that.
    pub(super) checksums_copies_since: Option<Version>,
    pub(crate) zero_copy: Option<ZeroCopy>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Need {
    /// XDP takes a transmit queue of its own for each queue in use.
    HalfTheQueues,
    HalfTheQueuesBefore(Version),
    /// Google's first queue format. A device with the later one, DQO, advertises no XDP.
    GqiBefore(Version),
    EqualQueues,
    CombinedChannels,
    NoLro,
    NoHardwareGro,
    NoSriov,
    MostCpus(u32),
    /// The driver hands the program down to the devices beneath it, whose frames our sockets refuse.
    NoPorts,
    /// The driver accepts the program at an MTU that it then cannot receive.
    MtuCheckedByUs,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct ZeroCopy {
    pub(crate) since: Version,
    /// From when a packet may take a chain of frames. Before that, ice and i40e offer chains too,
    /// but corrupt every chained packet that the program passes to the kernel.
    pub(super) chains_since: Option<Version>,
    /// Smaller frames bind, but then packets are cut short or dropped.
    pub(super) least_frame: u32,
    /// The default size of its receive ring.
    pub(crate) ring: u32,
    /// With fewer frames than its ring has entries, it stops receiving for good.
    pub(super) needs_whole_ring: bool,
    pub(crate) bind: Bind,
    /// Sending goes on under `SO_PREFER_BUSY_POLL`.
    pub(crate) can_prefer_busy_poll: bool,
}

/// What binding a zero-copy socket costs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Bind {
    /// Nothing, until a program is attached. So sockets bind first, and the link resets once,
    /// with every fill ring already full.
    FreeBeforeAttach,
    RestartsQueue,
    RestartsDevice,
}

impl Driver {
    pub(crate) fn of(device: &Device) -> &'static Self {
        let rows = DRIVERS.iter().filter(|row| Some(row.name) == device.driver.as_deref());
        let best = rows.min_by_key(|row| row.out_of_tree != device.own_version.is_some());
        best.unwrap_or(&UNKNOWN)
    }

    pub(crate) fn is_known(&self) -> bool {
        !self.name.is_empty()
    }
}

const OLDEST: Version = (6, 1);
const MIDDLE: Version = (6, 12);
const NEWEST: Version = (7, 3);

const ANY_ZERO_COPY: ZeroCopy = ZeroCopy {
    since: OLDEST,
    chains_since: None,
    least_frame: 2048,
    ring: 1024,
    needs_whole_ring: false,
    bind: Bind::FreeBeforeAttach,
    can_prefer_busy_poll: true,
};

/// Everything is tried, with the most careful sizes.
const UNKNOWN: Driver = Driver {
    name: "",
    out_of_tree: false,
    tested: false,
    native_since: Some(OLDEST),
    mtu: u32::MAX,
    frags_since: Some(OLDEST),
    needs: &[],
    hint: None,
    resets: true,
    passes_batches: true,
    checksums_copies_since: None,
    zero_copy: Some(ZeroCopy {
        ring: 2048,
        needs_whole_ring: true,
        bind: Bind::RestartsDevice,
        ..ANY_ZERO_COPY
    }),
};

/// Native XDP in one buffer, and no more.
const PLAIN: Driver =
    Driver { frags_since: None, passes_batches: false, zero_copy: None, ..UNKNOWN };

/// Like [`PLAIN`], for a device that is made of software, and has no link to reset.
const VIRTUAL: Driver = Driver { resets: false, passes_batches: true, ..PLAIN };

/// A device that sits on a NIC, and has no native XDP of its own.
const STACKED: Driver = Driver {
    native_since: None,
    hint: Some("native mode needs the address on a NIC, or on a bond or a VLAN of NICs"),
    ..VIRTUAL
};

pub(super) static DRIVERS: &[Driver] = &[
    Driver {
        name: "mlx5_core",
        mtu: 3498,
        frags_since: Some(MIDDLE),
        needs: &[Need::NoLro, Need::NoHardwareGro],
        hint: Some("`dmesg` has its reason"),
        zero_copy: Some(ZeroCopy { needs_whole_ring: true, ..ANY_ZERO_COPY }),
        ..PLAIN
    },
    Driver {
        name: "ice",
        mtu: 3046,
        frags_since: Some(MIDDLE),
        hint: Some(
            "it needs its DDP firmware package, and a free transmit queue for every two CPUs",
        ),
        zero_copy: Some(ZeroCopy { chains_since: Some(NEWEST), ring: 2048, ..ANY_ZERO_COPY }),
        ..PLAIN
    },
    Driver {
        name: "i40e",
        mtu: 3046,
        frags_since: Some(MIDDLE),
        zero_copy: Some(ZeroCopy { chains_since: Some(NEWEST), ring: 512, ..ANY_ZERO_COPY }),
        ..PLAIN
    },
    Driver {
        name: "ixgbe",
        mtu: 3050,
        needs: &[Need::NoLro, Need::NoSriov, Need::MostCpus(128)],
        hint: Some("it refuses while DCB is on"),
        // Only the 82599 needs the larger frames.
        zero_copy: Some(ZeroCopy { least_frame: 4096, ring: 512, ..ANY_ZERO_COPY }),
        ..PLAIN
    },
    Driver { name: "ixgbevf", mtu: 3050, ..PLAIN },
    Driver {
        name: "igb",
        tested: true,
        mtu: 3046,
        zero_copy: Some(ZeroCopy {
            since: NEWEST,
            least_frame: 4096,
            ring: 256,
            can_prefer_busy_poll: false,
            ..ANY_ZERO_COPY
        }),
        ..PLAIN
    },
    Driver {
        name: "igc",
        mtu: 1500,
        zero_copy: Some(ZeroCopy { least_frame: 4096, ring: 256, ..ANY_ZERO_COPY }),
        ..PLAIN
    },
    Driver {
        name: "bnxt_en",
        mtu: 3502,
        frags_since: Some(OLDEST),
        needs: &[Need::CombinedChannels],
        hint: Some("it needs spare transmit rings, and `tcp-data-split` off"),
        ..PLAIN
    },
    Driver { name: "ena", mtu: 3498, needs: &[Need::HalfTheQueues], ..PLAIN },
    Driver {
        name: "ena",
        out_of_tree: true,
        native_since: Some((2, 2)),
        mtu: 3498,
        frags_since: Some((2, 14)),
        needs: &[Need::HalfTheQueuesBefore((2, 17))],
        zero_copy: Some(ZeroCopy {
            since: (2, 13),
            least_frame: 4096,
            needs_whole_ring: true,
            bind: Bind::RestartsDevice,
            ..ANY_ZERO_COPY
        }),
        ..PLAIN
    },
    Driver {
        name: "gve",
        native_since: Some(MIDDLE),
        mtu: 2032,
        needs: &[
            Need::GqiBefore(NEWEST),
            Need::HalfTheQueues,
            Need::EqualQueues,
            Need::NoLro,
            Need::NoHardwareGro,
        ],
        hint: Some("it needs `tcp-data-split` off, and on a C3 or a later machine Linux 7.3"),
        zero_copy: Some(ZeroCopy { since: MIDDLE, ..ANY_ZERO_COPY }),
        ..PLAIN
    },
    Driver { name: "hv_netvsc", mtu: 3506, needs: &[Need::NoPorts, Need::NoLro], ..VIRTUAL },
    Driver { name: "mana", mtu: 3506, ..PLAIN },
    Driver {
        name: "virtio_net",
        tested: true,
        // The copies for this driver have no linear part, and older kernels then ignore the request.
        checksums_copies_since: Some((6, 18)),
        mtu: 3506,
        frags_since: Some(MIDDLE),
        needs: &[Need::MtuCheckedByUs],
        hint: Some("the hypervisor must let the guest turn its receive offloads off"),
        zero_copy: Some(ZeroCopy {
            since: NEWEST,
            ring: 256,
            bind: Bind::RestartsQueue,
            can_prefer_busy_poll: false,
            ..ANY_ZERO_COPY
        }),
        ..VIRTUAL
    },
    Driver {
        name: "veth",
        tested: true,
        checksums_copies_since: Some(OLDEST),
        mtu: 3506,
        frags_since: Some(OLDEST),
        hint: Some("it needs as many receive queues as its peer has transmit queues"),
        ..VIRTUAL
    },
    Driver { name: "netkit", native_since: None, ..VIRTUAL },
    Driver { name: "bridge", tested: true, ..STACKED },
    Driver { name: "macvlan", tested: true, ..STACKED },
    Driver { name: "bonding", tested: true, needs: &[Need::NoPorts], ..VIRTUAL },
];

//! How to attach, and how that turned out.

use std::{fmt, path::PathBuf};

/// The options that bear on the device.
#[derive(Clone, Debug)]
#[allow(missing_docs, reason = "`qxdp_udp::Builder` has a method for each, which explains it")]
pub struct Options {
    pub names: Vec<String>,
    pub mode: XdpMode,
    pub fallback: bool,
    pub bypass_host_policy: bool,
    pub busy_poll: bool,
    pub irq_suspend: bool,
    pub checksum_offload: bool,
    pub need_wakeup: bool,
    pub rx_ring: Option<u32>,
    pub tx_ring: Option<u32>,
    pub frame_size: Option<u32>,
    pub memory_budget: Option<usize>,
    pub ipv4_checksum: bool,
    pub workers: usize,
    /// In rising order.
    pub queues: Option<Vec<u32>>,
    pub follow_devices: bool,
    pub standby: bool,
    pub next_program: Option<PathBuf>,
    pub pin_program: Option<PathBuf>,
}

impl Options {
    /// The defaults, for the named interface.
    pub fn new(name: &str) -> Self {
        Self {
            names: vec![name.into()],
            mode: XdpMode::Auto,
            fallback: false,
            bypass_host_policy: false,
            busy_poll: false,
            irq_suspend: false,
            checksum_offload: false,
            need_wakeup: true,
            rx_ring: None,
            tx_ring: None,
            frame_size: None,
            memory_budget: None,
            ipv4_checksum: true,
            workers: 1,
            queues: None,
            follow_devices: false,
            standby: false,
            next_program: None,
            pin_program: None,
        }
    }

    /// Whether queues may be bound after opening.
    pub fn keeps_rights(&self) -> bool {
        self.follow_devices || self.standby
    }
}

/// The mode to attach in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "`qxdp_udp::XdpMode` explains them")]
pub enum XdpMode {
    Auto,
    ZeroCopy,
    Native,
    Generic,
}

impl fmt::Display for XdpMode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Auto => f.pad("auto"),
            Self::ZeroCopy => Datapath::ZeroCopy.fmt(f),
            Self::Native => Datapath::Native.fmt(f),
            Self::Generic => Datapath::Generic.fmt(f),
        }
    }
}

/// The way that packets take between the device and a socket. The faster is the lesser.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[allow(missing_docs, reason = "`qxdp_udp::Datapath` explains them")]
pub enum Datapath {
    ZeroCopy,
    Native,
    Generic,
    Kernel,
}

impl fmt::Display for Datapath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::ZeroCopy => "zero-copy",
            Self::Native => "native",
            Self::Generic => "generic",
            Self::Kernel => "kernel",
        })
    }
}

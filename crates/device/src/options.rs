//! How to attach, and how that turned out.

use std::fmt;

/// The options that bear on the device.
#[derive(Clone, Debug)]
#[allow(missing_docs, reason = "`qxdp_udp::Builder` has a method for each, which explains it")]
pub struct Options {
    pub name: String,
    pub mode: XdpMode,
    pub busy_poll: bool,
    pub need_wakeup: bool,
    pub rx_ring: Option<u32>,
    pub tx_ring: Option<u32>,
    pub frame_size: Option<u32>,
    pub memory_budget: Option<usize>,
    pub ipv4_checksum: bool,
    pub workers: usize,
}

impl Options {
    /// The defaults, for the named interface.
    pub fn new(name: &str) -> Self {
        Self {
            name: name.into(),
            mode: XdpMode::Auto,
            busy_poll: false,
            need_wakeup: true,
            rx_ring: None,
            tx_ring: None,
            frame_size: None,
            memory_budget: None,
            ipv4_checksum: true,
            workers: 1,
        }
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

/// The way that packets take between the device and a socket.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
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

//! How to attach and how to wait, and how attaching turned out.

use std::fmt;

/// How to attach to an interface.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum XdpMode {
    /// The first of zero-copy, native and generic that works, or a kernel socket on the rare
    /// device where each of them would harm the host.
    #[default]
    Auto,
    /// The device reads and writes our frames itself.
    ZeroCopy,
    /// The driver runs the program, and the kernel copies each frame.
    Native,
    /// The kernel runs the program after the driver. Every Ethernet device can do this.
    Generic,
    /// Do not attach: use kernel sockets, and ignore the interface's name.
    Off,
}

impl XdpMode {
    pub(crate) fn to_device(self) -> Option<qxdp_device::XdpMode> {
        match self {
            Self::Auto => Some(qxdp_device::XdpMode::Auto),
            Self::ZeroCopy => Some(qxdp_device::XdpMode::ZeroCopy),
            Self::Native => Some(qxdp_device::XdpMode::Native),
            Self::Generic => Some(qxdp_device::XdpMode::Generic),
            Self::Off => None,
        }
    }

    pub(crate) fn from_device(mode: qxdp_device::XdpMode) -> Self {
        let modes = [Self::Auto, Self::ZeroCopy, Self::Native, Self::Generic];
        modes.into_iter().find(|ours| ours.to_device() == Some(mode)).unwrap_or_default()
    }
}

impl fmt::Display for XdpMode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.to_device() {
            Some(mode) => mode.fmt(f),
            None => f.pad("off"),
        }
    }
}

/// How a socket waits for packets. Other tasks keep running in every mode.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Wait {
    /// Spin briefly after traffic, for as long as that catches packets, then sleep.
    #[default]
    Adaptive,
    /// Sleep at once. This uses the least CPU.
    Block,
    /// Never sleep. This takes a whole core.
    Spin,
    /// Never sleep, and run the driver's poll on this core. Spins where the driver cannot.
    BusyPoll,
}

impl Wait {
    pub(crate) fn to_engine(self) -> qxdp_engine::Wait {
        match self {
            Self::Adaptive => qxdp_engine::Wait::Adaptive,
            Self::Block => qxdp_engine::Wait::Block,
            Self::Spin => qxdp_engine::Wait::Spin,
            Self::BusyPoll => qxdp_engine::Wait::BusyPoll,
        }
    }

    pub(crate) fn from_engine(wait: qxdp_engine::Wait) -> Self {
        let waits = [Self::Adaptive, Self::Block, Self::Spin, Self::BusyPoll];
        waits.into_iter().find(|ours| ours.to_engine() == wait).unwrap_or_default()
    }
}

impl fmt::Display for Wait {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Adaptive => "adaptive",
            Self::Block => "block",
            Self::Spin => "spin",
            Self::BusyPoll => "busy-poll",
        })
    }
}

/// The way that packets take between the device and a socket.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Datapath {
    /// AF_XDP, with the device reading and writing our frames.
    ZeroCopy,
    /// AF_XDP, with the program in the driver and one copy in the kernel.
    Native,
    /// AF_XDP, with the program after the driver and one copy in the kernel.
    Generic,
    /// An ordinary kernel socket.
    Kernel,
}

impl Datapath {
    pub(crate) fn from_device(datapath: qxdp_device::Datapath) -> Self {
        let paths = [Self::ZeroCopy, Self::Native, Self::Generic];
        paths.into_iter().find(|ours| ours.to_device() == datapath).unwrap_or(Self::Kernel)
    }

    fn to_device(self) -> qxdp_device::Datapath {
        match self {
            Self::ZeroCopy => qxdp_device::Datapath::ZeroCopy,
            Self::Native => qxdp_device::Datapath::Native,
            Self::Generic => qxdp_device::Datapath::Generic,
            Self::Kernel => qxdp_device::Datapath::Kernel,
        }
    }
}

impl fmt::Display for Datapath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.to_device().fmt(f)
    }
}

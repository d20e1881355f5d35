//! How to attach and how to wait, and how attaching turned out.

use std::fmt;

/// How to attach to an interface.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum XdpMode {
    /// Zero-copy if it works, or else native mode, or else kernel sockets. In the last case the log
    /// and [`kernel_reason`](crate::Interface::kernel_reason) say what native mode would need.
    #[default]
    Auto,
    /// The device reads and writes our frames itself.
    ZeroCopy,
    /// The driver runs the program, and the kernel copies each frame.
    Native,
    /// The kernel runs the program after the driver. Every Ethernet device can do this.
    ///
    /// `Auto` never chooses it: it turns GRO off for every program on the interface, and can
    /// deliver a local sender's GSO batch as one datagram.
    Generic,
    /// Do not attach: use kernel sockets, and ignore the interface's name.
    Off,
}

impl XdpMode {
    pub(crate) fn to_device(self) -> Option<qxdp_base::XdpMode> {
        match self {
            Self::Auto => Some(qxdp_base::XdpMode::Auto),
            Self::ZeroCopy => Some(qxdp_base::XdpMode::ZeroCopy),
            Self::Native => Some(qxdp_base::XdpMode::Native),
            Self::Generic => Some(qxdp_base::XdpMode::Generic),
            Self::Off => None,
        }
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
    /// Run the driver's poll with its interrupts suspended while packets keep coming, and
    /// otherwise sleep.
    ///
    /// It needs Linux 6.15 and the device settings that `qxdp doctor` prints. Without them it logs
    /// why, and is `Adaptive`.
    IrqSuspend,
}

impl fmt::Display for Wait {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Adaptive => "adaptive",
            Self::Block => "block",
            Self::Spin => "spin",
            Self::BusyPoll => "busy-poll",
            Self::IrqSuspend => "irq-suspend",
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
    pub(crate) fn to_device(self) -> qxdp_base::Datapath {
        match self {
            Self::ZeroCopy => qxdp_base::Datapath::ZeroCopy,
            Self::Native => qxdp_base::Datapath::Native,
            Self::Generic => qxdp_base::Datapath::Generic,
            Self::Kernel => qxdp_base::Datapath::Kernel,
        }
    }
}

impl fmt::Display for Datapath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.to_device().fmt(f)
    }
}

/// A NIC whose queues an [`Interface`](crate::Interface) has bound.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Device {
    /// Its name when it was bound.
    pub name: String,
    /// The mode that it is attached in.
    pub datapath: Datapath,
    /// The receive queues that have a socket.
    pub queues: Vec<u32>,
    /// It finishes our checksums, by [`Builder::checksum_offload`](crate::Builder::checksum_offload).
    pub checksum_offload: bool,
}

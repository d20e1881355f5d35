//! How to attach, and how attaching turned out.

use std::fmt;

/// How to attach to an interface.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum XdpMode {
    /// Zero-copy if it works, or else native mode, or else kernel sockets. In the last case the log
    /// and [`kernel_reason`](crate::Interface::kernel_reason) say what native mode would need.
    ///
    /// A QUIC socket sends bulk through the kernel, in long GSO trains, wherever that costs less
    /// than the rings. The other modes send all that they may by the rings.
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
    /// The name of each mode, in the order in which they are declared.
    pub(crate) const NAMES: [&str; 5] = ["auto", "zero-copy", "native", "generic", "off"];
    pub(crate) const ALL: [Self; 5] =
        [Self::Auto, Self::ZeroCopy, Self::Native, Self::Generic, Self::Off];
}

impl fmt::Display for XdpMode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(Self::NAMES[*self as usize])
    }
}

/// The way that packets take between the device and a socket. The faster is the lesser.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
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

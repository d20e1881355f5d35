//! What `bench cost` counts, on which NIC, and for whom.

use clap::ValueEnum;

use crate::counters::ModeChoice;

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub(super) enum Case {
    /// Sending a real file on igb, to `qxdp get`
    File,
    /// The same from memory
    Memory,
    /// Sending a real file on igb, to gtlsclient
    Gtlsclient,
    /// Receiving a download on igb
    Receive,
    /// Requests for 1 KiB from memory on igb, from 50 connections
    Requests,
    /// Requests for a real 1 KiB file on igb, from gtlsclient
    SmallFile,
    /// Echoing 64-byte datagrams on igb
    Udp,
    /// Sending a real file on virtio-net, with GSO in software
    Virtio,
    /// The same with a NIC that segments UDP
    Segmenting,
    /// Sending a real file on that NIC, to 40 clients on paths of 2 Mbit/s and 40 ms
    Viewers,
    /// Echoing 64-byte datagrams on virtio-net in each wait mode, with its interrupts
    Waits,
}

impl Case {
    /// The other contestants are compared with the first.
    pub(super) fn contestants(self) -> &'static [Contestant] {
        use Contestant::*;
        match self {
            Self::File | Self::Segmenting | Self::Viewers => {
                &[Xdp, Block, XdpOnly, Kernel, Gtlsserver]
            }
            Self::Gtlsclient | Self::Virtio => &[Xdp, XdpOnly, Kernel, Gtlsserver],
            Self::Memory => &[Xdp, XdpOnly, Kernel, KernelPlain],
            Self::Receive | Self::Requests | Self::Udp => &[XdpOnly, Kernel],
            Self::SmallFile => &[XdpOnly, Fallback, Gtlsserver],
            Self::Waits => &[IrqSuspend, Adaptive, Block, Deferred],
        }
    }

    pub(super) fn nic(self) -> Nic {
        match self {
            Self::Virtio | Self::Segmenting | Self::Viewers | Self::Waits => Nic::Virtio,
            _ => Nic::Igb,
        }
    }

    pub(super) fn has_segmenting_nic(self) -> bool {
        matches!(self, Self::Segmenting | Self::Viewers)
    }

    /// What a count is divided by.
    pub(super) fn unit(self) -> &'static str {
        match self {
            Self::Requests | Self::SmallFile => "request",
            Self::Udp | Self::Waits => "echo",
            _ => "KiB",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub(super) enum Contestant {
    /// This stack with its defaults, so it may send trains
    Xdp,
    /// This stack in the mode zero-copy, with the wait mode `block`
    XdpOnly,
    /// The same server on quinn's own socket, with GSO and GRO
    Kernel,
    /// `kernel` with one datagram for each send call
    KernelPlain,
    /// `qxdp serve` on a kernel socket
    Fallback,
    /// ngtcp2's example server
    Gtlsserver,
    /// This stack in zero-copy, with interrupts suspended
    IrqSuspend,
    /// The same with the default wait mode
    Adaptive,
    /// The first contestant of its case, with the wait mode `block`
    Block,
    /// `block` on a device with the settings for `irq-suspend`, which only defer its interrupts
    Deferred,
}

impl Contestant {
    /// `None` for a contestant without AF_XDP.
    pub(super) fn mode(self, case: Case) -> Option<ModeChoice> {
        match self {
            Self::Kernel | Self::KernelPlain | Self::Fallback | Self::Gtlsserver => None,
            Self::Xdp | Self::Block if case != Case::Waits => Some(ModeChoice::Auto),
            _ => Some(ModeChoice::Named),
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Nic {
    Igb,
    Virtio,
}

/// The name of a case or a contestant, as in the flags.
pub(super) fn name(value: impl ValueEnum) -> String {
    value.to_possible_value().map(|value| value.get_name().into()).unwrap_or_default()
}

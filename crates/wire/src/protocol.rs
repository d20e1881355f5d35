//! The transport protocols.

use std::fmt;

use etherparse::IpNumber;

/// What follows the IP header.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Protocol {
    /// This crate reads and writes the UDP header.
    #[default]
    Udp,
    /// A *payload* is then a whole segment, from the start of its TCP header.
    Tcp,
}

impl Protocol {
    /// The protocol's number in an IP header.
    #[doc(hidden)]
    #[inline]
    pub fn number(self) -> u8 {
        match self {
            Self::Udp => IpNumber::UDP.0,
            Self::Tcp => IpNumber::TCP.0,
        }
    }

    /// The offset of the checksum in the protocol's header.
    #[inline]
    pub(crate) fn checksum_offset(self) -> usize {
        match self {
            Self::Udp => 6,
            Self::Tcp => 16,
        }
    }
}

impl fmt::Display for Protocol {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Udp => "UDP",
            Self::Tcp => "TCP",
        })
    }
}

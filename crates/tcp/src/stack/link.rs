//! The device that one connection's smoltcp sees: a link with made-up IPv4 addresses.
//!
//! The stack has found the connection by its real addresses, and the socket writes the real IP
//! header and checksum. So smoltcp needs neither, and the same code serves IPv6.

use smoltcp::{
    phy::{ChecksumCapabilities, Device, DeviceCapabilities, Medium, RxToken, TxToken},
    time::Instant,
    wire::{IPV4_HEADER_LEN, IpProtocol, Ipv4Address, Ipv4Packet, Ipv4Repr, TcpPacket},
};

use super::{numbering::Numbering, outbox::Outbox};
use crate::addresses::Path;

pub(super) const LOCAL: Ipv4Address = Ipv4Address::new(192, 0, 2, 1);
pub(super) const PEER: Ipv4Address = Ipv4Address::new(192, 0, 2, 2);

/// Puts a segment in `packet` as smoltcp expects it, and returns it for further changes.
pub(super) fn wrap<'a>(segment: &[u8], packet: &'a mut Vec<u8>) -> TcpPacket<&'a mut [u8]> {
    packet.clear();
    packet.resize(IPV4_HEADER_LEN, 0);
    packet.extend_from_slice(segment);
    let header = Ipv4Repr {
        src_addr: PEER,
        dst_addr: LOCAL,
        next_header: IpProtocol::Tcp,
        payload_len: segment.len(),
        hop_limit: 64,
    };
    header.emit(&mut Ipv4Packet::new_unchecked(&mut packet[..]), &ChecksumCapabilities::ignored());
    TcpPacket::new_unchecked(&mut packet[IPV4_HEADER_LEN..])
}

/// A link that lasts for one call of smoltcp. What smoltcp sends goes straight to the outbox.
pub(super) struct Link<'a> {
    /// The packet for smoltcp to receive.
    pub(super) incoming: Option<&'a [u8]>,
    pub(super) outbox: &'a mut Outbox,
    pub(super) numbering: &'a mut Numbering,
    pub(super) path: Path,
    /// The longest segment that the path carries, with its TCP header.
    pub(super) max_segment: usize,
}

pub(super) struct Incoming<'a>(&'a [u8]);

pub(super) struct Outgoing<'a> {
    outbox: &'a mut Outbox,
    numbering: &'a mut Numbering,
    path: Path,
}

impl Device for Link<'_> {
    type RxToken<'a>
        = Incoming<'a>
    where
        Self: 'a;
    type TxToken<'a>
        = Outgoing<'a>
    where
        Self: 'a;

    fn receive(&mut self, now: Instant) -> Option<(Incoming<'_>, Outgoing<'_>)> {
        Some((Incoming(self.incoming.take()?), self.transmit(now)?))
    }

    fn transmit(&mut self, _: Instant) -> Option<Outgoing<'_>> {
        Some(Outgoing { outbox: self.outbox, numbering: self.numbering, path: self.path })
    }

    fn capabilities(&self) -> DeviceCapabilities {
        let mut capabilities = DeviceCapabilities::default();
        capabilities.medium = Medium::Ip;
        capabilities.max_transmission_unit = IPV4_HEADER_LEN + self.max_segment;
        capabilities.checksum = ChecksumCapabilities::ignored();
        capabilities
    }
}

impl RxToken for Incoming<'_> {
    fn consume<R, F: FnOnce(&[u8]) -> R>(self, read: F) -> R {
        read(self.0)
    }
}

impl TxToken for Outgoing<'_> {
    fn consume<R, F: FnOnce(&mut [u8]) -> R>(self, len: usize, write: F) -> R {
        let packet = self.outbox.add(self.path, IPV4_HEADER_LEN, len);
        let outcome = write(packet);
        self.numbering.outgoing(TcpPacket::new_unchecked(&mut packet[IPV4_HEADER_LEN..]));
        outcome
    }
}

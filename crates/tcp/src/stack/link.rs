//! The device that one connection's smoltcp sees: a link with made-up IPv4 addresses.
//!
//! smoltcp picks its initial sequence number with a generator that is easy to predict, and cannot
//! take a cookie's. So the link shifts our sequence numbers on their way out, and back on their way in.

use smoltcp::{
    phy::{ChecksumCapabilities, Device, DeviceCapabilities, Medium, RxToken, TxToken},
    time::Instant,
    wire::{
        IPV4_HEADER_LEN, IpProtocol, Ipv4Address, Ipv4Packet, Ipv4Repr, TcpPacket, TcpSeqNumber,
    },
};

use super::outbox::Outbox;
use crate::ends::Path;

const LOCAL: Ipv4Address = Ipv4Address::new(192, 0, 2, 1);
pub(super) const PEER: Ipv4Address = Ipv4Address::new(192, 0, 2, 2);

/// Translates between smoltcp's sequence numbers and those on the wire.
#[derive(Clone, Copy)]
pub(super) struct Numbering {
    /// Our initial sequence number on the wire.
    initial: TcpSeqNumber,
    shift: i32,
    /// smoltcp has sent a segment that is not a SYN.
    pub(super) is_past_syn: bool,
}

impl Numbering {
    pub(super) fn new(initial: TcpSeqNumber) -> Self {
        Self { initial, shift: 0, is_past_syn: false }
    }

    /// Puts a segment in `packet` as smoltcp expects it, and returns it for further changes.
    pub(super) fn wrap<'a>(
        &self,
        segment: &[u8],
        packet: &'a mut Vec<u8>,
    ) -> TcpPacket<&'a mut [u8]> {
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
        header.emit(
            &mut Ipv4Packet::new_unchecked(&mut packet[..]),
            &ChecksumCapabilities::ignored(),
        );
        let mut segment = TcpPacket::new_unchecked(&mut packet[IPV4_HEADER_LEN..]);
        segment.set_ack_number(TcpSeqNumber(segment.ack_number().0.wrapping_sub(self.shift)));
        segment
    }

    pub(super) fn local(port: u16) -> (Ipv4Address, u16) {
        (LOCAL, port)
    }

    fn translate(&mut self, mut segment: TcpPacket<&mut [u8]>) {
        match segment.syn() {
            true => self.shift = self.initial.0.wrapping_sub(segment.seq_number().0),
            false => self.is_past_syn = true,
        }
        segment.set_seq_number(TcpSeqNumber(segment.seq_number().0.wrapping_add(self.shift)));
    }
}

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
        self.numbering.translate(TcpPacket::new_unchecked(&mut packet[IPV4_HEADER_LEN..]));
        outcome
    }
}

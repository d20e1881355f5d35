//! The segments that wait to be sent.

use std::{collections::VecDeque, ops::Range};

use smoltcp::{
    phy::ChecksumCapabilities,
    wire::{IpAddress, TcpControl, TcpPacket, TcpRepr, TcpSeqNumber},
};

use crate::ends::Path;

/// With so many bytes or segments since it was last empty, the stack adds only replies to the batch
/// that it is reading.
const FULL: (usize, usize) = (96 << 10, 128);

#[derive(Default)]
pub(crate) struct Outbox {
    bytes: Vec<u8>,
    segments: VecDeque<(Path, Range<usize>)>,
    added: usize,
}

impl Outbox {
    pub(crate) fn is_empty(&self) -> bool {
        self.segments.is_empty()
    }

    pub(crate) fn is_full(&self) -> bool {
        self.bytes.len() >= FULL.0 || self.added >= FULL.1
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (&Path, &[u8])> {
        self.segments.iter().map(|(path, range)| (path, &self.bytes[range.clone()]))
    }

    /// Removes the first so many.
    pub(crate) fn consume(&mut self, count: usize) {
        self.segments.drain(..count);
        if self.is_empty() {
            self.bytes.clear();
            self.added = 0;
        }
    }

    /// Lends `len` bytes to write. All but the first `skip` become a segment.
    pub(super) fn add(&mut self, path: Path, skip: usize, len: usize) -> &mut [u8] {
        let start = self.bytes.len();
        self.bytes.resize(start + len, 0);
        self.segments.push_back((path, start + skip..start + len));
        self.added += 1;
        &mut self.bytes[start..]
    }

    /// Adds a segment that is not smoltcp's.
    pub(super) fn add_header(&mut self, path: Path, header: &TcpRepr<'_>) {
        emit(header, self.add(path, 0, header.buffer_len()));
    }
}

/// A segment with no data, no options and no window.
pub(super) fn header(
    (src_port, dst_port): (u16, u16),
    control: TcpControl,
    seq_number: TcpSeqNumber,
    ack_number: Option<TcpSeqNumber>,
) -> TcpRepr<'static> {
    TcpRepr {
        src_port,
        dst_port,
        control,
        seq_number,
        ack_number,
        window_len: 0,
        window_scale: None,
        max_seg_size: None,
        sack_permitted: false,
        sack_ranges: [None; 3],
        timestamp: None,
        payload: &[],
    }
}

/// Stands in for both addresses where smoltcp needs them only for a checksum that it leaves out.
const ANY: IpAddress = IpAddress::v4(0, 0, 0, 0);

/// Reads a segment whose header is whole. `None` if its flags or options make no sense.
pub(super) fn parse(bytes: &[u8]) -> Option<TcpRepr<'_>> {
    let packet = TcpPacket::new_unchecked(bytes);
    TcpRepr::parse(&packet, &ANY, &ANY, &ChecksumCapabilities::ignored()).ok()
}

pub(super) fn emit(header: &TcpRepr<'_>, bytes: &mut [u8]) {
    header.emit(&mut TcpPacket::new_unchecked(bytes), &ANY, &ANY, &ChecksumCapabilities::ignored());
}

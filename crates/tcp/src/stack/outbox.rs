//! The segments that wait to be sent.

use std::{collections::VecDeque, ops::Range};

use smoltcp::{
    phy::ChecksumCapabilities,
    wire::{IpAddress, TcpControl, TcpPacket, TcpRepr, TcpSeqNumber},
};

use crate::addresses::Path;

/// The outbox is full once this many bytes or segments have been added since it was last empty.
///
/// The limits are soft: the stack then starts no further turn, but still replies to the batch that
/// it is reading.
const FULL_BYTES: usize = 96 << 10;
const FULL_SEGMENTS: usize = 128;

/// Segments in the order of sending, end to end in one buffer that is reused.
#[derive(Default)]
pub(crate) struct Outbox {
    bytes: Vec<u8>,
    segments: VecDeque<(Path, Range<usize>)>,
    /// The segments that have been added since the outbox was last empty.
    added: usize,
}

impl Outbox {
    pub(crate) fn is_empty(&self) -> bool {
        self.segments.is_empty()
    }

    pub(crate) fn is_full(&self) -> bool {
        self.bytes.len() >= FULL_BYTES || self.added >= FULL_SEGMENTS
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (&Path, &[u8])> {
        self.segments.iter().map(|(path, range)| (path, &self.bytes[range.clone()]))
    }

    /// Removes the first `count` segments. Their bytes are freed only once the outbox is empty.
    pub(crate) fn consume(&mut self, count: usize) {
        self.segments.drain(..count);
        if self.is_empty() {
            self.clear();
        }
    }

    pub(crate) fn clear(&mut self) {
        self.segments.clear();
        self.bytes.clear();
        self.added = 0;
    }

    /// Lends `len` bytes to write. The first `skip` are smoltcp's IP header, and the rest a segment.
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

/// Writes a segment with a checksum of zero, which the socket fills in.
pub(super) fn emit(header: &TcpRepr<'_>, bytes: &mut [u8]) {
    header.emit(&mut TcpPacket::new_unchecked(bytes), &ANY, &ANY, &ChecksumCapabilities::ignored());
}

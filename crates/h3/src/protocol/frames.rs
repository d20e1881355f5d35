//! Frames (RFC 9114, section 7), read from bytes that come in any pieces.

use bytes::{Buf, Bytes, BytesMut};

use super::{
    code::{Code, Violation},
    qpack::TOO_LONG,
};

pub(crate) const DATA: u64 = 0x00;
pub(super) const HEADERS: u64 = 0x01;
pub(super) const CANCEL_PUSH: u64 = 0x03;
pub(super) const SETTINGS: u64 = 0x04;
pub(super) const PUSH_PROMISE: u64 = 0x05;
pub(super) const GOAWAY: u64 = 0x07;
pub(super) const MAX_PUSH_ID: u64 = 0x0d;
/// The `PRIORITY_UPDATE` for a request, and for a push (RFC 9218, section 7.2).
pub(super) const PRIORITY_UPDATE: u64 = 0xf0700;
pub(super) const PUSH_PRIORITY_UPDATE: u64 = 0xf0701;
pub(super) const WRONG_LENGTH: Violation =
    Code::H3_FRAME_ERROR.because("a control frame has the wrong length");
const MAX_INTEGER_BYTES: u64 = 8;
/// The frames of HTTP/2 that HTTP/3 forbids.
const RESERVED: [u64; 4] = [0x02, 0x06, 0x08, 0x09];

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Event {
    /// A frame has begun. If its kind is unknown, its payload is then skipped.
    Begun { kind: u64 },
    /// A part of a `DATA` frame, which is never empty.
    Data(Bytes),
    /// All of a `HEADERS`, `SETTINGS`, `GOAWAY`, `MAX_PUSH_ID` or `PRIORITY_UPDATE` frame.
    Whole { kind: u64, payload: Bytes },
}

/// Splits a stream into frames. It buffers only the kinds of frame that must be parsed whole.
pub(super) struct Deframer {
    /// The longest frame that is buffered.
    pub(super) max_len: usize,
    state: State,
    integer: Integer,
}

enum State {
    Kind,
    Length {
        kind: u64,
    },
    Data {
        left: u64,
    },
    Buffered {
        kind: u64,
        len: usize,
        so_far: BytesMut,
    },
    Skipped {
        left: u64,
    },
    /// The error follows the frame's `Begun`, since a frame on the wrong stream has another error.
    Refused(Violation),
}

impl Deframer {
    pub(super) fn new(max_len: usize) -> Self {
        Self { max_len, state: State::Kind, integer: Integer::default() }
    }

    /// Takes bytes up to the next event. `None` means that `unread` is used up.
    pub(super) fn next(&mut self, unread: &mut Bytes) -> Result<Option<Event>, Violation> {
        loop {
            let available = unread.len();
            match &mut self.state {
                State::Refused(violation) => return Err(*violation),
                // The next two arms need no input, since a frame may be empty.
                State::Data { left: 0 } | State::Skipped { left: 0 } => self.state = State::Kind,
                State::Buffered { kind, len, so_far } if so_far.len() + available >= *len => {
                    // A frame that came in one piece is passed on without a copy.
                    let mut payload = unread.split_to(*len - so_far.len());
                    if !so_far.is_empty() {
                        so_far.extend_from_slice(&payload);
                        payload = std::mem::take(so_far).freeze();
                    }
                    let event = Event::Whole { kind: *kind, payload };
                    self.state = State::Kind;
                    return Ok(Some(event));
                }
                _ if available == 0 => return Ok(None),
                State::Kind => {
                    if let Some(kind) = self.integer.push(unread.get_u8()) {
                        self.state = State::Length { kind };
                    }
                }
                &mut State::Length { kind } => {
                    if let Some(len) = self.integer.push(unread.get_u8()) {
                        self.state = self.begin(kind, len);
                        return Ok(Some(Event::Begun { kind }));
                    }
                }
                State::Data { left } => {
                    let bytes = unread.split_to((*left).min(available as u64) as usize);
                    *left -= bytes.len() as u64;
                    return Ok(Some(Event::Data(bytes)));
                }
                State::Skipped { left } => {
                    let skipped = (*left).min(available as u64);
                    unread.advance(skipped as usize);
                    *left -= skipped;
                }
                State::Buffered { so_far, .. } => so_far.extend_from_slice(&std::mem::take(unread)),
            }
        }
    }

    /// Whether the stream may end here, once [`next`](Self::next) has used all its bytes.
    pub(super) fn is_between_frames(&self) -> bool {
        matches!(self.state, State::Kind) && self.integer.is_between()
    }

    /// The bytes that the current `DATA` frame has yet to bring.
    pub(super) fn data_left(&self) -> u64 {
        if let State::Data { left } = self.state { left } else { 0 }
    }

    /// What has come of a frame that is being buffered.
    pub(super) fn buffered_bytes(&self) -> usize {
        if let State::Buffered { so_far, .. } = &self.state { so_far.len() } else { 0 }
    }

    fn begin(&self, kind: u64, len: u64) -> State {
        match kind {
            DATA => State::Data { left: len },
            GOAWAY | MAX_PUSH_ID if len > MAX_INTEGER_BYTES => State::Refused(WRONG_LENGTH),
            HEADERS | SETTINGS | PRIORITY_UPDATE if len > self.max_len as u64 => {
                State::Refused(TOO_LONG)
            }
            HEADERS | SETTINGS | GOAWAY | MAX_PUSH_ID | PRIORITY_UPDATE => {
                State::Buffered { kind, len: len as usize, so_far: BytesMut::new() }
            }
            _ if RESERVED.contains(&kind) => State::Refused(
                Code::H3_FRAME_UNEXPECTED.because("a frame came that only HTTP/2 has"),
            ),
            _ => State::Skipped { left: len },
        }
    }
}

/// A variable-length integer that is read byte by byte (RFC 9000, section 16).
#[derive(Default)]
pub(super) struct Integer {
    value: u64,
    missing_bytes: u8,
}

impl Integer {
    /// Returns the value if `byte` is its last. The next byte then begins another integer.
    pub(super) fn push(&mut self, byte: u8) -> Option<u64> {
        if self.is_between() {
            // The two high bits of the first byte are the logarithm of the length.
            self.value = u64::from(byte & 0x3f);
            self.missing_bytes = (1 << (byte >> 6)) - 1;
        } else {
            self.value = self.value << 8 | u64::from(byte);
            self.missing_bytes -= 1;
        }
        self.is_between().then_some(self.value)
    }

    /// Whether no integer is half read.
    fn is_between(&self) -> bool {
        self.missing_bytes == 0
    }
}

/// Takes an integer from the front of `bytes`, if a whole one is there.
pub(super) fn parse_integer(bytes: &mut &[u8]) -> Option<u64> {
    let mut integer = Integer::default();
    loop {
        if let Some(value) = integer.push(*bytes.split_off_first()?) {
            return Some(value);
        }
    }
}

/// Appends an integer below 2^62.
pub(super) fn emit_integer(output: &mut Vec<u8>, value: u64) {
    match value {
        ..0x40 => output.push(value as u8),
        0x40..0x4000 => output.extend_from_slice(&(value as u16 | 1 << 14).to_be_bytes()),
        0x4000..0x4000_0000 => output.extend_from_slice(&(value as u32 | 2 << 30).to_be_bytes()),
        _ => output.extend_from_slice(&(value | 3 << 62).to_be_bytes()),
    }
}

/// Appends the kind and the length with which a frame begins.
pub(crate) fn emit_header(output: &mut Vec<u8>, kind: u64, len: u64) {
    emit_integer(output, kind);
    emit_integer(output, len);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn integers_of_every_size_come_back() {
        for value in [0, 0x3f, 0x40, 0x3fff, 0x4000, (1 << 30) - 1, 1 << 30, (1 << 62) - 1] {
            let mut bytes = Vec::new();
            emit_integer(&mut bytes, value);
            assert_eq!(parse_integer(&mut &bytes[..]), Some(value));
            assert_eq!(parse_integer(&mut &bytes[..bytes.len() - 1]), None);
        }
    }

    #[test]
    fn only_buffered_frames_have_a_limit_however_the_bytes_are_cut() {
        let long = |kind| [&[kind, 0x41, 0x00][..], &[7; 256]].concat();
        let fine = [&[1, 3, 9, 9, 9, 1, 0][..], &long(0x21), &long(0)].concat();
        for step in 1..20 {
            let mut deframer = Deframer::new(100);
            let mut whole = Vec::new();
            let mut data = 0;
            for piece in fine.chunks(step) {
                let mut unread = Bytes::copy_from_slice(piece);
                while let Some(event) = deframer.next(&mut unread).unwrap() {
                    match event {
                        Event::Whole { payload, .. } => whole.push(payload),
                        Event::Data(bytes) => data += bytes.len(),
                        Event::Begun { .. } => {}
                    }
                }
            }
            assert_eq!((&whole[..], data), (&[vec![9; 3].into(), Bytes::new()][..], 256));
            assert!(deframer.is_between_frames());
            let mut unread = vec![1, 0x40, 101].into();
            assert_eq!(deframer.next(&mut unread), Ok(Some(Event::Begun { kind: HEADERS })));
            assert_eq!(deframer.next(&mut unread), Err(TOO_LONG));
        }
    }
}

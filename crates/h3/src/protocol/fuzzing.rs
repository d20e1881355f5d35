//! The invariants of the parsers of frames, QPACK and priorities.

use bytes::Bytes;

use super::{
    frames::{Deframer, Event},
    head::{self, FRAME_HEADER_BYTES},
    instructions::Instructions,
    priority::Priority,
};

/// A request without a body that can be parsed comes back the same after it has been emitted.
pub(crate) fn check_field_section(section: &[u8], max_size: usize) {
    _ = head::parse_response(section, max_size);
    head::salvage_request(section, max_size);
    if let Ok((request, signals)) = head::parse_request(section, max_size)
        && matches!(signals.declared_len, None | Some(0))
    {
        let frame = head::emit_request(&request).unwrap();
        let (again, _) = head::parse_request(&frame[FRAME_HEADER_BYTES..], usize::MAX).unwrap();
        assert_eq!(again.method(), request.method());
        assert_eq!(again.headers(), request.headers());
    }
}

/// No priority has an urgency out of range.
pub(crate) fn check_priority(field: &[u8]) {
    assert!(Priority::parse(field).is_none_or(|parsed| parsed.urgency <= Priority::LEAST_URGENT));
}

/// A QPACK stream is checked without a panic.
pub(crate) fn check_instructions(stream: &[u8]) {
    for mut instructions in [Instructions::Encoder, Instructions::DECODER] {
        _ = stream.iter().try_for_each(|&byte| instructions.check(byte));
    }
}

/// A stream has the same frames in pieces of `piece_len` bytes as in one piece.
pub(crate) fn check_frames(stream: &[u8], piece_len: usize) {
    assert_eq!(deframe(stream, piece_len), deframe(stream, usize::MAX));
}

/// The whole frames and the data of a stream, unless it breaks a rule.
fn deframe(stream: &[u8], piece_len: usize) -> Option<(Vec<Event>, Vec<u8>)> {
    let mut deframer = Deframer::new(100);
    let mut events = Vec::new();
    let mut data = Vec::new();
    for mut unread in stream.chunks(piece_len).map(Bytes::copy_from_slice) {
        while let Some(event) = deframer.next(&mut unread).ok()? {
            match event {
                Event::Data(bytes) => data.extend(bytes),
                other => events.push(other),
            }
        }
    }
    Some((events, data))
}

//! The invariants of the frame and QPACK parsers.

use bytes::Bytes;

use super::{
    frames::{Deframer, Event},
    head::{self, FRAME_HEADER_BYTES},
};

/// A request that can be parsed comes back the same after it has been emitted.
pub(crate) fn check_field_section(section: &[u8], max_size: usize) {
    _ = head::parse_response(section, max_size);
    if let Ok(request) = head::parse_request(section, max_size) {
        let frame = head::emit_request(&request).unwrap();
        let again = head::parse_request(&frame[FRAME_HEADER_BYTES..], usize::MAX).unwrap();
        assert_eq!(again.method(), request.method());
        assert_eq!(again.headers(), request.headers());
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

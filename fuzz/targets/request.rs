//! What an HTTP client controls: paths, ranges, codings, field sections and frames.
//!
//! These parsers are private, so their files are compiled in.

#![no_main]
#![allow(dead_code)]

#[path = "../../crates/h3/src/protocol/code.rs"]
mod code;
#[path = "../../crates/h3/src/site/coding.rs"]
mod coding;
#[path = "../../crates/h3/src/site/conditions.rs"]
mod conditions;
#[path = "../../crates/h3/src/protocol/frames.rs"]
mod frames;
#[path = "../../crates/h3/src/protocol/head.rs"]
mod head;
#[path = "../../crates/h3/src/protocol/huffman.rs"]
mod huffman;
#[path = "../../crates/h3/src/protocol/qpack.rs"]
mod qpack;
#[path = "../../crates/h3/src/protocol/static_table.rs"]
mod static_table;
#[path = "../../crates/h3/src/site/target.rs"]
mod target;

use std::path::Component;

use bytes::Bytes;
use conditions::Selection;
use frames::{Deframer, Event};
use target::Target;

libfuzzer_sys::fuzz_target!(|input: (u16, &[u8])| {
    let (number, bytes) = input;
    let text = String::from_utf8_lossy(bytes);

    target::parse_size(&text);
    if let Some(target) = Target::parse(&text) {
        assert!(
            target
                .path()
                .components()
                .all(|part| matches!(part, Component::CurDir | Component::Normal(_)))
        );
        assert_eq!(Target::parse(&target.folder_url()).unwrap().names, target.names);
        assert!(!target.folder_url().starts_with("//"));
    }

    if let Ok(request) =
        http::Request::get("/").header("range", [b"bytes=", bytes].concat()).body(())
        && let Selection::Part { start, last } = conditions::select(&request, number.into(), None)
    {
        assert!(start <= last && last < number.into());
    }

    if let Ok(request) = http::Request::get("/").header("accept-encoding", bytes).body(()) {
        let codings = coding::Codings::accepted(request.headers());
        assert_eq!(codings.iter().next().is_none(), codings.is_empty());
    }

    _ = head::parse_response(bytes, number.into());
    if let Ok(request) = head::parse_request(bytes, number.into()) {
        let frame = head::emit_request(&request).unwrap();
        let again = head::parse_request(&frame[5..], usize::MAX).unwrap();
        assert_eq!((again.method(), again.headers()), (request.method(), request.headers()));
    }
    assert_eq!(deframe(bytes, usize::from(number % 16) + 1), deframe(bytes, usize::MAX));
});

/// The whole frames and the data of a stream that comes in pieces, unless it breaks a rule.
fn deframe(bytes: &[u8], piece: usize) -> Option<(Vec<Event>, Vec<u8>)> {
    let (mut deframer, mut events, mut data) = (Deframer::new(100), Vec::new(), Vec::new());
    for mut unread in bytes.chunks(piece).map(Bytes::copy_from_slice) {
        while let Some(event) = deframer.next(&mut unread).ok()? {
            match event {
                Event::Data(bytes) => data.extend(bytes),
                other => events.push(other),
            }
        }
    }
    Some((events, data))
}

//! What an HTTP client controls: paths, ranges, codings, field sections and frame lengths.
//!
//! These parsers are private, so their files are compiled in.

#![no_main]
#![allow(dead_code)]

#[path = "../../crates/h3/src/site/coding.rs"]
mod coding;
#[path = "../../crates/h3/src/site/conditions.rs"]
mod conditions;
#[path = "../../crates/h3/src/transport/fields.rs"]
mod fields;
#[path = "../../crates/h3/src/transport/frames.rs"]
mod frames;
#[path = "../../crates/h3/src/site/target.rs"]
mod target;

use std::path::Component;

use conditions::Selection;
use frames::FrameLimit;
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
    fields::has_pseudo_fields(bytes, usize::from(number % 2));

    for new in [FrameLimit::request, FrameLimit::unidirectional] {
        let mut piecewise = new(100);
        let verdict =
            bytes.chunks(usize::from(number % 16) + 1).all(|chunk| piecewise.admits(chunk));
        assert_eq!(verdict, new(100).admits(bytes));
    }
});

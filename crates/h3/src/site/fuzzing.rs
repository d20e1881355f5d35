//! The invariants of the parsers of paths, ranges and codings.

use std::path::Component;

use http::{Request, header};

use super::{
    coding::Codings,
    conditions::{self, Selection},
    target::{self, Target},
};

/// A path never leads out of its folder, and its redirect never leads to another host.
pub(crate) fn check_target(text: &str) {
    target::parse_size(text);
    let Some(target) = Target::parse(text) else {
        return;
    };
    for component in target.path().components() {
        assert!(matches!(component, Component::CurDir | Component::Normal(_)));
    }
    let url = target.folder_url();
    assert_eq!(Target::parse(&url).unwrap().names, target.names);
    assert!(!url.starts_with("//"));
}

/// The ranges that are selected lie within a file of `len` bytes, and add up to no more.
pub(crate) fn check_range(range: &[u8], len: u64) {
    let request = Request::get("/").header(header::RANGE, [b"bytes=", range].concat());
    if let Ok(request) = request.body(())
        && let Selection::Parts(ranges) = conditions::select(&request, len, None)
    {
        assert!((1..=conditions::MAX_RANGES).contains(&ranges.len()));
        assert!(ranges.iter().all(|range| range.start < range.end && range.end <= len));
        assert!(ranges.iter().map(|range| range.end - range.start).sum::<u64>() <= len);
    }
}

pub(crate) fn check_codings(value: &[u8]) {
    if let Ok(request) = Request::get("/").header(header::ACCEPT_ENCODING, value).body(()) {
        let codings = Codings::accepted(request.headers());
        assert_eq!(codings.iter().next().is_none(), codings.is_empty());
    }
}

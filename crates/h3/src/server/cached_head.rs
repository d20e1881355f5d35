//! The encoded headers of a plain `GET` for a cached file.
//!
//! Making and encoding the headers is much of a small request's cost. So they are encoded once for
//! each file in the cache, and the date once a second.

use std::{
    cell::RefCell,
    sync::OnceLock,
    time::{SystemTime, UNIX_EPOCH},
};

use http::{HeaderMap, StatusCode, header};

use crate::{protocol::head, site::date_now};

/// Room after the cached headers for the date and the start of a `DATA` frame.
const SUFFIX_BYTES: usize = 48;

/// A `HEADERS` frame without the date. It is kept beside its file, so it expires with the file.
#[derive(Default)]
pub(super) struct CachedHead(OnceLock<Box<[u8]>>);

impl CachedHead {
    /// The whole frame, as of now. Only the first call uses `headers`.
    pub(super) fn frame(&self, headers: impl FnOnce() -> HeaderMap) -> Vec<u8> {
        let undated = self.0.get_or_init(|| {
            let mut headers = headers();
            headers.remove(header::DATE);
            head::compress_response(StatusCode::OK, &headers).into()
        });
        let mut frame = Vec::with_capacity(undated.len() + SUFFIX_BYTES);
        frame.extend_from_slice(undated);
        append_date(&mut frame);
        frame
    }
}

fn append_date(frame: &mut Vec<u8>) {
    thread_local! {
        static LATEST: RefCell<Option<(u64, Vec<u8>)>> = const { RefCell::new(None) };
    }
    let second = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs();
    LATEST.with_borrow_mut(|latest| {
        latest.take_if(|(encoded_at, _)| *encoded_at != second);
        let encode = || (second, head::compress_field(&header::DATE, &date_now()));
        let (_, field) = latest.get_or_insert_with(encode);
        head::append_field(frame, field);
    });
}

//! What a response is charged against the budget, apart from the chunks of its body.
//!
//! A request is admitted at the most that its response could take. Once the response is known, the
//! charge is settled at what the response really holds.

use std::sync::Arc;

use http::{HeaderMap, Method, Request};

use crate::{
    Site,
    budget::{Charge, Reservation},
    site::{self, Body},
};

/// The memory of a response apart from its headers and data: its task and its stream's state.
const RESPONSE_OVERHEAD_BYTES: usize = 6 << 10;
/// The memory of a header field apart from its text.
const FIELD_OVERHEAD_BYTES: usize = 128;
/// The memory of the headers that the server sets itself: at most 14, of about 64 bytes each.
const OWN_HEADERS_BYTES: usize = 14 * (FIELD_OVERHEAD_BYTES + 64);

/// The most memory that the response to `request` can take before its body starts.
pub(super) fn of_admission(site: &Site, request: &Request<()>) -> usize {
    // A redirect repeats the target, and percent-encoding may triple it.
    let location = 3 * target_len(request);
    let headers = request.headers();
    // A preflight's answer repeats some of the request's headers.
    let echo = if request.method() == Method::OPTIONS { of_headers(headers) } else { 0 };
    let parts =
        if site::has_several_ranges(headers) { site::MAX_MULTIPART_MEMORY_BYTES } else { 0 };
    let own = OWN_HEADERS_BYTES + location + echo + parts;
    of_request(request) + own + of_headers(site.extra_headers())
}

/// Lowers a response's charge to what the response holds. Its headers take `head_bytes`.
pub(super) fn settle(
    mut charge: Charge,
    request: &Request<()>,
    head_bytes: usize,
    body: &Body,
) -> Arc<Reservation> {
    let mut held = body.uncharged();
    held.memory += of_request(request) + head_bytes;
    charge.shrink_to(held);
    Reservation::new(charge)
}

pub(super) fn of_headers(headers: &HeaderMap) -> usize {
    let fields = headers.iter();
    fields.map(|(name, value)| name.as_str().len() + value.len() + FIELD_OVERHEAD_BYTES).sum()
}

fn of_request(request: &Request<()>) -> usize {
    let line = request.method().as_str().len() + target_len(request);
    RESPONSE_OVERHEAD_BYTES + line + of_headers(request.headers())
}

fn target_len(request: &Request<()>) -> usize {
    let uri = request.uri();
    let host = uri.authority().map_or(0, |host| host.as_str().len());
    let path = uri.path_and_query().map_or(0, |path| path.as_str().len());
    host + path
}

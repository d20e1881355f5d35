//! Keeps the lifetime that a site gives its files off the responses that are no such file.

use http::{HeaderMap, HeaderName, HeaderValue, StatusCode, header};

/// The headers that give a lifetime, beside `Cache-Control` and those that end like it (RFC 9213).
const OTHER_LIFETIMES: [&str; 4] =
    ["edge-control", "expires", "surrogate-control", "x-accel-expires"];
/// The directives that only forbid, and so are right on any response.
const RESTRICTIONS: [&str; 4] = ["no-cache", "no-store", "no-transform", "private"];

pub(super) fn may_be_kept(status: StatusCode) -> bool {
    matches!(status, StatusCode::OK | StatusCode::PARTIAL_CONTENT | StatusCode::NOT_MODIFIED)
}

/// Removes whatever tells a cache how long it may keep the response.
pub(super) fn remove_lifetime(headers: &mut HeaderMap) {
    let gives_lifetime = |name: &&HeaderName| {
        name.as_str().ends_with("cache-control") || OTHER_LIFETIMES.contains(&name.as_str())
    };
    let names: Vec<_> = headers.keys().filter(gives_lifetime).cloned().collect();
    for name in names {
        let mut kept: Vec<&str> = Vec::new();
        for value in headers.get_all(&name).iter().filter_map(|value| value.to_str().ok()) {
            for directive in value.split(',').map(str::trim) {
                kept.extend(
                    RESTRICTIONS.iter().find(|known| known.eq_ignore_ascii_case(directive)),
                );
            }
        }
        match HeaderValue::try_from(kept.join(", ")) {
            Ok(value) if !value.is_empty() => headers.insert(name, value),
            _ => headers.remove(name),
        };
    }
}

/// Has caches ask again each time, even where they would guess a lifetime from the file's date.
pub(super) fn require_revalidation(headers: &mut HeaderMap) {
    remove_lifetime(headers);
    headers.append(header::CACHE_CONTROL, HeaderValue::from_static("no-cache"));
}

//! Validators, conditional requests and ranges (RFC 9110, sections 13 and 14).

use std::{
    cell::RefCell,
    fs::Metadata,
    hash::{BuildHasher, RandomState},
    ops::Range,
    os::unix::fs::MetadataExt,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use headers::{
    Date, ETag, Header, HeaderMapExt, IfMatch, IfModifiedSince, IfNoneMatch, IfUnmodifiedSince,
    LastModified,
};
use http::{HeaderMap, HeaderValue, Method, Request, header};

use super::version::Version;

/// Nix, OSTree and zip give every file a date up to this one, 2 January 1980, whatever it holds.
const PLACEHOLDER_DATES: Duration = Duration::from_secs(315_619_200);

/// A request with more ranges gets the whole file. zsync asks for 20 at a time.
pub(super) const MAX_RANGES: usize = 200;

/// What a file's `ETag` is made of.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Etag {
    /// The inode, the size and the change time, which no tool can put back. It differs between
    /// hosts.
    #[default]
    Inode,
    /// The size, and the modification time to the second. It is the same on replicas that were
    /// copied with their dates, and so two versions of one size must not have the same date.
    Date,
}

/// What tells one version of a file from another.
pub(super) struct Validators {
    tag: Option<HeaderValue>,
    /// `None` if the file's date is a placeholder.
    modified: Option<SystemTime>,
    last_modified: Option<HeaderValue>,
    /// When the inode last changed, which no tool can set, or its folder replaced another.
    changed: SystemTime,
    /// Whether the date stands for this representation alone, and for no compressed sibling.
    is_sole: bool,
    /// How long the tag cannot yet be of the date, since the date's second could see another write.
    pub(super) provisional_for: Option<Duration>,
}

impl Validators {
    pub(super) fn new(
        file: &Metadata,
        served_since: SystemTime,
        coding: Option<&str>,
        is_sole: bool,
        etag: Etag,
    ) -> Self {
        let now = SystemTime::now();
        let date = |seconds: i64| UNIX_EPOCH + Duration::from_secs(seconds.max(0) as u64);
        let is_unsteady = Version::of(file).is_unsteady();
        let modified = Some(date(file.mtime()))
            .filter(|&time| time > UNIX_EPOCH + PLACEHOLDER_DATES && !is_unsteady);
        let tag_date = modified.filter(|_| etag == Etag::Date);
        let age = tag_date.and_then(|time| now.duration_since(time).ok());
        let provisional_for = age.and_then(|age| Duration::from_secs(1).checked_sub(age));

        let separator = if coding.is_some() { "-" } else { "" };
        let coding = coding.unwrap_or_default();
        let len = file.len();
        let tag = if is_unsteady {
            // No later request may match this tag.
            format!("\"{:x}\"", RandomState::new().hash_one(now))
        } else if tag_date.is_some() && provisional_for.is_none() {
            format!("\"{:x}-{len:x}{separator}{coding}\"", file.mtime())
        } else {
            // Tools restore a file's size and modification time, but none can set its change time.
            format!(
                "\"{:x}-{len:x}-{:x}.{:x}{separator}{coding}\"",
                file.ino(),
                file.ctime(),
                file.ctime_nsec(),
            )
        };
        let modified = modified.map(|time| time.min(now));
        let changed = if is_unsteady { now } else { date(file.ctime()).min(now) };
        Self {
            tag: tag.try_into().ok(),
            modified,
            last_modified: modified.map(|time| encode(&LastModified::from(time))),
            changed: changed.max(served_since),
            is_sole,
            provisional_for,
        }
    }

    pub(super) fn write(&self, headers: &mut HeaderMap) {
        if let Some(date) = &self.last_modified {
            headers.insert(header::LAST_MODIFIED, date.clone());
        }
        if let Some(tag) = &self.tag {
            headers.insert(header::ETAG, tag.clone());
        }
    }

    fn parsed_tag(&self) -> Option<ETag> {
        ETag::decode(&mut self.tag.iter()).ok()
    }

    /// The response that a request's conditions force, if they do (RFC 9110, section 13.2.2).
    fn check(&self, headers: &HeaderMap) -> Option<Selection> {
        let tag = self.parsed_tag()?;
        let is_expected = match headers.typed_get::<IfMatch>() {
            Some(condition) => condition.precondition_passes(&tag),
            None => headers
                .typed_get::<IfUnmodifiedSince>()
                .is_none_or(|since| self.unchanged_since(since.into())),
        };
        if !is_expected {
            return Some(Selection::PreconditionFailed);
        }
        let client_has_it = match headers.typed_get::<IfNoneMatch>() {
            Some(condition) => !condition.precondition_passes(&tag),
            None => headers
                .typed_get::<IfModifiedSince>()
                .is_some_and(|since| self.unchanged_since(since.into())),
        };
        client_has_it.then_some(Selection::NotModified)
    }

    /// A date after the file's modification proves nothing, since a rollback brings an older file
    /// back. So the date must be the file's own, or come after the change time.
    fn unchanged_since(&self, date: SystemTime) -> bool {
        self.modified.is_some_and(|modified| Date::from(modified) == Date::from(date))
            || date > self.changed
    }

    /// `If-Range` needs an exact match, and a date is exact only once its second is over.
    fn are_exactly(&self, value: &HeaderValue) -> bool {
        if self.tag.as_ref() == Some(value) {
            return true;
        }
        let age = self.modified.and_then(|modified| modified.elapsed().ok());
        let is_settled = age.is_some_and(|age| age >= Duration::from_secs(1));
        self.is_sole && is_settled && self.last_modified.as_ref() == Some(value)
    }
}

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Selection {
    Whole,
    /// At least one range, in the order of the request. None is empty.
    Parts(Vec<Range<u64>>),
    NotModified,
    PreconditionFailed,
    Unsatisfiable,
}

/// What to send of `len` bytes, given the request's conditions and its range.
pub(super) fn select(
    request: &Request<()>,
    len: u64,
    validators: Option<&Validators>,
) -> Selection {
    let headers = request.headers();
    let is_conditional = headers.keys().any(|name| name.as_str().starts_with("if-"));
    if is_conditional && let Some(forced) = validators.and_then(|file| file.check(headers)) {
        return forced;
    }
    let is_current = |value| validators.is_some_and(|file| file.are_exactly(value));
    if request.method() != Method::GET || !headers.get(header::IF_RANGE).is_none_or(is_current) {
        return Selection::Whole;
    }
    let range = headers.get(header::RANGE).and_then(|range| range.to_str().ok());
    range.and_then(|range| parse_ranges(range, len)).unwrap_or(Selection::Whole)
}

/// Whether a request may be answered with several parts.
pub(crate) fn has_several_ranges(headers: &HeaderMap) -> bool {
    headers.get(header::RANGE).is_some_and(|ranges| ranges.as_bytes().contains(&b','))
}

/// The `Date` header, which is formatted once a second.
pub(crate) fn date_now() -> HeaderValue {
    thread_local! {
        static LATEST: RefCell<Option<(u64, HeaderValue)>> = const { RefCell::new(None) };
    }
    let now = SystemTime::now();
    let second = now.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs();
    LATEST.with_borrow_mut(|latest| match latest {
        Some((formatted_at, date)) if *formatted_at == second => date.clone(),
        _ => {
            let date = encode(&Date::from(now));
            *latest = Some((second, date.clone()));
            date
        }
    })
}

/// `None` ignores the header, as RFC 9110 allows for bad syntax and for ranges that are excessive.
///
/// `headers::Range` does not serve here. It drops a suffix that is longer than the file, which must
/// select the whole file, and it does not tell bad syntax from a range that cannot be satisfied.
fn parse_ranges(header: &str, len: u64) -> Option<Selection> {
    let (unit, list) = header.split_once('=')?;
    let items = list.split(',').map(str::trim).filter(|item| !item.is_empty());
    if !unit.eq_ignore_ascii_case("bytes") || !(1..=MAX_RANGES).contains(&items.clone().count()) {
        return None;
    }
    let mut ranges = items.map(|item| parse_range(item, len)).collect::<Option<Vec<_>>>()?;
    ranges.retain(|range| !range.is_empty());
    if ranges.is_empty() {
        return Some(Selection::Unsatisfiable);
    }
    // Ranges that overlap could make a small request cost many times the file.
    let total: u128 = ranges.iter().map(|range| u128::from(range.end - range.start)).sum();
    (total <= len.into()).then_some(Selection::Parts(ranges))
}

/// A range that cannot be satisfied is empty.
fn parse_range(range: &str, len: u64) -> Option<Range<u64>> {
    // A number that overflows is still valid, and lies past the end of any file.
    let number = |text: &str| {
        let digits = !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit());
        digits.then(|| text.parse().unwrap_or(u64::MAX))
    };
    let (start, last) = match range.split_once('-')? {
        // No range can describe an empty file, which a suffix does select.
        ("", suffix) if len == 0 && number(suffix)? > 0 => return None,
        ("", suffix) => (len.saturating_sub(number(suffix)?), u64::MAX),
        (start, "") => (number(start)?, u64::MAX),
        (start, last) => (number(start)?, number(last)?),
    };
    (start <= last).then(|| start..last.saturating_add(1).min(len))
}

fn encode(header: &impl Header) -> HeaderValue {
    let mut values = Vec::new();
    header.encode(&mut values);
    values.pop().unwrap_or(HeaderValue::from_static(""))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranges_follow_rfc_9110() {
        let part = |start, last: u64| Some(Selection::Parts(Vec::from_iter(Some(start..last + 1))));
        for (range, len, expected) in [
            ("bytes=0-0", 10, part(0, 0)),
            ("bytes=4-", 10, part(4, 9)),
            ("Bytes= 4-99999999999999999999999", 10, part(4, 9)),
            ("bytes=-3", 10, part(7, 9)),
            ("bytes=-30", 10, part(0, 9)),
            ("bytes=10-", 10, Some(Selection::Unsatisfiable)),
            ("bytes=-0", 10, Some(Selection::Unsatisfiable)),
            ("bytes=0-", 0, Some(Selection::Unsatisfiable)),
            ("bytes=-1", 0, None),
            ("bytes=5-4", 10, None),
            ("bytes=3-4, 0-1", 10, Some(Selection::Parts(vec![3..5, 0..2]))),
            ("bytes=,", 10, None),
            ("bytes=+1-2", 10, None),
            ("bytes=-", 10, None),
            ("lines=0-1", 10, None),
        ] {
            assert_eq!(parse_ranges(range, len), expected, "{range} of {len}");
        }
    }
}

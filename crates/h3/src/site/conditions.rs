//! Validators, conditional requests and ranges (RFC 9110, sections 13 and 14).

use std::{
    cell::RefCell,
    fs::Metadata,
    os::unix::fs::MetadataExt,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use headers::{
    Date, ETag, Header, HeaderMapExt, IfMatch, IfModifiedSince, IfNoneMatch, IfUnmodifiedSince,
    LastModified,
};
use http::{HeaderMap, HeaderValue, Method, Request, header};

/// Nix, OSTree and zip give every file a date up to this one, 2 January 1980, whatever it holds.
const PLACEHOLDER_DATES: Duration = Duration::from_secs(315_619_200);

pub(super) struct Validators {
    tag: Option<HeaderValue>,
    /// `None` if the file's date is a placeholder.
    modified: Option<SystemTime>,
    last_modified: Option<HeaderValue>,
    /// When the inode last changed, which no tool can set, or its folder replaced another.
    changed: SystemTime,
    /// No other representation can have the same date.
    is_sole: bool,
}

impl Validators {
    pub(super) fn new(
        file: &Metadata,
        served_since: SystemTime,
        coding: Option<&str>,
        is_sole: bool,
    ) -> Self {
        // Tools restore a file's size and modification time, but nothing can set its change time.
        let tag = format!(
            "\"{:x}-{:x}-{:x}.{:x}{}{}\"",
            file.ino(),
            file.len(),
            file.ctime(),
            file.ctime_nsec(),
            if coding.is_some() { "-" } else { "" },
            coding.unwrap_or_default()
        );
        let date = |seconds: i64| {
            let time = UNIX_EPOCH + Duration::from_secs(u64::try_from(seconds).unwrap_or(0));
            time.min(SystemTime::now())
        };
        let modified =
            Some(date(file.mtime())).filter(|&time| time > UNIX_EPOCH + PLACEHOLDER_DATES);
        Self {
            tag: tag.try_into().ok(),
            modified,
            last_modified: modified.map(|time| encode(&LastModified::from(time))),
            changed: date(file.ctime()).max(served_since),
            is_sole,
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

    /// A later date than the file's proves nothing, since a rollback brings an older file back.
    fn unchanged_since(&self, date: SystemTime) -> bool {
        self.modified.is_some_and(|modified| Date::from(modified) == Date::from(date))
            || date > self.changed
    }

    /// `If-Range` needs an exact match, and a date is exact only once its second is over.
    fn are_exactly(&self, value: &HeaderValue) -> bool {
        let settled = |modified: &SystemTime| {
            modified.elapsed().is_ok_and(|age| age >= Duration::from_secs(1))
        };
        let date = self.modified.filter(|modified| self.is_sole && settled(modified));
        self.tag.as_ref() == Some(value)
            || date.is_some_and(|date| encode(&Date::from(date)) == value)
    }
}

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Selection {
    Whole,
    Part { start: u64, last: u64 },
    NotModified,
    PreconditionFailed,
    Unsatisfiable,
}

pub(super) fn select(
    request: &Request<()>,
    len: u64,
    validators: Option<&Validators>,
) -> Selection {
    let headers = request.headers();
    let is_conditional = headers.keys().any(|name| name.as_str().starts_with("if-"));
    if let Some(file) = validators.filter(|_| is_conditional)
        && let Some(tag) = &file.parsed_tag()
    {
        let unchanged = match headers.typed_get::<IfMatch>() {
            Some(condition) => condition.precondition_passes(tag),
            None => headers
                .typed_get::<IfUnmodifiedSince>()
                .is_none_or(|since| file.unchanged_since(since.into())),
        };
        let changed = match headers.typed_get::<IfNoneMatch>() {
            Some(condition) => condition.precondition_passes(tag),
            None => headers
                .typed_get::<IfModifiedSince>()
                .is_none_or(|since| !file.unchanged_since(since.into())),
        };
        if !unchanged {
            return Selection::PreconditionFailed;
        } else if !changed {
            return Selection::NotModified;
        }
    }
    let current = |value| validators.is_some_and(|validators| validators.are_exactly(value));
    let wanted =
        request.method() == Method::GET && headers.get(header::IF_RANGE).is_none_or(current);
    let range = headers.get(header::RANGE).filter(|_| wanted);
    range.and_then(|range| parse_range(range.to_str().ok()?, len)).unwrap_or(Selection::Whole)
}

/// The `Date` header, which is formatted once a second.
pub(crate) fn date_now() -> HeaderValue {
    thread_local! {
        static LATEST: RefCell<Option<(u64, HeaderValue)>> = const { RefCell::new(None) };
    }
    let now = SystemTime::now();
    let second = now.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs();
    LATEST.with_borrow_mut(|latest| {
        latest.take_if(|(formatted, _)| *formatted != second);
        latest.get_or_insert_with(|| (second, encode(&Date::from(now)))).1.clone()
    })
}

/// `None` ignores the header, as RFC 9110 allows for several ranges and for bad syntax.
fn parse_range(range: &str, len: u64) -> Option<Selection> {
    let (unit, range) = range.split_once('=')?;
    let (start, last) =
        range.trim().split_once('-').filter(|_| unit.eq_ignore_ascii_case("bytes"))?;
    let number = |text: &str| {
        let digits = !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit());
        digits.then(|| text.parse().unwrap_or(u64::MAX))
    };
    let (start, last) = match (start, last) {
        // No range can describe an empty file, which a suffix does select.
        ("", suffix) if len == 0 && number(suffix)? > 0 => return None,
        ("", suffix) => (len.saturating_sub(number(suffix)?), u64::MAX),
        (start, "") => (number(start)?, u64::MAX),
        (start, last) => (number(start)?, number(last)?),
    };
    match start < len {
        _ if last < start => None,
        true => Some(Selection::Part { start, last: last.min(len - 1) }),
        false => Some(Selection::Unsatisfiable),
    }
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
        let part = |start, last| Some(Selection::Part { start, last });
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
            ("bytes=0-1,3-4", 10, None),
            ("bytes=+1-2", 10, None),
            ("bytes=-", 10, None),
            ("lines=0-1", 10, None),
        ] {
            assert_eq!(parse_range(range, len), expected, "{range} of {len}");
        }
    }
}

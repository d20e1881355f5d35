//! What identifies the file that is being fetched, so that a download resumes only the same file.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::Result;
use http::{HeaderMap, HeaderName, StatusCode, header};
use qxdp_h3::Response;
use serde_json::{Value, json};
use url::Url;

/// The version of the resume file's format. A file of an unknown version restarts the download.
const VERSION: u64 = 1;
/// How much of a part is fetched again and compared, if the URL's query has changed.
const OVERLAP_BYTES: u64 = 64 << 10;
/// The start of 1981. Nix, OSTree and zip give every version of a file one date, in 1970 or 1980.
const END_OF_PLACEHOLDER_DATES: Duration = Duration::from_secs(347_155_200);

/// One version of the file at a URL.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Source {
    url: String,
    /// A strong entity tag, or else a date of modification.
    validator: String,
    pub(super) length: u64,
}

impl Source {
    /// What identifies the file in `response`, if anything does.
    pub(super) fn of(url: &Url, response: &Response) -> Option<Self> {
        Some(Self {
            url: url.to_string(),
            validator: strong_validator(response.headers())?.into(),
            length: response.content_length()?,
        })
    }

    /// How many of the bytes before `offset` must be compared before `url` may continue this file.
    /// `None` if `url` names another file.
    ///
    /// A query may be a signature that has been renewed, but it may also choose the file. A validator
    /// holds only for one URL, and some servers make theirs from no more than a date and a length.
    pub(super) fn overlap_for(&self, url: &Url, offset: u64) -> Option<u64> {
        let begun = Url::parse(&self.url).ok()?;
        let is_same_place = begun.origin() == url.origin() && begun.path() == url.path();
        is_same_place.then(|| if begun == *url { 0 } else { offset.min(OVERLAP_BYTES) })
    }

    /// Reads a resume file.
    pub(super) fn parse(text: &str) -> Option<Self> {
        let record: Value = serde_json::from_str(text).ok()?;
        let validator = record["validator"].as_str()?;
        if record["version"] != VERSION || validator.contains(char::is_control) {
            return None;
        }
        Some(Self {
            url: record["url"].as_str()?.into(),
            validator: validator.into(),
            length: record["length"].as_u64()?,
        })
    }

    /// The text of a resume file.
    pub(super) fn emit(&self) -> String {
        let record = json!({
            "version": VERSION,
            "url": self.url,
            "validator": self.validator,
            "length": self.length,
        });
        record.to_string()
    }
}

/// A download that has begun, and the place to go on from.
pub(super) struct Resumable {
    /// Above 0, and below the source's length.
    pub(super) offset: u64,
    pub(super) source: Source,
    /// The bytes just before `offset`, if the response must repeat them.
    pub(super) overlap: Vec<u8>,
}

impl Resumable {
    /// The first byte to ask for.
    fn start(&self) -> u64 {
        self.offset - self.overlap.len() as u64
    }

    /// Makes a request ask for the rest, provided that the file is unchanged.
    pub(super) fn ask_for_rest(&self, headers: &mut HeaderMap) -> Result<()> {
        headers.insert(header::RANGE, format!("bytes={}-", self.start()).try_into()?);
        headers.insert(header::IF_RANGE, self.source.validator.as_str().try_into()?);
        Ok(())
    }

    /// Whether the headers of `response` say that it is the rest of the very file that was begun.
    pub(super) fn is_continued_by(&self, response: &Response) -> bool {
        let Source { length, validator, .. } = &self.source;
        let headers = response.headers();
        let range = format!("bytes {}-{}/{length}", self.start(), length - 1);
        // A server may honour Range and ignore If-Range, so the validator is compared here too.
        let is_same_version = text(headers, header::ETAG) == Some(validator)
            || text(headers, header::LAST_MODIFIED) == Some(validator);
        is_same_version
            && response.status() == StatusCode::PARTIAL_CONTENT
            && text(headers, header::CONTENT_RANGE) == Some(&range)
            && response.content_length() == Some(length - self.start())
    }
}

/// The value that `If-Range` may be given for this response (RFC 9110, section 13.1.5).
fn strong_validator(headers: &HeaderMap) -> Option<&str> {
    if let Some(tag) = text(headers, header::ETAG) {
        // A weak tag starts with `W/`, and rules out the date too.
        return tag.starts_with('"').then_some(tag);
    }
    let modified = date(headers, header::LAST_MODIFIED)?;
    // A file could change again within the second in which it was both modified and sent.
    let may_change_unseen = date(headers, header::DATE) == Some(modified);
    if may_change_unseen || modified < UNIX_EPOCH + END_OF_PLACEHOLDER_DATES {
        return None;
    }
    text(headers, header::LAST_MODIFIED)
}

fn date(headers: &HeaderMap, name: HeaderName) -> Option<SystemTime> {
    httpdate::parse_http_date(text(headers, name)?).ok()
}

fn text(headers: &HeaderMap, name: HeaderName) -> Option<&str> {
    headers.get(name)?.to_str().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn version_1_of_the_resume_file_opens() {
        let stored =
            r#"{"length":5,"url":"https://example.com/a","validator":"\"x\"","version":1}"#;
        let source =
            Source { url: "https://example.com/a".into(), validator: "\"x\"".into(), length: 5 };
        assert_eq!(Source::parse(&source.emit()), Source::parse(stored));
        assert_eq!(Source::parse(stored), Some(source));
        assert_eq!(Source::parse(&stored.replace(":1}", ":2}")), None);
    }

    #[test]
    fn a_date_identifies_a_file_unless_it_is_a_placeholder_or_of_this_second() {
        let now = "Sun, 06 Nov 1994 08:49:37 GMT";
        for (modified, is_strong) in [
            ("Sun, 06 Nov 1994 08:49:36 GMT", true),
            ("Thu, 01 Jan 1981 00:00:00 GMT", true),
            (now, false),
            ("Sunday, 06-Nov-94 08:49:37 GMT", false),
            ("Wed, 31 Dec 1980 23:59:59 GMT", false),
            ("Thu Jan  1 00:00:01 1970", false),
            ("yesterday", false),
        ] {
            let headers = HeaderMap::from_iter([
                (header::DATE, now.parse().unwrap()),
                (header::LAST_MODIFIED, modified.parse().unwrap()),
            ]);
            assert_eq!(strong_validator(&headers), is_strong.then_some(modified), "{modified}");
        }
    }
}

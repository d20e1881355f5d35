//! Tells a log, which is of use at any length, from a copy that is not finished.
//!
//! Both only grow, so the file system cannot tell them apart. Their names and their pace can.

use std::fs::Metadata;

use http::HeaderValue;

use super::media_type;

/// The media types whose files are written a record at a time, and read while they grow.
const LOG_TYPES: [&str; 5] =
    ["text/plain", "text/csv", "text/tab-separated-values", "application/jsonl", "video/mp2t"];
/// A file of unknown type that gains more than this while a request waits is taken for a copy.
const MAX_UNKNOWN_GROWTH_BYTES: u64 = 1 << 20;

/// What a file's name says of its growing.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    Log,
    /// An archive, an image or a page, of which a part is of no use.
    Document,
    Unknown,
}

impl Kind {
    pub(super) fn of(media_type: &HeaderValue) -> Self {
        if media_type == media_type::UNKNOWN {
            Self::Unknown
        } else if LOG_TYPES.iter().any(|log| media_type.as_bytes().starts_with(log.as_bytes())) {
            Self::Log
        } else {
            Self::Document
        }
    }
}

/// What a request has seen of a file that is being written.
#[derive(Clone, Copy)]
pub(super) struct Growth {
    kind: Kind,
    first_len: u64,
    len: u64,
    has_shrunk: bool,
}

impl Growth {
    /// A single sighting.
    pub(super) fn new(kind: Kind, file: &Metadata) -> Self {
        Self { kind, first_len: file.len(), len: file.len(), has_shrunk: false }
    }

    /// Adds a later sighting.
    pub(super) fn then(self, later: Self) -> Self {
        let has_shrunk = self.has_shrunk || later.len < self.len;
        Self { first_len: self.first_len, has_shrunk, ..later }
    }

    pub(super) fn is_of_a_log(self) -> bool {
        if self.has_shrunk || self.len == self.first_len {
            return false;
        }
        match self.kind {
            Kind::Log => true,
            Kind::Document => false,
            Kind::Unknown => self.len - self.first_len <= MAX_UNKNOWN_GROWTH_BYTES,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_copy_and_a_file_that_is_rewritten_are_no_logs() {
        for (name, lens, is_log) in [
            ("a.log", [0, 9 << 20, 20 << 20], true),
            ("a.csv", [5, 5, 6], true),
            ("a", [9 << 20, 9 << 20, 10 << 20], true),
            ("a.img", [0, 1 << 20, 2 << 20], false),
            ("a.iso", [1, 2, 3], false),
            ("a.html", [1, 2, 3], false),
            ("a.txt", [5, 4, 6], false),
            ("a.txt", [5, 5, 5], false),
        ] {
            let kind = Kind::of(&media_type::of(name.as_ref()));
            let sightings = lens.map(|len| Growth { kind, first_len: len, len, has_shrunk: false });
            let growth = sightings.into_iter().reduce(Growth::then).unwrap();
            assert_eq!(growth.is_of_a_log(), is_log, "{name} {lens:?}");
        }
    }
}

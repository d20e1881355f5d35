//! The text around the ranges of a `multipart/byteranges` body (RFC 9110, section 14.6).

use std::{
    hash::{BuildHasher, RandomState},
    ops::Range,
};

use http::HeaderValue;

use super::conditions::MAX_RANGES;

/// The memory for one part: its range, here and in the reader, and its text while that is sent.
const PART_MEMORY_BYTES: usize = 512;
pub(crate) const MAX_MEMORY_BYTES: usize = MAX_RANGES * PART_MEMORY_BYTES;

pub(super) struct Multipart {
    ranges: Vec<Range<u64>>,
    /// The index of the next range.
    next: usize,
    file_len: u64,
    file_type: HeaderValue,
    /// It is random, so that no file can be made to hold it.
    boundary: u64,
}

impl Multipart {
    pub(super) fn new(ranges: Vec<Range<u64>>, file_len: u64, file_type: HeaderValue) -> Self {
        Self { ranges, next: 0, file_len, file_type, boundary: RandomState::new().hash_one(()) }
    }

    pub(super) fn media_type(&self) -> HeaderValue {
        let text = format!("multipart/byteranges; boundary={:016x}", self.boundary);
        text.try_into().expect("the text is plain ASCII")
    }

    /// The length of the ranges alone.
    pub(super) fn content_len(&self) -> u64 {
        self.ranges.iter().map(|range| range.end - range.start).sum()
    }

    /// The length of the whole body.
    pub(super) fn len(&self) -> u64 {
        let text: usize = (0..=self.ranges.len()).map(|index| self.text_before(index).len()).sum();
        self.content_len() + text as u64
    }

    pub(super) fn memory(&self) -> usize {
        self.ranges.len() * PART_MEMORY_BYTES
    }

    /// The next text, and the range that follows it. After the closing text, that range is empty.
    pub(super) fn next(&mut self) -> (Vec<u8>, Range<u64>) {
        let index = self.next;
        self.next += 1;
        (self.text_before(index), self.ranges.get(index).cloned().unwrap_or_default())
    }

    fn text_before(&self, index: usize) -> Vec<u8> {
        let Self { file_len, boundary, .. } = self;
        let Some(Range { start, end }) = self.ranges.get(index) else {
            return format!("\r\n--{boundary:016x}--\r\n").into();
        };
        let file_type = String::from_utf8_lossy(self.file_type.as_bytes());
        let last = end - 1;
        // zsync expects a line break before the first boundary too.
        format!(
            "\r\n--{boundary:016x}\r\nContent-Type: {file_type}\r\n\
             Content-Range: bytes {start}-{last}/{file_len}\r\n\r\n"
        )
        .into()
    }
}

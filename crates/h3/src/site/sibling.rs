//! Whether a compressed sibling holds its file.
//!
//! No date can tell. A build may give every version the same one, and a rollback brings an old one
//! back. So each pair of versions is compared once, byte for byte.

use std::{
    fs::{File, Metadata},
    io::{self, BufRead, BufReader, Read, Seek},
    path::Path,
};

use brotli_decompressor::{BrotliDecoderParameter, Decompressor};
use flate2::bufread::GzDecoder;
use ruzstd::decoding::StreamingDecoder;

use super::{
    coding::Coding,
    version::{Memo, Version},
};

const BUFFER_BYTES: usize = 32 << 10;
/// HTTP allows no larger window (RFC 9659), and browsers refuse one.
const MAX_ZSTD_WINDOW_BYTES: u64 = 8 << 20;

static VERDICTS: Memo<bool> = Memo::new();

/// A file and its sibling.
pub(super) struct Pair<'a> {
    file: &'a File,
    sibling: &'a File,
    subject: Subject,
}

#[derive(Clone, Copy, Hash)]
struct Subject {
    versions: [Version; 2],
    coding: Coding,
    /// A verdict on a volatile file is reached again once the file has stopped being so.
    is_volatile: bool,
}

impl<'a> Pair<'a> {
    pub(super) fn new(
        (file, file_metadata): (&'a File, &Metadata),
        (sibling, sibling_metadata): (&'a File, &Metadata),
        coding: Coding,
    ) -> Self {
        let versions = [Version::of(file_metadata), Version::of(sibling_metadata)];
        let is_volatile = versions[0].is_volatile(file) || versions[1].is_volatile(sibling);
        Self { file, sibling, subject: Subject { versions, coding, is_volatile } }
    }

    pub(super) fn known_verdict(&self) -> Option<bool> {
        VERDICTS.get(self.subject)
    }

    /// Says whether the two are equal. The sibling's `folder` and `path` are for the log.
    ///
    /// This takes as long as reading both, and up to 16 MiB for the decoder's window.
    pub(super) fn compare(&self, folder: &Path, path: &Path) -> bool {
        let have_settled = self.subject.versions.iter().all(|version| version.has_settled());
        let outcome = self.decode_and_compare();
        if have_settled {
            VERDICTS.insert(self.subject, outcome.is_ok());
            if let Err(error) = &outcome {
                let path = folder.join(path.strip_prefix(".").unwrap_or(path));
                tracing::warn!("{path:?} is not sent ({error}): compress its file again");
            }
        }
        outcome.is_ok()
    }

    fn decode_and_compare(&self) -> io::Result<()> {
        // An earlier sibling's comparison has moved the file's position.
        let mut file = BufReader::with_capacity(BUFFER_BYTES, self.file);
        file.rewind()?;
        let mut sibling = BufReader::with_capacity(BUFFER_BYTES, self.sibling);
        match self.subject.coding {
            Coding::Brotli => {
                let mut decoder = Decompressor::new(&mut sibling, BUFFER_BYTES);
                // That extension allows a window of 1 GiB, and is no part of HTTP's coding.
                decoder.set_parameter(BrotliDecoderParameter::BROTLI_DECODER_PARAM_LARGE_WINDOW, 0);
                ensure_equal(decoder, file)?;
            }
            Coding::Zstd => {
                let decoder =
                    StreamingDecoder::new_with_max_window_size(&mut sibling, MAX_ZSTD_WINDOW_BYTES);
                ensure_equal(decoder.map_err(io::Error::other)?, file)?;
            }
            Coding::Gzip => ensure_equal(GzDecoder::new(&mut sibling), file)?,
        }
        // Some clients would decode a further member or frame, and others would not.
        if !sibling.fill_buf()?.is_empty() {
            return Err(io::Error::other("more follows the end of its first stream"));
        }
        Ok(())
    }
}

/// Stops at the first difference, so a sibling that expands without end costs no more than its file.
fn ensure_equal(decoded: impl Read, mut file: impl BufRead) -> io::Result<()> {
    let mut decoded = BufReader::with_capacity(BUFFER_BYTES, decoded);
    loop {
        let ours = file.fill_buf()?;
        let theirs = decoded.fill_buf()?;
        if ours.is_empty() && theirs.is_empty() {
            return Ok(());
        }
        let len = ours.len().min(theirs.len());
        if len == 0 || ours[..len] != theirs[..len] {
            return Err(io::Error::other("it holds other contents than its file"));
        }
        file.consume(len);
        decoded.consume(len);
    }
}

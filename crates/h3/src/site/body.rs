//! Response bodies, produced one chunk at a time, each within the budget.

use std::{
    io,
    sync::{Arc, LazyLock},
};

use bytes::Bytes;

use super::{buffer, file::Contents, listing::Listing, multipart::Multipart, reader::Reader};
use crate::budget::{Account, Amount, Charge, Reservation};

/// The bounds of a chunk, which is what a response holds while its reader is slow.
const MIN_CHUNK_BYTES: u64 = 4 << 10;
const MAX_CHUNK_BYTES: u64 = buffer::FULL_BYTES as u64;

/// Byte `n` of a synthetic body is `n % PERIOD`. The period is prime, so misplaced data shows.
const PERIOD: u64 = 251;
static PATTERN: LazyLock<Vec<u8>> =
    LazyLock::new(|| (0..4 * MAX_CHUNK_BYTES + PERIOD).map(|n| (n % PERIOD) as u8).collect());

pub(crate) struct Body {
    source: Source,
    /// The place in the source of the next chunk.
    position: u64,
    /// What is left of the range that is being sent.
    range_left: u64,
    /// The further ranges, and the text around them.
    parts: Option<Box<Multipart>>,
    sent: u64,
    left: u64,
}

enum Source {
    /// Bytes in memory. Those of a small file come with the charge for the whole file.
    Bytes(Bytes, Option<Charge>),
    Synthetic,
    File(Box<Reader>),
    Listing(Box<Listing>),
}

impl Body {
    pub(super) fn empty() -> Self {
        Self::bytes(Bytes::new())
    }

    pub(super) fn bytes(bytes: impl Into<Bytes>) -> Self {
        let bytes = bytes.into();
        Self::new(0, bytes.len() as u64, Source::Bytes(bytes, None))
    }

    pub(super) fn synthetic(start: u64, len: u64) -> Self {
        Self::new(start, len, Source::Synthetic)
    }

    /// `len` bytes of a file from `start`. `charge` is for contents that were read at once.
    pub(super) fn file(
        contents: &Contents,
        start: u64,
        len: u64,
        mut charge: Option<Charge>,
    ) -> Self {
        let source = match contents {
            Contents::Read(all) => {
                // A slice keeps the whole file in memory.
                if let Some(charge) = &mut charge {
                    charge.shrink_to(Amount::of_memory(all.len()));
                }
                Source::Bytes(all.slice(start as usize..(start + len) as usize), charge)
            }
            Contents::Open(file) => Source::File(Box::new(Reader::new(file.clone(), len))),
        };
        Self::new(start, len, source)
    }

    pub(super) fn listing(listing: Listing) -> Self {
        Self::new(0, listing.len(), Source::Listing(Box::new(listing)))
    }

    /// Makes this body send the ranges of `parts`. It must be synthetic or of an open file, and have
    /// been made with the length of their contents.
    pub(super) fn into_parts(self, parts: Multipart) -> Self {
        Self { range_left: 0, left: parts.len(), parts: Some(Box::new(parts)), ..self }
    }

    /// The bytes still to come.
    pub(crate) fn len(&self) -> u64 {
        self.left
    }

    /// What the body holds and has no charge of its own for.
    pub(crate) fn uncharged(&self) -> Amount {
        let mut amount = match &self.source {
            Source::Bytes(bytes, None) => Amount::of_memory(bytes.len()),
            Source::File(_) => Amount::ONE_DESCRIPTOR,
            Source::Bytes(..) | Source::Synthetic | Source::Listing(_) => Amount::default(),
        };
        amount.memory += self.parts.as_ref().map_or(0, |parts| parts.memory());
        amount
    }

    /// The rest of the body as one chunk, if that takes no waiting.
    pub(crate) fn take_ready(&mut self, reservation: &Arc<Reservation>) -> Option<Bytes> {
        let chunk = match &mut self.source {
            Source::Bytes(bytes, charge) => reservation.chunk(std::mem::take(bytes), charge.take()),
            Source::Synthetic if self.left <= MAX_CHUNK_BYTES && self.parts.is_none() => {
                reservation.chunk(pattern(self.position, self.left), None)
            }
            _ => return None,
        };
        self.left = 0;
        Some(chunk)
    }

    /// The next chunk. Fails rather than go on with a file that has changed.
    pub(crate) async fn next(
        &mut self,
        reservation: &Arc<Reservation>,
    ) -> io::Result<Option<Bytes>> {
        if self.left == 0 {
            return Ok(None);
        }
        let chunk = match &mut self.parts {
            Some(parts) if self.range_left == 0 => {
                let (text, range) = parts.next();
                self.position = range.start;
                self.range_left = range.end - range.start;
                reservation.chunk(text, None)
            }
            _ => {
                let chunk = self.next_of_range(reservation).await?;
                self.position += chunk.len() as u64;
                self.range_left -= chunk.len() as u64;
                chunk
            }
        };
        self.sent += chunk.len() as u64;
        self.left -= chunk.len() as u64;
        Ok(Some(chunk))
    }

    async fn next_of_range(&mut self, reservation: &Arc<Reservation>) -> io::Result<Bytes> {
        let account = reservation.account();
        let size = self.chunk_size(account);
        Ok(match &mut self.source {
            Source::Bytes(bytes, charge) => reservation.chunk(std::mem::take(bytes), charge.take()),
            // The pattern is shared, so its chunks cost no memory and may be larger.
            Source::Synthetic => {
                reservation.chunk(pattern(self.position, self.range_left.min(4 * size)), None)
            }
            Source::Listing(listing) => {
                let charge = account.take_buffer(size as usize).await;
                reservation.chunk(listing.render(size as usize), Some(charge))
            }
            Source::File(reader) => {
                reader.read(self.position, size.min(self.range_left) as usize, reservation).await?
            }
        })
    }

    /// A connection's responses share four full chunks, and get the smallest when memory is short.
    /// Beyond that, a response earns chunks of a quarter of what it has sent.
    fn chunk_size(&self, account: &Account) -> u64 {
        let responses = account.activity.responses().max(1) as u64;
        let share = if account.is_short_of_memory() { 0 } else { 4 * MAX_CHUNK_BYTES / responses };
        let earned = self.sent / 4;
        share.max(earned).clamp(MIN_CHUNK_BYTES, MAX_CHUNK_BYTES)
    }

    fn new(start: u64, len: u64, source: Source) -> Self {
        Self { source, position: start, range_left: len, parts: None, sent: 0, left: len }
    }
}

fn pattern(position: u64, len: u64) -> &'static [u8] {
    &PATTERN[(position % PERIOD) as usize..][..len as usize]
}

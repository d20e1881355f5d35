//! Response bodies, produced one chunk at a time, each within the budget.

use std::{
    io,
    sync::{Arc, LazyLock},
};

use bytes::Bytes;

use super::{
    buffer::{self, Buffer},
    file::{Contents, OpenFile},
    listing::Listing,
};
use crate::budget::{Account, Amount, Charge, Reservation, disk};

/// The bounds of a chunk, which is what a response holds while its reader is slow.
const MIN_CHUNK_BYTES: u64 = 4 << 10;
const MAX_CHUNK_BYTES: u64 = buffer::FULL_BYTES as u64;

/// Byte `n` of a synthetic body is `n % PERIOD`. The period is prime, so misplaced data shows.
const PERIOD: u64 = 251;
static PATTERN: LazyLock<Vec<u8>> =
    LazyLock::new(|| (0..4 * MAX_CHUNK_BYTES + PERIOD).map(|n| (n % PERIOD) as u8).collect());

pub(crate) struct Body {
    source: Source,
    start: u64,
    position: u64,
    left: u64,
}

enum Source {
    /// Bytes in memory. Those of a small file come with the charge for the whole file.
    Bytes(Bytes, Option<Charge>),
    Synthetic,
    File(Arc<OpenFile>),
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
            Contents::Open(file) => Source::File(file.clone()),
        };
        Self::new(start, len, source)
    }

    pub(super) fn listing(listing: Listing) -> Self {
        Self::new(0, listing.len(), Source::Listing(Box::new(listing)))
    }

    /// The bytes still to come.
    pub(crate) fn len(&self) -> u64 {
        self.left
    }

    /// What the body holds and has no charge of its own for.
    pub(crate) fn uncharged(&self) -> Amount {
        match &self.source {
            Source::Bytes(bytes, None) => Amount::of_memory(bytes.len()),
            Source::File(_) => Amount::ONE_DESCRIPTOR,
            Source::Bytes(..) | Source::Synthetic | Source::Listing(_) => Amount::default(),
        }
    }

    /// The rest of the body as one chunk, if that takes no waiting.
    pub(crate) fn take_ready(&mut self, reservation: &Arc<Reservation>) -> Option<Bytes> {
        let chunk = match &mut self.source {
            Source::Bytes(bytes, charge) => reservation.chunk(std::mem::take(bytes), charge.take()),
            Source::Synthetic if self.left <= MAX_CHUNK_BYTES => {
                reservation.chunk(pattern(self.position, self.left), None)
            }
            _ => return None,
        };
        self.position += std::mem::take(&mut self.left);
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
        let account = reservation.account();
        let size = self.chunk_size(account);
        let chunk = match &mut self.source {
            Source::Bytes(..) => return Ok(self.take_ready(reservation)),
            // The pattern is shared, so its chunks cost no memory and may be larger.
            Source::Synthetic => {
                reservation.chunk(pattern(self.position, self.left.min(4 * size)), None)
            }
            Source::Listing(listing) => {
                let charge = account.take_buffer(size as usize).await;
                reservation.chunk(listing.render(size as usize), Some(charge))
            }
            Source::File(file) => {
                let len = size.min(self.left) as usize;
                let (buffer, charge) = read(file, self.position, len, account).await?;
                reservation.chunk(buffer, Some(charge))
            }
        };
        self.position += chunk.len() as u64;
        self.left -= chunk.len() as u64;
        Ok(Some(chunk))
    }

    /// A connection's responses share four full chunks, and get the smallest when memory is short.
    /// Beyond that, a response earns chunks of a quarter of what it has sent.
    fn chunk_size(&self, account: &Account) -> u64 {
        let responses = account.activity.responses().max(1) as u64;
        let share = if account.is_short_of_memory() { 0 } else { 4 * MAX_CHUNK_BYTES / responses };
        let earned = (self.position - self.start) / 4;
        share.max(earned).clamp(MIN_CHUNK_BYTES, MAX_CHUNK_BYTES)
    }

    fn new(start: u64, len: u64, source: Source) -> Self {
        Self { source, start, position: start, left: len }
    }
}

/// Reads up to `len` bytes: on this thread from the page cache, or else on a disk thread.
async fn read(
    file: &Arc<OpenFile>,
    position: u64,
    len: usize,
    account: &Arc<Account>,
) -> io::Result<(Buffer, Charge)> {
    let charge = account.take_buffer(len).await;
    let mut buffer = Buffer::new(len);
    if let Some(read) = file.read_cached(&mut buffer, position)? {
        buffer.truncate(read);
        return Ok((buffer, charge));
    }
    let file = file.clone();
    // The charge goes along with the buffer, which outlives a request that is cancelled.
    let read_from_disk = move || {
        let read = file.read(&mut buffer, position)?;
        buffer.truncate(read);
        Ok((buffer, charge))
    };
    disk::run(account, read_from_disk).await
}

fn pattern(position: u64, len: u64) -> &'static [u8] {
    &PATTERN[(position % PERIOD) as usize..][..len as usize]
}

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
use crate::budget::{Charge, Place};

/// The bounds of a chunk, which is what a response holds while its reader is slow.
const MIN_CHUNK: u64 = 4 << 10;
const MAX_CHUNK: u64 = buffer::FULL as u64;

/// Byte `n` of a synthetic body is `n % PERIOD`. A prime, so that misplaced packets show.
const PERIOD: u64 = 251;
static PATTERN: LazyLock<Vec<u8>> =
    LazyLock::new(|| (0..4 * MAX_CHUNK + PERIOD).map(|n| (n % PERIOD) as u8).collect());

pub(crate) struct Body {
    source: Source,
    start: u64,
    position: u64,
    left: u64,
}

enum Source {
    /// A small file comes with the charge for all of it.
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

    /// `room` is the charge for the contents of a file that was read at once.
    pub(super) fn file(
        contents: &Contents,
        start: u64,
        len: u64,
        mut room: Option<Charge>,
    ) -> Self {
        let source = match contents {
            Contents::Read(all) => {
                room.iter_mut().for_each(|room| room.shrink_to(all.len(), 0));
                Source::Bytes(all.slice(start as usize..(start + len) as usize), room)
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

    /// The memory and the descriptors that it holds, and has no charge of its own for.
    pub(crate) fn holdings(&self) -> (usize, usize) {
        match &self.source {
            Source::Bytes(bytes, None) => (bytes.len(), 0),
            Source::File(_) => (0, 1),
            Source::Bytes(..) | Source::Synthetic | Source::Listing(_) => (0, 0),
        }
    }

    /// All of it as one chunk, if that takes no waiting.
    pub(crate) fn take_ready(&mut self, place: &Arc<Place>) -> Option<Bytes> {
        let chunk = match &mut self.source {
            Source::Bytes(bytes, charge) => place.chunk(std::mem::take(bytes), charge.take()),
            Source::Synthetic if self.left <= MAX_CHUNK => {
                place.chunk(pattern(self.position, self.left), None)
            }
            _ => return None,
        };
        self.position += std::mem::take(&mut self.left);
        Some(chunk)
    }

    /// The next chunk. Fails rather than go on with a file that has changed.
    pub(crate) async fn next(&mut self, place: &Arc<Place>) -> io::Result<Option<Bytes>> {
        let account = place.account();
        // Where responses are many or memory is short, a reader must earn larger chunks.
        let share = match account.is_short_of_memory() {
            true => 0,
            false => 4 * MAX_CHUNK / account.responses().max(1) as u64,
        };
        let size = share.max((self.position - self.start) / 4).clamp(MIN_CHUNK, MAX_CHUNK);
        let chunk = match &mut self.source {
            _ if self.left == 0 => return Ok(None),
            Source::Bytes(..) => return Ok(self.take_ready(place)),
            Source::Synthetic => place.chunk(pattern(self.position, self.left.min(4 * size)), None),
            Source::Listing(listing) => {
                let charge = account.buffer(size as usize).await;
                place.chunk(listing.render(size as usize), Some(charge))
            }
            Source::File(file) => {
                let (len, position) = (size.min(self.left) as usize, self.position);
                let mut charge = account.buffer(len).await;
                let mut buffer = Buffer::new(len);
                let read;
                (buffer, charge, read) = match file.read_cached(&mut buffer, position)? {
                    Some(read) => (buffer, charge, read),
                    None => {
                        let file = file.clone();
                        account
                            .on_disk(move || {
                                file.read(&mut buffer, position).map(|read| (buffer, charge, read))
                            })
                            .await?
                    }
                };
                buffer.truncate(read);
                place.chunk(buffer, Some(charge))
            }
        };
        self.position += chunk.len() as u64;
        self.left -= chunk.len() as u64;
        Ok(Some(chunk))
    }

    fn new(start: u64, len: u64, source: Source) -> Self {
        Self { source, start, position: start, left: len }
    }
}

fn pattern(position: u64, len: u64) -> &'static [u8] {
    &PATTERN[(position % PERIOD) as usize..][..len as usize]
}

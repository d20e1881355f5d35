//! Reads an open file for one response, and fails rather than end a mixture of versions.
//!
//! The file's times are checked after every read. They miss a write through a mapping, and cannot
//! tell an append from a longer copy. So where either is possible, a checksum is kept of what is
//! sent, and the last chunk is held back until a second reading gives the same. Each byte was then
//! the same before and after the moment between the two readings, so the response is what the file
//! held at that moment.

use std::{io, ops::Range, sync::Arc};

use bytes::Bytes;
use crc32fast::Hasher;
use tokio::time::sleep;

use super::{
    buffer::{self, Buffer},
    file::{OpenFile, SETTLE_TIME},
};
use crate::budget::{Account, Charge, Reservation, disk};

/// How much is read again in one turn on a disk thread.
const STEP_BYTES: u64 = if cfg!(test) { 1 << 20 } else { 64 << 20 };
/// The client gets a byte of the last chunk after each step, or a long second reading would look
/// like a dead server. So the last chunk has at least this much, which is enough for 128 GiB.
const MIN_LAST_CHUNK_BYTES: usize = 2 << 10;

pub(super) struct Reader {
    file: Arc<OpenFile>,
    /// The bytes of the response that have yet to be read.
    unread: u64,
    /// What has been read, unless the file's times show every change that matters.
    read: Option<Reading>,
    has_grown: bool,
    held: Option<Held>,
}

#[derive(Default)]
struct Reading {
    ranges: Vec<Range<u64>>,
    checksum: Hasher,
}

/// The last chunk, while the file is read again.
struct Held {
    buffer: Buffer,
    charge: Charge,
    /// The bytes at the start of the buffer that have been sent.
    sent: usize,
    /// The ranges that are still to be read again, last first, and the checksum of the others.
    again: Reading,
    expected_checksum: u32,
    is_whole_file: bool,
}

impl Reader {
    /// The reads that follow must add up to `len` bytes.
    pub(super) fn new(file: Arc<OpenFile>, len: u64) -> Self {
        let read = (file.is_volatile || file.may_grow()).then(Reading::default);
        Self { file, unread: len, read, has_grown: false, held: None }
    }

    /// The next chunk, which starts at `position`. Only the very last can have more than `len`.
    pub(super) async fn read(
        &mut self,
        position: u64,
        mut len: usize,
        reservation: &Arc<Reservation>,
    ) -> io::Result<Bytes> {
        let account = reservation.account();
        if self.held.is_none() {
            let rest = self.unread - len as u64;
            if (1..MIN_LAST_CHUNK_BYTES as u64).contains(&rest) && len > MIN_LAST_CHUNK_BYTES {
                len -= MIN_LAST_CHUNK_BYTES;
            }
            let (buffer, charge) = read_chunk(&self.file, position, len, account).await?;
            self.check_times(account).await?;
            self.unread -= buffer.len() as u64;
            if let Some(read) = &mut self.read {
                read.add(position, &buffer);
            }
            let Some(first) = self.read.take_if(|_| self.unread == 0) else {
                return Ok(reservation.chunk(buffer, Some(charge)));
            };

            let version = self.file.version();
            let is_whole_file = matches!(&first.ranges[..], [range] if *range == (0..version.len));
            let expected_checksum = first.checksum.finalize();
            let is_vouched_for = !self.has_grown && !self.file.is_volatile;
            if is_vouched_for || is_whole_file && version.has_checksum(expected_checksum) {
                return Ok(reservation.chunk(buffer, Some(charge)));
            }
            let mut again = Reading { ranges: first.ranges, checksum: Hasher::new() };
            again.ranges.reverse();
            self.held =
                Some(Held { buffer, charge, sent: 0, again, expected_checksum, is_whole_file });
        }
        // Most responses never come here, and the box keeps this future out of theirs.
        Box::pin(self.confirm(reservation)).await
    }

    /// Goes on with the second reading, and returns a byte of the last chunk or the rest of it.
    async fn confirm(&mut self, reservation: &Arc<Reservation>) -> io::Result<Bytes> {
        let account = reservation.account();
        let mut held = self.held.take().ok_or_else(changed)?;
        while !held.again.ranges.is_empty() {
            let file = self.file.clone();
            let again = std::mem::take(&mut held.again);
            held.again = disk::run(account, move || again.read_step(&file)).await?;
            if !held.again.ranges.is_empty() && held.sent + 1 < held.buffer.len() {
                let byte = [held.buffer[held.sent]];
                held.sent += 1;
                self.held = Some(held);
                return Ok(reservation.chunk(byte, None));
            }
        }

        self.check_times(account).await?;
        if self.has_grown {
            self.check_tail(account).await?;
        }
        let version = self.file.version();
        if held.again.checksum.finalize() != held.expected_checksum {
            // The client must not add to what it has, though the file's validators are the same.
            version.set_unsteady();
            return Err(changed());
        }
        if held.is_whole_file && !self.has_grown {
            version.set_checksum(held.expected_checksum);
        }
        Ok(reservation.chunk(held.buffer, Some(held.charge)).slice(held.sent..))
    }

    /// Fails if the file's size and times show any change but an append.
    async fn check_times(&mut self, account: &Account) -> io::Result<()> {
        if self.has_grown {
            return if self.file.is_longer()? { Ok(()) } else { Err(changed()) };
        }
        if self.file.is_unchanged()? {
            return Ok(());
        }
        if !self.file.may_grow() {
            return Err(changed());
        }
        Box::pin(self.check_tail(account)).await?;
        self.has_grown = true;
        Ok(())
    }

    /// Fails unless the file has grown, and its old end is in its place.
    async fn check_tail(&self, account: &Account) -> io::Result<()> {
        if !self.file.is_longer()? {
            // An append moves the file's times a moment before its size.
            sleep(SETTLE_TIME).await;
        }
        let file = self.file.clone();
        let is_append = disk::run(account, move || Ok(file.is_longer()? && file.has_same_tail()?));
        if is_append.await? { Ok(()) } else { Err(changed()) }
    }
}

impl Reading {
    fn add(&mut self, position: u64, bytes: &[u8]) {
        self.checksum.update(bytes);
        let end = position + bytes.len() as u64;
        match self.ranges.last_mut() {
            Some(last) if last.end == position => last.end = end,
            _ => self.ranges.push(position..end),
        }
    }

    /// Takes [`STEP_BYTES`] off the ranges, and adds them to the checksum. This waits for the disk.
    fn read_step(mut self, file: &OpenFile) -> io::Result<Self> {
        let mut buffer = Buffer::new(buffer::FULL_BYTES);
        let mut done = 0;
        while done < STEP_BYTES
            && let Some(range) = self.ranges.last_mut()
        {
            let len = (range.end - range.start).min(buffer.len() as u64);
            let bytes = &mut buffer[..len as usize];
            if !file.read(bytes, range.start)? {
                return Err(changed());
            }
            self.checksum.update(bytes);
            done += len;
            range.start += len;
            self.ranges.pop_if(|range| range.is_empty());
        }
        Ok(self)
    }
}

/// Reads up to `len` bytes: on this thread from the page cache, or else on a disk thread.
async fn read_chunk(
    file: &Arc<OpenFile>,
    position: u64,
    len: usize,
    account: &Arc<Account>,
) -> io::Result<(Buffer, Charge)> {
    let charge = account.take_buffer(len).await;
    let mut buffer = Buffer::new(len);
    let read = file.read_cached(&mut buffer, position);
    if read > 0 {
        buffer.truncate(read);
        return Ok((buffer, charge));
    }
    let file = file.clone();
    // The charge goes along with the buffer, which outlives a request that is cancelled.
    let read_from_disk = move || {
        if file.read(&mut buffer, position)? { Ok((buffer, charge)) } else { Err(changed()) }
    };
    disk::run(account, read_from_disk).await
}

fn changed() -> io::Error {
    io::Error::other("the file changed while it was being sent")
}

#[cfg(test)]
mod tests {
    use http::Request;

    use crate::{
        Site,
        budget::{Account, Budget, Reservation},
        site::Cache,
    };

    #[tokio::test]
    async fn a_long_second_reading_lets_a_byte_out_after_each_step_and_is_made_only_once() {
        let folder = tempfile::tempdir().unwrap();
        let contents = qxdp_lab::random_bytes((4 << 20) + 1, 1);
        std::fs::write(folder.path().join("file"), &contents).unwrap();
        let site = Site::open(&folder).unwrap();
        let account = Account::open(&Budget::new(16 << 20).into());
        let reservation = Reservation::new(account.empty_charge());
        let request = Request::get("/file").body(()).unwrap();

        for expected_single_bytes in [4, 0] {
            let response = site.respond(&request, &account, &Cache::<()>::new(0, 0)).await;
            let mut body = response.into_body();
            let mut chunks = Vec::new();
            while let Some(chunk) = body.next(&reservation).await.unwrap() {
                chunks.push(chunk);
            }
            assert!(chunks.concat() == contents);
            let single_bytes = chunks.iter().filter(|chunk| chunk.len() == 1).count();
            assert_eq!(single_bytes, expected_single_bytes);
        }
    }
}

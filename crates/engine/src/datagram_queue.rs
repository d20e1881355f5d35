//! The bounded queue in which datagrams wait, wherever they cannot be lent in place.

use std::collections::VecDeque;

/// The most datagrams in one queue, however small they are.
const MAX_DATAGRAMS: usize = 4096;
/// The kernel charges a socket's buffer more than this for each datagram, besides its payload.
pub const LEAST_OVERHEAD_BYTES: usize = 512;

/// Copies of payloads, oldest first, each with a header of type `H`.
///
/// It allocates only to grow, and holds at most 4,096 datagrams and `MAX_BYTES` of payload.
pub struct DatagramQueue<H, const MAX_BYTES: usize = { 2 << 20 }> {
    /// Each header, with the length of its payload.
    headers: VecDeque<(H, usize)>,
    /// The payloads, back to back.
    bytes: Vec<u8>,
    /// Where the oldest payload starts in `bytes`.
    read_offset: usize,
}

impl<H, const MAX_BYTES: usize> DatagramQueue<H, MAX_BYTES> {
    /// Keeps a copy of `payload`, or returns false if the queue is full.
    pub fn push(&mut self, header: H, payload: &[u8]) -> bool {
        self.push_within(header, payload, 0)
    }

    /// The same, but it goes past the queue's limits while a socket's buffer of `buffer_bytes`
    /// would have room.
    pub(crate) fn push_within(&mut self, header: H, payload: &[u8], buffer_bytes: usize) -> bool {
        let unread_bytes = self.bytes.len() - self.read_offset;
        let is_full = unread_bytes + payload.len() > MAX_BYTES || self.len() >= MAX_DATAGRAMS;
        if is_full && unread_bytes + self.len() * LEAST_OVERHEAD_BYTES >= buffer_bytes {
            return false;
        }
        // Unread bytes are moved to the front only once as many have been read, so each byte is
        // moved less than once on average.
        if self.read_offset >= unread_bytes {
            self.bytes.drain(..self.read_offset);
            self.read_offset = 0;
        }
        self.bytes.extend_from_slice(payload);
        self.headers.push_back((header, payload.len()));
        true
    }

    /// Removes the oldest datagram, and lends its payload.
    #[inline]
    pub fn pop(&mut self) -> Option<(H, &[u8])> {
        let (header, len) = self.headers.pop_front()?;
        let payload = &self.bytes[self.read_offset..][..len];
        self.read_offset += len;
        Some((header, payload))
    }

    /// The number of datagrams.
    #[inline]
    pub fn len(&self) -> usize {
        self.headers.len()
    }

    /// Whether there is no datagram.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.headers.is_empty()
    }

    pub(crate) fn front(&self) -> Option<&H> {
        self.headers.front().map(|(header, _)| header)
    }

    pub(crate) fn front_mut(&mut self) -> Option<&mut H> {
        self.headers.front_mut().map(|(header, _)| header)
    }
}

impl<H, const MAX_BYTES: usize> Default for DatagramQueue<H, MAX_BYTES> {
    fn default() -> Self {
        Self { headers: VecDeque::new(), bytes: Vec::new(), read_offset: 0 }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_is_bounded_in_datagrams_and_in_bytes_and_reading_makes_room() {
        for (len, room) in [(0, MAX_DATAGRAMS), (1, MAX_DATAGRAMS), (1 << 15, 64)] {
            let mut queue = DatagramQueue::<usize>::default();
            let mut pushed = 0;
            for popped in 0..3 * room {
                while queue.push(pushed, &vec![pushed as u8; len]) {
                    pushed += 1;
                }
                assert_eq!(queue.len(), room);
                assert_eq!(queue.pop(), Some((popped, &vec![popped as u8; len][..])));
            }
            assert!(queue.bytes.len() <= 2 * room * len);
        }
    }
}

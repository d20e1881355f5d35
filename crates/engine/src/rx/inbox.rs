//! Where datagrams wait when they cannot be lent in place.

use std::{collections::VecDeque, net::SocketAddr};

use qxdp_wire::{Datagram, Ecn};

use super::table::Recipient;

/// The most payload bytes and datagrams in one inbox.
const MAX_BYTES: usize = 2 << 20;
const MAX_DATAGRAMS: usize = 4096;

/// Copies of datagrams, oldest first. It allocates only to grow, and never past its limits.
#[derive(Default)]
pub struct Inbox {
    headers: VecDeque<Header>,
    /// The payloads, back to back.
    bytes: Vec<u8>,
    /// Where the oldest payload starts in `bytes`.
    read_offset: usize,
}

struct Header {
    to: Recipient,
    source: SocketAddr,
    destination: SocketAddr,
    ecn: Ecn,
    len: usize,
    /// The slot of a lease whose renewal came just before this datagram, through the kernel.
    after_renewal: Option<u32>,
}

impl Inbox {
    /// Removes every datagram, and lends each to `each` with the slot of the lease whose renewal it
    /// must wait for, if any.
    pub fn forward(&mut self, mut each: impl FnMut(Recipient, &Datagram<'_>, Option<u32>)) {
        while !self.is_empty() {
            let after_renewal = self.stop_waiting();
            self.collect(1, |to, datagram| each(to, datagram, after_renewal));
        }
    }

    /// Lends up to `max` datagrams to `each`, removes them, and returns how many.
    ///
    /// It stops before a datagram that waits for a renewal.
    pub(crate) fn collect(
        &mut self,
        max: usize,
        mut each: impl FnMut(Recipient, &Datagram<'_>),
    ) -> usize {
        let mut count = 0;
        while count < max
            && self.awaited_renewal().is_none()
            && let Some(Header { to, source, destination, ecn, len, .. }) = self.headers.pop_front()
        {
            let payload = &self.bytes[self.read_offset..][..len];
            self.read_offset += len;
            count += 1;
            each(to, &Datagram::new(source, destination, ecn, payload));
        }
        count
    }

    /// The slot of the lease whose renewal belongs before the oldest datagram, if there is one.
    pub(crate) fn awaited_renewal(&self) -> Option<u32> {
        self.headers.front()?.after_renewal
    }

    /// Lets the oldest datagram be collected, and returns the slot that it waited for.
    pub(crate) fn stop_waiting(&mut self) -> Option<u32> {
        self.headers.front_mut()?.after_renewal.take()
    }

    /// Keeps a copy, or returns false if the inbox is full.
    pub(crate) fn push(
        &mut self,
        to: Recipient,
        datagram: &Datagram<'_>,
        after_renewal: Option<u32>,
    ) -> bool {
        let unread_bytes = self.bytes.len() - self.read_offset;
        // Unread bytes are moved to the front only once as many have been read, so each byte is
        // moved less than once on average.
        if self.read_offset >= unread_bytes {
            self.bytes.drain(..self.read_offset);
            self.read_offset = 0;
        }
        let Datagram { source, destination, ecn, payload, .. } = *datagram;
        let len = payload.len();
        if unread_bytes + len > MAX_BYTES || self.headers.len() >= MAX_DATAGRAMS {
            return false;
        }
        self.bytes.extend_from_slice(payload);
        self.headers.push_back(Header { to, source, destination, ecn, len, after_renewal });
        true
    }

    pub(crate) fn len(&self) -> usize {
        self.headers.len()
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.headers.is_empty()
    }
}

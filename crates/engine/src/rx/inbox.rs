//! Where datagrams wait when they cannot be lent in place.

use std::{collections::VecDeque, net::SocketAddr};

use qxdp_wire::{Datagram, Ecn};

use super::table::Addressee;

/// The most payload bytes and datagrams in one inbox.
const MAX_BYTES: usize = 2 << 20;
const MAX_DATAGRAMS: usize = 4096;

/// Copies of datagrams, oldest first. It allocates only to grow, and never past its limits.
#[derive(Default)]
pub struct Inbox {
    labels: VecDeque<Label>,
    bytes: Vec<u8>,
    /// Where the oldest payload starts in `bytes`.
    read: usize,
}

struct Label {
    to: Addressee,
    source: SocketAddr,
    destination: SocketAddr,
    ecn: Ecn,
    len: usize,
    /// The slot of a lease whose renewal came just before this datagram, through the kernel.
    follows: Option<u32>,
}

impl Inbox {
    /// Lends up to `max` datagrams to `each`, removes them, and returns how many.
    ///
    /// It stops before a datagram that [`awaits`](Self::awaits) a renewal.
    pub(crate) fn collect(
        &mut self,
        max: usize,
        mut each: impl FnMut(Addressee, &Datagram<'_>),
    ) -> usize {
        let mut count = 0;
        while count < max
            && self.awaits().is_none()
            && let Some(Label { to, source, destination, ecn, len, .. }) = self.labels.pop_front()
        {
            let payload = &self.bytes[self.read..][..len];
            self.read += len;
            count += 1;
            each(to, &Datagram::new(source, destination, ecn, payload));
        }
        count
    }

    /// Removes every datagram, and lends each to `each` with the slot that it awaits.
    pub fn forward(&mut self, mut each: impl FnMut(Addressee, &Datagram<'_>, Option<u32>)) {
        while !self.is_empty() {
            let follows = self.stop_waiting();
            self.collect(1, |to, datagram| each(to, datagram, follows));
        }
    }

    /// The slot of the lease whose renewal belongs before the oldest datagram, if there is one.
    pub(crate) fn awaits(&self) -> Option<u32> {
        self.labels.front()?.follows
    }

    /// Lets the oldest datagram be collected, and returns what it awaited.
    pub(crate) fn stop_waiting(&mut self) -> Option<u32> {
        self.labels.front_mut()?.follows.take()
    }

    /// Keeps a copy, or returns false if the inbox is full.
    pub(crate) fn post(
        &mut self,
        to: Addressee,
        datagram: &Datagram<'_>,
        follows: Option<u32>,
    ) -> bool {
        let len = datagram.payload.len();
        // Moving the rest down is cheap once it is no more than what has been read.
        if self.read >= self.bytes.len() - self.read {
            self.bytes.drain(..self.read);
            self.read = 0;
        }
        if self.bytes.len() - self.read + len > MAX_BYTES || self.labels.len() >= MAX_DATAGRAMS {
            return false;
        }
        self.bytes.extend_from_slice(datagram.payload);
        let Datagram { source, destination, ecn, .. } = *datagram;
        self.labels.push_back(Label { to, source, destination, ecn, len, follows });
        true
    }

    pub(crate) fn len(&self) -> usize {
        self.labels.len()
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.labels.is_empty()
    }
}

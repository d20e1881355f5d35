//! A socket's datagrams that are off the rings and not yet read.

use std::net::SocketAddr;

use qxdp_wire::{Datagram, Ecn};

use super::table::Recipient;
use crate::datagram_queue::DatagramQueue;

/// Copies of datagrams, oldest first, of which one may have to wait for a lease's renewal.
#[derive(Default)]
pub struct Inbox(DatagramQueue<Header>);

struct Header {
    to: Recipient,
    source: SocketAddr,
    destination: SocketAddr,
    ecn: Ecn,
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
            && let Some((Header { to, source, destination, ecn, .. }, payload)) = self.0.pop()
        {
            count += 1;
            each(to, &Datagram::new(source, destination, ecn, payload));
        }
        count
    }

    /// The slot of the lease whose renewal belongs before the oldest datagram, if there is one.
    pub(crate) fn awaited_renewal(&self) -> Option<u32> {
        self.0.front()?.after_renewal
    }

    /// Lets the oldest datagram be collected, and returns the slot that it waited for.
    pub(crate) fn stop_waiting(&mut self) -> Option<u32> {
        self.0.front_mut()?.after_renewal.take()
    }

    /// Keeps a copy, or returns false if the inbox is full and a socket's buffer of `buffer_bytes`
    /// would be too.
    pub(crate) fn push(
        &mut self,
        to: Recipient,
        datagram: &Datagram<'_>,
        after_renewal: Option<u32>,
        buffer_bytes: usize,
    ) -> bool {
        let Datagram { source, destination, ecn, payload, .. } = *datagram;
        let header = Header { to, source, destination, ecn, after_renewal };
        self.0.push_within(header, payload, buffer_bytes)
    }

    pub(crate) fn len(&self) -> usize {
        self.0.len()
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

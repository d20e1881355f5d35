//! A connection ID as a plain value.

use std::{fmt, ops::Deref};

/// The most bytes after an ID's first, which are its *body*.
pub(crate) const MAX_BODY: usize = 19;

/// A connection ID of up to 20 bytes, which dereferences to them.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct ConnectionId {
    bytes: [u8; 1 + MAX_BODY],
    len: u8,
}

impl ConnectionId {
    pub(crate) fn new(first_byte: u8, body: &[u8]) -> Self {
        let mut bytes = [0; 1 + MAX_BODY];
        bytes[0] = first_byte;
        bytes[1..][..body.len()].copy_from_slice(body);
        Self { bytes, len: 1 + body.len() as u8 }
    }
}

impl Deref for ConnectionId {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        &self.bytes[..self.len.into()]
    }
}

impl fmt::Debug for ConnectionId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.iter().try_for_each(|byte| write!(f, "{byte:02x}"))
    }
}

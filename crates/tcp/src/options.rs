//! The limits of a stack.

use std::io;

const BUFFER_SIZES: std::ops::RangeInclusive<usize> = 4 << 10..=64 << 20;

/// Limits for a listener or a connection.
///
/// Each worker's buffers take at most `max_connections` × (`receive_buffer` + `send_buffer`), which
/// is 1 GiB by default. Only the pages that are used become resident. They are kept for later
/// connections until the listener and all of its streams are gone.
///
/// ```no_run
/// # fn run(nic: &qxdp_tcp::Interface) -> Result<(), Box<dyn std::error::Error>> {
/// let options = qxdp_tcp::Options::new().max_connections(20_000).receive_buffer(16 << 10);
/// let listener = options.bind(nic, "[::]:8080".parse()?)?;
/// # Ok(()) }
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Options {
    pub(crate) max_connections: usize,
    pub(crate) receive_buffer: usize,
    pub(crate) send_buffer: usize,
}

impl Options {
    /// The defaults.
    pub fn new() -> Self {
        Self { max_connections: 4096, receive_buffer: 128 << 10, send_buffer: 128 << 10 }
    }

    /// The most connections of each worker: at least 1, and 4,096 by default.
    ///
    /// Further handshakes get no answer, so their clients try again.
    pub fn max_connections(mut self, connections: usize) -> Self {
        self.max_connections = connections;
        self
    }

    /// The bytes that a peer may send ahead of the reader: 4 KiB to 64 MiB, and 128 KiB by default.
    pub fn receive_buffer(mut self, bytes: usize) -> Self {
        self.receive_buffer = bytes;
        self
    }

    /// The bytes that may be written and not yet acknowledged: 4 KiB to 64 MiB, and 128 KiB by default.
    ///
    /// A connection sends no more than this in a round trip.
    pub fn send_buffer(mut self, bytes: usize) -> Self {
        self.send_buffer = bytes;
        self
    }

    pub(crate) fn check(&self) -> io::Result<()> {
        let invalid = |problem: String| Err(io::Error::new(io::ErrorKind::InvalidInput, problem));
        for size in [self.receive_buffer, self.send_buffer] {
            if !BUFFER_SIZES.contains(&size) {
                return invalid(format!(
                    "a buffer of {size} bytes is not possible: use 4 KiB to 64 MiB"
                ));
            }
        }
        if self.max_connections == 0 {
            return invalid("no connection would fit: allow at least 1".into());
        }
        Ok(())
    }
}

impl Default for Options {
    fn default() -> Self {
        Self::new()
    }
}

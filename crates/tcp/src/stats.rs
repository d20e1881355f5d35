//! The counters of a stack.

/// The counters of one listener's stack. The interface counts the packets, and those that it drops.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// Connections that hold buffers now, including those that wait to be accepted or are closing.
    pub connections: u64,
    /// Handshakes that are remembered now.
    pub half_open: u64,
    /// Handshakes that have been completed.
    pub established: u64,
    /// SYNs that were answered with a cookie, because too many handshakes were under way.
    pub cookies_sent: u64,
    /// Segments that were answered with a reset, because they belong to no connection.
    pub resets_sent: u64,
    /// Segments that were answered with a challenge ACK (RFC 5961), because their numbers or flags
    /// did not fit their connection. Keep-alive probes without data are among them.
    pub challenges_sent: u64,
    /// Segments that arrived at this worker and were handed to another.
    pub handed_over: u64,
    /// Segments of a handshake that were dropped at the limit of connections, or for lack of memory.
    pub dropped_full: u64,
    /// Segments dropped because a worker did not keep up with other workers and the kernel.
    pub dropped_mailbox_full: u64,
    /// Segments dropped without a reply, because they are malformed, stale or of no connection.
    pub dropped_invalid: u64,
    /// Connections that were given up because smoltcp panicked. Anything but 0 is a bug.
    pub panics: u64,
}

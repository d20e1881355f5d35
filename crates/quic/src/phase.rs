//! What a process reports of its part in handovers.

/// What a [`Generation`](crate::Generation) should be doing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Phase {
    /// This is the newest process, which takes new clients.
    Serving,
    /// A newer process takes new clients. This one stops accepting over TCP, finishes its connections and exits.
    /// If every newer process dies before that, it is `Serving` again.
    Retired,
    /// This process, or the newest one, has been told to [stop](crate::Generation::stop). This is final.
    Stopping,
}

/// The counters of a [`Generation`](crate::Generation).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct HandoverStats {
    /// The number in this process's connection IDs, below 128.
    pub generation: u8,
    /// Older processes that are still finishing their connections.
    pub older_processes: usize,
    /// Datagrams that were passed to older processes.
    pub forwarded: u64,
    /// Datagrams that were dropped, because too many were waiting for their process or worker, or
    /// because they were for a dropped address and no older process's connection.
    pub dropped: u64,
    /// New processes that were refused, failed to take over, or died afterwards.
    pub failures: u64,
}

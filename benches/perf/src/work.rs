//! The kinds of work that the comparisons, the sweeps and the demo share.

use anyhow::Result;

use crate::{
    spread::Spread,
    testbed::{Link, Run, Testbed},
};

/// One endless download.
pub(crate) const BULK: Work = Work {
    link: Link::Wire,
    server: "server",
    client: "client --path /synthetic/1T",
    unit: "Mbit/s",
    value: Run::goodput_mbps,
    less_is_better: false,
};
pub(crate) const REQUESTS: Work = Work {
    client: "client --path /synthetic/1K --connections 200",
    unit: "requests/s",
    value: Run::requests_per_second,
    ..BULK
};
/// One small request at a time.
pub(crate) const LATENCY: Work = Work {
    link: Link::Veth,
    server: "server",
    client: "client --path /synthetic/64",
    unit: "us",
    value: |run| run.latency().p50_us,
    less_is_better: true,
};
pub(crate) const DATAGRAMS: Work = Work {
    server: "reflect --sink",
    client: "generate --len 64",
    unit: "datagrams/s",
    value: Run::datagrams_per_second,
    ..BULK
};

/// What two roles do, and the figure that judges them.
#[derive(Clone, Copy)]
pub(crate) struct Work {
    pub(crate) link: Link,
    /// The server's role, with the flags that every contestant shares.
    pub(crate) server: &'static str,
    /// The same for the client.
    pub(crate) client: &'static str,
    pub(crate) unit: &'static str,
    pub(crate) value: fn(&Run) -> f64,
    pub(crate) less_is_better: bool,
}

impl Work {
    /// Runs once, with a contestant's `flags` at both ends.
    pub(crate) fn run(&self, testbed: &Testbed<'_>, flags: &str, milliseconds: u64) -> Result<Run> {
        self.run_ends(testbed, flags, flags, milliseconds)
    }

    /// Runs once, with other flags for the client than for the server.
    pub(crate) fn run_ends(
        &self,
        testbed: &Testbed<'_>,
        server_flags: &str,
        client_flags: &str,
        milliseconds: u64,
    ) -> Result<Run> {
        testbed.measure(
            &format!("{} {server_flags}", self.server),
            &format!("{} {client_flags} --milliseconds {milliseconds}", self.client),
        )
    }

    /// The ratio is above 1 if `ours` is better.
    pub(crate) fn ratio(&self, ours: &[Run], theirs: &[Run]) -> Spread {
        if self.less_is_better {
            Spread::of_ratios(theirs, ours, self.value)
        } else {
            Spread::of_ratios(ours, theirs, self.value)
        }
    }
}

//! The tests that run against each adapter. `noq-xdp` includes them too.

mod disruptions;
mod fairness;
mod features;
mod resets;
pub(crate) mod workers;

//! The tests that run against each adapter. `endpoint` includes them for quinn, and `noq` for noq.

mod disruptions;
mod ecn;
mod fairness;
mod features;
mod handover;
mod resets;
mod trains;
pub(crate) mod workers;

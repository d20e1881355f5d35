//! The tests that run against each adapter. `endpoint` includes them for quinn, and `noq` for noq.

mod disruptions;
mod ecn;
mod fairness;
mod features;
mod handover;
mod one_endpoint;
mod resets;
mod trains;
mod worker_sockets;
pub(crate) mod workers;

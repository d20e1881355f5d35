//! quinn endpoints on real links.

mod departures;
mod disruptions;
mod drops;
mod fairness;
mod fallback;
mod features;
mod hosts;
mod jumbo;
#[path = "../support/mod.rs"]
mod support;
mod workers;
mod wrappers;

/// The least share of packets on AF_XDP.
const FAST: f64 = 0.97;

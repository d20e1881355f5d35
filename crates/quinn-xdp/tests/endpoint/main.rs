//! quinn endpoints on real links.

mod disruptions;
mod features;
#[path = "../support/mod.rs"]
mod support;
mod workers;

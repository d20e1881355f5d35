//! quinn endpoints on real links.

mod disruptions;
mod features;
mod hosts;
#[path = "../support/mod.rs"]
mod support;
mod workers;

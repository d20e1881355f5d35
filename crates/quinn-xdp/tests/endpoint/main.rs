//! quinn endpoints on real links.

#![cfg(all(target_os = "linux", not(quinn_xdp_kernel_only)))]

mod adapter;
mod departures;
mod drops;
mod fallback;
mod hosts;
mod jumbo;
#[path = "../support/jumbo.rs"]
mod jumbo_ends;
mod leases;
#[path = "../support/quinn.rs"]
mod library;
mod reuse_port;
mod rotation;
mod runtime;
#[path = "../suite/mod.rs"]
mod suite;
#[path = "../support/mod.rs"]
mod support;
mod wrappers;

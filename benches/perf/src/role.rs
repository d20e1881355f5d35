//! The processes that a benchmark is made of.
//!
//! A role prints one line of JSON when it is ready, and one with its results. It starts on a line
//! of standard input, or at its end, so it can be run by hand or through `ssh`.

pub(crate) mod client;
pub(crate) mod fetch;
pub(crate) mod flood;
pub(crate) mod gateway;
pub(crate) mod generate;
pub(crate) mod http1;
mod jumbo_socket;
mod kernel;
mod memory;
pub(crate) mod napi;
mod noq;
pub(crate) mod outcome;
pub(crate) mod population;
mod port;
pub(crate) mod reflect;
mod runner;
pub(crate) mod server;
pub(crate) mod setup;
pub(crate) mod stall;
mod stock;
mod tally;
pub(crate) mod usage;

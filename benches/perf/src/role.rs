//! The processes that a benchmark is made of.
//!
//! A role talks to its runner in lines, so it can also be run by hand or through `ssh`. It prints
//! JSON. Any line of input tells it to go on, and so does the end of its input.
//!
//! | Step | A server | A client |
//! |---|---|---|
//! | Start | Says that it is ready, with flags for its client | Says that it is ready |
//! | First line | Starts its meter | Warms up, says so, works, and prints its `Outcome` |
//! | Second line | Prints its `Usage` | |
//!
//! `bench --against` has another build play the roles, so their flags and lines should only grow.

pub(crate) mod client;
pub(crate) mod generate;
mod jumbo_socket;
mod kernel;
pub(crate) mod outcome;
mod port;
pub(crate) mod process;
pub(crate) mod reflect;
mod runner;
pub(crate) mod server;
mod setup;
mod tally;
pub(crate) mod usage;

#[cfg(feature = "full")]
pub(crate) mod fetch;
#[cfg(feature = "full")]
pub(crate) mod flood;
#[cfg(feature = "full")]
pub(crate) mod gateway;
#[cfg(feature = "full")]
pub(crate) mod http1;
#[cfg(feature = "full")]
mod insecure;
#[cfg(feature = "full")]
mod memory;
#[cfg(feature = "full")]
pub(crate) mod messages;
#[cfg(feature = "full")]
pub(crate) mod napi;
#[cfg(feature = "full")]
mod noq;
#[cfg(feature = "full")]
pub(crate) mod population;
#[cfg(feature = "full")]
pub(crate) mod stall;
#[cfg(feature = "full")]
mod stock;
#[cfg(feature = "full")]
pub(crate) mod viewers;

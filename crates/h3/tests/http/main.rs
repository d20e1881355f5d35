//! The server and the client, on loopback.

mod congestion;
mod crowds;
mod files;
mod framing;
mod freshness;
mod http2;
mod limits;
mod mirror;
mod peer;
mod priorities;
mod progress;
mod requests;
mod returning;
mod rig;
mod script;

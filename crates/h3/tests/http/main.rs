//! The server and the client, on loopback.

mod browsers;
mod closing;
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
mod ranges;
mod requests;
mod returning;
mod rig;
mod script;
mod siblings;
mod versions;

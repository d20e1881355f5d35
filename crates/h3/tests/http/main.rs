//! The server and the client, on loopback.

mod crowds;
mod files;
mod framing;
mod freshness;
mod limits;
mod mirror;
mod requests;
mod returning;
mod rig;
mod script;

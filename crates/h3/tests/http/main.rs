//! The server and the client, on loopback.

mod crowds;
mod files;
mod framing;
mod limits;
mod mirror;
mod rig;

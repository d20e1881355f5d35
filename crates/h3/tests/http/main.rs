//! The server and the client, on loopback.

mod files;
mod limits;
mod rig;

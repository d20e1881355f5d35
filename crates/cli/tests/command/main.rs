//! The `qxdp` command, run as a user would run it.

mod certificates;
mod doctor;
mod download;
mod get;
mod mock;
mod operate;
mod peers;
mod released;
mod site;

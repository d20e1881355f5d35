//! The `qxdp` command, run as a user would run it.

mod certificates;
mod download;
mod get;
mod mock;
mod operate;
mod peers;
mod site;

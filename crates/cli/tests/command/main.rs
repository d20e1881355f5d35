//! The `qxdp` command, run as a user would run it.

mod certificates;
mod congestion;
mod deploys;
mod doctor;
mod download;
mod ecn;
mod exit_codes;
mod firewalls;
mod get;
mod logs;
mod mirror;
mod mock;
mod operate;
mod peers;
mod persistence;
mod reload;
mod resets;
mod returning;
mod sharing;
mod site;
mod startup;
mod tcp_filter;
mod units;
mod upgrade;

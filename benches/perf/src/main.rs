//! `qxdp-perf`: measures the stack against the kernel. `cargo xtask` builds and runs it.
//!
//! A measurement has a *runner* and two *roles*, and all three are this program. The runner makes a
//! `testbed` of two namespaces, starts a server role in one and a client role in the other, and
//! collects what each of them used. A role is a plain subcommand, so it can also be another
//! build's, or run on a real host.
//!
//! | To add | Change |
//! |---|---|
//! | A comparison of existing roles | `work.rs` and `bench/compare.rs` |
//! | Any other benchmark | A module of `bench` |
//! | A kind of traffic, or a setting | `role`, and `role/setup.rs` |
//! | An instruction count | `cost/cases.rs` and `cost/trial.rs` |

// The demo's build uses only a part of the modules that it compiles.
#![cfg_attr(not(feature = "full"), allow(unused))]

#[cfg(feature = "full")]
mod bench;
#[cfg(feature = "full")]
mod cost;
mod counters;
mod demo;
mod role;
#[cfg(feature = "full")]
mod site;
#[cfg(feature = "full")]
mod soak;
mod spread;
#[allow(unsafe_code)]
mod sys;
#[cfg(feature = "full")]
mod table;
mod testbed;
mod work;

use std::process::ExitCode;

use anyhow::Result;
use clap::{Parser, Subcommand};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Measures quinn-xdp. `bench`, `cost` and `soak` need root, and use only namespaces of their own.
#[derive(Parser)]
enum Command {
    #[cfg(feature = "full")]
    #[command(flatten)]
    Full(FullCommand),
    /// Run a download, requests and datagrams once each, on the kernel and on this stack
    Demo,
    Server(role::server::Options),
    Client(role::client::Options),
    Generate(role::generate::Options),
    Reflect(role::reflect::Options),
}

#[cfg(feature = "full")]
#[derive(Subcommand)]
enum FullCommand {
    Bench(bench::Options),
    Cost(cost::Options),
    Soak(soak::Options),
    Gateway(role::gateway::Options),
    Fetch(role::fetch::Options),
    Http1(role::http1::Options),
    Hub(role::messages::HubOptions),
    Spokes(role::messages::SpokesOptions),
    Napi(role::napi::Options),
    Flood(role::flood::Options),
    Stall(role::stall::Options),
    Viewers(role::viewers::Options),
}

fn main() -> ExitCode {
    let Err(error) = run(Command::parse()) else {
        return ExitCode::SUCCESS;
    };
    if matches!(error.downcast_ref(), Some(quinn_xdp::Error::Mode { .. })) {
        // A role says this in place of its ready line, and the runner shows it as no failure.
        println!("{}", serde_json::json!({ "unavailable": error.to_string() }));
    } else {
        eprintln!("qxdp-perf: {error:#}");
    }
    ExitCode::FAILURE
}

fn run(command: Command) -> Result<()> {
    match command {
        Command::Demo => demo::run(),
        Command::Server(options) => role::server::run(&options),
        Command::Client(options) => role::client::run(options),
        Command::Generate(options) => role::generate::run(options),
        Command::Reflect(options) => role::reflect::run(&options),
        #[cfg(feature = "full")]
        Command::Full(command) => match command {
            FullCommand::Bench(options) => bench::run(&options),
            FullCommand::Cost(options) => cost::run(&options),
            FullCommand::Soak(options) => soak::run(&options),
            FullCommand::Gateway(options) => role::gateway::run(&options),
            FullCommand::Fetch(options) => role::fetch::run(&options),
            FullCommand::Http1(options) => role::http1::run(&options),
            FullCommand::Hub(options) => role::messages::run_hub(&options),
            FullCommand::Spokes(options) => role::messages::run_spokes(&options),
            FullCommand::Napi(options) => role::napi::run(&options),
            FullCommand::Flood(options) => role::flood::run(&options),
            FullCommand::Stall(options) => role::stall::run(&options),
            FullCommand::Viewers(options) => role::viewers::run(&options),
        },
    }
}

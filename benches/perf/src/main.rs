//! `qxdp-perf`: measures the stack against the kernel. `cargo xtask bench` builds and runs it.
//!
//! The runner makes namespaces and starts *roles* in them, which are plain commands of this same
//! program. It imports every other crate of the project.

mod bench;
mod chart;
mod role;
mod soak;
#[allow(unsafe_code)]
mod sys;
mod testbed;

use std::process::ExitCode;

use clap::Parser;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Measures quinn-xdp. `bench` and `soak` need root, and use only namespaces of their own.
#[derive(Parser)]
enum Command {
    Bench(bench::Options),
    Soak(soak::Options),
    Server(role::server::Options),
    Client(role::client::Options),
    Generate(role::generate::Options),
    Gateway(role::gateway::Options),
    Reflect(role::reflect::Options),
    Fetch(role::fetch::Options),
    Http1(role::http1::Options),
    Napi(role::napi::Options),
    Flood(role::flood::Options),
    Stall(role::stall::Options),
}

fn main() -> ExitCode {
    let outcome = match Command::parse() {
        Command::Bench(options) => bench::run(&options),
        Command::Soak(options) => soak::run(&options),
        Command::Server(options) => role::server::run(&options),
        Command::Client(options) => role::client::run(options),
        Command::Generate(options) => role::generate::run(options),
        Command::Gateway(options) => role::gateway::run(&options),
        Command::Reflect(options) => role::reflect::run(&options),
        Command::Fetch(options) => role::fetch::run(&options),
        Command::Http1(options) => role::http1::run(&options),
        Command::Napi(options) => role::napi::run(&options),
        Command::Flood(options) => role::flood::run(&options),
        Command::Stall(options) => role::stall::run(&options),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) if matches!(error.downcast_ref(), Some(quinn_xdp::Error::Mode { .. })) => {
            println!("{}", serde_json::json!({ "unavailable": error.to_string() }));
            ExitCode::FAILURE
        }
        Err(error) => {
            eprintln!("qxdp-perf: {error:#}");
            ExitCode::FAILURE
        }
    }
}

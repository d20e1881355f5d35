//! A role's side of the lines that it exchanges with the runner.

use anyhow::Result;
use quinn_xdp::Interface;
use serde::Serialize;
use serde_json::json;

use super::usage::{Meter, Usage};

/// Waits for a line from the runner, or for the end of standard input.
pub(super) fn await_runner() {
    _ = std::io::stdin().read_line(&mut String::new());
}

/// Says that a client is ready, and waits until it may start.
pub(super) fn await_start() {
    println!("{{}}");
    await_runner();
}

/// Says that a client has warmed up. The runner then starts the server's meter.
pub(super) fn report_warm() {
    println!("{{}}");
}

pub(super) fn report(results: &impl Serialize) -> Result<()> {
    println!("{}", serde_json::to_string(results)?);
    Ok(())
}

/// The main thread of a server: says that it is ready, and measures between two lines.
///
/// `packets` gives the server's own count so far.
pub(super) fn meter_server(
    nic: &Interface,
    cores: &[u16],
    client_flags: &str,
    packets: impl Fn() -> u64,
) -> Result<()> {
    report(&json!({ "client_flags": client_flags }))?;
    await_runner();
    let meter = Meter::start(nic, cores);
    let packets_before = packets();
    await_runner();
    report(&Usage { packets: packets() - packets_before, ..meter.stop() })
}

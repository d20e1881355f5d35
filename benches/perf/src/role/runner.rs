//! A role's side of the lines that it exchanges with the runner.

use anyhow::Result;
use quinn_xdp::Interface;

use super::{setup::Setup, usage};

/// Waits for a line from the runner, or for the end of standard input.
pub(super) fn await_runner() {
    _ = std::io::stdin().read_line(&mut String::new());
}

/// The main thread of a serving role: says that it is ready, and measures between two lines.
pub(super) fn meter_for_runner(
    nic: &Interface,
    setup: &Setup,
    client_flags: &str,
    packets: impl Fn() -> u64,
) -> Result<()> {
    println!("{}", serde_json::json!({ "client_flags": client_flags }));
    await_runner();
    let (meter, before) = (usage::Meter::start(nic, &setup.cores), packets());
    await_runner();
    println!(
        "{}",
        serde_json::to_string(&usage::Usage { packets: packets() - before, ..meter.stop() })?
    );
    Ok(())
}

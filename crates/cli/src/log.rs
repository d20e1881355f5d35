//! Standard error. It is written in the background, since it may be a pipe that nobody reads.

use std::{io, sync::OnceLock};

use tracing_subscriber::{filter::Targets, prelude::*};

use crate::background::Records;

static STDERR: OnceLock<Records> = OnceLock::new();
/// Set once the log is silenced, to whether the error that ends the process is still shown.
static SILENCED: OnceLock<bool> = OnceLock::new();

pub(crate) fn start() -> io::Result<()> {
    let records = Records::to_stream("the log", io::stderr())?;
    let records = STDERR.get_or_init(|| records);
    let default = || "info,quinn=error,quinn_xdp=info".parse().unwrap_or_default();
    let chosen = std::env::var("RUST_LOG").ok().filter(|targets| !targets.is_empty());
    let targets: Targets = chosen.and_then(|targets| targets.parse().ok()).unwrap_or_else(default);
    let log = tracing_subscriber::fmt::layer()
        .with_writer((|| records.clone()).with_filter(|_| SILENCED.get().is_none()))
        .with_target(false)
        .log_internal_errors(false);
    tracing_subscriber::registry().with(log).with(targets).init();
    Ok(())
}

/// Drops the log's lines, and unless `shows_error` what is [printed](print) too.
pub(crate) fn silence(shows_error: bool) {
    _ = SILENCED.set(shows_error);
}

/// Writes text as it is, in order with the log's lines.
pub(crate) fn print(text: &str) {
    if let Some(records) = STDERR.get().filter(|_| SILENCED.get() != Some(&false)) {
        records.push(&[text.as_bytes()]);
    }
}

pub(crate) fn flush() {
    if let Some(records) = STDERR.get() {
        records.flush();
    }
}

/// Ends the process at once, whatever its other threads are waiting for.
pub(crate) fn exit(code: u8) -> ! {
    flush();
    std::process::exit(code.into())
}

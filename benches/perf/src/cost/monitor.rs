//! QEMU's machine protocol, QMP, which gives the count of instructions.

use std::{
    io::{BufRead, BufReader, Write},
    os::unix::net::UnixStream,
    path::Path,
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};

pub(super) struct Monitor(BufReader<UnixStream>);

impl Monitor {
    pub(super) fn connect(socket: &Path) -> Result<Self> {
        let stream = UnixStream::connect(socket).context("cannot reach QEMU's monitor")?;
        stream.set_read_timeout(Some(Duration::from_secs(60)))?;
        let mut monitor = Self(BufReader::new(stream));
        monitor.execute("qmp_capabilities")?;
        Ok(monitor)
    }

    /// The instructions that the guest has run since it started.
    pub(super) fn instructions(&mut self) -> Result<u64> {
        self.execute("query-replay")?["icount"].as_u64().context("QEMU gave no count")
    }

    fn execute(&mut self, command: &str) -> Result<Value> {
        self.0.get_mut().write_all(format!("{}\n", json!({ "execute": command })).as_bytes())?;
        read_answer(&mut self.0).with_context(|| format!("QEMU did not answer {command}"))
    }
}

/// Skips the greeting and any events.
fn read_answer(messages: impl BufRead) -> Result<Value> {
    for line in messages.lines() {
        let mut message: Value = serde_json::from_str(&line?)?;
        ensure!(message["error"].is_null(), "{}", message["error"]["desc"]);
        if let Some(answer) = message.get_mut("return") {
            return Ok(answer.take());
        }
    }
    bail!("it has ended")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_answer_is_told_from_events_errors_and_silence() {
        let read = |last: &str| {
            read_answer(
                format!("{{\"QMP\": {{}}}}\r\n{{\"event\": \"RTC_CHANGE\"}}\r\n{last}").as_bytes(),
            )
        };
        assert_eq!(
            read(r#"{"return": {"icount": 5000000000}}"#).unwrap()["icount"],
            5_000_000_000u64
        );
        let error = read(r#"{"error": {"desc": "no such command"}}"#).unwrap_err();
        assert!(error.to_string().contains("no such command"));
        assert!(read("").is_err());
    }
}

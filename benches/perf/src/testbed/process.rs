//! A running role, spoken to in lines.

use std::{
    io::{BufRead, BufReader, Write},
    process::{Child, ChildStdout, Command, Stdio},
    thread,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::unavailable::Unavailable;

/// Dropping it ends it.
pub(crate) struct Role {
    child: Child,
    output: BufReader<ChildStdout>,
}

impl Role {
    /// Returns what the role says once it is ready.
    pub(crate) fn start(command: &mut Command) -> Result<(Self, Value)> {
        let spawned = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
        let mut child =
            spawned.with_context(|| format!("cannot start {:?}", command.get_program()))?;
        let mut role =
            Self { output: BufReader::new(child.stdout.take().context("no pipe")?), child };
        let ready: Value = role.read()?;
        match ready["unavailable"].as_str() {
            Some(reason) => Err(Unavailable(reason.into()).into()),
            None => Ok((role, ready)),
        }
    }

    pub(crate) fn go(&mut self) -> Result<()> {
        Ok(self.child.stdin.as_mut().context("no pipe")?.write_all(b"\n")?)
    }

    pub(crate) fn read<T: DeserializeOwned>(&mut self) -> Result<T> {
        let mut line = String::new();
        ensure!(self.output.read_line(&mut line)? > 0, "a role failed, for the reason above");
        serde_json::from_str(&line).with_context(|| {
            format!("a role said {line:?}: the prefix must print nothing of its own")
        })
    }
}

impl Drop for Role {
    fn drop(&mut self) {
        // With its input closed, a role ends by itself, even at the far end of `ssh`.
        drop(self.child.stdin.take());
        for _ in 0..400 {
            if !matches!(self.child.try_wait(), Ok(None)) {
                return;
            }
            thread::sleep(Duration::from_millis(5));
        }
        _ = self.child.kill();
        _ = self.child.wait();
    }
}

//! The runner's side of the lines that it exchanges with a role.

use std::{
    io::{BufRead, BufReader, Write},
    process::{Child, ChildStdout, Command, Stdio},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::Unavailable;

/// How long a role may take to end by itself, before it is killed.
const EXIT_TIMEOUT: Duration = Duration::from_secs(2);

/// A running role. Dropping it ends the process.
pub(crate) struct Role {
    /// Flags that a server wants its client to be given, such as its certificate.
    pub(super) client_flags: String,
    child: Child,
    output: BufReader<ChildStdout>,
}

impl Role {
    /// Starts the role, and waits until it says that it is ready.
    pub(crate) fn start(command: &mut Command) -> Result<Self> {
        let spawned = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
        let mut child =
            spawned.with_context(|| format!("cannot start {:?}", command.get_program()))?;
        let output = BufReader::new(child.stdout.take().context("no pipe")?);
        let mut role = Self { client_flags: String::new(), child, output };

        let ready: Value = role.read()?;
        if let Some(reason) = ready["unavailable"].as_str() {
            bail!(Unavailable(reason.into()));
        }
        role.client_flags = ready["client_flags"].as_str().unwrap_or_default().into();
        Ok(role)
    }

    /// The ID of the role's process, or of its prefix on a real host.
    pub(crate) fn id(&self) -> u32 {
        self.child.id()
    }

    /// Tells the role to take its next step.
    pub(crate) fn go(&mut self) -> Result<()> {
        Ok(self.child.stdin.as_mut().context("no pipe")?.write_all(b"\n")?)
    }

    /// Waits for the role's next line.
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
        let deadline = Instant::now() + EXIT_TIMEOUT;
        while matches!(self.child.try_wait(), Ok(None)) && Instant::now() < deadline {
            thread::sleep(Duration::from_millis(5));
        }
        _ = self.child.kill();
        _ = self.child.wait();
    }
}

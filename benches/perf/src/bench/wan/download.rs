//! One download through a relay, timed and checked as it arrives.

use std::{
    io::Read,
    net::SocketAddr,
    os::unix::fs::symlink,
    process::{ChildStdout, Command, Stdio},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use qxdp_lab::{Host, Path, PathCounts, Relay, ngtcp2};
use rustix::event::{PollFd, PollFlags, poll};

use crate::{
    sys::enlarge_pipe,
    testbed::{TARGET, qxdp},
};

/// A download that takes longer is cut off.
pub(super) const TIME_LIMIT: Duration = Duration::from_secs(12);

/// A file that the servers have.
pub(super) struct File {
    pub(super) name: &'static str,
    pub(super) contents: Vec<u8>,
}

pub(super) struct Fetch {
    /// From the client's first datagram to the last byte, or to the time limit.
    pub(super) time: Duration,
    pub(super) bytes: usize,
    pub(super) to_client: PathCounts,
}

/// Runs `client`, which is `gtlsclient` or `qxdp get`, with a new connection and a new relay.
pub(super) fn fetch(host: &Host, client: &str, file: &File, path: Path) -> Result<Fetch> {
    let relay = host.within(|| Relay::over(TARGET, path))?;
    // gtlsclient can only save to a folder, so the file's name there leads to its output.
    let folder = tempfile::tempdir()?;
    symlink("/proc/self/fd/1", folder.path().join(file.name))?;
    let mut child = command(host, client, relay.address, file.name)?
        .current_dir(folder.path())
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .with_context(|| format!("cannot start {client}"))?;
    let received = child.stdout.as_mut().context("no pipe").and_then(|pipe| receive(pipe, file));
    let ended = Instant::now();
    let to_client = relay.to_client();
    _ = child.kill();
    let output = child.wait_with_output()?;
    let bytes = received.with_context(|| {
        format!("{client} failed: {}", String::from_utf8_lossy(&output.stderr).trim())
    })?;
    let started = relay.first_datagram().filter(|_| bytes > 0);
    let started = started.with_context(|| format!("{client} got nothing in {TIME_LIMIT:?}"))?;
    Ok(Fetch { time: ended - started, bytes, to_client })
}

fn command(host: &Host, client: &str, relay: SocketAddr, name: &str) -> Result<Command> {
    let mut command;
    if client == "gtlsclient" {
        command = host.command(client);
        command.args(ngtcp2::QUIET_CLIENT_FLAGS.split(' ')).arg("--download=.");
        command.args([relay.ip().to_string(), relay.port().to_string()]);
    } else {
        command = host.command(qxdp()?);
        command.args(["get", "-k"]);
    }
    command.arg(format!("https://{relay}/{name}"));
    Ok(command)
}

/// Returns how much of the file came within the time limit. gtlsclient exits with 0 whatever
/// happens, so only the bytes can tell of a failure.
fn receive(pipe: &mut ChildStdout, file: &File) -> Result<usize> {
    // A client writes megabytes at once when a gap is filled, and drops packets while it waits.
    enlarge_pipe(&*pipe, 16 << 20);
    let mut buffer = vec![0; 128 << 10];
    let mut rest = &file.contents[..];
    let deadline = Instant::now() + TIME_LIMIT;
    while !rest.is_empty()
        && let Some(left) = deadline.checked_duration_since(Instant::now())
        && poll(&mut [PollFd::new(&*pipe, PollFlags::IN)], Some(&left.try_into()?))? > 0
    {
        let len = pipe.read(&mut buffer)?;
        ensure!(len > 0, "{} bytes never came", rest.len());
        rest = rest.strip_prefix(&buffer[..len]).context("the bytes are not the file's")?;
        // Waking for every packet would waste CPU, and only the end needs an exact time.
        if len < buffer.len() && rest.len() > buffer.len() {
            thread::sleep(Duration::from_millis(2));
        }
    }
    Ok(file.contents.len() - rest.len())
}

//! A client that downloads through a relay, and whose bytes are checked as they arrive.

use std::{
    fs::File,
    io::Read,
    net::SocketAddr,
    os::unix::fs::symlink,
    process::{Child, Command, Stdio},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use qxdp_lab::{Host, ngtcp2};
use rustix::event::{PollFd, PollFlags, poll};
use tempfile::TempDir;

use super::matrix::{Client, file_name};
use crate::{
    site::Site,
    sys::{enlarge_pipe, enlarge_receive_buffers},
    testbed::qxdp,
};

/// A client writes megabytes at once when a gap is filled, and drops packets while it waits.
const PIPE_BYTES: i32 = 16 << 20;
/// gtlsclient keeps the kernel's default, which a fast path overflows in 3 ms. Other clients ask
/// for megabytes, and a drop there would be a loss that the path does not have.
const RECEIVE_BUFFER_BYTES: usize = 8 << 20;
const READ_BYTES: usize = 256 << 10;
/// Waking for every packet would waste CPU, and only the end needs an exact time.
const PAUSE: Duration = Duration::from_millis(5);

/// A running client. Dropping it ends the process.
pub(super) struct Download {
    client: Client,
    child: Child,
    /// The file that the server has. A copy in memory would slow each fork of a client, and a fork
    /// holds up the relays' threads.
    original: File,
    size: usize,
    /// How many bytes have come.
    pub(super) received: usize,
    /// What the client said, if it ended in the middle of the file.
    pub(super) last_words: Option<String>,
    buffer: Vec<u8>,
    expected: Vec<u8>,
    _folder: TempDir,
}

impl Download {
    /// Starts `client`, which asks for the site's file of `size` bytes.
    pub(super) fn start(
        host: &Host,
        client: Client,
        relay: SocketAddr,
        site: &Site,
        size: usize,
    ) -> Result<Self> {
        let name = file_name(size);
        let original = File::open(site.www().join(&name))?;
        // gtlsclient can only save to a folder, so the file's name there leads to its output.
        let folder = tempfile::tempdir()?;
        symlink("/proc/self/fd/1", folder.path().join(&name))?;
        let child = command(host, client, relay)?
            .arg(format!("https://{relay}/{name}"))
            .current_dir(folder.path())
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .with_context(|| format!("cannot start {client}"))?;
        if let Some(pipe) = &child.stdout {
            enlarge_pipe(pipe, PIPE_BYTES);
        }
        Ok(Self {
            client,
            child,
            original,
            size,
            received: 0,
            last_words: None,
            buffer: vec![0; READ_BYTES],
            expected: vec![0; READ_BYTES],
            _folder: folder,
        })
    }

    /// Reads until the file is whole, the deadline has passed, or the client has given up.
    ///
    /// gtlsclient exits with 0 whatever happens, so only the bytes can tell of a failure.
    pub(super) fn read_until(&mut self, deadline: Instant) -> Result<()> {
        let process = self.child.id();
        let pipe = self.child.stdout.as_mut().context("no pipe")?;
        while self.received < self.size
            && let Some(left) = deadline.checked_duration_since(Instant::now())
            && poll(&mut [PollFd::new(&*pipe, PollFlags::IN)], Some(&left.try_into()?))? > 0
        {
            let len = pipe.read(&mut self.buffer)?;
            if len == 0 {
                return self.take_last_words();
            }
            let expected = &mut self.expected[..len];
            self.original.read_exact(expected).context("more bytes came than the file has")?;
            ensure!(*expected == self.buffer[..len], "the bytes are not the file's");
            // The first bytes show that the client has made its socket.
            if self.received == 0 && self.client == Client::Gtlsclient {
                // This fails if the client has already ended, and then nothing was dropped. Any
                // other failure shows in the report, as drops.
                _ = enlarge_receive_buffers(process, RECEIVE_BUFFER_BYTES);
            }
            self.received += len;
            if len < READ_BYTES && self.size - self.received > READ_BYTES {
                thread::sleep(PAUSE);
            }
        }
        Ok(())
    }

    pub(super) fn is_whole(&self) -> bool {
        self.received == self.size
    }

    /// A client may give up on a server that loses too much, which is a result. A client that ends
    /// before its first byte shows a fault in the set-up.
    fn take_last_words(&mut self) -> Result<()> {
        _ = self.child.kill();
        let mut errors = String::new();
        self.child.stderr.as_mut().context("no pipe")?.read_to_string(&mut errors)?;
        ensure!(self.received > 0, "{} failed: {}", self.client, errors.trim());
        self.last_words = Some(errors.trim().into());
        Ok(())
    }
}

impl Drop for Download {
    fn drop(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
    }
}

fn command(host: &Host, client: Client, relay: SocketAddr) -> Result<Command> {
    let mut command;
    match client {
        Client::Gtlsclient => {
            command = host.command("gtlsclient");
            command.args(ngtcp2::QUIET_CLIENT_FLAGS.split(' ')).arg("--download=.");
            command.args([relay.ip().to_string(), relay.port().to_string()]);
        }
        Client::Qxdp => {
            command = host.command(qxdp()?);
            command.args(["get", "-k"]);
        }
    }
    Ok(command)
}

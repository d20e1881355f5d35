//! A child process that is watched, and never outlives its handle.

use std::{
    fs,
    io::Read,
    process::{Child, Command, Stdio},
    sync::{Arc, Mutex},
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use rustix::process::{Pid, Signal, kill_process};

/// A running child, with its output collected. Dropping it kills it.
#[derive(Debug)]
pub struct Process {
    child: Child,
    stdout: Capture,
    stderr: Capture,
    peak_resident: u64,
}

/// What a process left behind.
#[derive(Debug)]
pub struct Finished {
    /// `None` if a signal ended it.
    pub code: Option<i32>,
    /// Its standard output.
    pub stdout: String,
    /// Its standard error.
    pub stderr: String,
    /// The most bytes that it had resident, as last seen before it ended.
    pub peak_resident: u64,
}

impl Process {
    /// Starts `command`.
    #[track_caller]
    pub fn spawn(command: &mut Command) -> Self {
        let spawned =
            command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn();
        let mut child = spawned.unwrap_or_else(|error| {
            panic!(
                "cannot start {:?} ({error}): `cargo xtask test` installs what tests need",
                command.get_program()
            )
        });
        Self {
            stdout: Capture::new(child.stdout.take().expect("piped")),
            stderr: Capture::new(child.stderr.take().expect("piped")),
            child,
            peak_resident: 0,
        }
    }

    /// Runs `command` to its end.
    #[track_caller]
    pub fn run(command: &mut Command) -> Finished {
        Self::spawn(command).finish()
    }

    /// The process id.
    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// Both outputs so far.
    pub fn output(&self) -> String {
        self.stdout.text() + &self.stderr.text()
    }

    /// Waits for a whole line that contains `text`, and returns it.
    #[track_caller]
    pub fn wait_for(&mut self, text: &str) -> String {
        let deadline = Instant::now() + Duration::from_secs(60);
        loop {
            let running = self.is_running();
            let output = self.output();
            if let Some(line) = output
                .split_inclusive('\n')
                .find(|line| line.contains(text) && line.ends_with('\n'))
            {
                return line.trim_end().into();
            }
            assert!(running && Instant::now() < deadline, "{text:?} never came:\n{output}");
            thread::sleep(Duration::from_millis(5));
        }
    }

    /// Whether the process has yet to end.
    pub fn is_running(&mut self) -> bool {
        matches!(self.child.try_wait(), Ok(None))
    }

    /// Sends a signal, named as for `kill`.
    pub fn signal(&mut self, name: &str) {
        let signal = match name {
            "HUP" => Signal::HUP,
            "INT" => Signal::INT,
            "TERM" => Signal::TERM,
            "KILL" => Signal::KILL,
            "STOP" => Signal::STOP,
            "CONT" => Signal::CONT,
            _ => panic!("unknown signal {name}"),
        };
        // The id of a process that has been reaped may be another's by now.
        if self.is_running() {
            _ = kill_process(Pid::from_child(&self.child), signal);
        }
    }

    /// The most bytes that the process has had resident.
    pub fn peak_resident(&mut self) -> u64 {
        self.peak_resident = self.peak_resident.max(self.status_bytes("VmHWM:"));
        self.peak_resident
    }

    /// The bytes that the process has resident now.
    pub fn resident(&self) -> u64 {
        self.status_bytes("VmRSS:")
    }

    /// A size in the process's status file, or 0 once the process has ended.
    fn status_bytes(&self, label: &str) -> u64 {
        let status = fs::read_to_string(format!("/proc/{}/status", self.id())).unwrap_or_default();
        let field = status.lines().find_map(|line| line.strip_prefix(label));
        let kib = field.and_then(|field| field.split_whitespace().next()?.parse::<u64>().ok());
        kib.unwrap_or(0) * 1024
    }

    /// Waits up to five minutes for the end.
    #[track_caller]
    pub fn finish(mut self) -> Finished {
        let deadline = Instant::now() + Duration::from_secs(300);
        while self.is_running() {
            assert!(Instant::now() < deadline, "the process hangs:\n{}", self.output());
            self.peak_resident();
            thread::sleep(Duration::from_millis(5));
        }
        Finished {
            code: self.child.wait().ok().and_then(|status| status.code()),
            stdout: self.stdout.finish(),
            stderr: self.stderr.finish(),
            peak_resident: self.peak_resident,
        }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
        if thread::panicking() {
            eprintln!("--- output of process {}:\n{}", self.id(), self.output());
        }
    }
}

impl Finished {
    /// Asserts an exit code of 0.
    #[track_caller]
    pub fn success(self) -> Self {
        assert_eq!(self.code, Some(0), "{}{}", self.stdout, self.stderr);
        self
    }
}

#[derive(Debug)]
struct Capture {
    bytes: Arc<Mutex<Vec<u8>>>,
    reader: JoinHandle<()>,
}

impl Capture {
    fn new(mut pipe: impl Read + Send + 'static) -> Self {
        let bytes = Arc::<Mutex<Vec<u8>>>::default();
        let sink = bytes.clone();
        let reader = thread::spawn(move || {
            let mut buffer = [0; 4096];
            while let Ok(len @ 1..) = pipe.read(&mut buffer) {
                sink.lock().expect("never poisoned").extend(&buffer[..len]);
            }
        });
        Self { bytes, reader }
    }

    fn text(&self) -> String {
        String::from_utf8_lossy(&self.bytes.lock().expect("never poisoned")).into_owned()
    }

    /// A grandchild may hold the pipe open, so this waits only briefly for its end.
    fn finish(&self) -> String {
        let deadline = Instant::now() + Duration::from_secs(2);
        while !self.reader.is_finished() && Instant::now() < deadline {
            thread::sleep(Duration::from_millis(1));
        }
        self.text()
    }
}

//! Runs one contestant through one case, checks that it did the work, and counts.

use std::{
    fs,
    net::{SocketAddr, UdpSocket},
    process::Command,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use qxdp_lab::{Finished, Process, ngtcp2, same_contents};
use serde_json::Value;

use super::{
    Options,
    cases::{Case, Contestant, name},
    echo,
    guest::{Guest, INSIDE, OUTSIDE, Traffic},
};
use crate::{
    counters::{Counters, ModeChoice, Shares},
    role::viewers::Viewing,
    site::Site,
    testbed::Role,
};

pub(super) const FILE_MIB: u64 = 32;
pub(super) const SMALL_FILE_BYTES: u64 = 1024;

const ZERO_COPY: &str = "--interface nic --xdp-mode zero-copy";
const IDENTITY: &str = "--cert cert.pem --key key.pem";
const GET: &str = "get --insecure --json --connect-timeout 60";
const SMALL_REQUESTS: u64 = 5000;
const ECHOES: u64 = 50_000;
/// Where a `qxdp serve` in the mode `auto` offers its counters, which tell a train from a fallback.
const METRICS: SocketAddr = SocketAddr::new(INSIDE.ip(), 9100);

/// The instructions that some work took.
pub(super) struct Count {
    instructions: u64,
    /// How much work, in the case's unit.
    work: u64,
    /// What else the case has measured, by name.
    pub(super) figures: Vec<(&'static str, f64)>,
    pub(super) shares: Option<Shares>,
}

impl Count {
    pub(super) fn new(instructions: u64, work: u64) -> Self {
        Self { instructions, work, figures: Vec::new(), shares: None }
    }

    pub(super) fn instructions_per_unit(&self) -> f64 {
        self.instructions as f64 / self.work as f64
    }
}

pub(super) struct Trial<'a> {
    pub(super) guest: &'a mut Guest,
    pub(super) site: &'a Site,
    pub(super) case: Case,
    pub(super) contestant: Contestant,
    pub(super) options: &'a Options,
}

impl Trial<'_> {
    pub(super) fn run(mut self) -> Result<Count> {
        self.guest.connect(self.case.nic(), self.case.has_segmenting_nic())?;
        let before = self.guest.traffic()?;
        let mut count = match self.case {
            Case::Receive => self.receive(),
            Case::Requests => self.with_server(Self::requests),
            Case::SmallFile => self.with_server(Self::small_file),
            Case::Udp => self.with_server(Self::echoes),
            Case::Viewers => self.with_server(Self::viewers),
            Case::Waits => self.with_server(Self::waits),
            _ => self.with_server(Self::download),
        }?;
        if self.mode() == Some(ModeChoice::Named) {
            let traffic = self.guest.traffic()?.since(before);
            traffic.check_took_xdp()?;
            count.shares = Some(traffic.shares());
        }
        Ok(count)
    }

    fn mode(&self) -> Option<ModeChoice> {
        self.contestant.mode(self.case)
    }

    fn with_server(&mut self, work: fn(&mut Self) -> Result<Count>) -> Result<Count> {
        let (ready, command) = self.server();
        self.guest.run(&format!("start_server '{ready}' {command} && age_files"))?;
        let mut count = work(self)?;
        if self.mode() == Some(ModeChoice::Auto) {
            let counters = self.guest.outside.within(|| Counters::scrape(METRICS))?;
            counters.check(ModeChoice::Auto)?;
            count.shares = counters.shares();
        }
        if self.mode().is_some() {
            // The guest's kernel says which mode the socket is in.
            let sockets = self.guest.run("inside ss --xdp --all --extended")?;
            ensure!(sockets.contains("zc:1"), "the run is void: no zero-copy socket in\n{sockets}");
        }
        self.guest.run("stop_server")?;
        Ok(count)
    }

    /// What the server prints once it is ready, and its command.
    fn server(&self) -> (&'static str, String) {
        let role = |role: &str, flags: &str| {
            let stack = if self.mode().is_some() { "xdp".into() } else { name(self.contestant) };
            ("client_flags", format!("qxdp-perf {role} --listen {INSIDE} --stack {stack} {flags}"))
        };
        let serve = |flags: &str| {
            let flags = format!("--listen {INSIDE} {IDENTITY} --synthetic {flags}");
            ("listening on", format!("qxdp serve www {flags}"))
        };
        let auto = format!("--interface nic --metrics {METRICS}");
        match (self.contestant, self.case) {
            (Contestant::IrqSuspend, _) => role("reflect", &format!("{ZERO_COPY} --irq-suspend")),
            (Contestant::Adaptive, _) => role("reflect", ZERO_COPY),
            (Contestant::Block | Contestant::Deferred, Case::Waits)
            | (Contestant::XdpOnly, Case::Udp) => {
                role("reflect", &format!("{ZERO_COPY} --spin-time 0"))
            }
            (_, Case::Udp) => role("reflect", ""),
            (Contestant::Xdp, _) => serve(&auto),
            (Contestant::Block, _) => serve(&format!("{auto} --wait block")),
            (Contestant::XdpOnly, _) => serve(&format!("{ZERO_COPY} --wait block")),
            (Contestant::Fallback, _) => serve("--wait block"),
            (Contestant::Gtlsserver, _) => {
                let flags = format!("{} -d www {}", ngtcp2::SERVER_FLAGS, ngtcp2_address());
                ("document root", format!("gtlsserver {flags} key.pem cert.pem"))
            }
            (_, Case::Memory | Case::Requests) => role("server", ""),
            (_, Case::Viewers) => role("server", "--folder www"),
            // The role writes a file with the same contents as the disk's.
            _ => role("server", &format!("--file-mib {FILE_MIB}")),
        }
    }

    /// The first download fills the page cache, and the second is counted.
    fn download(&mut self) -> Result<Count> {
        let copies = tempfile::tempdir()?;
        let copy = copies.path().join("file");
        let mut client = match self.case {
            Case::Gtlsclient => self.gtlsclient(ngtcp2::QUIET_CLIENT_FLAGS, "file"),
            Case::Memory => {
                self.outside("qxdp", &format!("{GET} https://{INSIDE}/synthetic/{FILE_MIB}M"))
            }
            _ => self.outside("qxdp", &format!("{GET} https://{INSIDE}/file")),
        };
        match self.case {
            Case::Gtlsclient => client.arg("--download").arg(copies.path()),
            _ => client.arg("--output").arg(&copy),
        };
        finish(&mut client)?;
        fs::remove_file(&copy)?;
        let (instructions, _) = self.count(|_| finish(&mut client))?;
        let is_whole = match self.case {
            Case::Memory => fs::metadata(&copy)?.len() == FILE_MIB << 20,
            _ => same_contents(&copy, &self.site.www().join("file"))?,
        };
        ensure!(is_whole, "the run is void: the download differs from what was served");
        Ok(Count::new(instructions, FILE_MIB << 10))
    }

    /// The guest is the client. A short download is subtracted, to take out starting and attaching.
    fn receive(&mut self) -> Result<Count> {
        const SHORT_MIB: u64 = 4;
        let address = format!("{OUTSIDE}:{}", INSIDE.port());
        let line = format!("serve www --listen {address} {IDENTITY} --synthetic");
        let mut server = Process::spawn(&mut self.outside("qxdp", &line));
        await_output(&mut server, |output| output.contains("listening on"))?;

        let is_ours = self.mode().is_some();
        let mut fetch = |mib: u64| {
            let path = format!("/synthetic/{mib}M");
            let command = if is_ours {
                format!("qxdp {GET} {ZERO_COPY} --wait block https://{address}{path}")
            } else {
                format!(
                    "qxdp-perf client --stack kernel --once --milliseconds 300000 \
                     --target {address} --path {path}"
                )
            };
            self.guest.run("await_carrier")?;
            let (instructions, output) =
                self.count(|guest| guest.run(&format!("inside {command}")))?;
            let report = last_report(&output)?;
            let bytes = if is_ours { &report["bytes"] } else { &report["bytes"][0] };
            ensure!(*bytes == mib << 20, "the run is void: {bytes} bytes came, and not {mib} MiB");
            ensure!(!is_ours || report["datapath"] == "zero-copy", "the run is void: no zero-copy");
            Ok(instructions)
        };
        // The first download only brings the program into the page cache.
        fetch(1)?;
        let short = fetch(SHORT_MIB)?;
        let long = fetch(SHORT_MIB + FILE_MIB)?;
        let instructions =
            long.checked_sub(short).context("the run is void: the counts are noise")?;
        Ok(Count::new(instructions, FILE_MIB << 10))
    }

    /// The client prints a line when it is ready, one when it has warmed up, and then its report.
    fn requests(&mut self) -> Result<Count> {
        let line = format!(
            "client --stack kernel --target {INSIDE} --path /synthetic/1K --connections 50 \
             --warm-up 2000 --milliseconds 8000"
        );
        let mut client = Process::spawn(&mut self.outside("qxdp-perf", &line));
        await_output(&mut client, |output| output.matches("{}\n").count() == 2)?;
        let (instructions, ()) =
            self.count(|_| await_output(&mut client, |output| output.contains("\"requests\"")))?;
        let requests = last_report(&client.finish().stdout)?["requests"].as_u64();
        let work = requests.filter(|&requests| requests > 0).context("no request was answered")?;
        Ok(Count::new(instructions, work))
    }

    /// The requests that warm the server up are logged, and each response is checked.
    fn small_file(&mut self) -> Result<Count> {
        const LOGGED: u64 = 1000;
        let copies = tempfile::tempdir()?;
        let mut client =
            self.gtlsclient(&format!("{} -n {LOGGED}", ngtcp2::LOGGING_CLIENT_FLAGS), "small");
        let log = finish(client.arg("--download").arg(copies.path()))?.stderr;
        ngtcp2::check_responses(&log, LOGGED, SMALL_FILE_BYTES)?;
        ensure!(
            same_contents(&copies.path().join("small"), &self.site.www().join("small"))?,
            "the run is void: the download differs from what was served"
        );

        let flags = format!("{} -n {SMALL_REQUESTS}", ngtcp2::QUIET_CLIENT_FLAGS);
        let mut client = self.gtlsclient(&flags, "small");
        let before = self.guest.traffic()?;
        let (instructions, client) = self.count(|_| finish(&mut client))?;
        let Traffic { sent_bytes, sent_packets, .. } = self.guest.traffic()?.since(before);
        ngtcp2::check_quiet_run(
            &client.stderr,
            sent_bytes,
            sent_packets,
            SMALL_REQUESTS * SMALL_FILE_BYTES,
        )?;
        Ok(Count::new(instructions, SMALL_REQUESTS))
    }

    fn viewers(&mut self) -> Result<Count> {
        // The viewers start together, so what they will read must be in the page cache by then.
        self.guest.run("cat /host/run/disk/www/file > /dev/null")?;
        let line = format!(
            "viewers --target {INSIDE} --file www/file --viewers {} --warm-up 3000 \
             --milliseconds {}",
            self.options.viewers,
            3 * self.options.milliseconds
        );
        let mut viewers = Role::start(&mut self.outside("qxdp-perf", &line))?;
        viewers.go()?;
        viewers.read::<Value>()?;
        let (instructions, viewing) = self.count(|_| viewers.read::<Viewing>())?;
        viewing.check_paths_were_full().context("the emulator is too slow for so many viewers")?;
        let figures = vec![
            ("use_of_paths", viewing.mean_use()),
            ("packets_per_ack", viewing.received_packets as f64 / viewing.sent_packets as f64),
        ];
        Ok(Count { figures, ..Count::new(instructions, viewing.total_bytes() >> 10) })
    }

    fn echoes(&mut self) -> Result<Count> {
        let socket = self.warm_socket()?;
        let (instructions, ()) = self.count(|_| echo::exchange(&socket, ECHOES))?;
        Ok(Count::new(instructions, ECHOES))
    }

    /// Echoes under load, then one at a time, and then none.
    fn waits(&mut self) -> Result<Count> {
        if matches!(self.contestant, Contestant::IrqSuspend | Contestant::Deferred) {
            // The settings that `qxdp doctor` prints. The socket looks for them once a second.
            self.guest.run("inside qxdp-perf napi nic 10 20000 20000000 && sleep 3")?;
        }
        let socket = self.warm_socket()?;
        let before = self.guest.interrupts()?;
        let (instructions, ()) = self.count(|_| echo::exchange(&socket, ECHOES))?;
        let after = self.guest.interrupts()?;
        let [receive, transmit, timer] = [0, 1, 2].map(|kind| (after[kind] - before[kind]) as f64);
        let (lone_instructions, lone) = self.count(|_| echo::lone_round_trips(&socket))?;
        let lone_ms = |percent: usize| 1e3 * lone[lone.len() * percent / 100].as_secs_f64();
        let (idle, ()) = self.count(|_| {
            thread::sleep(Duration::from_secs(2));
            Ok(())
        })?;
        self.guest.run("inside qxdp-perf napi nic 0 0 0")?;
        let figures = vec![
            ("packets_per_receive_interrupt", ECHOES as f64 / receive.max(1.0)),
            ("packets_per_nic_interrupt", ECHOES as f64 / (receive + transmit)),
            ("timer_interrupts", timer),
            ("lone_instructions", lone_instructions as f64 / lone.len() as f64),
            ("lone_median_ms", lone_ms(50)),
            ("lone_p99_ms", lone_ms(99)),
            ("idle_instructions_per_second", idle as f64 / 2.0),
        ];
        Ok(Count { figures, ..Count::new(instructions, ECHOES) })
    }

    fn warm_socket(&self) -> Result<UdpSocket> {
        let socket = self.guest.outside.within(|| UdpSocket::bind((OUTSIDE, 0)))?;
        socket.connect(INSIDE)?;
        echo::exchange(&socket, ECHOES / 10)?;
        Ok(socket)
    }

    /// Returns the guest's instructions during `work`, and the result of the work.
    fn count<T>(&mut self, work: impl FnOnce(&mut Guest) -> Result<T>) -> Result<(u64, T)> {
        let before = self.guest.instructions()?;
        let outcome = work(self.guest)?;
        Ok((self.guest.instructions()? - before, outcome))
    }

    /// One of the site's programs, at the other end of the cable.
    fn outside(&self, program: &str, arguments: &str) -> Command {
        let mut command = self.guest.outside.command(self.site.folder().join(program));
        command.args(arguments.split(' ')).current_dir(self.site.folder());
        command
    }

    fn gtlsclient(&self, flags: &str, file: &str) -> Command {
        let address = ngtcp2_address();
        let line = format!("{flags} --handshake-timeout=60s {address} https://{INSIDE}/{file}");
        let mut command = self.guest.outside.command("gtlsclient");
        command.args(line.split(' '));
        command
    }
}

/// The server's address, as ngtcp2's programs take it.
fn ngtcp2_address() -> String {
    format!("{} {}", INSIDE.ip(), INSIDE.port())
}

fn finish(client: &mut Command) -> Result<Finished> {
    let finished = Process::run(client);
    ensure!(finished.code == Some(0), "the client failed: {}", finished.stderr.trim());
    Ok(finished)
}

fn await_output(process: &mut Process, is_there: impl Fn(&str) -> bool) -> Result<()> {
    let mut deadline = Instant::now() + Duration::from_secs(120);
    while !is_there(&process.output()) {
        if !process.is_running() {
            // The last output of a process may be read just after its end.
            deadline = deadline.min(Instant::now() + Duration::from_secs(1));
        }
        ensure!(Instant::now() < deadline, "a program failed or hung: {}", process.output().trim());
        thread::sleep(Duration::from_millis(2));
    }
    Ok(())
}

fn last_report(output: &str) -> Result<Value> {
    let report = output.lines().rev().find_map(|line| serde_json::from_str(line).ok());
    report.with_context(|| format!("the client gave no report: {output}"))
}

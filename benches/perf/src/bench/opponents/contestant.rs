//! One server on a link of its own, and its runs.

use std::{
    fs,
    process::Command,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, anyhow, ensure};
use qxdp_lab::{Host, Process, same_contents};

use super::{file_name, h2load::Load, programs};
use crate::{
    bench::{
        costs::Cost,
        options::Options,
        servers::{Server, counters},
    },
    counters::{Counters, ModeChoice, Shares},
    role::process::pin,
    site::Site,
    sys::cpu_seconds_of_process,
    testbed::{End, Link, NapiThreads, TARGET, Testbed},
};

/// A server's CPU time counts for this long after its client has ended, to take in the closing.
const CLOSING_TIME: Duration = Duration::from_millis(100);

pub(super) struct Contestant<'a> {
    server: Server,
    load: Load,
    site: &'a Site,
    /// Whether `qxdp serve` has `--metrics`.
    is_metered: bool,
    /// The shares of an earlier run that had `--metrics`, for a server without.
    audited_shares: Option<Shares>,
    process: Process,
    napi: NapiThreads,
    testbed: Testbed<'a>,
}

impl<'a> Contestant<'a> {
    /// Starts the server, and checks every byte of every file that the load asks for.
    pub(super) fn start(
        options: &'a Options,
        site: &'a Site,
        server: Server,
        link: Link,
        load: Load,
    ) -> Result<Self> {
        let start = |is_metered| {
            let testbed = options.testbed(link)?;
            let host = &testbed.lab()?.server;
            let core = Some(testbed.cores[End::Server as usize]);
            let process = if is_metered {
                server.spawn_metered(host, core, site)?
            } else {
                server.spawn(host, core, site)?
            };
            let napi = testbed.pin_interrupts()?.context("the link has NAPI threads")?;
            let audited_shares = None;
            let contestant =
                Self { server, load, site, is_metered, audited_shares, process, napi, testbed };
            contestant.check_files()?;
            anyhow::Ok(contestant)
        };
        // Only `--metrics` tells a train from a fallback, and it costs time for each response. So
        // where responses are small, a run that is not timed gives the shares.
        if server.is_ours() && load.file_bytes == super::SMALL_FILE_BYTES {
            let audited_shares = start(true)?.measure()?.shares;
            return Ok(Self { audited_shares, ..start(false)? });
        }
        start(server.is_ours())
    }

    /// The cost is in seconds for a request, and the rate in requests a second.
    pub(super) fn measure(&self) -> Result<Cost> {
        let counters_before = self.counters()?;
        let traffic_before = self.traffic()?;
        // The measurement pins its thread for good, so it gets a new one.
        let timed = thread::scope(|scope| scope.spawn(|| self.time_load()).join());
        let cost = timed.map_err(|_| anyhow!("h2load hung or did not start"))??;

        let counters = self.counters()?.since(&counters_before);
        if let Some(mode) = self.server.mode() {
            if self.is_metered {
                counters.check(mode)?;
            } else {
                self.traffic()?.check_since(&traffic_before, mode)?;
            }
        }
        Ok(Cost { shares: counters.shares().or(self.audited_shares), ..cost })
    }

    fn time_load(&self) -> Result<Cost> {
        // Watching the client takes CPU time, which must stay off the server's core.
        pin(&[self.testbed.cores[End::Client as usize] as u16])?;
        let urls =
            (0..self.load.files).map(|file| format!("https://{TARGET}/{}\n", file_name(file)));
        fs::write(self.site.folder().join("urls"), urls.collect::<String>())?;
        let mut h2load = self.client("bin/h2load", &format!("{} -i urls", self.load.flags()))?;

        let cpu_before = self.cpu_seconds()?;
        let started = Instant::now();
        for _ in 0..self.load.waves {
            let wave = Process::run(&mut h2load);
            self.load.check(&(wave.stdout + &wave.stderr))?;
        }
        let seconds = started.elapsed().as_secs_f64();
        thread::sleep(CLOSING_TIME);
        let cpu_seconds = self.cpu_seconds()? - cpu_before;

        let requests = (self.load.waves * self.load.requests) as f64;
        Ok(Cost {
            cpu: cpu_seconds / requests,
            core_share: cpu_seconds / seconds,
            rate: requests / seconds,
            shares: None,
        })
    }

    /// h2load discards the bodies, so curl fetches each file once. That also warms the server up.
    fn check_files(&self) -> Result<()> {
        let copies = tempfile::tempdir()?;
        let mut curl = self.client(
            "bin/curl",
            &format!(
                "--disable --silent --show-error --fail --noproxy * --max-time 60 --http3-only \
                 --cacert cert.pem --remote-name https://{TARGET}/[0000-{:04}].bin --output-dir",
                self.load.files - 1
            ),
        )?;
        let errors = Process::run(curl.arg(copies.path())).stderr;
        for name in (0..self.load.files).map(file_name) {
            let is_whole = same_contents(&copies.path().join(&name), &self.site.www().join(&name));
            ensure!(
                is_whole.unwrap_or(false),
                "the run is void: {name} did not arrive as it is on disk. {}",
                errors.lines().next().unwrap_or_default()
            );
        }
        Ok(())
    }

    /// One of the [`programs`] on the client's host and core, in the site's folder.
    fn client(&self, program: &str, arguments: &str) -> Result<Command> {
        let words = programs::command_words(program)?;
        let core = self.testbed.cores[End::Client as usize];
        let mut command = self.testbed.lab()?.client.pinned_command(core, &words[0]);
        command.args(&words[1..]).args(arguments.split(' ')).current_dir(self.site.folder());
        Ok(command)
    }

    fn host(&self) -> Result<&Host> {
        Ok(&self.testbed.lab()?.server)
    }

    fn cpu_seconds(&self) -> Result<f64> {
        let process = cpu_seconds_of_process(self.process.id()).context("the server has ended")?;
        Ok(process + self.napi.cpu_seconds()[End::Server as usize])
    }

    fn counters(&self) -> Result<Counters> {
        if self.is_metered { counters(self.host()?) } else { Ok(Counters::default()) }
    }

    fn traffic(&self) -> Result<Traffic> {
        let host = self.host()?;
        Ok(Traffic {
            sent_packets: host.device_counter("eth0", "tx_packets")?,
            kernel_receives: host.udp_counter("InDatagrams")?,
            kernel_sends: host.udp_counter("OutDatagrams")?,
        })
    }
}

/// What the kernel of the server's host has counted. AF_XDP adds only to the packets.
struct Traffic {
    sent_packets: u64,
    kernel_receives: u64,
    kernel_sends: u64,
}

impl Traffic {
    /// Under `auto` a send through the kernel may be a train, so only receiving can be judged.
    fn check_since(&self, start: &Self, mode: ModeChoice) -> Result<()> {
        let packets = self.sent_packets - start.sent_packets;
        let mut by_kernel = self.kernel_receives - start.kernel_receives;
        if mode == ModeChoice::Named {
            by_kernel += self.kernel_sends - start.kernel_sends;
        }
        ensure!(
            100 * by_kernel <= packets,
            "the run is void: {by_kernel} packets fell back to the kernel, while {packets} were sent"
        );
        Ok(())
    }
}

//! One server of `wan`, in a pair of namespaces of its own.

use std::{
    fs,
    path::Path,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use qxdp_lab::{Host, Lab, Process};

use crate::testbed::{TARGET, Unavailable, qxdp};

pub(super) struct Server {
    process: Process,
    lab: Lab,
}

impl Server {
    /// Serves `www` in `folder`. `name` is `qxdp`, or `gtlsserver` with any flags.
    pub(super) fn start(name: &str, folder: &Path) -> Result<Self> {
        let lab = Lab::try_pair(1)?;
        lab.send_packets_singly()?;
        let (program, flags) = name.split_once(' ').unwrap_or((name, ""));
        let (mut command, arguments) = match program {
            // Spinning saves microseconds, and would take a core from the other servers.
            "qxdp" => (
                lab.server.command(qxdp()?),
                format!("serve www --listen {TARGET} -i eth0 --wait block --cert cert --key key"),
            ),
            _ => (
                lab.server.command(program),
                format!("{flags} -q -d www {} {} key cert", TARGET.ip(), TARGET.port()),
            ),
        };
        command.args(arguments.split_whitespace()).current_dir(folder);
        let mut process = Process::spawn(&mut command);
        let deadline = Instant::now() + Duration::from_secs(10);
        loop {
            let listens = match program {
                "qxdp" => process.output().contains("through AF_XDP"),
                _ => !lab.server.try_run("ss -Huln")?.is_empty(),
            };
            if listens {
                return Ok(Self { process, lab });
            }
            ensure!(
                process.is_running() && Instant::now() < deadline,
                Unavailable(format!("{name} did not start: {}", process.output()))
            );
            thread::sleep(Duration::from_millis(10));
        }
    }

    /// The host at the other end of the server's link.
    pub(super) fn neighbour(&self) -> &Host {
        &self.lab.client
    }

    /// The datagrams that it has sent and received without AF_XDP.
    pub(super) fn kernel_datagrams(&self) -> u64 {
        let (received, sent) = self.lab.server.kernel_udp_datagrams();
        received + sent
    }

    /// The CPU time of its threads, including those that have ended.
    pub(super) fn cpu_seconds(&self) -> Result<f64> {
        let stat = fs::read_to_string(format!("/proc/{}/stat", self.process.id()))?;
        // The user and system times are the 14th and 15th fields, in hundredths of a second.
        let ticks = stat.split(' ').skip(13).take(2).map(str::parse::<f64>);
        Ok(ticks.sum::<Result<f64, _>>()? / 100.0)
    }
}

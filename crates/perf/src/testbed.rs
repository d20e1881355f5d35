//! Two hosts, the link between them, and the roles that run on them.

use std::{
    io::{BufRead, BufReader, Write},
    process::{Child, ChildStdout, Stdio},
};

use anyhow::{Context, Result, ensure};
use qxdp_lab::{Host, Lab};
use rustix::thread::{CpuSet, sched_getaffinity};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::Value;

use crate::role::{client::Outcome, usage::Usage};

pub(crate) const TARGET: &str = "192.0.2.1:4433";

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Link {
    /// Two hosts and a cable: packets cross one by one, and each end pays for its own receiving.
    Wire,
    /// Two containers: a GSO batch crosses as one packet, and the sender's core receives it.
    Veth,
}

pub(crate) struct Testbed {
    pub(crate) lab: Lab,
    link: Link,
    /// The server's core and the client's.
    pub(crate) cores: [usize; 2],
}

/// One measurement, as both ends saw it.
#[derive(Clone, Serialize)]
pub(crate) struct Run {
    pub(crate) server: Usage,
    pub(crate) client: Outcome,
}

impl Run {
    pub(crate) fn bytes(&self) -> f64 {
        self.client.bytes.iter().sum::<u64>() as f64
    }

    pub(crate) fn goodput_mbps(&self) -> f64 {
        self.bytes() * 8.0 / 1e6 / self.client.usage.seconds
    }

    pub(crate) fn requests_per_second(&self) -> f64 {
        self.client.requests as f64 / self.client.usage.seconds
    }
}

impl Testbed {
    pub(crate) fn new(link: Link, queues: u32) -> Result<Self> {
        let allowed = sched_getaffinity(None)?;
        let mut cores = (0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core));
        let cores =
            cores.next().zip(cores.next_back()).context("benchmarks need two cores")?.into();
        let lab = Lab::try_pair(queues)?;
        if link == Link::Wire {
            for host in [&lab.server, &lab.client] {
                host.try_run("ethtool -K eth0 tx-udp-segmentation off tso off gro on")?;
            }
        }
        Ok(Self { lab, link, cores })
    }

    /// Starts both roles with these flags, calls `before` as the client starts, and measures.
    pub(crate) fn measure(
        &self,
        server: &str,
        client: &str,
        before: impl FnOnce() -> Result<()>,
    ) -> Result<Run> {
        // A later `--cores` adds to the list.
        let (mut server, ready) = Role::start(
            &self.lab.server,
            &format!("server --listen {TARGET} --cores {} {server}", self.cores[0]),
        )?;
        let certificate = ready["certificate"].as_str().unwrap_or_default();
        let (mut client, _) = Role::start(
            &self.lab.client,
            &format!("{} --certificate={certificate}", self.client_line(client)),
        )?;
        if self.link == Link::Wire {
            self.lab.server.pin_napi("eth0", self.cores[0])?;
            self.lab.client.pin_napi("eth0", self.cores[1])?;
        }
        before()?;
        client.go()?;
        client.read::<Value>()?;
        server.go()?;
        let client: Outcome = client.read()?;
        server.go()?;
        let run = Run { server: server.read()?, client };
        for end in [&run.server, &run.client.usage] {
            let share = end.xdp_share;
            ensure!(
                end.datapath == "kernel" || share >= 0.99,
                "the run is void: {:.1}% of packets took AF_XDP",
                100.0 * share
            );
        }
        Ok(run)
    }

    pub(crate) fn client_line(&self, flags: &str) -> String {
        format!("client --target {TARGET} --cores {} {flags}", self.cores[1])
    }
}

/// A running role. Dropping it ends it.
pub(crate) struct Role {
    child: Child,
    output: BufReader<ChildStdout>,
}

impl Role {
    /// Starts this program with `line`, and returns what it says once it is ready.
    pub(crate) fn start(host: &Host, line: &str) -> Result<(Self, Value)> {
        let mut command = host.command(std::env::current_exe()?);
        let mut child = command
            .args(line.split_whitespace())
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()?;
        let mut role =
            Self { output: BufReader::new(child.stdout.take().context("no pipe")?), child };
        let ready = role.read()?;
        Ok((role, ready))
    }

    pub(crate) fn go(&mut self) -> Result<()> {
        Ok(self.child.stdin.as_mut().context("no pipe")?.write_all(b"\n")?)
    }

    pub(crate) fn read<T: DeserializeOwned>(&mut self) -> Result<T> {
        let mut line = String::new();
        ensure!(self.output.read_line(&mut line)? > 0, "a role failed, for the reason above");
        Ok(serde_json::from_str(&line)?)
    }
}

impl Drop for Role {
    fn drop(&mut self) {
        // With its input closed, a role that has reported ends by itself and removes its files.
        drop(self.child.stdin.take());
        for _ in 0..100 {
            if !matches!(self.child.try_wait(), Ok(None)) {
                return;
            }
            std::thread::sleep(std::time::Duration::from_millis(5));
        }
        _ = self.child.kill();
        _ = self.child.wait();
    }
}

//! Two hosts, the link between them, and the roles that run on them.

mod hosts;
mod role;
mod run;

use std::{
    env, fs,
    net::{Ipv4Addr, SocketAddr},
    path::PathBuf,
};

use anyhow::{Context, Result, ensure};
use qxdp_lab::Lab;
use serde_json::Value;

use crate::{
    counters::ModeChoice,
    role::{outcome::Outcome, usage::Usage},
};
pub(crate) use hosts::Hosts;
pub(crate) use role::Role;
pub(crate) use run::Run;

/// The server's address in a lab.
pub(crate) const TARGET: SocketAddr = SocketAddr::new(qxdp_lab::SERVER_V4, 4433);
/// The flags of a role that keeps to AF_XDP, and so sends no trains.
pub(crate) const XDP_ONLY: &str = "--stack xdp --xdp-mode native";

/// The setting of one run. Each run gets new namespaces, so none inherits another's state.
pub(crate) struct Testbed<'a> {
    hosts: &'a Hosts,
    /// `None` on real hosts.
    lab: Option<Lab>,
    link: Link,
    /// The build of `qxdp-perf` that plays the roles.
    pub(crate) program: PathBuf,
    /// Where the client finds the server.
    pub(crate) target: SocketAddr,
    /// Whether a run is void if the packets of an attached end left the paths of its mode.
    pub(crate) needs_xdp: bool,
    /// The server's core and the client's.
    pub(crate) cores: [usize; 2],
    /// Where each end's receiving runs on `wire`.
    pub(crate) napi_cores: [usize; 2],
}

impl<'a> Testbed<'a> {
    pub(crate) fn new(hosts: &'a Hosts, link: Link, queues: u32) -> Result<Self> {
        let cores = hosts.cores()?;
        let mut testbed = Self {
            hosts,
            lab: if hosts.are_real() { None } else { Some(Lab::try_pair(queues)?) },
            link,
            program: hosts.program.clone().map_or_else(env::current_exe, Ok)?,
            target: SocketAddr::new(hosts.server_address.unwrap_or(TARGET.ip()), TARGET.port()),
            needs_xdp: true,
            cores,
            napi_cores: cores,
        };
        if let Some(lab) = testbed.wire() {
            lab.send_packets_singly()?;
            if link == Link::Segmenting {
                for host in [&lab.server, &lab.client] {
                    host.try_run("ethtool -K eth0 tx-udp-segmentation on")?;
                }
            }
        }
        if link == Link::Loopback {
            // Both ends run on the server's host, so the client needs a second device there.
            let lab = testbed.lab()?;
            lab.server.connect("eth1", &lab.client, "eth1", queues)?;
            lab.server.configure("eth1", &["198.51.100.1/24"])?;
            lab.client.configure("eth1", &[])?;
            lab.wait_for_carrier()?;
            testbed.target.set_ip(Ipv4Addr::LOCALHOST.into());
            testbed.needs_xdp = false;
        }
        Ok(testbed)
    }

    /// The namespaces, for whatever changes devices or looks inside a host.
    ///
    /// That is never done to real hosts, so on those this fails as [`Unavailable`].
    pub(crate) fn lab(&self) -> Result<&Lab> {
        Ok(self.lab.as_ref().ok_or_else(Unavailable::on_real_hosts)?)
    }

    /// Starts a role, such as `server --stack xdp`, with its end's address, interface and core.
    pub(crate) fn start(&self, end: End, line: &str) -> Result<Role> {
        let is_loopback = self.link == Link::Loopback;
        let mut command = match &self.lab {
            Some(lab) if end == End::Server || is_loopback => lab.server.command(&self.program),
            Some(lab) => lab.client.command(&self.program),
            None => {
                let mut command = self.hosts.prefix(end);
                command.arg(&self.program);
                command
            }
        };
        let address = match end {
            // A socket bound to 127.0.0.1 would have nothing to do with the interface.
            End::Server if is_loopback => format!("--listen=0.0.0.0:{}", self.target.port()),
            End::Server => format!("--listen={}", self.target),
            End::Client => format!("--target={}", self.target),
        };
        let interface =
            if is_loopback && end == End::Client { "eth1" } else { self.hosts.interface(end) };
        let mut line = line.to_owned();
        if self.hosts.zero_copy {
            line = line.replace(XDP_ONLY, "--stack xdp --xdp-mode zero-copy");
        }
        command.args(line.split_whitespace()).arg(address);
        command.arg(format!("--interface={interface}"));
        command.arg(format!("--cores={}", self.cores[end as usize]));
        Role::start(&mut command)
    }

    /// On `wire`, gives each end's receiving threads of its own. Call it once XDP is attached.
    pub(crate) fn pin_interrupts(&self) -> Result<Option<NapiThreads>> {
        let Some(lab) = self.wire() else {
            return Ok(None);
        };
        let server = lab.server.pin_napi("eth0", self.napi_cores[0])?;
        let client = lab.client.pin_napi("eth0", self.napi_cores[1])?;
        Ok(Some(NapiThreads([server, client])))
    }

    /// Runs a server role and a client role, each given as a line of flags.
    pub(crate) fn measure(&self, server: &str, client: &str) -> Result<Run> {
        self.measure_with(server, client, || Ok(()))
    }

    /// Like [`measure`](Self::measure), and calls `on_start` as the client begins to warm up.
    pub(crate) fn measure_with(
        &self,
        server: &str,
        client: &str,
        on_start: impl FnOnce() -> Result<()>,
    ) -> Result<Run> {
        let server_mode = ModeChoice::of(server);
        let client_mode = ModeChoice::of(client);
        self.set_mtu(server)?;
        let mut server = self.start(End::Server, server)?;
        let mut client = self.start(End::Client, &format!("{client} {}", server.client_flags))?;
        let napi = self.pin_interrupts()?;
        on_start()?;

        // The client times the measurement. The server's meter runs from the line that ends the
        // client's warm-up until the client's results.
        client.go()?;
        client.read::<Value>()?;
        server.go()?;
        let napi_before = napi.as_ref().map(NapiThreads::cpu_seconds);
        let client: Outcome = client.read()?;
        server.go()?;
        let napi_after = napi.as_ref().map(NapiThreads::cpu_seconds);
        let mut server: Usage = server.read()?;

        if client.traffic.is_none() {
            // Only the client can ask quinn, and both ends handle the same packets.
            server.packets = client.usage.packets;
        }
        self.check_paths(&server, server_mode)?;
        self.check_paths(&client.usage, client_mode)?;
        let napi_shares = napi_before.zip(napi_after).map(|(before, after)| {
            [0, 1].map(|end| (after[end] - before[end]) / client.usage.seconds)
        });
        Ok(Run { server, client, napi_shares })
    }

    pub(crate) fn check_paths(&self, end: &Usage, mode: ModeChoice) -> Result<()> {
        if self.needs_xdp && end.datapath != "kernel" {
            end.counters.check(mode)?;
        }
        Ok(())
    }

    /// The namespaces, if there are any and they stand for hosts on a cable.
    fn wire(&self) -> Option<&Lab> {
        self.lab.as_ref().filter(|_| matches!(self.link, Link::Wire | Link::Segmenting))
    }

    /// Gives a lab's link the MTU that a role's flags expect. Real hosts must already have it.
    fn set_mtu(&self, flags: &str) -> Result<()> {
        let mtu = flags.split([' ', '=']).skip_while(|&word| word != "--mtu").nth(1);
        if let Some(lab) = &self.lab
            && let Some(mtu) = mtu
        {
            let mtu: u16 = mtu.parse().context("--mtu needs a number")?;
            for host in [&lab.server, &lab.client] {
                host.try_run(&format!("ip link set eth0 mtu {mtu}"))?;
            }
        }
        Ok(())
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Link {
    /// Two hosts and a cable: packets cross one by one, and each end pays for its own receiving.
    Wire,
    /// `Wire` with NICs that segment UDP: a GSO batch crosses as one packet.
    Segmenting,
    /// Two containers: a GSO batch crosses as one packet, and the sender's core receives it.
    Veth,
    /// One host. Each end has an interface of its own to attach to, which carries nothing.
    Loopback,
}

/// As an index, it picks from the arrays that have a value for each end.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum End {
    Server,
    Client,
}

/// The IDs of the kernel threads that receive for each end.
pub(crate) struct NapiThreads([Vec<u32>; 2]);

impl NapiThreads {
    /// The CPU time so far of each end's threads.
    pub(crate) fn cpu_seconds(&self) -> [f64; 2] {
        let nanoseconds = |thread: &u32| {
            let times = fs::read_to_string(format!("/proc/{thread}/schedstat")).ok()?;
            times.split(' ').next()?.parse::<f64>().ok()
        };
        self.0.each_ref().map(|threads| threads.iter().filter_map(nanoseconds).sum::<f64>() / 1e9)
    }
}

/// The error for what a machine cannot measure. It is shown as such, and never as a number.
#[derive(Debug, thiserror::Error)]
#[error("unavailable: {0}")]
pub(crate) struct Unavailable(pub(crate) String);

impl Unavailable {
    pub(crate) fn on_real_hosts() -> Self {
        Self("this needs namespaces of its own".into())
    }
}

/// The `qxdp` command that was built beside this program.
pub(crate) fn qxdp() -> Result<PathBuf> {
    let qxdp = env::current_exe()?.with_file_name("qxdp");
    ensure!(qxdp.exists(), "{qxdp:?} is missing: run this through `cargo xtask bench`");
    Ok(qxdp)
}

//! Two hosts, the link between them, and the roles that run on them.

mod process;
mod unavailable;

use std::{
    fs,
    net::{IpAddr, Ipv4Addr, SocketAddr},
    path::PathBuf,
    process::Command,
};

use anyhow::{Context, Result, ensure};
use clap::Args;
use qxdp_lab::Lab;
use rustix::thread::CpuSet;
use serde::Serialize;
use serde_json::Value;

use crate::role::{outcome::Outcome, usage::Usage};
pub(crate) use process::Role;
pub(crate) use unavailable::Unavailable;

/// The server's address in a lab.
pub(crate) const TARGET: SocketAddr = SocketAddr::new(qxdp_lab::SERVER_V4, 4433);

/// Where the two ends run.
#[derive(Args, Clone)]
#[command(next_help_heading = "Two real hosts, in place of namespaces")]
pub(crate) struct Hosts {
    /// A command that runs its arguments as root on the server, such as 'ssh root@a'
    #[arg(long, requires_all = ["client_prefix", "server_address", "server_interface", "client_interface"])]
    server_prefix: Option<String>,
    /// The same for the client
    #[arg(long, requires = "server_prefix")]
    client_prefix: Option<String>,
    /// The server's address on the link to measure. UDP port 4433 is used
    #[arg(long, requires = "server_prefix")]
    server_address: Option<IpAddr>,
    #[arg(long, requires = "server_prefix")]
    server_interface: Option<String>,
    #[arg(long, requires = "server_prefix")]
    client_interface: Option<String>,
    /// The path of qxdp-perf on both hosts [default: the same as here]
    #[arg(long)]
    program: Option<PathBuf>,
    /// The server's core [default: the first of this machine]
    #[arg(long)]
    server_core: Option<usize>,
    /// The client's core [default: the last of this machine]
    #[arg(long)]
    client_core: Option<usize>,
}

impl Hosts {
    pub(crate) fn are_real(&self) -> bool {
        self.server_prefix.is_some()
    }

    /// The name of the link that is really used.
    pub(crate) fn describe(&self, link: Link) -> &'static str {
        match link {
            _ if self.are_real() => "real hosts",
            Link::Wire => "wire",
            Link::Veth => "veth",
            Link::Loopback => "loopback",
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Link {
    /// Two hosts and a cable: packets cross one by one, and each end pays for its own receiving.
    Wire,
    /// Two containers: a GSO batch crosses as one packet, and the sender's core receives it.
    Veth,
    /// One host. Each end has an interface of its own to attach to, which carries nothing.
    Loopback,
}

#[derive(Clone, Copy)]
pub(crate) enum End {
    Server,
    Client,
}

pub(crate) struct Testbed<'a> {
    hosts: &'a Hosts,
    lab: Option<Lab>,
    link: Link,
    /// The build of `qxdp-perf` that plays the roles.
    pub(crate) program: PathBuf,
    /// Where the client finds the server.
    pub(crate) target: SocketAddr,
    /// Whether a run is void if an attached end left over 1% of its packets to the kernel.
    pub(crate) needs_xdp: bool,
    /// The server's core and the client's.
    pub(crate) cores: [usize; 2],
    /// Where each end's receiving runs on `wire`.
    pub(crate) napi_cores: [usize; 2],
}

/// One measurement, as both ends saw it.
#[derive(Clone, Serialize)]
pub(crate) struct Run {
    pub(crate) server: Usage,
    pub(crate) client: Outcome,
    /// The share of a core that the server's NAPI threads took, and the client's.
    pub(crate) napi_shares: Option<[f64; 2]>,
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

    pub(crate) fn datagrams_per_second(&self) -> f64 {
        self.server.packets as f64 / self.server.seconds
    }

    /// 1 if all connections got the same, and 1/n if one got everything.
    pub(crate) fn jain_index(&self) -> f64 {
        let squares: f64 = self.client.bytes.iter().map(|&bytes| (bytes as f64).powi(2)).sum();
        self.bytes().powi(2) / (self.client.bytes.len() as f64 * squares)
    }
}

impl<'a> Testbed<'a> {
    pub(crate) fn new(hosts: &'a Hosts, link: Link, queues: u32) -> Result<Self> {
        let mut own = qxdp_lab::cores()?.into_iter();
        let cores = hosts
            .server_core
            .or_else(|| own.next())
            .zip(hosts.client_core.or_else(|| own.next_back()));
        let cores: [usize; 2] = cores.context("benchmarks need two cores")?.into();
        ensure!(cores.iter().all(|&core| core < CpuSet::MAX_CPU), "there is no such core");
        let lab = (!hosts.are_real()).then(|| Lab::try_pair(queues)).transpose()?;
        lab.iter().filter(|_| link == Link::Wire).try_for_each(Lab::send_packets_singly)?;
        let program = hosts.program.clone().map_or_else(std::env::current_exe, Ok)?;
        let target = SocketAddr::new(hosts.server_address.unwrap_or(TARGET.ip()), TARGET.port());
        let mut testbed =
            Self { hosts, lab, link, program, target, needs_xdp: true, cores, napi_cores: cores };
        if link == Link::Loopback {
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

    /// For whatever changes devices or looks inside a host, which is never done to real ones.
    pub(crate) fn lab(&self) -> Result<&Lab> {
        Ok(self.lab.as_ref().ok_or(Unavailable("this needs namespaces of its own".into()))?)
    }

    /// Starts a role, such as `server --stack xdp`, and returns what it says once it is ready.
    pub(crate) fn start(&self, end: End, line: &str) -> Result<(Role, Value)> {
        let Hosts { server_prefix, client_prefix, server_interface, client_interface, .. } =
            self.hosts;
        let program = &self.program;
        let mut command = match &self.lab {
            Some(lab) if self.link == Link::Loopback => lab.server.command(program),
            Some(lab) => [&lab.server, &lab.client][end as usize].command(program),
            None => {
                let mut prefix = [server_prefix, client_prefix][end as usize]
                    .as_deref()
                    .unwrap_or_default()
                    .split_whitespace();
                let mut command = Command::new(prefix.next().unwrap_or("env"));
                command.args(prefix).arg(program);
                command
            }
        };
        let mut address = self.target;
        let mut interface =
            [server_interface, client_interface][end as usize].as_deref().unwrap_or("eth0");
        match (self.link, end) {
            // A socket bound to 127.0.0.1 would have nothing to do with the interface.
            (Link::Loopback, End::Server) => address.set_ip(Ipv4Addr::UNSPECIFIED.into()),
            (Link::Loopback, End::Client) => interface = "eth1",
            _ => {}
        }
        command
            .args(line.split_whitespace())
            .arg(format!("--{}={address}", ["listen", "target"][end as usize]))
            .arg(format!("--interface={interface}"));
        Role::start(command.arg(format!("--cores={}", self.cores[end as usize])))
    }

    /// On `wire`, gives each end its NAPI threads and returns them. Call it once XDP is attached.
    pub(crate) fn pin_interrupts(&self) -> Result<Option<[Vec<u32>; 2]>> {
        let Some(lab) = self.lab.as_ref().filter(|_| self.link == Link::Wire) else {
            return Ok(None);
        };
        Ok(Some([
            lab.server.pin_napi("eth0", self.napi_cores[0])?,
            lab.client.pin_napi("eth0", self.napi_cores[1])?,
        ]))
    }

    pub(crate) fn measure(&self, server: &str, client: &str) -> Result<Run> {
        self.measure_with(server, client, || Ok(()))
    }

    /// Starts both roles, calls `before` as the client begins to warm up, and measures.
    pub(crate) fn measure_with(
        &self,
        server: &str,
        client: &str,
        before: impl FnOnce() -> Result<()>,
    ) -> Result<Run> {
        self.set_mtu(server)?;
        let (mut server, ready) = self.start(End::Server, server)?;
        let (mut client, _) = self.start(
            End::Client,
            &format!("{client} {}", ready["client_flags"].as_str().unwrap_or_default()),
        )?;
        let napi = self.pin_interrupts()?;
        let napi_seconds = || {
            napi.as_ref().map(|ends| {
                ends.each_ref()
                    .map(|threads| threads.iter().map(|&thread| cpu_seconds(thread)).sum::<f64>())
            })
        };
        before()?;
        client.go()?;
        client.read::<Value>()?;
        server.go()?;
        let napi_before = napi_seconds();
        let client: Outcome = client.read()?;
        server.go()?;
        let share = |(before, after): ([f64; 2], [f64; 2])| {
            [0, 1].map(|end| (after[end] - before[end]) / client.usage.seconds)
        };
        let mut run = Run {
            napi_shares: napi_before.zip(napi_seconds()).map(share),
            server: server.read()?,
            client,
        };
        if run.client.traffic.is_none() {
            // Only the client can ask quinn, and both ends handle the same packets.
            run.server.packets = run.client.usage.packets;
        }
        self.check_took_xdp(&run.server).and(self.check_took_xdp(&run.client.usage))?;
        Ok(run)
    }

    pub(crate) fn check_took_xdp(&self, end: &Usage) -> Result<()> {
        ensure!(
            !self.needs_xdp || end.datapath == "kernel" || end.xdp_share >= 0.99,
            "the run is void: {:.1}% of packets took AF_XDP",
            100.0 * end.xdp_share
        );
        Ok(())
    }

    /// Gives a lab's link the MTU that a role's flags expect. Real hosts must already have it.
    fn set_mtu(&self, flags: &str) -> Result<()> {
        let mut words = flags.split([' ', '=']).skip_while(|&word| word != "--mtu");
        if let (Some(lab), Some(mtu)) = (&self.lab, words.nth(1)) {
            let mtu: u16 = mtu.parse().context("--mtu needs a number")?;
            for host in [&lab.server, &lab.client] {
                host.try_run(&format!("ip link set eth0 mtu {mtu}"))?;
            }
        }
        Ok(())
    }
}

/// The `qxdp` command that was built beside this program.
pub(crate) fn qxdp() -> Result<PathBuf> {
    let qxdp = std::env::current_exe()?.with_file_name("qxdp");
    ensure!(qxdp.exists(), "{qxdp:?} is missing: run this through `cargo xtask bench`");
    Ok(qxdp)
}

pub(crate) fn cpu_seconds(thread: u32) -> f64 {
    let times = fs::read_to_string(format!("/proc/{thread}/schedstat")).unwrap_or_default();
    times.split(' ').next().and_then(|nanoseconds| nanoseconds.parse::<f64>().ok()).unwrap_or(0.0)
        / 1e9
}

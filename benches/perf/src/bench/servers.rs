//! `qxdp serve` and other HTTP/3 servers on `wire`, and the CPU time that a client costs them.

use std::{
    env,
    ffi::{OsStr, OsString},
    fs,
    process::Command,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, anyhow, ensure};
use qxdp_lab::{Finished, Lab, Process, ngtcp2};

use super::{options::Options, site::Site};
use crate::{
    role::{
        setup::{pin, raise_file_limit},
        usage::idle_seconds,
    },
    sys::cpu_seconds_of_process,
    testbed::{Link, TARGET, Testbed, Unavailable, cpu_seconds, qxdp},
};

const CADDYFILE: &str = "{\nadmin off\nauto_https off\nocsp_stapling off\nskip_install_trust\n}\n\
                         :4433 {\ntls cert.pem key.pem\nroot * www\nfile_server\n}\n";
/// TQUIC discovers the largest packets by itself, and CUBIC or larger batches save it no CPU time.
const TQUIC_FLAGS: &str = "--log-level OFF";

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Server {
    /// `qxdp serve` on AF_XDP, with its defaults.
    Xdp,
    /// The same with `--wait block`, so that none of its CPU time is spinning.
    XdpBlocking,
    /// `qxdp serve` on a kernel socket.
    Fallback,
    Gtlsserver,
    Tquic,
    Caddy,
}

impl Server {
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Xdp => "qxdp",
            Self::XdpBlocking => "qxdp-block",
            Self::Fallback => "fallback",
            Self::Gtlsserver => "gtlsserver",
            Self::Tquic => "tquic",
            Self::Caddy => "caddy",
        }
    }

    /// Starts the server in namespaces of its own, and waits until it listens.
    pub(super) fn start<'a>(self, options: &'a Options, site: &'a Site) -> Result<Serving<'a>> {
        // gtlsserver keeps open every file that it has served.
        raise_file_limit();
        let testbed = options.testbed(Link::Wire)?;
        let (program, arguments) = self.command_line(site)?;
        let mut command = testbed.lab()?.server.pinned_command(testbed.cores[0], program);
        command.args(arguments.split(' ')).current_dir(site.folder());
        command
            .envs(["HOME", "XDG_DATA_HOME", "XDG_CONFIG_HOME"].map(|name| (name, site.folder())));
        let mut process = Process::spawn(&mut command);

        let deadline = Instant::now() + Duration::from_secs(10);
        while !self.is_listening(testbed.lab()?, &process)? {
            ensure!(
                process.is_running() && Instant::now() < deadline,
                Unavailable(format!("{} did not start: {}", self.name(), process.output()))
            );
            thread::sleep(Duration::from_millis(10));
        }
        let [napi_threads, _] = testbed.pin_interrupts()?.unwrap_or_default();
        Ok(Serving { server: self, process, napi_threads, testbed, site })
    }

    fn command_line(self, site: &Site) -> Result<(OsString, String)> {
        let ours = |flags| {
            let line = format!("serve www --listen {TARGET} --cert cert.pem --key key.pem {flags}");
            Ok((qxdp()?.into(), line))
        };
        let program = |variable, default: &str| env::var_os(variable).unwrap_or(default.into());
        match self {
            Self::Xdp => ours("--interface eth0"),
            Self::XdpBlocking => ours("--interface eth0 --wait block"),
            Self::Fallback => ours("--wait block"),
            Self::Gtlsserver => {
                let (flags, ip, port) = (ngtcp2::SERVER_FLAGS, TARGET.ip(), TARGET.port());
                Ok(("gtlsserver".into(), format!("{flags} -d www {ip} {port} key.pem cert.pem")))
            }
            Self::Tquic => Ok((
                program("QXDP_TQUIC", "tquic_server"),
                format!("{TQUIC_FLAGS} --root www --listen {TARGET} --cert cert.pem --key key.pem"),
            )),
            Self::Caddy => {
                fs::write(site.folder().join("Caddyfile"), CADDYFILE)?;
                Ok((program("QXDP_CADDY", "caddy"), "run".into()))
            }
        }
    }

    /// Our port is bound before the server is ready, so `qxdp` must say so itself.
    fn is_listening(self, lab: &Lab, process: &Process) -> Result<bool> {
        Ok(match self {
            Self::Xdp | Self::XdpBlocking => process.output().contains("through AF_XDP"),
            Self::Fallback => process.output().contains("through a kernel socket"),
            _ => !lab.server.try_run("ss -Huln sport = 4433")?.is_empty(),
        })
    }
}

/// A running server. Dropping it ends it.
pub(super) struct Serving<'a> {
    server: Server,
    process: Process,
    napi_threads: Vec<u32>,
    testbed: Testbed<'a>,
    site: &'a Site,
}

/// What a server did for one client.
pub(super) struct Served {
    pub(super) client: Finished,
    pub(super) seconds: f64,
    /// The time that the server's core was not idle, whatever ran there.
    pub(super) core_seconds: f64,
    /// The CPU time of the server's process and its NAPI threads.
    pub(super) thread_seconds: f64,
    pub(super) sent_bytes: u64,
    pub(super) sent_packets: u64,
}

impl Served {
    /// For a client that was a quiet gtlsclient.
    pub(super) fn check_quiet_run(&self, body_bytes: u64) -> Result<()> {
        let Self { client, sent_bytes, sent_packets, .. } = self;
        Ok(ngtcp2::check_quiet_run(&client.stderr, *sent_bytes, *sent_packets, body_bytes)?)
    }
}

impl Serving<'_> {
    /// A command on the client's host and core, in the site's folder.
    pub(super) fn client(&self, program: impl AsRef<OsStr>, arguments: &str) -> Result<Command> {
        let mut command = self.testbed.lab()?.client.pinned_command(self.testbed.cores[1], program);
        command.args(arguments.split(' ')).current_dir(self.site.folder());
        Ok(command)
    }

    /// gtlsclient, which still needs its URLs.
    pub(super) fn gtlsclient(&self, flags: &str) -> Result<Command> {
        self.client("gtlsclient", &format!("{flags} {} {}", TARGET.ip(), TARGET.port()))
    }

    /// Runs a client to its end, and then stops the server.
    pub(super) fn serve(self, client: &mut Command) -> Result<Served> {
        let [server_core, client_core] = self.testbed.cores.map(|core| core as u16);
        let (id, napi_threads) = (self.process.id(), &self.napi_threads);
        let thread_seconds = || {
            let napi: f64 = napi_threads.iter().map(|&thread| cpu_seconds(thread)).sum();
            anyhow::Ok(napi + cpu_seconds_of_process(id).context("the server has ended")?)
        };
        let watch = || {
            // Watching the client takes CPU time, which must stay off the server's core.
            pin(&[client_core])?;
            let threads = thread_seconds()?;
            let (idle, started) = (idle_seconds(&[server_core]), Instant::now());
            let client = Process::run(client);
            let seconds = started.elapsed().as_secs_f64();
            let core_seconds = seconds - (idle_seconds(&[server_core]) - idle);
            anyhow::Ok((client, seconds, core_seconds, thread_seconds()? - threads))
        };
        let (client, seconds, core_seconds, thread_seconds) =
            thread::scope(|scope| scope.spawn(watch).join())
                .map_err(|_| anyhow!("the client hung or did not start"))??;
        ensure!(client.code == Some(0), "the client failed: {}", client.stderr.trim());

        let host = &self.testbed.lab()?.server;
        let statistic = |name| {
            let text = host.try_run(&format!("cat /sys/class/net/eth0/statistics/{name}"))?;
            anyhow::Ok(text.trim().parse::<u64>()?)
        };
        let (sent_bytes, sent_packets) = (statistic("tx_bytes")?, statistic("tx_packets")?);
        if matches!(self.server, Server::Xdp | Server::XdpBlocking) {
            let (received, sent) = host.kernel_udp_datagrams();
            ensure!(
                received + sent < sent_packets / 100,
                "the run is void: over 1% of packets went through the kernel"
            );
        }
        Ok(Served { client, seconds, core_seconds, thread_seconds, sent_bytes, sent_packets })
    }
}

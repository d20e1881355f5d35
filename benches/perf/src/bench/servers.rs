//! `qxdp serve` and other HTTP/3 file servers, and the CPU time that a client costs them.

use std::{
    env,
    ffi::{OsStr, OsString},
    fs,
    net::SocketAddr,
    process::Command,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, anyhow, ensure};
use qxdp_lab::{Finished, Host, Process, ngtcp2};

use super::options::Options;
use crate::{
    role::{
        process::{pin, raise_file_limit},
        usage::idle_seconds,
    },
    site::Site,
    sys::cpu_seconds_of_process,
    testbed::{End, Link, NapiThreads, TARGET, Testbed, Unavailable, qxdp},
};

const START_TIMEOUT: Duration = Duration::from_secs(10);
const CADDYFILE: &str = "{
    admin off
    auto_https off
    ocsp_stapling off
    skip_install_trust
}
:4433 {
    tls cert.pem key.pem
    root * www
    file_server
}
";

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Server {
    /// `qxdp serve` on AF_XDP, with its defaults.
    Xdp,
    /// The same with `--wait block`, so that none of its CPU time is spinning.
    XdpBlocking,
    /// `qxdp serve` on a kernel socket.
    Fallback,
    /// ngtcp2's example server, with these flags.
    Gtlsserver(&'static str),
    Tquic,
    Caddy,
}

impl Server {
    /// gtlsserver at its fastest on a local link.
    pub(super) const GTLSSERVER: Self = Self::Gtlsserver(ngtcp2::SERVER_FLAGS);

    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Xdp => "qxdp",
            Self::XdpBlocking => "qxdp-block",
            Self::Fallback => "fallback",
            Self::Gtlsserver(_) => "gtlsserver",
            Self::Tquic => "tquic",
            Self::Caddy => "caddy",
        }
    }

    /// Starts the server on a `wire` of its own, for one client.
    pub(super) fn start<'a>(self, options: &'a Options, site: &'a Site) -> Result<Serving<'a>> {
        let testbed = options.testbed(Link::Wire)?;
        let core = testbed.cores[End::Server as usize];
        let process = self.spawn(&testbed.lab()?.server, Some(core), site)?;
        let napi = testbed.pin_interrupts()?.context("`wire` has NAPI threads")?;
        Ok(Serving { server: self, process, napi, testbed, site })
    }

    /// Starts the server on `host`, pinned if there is a `core`, and waits until it listens.
    pub(super) fn spawn(self, host: &Host, core: Option<usize>, site: &Site) -> Result<Process> {
        self.spawn_at(TARGET, host, core, site)
    }

    /// Like [`spawn`](Self::spawn), on another address with the same port.
    pub(super) fn spawn_at(
        self,
        address: SocketAddr,
        host: &Host,
        core: Option<usize>,
        site: &Site,
    ) -> Result<Process> {
        // gtlsserver keeps open every file that it has served.
        raise_file_limit();
        let (program, arguments) = self.command_line(address, site)?;
        let mut command = match core {
            Some(core) => host.pinned_command(core, program),
            None => host.command(program),
        };
        command.args(arguments.split(' ')).current_dir(site.folder());
        // caddy writes its state under these folders.
        for name in ["HOME", "XDG_DATA_HOME", "XDG_CONFIG_HOME"] {
            command.env(name, site.folder());
        }
        let mut process = Process::spawn(&mut command);

        let deadline = Instant::now() + START_TIMEOUT;
        while !self.is_listening(host, &process)? {
            ensure!(
                process.is_running() && Instant::now() < deadline,
                Unavailable(format!("{} did not start: {}", self.name(), process.output()))
            );
            thread::sleep(Duration::from_millis(10));
        }
        Ok(process)
    }

    fn command_line(self, address: SocketAddr, site: &Site) -> Result<(OsString, String)> {
        let files = format!("--listen {address} --cert cert.pem --key key.pem");
        let ours = |flags| Ok((qxdp()?.into(), format!("serve www {files} {flags}")));
        let program = |variable, default: &str| env::var_os(variable).unwrap_or(default.into());
        match self {
            Self::Xdp => ours("--interface eth0"),
            Self::XdpBlocking => ours("--interface eth0 --wait block"),
            Self::Fallback => ours("--wait block"),
            Self::Gtlsserver(flags) => Ok((
                "gtlsserver".into(),
                format!("{flags} -d www {} {} key.pem cert.pem", address.ip(), address.port()),
            )),
            // TQUIC discovers the largest packets by itself, and neither Cubic nor larger batches
            // save it any CPU time.
            Self::Tquic => Ok((
                program("QXDP_TQUIC", "tquic_server"),
                format!("--log-level OFF --root www {files}"),
            )),
            Self::Caddy => {
                fs::write(site.folder().join("Caddyfile"), CADDYFILE)?;
                Ok((program("QXDP_CADDY", "caddy"), "run".into()))
            }
        }
    }

    /// `qxdp` binds its port before it is ready, so only its log can tell.
    fn is_listening(self, host: &Host, process: &Process) -> Result<bool> {
        Ok(match self {
            Self::Xdp | Self::XdpBlocking => process.output().contains("through AF_XDP"),
            Self::Fallback => process.output().contains("through a kernel socket"),
            _ => !host.try_run("ss -Huln sport = 4433")?.is_empty(),
        })
    }
}

/// A running server. Dropping it ends the process.
pub(super) struct Serving<'a> {
    server: Server,
    process: Process,
    napi: NapiThreads,
    testbed: Testbed<'a>,
    site: &'a Site,
}

impl Serving<'_> {
    /// A command on the client's host and core, in the site's folder.
    pub(super) fn client(&self, program: impl AsRef<OsStr>, arguments: &str) -> Result<Command> {
        let core = self.testbed.cores[End::Client as usize];
        let mut command = self.testbed.lab()?.client.pinned_command(core, program);
        command.args(arguments.split(' ')).current_dir(self.site.folder());
        Ok(command)
    }

    /// gtlsclient, which still needs its URLs.
    pub(super) fn gtlsclient(&self, flags: &str) -> Result<Command> {
        self.client("gtlsclient", &format!("{flags} {} {}", TARGET.ip(), TARGET.port()))
    }

    /// Runs a client to its end, and then stops the server.
    pub(super) fn serve(self, client: &mut Command) -> Result<Served> {
        // `watch` pins its thread for good, so it gets a new one.
        let watched = thread::scope(|scope| scope.spawn(|| self.watch(client)).join());
        let served = watched.map_err(|_| anyhow!("the client hung or did not start"))??;
        let client = &served.client;
        ensure!(client.code == Some(0), "the client failed: {}", client.stderr.trim());
        if matches!(self.server, Server::Xdp | Server::XdpBlocking) {
            check_took_xdp(&self.testbed.lab()?.server, served.sent_packets)?;
        }
        Ok(served)
    }

    fn watch(&self, client: &mut Command) -> Result<Served> {
        let [server_core, client_core] = self.testbed.cores.map(|core| core as u16);
        // Watching the client takes CPU time, which must stay off the server's core.
        pin(&[client_core])?;

        let threads_before = self.thread_seconds()?;
        let idle_before = idle_seconds(&[server_core]);
        let started = Instant::now();
        let client = Process::run(client);
        let seconds = started.elapsed().as_secs_f64();
        let core_seconds = seconds - (idle_seconds(&[server_core]) - idle_before);
        let thread_seconds = self.thread_seconds()? - threads_before;

        let host = &self.testbed.lab()?.server;
        let sent_bytes = host.device_counter("eth0", "tx_bytes")?;
        let sent_packets = host.device_counter("eth0", "tx_packets")?;
        Ok(Served { client, seconds, core_seconds, thread_seconds, sent_bytes, sent_packets })
    }

    fn thread_seconds(&self) -> Result<f64> {
        let process = cpu_seconds_of_process(self.process.id()).context("the server has ended")?;
        Ok(process + self.napi.cpu_seconds()[End::Server as usize])
    }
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
    /// Checks a run whose client was a quiet gtlsclient.
    pub(super) fn check_quiet_run(&self, body_bytes: u64) -> Result<()> {
        let Self { client, sent_bytes, sent_packets, .. } = self;
        Ok(ngtcp2::check_quiet_run(&client.stderr, *sent_bytes, *sent_packets, body_bytes)?)
    }
}

/// Fails if the UDP stack of the server's host has handled 1% as many packets as the server sent.
pub(super) fn check_took_xdp(host: &Host, sent_packets: u64) -> Result<()> {
    let (received, sent) = host.kernel_udp_datagrams();
    ensure!(
        received + sent < sent_packets / 100,
        "the run is void: over 1% of packets went through the kernel"
    );
    Ok(())
}

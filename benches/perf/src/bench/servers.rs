//! Starting `qxdp serve` and other HTTP/3 file servers.

use std::{
    ffi::OsString,
    net::{Ipv4Addr, SocketAddr, SocketAddrV4},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use qxdp_lab::{Host, Process, ngtcp2};

use super::opponents::programs;
use crate::{
    counters::{Counters, ModeChoice},
    role::process::raise_file_limit,
    site::Site,
    testbed::{TARGET, Unavailable, qxdp},
};

const START_TIMEOUT: Duration = Duration::from_secs(10);
const METRICS: SocketAddr = SocketAddr::V4(SocketAddrV4::new(Ipv4Addr::LOCALHOST, 9100));

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Server {
    /// `qxdp serve` on an interface, with its defaults.
    Xdp,
    /// The same in the mode `native`, which sends no trains.
    Native,
    /// `qxdp serve` on a kernel socket.
    Fallback,
    /// ngtcp2's example server as the host's Debian has it, with these flags.
    Gtlsserver(&'static str),
    /// That server from a current ngtcp2, on OpenSSL.
    Ngtcp2,
    Nginx,
}

impl Server {
    /// gtlsserver at its fastest on a local link.
    pub(super) const GTLSSERVER: Self = Self::Gtlsserver(ngtcp2::SERVER_FLAGS);

    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Xdp => "qxdp",
            Self::Native => "native",
            Self::Fallback => "fallback",
            Self::Gtlsserver(_) => "gtlsserver",
            Self::Ngtcp2 => "ngtcp2",
            Self::Nginx => "nginx",
        }
    }

    pub(super) fn is_ours(self) -> bool {
        matches!(self, Self::Xdp | Self::Native | Self::Fallback)
    }

    /// `None` for a server without AF_XDP.
    pub(super) fn mode(self) -> Option<ModeChoice> {
        match self {
            Self::Xdp => Some(ModeChoice::Auto),
            Self::Native => Some(ModeChoice::Named),
            _ => None,
        }
    }

    /// Starts the server on `host`, pinned if there is a `core`, and waits until it listens.
    pub(super) fn spawn(self, host: &Host, core: Option<usize>, site: &Site) -> Result<Process> {
        self.spawn_at(TARGET, host, core, site)
    }

    /// Like [`spawn`](Self::spawn). A server of ours also offers its [`counters`].
    pub(super) fn spawn_metered(
        self,
        host: &Host,
        core: Option<usize>,
        site: &Site,
    ) -> Result<Process> {
        let mut words = self.command_words(TARGET, site)?;
        if self.is_ours() {
            words.push(format!("--metrics={METRICS}").into());
        }
        self.start(&words, host, core, site)
    }

    /// Like [`spawn`](Self::spawn), on another address with the same port.
    pub(super) fn spawn_at(
        self,
        address: SocketAddr,
        host: &Host,
        core: Option<usize>,
        site: &Site,
    ) -> Result<Process> {
        self.start(&self.command_words(address, site)?, host, core, site)
    }

    fn start(
        self,
        words: &[OsString],
        host: &Host,
        core: Option<usize>,
        site: &Site,
    ) -> Result<Process> {
        // The other servers keep open every file that they have served.
        raise_file_limit();
        let mut command = match core {
            Some(core) => host.pinned_command(core, &words[0]),
            None => host.command(&words[0]),
        };
        let mut process = Process::spawn(command.args(&words[1..]).current_dir(site.folder()));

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

    /// The program and its arguments.
    fn command_words(self, address: SocketAddr, site: &Site) -> Result<Vec<OsString>> {
        let serve = format!("serve www --listen {address} --cert cert.pem --key key.pem");
        let example =
            |flags| format!("{flags} -d www {} {} key.pem cert.pem", address.ip(), address.port());
        let (mut words, arguments) = match self {
            Self::Xdp => (vec![qxdp()?.into()], format!("{serve} --interface eth0")),
            Self::Native => {
                (vec![qxdp()?.into()], format!("{serve} --interface eth0 --xdp-mode native"))
            }
            Self::Fallback => (vec![qxdp()?.into()], serve),
            Self::Gtlsserver(flags) => (vec!["gtlsserver".into()], example(flags)),
            Self::Ngtcp2 => {
                (programs::command_words("bin/osslserver")?, example(ngtcp2::SERVER_FLAGS))
            }
            Self::Nginx => {
                programs::configure_nginx(site)?;
                (programs::command_words("sbin/nginx")?, "-e stderr -p . -c nginx.conf".into())
            }
        };
        words.extend(arguments.split(' ').map(OsString::from));
        Ok(words)
    }

    /// `qxdp` binds its port before it is ready, so only its log can tell.
    fn is_listening(self, host: &Host, process: &Process) -> Result<bool> {
        Ok(match self {
            Self::Xdp | Self::Native => process.output().contains("through AF_XDP"),
            Self::Fallback => process.output().contains("through a kernel socket"),
            _ => !host.try_run("ss -Huln sport = 4433")?.is_empty(),
        })
    }
}

/// The counters so far of the `qxdp serve` that [`Server::spawn_metered`] has started on `host`.
pub(super) fn counters(host: &Host) -> Result<Counters> {
    host.within(|| Counters::scrape(METRICS))
}

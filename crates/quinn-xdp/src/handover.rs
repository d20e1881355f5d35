//! Taking over the ports and the queues of a running process.
//!
//! | Step | Old process | New process | Who reads | Who answers new clients |
//! |---|---|---|---|---|
//! | `Hello` | Offers copies of its keys, sockets and hooks | Starts its workers | Old | Old |
//! | `Taken` | | Binds its UDP sockets over the old ones | Old, but the kernel's datagrams wait | Old |
//! | `Ready` | Releases the queues | | Nobody | Old |
//! | `Released` | | Takes the queues, and swaps its program in | New | Old |
//! | `Holding` | Retires | | New | Old |
//! | `Done` | Finishes its connections | Listens for TCP | New | New |
//!
//! The new process has no connection until the last step, so its failure loses none. A process that
//! gives up says so. One that closes the connection without a word has died, and the other takes all.

mod channel;
mod generation;
mod inbox;
mod incumbent;
mod listener;
mod mailbox;
mod message;
mod offer;
mod rendezvous;
mod socket;
mod status;
mod switchboard;
#[allow(unsafe_code)]
mod sys;
mod tcp_port;
mod twin;
mod udp_ports;

use std::{
    fmt, io,
    net::{SocketAddr, TcpListener, UdpSocket},
    os::fd::OwnedFd,
    path::{Path, PathBuf},
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use qxdp_quic::{bind_group, random};
use qxdp_udp::Interface;
use rustix::{
    event::{EventfdFlags, eventfd},
    process::{PidfdFlags, getpid, pidfd_open},
};
use tokio::sync::watch;

use crate::{
    handover_status::Phase,
    workers::{Sockets, Workers},
};
use channel::{Channel, Fault, MAX_ITEMS, PATIENCE};
pub use generation::Generation;
use incumbent::Incumbent;
pub use listener::SharedListener;
use message::Message;
use offer::{Offer, OfferedSockets, Ports};
use rendezvous::Place;
use socket::SharedPorts;
use status::Status;
use switchboard::Switchboard;
use tcp_port::TcpPort;
use udp_ports::{Rebinder, Rebound, UdpPort};

/// How often to connect, if each process that answers dies before it has made its offer.
const MAX_CONNECTS: usize = 20;
const PAUSE: Duration = Duration::from_millis(50);

/// Replaces a running server with no outage, or starts the first one.
///
/// The new process gets the old one's ports, queues and keys over a Unix socket. The old one
/// finishes its connections through the kernel, and serves on if the new one fails. Every call
/// here blocks.
///
/// ```no_run
/// # fn run(config: quinn::ServerConfig) -> Result<(), Box<dyn std::error::Error>> {
/// # async fn serve(_: usize, _: quinn::Endpoint) {}
/// let nic = quinn_xdp::Interface::builder("eth0").standby(true).open()?;
/// let mut handover = quinn_xdp::Handover::connect("/run/example/handover")?;
/// let threads = handover.workers(&nic, &["[::]:4433".parse()?])?.spawn(config, serve)?;
/// let generation = handover.take_over()?;
/// // Exit once `generation.phase()` is `Retired`, and the endpoints have no connections.
/// # Ok(()) }
/// ```
#[must_use]
pub struct Handover {
    path: PathBuf,
    listener: OwnedFd,
    predecessor: Option<(Channel, Offer)>,
    /// A process died as we connected, and may hold its ports and its hooks a little longer.
    after_death: bool,
    /// What the old process has offered, and nobody has asked for.
    offered: OfferedSockets,
    /// What the next process will be offered. A UDP group is empty until it has been rebound.
    kept: Ports,
    handshake_key: [u8; 16],
    workers: Option<(Interface, SharedPorts, Rebinder)>,
}

impl Handover {
    /// Connects to the process that listens on the Unix socket `path`. If none does, it listens.
    ///
    /// Only the same user or root may connect. The old process serves as before, and waits
    /// 30 seconds for [`take_over`](Self::take_over).
    pub fn connect(path: impl AsRef<Path>) -> io::Result<Self> {
        let path = path.as_ref();
        for attempt in 0..MAX_CONNECTS {
            let place = rendezvous::connect_or_listen(path).map_err(|error| {
                io::Error::new(error.kind(), format!("cannot use {path:?} for handovers: {error}"))
            })?;
            let (listener, predecessor, offered) = match place {
                Place::Ours(listener) => (listener, None, OfferedSockets::default()),
                Place::Occupied(socket) => {
                    let channel = Channel::new(socket, None)?;
                    match greet(&channel) {
                        Ok((offer, listener, sockets)) => {
                            (listener, Some((channel, offer)), sockets)
                        }
                        Err(Fault::Gone) => {
                            thread::sleep(PAUSE);
                            continue;
                        }
                        Err(fault) => {
                            channel.refuse(&fault);
                            return Err(explain(path, fault));
                        }
                    }
                }
            };
            let inherited = predecessor.as_ref().map(|(_, offer)| offer.keys.handshakes);
            return Ok(Self {
                path: path.into(),
                listener,
                predecessor,
                after_death: attempt > 0,
                offered,
                kept: Ports::default(),
                handshake_key: inherited.map_or_else(random, Ok)?,
                workers: None,
            });
        }
        Err(explain(path, Fault::because("it keeps closing the connection: choose another path")))
    }

    /// Whether a process was listening.
    pub fn has_predecessor(&self) -> bool {
        self.predecessor.is_some()
    }

    /// Like [`Workers::bind_all`], also for addresses that the old process has.
    ///
    /// The endpoints send and receive nothing until [`take_over`](Self::take_over). A thread keeps
    /// the caller's capabilities until then, to bind this process's own sockets.
    ///
    /// `nic` must have been opened in [standby](crate::Builder::standby). The workers get the old
    /// process's keys, unless they are given others. Their connection IDs must keep their length.
    pub fn workers(&mut self, nic: &Interface, addresses: &[SocketAddr]) -> io::Result<Workers> {
        if self.workers.is_some() {
            return Err(misuse("a handover has one set of workers: give it all addresses at once"));
        }
        self.check_families(addresses)?;
        let mut bound = Vec::new();
        let mut inherited = Vec::new();
        for (index, &address) in addresses.iter().enumerate() {
            let fits = |port: &UdpPort| {
                port.asked == address || port.group[0].local_addr().ok() == Some(address)
            };
            let mut group = Vec::new();
            if let Some(position) = self.offered.udp.iter().position(fits) {
                let old = self.offered.udp.remove(position);
                bound.push(old.group[0].local_addr()?);
                inherited.push((index, old));
            } else {
                group = self.patiently(|| bind_group(nic, address, addresses))?;
                bound.push(group[0].local_addr()?);
            }
            self.kept.udp.push(UdpPort { asked: address, group });
        }
        let offer = self.predecessor.as_ref().map(|(_, offer)| offer);
        let generation = offer.map_or(0, |offer| offer.new);
        let ports = SharedPorts {
            switchboard: Arc::new(Switchboard::new(
                generation,
                self.handshake_key,
                &bound,
                nic.workers(),
            )),
            inherited: offer.map(|offer| offer.keys.clone()),
            agreed: Arc::default(),
            vacancies: Arc::default(),
        };
        self.workers = Some((nic.clone(), ports.clone(), Rebinder::spawn(nic.clone(), inherited)?));
        Workers::on(nic, bound, Sockets::Shared(Box::new(ports)))
    }

    /// A TCP listener for `address`, which passes to the next process too.
    ///
    /// `bind` makes it if the old process has none. Otherwise it is a new socket on the old one's
    /// port, and of the old one's options it has only `IPV6_V6ONLY`. Accept from it only while
    /// [`Phase::Serving`].
    pub fn tcp_listener(
        &mut self,
        address: SocketAddr,
        bind: impl FnMut() -> io::Result<TcpListener>,
    ) -> io::Result<SharedListener> {
        let offered = &mut self.offered.tcp;
        let bound = offered.iter().find_map(|(asked, listener)| {
            listener.local_addr().ok().filter(|bound| *asked == address || *bound == address)
        });
        let port = match bound {
            Some(bound) => {
                let on_port = offered
                    .extract_if(.., |(_, listener)| listener.local_addr().ok() == Some(bound));
                TcpPort::beside(address, on_port.map(|(_, listener)| listener).collect())?
            }
            None => TcpPort::first(address, self.patiently(bind)?)?,
        };
        let listener = port.shared_listener()?;
        self.kept.tcp.push(port);
        Ok(listener)
    }

    /// Takes the queues and the new clients, once the [workers](Self::workers) have been spawned.
    ///
    /// It needs no capability. After an error the old process serves on, and this one should exit.
    /// If this process falls silent for 5 seconds in here, the old one kills it.
    pub fn take_over(mut self) -> io::Result<Generation> {
        let unspawned = || misuse("spawn the handover's workers before taking over");
        let (nic, shared, rebinder) = self.workers.take().ok_or_else(unspawned)?;
        let (keyring, resets) = shared.agreed.get().ok_or_else(unspawned)?.clone();
        let switchboard = shared.switchboard.clone();
        let closing = Arc::new(eventfd(0, EventfdFlags::CLOEXEC)?);
        match self.predecessor.take() {
            None => {
                self.bind_udp(rebinder, &shared)?;
                self.patiently(|| Ok(nic.take_queues(Vec::new())?))?;
                self.open_tcp()?;
            }
            Some((channel, offer)) => {
                if let Err(fault) = self.succeed(&channel, offer, &nic, &shared, rebinder) {
                    switchboard.stop_reading(|_| true);
                    switchboard.change_older(|older| older.clear());
                    _ = channel.while_working(|| nic.release_queues());
                    channel.refuse(&fault);
                    return Err(explain(&self.path, fault));
                }
            }
        }
        switchboard.read(switchboard.generation);
        _ = rendezvous::listen(&self.listener);
        let (latest, phase) = (switchboard.generation, watch::Sender::new(Phase::Serving));
        Generation::start(Incumbent {
            nic,
            status: Arc::new(Status { switchboard, phase, failures: 0.into() }),
            listener: self.listener,
            ports: self.kept,
            keyring,
            resets,
            handshake_key: self.handshake_key,
            closing,
            latest,
        })
    }

    /// The steps from `Taken` on. If the old process dies in them, this one goes on alone.
    fn succeed(
        &mut self,
        channel: &Channel,
        offer: Offer,
        nic: &Interface,
        shared: &SharedPorts,
        rebinder: Rebinder,
    ) -> Result<(), Fault> {
        let switchboard = &shared.switchboard;
        switchboard.change_older(|older| older.extend(offer.mailboxes));
        for port in &switchboard.ports {
            channel.send(&Message::Taken(port.address))?;
        }
        let rebound = self.bind_udp(rebinder, shared)?;
        channel.send(&Message::Ready)?;
        for count in 0.. {
            match channel.receive(PATIENCE) {
                Ok((Message::Handshakes(entries), _)) if count < MAX_ITEMS => {
                    switchboard.handshakes.import(&entries)
                }
                Ok((Message::Released, _)) | Err(Fault::Gone) => break,
                Ok(_) => return Err(Fault::unexpected()),
                Err(fault) => return Err(fault),
            }
        }
        switchboard.read(offer.old);
        channel.while_working(|| nic.take_queues(offer.hooks)).map_err(io::Error::from)?;
        channel.send(&Message::Holding)?;
        match channel.receive(PATIENCE) {
            // An old process that hangs now reads nothing, and retires when it wakes.
            Ok((Message::Done, _)) | Err(Fault::Gone | Fault::Silent) => {}
            Ok(_) => return Err(Fault::unexpected()),
            Err(fault) => return Err(fault),
        }
        self.open_tcp()?;
        for port in rebound {
            let index = port.index;
            self.kept.udp[index].group = port.keep();
        }
        Ok(())
    }

    /// Binds over the old process's UDP ports, and gives every endpoint its socket.
    fn bind_udp(&self, rebinder: Rebinder, shared: &SharedPorts) -> io::Result<Vec<Rebound>> {
        let rebound = rebinder.bind()?;
        let mut groups: Vec<&[UdpSocket]> = self.kept.udp.iter().map(|port| &*port.group).collect();
        for port in &rebound {
            groups[port.index] = &port.group;
        }
        shared.fill(&groups)?;
        Ok(rebound)
    }

    fn open_tcp(&self) -> io::Result<()> {
        self.kept.tcp.iter().try_for_each(TcpPort::open)
    }

    /// Whether `[::]` takes IPv4 too was settled when it was bound.
    fn check_families(&self, addresses: &[SocketAddr]) -> io::Result<()> {
        let offered: Vec<_> = self.offered.udp.iter().map(|port| port.asked).collect();
        for address in addresses
            .iter()
            .filter(|it| it.is_ipv6() && it.ip().is_unspecified() && offered.contains(it))
        {
            let has_ipv4 = |all: &[SocketAddr]| {
                all.iter().any(|it| it.is_ipv4() && it.port() == address.port())
            };
            if has_ipv4(&offered) != has_ipv4(addresses) {
                return Err(misuse(&format!(
                    "a handover cannot change whether {address} takes IPv4: keep the old process's addresses on that port, or stop it first"
                )));
            }
        }
        Ok(())
    }

    fn patiently<T>(&self, mut attempt: impl FnMut() -> io::Result<T>) -> io::Result<T> {
        let deadline = Instant::now() + PATIENCE;
        loop {
            match attempt() {
                Err(_) if self.after_death && Instant::now() < deadline => thread::sleep(PAUSE),
                outcome => return outcome,
            }
        }
    }
}

impl fmt::Debug for Handover {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Handover({:?})", self.path)
    }
}

fn greet(channel: &Channel) -> Result<(Offer, OwnedFd, OfferedSockets), Fault> {
    match pidfd_open(getpid(), PidfdFlags::empty()) {
        Ok(pidfd) => channel.pass(&Message::Hello, pidfd)?,
        Err(_) => channel.send(&Message::Hello)?,
    }
    Offer::receive(channel)
}

fn explain(path: &Path, fault: Fault) -> io::Error {
    let kind = match &fault {
        Fault::Failed(error) => error.kind(),
        Fault::Silent => io::ErrorKind::TimedOut,
        _ => io::ErrorKind::ConnectionRefused,
    };
    io::Error::new(kind, format!("cannot take over from the process at {path:?}: {fault}"))
}

fn misuse(problem: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidInput, problem)
}

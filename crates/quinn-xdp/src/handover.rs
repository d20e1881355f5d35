//! Taking over the ports and the queues of a running process.
//!
//! | Step | Old process | New process | Who reads | Who answers new clients |
//! |---|---|---|---|---|
//! | `Hello` | Offers copies of its keys, sockets and hooks | Starts its workers | Old | Old |
//! | `Ready` | Releases the queues | | Old, through the kernel | Old |
//! | `Released` | | Takes the queues, and swaps its program in | New | Old |
//! | `Holding` | Retires | | New | Old |
//! | `Done` | Finishes its connections | | New | New |
//!
//! The new process has no connection until the last step, so its failure loses none. A process that
//! gives up says so. One that closes the connection without a word has died, and the other takes all.

mod channel;
mod generation;
mod inbox;
mod incumbent;
mod mailbox;
mod message;
mod offer;
mod rendezvous;
mod socket;
mod status;
mod switchboard;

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

use crate::{handover_status::Phase, workers::Workers};
use channel::{Channel, Fault, MAX_ITEMS, PATIENCE};
pub use generation::Generation;
use incumbent::Incumbent;
use message::Message;
use offer::{Offer, Sockets};
use rendezvous::Place;
use socket::SharedPorts;
use status::Status;
use switchboard::Switchboard;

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
    offered: Sockets,
    /// What the next process will be offered.
    kept: Sockets,
    handshake_key: [u8; 16],
    ports: Option<(Interface, SharedPorts)>,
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
                Place::Ours(listener) => (listener, None, Sockets::default()),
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
                kept: Sockets::default(),
                handshake_key: inherited.map_or_else(random, Ok)?,
                ports: None,
            });
        }
        Err(explain(path, Fault::because("it keeps closing the connection: choose another path")))
    }

    /// Whether a process was listening.
    pub fn has_predecessor(&self) -> bool {
        self.predecessor.is_some()
    }

    /// Like [`Workers::bind_all`], with the old process's sockets for the addresses that it has.
    ///
    /// `nic` must have been opened in [standby](crate::Builder::standby). The workers get the old
    /// process's keys, unless they are given others. Their connection IDs must keep their length.
    pub fn workers(&mut self, nic: &Interface, addresses: &[SocketAddr]) -> io::Result<Workers> {
        if self.ports.is_some() {
            return Err(misuse("a handover has one set of workers: give it all addresses at once"));
        }
        self.check_families(addresses)?;
        let (mut groups, mut bound) = (Vec::new(), Vec::new());
        for &address in addresses {
            let fits = |(asked, group): &(SocketAddr, Vec<UdpSocket>)| {
                *asked == address || group[0].local_addr().ok() == Some(address)
            };
            let mut group = match self.offered.udp.iter().position(fits) {
                Some(index) => self.offered.udp.remove(index).1,
                None => self.patiently(|| bind_group(nic, address, addresses))?,
            };
            while group.len() < nic.workers() {
                group.push(nic.socket().bind_beside(&group[0])?);
            }
            bound.push(group[0].local_addr()?);
            self.kept.udp.push((
                address,
                group.iter().map(UdpSocket::try_clone).collect::<io::Result<_>>()?,
            ));
            groups.push(group);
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
        };
        self.ports = Some((nic.clone(), ports.clone()));
        Workers::on(nic, groups, Some(Box::new(ports)))
    }

    /// The old process's TCP listener for `address`, or else the one that `bind` makes.
    ///
    /// It passes to the next process too. Accept from it only while [`Phase::Serving`].
    pub fn tcp_listener(
        &mut self,
        address: SocketAddr,
        bind: impl FnMut() -> io::Result<TcpListener>,
    ) -> io::Result<TcpListener> {
        let fits = |(asked, listener): &(SocketAddr, TcpListener)| {
            *asked == address || listener.local_addr().ok() == Some(address)
        };
        let listener = match self.offered.tcp.iter().position(fits) {
            Some(index) => self.offered.tcp.remove(index).1,
            None => self.patiently(bind)?,
        };
        self.kept.tcp.push((address, listener.try_clone()?));
        Ok(listener)
    }

    /// Takes the queues and the new clients, once the [workers](Self::workers) have been spawned.
    ///
    /// It needs no capability. After an error the old process serves on, and this one should exit.
    /// If this process falls silent for 5 seconds in here, the old one kills it.
    pub fn take_over(mut self) -> io::Result<Generation> {
        let started = self
            .ports
            .take()
            .and_then(|(nic, ports)| Some((nic, ports.agreed.get()?.clone(), ports.switchboard)));
        let Some((nic, (keyring, resets), switchboard)) = started else {
            return Err(misuse("spawn the handover's workers before taking over"));
        };
        let closing = Arc::new(eventfd(0, EventfdFlags::CLOEXEC)?);
        match self.predecessor.take() {
            None => {
                self.patiently(|| Ok(nic.take_queues(Vec::new())?))?;
            }
            Some((channel, offer)) => {
                if let Err(fault) = succeed(&channel, offer, &nic, &switchboard) {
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
            sockets: self.kept,
            keyring,
            resets,
            handshake_key: self.handshake_key,
            closing,
            latest,
        })
    }

    /// Whether `[::]` takes IPv4 too was settled when it was bound.
    fn check_families(&self, addresses: &[SocketAddr]) -> io::Result<()> {
        let offered: Vec<_> = self.offered.udp.iter().map(|(address, _)| *address).collect();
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

fn greet(channel: &Channel) -> Result<(Offer, OwnedFd, Sockets), Fault> {
    match pidfd_open(getpid(), PidfdFlags::empty()) {
        Ok(pidfd) => channel.pass(&Message::Hello, pidfd)?,
        Err(_) => channel.send(&Message::Hello)?,
    }
    Offer::receive(channel)
}

/// The steps from `Ready` on. If the old process dies in them, this one goes on alone.
fn succeed(
    channel: &Channel,
    offer: Offer,
    nic: &Interface,
    switchboard: &Switchboard,
) -> Result<(), Fault> {
    switchboard.change_older(|older| older.extend(offer.mailboxes));
    for port in &switchboard.ports {
        channel.send(&Message::Taken(port.address))?;
    }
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
        Ok((Message::Done, _)) | Err(Fault::Gone | Fault::Silent) => Ok(()),
        Ok(_) => Err(Fault::unexpected()),
        Err(fault) => Err(fault),
    }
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

//! Taking over the ports and the queues of a running process. [`Handover`] explains the protocol.
//!
//! This file is the new process's side, and `incumbent` is the old one's. They meet at a Unix socket
//! (`rendezvous`), and exchange `message`s over a `channel`. `udp_ports` and `tcp_port` put the new
//! process's sockets on the old one's ports. From then on, `demux` gets each datagram to the
//! process that owns its connection, by way of that process's `mailbox`. It does so on the
//! `leftover` ports too, which this process has dropped.

mod channel;
mod demux;
mod generation;
mod handshakes;
mod inbox;
mod incumbent;
mod leftover;
mod listener;
mod mailbox;
mod message;
mod offer;
mod rendezvous;
mod shared_ports;
mod sorter;
#[allow(unsafe_code)]
mod sys;
mod tcp_port;
mod twin;
mod udp_ports;

use std::{
    fmt, io,
    marker::PhantomData,
    net::{SocketAddr, TcpListener, UdpSocket},
    os::fd::OwnedFd,
    path::{Path, PathBuf},
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use qxdp_udp::Interface;
use rustix::{
    event::{EventfdFlags, eventfd},
    process::{PidfdFlags, getpid, pidfd_open},
};

use crate::{
    Library, Workers, invalid_input,
    random::random,
    workers::{
        Ports,
        sockets::{Binder, SocketHook, adopted_groups, leaves_ipv4_to_another},
    },
};
use channel::{ANSWER_TIMEOUT, Channel, Fault, MAX_LIST_MESSAGES};
use demux::{Demux, Port};
pub use generation::Generation;
use generation::Status;
#[cfg(feature = "prometheus-client")]
pub(crate) use generation::WeakGeneration;
use incumbent::Incumbent;
use leftover::LeftoverPort;
pub use listener::SharedListener;
use message::Message;
use offer::{Offer, OfferedSockets, OwnPorts};
use rendezvous::Rendezvous;
pub(crate) use shared_ports::SharedPorts;
pub(crate) use sorter::Sorter;
use tcp_port::{TcpPort, shut_down};
use udp_ports::{Rebinder, Rebound, UdpPort};

/// How many times to connect, if each process that answers dies before it has made its offer.
const MAX_CONNECTS: usize = 20;
const RETRY_INTERVAL: Duration = Duration::from_millis(50);

/// Replaces a running server with no outage, or starts the first one.
///
/// The new process gets the old one's ports, queues and keys over a Unix socket. The old one
/// finishes its connections through the kernel, and serves on if the new one fails. A call
/// here blocks unless it is `async`. Each adapter has an alias of this type for its library, with an example.
///
/// # The steps
///
/// 1. In [`connect`](Self::connect), the new process says `Hello`. The old one offers copies of its
///    keys, its sockets and its XDP hooks, and serves as before while the new one starts its workers.
/// 2. In [`take_over`](Self::take_over), the new process says which ports are `Taken`, and binds its
///    own UDP sockets over the old ones. The kernel's datagrams wait in those sockets, while the
///    old process still reads the queues.
/// 3. The new process is `Ready`. The old one releases the queues and stops reading, so all
///    datagrams wait in the new sockets. It sends its table of unfinished handshakes, and says
///    `Released`.
/// 4. The new process starts to read, takes the queues, and swaps its XDP program in. It passes
///    every datagram to the old process, even those of new clients. Then it says `Holding`.
/// 5. The old process says `Done`, and retires. The new one starts to listen for TCP and to answer
///    new clients, and passes on only the datagrams of older processes' connections.
///
/// The new process has no connection until the last step, so its failure loses none. A process that
/// gives up says so. One that closes the connection without a word has died, and the other takes all.
#[must_use]
pub struct Handover<L> {
    path: PathBuf,
    /// The Unix socket on which this process will wait for its own successor.
    listener: OwnedFd,
    predecessor: Option<Predecessor>,
    /// Whether a process died as we connected. It may hold its ports and hooks a little longer.
    follows_a_death: bool,
    /// The old process's sockets that the caller has not asked for yet.
    offered: OfferedSockets,
    /// The ports that the caller has asked for. A UDP group is empty until it has been rebound.
    ports: OwnPorts,
    before_bind: Option<SocketHook>,
    /// The caller's own sockets, until it asks for their addresses.
    adopted: Vec<UdpSocket>,
    handshake_key: [u8; 16],
    standby: Option<Standby>,
    library: PhantomData<fn() -> L>,
}

impl<L: Library> Handover<L> {
    /// Connects to the process that listens on the Unix socket `path`. If none does, it listens.
    ///
    /// The old process serves as before, and waits 30 seconds for [`take_over`](Self::take_over).
    ///
    /// # Errors
    ///
    /// Fails if `path` cannot be a Unix socket, if it belongs to another user and this one is not
    /// root, or if the old process refuses or does not answer. In a build without AF_XDP, it fails
    /// with `Unsupported`.
    pub fn connect(path: impl AsRef<Path>) -> io::Result<Self> {
        let path = path.as_ref();
        for attempt in 0..MAX_CONNECTS {
            match Self::try_connect(path)? {
                Some(handover) => return Ok(Self { follows_a_death: attempt > 0, ..handover }),
                None => thread::sleep(RETRY_INTERVAL),
            }
        }
        Err(explain(path, Fault::because("it keeps closing the connection: choose another path")))
    }

    /// Whether a process was listening.
    pub fn has_predecessor(&self) -> bool {
        self.predecessor.is_some()
    }

    /// Sets the options of each UDP socket that this process binds, as [`Workers::bind_with`] does.
    ///
    /// Call it before [`workers`](Self::workers) or [`endpoint`](Self::endpoint). Of the old
    /// process's options, a socket has only the sizes of its buffers and `IPV6_V6ONLY`.
    pub fn before_bind(
        &mut self,
        hook: impl Fn(&UdpSocket) -> io::Result<()> + Send + Sync + 'static,
    ) {
        self.before_bind = Some(Arc::new(hook));
    }

    /// Uses bound sockets for their addresses, as [`Workers::adopt`] does, in place of binding any.
    ///
    /// This is for sockets that each process gets from elsewhere, as from systemd. Call it before
    /// [`workers`](Self::workers) or [`endpoint`](Self::endpoint), and name their addresses there.
    /// If the old process has bound sockets of its own over these, this one does so too.
    pub fn adopt(&mut self, sockets: impl IntoIterator<Item = UdpSocket>) {
        self.adopted.extend(sockets);
    }

    /// Like [`Workers::bind`], also for addresses that the old process has.
    ///
    /// The endpoints send and receive nothing until [`take_over`](Self::take_over). A thread keeps
    /// the caller's capabilities until then, to bind this process's own sockets.
    ///
    /// `nic` must have been opened in [standby](qxdp_udp::Builder::standby). The workers get the old
    /// process's keys, unless they are given others. Their connection IDs must keep their length.
    ///
    /// # Errors
    ///
    /// Fails if a new address cannot be bound. Fails with `InvalidInput` on a second call, without
    /// an address, if the addresses would change whether `[::]` takes IPv4, or if they leave out
    /// that of an [adopted](Self::adopt) socket.
    pub fn workers(&mut self, nic: &Interface, addresses: &[SocketAddr]) -> io::Result<Workers<L>> {
        if self.standby.is_some() {
            let problem = "a handover has one set of workers: give it all addresses at once";
            return Err(invalid_input(problem));
        }
        self.check_families(addresses)?;

        let mut adopted = adopted_groups(self.adopted.drain(..), nic.workers())?;
        if let Some((unused, _)) = adopted.iter().find(|(bound, _)| !addresses.contains(bound)) {
            let problem = format!("a socket on {unused} was adopted: serve that address too");
            return Err(invalid_input(problem));
        }

        let binder = Binder { nic: nic.clone(), before_bind: self.before_bind.clone() };
        let mut bound = Vec::new();
        let mut inherited = Vec::new();
        for (index, &address) in addresses.iter().enumerate() {
            let own = adopted.extract_if(.., |(bound, _)| *bound == address).next();
            let group = match (own, self.offered.take_udp(address)) {
                (Some((_, own)), None) => own,
                (Some((_, own)), Some(old)) if old.has(&own[0])? => own,
                (None, None) => self.retry_after_death(|| binder.bind_group(address, addresses))?,
                (_, Some(old)) => {
                    bound.push(old.group[0].local_addr()?);
                    inherited.push((index, old));
                    Vec::new()
                }
            };
            if let Some(socket) = group.first() {
                bound.push(socket.local_addr()?);
            }
            self.ports.udp.push(UdpPort { requested: address, group });
        }

        let offer = self.predecessor.as_ref().map(|predecessor| &predecessor.offer);
        let generation = offer.map_or(0, |offer| offer.new_generation);
        let mut ports: Vec<_> =
            bound.iter().map(|&address| Port::new(address, nic.workers(), None)).collect();
        for old in self.offered.udp.drain(..) {
            let left_to = offer.map(|offer| offer.old_generation);
            let port = Port::new(old.group[0].local_addr()?, old.group.len(), left_to);
            self.ports.leftover.push(LeftoverPort::new(ports.len(), old));
            ports.push(port);
        }
        let demux = Demux::new(generation, self.handshake_key, ports);
        let shared = Arc::new(SharedPorts::new(demux, offer.map(|offer| offer.keys.clone())));
        let rebinder = Rebinder::spawn(binder.clone(), inherited)?;
        self.standby = Some(Standby { nic: nic.clone(), shared: shared.clone(), rebinder });
        Workers::new(binder, bound, Ports::Shared(shared))
    }

    /// A TCP listener for `address`, which passes to the next process too.
    ///
    /// `bind` makes it if the old process has none. Otherwise it is a new socket on the old one's
    /// port, and of the old one's options it has only `IPV6_V6ONLY`. Accept from it only while
    /// [`Phase::Serving`](crate::Phase::Serving). The old process's ports that are not asked for
    /// close in the takeover.
    ///
    /// # Errors
    ///
    /// Returns the error of `bind`, or fails if this process lacks the right to bind beside the old
    /// one.
    pub fn tcp_listener(
        &mut self,
        address: SocketAddr,
        bind: impl FnMut() -> io::Result<TcpListener>,
    ) -> io::Result<SharedListener> {
        let (port, listener) = match self.offered.take_tcp(address) {
            Some(listeners) => TcpPort::beside(address, listeners)?,
            None => TcpPort::first(address, self.retry_after_death(bind)?)?,
        };
        self.ports.tcp.push(port);
        Ok(listener)
    }

    /// Takes the queues and the new clients, once the endpoints have been made.
    ///
    /// It needs no capability. If this process falls silent for 5 seconds in here, the old one
    /// kills it.
    ///
    /// # Errors
    ///
    /// Fails if there are no endpoints, if the ports or the queues cannot be taken, or if the
    /// old process refuses or does not answer. The old process then serves on, and this one should
    /// exit.
    pub fn take_over(mut self) -> io::Result<Generation> {
        let unspawned = || {
            invalid_input("make the handover's endpoint, or spawn its workers, before taking over")
        };
        let Standby { nic, shared, rebinder } = self.standby.take().ok_or_else(unspawned)?;
        let keys = shared.settled_keys().ok_or_else(unspawned)?;
        let runtime = shared.first_runtime().ok_or_else(unspawned)?;
        let demux = shared.demux.clone();
        for port in &mut self.ports.leftover {
            port.start(&nic, &demux, &keys.keyring, &runtime)?;
        }
        let closing = Arc::new(eventfd(0, EventfdFlags::CLOEXEC)?);

        if let Some(Predecessor { channel, offer }) = self.predecessor.take() {
            if let Err(fault) = self.replace(&channel, offer, &nic, &shared, rebinder) {
                // The refusal comes last, since the old process takes everything back on hearing it.
                demux.withdraw();
                _ = channel.while_working(|| nic.release_queues());
                channel.refuse(&fault);
                return Err(explain(&self.path, fault));
            }
        } else {
            self.bind_udp(rebinder, &shared)?;
            self.retry_after_death(|| Ok(nic.take_queues(Vec::new())?))?;
            self.open_tcp()?;
        }

        demux.start_reading(demux.generation);
        _ = rendezvous::listen(&self.listener);
        Generation::start(Incumbent {
            nic,
            latest_generation: demux.generation,
            status: Arc::new(Status::new(demux)),
            listener: self.listener,
            ports: self.ports,
            keys,
            handshake_key: self.handshake_key,
            closing,
        })
    }

    /// Returns `None` if a process answered, and died before it had made its offer.
    fn try_connect(path: &Path) -> io::Result<Option<Self>> {
        let rendezvous = rendezvous::connect_or_listen(path).map_err(|error| {
            io::Error::new(error.kind(), format!("cannot use {path:?} for handovers: {error}"))
        })?;
        let channel = match rendezvous {
            Rendezvous::Listening(listener) => {
                return Ok(Some(Self::first(path, listener, random()?)));
            }
            Rendezvous::Connected(socket) => Channel::new(socket, None)?,
        };
        match greet(&channel) {
            Ok((offer, listener, offered)) => {
                let first = Self::first(path, listener, offer.keys.handshake_key);
                Ok(Some(Self {
                    predecessor: Some(Predecessor { channel, offer }),
                    offered,
                    ..first
                }))
            }
            Err(Fault::Gone) => Ok(None),
            Err(fault) => {
                channel.refuse(&fault);
                Err(explain(path, fault))
            }
        }
    }

    /// The handover of a process that has no predecessor.
    fn first(path: &Path, listener: OwnedFd, handshake_key: [u8; 16]) -> Self {
        Self {
            path: path.into(),
            listener,
            predecessor: None,
            follows_a_death: false,
            offered: OfferedSockets::default(),
            ports: OwnPorts::default(),
            before_bind: None,
            adopted: Vec::new(),
            handshake_key,
            standby: None,
            library: PhantomData,
        }
    }

    /// Steps 2 to 5. If the old process dies in them, this one goes on alone.
    fn replace(
        &mut self,
        channel: &Channel,
        offer: Offer,
        nic: &Interface,
        shared: &SharedPorts,
        rebinder: Rebinder,
    ) -> Result<(), Fault> {
        let demux = &shared.demux;
        demux.change_older(|older| older.extend(offer.mailboxes));
        for port in &demux.ports {
            channel.send(&Message::Taken(port.address))?;
        }
        // An early return drops these, which gives the kernel's datagrams back to the old process.
        let rebound = self.bind_udp(rebinder, shared)?;

        channel.send(&Message::Ready)?;
        wait_for_release(channel, demux)?;

        // New clients stay with the old process for as long as this one can still fail.
        demux.start_reading(offer.old_generation);
        channel.while_working(|| nic.take_queues(offer.hooks)).map_err(io::Error::from)?;
        channel.send(&Message::Holding)?;
        match channel.receive(ANSWER_TIMEOUT) {
            // An old process that hangs now reads nothing, and retires when it wakes.
            Ok((Message::Done, _)) | Err(Fault::Gone | Fault::Silent) => {}
            Ok(_) => return Err(Fault::unexpected()),
            Err(fault) => return Err(fault),
        }

        self.open_tcp()?;
        for (_, dropped) in self.offered.tcp.drain(..) {
            shut_down(&dropped);
        }
        for port in rebound {
            let index = port.index;
            self.ports.udp[index].group = port.keep();
        }
        Ok(())
    }

    /// Binds over the old process's UDP ports, and gives every endpoint its socket.
    fn bind_udp(&self, rebinder: Rebinder, shared: &SharedPorts) -> io::Result<Vec<Rebound>> {
        let rebound = rebinder.bind()?;
        let mut groups: Vec<&[UdpSocket]> =
            self.ports.udp.iter().map(|port| &*port.group).collect();
        for port in &rebound {
            groups[port.index] = &port.group;
        }
        shared.adopt(&groups)?;
        Ok(rebound)
    }

    fn open_tcp(&self) -> io::Result<()> {
        self.ports.tcp.iter().try_for_each(TcpPort::open)
    }

    /// Refuses to change whether `[::]` takes IPv4, which was settled when it was first bound.
    fn check_families(&self, addresses: &[SocketAddr]) -> io::Result<()> {
        let offered: Vec<_> = self.offered.udp.iter().map(|port| port.requested).collect();
        for &address in addresses {
            let was_v6_only = leaves_ipv4_to_another(address, &offered);
            let is_v6_only = leaves_ipv4_to_another(address, addresses);
            if offered.contains(&address) && was_v6_only != is_v6_only {
                return Err(invalid_input(format!(
                    "a handover cannot change whether {address} takes IPv4: keep the old process's \
                     addresses on that port, or stop it first"
                )));
            }
        }
        Ok(())
    }

    /// Runs `attempt` once, or repeatedly while a dead process may still be in its way.
    fn retry_after_death<T>(&self, mut attempt: impl FnMut() -> io::Result<T>) -> io::Result<T> {
        let deadline = Instant::now() + ANSWER_TIMEOUT;
        loop {
            let outcome = attempt();
            // An older process that is just ending may hold a port that its successors dropped.
            let may_pass = outcome.as_ref().is_err_and(|error| {
                self.follows_a_death
                    || self.has_predecessor() && error.kind() == io::ErrorKind::AddrInUse
            });
            if !may_pass || Instant::now() >= deadline {
                return outcome;
            }
            thread::sleep(RETRY_INTERVAL);
        }
    }
}

impl<L> fmt::Debug for Handover<L> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Handover({:?})", self.path)
    }
}

struct Predecessor {
    channel: Channel,
    offer: Offer,
}

/// What [`Handover::workers`] leaves for [`Handover::take_over`].
struct Standby {
    nic: Interface,
    shared: Arc<SharedPorts>,
    rebinder: Rebinder,
}

/// Step 1. Returns the offer, with the Unix listener and the other sockets.
fn greet(channel: &Channel) -> Result<(Offer, OwnedFd, OfferedSockets), Fault> {
    // Without a pidfd the handover still works, but the old process cannot kill us if we hang.
    match pidfd_open(getpid(), PidfdFlags::empty()) {
        Ok(pidfd) => channel.pass(&Message::Hello, pidfd)?,
        Err(_) => channel.send(&Message::Hello)?,
    }
    Offer::receive(channel)
}

/// Step 3. Takes in the old process's handshakes, until it has released the queues or died.
fn wait_for_release(channel: &Channel, demux: &Demux) -> Result<(), Fault> {
    for _ in 0..=MAX_LIST_MESSAGES {
        match channel.receive(ANSWER_TIMEOUT) {
            Ok((Message::Handshakes(entries), _)) => demux.handshakes.import(&entries),
            Ok((Message::Released, _)) | Err(Fault::Gone) => return Ok(()),
            Ok(_) => break,
            Err(fault) => return Err(fault),
        }
    }
    Err(Fault::unexpected())
}

fn explain(path: &Path, fault: Fault) -> io::Error {
    let kind = match &fault {
        Fault::Failed(error) => error.kind(),
        Fault::Silent => io::ErrorKind::TimedOut,
        _ => io::ErrorKind::ConnectionRefused,
    };
    io::Error::new(kind, format!("cannot take over from the process at {path:?}: {fault}"))
}

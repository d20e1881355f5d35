//! The old process's side of a handover: a thread that hands on to a successor, and stands by for it.

use std::{
    io, mem,
    net::SocketAddr,
    os::fd::{AsFd, OwnedFd},
    sync::{Arc, atomic::Ordering::Relaxed},
    thread,
    time::{Duration, Instant},
};

use qxdp_udp::Interface;
use rustix::{
    event::{PollFd, PollFlags, poll},
    io::Errno,
    net::{SocketFlags, accept_with},
    process::{Signal, pidfd_send_signal},
};

use super::{
    channel::{ANSWER_TIMEOUT, Channel, Fault, MAX_LIST_MESSAGES},
    demux::monotonic_seconds,
    generation::Status,
    mailbox::Mailbox,
    message::{Keys, Message},
    offer::{Offer, OwnPorts},
    rendezvous,
    shared_ports::SettledKeys,
    tcp_port::TcpPort,
};
use crate::{Phase, owner::GENERATIONS};

/// How long a successor may take from the offer until its workers run. We serve meanwhile.
const STARTUP_TIMEOUT: Duration = Duration::from_secs(30);
const HANDSHAKES_PER_MESSAGE: usize = 4096;
/// How many times to ask for the queues or a port back. A successor that is dying may still have them.
const MAX_ATTEMPTS: usize = 3;
const RETRY_INTERVAL: Duration = Duration::from_millis(100);
/// How long a listener that gets no new connections is kept for its unfinished handshakes. It
/// allows for a SYN-ACK that is lost twice.
const TCP_HANDSHAKE_TIME: Duration = Duration::from_secs(4);
/// The time for the few handshakes that begin while a reuse-port group is being renumbered.
const RENUMBERING_TIME: Duration = Duration::from_secs(1);

/// A process that has taken over.
pub(super) struct Incumbent {
    pub(super) nic: Interface,
    pub(super) status: Arc<Status>,
    /// The Unix socket that successors connect to.
    pub(super) listener: OwnedFd,
    pub(super) ports: OwnPorts,
    pub(super) keys: SettledKeys,
    pub(super) handshake_key: [u8; 16],
    /// An eventfd that ends the thread.
    pub(super) closing: Arc<OwnedFd>,
    /// The last generation that was given out.
    pub(super) latest_generation: u8,
}

impl Incumbent {
    /// Deals with one successor after another, until this process ends.
    pub(super) fn run(mut self) {
        while let Some(connection) = self.accept() {
            let admitted = rendezvous::admit(&connection).map_err(Fault::from);
            let Ok(channel) = Channel::new(connection, Some(self.closing.clone())) else {
                continue;
            };
            let mut progress = Progress::default();
            match admitted.and_then(|()| self.hand_over(&channel, &mut progress)) {
                Ok(()) => {
                    drop(channel);
                    if self.retire(&mut progress) == Wake::Closing {
                        return;
                    }
                }
                Err(Fault::Closing) => return,
                Err(fault) => self.give_up(&channel, &fault, &progress),
            }
            self.resume(progress);
        }
    }

    /// Waits for a successor, and returns `None` if this process ends first.
    ///
    /// Only the newest process is in here, and no successor holds its ports. So this is the place
    /// to forget the older processes that end, and to close ports.
    fn accept(&mut self) -> Option<OwnedFd> {
        let demux = self.status.demux.clone();
        let mut alone_since = None;
        let mut has_let_go = false;
        loop {
            let older = demux.older();
            let mut deadline = None;
            if older.is_empty() && !has_let_go {
                let due = *alone_since.get_or_insert_with(Instant::now) + TCP_HANDSHAKE_TIME;
                has_let_go = Instant::now() >= due;
                if has_let_go {
                    self.let_go_of_older_processes();
                } else {
                    deadline = Some(due);
                }
            }

            // These are watched for no event, since poll reports a hang-up in any case.
            let mailboxes = older.iter().map(|(_, mailbox)| mailbox.as_fd());
            let users = self.ports.tcp.iter().map(|port| port.in_use.as_fd());
            let hang_up = |end| PollFd::from_borrowed_fd(end, PollFlags::empty());
            let mut watched: Vec<_> = mailboxes.chain(users).map(hang_up).collect();
            watched.push(PollFd::new(&self.listener, PollFlags::IN));
            if self.wait(&mut watched, deadline) == Wake::Closing {
                // The older processes are stopping too, so none will accept in our place.
                if self.status.phase() == Phase::Stopping {
                    self.close_tcp_ports();
                }
                return None;
            }

            let has_hung_up: Vec<_> = watched.iter().map(|end| !end.revents().is_empty()).collect();
            let (ended, unused) = has_hung_up.split_at(older.len());
            for ((generation, _), _) in older.iter().zip(ended).filter(|(_, ended)| **ended) {
                demux.change_older(|older| drop(older.remove(generation)));
            }
            for (port, &is_unused) in mem::take(&mut self.ports.tcp).into_iter().zip(unused) {
                if is_unused {
                    port.close();
                } else {
                    self.ports.tcp.push(port);
                }
            }

            match accept_with(&self.listener, SocketFlags::CLOEXEC) {
                Ok(connection) => return Some(connection),
                Err(Errno::AGAIN) => {}
                // The process is most likely out of descriptors, and retrying at once would spin.
                Err(_) => thread::sleep(RETRY_INTERVAL),
            }
        }
    }

    /// Drops the keys, the UDP ports and the TCP listeners that only older processes needed.
    fn let_go_of_older_processes(&mut self) {
        self.keys.keyring.forget_older_processes();
        self.ports.leftover.clear();
        self.close_former_listeners();
    }

    fn close_tcp_ports(&mut self) {
        for port in self.ports.tcp.drain(..) {
            port.close();
        }
    }

    fn close_former_listeners(&mut self) {
        for port in &mut self.ports.tcp {
            port.close_oldest();
        }
        if self.ports.tcp.iter().any(TcpPort::has_former) {
            // A successor must wait for this, since it counts on our listener being the last.
            self.wait(&mut Vec::new(), Some(Instant::now() + RENUMBERING_TIME));
        }
        for port in &mut self.ports.tcp {
            port.close_former();
        }
    }

    /// Goes through the steps that [`Handover`](super::Handover) lists.
    fn hand_over(&mut self, channel: &Channel, progress: &mut Progress) -> Result<(), Fault> {
        let (Message::Hello, pidfd) = channel.receive(ANSWER_TIMEOUT)? else {
            return Err(Fault::unexpected());
        };
        progress.successor = pidfd;
        self.offer(channel, progress)?;

        loop {
            let is_starting = progress.taken_ports.is_empty();
            let timeout = if is_starting { STARTUP_TIMEOUT } else { ANSWER_TIMEOUT };
            match channel.receive(timeout)?.0 {
                Message::Taken(address) if progress.taken_ports.len() < MAX_LIST_MESSAGES => {
                    progress.taken_ports.push(address);
                }
                Message::Ready => break,
                _ => return Err(Fault::unexpected()),
            }
        }

        // Our traffic moves to the kernel's sockets first, where it waits for the next reader.
        progress.released_queues = true;
        channel.while_working(|| self.nic.release_queues()).map_err(io::Error::from)?;
        // The table of handshakes is complete only once no worker can add to it.
        let demux = &self.status.demux;
        demux.stop_reading(|address| progress.taken_ports.contains(&address));
        for entries in demux.handshakes.export(monotonic_seconds()).chunks(HANDSHAKES_PER_MESSAGE) {
            channel.send(&Message::Handshakes(entries.into()))?;
        }
        channel.send(&Message::Released)?;

        match channel.receive(ANSWER_TIMEOUT)?.0 {
            Message::Holding => channel.send(&Message::Done),
            _ => Err(Fault::unexpected()),
        }
    }

    fn offer(&mut self, channel: &Channel, progress: &mut Progress) -> Result<(), Fault> {
        let old_generation = self.status.demux.generation;
        let new_generation = self.next_generation()?;
        let (mailbox, sending_end) = Mailbox::open(self.status.clone())?;
        progress.mailbox = Some(mailbox);
        let mut mailboxes = self.status.demux.older();
        mailboxes.push((old_generation, Arc::new(sending_end)));

        let Some(ids) = self.keys.keyring.freeze() else {
            return Err(Fault::because("the old process has no workers"));
        };
        let keys =
            Keys { reset_secret: self.keys.reset_secret, handshake_key: self.handshake_key, ids };
        let hooks = self.nic.hooks().map_err(io::Error::from)?;
        let offer = Offer { keys, hooks, mailboxes, old_generation, new_generation };
        let sent = offer.send(channel, &self.listener, &self.ports);
        // Our copy of the mailbox's sending end closes here, or the mailbox could never hang up.
        progress.hooks = offer.hooks;
        sent
    }

    /// Gives out the next generation that no running process has.
    fn next_generation(&mut self) -> Result<u8, Fault> {
        let demux = &self.status.demux;
        let older = demux.older();
        for step in 1..=GENERATIONS {
            let next = ((usize::from(self.latest_generation) + step) % GENERATIONS) as u8;
            if next != demux.generation && older.iter().all(|(used, _)| *used != next) {
                self.latest_generation = next;
                return Ok(next);
            }
        }
        Err(Fault::because(format!(
            "{GENERATIONS} processes share the ports already: stop an old one with SIGTERM"
        )))
    }

    /// Stands by until every newer process has ended, or this one does.
    fn retire(&mut self, progress: &mut Progress) -> Wake {
        for port in &mut self.ports.tcp {
            port.leave_to_successor();
        }
        self.status.enter(Phase::Retired);
        tracing::info!("a new process has taken over; finishing the open connections");
        let Some(mailbox) = progress.mailbox.take() else {
            return Wake::Closing;
        };
        let hang_up = PollFd::new(&mailbox.socket, PollFlags::empty());
        if self.wait(&mut vec![hang_up], None) == Wake::Closing {
            return Wake::Closing;
        }
        // A successor that stopped on purpose said so in its last message, and dropping the
        // mailbox waits until that has been read.
        drop(mailbox);
        if self.status.phase() != Phase::Stopping {
            self.status.failures.fetch_add(1, Relaxed);
            tracing::warn!("the new process has died, so this one serves again");
        }
        Wake::Event
    }

    fn give_up(&self, channel: &Channel, fault: &Fault, progress: &Progress) {
        channel.refuse(fault);
        // A successor that hangs with the ports or the queues would swallow all traffic.
        if matches!(fault, Fault::Silent)
            && !progress.taken_ports.is_empty()
            && let Some(pidfd) = &progress.successor
        {
            _ = pidfd_send_signal(pidfd, Signal::KILL);
        }
        self.status.failures.fetch_add(1, Relaxed);
        tracing::warn!("a new process did not take over, so this one serves on: {fault}");
    }

    /// Undoes a handover, however far it had come.
    fn resume(&mut self, progress: Progress) {
        let demux = self.status.demux.clone();
        self.keys.keyring.thaw();
        for port in self.ports.all_udp() {
            port.make_exclusive();
        }
        demux.start_reading(demux.generation);
        if self.status.phase() == Phase::Stopping {
            self.close_tcp_ports();
        }
        for port in &mut self.ports.tcp {
            if let Err(error) = retry(|| port.reopen()) {
                let address = port.requested;
                tracing::warn!(
                    "cannot listen on TCP {address} again until the next upgrade: {error}"
                );
            }
        }
        _ = rendezvous::listen(&self.listener);

        let is_stopping = self.status.enter(Phase::Serving) == Phase::Stopping;
        if !is_stopping
            && progress.released_queues
            && let Err(error) = self.take_queues_back(&progress.hooks)
        {
            tracing::warn!(
                "cannot take the queues back, so all traffic takes the kernel until the next \
                 upgrade: {error}"
            );
        }
    }

    fn take_queues_back(&self, hooks: &[OwnedFd]) -> io::Result<()> {
        retry(|| {
            let hooks = hooks.iter().map(OwnedFd::try_clone).collect::<io::Result<_>>()?;
            Ok(self.nic.take_queues(hooks)?)
        })
    }

    /// Waits for any of `watched`, for `deadline`, or for the end of this process.
    fn wait<'a>(&'a self, watched: &mut Vec<PollFd<'a>>, deadline: Option<Instant>) -> Wake {
        let time_left = || deadline?.saturating_duration_since(Instant::now()).try_into().ok();
        watched.push(PollFd::new(&self.closing, PollFlags::IN));
        while poll(watched, time_left().as_ref()).is_err() {
            thread::sleep(RETRY_INTERVAL);
        }
        let is_closing = watched.pop().is_some_and(|closing| !closing.revents().is_empty());
        if is_closing { Wake::Closing } else { Wake::Event }
    }
}

fn retry(mut attempt: impl FnMut() -> io::Result<()>) -> io::Result<()> {
    for _ in 1..MAX_ATTEMPTS {
        if attempt().is_ok() {
            return Ok(());
        }
        thread::sleep(RETRY_INTERVAL);
    }
    attempt()
}

/// What a handover has done so far, and its failure must undo.
#[derive(Default)]
struct Progress {
    /// The successor's pidfd.
    successor: Option<OwnedFd>,
    /// The links of the XDP hooks, within which this process can put its program back.
    hooks: Vec<OwnedFd>,
    mailbox: Option<Mailbox>,
    /// The successor may have bound its UDP sockets to these, and they then get the traffic.
    taken_ports: Vec<SocketAddr>,
    released_queues: bool,
}

/// Why a wait has ended.
#[derive(PartialEq)]
enum Wake {
    /// What was waited for has happened, or the deadline has passed.
    Event,
    /// This process is ending.
    Closing,
}

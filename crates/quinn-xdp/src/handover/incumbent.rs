//! The thread of a process that has taken over: it hands on to a successor, and stands by for it.

use std::{
    io,
    os::fd::OwnedFd,
    sync::{Arc, atomic::Ordering::Relaxed},
    thread,
    time::{Duration, Instant},
};

use qxdp_quic::{GENERATIONS, Keyring};
use qxdp_udp::Interface;
use rustix::{
    event::{PollFd, PollFlags, poll},
    io::Errno,
    net::{SocketFlags, accept_with},
    process::{Signal, pidfd_send_signal},
};

use super::{
    channel::{Channel, Fault, MAX_ITEMS, PATIENCE},
    mailbox::Mailbox,
    message::{Keys, Message},
    offer::{Offer, Ports},
    rendezvous,
    status::Status,
    switchboard::seconds,
    tcp_port::TcpPort,
};
use crate::handover_status::Phase;

/// How long a successor may take from the offer until its workers run. We serve meanwhile.
const PREPARATION: Duration = Duration::from_secs(30);
/// The entries of the table of handshakes in one message.
const HANDSHAKES: usize = 4096;
/// How often the queues are asked for again. A successor that is dying may still have them.
const TRIES: usize = 3;
const PAUSE: Duration = Duration::from_millis(100);
/// How long a listener that gets no new connections is kept for its unfinished handshakes. It
/// allows for a SYN-ACK that is lost twice.
const HANDSHAKE_TIME: Duration = Duration::from_secs(4);

pub(super) struct Incumbent {
    pub(super) nic: Interface,
    pub(super) status: Arc<Status>,
    pub(super) listener: OwnedFd,
    pub(super) ports: Ports,
    pub(super) keyring: Keyring,
    pub(super) resets: [u8; 64],
    pub(super) handshake_key: [u8; 16],
    /// An eventfd that ends the thread.
    pub(super) closing: Arc<OwnedFd>,
    /// The last generation that was given out.
    pub(super) latest: u8,
}

/// What a handover has done so far, and its failure must undo.
#[derive(Default)]
struct Progress {
    /// A pidfd.
    successor: Option<OwnedFd>,
    hooks: Vec<OwnedFd>,
    mailbox: Option<Mailbox>,
    /// The successor may have bound its UDP sockets, which then get the traffic.
    ports_taken: bool,
    released: bool,
}

impl Incumbent {
    pub(super) fn run(mut self) {
        while let Some(connection) = self.accept() {
            let admitted = rendezvous::admit(&connection);
            let Ok(channel) = Channel::new(connection, Some(self.closing.clone())) else {
                continue;
            };
            let mut progress = Progress::default();
            match admitted
                .map_err(Fault::from)
                .and_then(|()| self.hand_over(&channel, &mut progress))
            {
                Ok(()) => {
                    drop(channel);
                    self.status.enter(Phase::Retired);
                    tracing::info!("a new process has taken over; finishing the open connections");
                    if !progress
                        .mailbox
                        .as_ref()
                        .is_some_and(|mailbox| self.outlives_successors(mailbox))
                    {
                        return;
                    }
                    // A successor that has stopped may have said so in its last message.
                    progress.mailbox = None;
                    if *self.status.phase.borrow() != Phase::Stopping {
                        self.status.failures.fetch_add(1, Relaxed);
                        tracing::warn!("the new process has died, so this one serves again");
                    }
                }
                Err(Fault::Closing) => return,
                Err(fault) => {
                    channel.refuse(&fault);
                    // It may have the ports or the queues, and would then swallow all traffic.
                    if let (Fault::Silent, true, Some(pidfd)) =
                        (&fault, progress.ports_taken, &progress.successor)
                    {
                        _ = pidfd_send_signal(pidfd, Signal::KILL);
                    }
                    self.status.failures.fetch_add(1, Relaxed);
                    tracing::warn!(
                        "a new process did not take over, so this one serves on: {fault}"
                    );
                }
            }
            self.resume(progress);
        }
    }

    /// Waits for a successor, and meanwhile forgets the older processes that end.
    fn accept(&mut self) -> Option<OwnedFd> {
        let switchboard = self.status.switchboard.clone();
        let mut close_former_at = None;
        loop {
            let older = switchboard.older();
            if older.is_empty() && self.ports.tcp.iter().any(TcpPort::has_former) {
                let due = *close_former_at.get_or_insert_with(|| Instant::now() + HANDSHAKE_TIME);
                if Instant::now() >= due {
                    self.close_former_listeners();
                    close_former_at = None;
                }
            }
            let mut watched = vec![
                PollFd::new(&self.closing, PollFlags::IN),
                PollFd::new(&self.listener, PollFlags::IN),
            ];
            watched
                .extend(older.iter().map(|(_, mailbox)| PollFd::new(mailbox, PollFlags::empty())));
            if !wait(&mut watched, close_former_at) {
                return None;
            }
            for ((generation, _), _) in
                older.iter().zip(&watched[2..]).filter(|(_, it)| !it.revents().is_empty())
            {
                switchboard.change_older(|older| drop(older.remove(generation)));
            }
            match accept_with(&self.listener, SocketFlags::CLOEXEC) {
                Ok(connection) => return Some(connection),
                Err(Errno::AGAIN) => {}
                // Out of descriptors, most likely. Retrying at once would spin.
                Err(_) => thread::sleep(PAUSE),
            }
        }
    }

    fn close_former_listeners(&mut self) {
        for port in &mut self.ports.tcp {
            port.close_oldest();
        }
        if self.ports.tcp.iter().any(TcpPort::has_former) {
            // A successor must wait for this, since it counts on our listener being the last.
            let round_trips = Instant::now() + Duration::from_secs(1);
            wait(&mut [PollFd::new(&self.closing, PollFlags::IN)], Some(round_trips));
        }
        for port in &mut self.ports.tcp {
            port.close_former();
        }
    }

    fn hand_over(&mut self, channel: &Channel, progress: &mut Progress) -> Result<(), Fault> {
        let (Message::Hello, successor) = channel.receive(PATIENCE)? else {
            return Err(Fault::unexpected());
        };
        progress.successor = successor;
        self.offer(channel, progress)?;
        let mut taken = Vec::new();
        loop {
            match channel.receive(if taken.is_empty() { PREPARATION } else { PATIENCE })?.0 {
                Message::Taken(address) if taken.len() < MAX_ITEMS => {
                    progress.ports_taken = true;
                    taken.push(address);
                }
                Message::Ready => break,
                _ => return Err(Fault::unexpected()),
            }
        }

        // Our traffic moves to the kernel's sockets first, where it waits for the next reader.
        progress.released = true;
        channel.while_working(|| self.nic.release_queues()).map_err(io::Error::from)?;
        let switchboard = &self.status.switchboard;
        switchboard.stop_reading(|address| taken.contains(&address));
        for entries in switchboard.handshakes.export(seconds()).chunks(HANDSHAKES) {
            channel.send(&Message::Handshakes(entries.into()))?;
        }
        channel.send(&Message::Released)?;
        match channel.receive(PATIENCE)?.0 {
            Message::Holding => channel.send(&Message::Done),
            _ => Err(Fault::unexpected()),
        }
    }

    fn offer(&mut self, channel: &Channel, progress: &mut Progress) -> Result<(), Fault> {
        let (old, mut mailboxes) =
            (self.status.switchboard.generation, self.status.switchboard.older());
        let mut numbers =
            (1..=GENERATIONS).map(|step| ((usize::from(self.latest) + step) % GENERATIONS) as u8);
        let new = numbers.find(|&new| new != old && mailboxes.iter().all(|(used, _)| *used != new));
        let new = new.ok_or_else(|| {
            Fault::because(format!(
                "{GENERATIONS} processes share the ports already: stop an old one with SIGTERM"
            ))
        })?;
        self.latest = new;
        let (mailbox, their_end) = Mailbox::open(self.status.clone())?;
        progress.mailbox = Some(mailbox);
        mailboxes.push((old, Arc::new(their_end)));
        let ids = self
            .keyring
            .freeze()
            .ok_or_else(|| Fault::because("the old process has no workers"))?;
        let keys = Keys { resets: self.resets, handshakes: self.handshake_key, ids };
        let hooks = self.nic.hooks().map_err(io::Error::from)?;
        let offer = Offer { keys, hooks, mailboxes, old, new };
        let sent = offer.send(channel, &self.listener, &self.ports);
        progress.hooks = offer.hooks;
        sent
    }

    /// Returns true once every newer process has ended, and false if this one ends first.
    fn outlives_successors(&self, mailbox: &Mailbox) -> bool {
        wait(
            &mut [
                PollFd::new(&self.closing, PollFlags::IN),
                PollFd::new(&mailbox.socket, PollFlags::empty()),
            ],
            None,
        )
    }

    fn resume(&self, progress: Progress) {
        let switchboard = &self.status.switchboard;
        self.keyring.thaw();
        for port in &self.ports.udp {
            port.make_exclusive();
        }
        for port in &self.ports.tcp {
            port.take_connections();
        }
        switchboard.read(switchboard.generation);
        _ = rendezvous::listen(&self.listener);
        if self.status.enter(Phase::Serving) == Phase::Stopping || !progress.released {
            return;
        }
        let take = || {
            let hooks = progress.hooks.iter().map(OwnedFd::try_clone).collect::<io::Result<_>>()?;
            io::Result::Ok(self.nic.take_queues(hooks)?)
        };
        let again = |outcome: io::Result<()>, _| {
            outcome.or_else(|_| {
                thread::sleep(PAUSE);
                take()
            })
        };
        if let Err(error) = (1..TRIES).fold(take(), again) {
            tracing::warn!(
                "cannot take the queues back, so all traffic takes the kernel until the next upgrade: {error}"
            );
        }
    }
}

/// Waits for any of `watched`, or until `deadline`. Returns false for the first, which is `closing`.
fn wait(watched: &mut [PollFd<'_>], deadline: Option<Instant>) -> bool {
    let left = || deadline?.saturating_duration_since(Instant::now()).try_into().ok();
    while poll(watched, left().as_ref()).is_err() {
        thread::sleep(PAUSE);
    }
    watched[0].revents().is_empty()
}

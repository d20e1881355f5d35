//! All that an old process gives a new one, before either changes anything.

use std::{
    net::{SocketAddr, TcpListener},
    os::fd::OwnedFd,
    sync::Arc,
    time::Duration,
};

use super::{
    channel::{ANSWER_TIMEOUT, Channel, Fault, MAX_LIST_MESSAGES},
    leftover::LeftoverPort,
    message::{Keys, Message},
    tcp_port::{TcpPort, is_listening},
    udp_ports::UdpPort,
};

/// The process that listens may still be starting, or be busy with another successor.
const FIRST_ANSWER_TIMEOUT: Duration = Duration::from_secs(60);

/// The sockets that a process has been offered.
#[derive(Default)]
pub(super) struct OfferedSockets {
    pub(super) udp: Vec<UdpPort>,
    /// Each listener, with the address that was requested for it.
    pub(super) tcp: Vec<(SocketAddr, TcpListener)>,
}

impl OfferedSockets {
    /// Removes the UDP sockets that were requested for `address`, or are bound to it.
    pub(super) fn take_udp(&mut self, address: SocketAddr) -> Option<UdpPort> {
        let position = self.udp.iter().position(|port| {
            port.requested == address || port.group[0].local_addr().ok() == Some(address)
        })?;
        Some(self.udp.remove(position))
    }

    /// Removes every listener on the port that was requested as `address`, or is bound to it.
    pub(super) fn take_tcp(&mut self, address: SocketAddr) -> Option<Vec<TcpListener>> {
        let bound = self.tcp.iter().find_map(|(requested, listener)| {
            listener.local_addr().ok().filter(|bound| *requested == address || *bound == address)
        })?;
        let on_port =
            self.tcp.extract_if(.., |(_, listener)| listener.local_addr().ok() == Some(bound));
        Some(on_port.map(|(_, listener)| listener).collect())
    }
}

/// The ports that a process has, and will offer.
#[derive(Default)]
pub(super) struct OwnPorts {
    pub(super) udp: Vec<UdpPort>,
    /// The UDP ports that it only reads for older processes.
    pub(super) leftover: Vec<LeftoverPort>,
    pub(super) tcp: Vec<TcpPort>,
}

impl OwnPorts {
    pub(super) fn all_udp(&self) -> impl Iterator<Item = &UdpPort> {
        self.udp.iter().chain(self.leftover.iter().map(|leftover| &leftover.port))
    }
}

/// An offer, apart from its sockets.
pub(super) struct Offer {
    pub(super) keys: Keys,
    /// The BPF links that hold the XDP hooks.
    pub(super) hooks: Vec<OwnedFd>,
    /// The mailboxes of the old process, and of all before it that still run, by generation.
    pub(super) mailboxes: Vec<(u8, Arc<OwnedFd>)>,
    pub(super) old_generation: u8,
    pub(super) new_generation: u8,
}

impl Offer {
    pub(super) fn send(
        &self,
        channel: &Channel,
        listener: &OwnedFd,
        ports: &OwnPorts,
    ) -> Result<(), Fault> {
        channel.send(&Message::Keys(self.keys.clone()))?;
        channel.pass(&Message::Listener, listener)?;
        for (port, UdpPort { requested, group }) in (0..=u16::MAX).zip(ports.all_udp()) {
            for socket in group {
                channel.pass(&Message::Udp { port, address: *requested }, socket)?;
            }
        }
        for port in &ports.tcp {
            for listener in port.listeners() {
                channel.pass(&Message::Tcp(port.requested), listener)?;
            }
        }
        for hook in &self.hooks {
            channel.pass(&Message::Hook, hook)?;
        }
        for (generation, mailbox) in &self.mailboxes {
            channel.pass(&Message::Mailbox(*generation), mailbox)?;
        }
        channel.send(&Message::Offered { old: self.old_generation, new: self.new_generation })
    }

    /// Returns the offer with the Unix listener and the other sockets.
    pub(super) fn receive(channel: &Channel) -> Result<(Self, OwnedFd, OfferedSockets), Fault> {
        let (Message::Keys(keys), _) = channel.receive(FIRST_ANSWER_TIMEOUT)? else {
            return Err(Fault::unexpected());
        };
        let (Message::Listener, Some(listener)) = channel.receive(ANSWER_TIMEOUT)? else {
            return Err(Fault::unexpected());
        };
        let mut sockets = OfferedSockets::default();
        let mut hooks = Vec::new();
        let mut mailboxes = Vec::new();
        for _ in 0..MAX_LIST_MESSAGES {
            match channel.receive(ANSWER_TIMEOUT)? {
                (Message::Udp { port, address }, Some(socket)) => {
                    match sockets.udp.get_mut(usize::from(port)) {
                        Some(port) => port.group.push(socket.into()),
                        None => sockets
                            .udp
                            .push(UdpPort { requested: address, group: vec![socket.into()] }),
                    }
                }
                (Message::Tcp(address), Some(socket)) => {
                    // A listener is no longer in its port's group if a process that has died closed it.
                    if is_listening(&socket) {
                        sockets.tcp.push((address, socket.into()));
                    }
                }
                (Message::Hook, Some(hook)) => hooks.push(hook),
                (Message::Mailbox(generation), Some(mailbox)) => {
                    mailboxes.push((generation, Arc::new(mailbox)))
                }
                (Message::Offered { old, new }, _) => {
                    let offer =
                        Self { keys, hooks, mailboxes, old_generation: old, new_generation: new };
                    return Ok((offer, listener, sockets));
                }
                _ => break,
            }
        }
        Err(Fault::unexpected())
    }
}

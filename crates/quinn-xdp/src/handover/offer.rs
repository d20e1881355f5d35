//! All that an old process gives a new one, before either changes anything.

use std::{
    net::{SocketAddr, TcpListener},
    os::fd::OwnedFd,
    sync::Arc,
    time::Duration,
};

use super::{
    channel::{Channel, Fault, MAX_ITEMS, PATIENCE},
    message::{Keys, Message},
    tcp_port::TcpPort,
    udp_ports::UdpPort,
};

/// The process that listens may still be starting, or be busy with another successor.
const FIRST_ANSWER: Duration = Duration::from_secs(60);

/// The sockets that a process has been offered.
#[derive(Default)]
pub(super) struct OfferedSockets {
    pub(super) udp: Vec<UdpPort>,
    /// Each with the address that was asked for.
    pub(super) tcp: Vec<(SocketAddr, TcpListener)>,
}

/// The ports that a process serves, and will offer.
#[derive(Default)]
pub(super) struct Ports {
    pub(super) udp: Vec<UdpPort>,
    pub(super) tcp: Vec<TcpPort>,
}

/// An offer, apart from its sockets.
pub(super) struct Offer {
    pub(super) keys: Keys,
    pub(super) hooks: Vec<OwnedFd>,
    /// Of the old process, and of all before it that still run.
    pub(super) mailboxes: Vec<(u8, Arc<OwnedFd>)>,
    pub(super) old: u8,
    pub(super) new: u8,
}

impl Offer {
    pub(super) fn send(
        &self,
        channel: &Channel,
        listener: &OwnedFd,
        ports: &Ports,
    ) -> Result<(), Fault> {
        channel.send(&Message::Keys(self.keys.clone()))?;
        channel.pass(&Message::Listener, listener)?;
        for (port, UdpPort { asked, group }) in (0..=u16::MAX).zip(&ports.udp) {
            for socket in group {
                channel.pass(&Message::Udp { port, address: *asked }, socket)?;
            }
        }
        for port in &ports.tcp {
            for (index, listener) in port.listeners().enumerate() {
                let kind = if index < 2 { Message::Tcp } else { Message::FurtherTcp };
                channel.pass(&kind(port.asked), listener)?;
            }
        }
        for hook in &self.hooks {
            channel.pass(&Message::Hook, hook)?;
        }
        for (generation, mailbox) in &self.mailboxes {
            channel.pass(&Message::Mailbox(*generation), mailbox)?;
        }
        channel.send(&Message::Offered { old: self.old, new: self.new })
    }

    /// Returns the offer with the Unix listener and the other sockets.
    pub(super) fn receive(channel: &Channel) -> Result<(Self, OwnedFd, OfferedSockets), Fault> {
        let (Message::Keys(keys), _) = channel.receive(FIRST_ANSWER)? else {
            return Err(Fault::unexpected());
        };
        let (Message::Listener, Some(listener)) = channel.receive(PATIENCE)? else {
            return Err(Fault::unexpected());
        };
        let (mut sockets, mut hooks, mut mailboxes) =
            (OfferedSockets::default(), Vec::new(), Vec::new());
        for _ in 0..MAX_ITEMS {
            match channel.receive(PATIENCE)? {
                (Message::Udp { port, address }, Some(socket)) => {
                    match sockets.udp.get_mut(usize::from(port)) {
                        Some(port) => port.group.push(socket.into()),
                        None => {
                            sockets.udp.push(UdpPort { asked: address, group: vec![socket.into()] })
                        }
                    }
                }
                (Message::Tcp(address) | Message::FurtherTcp(address), Some(socket)) => {
                    sockets.tcp.push((address, socket.into()))
                }
                (Message::Hook, Some(hook)) => hooks.push(hook),
                (Message::Mailbox(generation), Some(mailbox)) => {
                    mailboxes.push((generation, Arc::new(mailbox)))
                }
                (Message::Offered { old, new }, _) => {
                    return Ok((Self { keys, hooks, mailboxes, old, new }, listener, sockets));
                }
                _ => break,
            }
        }
        Err(Fault::unexpected())
    }
}

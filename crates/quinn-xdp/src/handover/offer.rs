//! All that an old process gives a new one, before either changes anything.

use std::{
    net::{SocketAddr, TcpListener, UdpSocket},
    os::fd::OwnedFd,
    sync::Arc,
    time::Duration,
};

use super::{
    channel::{Channel, Fault, MAX_ITEMS, PATIENCE},
    message::{Keys, Message},
};

/// The process that listens may still be starting, or be busy with another successor.
const FIRST_ANSWER: Duration = Duration::from_secs(60);

/// The sockets that pass from process to process, each with the address that was asked for.
#[derive(Default)]
pub(super) struct Sockets {
    /// No group is empty.
    pub(super) udp: Vec<(SocketAddr, Vec<UdpSocket>)>,
    pub(super) tcp: Vec<(SocketAddr, TcpListener)>,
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
        sockets: &Sockets,
    ) -> Result<(), Fault> {
        channel.send(&Message::Keys(self.keys.clone()))?;
        channel.pass(&Message::Listener, listener)?;
        for (port, &(address, ref group)) in (0..=u16::MAX).zip(&sockets.udp) {
            group
                .iter()
                .try_for_each(|socket| channel.pass(&Message::Udp { port, address }, socket))?;
        }
        for (address, listener) in &sockets.tcp {
            channel.pass(&Message::Tcp(*address), listener)?;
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
    pub(super) fn receive(channel: &Channel) -> Result<(Self, OwnedFd, Sockets), Fault> {
        let (Message::Keys(keys), _) = channel.receive(FIRST_ANSWER)? else {
            return Err(Fault::unexpected());
        };
        let (Message::Listener, Some(listener)) = channel.receive(PATIENCE)? else {
            return Err(Fault::unexpected());
        };
        let (mut sockets, mut hooks, mut mailboxes) = (Sockets::default(), Vec::new(), Vec::new());
        for _ in 0..MAX_ITEMS {
            match channel.receive(PATIENCE)? {
                (Message::Udp { port, address }, Some(socket)) => {
                    match sockets.udp.get_mut(usize::from(port)) {
                        Some((_, group)) => group.push(socket.into()),
                        None => sockets.udp.push((address, vec![socket.into()])),
                    }
                }
                (Message::Tcp(address), Some(socket)) => sockets.tcp.push((address, socket.into())),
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

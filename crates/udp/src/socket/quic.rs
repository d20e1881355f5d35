//! The socket that the `quinn-xdp` crate adapts to quinn.
//!
//! Public for that crate alone, which is released together with this one. The socket never
//! fragments, leaves the payload's integrity to QUIC, and may delay a kick while more is coming.

#![allow(missing_docs)]

use std::{
    io,
    net::{self, SocketAddr},
    sync::atomic::Ordering,
    task::{Context, Poll},
};

pub use super::send::Blocked;
use super::{
    Role, Transmit, UdpSocket, companion,
    send::{Burst, Refusal},
};
use crate::{Datagram, Direction, Error, Interface};

/// Binds a kernel socket with large buffers.
pub fn bind(address: SocketAddr) -> Result<net::UdpSocket, Error> {
    companion::bind(address)
}

/// Like [`bind`], but an IPv6 socket takes IPv4 too, whatever `net.ipv6.bindv6only` says.
pub fn bind_dual_stack(address: SocketAddr) -> Result<net::UdpSocket, Error> {
    companion::bind_dual_stack(address)
}

/// Binds one kernel socket for each of the interface's workers, all on one port.
pub fn bind_workers(
    interface: &Interface,
    address: SocketAddr,
    only_v6: bool,
) -> Result<Vec<net::UdpSocket>, Error> {
    companion::bind_group(address, interface.common().counters.len(), only_v6)
}

/// The groups that workers are dealt into in turn. Members of one receive the same queues.
pub fn shards(interface: &Interface) -> usize {
    interface
        .attached()
        .map_or(interface.common().counters.len(), |attached| attached.receivers.len())
}

/// Says whether quinn's own socket may stand in for ours, and if so assumes that it will.
pub fn bypass(interface: &Interface) -> bool {
    let common = interface.common();
    let needed =
        common.tap.is_some() || common.limiter.is_some() || common.filtered.load(Ordering::Relaxed);
    let bypass = interface.attached().is_none() && !needed;
    common.bypassed.fetch_or(bypass, Ordering::Relaxed);
    bypass
}

/// Counts datagrams that quinn's own socket has received or sent.
pub fn count_bypassed(
    interface: &Interface,
    worker: Option<usize>,
    direction: Direction,
    datagrams: usize,
    bytes: usize,
) {
    let counters = &interface.common().counters;
    let counters = &counters[worker.unwrap_or(0) % counters.len()];
    let (packet_counter, byte_counter) = match direction {
        Direction::Received => (&counters.rx_kernel_packets, &counters.rx_kernel_bytes),
        Direction::Sent => (&counters.tx_kernel_packets, &counters.tx_kernel_bytes),
    };
    packet_counter.add(datagrams);
    byte_counter.add(bytes);
}

/// Counts datagrams that `worker` handed to another, or could not.
pub fn count_handover(interface: &Interface, worker: usize, handed: usize, dropped: usize) {
    let counters = &interface.common().counters[worker];
    counters.rx_handed_over.add(handed);
    counters.rx_dropped_inbox_full.add(dropped);
}

#[derive(Debug)]
pub struct Socket(UdpSocket);

impl Socket {
    /// A worker's socket reads only that worker's queues.
    pub fn new(
        interface: &Interface,
        socket: net::UdpSocket,
        worker: Option<usize>,
    ) -> Result<Self, Error> {
        UdpSocket::new(interface, socket, Role::Quic { worker }).map(Self)
    }

    pub fn local_addr(&self) -> SocketAddr {
        self.0.0.companion.claim.local
    }

    /// Takes the whole transmit or none of it. One that cannot be sent is counted and dropped.
    #[inline]
    pub fn try_send(&self, transmit: &Transmit<'_>) -> Result<(), Blocked> {
        let mut burst = Burst::new(&self.0.0);
        let sent = burst.transmit(transmit);
        burst.finish_lazily();
        match sent {
            Ok(()) | Err(Refusal::Failed(_)) => Ok(()),
            Err(Refusal::Blocked(blocked)) => Err(blocked),
        }
    }

    pub fn poll_unblocked(&self, cx: &mut Context<'_>, blocked: Blocked) -> Poll<io::Result<()>> {
        self.0.0.poll_unblocked(cx.waker(), blocked)
    }

    /// Lends at least one and at most `max` datagrams to `each`. Wakes only the latest caller.
    #[inline]
    pub fn poll_recv(
        &self,
        cx: &mut Context<'_>,
        max: usize,
        mut each: impl FnMut(&Datagram<'_>),
    ) -> Poll<io::Result<usize>> {
        let socket = &*self.0.0;
        if max == 0 {
            return Poll::Ready(Ok(0));
        }
        for registered in [false, true] {
            // Only a connected companion reports errors, and they are ICMP's, which QUIC ignores.
            let drained = socket.receive(max, &mut each);
            match drained {
                Ok(drained) if drained.delivered > 0 => return Poll::Ready(Ok(drained.delivered)),
                Ok(drained) if !drained.more && registered => {}
                Ok(drained) if !drained.more => socket.mailbox.set_poller(cx.waker()),
                _ => {
                    cx.waker().wake_by_ref();
                    break;
                }
            }
        }
        socket.driver.check()?;
        Poll::Pending
    }
}

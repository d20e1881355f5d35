//! A UDP socket's calls for sending.

use std::{
    future::poll_fn,
    io,
    net::SocketAddr,
    sync::atomic::Ordering,
    task::{Context, Poll},
};

use qxdp_engine::{Blocked, Direction, Fill, KickTiming, SendingSocket, Transmit, Verdict};
use qxdp_wire::Datagram;
use tokio::task::coop;

use super::{
    Sender, UdpSocket,
    burst::{Burst, SendError},
    state::SocketState,
};
use crate::{modes::Datapath, sys};

/// The largest MTU that sizes a transmit. Loopback's is far larger than any packet that QUIC sends.
const MAX_JUMBO_MTU: u32 = 9216;

/// Sending. An error concerns only the call that returns it, and the socket goes on working.
impl UdpSocket {
    /// Sends one datagram to the connected peer, and returns its length.
    ///
    /// # Errors
    ///
    /// If the socket has no peer, and as for [`send_to`](Self::send_to).
    pub async fn send(&self, payload: &[u8]) -> io::Result<usize> {
        let peer = self.state.claim().peer;
        let peer = peer.ok_or_else(|| io::Error::from_raw_os_error(sys::EDESTADDRREQ))?;
        self.send_to(payload, peer).await
    }

    /// Sends one datagram, and returns its length.
    ///
    /// # Errors
    ///
    /// Those of a kernel socket: there is no route, the datagram is too large, or the firewall
    /// refuses it. Also if the socket must wait, and its runtime has shut down.
    pub async fn send_to(&self, payload: &[u8], target: SocketAddr) -> io::Result<usize> {
        self.send_batch(&[Transmit::new(target, payload)]).await?;
        Ok(payload.len())
    }

    /// Like [`send_to`](Self::send_to), but never waits.
    ///
    /// # Errors
    ///
    /// `WouldBlock` if there is no room, and as for [`send_to`](Self::send_to).
    pub fn try_send_to(&self, payload: &[u8], target: SocketAddr) -> io::Result<usize> {
        self.state.send_one(KickTiming::Now, &Transmit::new(target, payload))?;
        Ok(payload.len())
    }

    /// Sends the first of `transmits`, as many as there is room for, and returns how many.
    ///
    /// # Errors
    ///
    /// As for [`send_to`](Self::send_to), or if a transmit has too many datagrams. Like `sendmmsg`,
    /// it waits or fails only if it cannot send the first.
    pub async fn send_batch(&self, transmits: &[Transmit<'_>]) -> io::Result<usize> {
        self.retry(|burst| {
            for (index, transmit) in transmits.iter().enumerate() {
                match self.state.send(burst, transmit, None) {
                    Ok(()) => {}
                    Err(error) if index == 0 => return Err(error),
                    Err(_) => return Ok(index),
                }
            }
            Ok(transmits.len())
        })
        .await
    }

    /// Sends `count` datagrams of `len` bytes, which `fill` writes straight into their frames.
    ///
    /// `fill` gets each datagram's index and a zeroed payload, and may be called again for an
    /// index if the kernel path is full. It must not use the interface or its sockets. A datagram
    /// that needs several frames is written to a buffer, and then copied.
    ///
    /// # Errors
    ///
    /// As for [`send_to`](Self::send_to), or if `count` exceeds [`Transmit::MAX_SEGMENTS`].
    pub async fn send_in_place(
        &self,
        target: SocketAddr,
        count: usize,
        len: usize,
        mut fill: impl FnMut(usize, &mut [u8]),
    ) -> io::Result<()> {
        let transmit = Transmit::in_place(target, count, len);
        self.retry(|burst| self.state.send(burst, &transmit, Some(&mut fill))).await
    }

    /// Makes a [`Sender`], which has back-pressure of its own.
    pub fn sender(&self) -> Sender {
        Sender::new(self.state.clone())
    }

    /// Sends all of a transmit as a [`Sender`] does, or none of it.
    ///
    /// # Errors
    ///
    /// As for [`send_batch`](Self::send_batch), or `WouldBlock`. After `WouldBlock`, the same task
    /// calls [`Sender::poll_ready`] on any of the socket's senders. If it does not, the datagrams
    /// count as `tx_dropped_blocked`.
    #[inline]
    pub fn try_send(&self, transmit: &Transmit<'_>) -> io::Result<()> {
        let member = &self.state.member;
        let blocked_tasks = &member.shard().blocked_tasks;
        blocked_tasks.abandon(member.id);
        let outcome = self.state.send_one(KickTiming::Lazy, transmit);
        if let Err(SendError::Blocked(blocked)) = outcome {
            let (datagrams, _) = transmit.segments();
            blocked_tasks.record(member.id, blocked, datagrams, member.shards.now());
        }
        Ok(outcome?)
    }

    /// The most datagrams for one transmit, up to [`Transmit::MAX_SEGMENTS`].
    ///
    /// More would take the kernel several calls.
    pub fn max_transmit_segments(&self) -> usize {
        let interface = &self.state.member.interface;
        let max_segments = self.state.companion.calls.max_segments();
        match interface.mtu {
            // The kernel takes 64 KiB in one call.
            Some(mtu @ 1501..) if interface.datapath() == Datapath::Kernel => {
                max_segments.min(usize::from(u16::MAX) / mtu.min(MAX_JUMBO_MTU) as usize)
            }
            _ => max_segments,
        }
    }

    /// Whether a datagram that is too large for the path may leave in fragments.
    pub fn may_fragment(&self) -> bool {
        self.state.companion.calls.may_fragment()
    }

    /// Makes attempts until one is not blocked. Each is kicked before it returns.
    async fn retry<T>(
        &self,
        mut attempt: impl FnMut(&mut Burst<'_>) -> Result<T, SendError>,
    ) -> io::Result<T> {
        loop {
            coop::consume_budget().await;
            let outcome = attempt(&mut self.state.member.burst(KickTiming::Now));
            match outcome {
                Ok(sent) => return Ok(sent),
                Err(SendError::Failed(error)) => return Err(error),
                Err(SendError::Blocked(blocked)) => {
                    poll_fn(|cx| self.state.poll_unblocked(cx, blocked)).await?;
                }
            }
        }
    }
}

impl SocketState {
    #[inline]
    pub(super) fn send_one(
        &self,
        timing: KickTiming,
        transmit: &Transmit<'_>,
    ) -> Result<(), SendError> {
        self.send(&mut self.member.burst(timing), transmit, None)
    }

    /// Is ready once a blocked transmit is worth trying again.
    pub(super) fn poll_unblocked(
        &self,
        cx: &mut Context<'_>,
        blocked: Blocked,
    ) -> Poll<io::Result<()>> {
        let is_ready = match blocked {
            Blocked::KernelBuffer(seen) => self.companion.writers.poll_since(seen, cx.waker()),
            _ => self.member.is_unblocked(blocked, cx.waker()),
        };
        // This comes after the waker has been kept, so that a task which ends later still wakes us.
        self.member.task.check()?;
        if is_ready { Poll::Ready(Ok(())) } else { Poll::Pending }
    }

    #[inline]
    fn send(
        &self,
        burst: &mut Burst<'_>,
        transmit: &Transmit<'_>,
        fill: Option<&mut Fill<'_>>,
    ) -> Result<(), SendError> {
        self.send_remainders()?;
        let now = burst.now();
        let socket = SendingSocket {
            id: self.member.id,
            revision: self.companion.follow_options(now),
            claim: &self.claim(),
            needs_kernel: self.is_released.load(Ordering::Relaxed),
            kernel_arrival: self.kernel_arrival(transmit.destination).load(Ordering::Relaxed),
            is_quic: self.role.quic && burst.timing() == KickTiming::Lazy,
            has_train: self.has_train(transmit.destination, now),
            is_kernel_drained: &|| self.companion.is_drained(),
        };
        let mut fallbacks = 0;
        burst.send(socket, transmit, fill, &mut |transmit, verdict| {
            if verdict != (Verdict::Train { is_chosen: true }) {
                fallbacks += transmit.segments().0;
            }
            match verdict {
                Verdict::Train { is_chosen } => self.send_by_train(transmit, is_chosen, now),
                _ => self.send_behind_train(transmit),
            }
        })?;
        match fallbacks {
            0 => self.watched.outbound.end(),
            _ => self.watched.outbound.extend(fallbacks),
        }
        Ok(())
    }

    pub(super) fn send_through_companion(
        &self,
        transmit: &Transmit<'_>,
        is_chosen: bool,
    ) -> Result<(), SendError> {
        let counters = self.member.counters();
        let (count, _) = transmit.segments();
        // This is read first, so that room which appears during the call is not waited for.
        let room_signals = self.companion.writers.signals();
        let (sent, outcome) = self.send_and_count(transmit, is_chosen);
        match outcome {
            Ok(()) => Ok(()),
            Err(error) if error.kind() != io::ErrorKind::WouldBlock => {
                Err(SendError::count_failure(counters, error, count - sent))
            }
            Err(_) if sent == 0 => {
                counters.tx_blocked.add(1);
                Err(SendError::Blocked(Blocked::KernelBuffer(room_signals)))
            }
            Err(_) => {
                self.keep_remainder(transmit, sent, is_chosen);
                Ok(())
            }
        }
    }

    /// Returns the datagrams that the companion sent before any error, which are counted and captured.
    pub(super) fn send_and_count(
        &self,
        transmit: &Transmit<'_>,
        is_chosen: bool,
    ) -> (usize, io::Result<()>) {
        let counters = self.member.counters();
        let (_, size) = transmit.segments();
        let (sent, outcome) = self.companion.send(transmit);
        counters.tx_kernel_packets.add(sent);
        counters.tx_kernel_bytes.add(transmit.payloads(0, sent, size).len());
        if is_chosen {
            counters.tx_chosen_kernel_packets.add(sent);
        }
        if let Some(capture) = &self.member.interface.capture {
            let mut local = self.claim().local;
            local.set_ip(transmit.source_ip.unwrap_or(local.ip()));
            for index in 0..sent {
                let payload = transmit.payloads(index, 1, size);
                let datagram = Datagram::new(local, transmit.destination, transmit.ecn, payload);
                capture.datagram(Direction::Sent, &datagram);
            }
        }
        (sent, outcome)
    }
}

//! Sending, in as few calls as the platform allows.

use std::{
    io::{self, ErrorKind},
    net::SocketAddr,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
};

use quinn_udp::EcnCodepoint;
use qxdp_base::lock;
use qxdp_wire::Datagram;
use socket2::SockRef;
use tokio::{io::Interest, task::coop};

use super::socket::SocketState;
use crate::{tap::Direction, transmit::Transmit};

/// The most payload that one call takes, under either family.
const MAX_CALL: usize = 65_507 - 20;
const MAX_PAYLOAD: usize = 65_527;
/// `EMSGSIZE`, which has no `ErrorKind`.
const TOO_LARGE: i32 = if cfg!(windows) {
    10_040
} else if cfg!(any(target_os = "linux", target_os = "android")) {
    90
} else {
    40
};

impl SocketState {
    pub(crate) fn max_transmit_segments(&self) -> usize {
        self.udp.max_gso_segments().min(Transmit::MAX_SEGMENTS)
    }

    pub(crate) fn try_send(&self, transmit: &Transmit<'_>) -> io::Result<()> {
        self.send(transmit, transmit.segments(), true)
    }

    /// tokio takes a new socket to be full until the runtime has had a turn, so this asks the kernel.
    pub(crate) fn try_send_now(&self, transmit: &Transmit<'_>) -> io::Result<()> {
        self.send(transmit, transmit.segments(), false)
    }

    pub(crate) async fn send_batch(&self, transmits: &[Transmit<'_>]) -> io::Result<usize> {
        let Some((first, others)) = transmits.split_first() else {
            return Ok(0);
        };
        self.send_or_wait(first, first.segments()).await?;
        Ok(1 + others.iter().take_while(|transmit| self.try_send(transmit).is_ok()).count())
    }

    pub(crate) async fn send_in_place(
        &self,
        target: SocketAddr,
        count: usize,
        len: usize,
        mut fill: impl FnMut(usize, &mut [u8]),
    ) -> io::Result<()> {
        self.check(count, len)?;
        let mut contents = vec![0; count * len];
        (0..count).for_each(|index| fill(index, &mut contents[index * len..][..len]));
        self.send_or_wait(&Transmit::new(target, &contents), (count, len)).await
    }

    async fn send_or_wait(
        &self,
        transmit: &Transmit<'_>,
        segments: (usize, usize),
    ) -> io::Result<()> {
        loop {
            coop::consume_budget().await;
            self.io.writable().await?;
            match self.send(transmit, segments, true) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                outcome => return outcome,
            }
        }
    }

    /// Sends `count` datagrams of `size` bytes. Should the kernel's buffer fill part of the way
    /// through, the rest are dropped and counted.
    fn send(
        &self,
        transmit: &Transmit<'_>,
        (count, size): (usize, usize),
        will_wait: bool,
    ) -> io::Result<()> {
        self.check(count, size)?;
        let mut at_once =
            MAX_CALL.checked_div(size).unwrap_or(1).clamp(1, self.udp.max_gso_segments());
        let mut sent = 0;
        while sent < count {
            let (batch, rest) = (at_once.min(count - sent), &transmit.contents[sent * size..]);
            let contents = &rest[..rest.len().min(batch * size)];
            let part =
                Transmit { contents, segment_size: (batch > 1).then_some(size), ..*transmit };
            let outcome = match will_wait {
                true => self.io.try_io(Interest::WRITABLE, || self.call(&part)),
                false => self.call(&part),
            };
            match outcome {
                Ok(()) => {
                    sent += batch;
                    self.note_sent(&part, batch, size);
                }
                Err(error) if error.kind() == ErrorKind::WouldBlock && sent == 0 => {
                    self.interface.count().tx_blocked += 1;
                    return Err(error);
                }
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    self.interface.count().tx_dropped_other += (count - sent) as u64;
                    break;
                }
                // Not every route can segment.
                Err(_) if batch > 1 => at_once = 1,
                Err(error) => return Err(self.failed(error, count - sent)),
            }
        }
        Ok(())
    }

    fn call(&self, transmit: &Transmit<'_>) -> io::Result<()> {
        let Transmit { destination, source_ip, ecn, contents, segment_size } = *transmit;
        // The BSDs refuse an address on a connected socket, and quinn-udp always gives one.
        if !cfg!(any(target_os = "linux", windows)) && lock(&self.addresses).1 == Some(destination)
        {
            return SockRef::from(&self.io).send(contents).map(drop);
        }
        let (ecn, src_ip) =
            (EcnCodepoint::from_bits(ecn as u8), source_ip.filter(|ip| !ip.is_unspecified()));
        let transmit = quinn_udp::Transmit { destination, ecn, contents, segment_size, src_ip };
        self.udp.try_send((&self.io).into(), &transmit)
    }

    fn note_sent(&self, part: &Transmit<'_>, count: usize, size: usize) {
        let mut stats = self.interface.count();
        stats.tx_kernel_packets += count as u64;
        stats.tx_kernel_bytes += part.contents.len() as u64;
        drop(stats);
        if let Some(tap) = &self.interface.tap {
            let mut local = self.local_addr();
            part.source_ip.into_iter().for_each(|ip| local.set_ip(ip));
            for rest in (0..count).map(|index| &part.contents[index * size..]) {
                let payload = &rest[..size.min(rest.len())];
                tap.datagram(
                    Direction::Sent,
                    &Datagram::new(local, part.destination, part.ecn, payload),
                );
            }
        }
    }

    fn check(&self, count: usize, size: usize) -> io::Result<()> {
        let error = if count > Transmit::MAX_SEGMENTS {
            io::Error::new(
                ErrorKind::InvalidInput,
                "a transmit holds more than 64 datagrams: split it",
            )
        } else if size > MAX_PAYLOAD {
            io::Error::from_raw_os_error(TOO_LARGE)
        } else {
            return Ok(());
        };
        Err(self.failed(error, count))
    }

    fn failed(&self, error: io::Error, datagrams: usize) -> io::Error {
        tracing::debug!(%error, datagrams, "could not send");
        let stats = &mut *self.interface.count();
        let counter = match error.kind() {
            _ if error.raw_os_error() == Some(TOO_LARGE) => &mut stats.tx_dropped_too_large,
            ErrorKind::NetworkUnreachable | ErrorKind::HostUnreachable | ErrorKind::NetworkDown => {
                &mut stats.tx_dropped_no_route
            }
            _ => &mut stats.tx_dropped_other,
        };
        *counter = counter.saturating_add(datagrams as u64);
        error
    }
}

type Writable = Pin<Box<dyn Future<Output = io::Result<()>> + Send + Sync>>;

/// One sender's wait for room. tokio wakes every future, but only the last task that polled.
#[derive(Default)]
pub(crate) struct Turn {
    writable: Option<Writable>,
}

impl Turn {
    pub(crate) fn poll_send(
        &mut self,
        socket: &Arc<SocketState>,
        cx: &mut Context<'_>,
        transmit: &Transmit<'_>,
    ) -> Poll<io::Result<()>> {
        ready!(coop::poll_proceed(cx)).made_progress();
        loop {
            ready!(self.poll_ready(socket, cx))?;
            match socket.try_send(transmit) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                outcome => return Poll::Ready(outcome),
            }
        }
    }

    pub(crate) fn poll_ready(
        &mut self,
        socket: &Arc<SocketState>,
        cx: &mut Context<'_>,
    ) -> Poll<io::Result<()>> {
        let outcome = match socket.io.try_io(Interest::WRITABLE, || Ok(())) {
            Ok(()) => Ok(()),
            Err(_) => {
                let wait = self.writable.get_or_insert_with(|| {
                    let socket = socket.clone();
                    Box::pin(async move { socket.io.writable().await })
                });
                ready!(wait.as_mut().poll(cx))
            }
        };
        self.writable = None;
        Poll::Ready(outcome)
    }
}

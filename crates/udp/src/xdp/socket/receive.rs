//! Receiving: from the shard and from the companion in turn.

use std::{
    io::{self, IoSliceMut},
    net::SocketAddr,
    sync::atomic::Ordering,
    task::{Context, Poll, ready},
};

use qxdp_base::lock;
use qxdp_engine::{Drained, Nanos, Receiver};
use qxdp_wire::{Datagram, Protocol};
use tokio::task::coop;

use super::{
    companion::MAX_MESSAGE,
    state::{SocketState, Spare},
};
use crate::{slots::Slots, tap::Direction, transmit::RecvMeta};

/// Messages that one call reads from the companion, filtered ones included.
const MAX_READS: usize = 64;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Source {
    Shard,
    Companion,
}

impl SocketState {
    /// Lends up to `max` datagrams to `each`.
    #[inline]
    pub(super) fn receive(
        &self,
        max: usize,
        each: &mut impl FnMut(&Datagram<'_>),
    ) -> io::Result<Drained> {
        self.in_turn(|source| match source {
            Source::Shard => Ok(self.receive_from_shard(max, each)),
            Source::Companion => self.lend_from_companion(max, each),
        })
    }

    /// Fills some of the buffers, and counts those as delivered.
    #[inline]
    pub(super) fn receive_merged(
        &self,
        buffers: &mut [IoSliceMut<'_>],
        meta: &mut [RecvMeta],
    ) -> io::Result<Drained> {
        self.in_turn(|source| {
            if source == Source::Companion && buffers.iter().all(|it| it.len() >= MAX_MESSAGE) {
                let spare = lock(&self.spare);
                if spare.lent == spare.count && spare.error.is_none() {
                    return self.read_companion(buffers, meta);
                }
            }
            let mut slots = Slots::new(buffers, meta);
            let (max, each) = (slots.free(), &mut |datagram: &Datagram<'_>| slots.push(datagram));
            let drained = match source {
                Source::Shard => self.receive_from_shard(max, each),
                Source::Companion => self.lend_from_companion(max, each)?,
            };
            Ok(Drained { delivered: slots.used(), ..drained })
        })
    }

    /// Looks once, and arranges for the task to be woken if nothing was there.
    #[inline]
    pub(super) fn poll_receive(
        &self,
        cx: &mut Context<'_>,
        look: impl FnOnce() -> io::Result<Drained>,
    ) -> Poll<io::Result<usize>> {
        let budget = ready!(coop::poll_proceed(cx));
        self.readers.set_poller(cx.waker());
        let Drained { delivered, more } = look()?;
        // A caller may stop after any batch. quinn does so with a socket that it has replaced, and
        // does not come back by itself.
        if more {
            cx.waker().wake_by_ref();
        }
        match delivered {
            0 => self.task.check().map_or_else(|error| Poll::Ready(Err(error)), |()| Poll::Pending),
            _ => {
                budget.made_progress();
                Poll::Ready(Ok(delivered))
            }
        }
    }

    /// Reads from the first source that has something.
    #[inline]
    fn in_turn(&self, mut read: impl FnMut(Source) -> io::Result<Drained>) -> io::Result<Drained> {
        let (mut order, mut more) = ([Source::Shard, Source::Companion], false);
        if self.kernel_first.load(Ordering::Relaxed) {
            order.reverse();
        }
        for source in order {
            if !self.may_hold(source) {
                continue;
            }
            if source == Source::Companion && self.companion_must_wait() {
                more = true;
                continue;
            }
            let drained = read(source)?;
            if source == Source::Companion {
                self.companion_was_read(drained.delivered);
            }
            more |= drained.more;
            if drained.delivered > 0 {
                self.kernel_first.store(source == Source::Shard, Ordering::Relaxed);
                more |= source == order[0] && self.may_hold(order[1]);
                return Ok(Drained { more, ..drained });
            }
        }
        Ok(Drained { delivered: 0, more })
    }

    #[inline]
    fn may_hold(&self, source: Source) -> bool {
        match source {
            Source::Companion => self.companion.may_be_readable(),
            Source::Shard => {
                self.shards.all[self.home].has_queues() || self.readers.woken.load(Ordering::SeqCst)
            }
        }
    }

    #[inline]
    fn receive_from_shard(&self, max: usize, each: &mut impl FnMut(&Datagram<'_>)) -> Drained {
        let (has_queues, woken) = (self.shards.all[self.home].has_queues(), &self.readers.woken);
        let mut awaited = None;
        let drained = self.shards.with_receiver(self.home, |receiver| {
            let drained = receiver.receive(self.id, max, each);
            if drained.delivered == 0 && drained.more {
                awaited = receiver.awaited_renewal(self.id);
            }
            // Under the lock, so that no datagram arrives in between.
            if !has_queues && !drained.more {
                woken.store(false, Ordering::SeqCst);
            }
            drained
        });
        if drained.delivered > 0 {
            self.task.note_traffic();
        } else if let Some(slot) = awaited {
            self.await_renewal(slot);
        }
        drained
    }

    #[cold]
    fn lend_from_companion(
        &self,
        max: usize,
        each: &mut impl FnMut(&Datagram<'_>),
    ) -> io::Result<Drained> {
        let Spare { buffer, meta, lent, count, error } = &mut *lock(&self.spare);
        error.take().map_or(Ok(()), Err)?;
        if buffer.is_empty() {
            *buffer = vec![0; MAX_MESSAGE];
        }
        // A read that fills the one buffer leaves the companion readable, as `spare` then is.
        let (mut delivered, mut reads) = (0, 0);
        while delivered < max && reads < MAX_READS && self.companion.may_be_readable() {
            if lent == count {
                let buffers = &mut [IoSliceMut::new(buffer)];
                let read = self.read_companion(buffers, std::slice::from_mut(meta));
                reads += 1;
                *lent = 0;
                *count = 0;
                match read {
                    Ok(Drained { delivered: 0, .. }) => continue,
                    Ok(_) => *count = meta.len.div_ceil(meta.stride).max(1),
                    Err(later) if delivered > 0 => {
                        *error = Some(later);
                        break;
                    }
                    Err(error) => return Err(error),
                }
            }
            let start = *lent * meta.stride;
            *lent += 1;
            delivered += 1;
            each(&self.datagram(meta, &buffer[start..meta.len.min(start + meta.stride)]));
        }
        Ok(Drained { delivered, more: self.companion.may_be_readable() })
    }

    /// Reads straight into buffers that each hold any message. The caller has locked `spare`.
    fn read_companion(
        &self,
        buffers: &mut [IoSliceMut<'_>],
        meta: &mut [RecvMeta],
    ) -> io::Result<Drained> {
        let (slots, mut used) = (buffers.len().min(meta.len()), 0);
        let each = |buffers: &mut [IoSliceMut<'_>], index: usize, mut message: RecvMeta, device| {
            let (earlier, [buffer, ..]) = buffers.split_at_mut(index) else {
                return;
            };
            if !self.screen(buffer, &mut message, device) {
                return;
            }
            if let Some(gap) = earlier.get_mut(used) {
                gap[..message.len].copy_from_slice(&buffer[..message.len]);
            }
            meta[used] = message;
            used += 1;
        };
        self.companion.receive(&mut buffers[..slots], self.counters(), each)?;
        Ok(Drained { delivered: used, more: self.companion.may_be_readable() })
    }

    /// Filters, counts, taps and steers the datagrams of a message. Says whether any is left.
    fn screen(&self, buffer: &mut [u8], message: &mut RecvMeta, device: u32) -> bool {
        let (interface, counters, now) = (&self.interface, self.counters(), self.shards.now());
        let (mut packets, mut bytes) = (0, 0);
        let mut left = retain(buffer, message, |message, payload| {
            if !interface.admits(message.source.ip(), counters, now) {
                return false;
            }
            packets += 1;
            bytes += payload.len();
            if let Some(tap) = &interface.tap {
                tap.datagram(Direction::Received, &self.datagram(message, payload));
            }
            true
        });
        counters.rx_kernel_packets.add(packets);
        counters.rx_kernel_bytes.add(bytes);
        if left && self.is_steered {
            left = self.shards.with_receiver(self.home, |receiver: &mut Receiver| {
                retain(buffer, message, |message, payload| {
                    let other = receiver.steer(self.id, payload);
                    other
                        .map(|to| receiver.post(to, &self.datagram(message, payload), None))
                        .is_none()
                })
            });
        }
        // This comes last, since another worker may take the lease to mean that it has the datagram.
        if packets > 0 {
            self.note_delivery(message, device, now);
        }
        left
    }

    /// The kernel has delivered a message, so its flow has earned a lease if it asked for one.
    fn note_delivery(&self, message: &RecvMeta, device: u32, now: Nanos) {
        let Some(attached) = self.interface.attached() else {
            return;
        };
        let local = SocketAddr::new(message.destination_ip, self.claim().port());
        if attached.leases.grant(Protocol::Udp, local, message.source, device) {
            self.has_leases.store(true, Ordering::Relaxed);
        } else if !message.source.ip().to_canonical().is_loopback() {
            self.kernel_arrival(message.source).store(now, Ordering::Relaxed);
        }
    }

    fn datagram<'a>(&self, message: &RecvMeta, payload: &'a [u8]) -> Datagram<'a> {
        let mut destination: SocketAddr = self.claim().local;
        destination.set_ip(message.destination_ip);
        Datagram::new(message.source, destination, message.ecn, payload)
    }
}

/// Removes the datagrams that `keep` refuses from a message, and says whether any is left.
#[inline]
fn retain(
    buffer: &mut [u8],
    message: &mut RecvMeta,
    mut keep: impl FnMut(&RecvMeta, &[u8]) -> bool,
) -> bool {
    let (mut len, mut any) = (0, false);
    for start in (0..message.len.max(1)).step_by(message.stride) {
        let range = start..message.len.min(start + message.stride);
        if keep(message, &buffer[range.clone()]) {
            if len != start {
                buffer.copy_within(range.clone(), len);
            }
            len += range.len();
            any = true;
        }
    }
    message.len = len;
    any
}

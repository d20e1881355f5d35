//! Receiving through the companion, with all that the XDP program would have done: filtering,
//! steering to a worker, and asking for a lease.

use std::{
    io::{self, IoSliceMut},
    net::SocketAddr,
    slice,
    sync::atomic::Ordering,
};

use qxdp_engine::{Direction, Drained, Nanos};
use qxdp_wire::{Datagram, Protocol};

use super::{RecvMeta, companion::MAX_MESSAGE_BYTES, sink::Sink, state::SocketState};
use crate::lock::lock;

/// The most messages that one call reads, so that a flood of filtered ones cannot hold it up.
const MAX_READS: usize = 64;
/// Enough of a QUIC packet to tell its connection from the flow's others.
const QUIC_HEAD_BYTES: usize = 14;

/// One message from the companion, for a reader whose own buffers are not large enough.
#[derive(Default)]
pub(super) struct MessageBuffer {
    /// Is allocated at the first use.
    bytes: Vec<u8>,
    meta: RecvMeta,
    /// The datagrams in the message, and how many of those a reader has had.
    count: usize,
    read: usize,
    /// An error that ended a batch, and is yet to be reported.
    error: Option<io::Error>,
}

impl MessageBuffer {
    pub(super) fn unread(&self) -> usize {
        self.count - self.read
    }
}

impl SocketState {
    pub(super) fn receive_from_companion(&self, sink: &mut impl Sink) -> io::Result<Drained> {
        // The lock also keeps the reads of several tasks in order.
        let mut message = lock(&self.message_buffer);
        if let Some(error) = message.error.take() {
            return Err(error);
        }
        let direct = match message.unread() {
            0 => sink.fill_directly(|buffers, meta| self.read_companion(buffers, meta)),
            _ => None,
        };
        let delivered = direct.unwrap_or_else(|| self.read_through_buffer(&mut message, sink))?;
        drop(message);
        self.companion_was_read(delivered);
        self.follow_spill(delivered);
        Ok(Drained { delivered, more: self.companion.may_be_readable() })
    }

    #[cold]
    fn read_through_buffer(
        &self,
        message: &mut MessageBuffer,
        sink: &mut impl Sink,
    ) -> io::Result<usize> {
        message.bytes.resize(MAX_MESSAGE_BYTES, 0);
        let max = sink.room();
        let mut delivered = 0;
        let mut reads = 0;
        // A read that fills our one buffer never shows the companion to be empty. So the companion
        // still counts as readable while the buffer has datagrams left, and readers come back.
        while delivered < max && reads < MAX_READS && self.companion.may_be_readable() {
            if message.unread() == 0 {
                reads += 1;
                let buffers = &mut [IoSliceMut::new(&mut message.bytes)];
                match self.read_companion(buffers, slice::from_mut(&mut message.meta)) {
                    Ok(0) => continue,
                    Ok(_) => {}
                    Err(error) if delivered == 0 => return Err(error),
                    Err(error) => {
                        message.error = Some(error);
                        break;
                    }
                }
                message.count = message.meta.len.div_ceil(message.meta.stride).max(1);
                message.read = 0;
            }
            let RecvMeta { len, stride, .. } = message.meta;
            let start = message.read * stride;
            message.read += 1;
            delivered += 1;
            sink.push(
                &self.datagram(&message.meta, &message.bytes[start..len.min(start + stride)]),
            );
        }
        Ok(delivered)
    }

    /// Reads into buffers that each hold any message, and returns how many it has filled.
    fn read_companion(
        &self,
        buffers: &mut [IoSliceMut<'_>],
        meta: &mut [RecvMeta],
    ) -> io::Result<usize> {
        let is_shared = self.deals_datagrams && !self.role.has_kernel_group();
        let _in_order = is_shared.then(|| lock(&self.member.interface.reading_shared_socket));
        let slots = buffers.len().min(meta.len());
        let mut used = 0;
        let each = |buffers: &mut [IoSliceMut<'_>], index: usize, mut message: RecvMeta, device| {
            let (earlier, [buffer, ..]) = buffers.split_at_mut(index) else {
                return;
            };
            if !self.screen(buffer, &mut message, device) {
                return;
            }
            // An earlier message was taken out whole, so this one moves down into its buffer.
            if let Some(gap) = earlier.get_mut(used) {
                gap[..message.len].copy_from_slice(&buffer[..message.len]);
            }
            meta[used] = message;
            used += 1;
        };
        self.companion.receive(&mut buffers[..slots], self.member.counters(), each)?;
        Ok(used)
    }

    /// Filters, counts, captures and deals the datagrams of a message. Says whether any is left.
    fn screen(&self, buffer: &mut [u8], message: &mut RecvMeta, device: u32) -> bool {
        let interface = &self.member.interface;
        let counters = self.member.counters();
        let now = self.member.shards.now();
        let mut admitted = 0;
        let mut has_any = retain(buffer, message, |message, payload| {
            if !interface.filter.admits(message.source.ip(), counters, now) {
                return false;
            }
            admitted += 1;
            if let Some(capture) = &interface.capture {
                capture.datagram(Direction::Received, &self.datagram(message, payload));
            }
            true
        });
        if !has_any {
            return false;
        }
        counters.rx_kernel_packets.add(admitted);
        counters.rx_kernel_bytes.add(message.len);
        self.watched.inbound.extend(admitted);
        // Dealing moves the datagrams. As in the kernel, the first of a message stands for all.
        let head: Option<[u8; QUIC_HEAD_BYTES]> =
            buffer[..message.len].first_chunk().copied().filter(|_| self.role.quic);
        if self.deals_datagrams {
            has_any = self.deal(buffer, message);
        }
        // This comes last, since another worker may take the lease to mean that it has the datagram.
        self.note_delivery(message, device, head.as_ref().map(|head| &head[..]), now);
        has_any
    }

    /// Moves datagrams to the inboxes of the group's members. Says whether any is left for us.
    fn deal(&self, buffer: &mut [u8], message: &mut RecvMeta) -> bool {
        let id = self.member.id;
        let mut ingress = self.member.shards.ingress(self.member.home);
        retain(buffer, message, |message, payload| {
            let datagram = self.datagram(message, payload);
            let recipient = if self.role.has_kernel_group() {
                // The kernel has chosen by flow, and only the payload can overrule that.
                ingress.member_named_by(id, payload).filter(|recipient| recipient.socket != id)
            } else {
                // Our own go to our inbox too, behind those that other readers have put there.
                ingress.member_for(id, &datagram)
            };
            if let Some(recipient) = recipient {
                ingress.enqueue(recipient, &datagram, None);
            }
            recipient.is_none()
        })
    }

    /// The kernel has delivered a message, so its flow has earned a lease if it asked for one.
    fn note_delivery(&self, message: &RecvMeta, device: u32, quic: Option<&[u8]>, now: Nanos) {
        let Some(attached) = self.member.interface.attached() else {
            return;
        };
        let local = SocketAddr::new(message.destination_ip, self.claim().port());
        if attached.leases.grant(self.member.id, Protocol::Udp, local, message.source, device, quic)
        {
            self.has_leases.store(true, Ordering::Relaxed);
        } else if !message.source.ip().to_canonical().is_loopback() {
            // The XDP program did not see this flow, so NAT may have translated it. Replies must
            // then not take a route that other peers share.
            self.kernel_arrival(message.source).store(now, Ordering::Relaxed);
        }
    }

    fn datagram<'a>(&self, message: &RecvMeta, payload: &'a [u8]) -> Datagram<'a> {
        let mut destination = self.claim().local;
        destination.set_ip(message.destination_ip);
        Datagram::new(message.source, destination, message.ecn, payload)
    }
}

/// Removes the datagrams that `keep` refuses from a message, and says whether any is left.
///
/// The length cannot say that, since a datagram may be empty.
#[inline]
fn retain(
    buffer: &mut [u8],
    message: &mut RecvMeta,
    mut keep: impl FnMut(&RecvMeta, &[u8]) -> bool,
) -> bool {
    let mut kept_len = 0;
    let mut has_any = false;
    for start in (0..message.len.max(1)).step_by(message.stride) {
        let range = start..message.len.min(start + message.stride);
        if keep(message, &buffer[range.clone()]) {
            if kept_len != start {
                buffer.copy_within(range.clone(), kept_len);
            }
            kept_len += range.len();
            has_any = true;
        }
    }
    message.len = kept_len;
    has_any
}

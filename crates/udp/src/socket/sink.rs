//! Where received datagrams go: to a caller's closure, or merged into its buffers.

use std::io::{self, IoSliceMut};

use qxdp_wire::Datagram;

use super::{RecvMeta, companion::MAX_MESSAGE_BYTES};

pub(super) trait Sink {
    /// How many datagrams one read may give it.
    fn room(&self) -> usize;

    fn push(&mut self, datagram: &Datagram<'_>);

    /// Lets `read` write messages straight into the caller's buffers, and say how many it has used.
    ///
    /// `None` unless the sink has buffers that each hold any message.
    fn fill_directly(
        &mut self,
        _read: impl FnOnce(&mut [IoSliceMut<'_>], &mut [RecvMeta]) -> io::Result<usize>,
    ) -> Option<io::Result<usize>> {
        None
    }
}

/// Lends up to `max` datagrams to `each`.
pub(super) struct Lend<F> {
    pub(super) max: usize,
    pub(super) each: F,
}

impl<F: FnMut(&Datagram<'_>)> Sink for Lend<F> {
    #[inline]
    fn room(&self) -> usize {
        self.max
    }

    #[inline]
    fn push(&mut self, datagram: &Datagram<'_>) {
        (self.each)(datagram);
    }
}

/// A caller's buffers. A QUIC library allocates once for each that is filled, so a run of datagrams
/// from one peer shares one.
pub(super) struct Slots<'a, 'b> {
    buffers: &'a mut [IoSliceMut<'b>],
    meta: &'a mut [RecvMeta],
    used: usize,
}

impl<'a, 'b> Slots<'a, 'b> {
    #[inline]
    pub(super) fn new(buffers: &'a mut [IoSliceMut<'b>], meta: &'a mut [RecvMeta]) -> Self {
        Self { buffers, meta, used: 0 }
    }

    #[inline]
    pub(super) fn used(&self) -> usize {
        self.used
    }
}

impl Sink for Slots<'_, '_> {
    /// Each datagram may need a slot of its own.
    #[inline]
    fn room(&self) -> usize {
        self.buffers.len().min(self.meta.len()) - self.used
    }

    fn fill_directly(
        &mut self,
        read: impl FnOnce(&mut [IoSliceMut<'_>], &mut [RecvMeta]) -> io::Result<usize>,
    ) -> Option<io::Result<usize>> {
        let fits_any = self.buffers.iter().all(|buffer| buffer.len() >= MAX_MESSAGE_BYTES);
        fits_any.then(|| read(self.buffers, self.meta).inspect(|&used| self.used = used))
    }

    #[inline]
    fn push(&mut self, datagram: &Datagram<'_>) {
        let Datagram { source, destination, ecn, payload, .. } = *datagram;
        if let Some(last) = self.used.checked_sub(1) {
            let (slot, buffer) = (&mut self.meta[last], &mut self.buffers[last]);
            let same_flow =
                (slot.source, slot.destination_ip, slot.ecn) == (source, destination.ip(), ecn);
            // Only the last datagram of a slot may be short.
            let continues = (1..=slot.stride).contains(&payload.len())
                && slot.len > 0
                && slot.len % slot.stride == 0;
            if same_flow
                && continues
                && let Some(room) = buffer.get_mut(slot.len..slot.len + payload.len())
            {
                room.copy_from_slice(payload);
                slot.len += payload.len();
                return;
            }
        }
        self.meta[self.used] = RecvMeta::copy(datagram, &mut self.buffers[self.used]);
        self.used += 1;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn merging_keeps_every_boundary_and_sender() {
        let sent = [
            (1, 1200),
            (1, 1200),
            (1, 300),
            (1, 1200),
            (2, 1200),
            (2, 1400),
            (2, 0),
            (2, 1),
            (3, 1400),
            (3, 1400),
        ];
        let mut memory = [[0; 2750]; 10];
        let mut buffers = memory.each_mut().map(|buffer| IoSliceMut::new(buffer));
        let mut meta = [RecvMeta::default(); 10];
        let mut slots = Slots::new(&mut buffers, &mut meta);
        for (port, len) in sent {
            let addr = ([192, 0, 2, 1], port).into();
            slots.push(&Datagram::new(addr, addr, Default::default(), &vec![port as u8; len]));
        }
        assert_eq!(slots.used(), 8);

        let mut received = Vec::new();
        for (meta, buffer) in meta.iter().zip(&buffers).take(8) {
            for datagram in buffer[..meta.len].chunks(meta.stride) {
                assert!(datagram.iter().all(|&byte| byte == meta.source.port() as u8));
                received.push((meta.source.port(), datagram.len()));
            }
        }
        assert!(received.iter().eq(sent.iter().filter(|(_, len)| *len > 0)));
    }
}

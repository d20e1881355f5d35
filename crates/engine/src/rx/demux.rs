//! Finds the socket of each frame, and keeps the datagrams that cannot be lent in place.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    task::Waker,
};

use foldhash::HashMap;
use qxdp_wire::{Datagram, ParseError, Protocol, Verify};

use super::{
    inbox::Inbox,
    table::{Recipient, Table},
};
use crate::{
    claim::SocketId,
    lease::{
        Picks,
        entry::{IS_PICKED, MARK},
    },
    shard::ShardConfig,
    stats::Counters,
    tap::{Direction, Tap},
};

pub(super) struct Demux {
    pub(super) shard: usize,
    /// Every socket of the interface.
    pub(super) table: Table,
    /// The sockets whose home this shard is.
    pub(super) sockets: HashMap<SocketId, LocalSocket>,
    pub(super) outbox: Inbox,
    pub(super) counters: Arc<Counters>,
    picks: Arc<Picks>,
    tap: Option<Tap>,
}

pub(super) struct LocalSocket {
    pub(super) inbox: Inbox,
    pub(super) waker: Waker,
    pub(super) verify: Verify,
    /// As in [`SocketEntry`](super::SocketEntry).
    pub(super) buffer_bytes: Arc<AtomicUsize>,
}

impl Demux {
    pub(super) fn new(config: &ShardConfig) -> Self {
        Self {
            shard: config.index,
            table: Table::new(config.index, config.seed),
            sockets: HashMap::default(),
            outbox: Inbox::default(),
            counters: config.counters.clone(),
            picks: config.picks.clone(),
            tap: config.tap.clone(),
        }
    }

    /// Finds a frame's datagram and its socket, or counts why there is none.
    ///
    /// Which checksums matter depends on the socket, which is known only after parsing. So the frame
    /// is parsed as `reader_verify` says, which suits the socket that probably owns it.
    #[inline(always)]
    pub(super) fn classify<'a>(
        &mut self,
        frame: &'a [u8],
        device: u32,
        is_virtual: bool,
        reader_verify: Verify,
    ) -> Option<(Recipient, Datagram<'a>)> {
        if let Some(tap) = &self.tap {
            tap(Direction::Received, frame);
        }
        let counters = &self.counters;
        let count_error = |error| counters.count_unreadable(error);
        let strictest = if is_virtual { Verify::Finished } else { Verify::All };
        let verify = if reader_verify == Verify::All { strictest } else { reader_verify };
        let (protocol, parsed) = match Datagram::parse(frame, verify) {
            Err(ParseError::Unsupported) => (Protocol::Tcp, Datagram::parse_tcp(frame, strictest)),
            parsed => (Protocol::Udp, parsed),
        };
        let mut datagram = parsed.map_err(count_error).ok()?;

        let picked = marked_slot(frame, IS_PICKED).and_then(|slot| self.picks.get(slot));
        let Some((to, claim)) = self.table.find(protocol, &datagram, device, picked) else {
            counters.rx_dropped_no_socket.add(1);
            return None;
        };
        if protocol == Protocol::Udp && claim.verify == Verify::All && reader_verify != Verify::All
        {
            // The frame is for another socket than the reader, and that one is stricter.
            check(frame, strictest).map_err(count_error).ok()?;
        }
        datagram.source = claim.present(datagram.source, device);
        datagram.destination = claim.present(datagram.destination, device);
        Some((to, datagram))
    }

    pub(super) fn enqueue(
        &mut self,
        to: Recipient,
        datagram: &Datagram<'_>,
        after_renewal: Option<u32>,
    ) {
        let counters = &self.counters;
        if to.home != self.shard {
            if self.outbox.push(to, datagram, after_renewal, 0) {
                counters.rx_handed_over.add(1);
            } else {
                counters.rx_dropped_inbox_full.add(1);
            }
            return;
        }
        let Some(LocalSocket { inbox, waker, buffer_bytes, .. }) = self.sockets.get_mut(&to.socket)
        else {
            counters.rx_dropped_no_socket.add(1);
            return;
        };
        if !inbox.push(to, datagram, after_renewal, buffer_bytes.load(Ordering::Relaxed)) {
            counters.rx_dropped_inbox_full.add(1);
        } else if inbox.len() == 1 {
            // A reader does not sleep until it has emptied its inbox, so one wake-up is enough.
            waker.wake_by_ref();
        }
    }
}

/// This is kept out of line, so that the packet path holds only one copy of the parser.
#[inline(never)]
fn check(frame: &[u8], verify: Verify) -> Result<(), ParseError> {
    Datagram::parse(frame, verify).map(drop)
}

/// The slot of the frame's lease, if the XDP program has marked the frame with `flag`.
///
/// The mark replaces the destination MAC address, which has served its purpose by then.
#[inline]
pub(super) fn marked_slot(frame: &[u8], flag: u8) -> Option<u32> {
    match *frame.first_chunk()? {
        [MARK, flags, a, b, c, d] if flags & flag != 0 => Some(u32::from_ne_bytes([a, b, c, d])),
        _ => None,
    }
}

//! Keeps a flow's datagrams in order while one of them renews its lease through the kernel.
//!
//! That datagram reaches the companion, and its neighbours reach a ring. Either side can be seen
//! first, since a driver publishes its ring only at the end of a poll, and may hand packets to the
//! kernel before or after that. Two rules put it back in its place:
//!
//! - The companion is read only after the frames that the XDP program had redirected when the
//!   companion was found readable.
//! - The program marks the frame that follows a renewal. That frame waits in its inbox, with all
//!   behind it, until the renewal has been read.

use std::{sync::atomic::Ordering, thread};

use qxdp_engine::{MILLISECOND, Nanos};

use super::{overload::Overload, state::SocketState};
use crate::lock::lock;

/// How long the companion waits for the rings, which are served meanwhile.
const COMPANION_WAIT: Nanos = 20 * MILLISECOND;
/// How long the rings wait for a renewal, which the firewall may have dropped.
const RENEWAL_WAIT: Nanos = 2 * MILLISECOND;
/// After a wait in vain, none follows for this long. So peers whose renewals never arrive can hold
/// a socket up for a hundredth of its time at most.
const RESPITE_TIME: Nanos = 200 * MILLISECOND;

#[derive(Default)]
pub(super) struct Merge {
    companion: CompanionTurn,
    /// When the wait for the current renewal began.
    waiting_since: Option<Nanos>,
    respite_until: Nanos,
    overload: Overload,
}

#[derive(Clone, Copy, Default)]
enum CompanionTurn {
    /// It has been empty since it was last read.
    #[default]
    Idle,
    /// It waits until the rings have been read up to the bookmark.
    Behind { bookmark: u64, deadline: Nanos },
    /// It is read in turn with the rings, until it is empty.
    Open,
}

impl SocketState {
    /// Whether frames on the rings belong before what the companion holds.
    #[inline]
    pub(super) fn companion_must_wait(&self) -> bool {
        self.has_leases.load(Ordering::Relaxed) && self.is_companion_behind()
    }

    /// Call this after each read of the companion, with the number of datagrams that it gave.
    #[inline]
    pub(super) fn companion_was_read(&self, count: usize) {
        let Some(attached) = self.member.interface.attached() else {
            return;
        };
        if !self.has_leases.load(Ordering::Relaxed) {
            return;
        }
        let is_empty = !self.companion.may_be_readable();
        let mut merge = lock(&self.merge);
        if is_empty {
            merge.companion = CompanionTurn::Idle;
        }
        if let Some(sheds) = merge.overload.note_read(count, is_empty, self.member.shards.now()) {
            attached.leases.shed_new_flows(self.claim().port(), sheds);
        }
    }

    /// Has the companion read for the renewal in `slot`, or lets the inbox go on without it.
    #[cold]
    pub(super) fn await_renewal(&self, slot: u32) {
        let now = self.member.shards.now();
        let mut merge = lock(&self.merge);
        let is_pending = self
            .member
            .interface
            .attached()
            .is_some_and(|attached| attached.leases.is_renewing(slot));
        if is_pending && now >= merge.respite_until {
            let since = *merge.waiting_since.get_or_insert(now);
            if now < since + RENEWAL_WAIT {
                merge.companion = CompanionTurn::Open;
                drop(merge);
                self.companion.expect_arrival();
                // The thread that is to deliver it may be waiting for this core.
                if since < now {
                    thread::yield_now();
                }
                return;
            }
            merge.respite_until = now + RESPITE_TIME;
        }
        merge.waiting_since = None;
        drop(merge);
        self.member.shards.ingress(self.member.home).stop_waiting(self.member.id);
    }

    fn is_companion_behind(&self) -> bool {
        let now = self.member.shards.now();
        let turn = lock(&self.merge).companion;
        let ingress = self.member.shards.ingress(self.member.home);
        let (bookmark, deadline) = match turn {
            CompanionTurn::Idle => (ingress.bookmark(), now + COMPANION_WAIT),
            CompanionTurn::Behind { bookmark, deadline } => (bookmark, deadline),
            CompanionTurn::Open => return false,
        };
        let turn = if now < deadline && !ingress.has_read_up_to(self.member.id, bookmark) {
            CompanionTurn::Behind { bookmark, deadline }
        } else {
            CompanionTurn::Open
        };
        lock(&self.merge).companion = turn;
        matches!(turn, CompanionTurn::Behind { .. })
    }
}

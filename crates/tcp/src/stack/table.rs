//! A stack's handshakes and connections, by their ends and by their timers.

use std::{
    collections::BTreeSet,
    ops::{Index, IndexMut},
    sync::Arc,
};

use foldhash::HashMap;
use slab::Slab;
use smoltcp::wire::TcpSeqNumber;

use super::{connection::Connection, handshake::Syn, time::Nanos};
use crate::{
    directory::Directory,
    ends::{Ends, Path},
};

/// Names an entry until it is removed.
pub(crate) type Token = usize;

pub(super) enum Phase {
    HalfOpen(HalfOpen),
    Open(Box<Open>),
}

#[derive(Clone, Copy)]
pub(super) struct HalfOpen {
    pub(super) path: Path,
    pub(super) syn: Syn,
    pub(super) initial: TcpSeqNumber,
    /// When the SYN-ACK was sent, if it was sent only once and we remember it.
    pub(super) answered_at: Option<Nanos>,
    pub(super) tries: u32,
}

pub(super) struct Open {
    pub(super) connection: Connection,
    pub(super) holder: Holder,
    /// It is in the queue of those that may have something to send.
    pub(super) is_scheduled: bool,
}

impl Open {
    pub(super) fn new(connection: Connection, holder: Holder) -> Box<Self> {
        Box::new(Self { connection, holder, is_scheduled: false })
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Holder {
    /// It waits to be accepted.
    Listener,
    Stream,
    /// Its stream has been dropped. It is reset at the deadline, which moves on whenever fewer bytes
    /// are unacknowledged than before.
    Nobody {
        unacknowledged: usize,
        deadline: Nanos,
    },
}

struct Entry {
    /// `None` once segments no longer reach it.
    ends: Option<Ends>,
    timer: Option<Nanos>,
    phase: Phase,
}

pub(super) struct Table {
    entries: Slab<Entry>,
    by_ends: HashMap<Ends, Token>,
    timers: BTreeSet<(Nanos, Token)>,
    pub(super) directory: Arc<Directory>,
    pub(super) worker: usize,
}

impl Table {
    pub(super) fn new(directory: Arc<Directory>, worker: usize) -> Self {
        let (entries, by_ends, timers) = Default::default();
        Self { entries, by_ends, timers, directory, worker }
    }

    #[inline]
    pub(super) fn find(&self, ends: &Ends) -> Option<Token> {
        self.by_ends.get(ends).copied()
    }

    /// Whether segments can reach any entry.
    pub(super) fn has_peers(&self) -> bool {
        !self.by_ends.is_empty()
    }

    pub(super) fn tokens(&self) -> Vec<Token> {
        self.entries.iter().map(|(token, _)| token).collect()
    }

    pub(super) fn insert(&mut self, ends: Ends, phase: Phase) -> Token {
        let token = self.entries.insert(Entry { ends: Some(ends), timer: None, phase });
        self.by_ends.insert(ends, token);
        self.directory.record(ends, self.worker);
        token
    }

    /// Keeps an entry only for its stream to read. Returns its ends the first time.
    pub(super) fn unlink(&mut self, token: Token) -> Option<Ends> {
        let entry = &mut self.entries[token];
        if let Some(at) = entry.timer.take() {
            self.timers.remove(&(at, token));
        }
        let ends = entry.ends.take()?;
        self.by_ends.remove(&ends);
        self.directory.erase(&ends, self.worker);
        Some(ends)
    }

    pub(super) fn is_linked(&self, token: Token) -> bool {
        self.entries[token].ends.is_some()
    }

    pub(super) fn remove(&mut self, token: Token) -> Phase {
        self.unlink(token);
        self.entries.remove(token).phase
    }

    /// Has the entry's timer fire no later than `at`.
    ///
    /// Most packets only put a deadline off, so they cost nothing here. The timer then fires early.
    #[inline]
    pub(super) fn arm(&mut self, token: Token, at: Nanos) {
        let timer = &mut self.entries[token].timer;
        if timer.is_none_or(|armed| at < armed) {
            if let Some(armed) = timer.replace(at) {
                self.timers.remove(&(armed, token));
            }
            self.timers.insert((at, token));
        }
    }

    pub(super) fn next_timer(&self) -> Option<Nanos> {
        self.timers.first().map(|&(at, _)| at)
    }

    pub(super) fn pop_expired(&mut self, now: Nanos) -> Option<Token> {
        self.next_timer().filter(|&at| at <= now)?;
        let (_, token) = self.timers.pop_first()?;
        self.entries[token].timer = None;
        Some(token)
    }
}

impl Index<Token> for Table {
    type Output = Phase;

    #[inline]
    fn index(&self, token: Token) -> &Phase {
        &self.entries[token].phase
    }
}

impl IndexMut<Token> for Table {
    #[inline]
    fn index_mut(&mut self, token: Token) -> &mut Phase {
        &mut self.entries[token].phase
    }
}

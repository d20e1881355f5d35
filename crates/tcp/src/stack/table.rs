//! A stack's handshakes and connections, by their addresses and by their timers.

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
    addresses::{FourTuple, Path},
    directory::Directory,
};

/// Names an entry until it is removed.
pub(crate) type Token = usize;

pub(super) enum Phase {
    HalfOpen(HalfOpen),
    Open(Box<Open>),
}

impl Phase {
    #[inline]
    pub(super) fn expect_open(&mut self) -> &mut Open {
        match self {
            Self::Open(open) => open,
            Self::HalfOpen(_) => unreachable!("only connections are scheduled or given to streams"),
        }
    }
}

/// A handshake whose SYN has been answered.
#[derive(Clone, Copy)]
pub(super) struct HalfOpen {
    pub(super) path: Path,
    pub(super) syn: Syn,
    /// The sequence number of our SYN-ACK.
    pub(super) initial: TcpSeqNumber,
    /// When the SYN-ACK was sent, if it was sent only once and we remember it.
    pub(super) answered_at: Option<Nanos>,
    /// The SYN-ACKs that have been sent, apart from answers to a repeated SYN.
    pub(super) tries: u32,
}

impl HalfOpen {
    pub(super) fn new(path: Path, syn: Syn, initial: TcpSeqNumber) -> Self {
        Self { path, syn, initial, answered_at: None, tries: 0 }
    }
}

pub(super) struct Open {
    pub(super) connection: Connection,
    pub(super) owner: Owner,
    /// The connection is in the stack's queue for a turn.
    pub(super) is_scheduled: bool,
}

impl Open {
    pub(super) fn new(connection: Connection, owner: Owner) -> Box<Self> {
        Box::new(Self { connection, owner, is_scheduled: false })
    }
}

/// Who has the right to read and write a connection.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Owner {
    /// The connection waits to be accepted.
    Listener,
    Stream,
    /// The stream has been dropped, and the connection is closing by itself. It is reset at the
    /// deadline, which moves on whenever fewer bytes are unacknowledged than before.
    Orphan {
        unacknowledged: usize,
        deadline: Nanos,
    },
}

struct Entry {
    /// `None` once the entry has been unlinked.
    tuple: Option<FourTuple>,
    timer: Option<Nanos>,
    phase: Phase,
}

/// The table keeps the port's directory in step with its own addresses.
pub(super) struct Table {
    entries: Slab<Entry>,
    by_tuple: HashMap<FourTuple, Token>,
    timers: BTreeSet<(Nanos, Token)>,
    pub(super) directory: Arc<Directory>,
    pub(super) worker: usize,
}

impl Table {
    pub(super) fn new(directory: Arc<Directory>, worker: usize) -> Self {
        Self {
            entries: Slab::new(),
            by_tuple: HashMap::default(),
            timers: BTreeSet::new(),
            directory,
            worker,
        }
    }

    #[inline]
    pub(super) fn find(&self, tuple: &FourTuple) -> Option<Token> {
        self.by_tuple.get(tuple).copied()
    }

    /// Whether segments can reach any entry.
    pub(super) fn has_peers(&self) -> bool {
        !self.by_tuple.is_empty()
    }

    /// A copy of all tokens, so that the caller can change the table while it goes through them.
    pub(super) fn tokens(&self) -> Vec<Token> {
        self.entries.iter().map(|(token, _)| token).collect()
    }

    pub(super) fn insert(&mut self, tuple: FourTuple, phase: Phase) -> Token {
        let token = self.entries.insert(Entry { tuple: Some(tuple), timer: None, phase });
        self.by_tuple.insert(tuple, token);
        self.directory.record(tuple, self.worker);
        token
    }

    /// Takes away an entry's addresses and timer, and keeps it only for its stream to read.
    ///
    /// Returns the addresses, unless the entry was unlinked already.
    pub(super) fn unlink(&mut self, token: Token) -> Option<FourTuple> {
        let entry = &mut self.entries[token];
        if let Some(at) = entry.timer.take() {
            self.timers.remove(&(at, token));
        }
        let tuple = entry.tuple.take()?;
        self.by_tuple.remove(&tuple);
        self.directory.erase(&tuple, self.worker);
        Some(tuple)
    }

    pub(super) fn is_linked(&self, token: Token) -> bool {
        self.entries[token].tuple.is_some()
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

    /// Disarms the earliest timer if it is due, and returns its entry.
    pub(super) fn pop_expired(&mut self, now: Nanos) -> Option<Token> {
        if self.next_timer()? > now {
            return None;
        }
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

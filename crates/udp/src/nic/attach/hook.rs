//! How our program comes to run on a NIC.
//!
//! Every program that we load has a map of [`Slots`] for tail calls. The first slot has the next
//! program, if the caller named one. A shared hook holds a small dispatcher in place of our program,
//! and its map has a further slot for each queue, with the program of the process that owns it.

use std::{
    io,
    os::{
        fd::{AsFd, BorrowedFd, OwnedFd},
        unix::net::UnixListener,
    },
};

use super::{pin::Pins, sharing::Share};
use crate::{
    nic::{
        device::Device,
        program::{Hook, NextProgram, Program, Slots},
    },
    sys,
};

/// Dropping this detaches the program, unless another process has the link too.
pub(crate) enum Hold {
    /// The hook is ours alone.
    Alone { link: OwnedFd, slots: Slots },
    /// The hook calls the program of each queue's owner.
    Shared(Share),
    /// Somebody else has the hook, and may call our program.
    Pinned(#[expect(dead_code, reason = "dropping it unpins")] Pins),
}

impl Hold {
    /// The link, and the map that has the next program.
    pub(crate) fn descriptors(&self) -> Option<(BorrowedFd<'_>, BorrowedFd<'_>)> {
        match self {
            Self::Alone { link, slots } => Some((link.as_fd(), slots.as_fd())),
            Self::Shared(share) => Some((share.link(), share.slots().as_fd())),
            Self::Pinned(_) => None,
        }
    }

    /// Empties a hook that is ours alone, though a process that has handed over still has its link.
    pub(crate) fn detach(self) {
        if let Self::Alone { link, .. } = &self {
            _ = sys::detach_link(link.as_fd());
        }
    }

    /// Has a shared hook run `program` for these queues, which we must have bound.
    pub(super) fn claim_queues(&self, program: &Program, queues: &[u32]) -> io::Result<()> {
        let Self::Shared(share) = self else {
            return Ok(());
        };
        let loaded = program.load(share.slots())?;
        queues.iter().try_for_each(|&queue| share.slots().set_owner(queue, loaded.as_fd()))
    }
}

/// Puts a program on a hook.
pub(super) struct Installer<'a> {
    pub(super) program: &'a Program,
    pub(super) next: Option<&'a NextProgram>,
    /// Set if the hook is to be shared. Other processes ask here.
    pub(super) listener: Option<UnixListener>,
    /// A predecessor's link, whose program ours replaces.
    pub(super) inherited: Option<OwnedFd>,
}

impl Installer<'_> {
    /// The ways to attach natively, in the order to try them. The next program may allow none.
    pub(super) fn native_hooks(&self, device: &Device) -> Vec<Hook> {
        let suits = |&hook: &Hook| self.has_frags(hook) == (hook == Hook::NativeWithFrags);
        device.native_hooks().iter().copied().filter(suits).collect()
    }

    pub(super) fn install(&self, device: &Device, hook: Hook) -> io::Result<Hold> {
        let owners = if self.listener.is_some() { device.allocated_queues } else { 0 };
        let frags = hook == Hook::NativeWithFrags || self.has_frags(hook);
        let slots = Slots::new(owners, frags)?;
        slots.set_next(self.next)?;
        let loaded = match self.listener {
            Some(_) => slots.load_dispatcher()?,
            None => self.program.load(&slots)?,
        };
        let link = match &self.inherited {
            Some(link) => sys::update_link(link.as_fd(), loaded.as_fd()).and(link.try_clone())?,
            None => sys::link_xdp(loaded.as_fd(), device.index, hook != Hook::Generic)?,
        };
        match &self.listener {
            Some(listener) => Share::start(listener.try_clone()?, link, slots).map(Hold::Shared),
            None => Ok(Hold::Alone { link, slots }),
        }
    }

    /// The kernel makes all programs of one map agree about frags, so the next program decides.
    fn has_frags(&self, hook: Hook) -> bool {
        self.next.map_or(hook == Hook::NativeWithFrags, |next| next.frags)
    }
}

//! The programs that ours calls: the next one, and on a shared hook that of each queue's owner.

use std::{
    io,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    path::Path,
};

use super::{
    layout::{NEXT_PROGRAM, slot_of_queue},
    object::{self, DISPATCHER, Maps},
};
use crate::{error::Error, sys};

/// The `PROGRAMS` map. The kernel empties it once no process holds it.
pub(crate) struct Slots {
    map: OwnedFd,
    /// Whether its programs take packets in several buffers. The kernel makes them all agree.
    pub(crate) frags: bool,
}

impl Slots {
    /// Has room for the next program, and for the owners of `queues` queues.
    pub(crate) fn new(queues: u32, frags: bool) -> io::Result<Self> {
        let maps = Maps::default().with(&[("PROGRAMS", Some(slot_of_queue(queues)))])?;
        Ok(Self::of(maps.descriptor("PROGRAMS")?.try_clone_to_owned()?, frags))
    }

    pub(crate) fn of(map: OwnedFd, frags: bool) -> Self {
        Self { map, frags }
    }

    pub(crate) fn set_next(&self, next: Option<&NextProgram>) -> io::Result<()> {
        match next {
            Some(next) if next.frags != self.frags => {
                Err(io::Error::other(NextProgram::mismatch(next.frags)))
            }
            Some(next) => sys::set_program(self.as_fd(), NEXT_PROGRAM, next.program.as_fd()),
            None => Ok(()),
        }
    }

    pub(crate) fn set_owner(&self, queue: u32, program: BorrowedFd<'_>) -> io::Result<()> {
        sys::set_program(self.as_fd(), slot_of_queue(queue), program)
    }

    /// Loads the program that calls each queue's owner. It uses no other map.
    pub(crate) fn load_dispatcher(&self) -> io::Result<OwnedFd> {
        object::load(DISPATCHER, self.frags, |_| self.as_fd())
    }
}

impl AsFd for Slots {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.map.as_fd()
    }
}

/// Somebody else's XDP program, which gets all that ours passes.
pub(crate) struct NextProgram {
    program: OwnedFd,
    /// The program takes packets in several buffers, so ours must too.
    pub(crate) frags: bool,
}

impl NextProgram {
    pub(crate) fn open(path: &Path) -> Result<Self, Error> {
        let refuse = |why: String| {
            Error::Invalid(format!(
                "cannot use {path:?} as the next program, because {why}: pin an XDP program \
                 there, as `bpftool prog load FILE /sys/fs/bpf/NAME type xdp` does"
            ))
        };
        let program =
            sys::open_pinned(path).map_err(|error| refuse(format!("of this: {error}")))?;
        // The kernel does not show a program's flags, but refuses to mix programs that differ.
        for frags in [false, true] {
            let slots = Slots::new(0, frags).map_err(Error::system("load the XDP program"))?;
            // The first program that is loaded against the map fixes the flags that it accepts.
            let _ours = slots.load_dispatcher().map_err(Error::system("load the XDP program"))?;
            if sys::set_program(slots.as_fd(), NEXT_PROGRAM, program.as_fd()).is_ok() {
                return Ok(Self { program, frags });
            }
        }
        Err(refuse("it is not an XDP program that another can call".into()))
    }

    /// Why a next program that has `frags`, or lacks them, does not suit a hook.
    pub(crate) fn mismatch(frags: bool) -> &'static str {
        if frags {
            "the next program is built for jumbo frames (`xdp.frags`), and this hook is not"
        } else {
            "the next program is not built for jumbo frames (`xdp.frags`), as this hook is"
        }
    }
}

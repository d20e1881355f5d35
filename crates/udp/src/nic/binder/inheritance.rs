//! Sorts the descriptors that a predecessor has handed over.

use std::os::fd::{AsFd, OwnedFd};

use super::Priors;
use crate::{
    error::Error,
    host::{Carrier, Link},
    modes::XdpMode,
    nic::attach::{Prior, is_shared},
    sys,
};

#[derive(Default)]
pub(super) struct Inheritance {
    /// The links whose program ours can replace.
    pub(super) priors: Priors,
    /// The other descriptors, which keep a next program in place until ours calls it.
    pub(super) others: Vec<OwnedFd>,
}

impl Inheritance {
    /// Keeps the links that we can use, and empties the hooks that we cannot.
    ///
    /// The predecessor holds its links until it exits, so closing our copies would not be enough.
    /// If it has to take its queues back, it attaches afresh.
    pub(super) fn accept(
        hooks: Vec<OwnedFd>,
        links: &[Link],
        wanted: &[Carrier],
        mode: XdpMode,
    ) -> Result<Self, Error> {
        let mut inheritance = Self::default();
        for hook in hooks {
            let Some(device) = device_of(&hook, links) else {
                inheritance.others.push(hook);
                continue;
            };
            // A link that we do not keep would be in the way, ours or that of a later process.
            let is_wanted = wanted.iter().any(|carrier| carrier.link.index == device.index);
            let blocks_a_port = wanted.iter().any(|carrier| {
                carrier.receiver == device.index && carrier.link.index != device.index
            });
            let changes_hook = device.xdp_generic != (mode == XdpMode::Generic);
            let is_in_the_way = !is_wanted || blocks_a_port || changes_hook;
            // Other processes still serve through a hook that is shared.
            if is_in_the_way && !is_shared(device.index) {
                sys::detach_link(hook.as_fd())
                    .map_err(Error::system("detach the XDP program of the previous process"))?;
            } else {
                inheritance.priors.insert(device.index, Prior::Inherited(hook));
            }
        }
        Ok(inheritance)
    }
}

/// Empties a predecessor's hooks for a process that attaches nothing, so that a later one can attach.
pub(crate) fn vacate_hooks(hooks: &[OwnedFd]) {
    for hook in hooks {
        if sys::describe_link(hook.as_fd()).is_ok_and(|(_, device)| !is_shared(device))
            && let Err(error) = sys::detach_link(hook.as_fd())
        {
            tracing::warn!(%error, "the previous process's XDP program stays until it exits");
        }
    }
}

/// The device whose hook this descriptor holds, if it is a link that holds one.
fn device_of<'a>(hook: &OwnedFd, links: &'a [Link]) -> Option<&'a Link> {
    let (program, index) = sys::describe_link(hook.as_fd()).ok()?;
    links.iter().find(|link| link.index == index && link.xdp_program == Some(program))
}

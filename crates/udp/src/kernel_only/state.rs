//! What an interface's handles and sockets share.

#[cfg(unix)]
use std::os::fd::OwnedFd;
use std::{
    net::{IpAddr, UdpSocket},
    sync::{Mutex, MutexGuard},
    time::Instant,
};

use qxdp_base::{Filter, Hit, RuleSet, lock};

use super::group::Groups;
use crate::{
    builder::Builder,
    error::Error,
    modes::{Datapath, Device, Wait},
    stats::Stats,
    tap::Tap,
};

pub(crate) struct InterfaceState {
    pub(crate) name: String,
    pub(crate) mtu: Option<u32>,
    pub(crate) filter: Filter,
    pub(super) tap: Option<Tap>,
    pub(super) groups: Groups,
    workers: usize,
    reason: &'static str,
    epoch: Instant,
    stats: Mutex<Stats>,
}

impl InterfaceState {
    pub(crate) fn open(options: &Builder) -> Result<Self, Error> {
        let missing = |what, advice| Err(Error::KernelOnly { what, advice });
        if options.max_rate.is_some() {
            return missing("a cap on the sending rate", "leave `max_rate` out in this build");
        }
        let reason = match options.for_device() {
            None => "the XDP mode is `off`",
            Some(device) if device.next_program.is_some() || device.pin_program.is_some() => {
                return missing(
                    "sharing the XDP hook",
                    "leave `next_program` and `pin_program` out in this build",
                );
            }
            Some(_) if options.fallback => {
                let reason = "this build has no AF_XDP";
                tracing::warn!("using a kernel socket, because {reason}");
                reason
            }
            Some(_) => {
                return missing(
                    "attaching to an interface",
                    "use `fallback(true)`, or the mode `off`",
                );
            }
        };
        Ok(Self {
            name: options.names.join(","),
            mtu: None,
            filter: Filter::default(),
            tap: options.tap.clone(),
            groups: Groups::default(),
            workers: options.workers,
            reason,
            epoch: Instant::now(),
            stats: Mutex::new(Stats { link_up: 1, ..Stats::default() }),
        })
    }

    pub(crate) fn workers(&self) -> usize {
        self.workers
    }

    pub(crate) fn datapath(&self) -> Datapath {
        Datapath::Kernel
    }

    pub(crate) fn devices(&self) -> Vec<Device> {
        Vec::new()
    }

    pub(crate) fn kernel_reason(&self) -> Option<String> {
        Some(self.reason.into())
    }

    pub(crate) fn wait(&self) -> Wait {
        Wait::Block
    }

    pub(crate) fn stats(&self) -> Stats {
        *self.count()
    }

    /// A kernel socket works wherever it was made.
    pub(crate) fn is_in_another_namespace(&self, _: &UdpSocket) -> bool {
        false
    }

    pub(crate) fn set_rules(&self, rules: RuleSet) -> Result<(), Error> {
        self.filter.set(rules);
        Ok(())
    }

    pub(super) fn count(&self) -> MutexGuard<'_, Stats> {
        lock(&self.stats)
    }

    pub(crate) fn admits_now(&self, source: IpAddr) -> bool {
        self.filter.admits(source, self.epoch.elapsed().as_nanos() as u64, |hit| match hit {
            Hit::Allowed => self.count().rx_allowed += 1,
            Hit::Denied => self.count().rx_dropped_denied += 1,
            Hit::OverRate => self.count().rx_dropped_source_rate += 1,
        })
    }
}

/// As after a fallback on Linux, there are no queues to pass.
#[cfg(unix)]
impl InterfaceState {
    pub(crate) fn hooks(&self) -> Result<Vec<OwnedFd>, Error> {
        Ok(Vec::new())
    }

    pub(crate) fn release_queues(&self) -> Result<(), Error> {
        Ok(())
    }

    pub(crate) fn take_queues(&self, _: Vec<OwnedFd>) -> Result<(), Error> {
        Ok(())
    }
}

//! Follows the settings that the wait mode `irq-suspend` needs, which change without an event.

use std::sync::atomic::Ordering;

use crate::{
    host::{Netdev, Suspension},
    nic::{attached::Attached, device::quote, inventory::Nic},
};

pub(super) struct SuspensionWatcher {
    netdev: Option<Netdev>,
    /// What has been logged.
    reported: Suspension,
}

impl SuspensionWatcher {
    pub(super) fn open() -> Self {
        Self { netdev: Netdev::open(), reported: Suspension::Ready }
    }

    pub(super) fn check(&mut self, attached: &Attached) {
        let nics = attached.nics();
        let mut states = nics.iter().map(|nic| (&nic.name, self.read(nic)));
        let lacking = states.find(|(_, state)| *state != Suspension::Ready);
        let (interface, state) = lacking.unwrap_or((&attached.name, Suspension::Ready));
        attached.status.can_suspend.store(state == Suspension::Ready, Ordering::Relaxed);
        if nics.is_empty() || state == std::mem::replace(&mut self.reported, state.clone()) {
            return;
        }
        let reason = match state {
            Suspension::Ready => {
                return tracing::info!(interface, "interrupts can now be suspended");
            }
            Suspension::Impossible(reason) => reason.into(),
            Suspension::Unset(_) => format!(
                "its queues lack defer-hard-irqs, gro-flush-timeout or irq-suspend-timeout: \
                 `qxdp doctor {}` prints the commands",
                quote(interface)
            ),
        };
        tracing::warn!(
            interface,
            "waiting as `adaptive` and not as `irq-suspend`, because {reason}"
        );
    }

    fn read(&mut self, nic: &Nic) -> Suspension {
        let is_ours = |number| nic.queues.iter().any(|queue| queue.number == number);
        match Suspension::read(self.netdev.as_mut(), nic.index, is_ours) {
            Suspension::Ready if !nic.queues.iter().all(|queue| queue.socket.has_napi_id()) => {
                Suspension::Impossible("this kernel gives the sockets no NAPI id in this XDP mode")
            }
            state => state,
        }
    }
}

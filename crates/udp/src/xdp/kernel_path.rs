//! What any socket does about a transmit that the rings could not simply take.

use std::io;

use qxdp_device::SocketOptions;
use qxdp_engine::{Counters, Followup, KernelSend};

use crate::xdp::state::InterfaceState;

/// What became of a transmit, given the kernel's error if it had one.
pub(super) fn outcome(error: Option<&io::Error>) -> KernelSend {
    match error.map(io::Error::raw_os_error) {
        None => KernelSend::Sent,
        Some(Some(libc::EPERM)) => KernelSend::Refused,
        Some(_) => KernelSend::Unknown,
    }
}

/// Asks the control thread what the sender wants to know. Call it without the sender's lock if the
/// transmit was `Sent`.
#[cold]
pub(super) fn follow_up(
    interface: &InterfaceState,
    home: usize,
    options: SocketOptions,
    mut followup: Followup,
    kernel: KernelSend,
) {
    let (shards, Some(attached)) = (&interface.parts().shards, interface.attached()) else {
        return;
    };
    if let Some(question) = followup.flow.as_mut().filter(|_| kernel != KernelSend::Unknown) {
        question.kernel = kernel;
    }
    if kernel == KernelSend::Sent && (followup.probe.is_some() || followup.lease.is_some()) {
        shards.sender_for(home).left_through_kernel(&followup);
    }
    let shard = &shards.all[home];
    for question in followup.class.into_iter().chain(followup.flow) {
        match attached.ask(shard.sends_by(), question, options) {
            true => shard.counters.path_lookups.add(1),
            false => shard.counters.path_lookups_deferred.add(1),
        }
    }
}

/// Counts packets that the kernel would not send, by the reason.
#[cold]
pub(super) fn count_failure(counters: &Counters, error: &io::Error, packets: usize) {
    let counter = match error.raw_os_error() {
        Some(libc::EMSGSIZE) => &counters.tx_dropped_too_large,
        Some(libc::ENETUNREACH | libc::EHOSTUNREACH | libc::ENETDOWN) => {
            &counters.tx_dropped_no_route
        }
        _ => &counters.tx_dropped_other,
    };
    counter.add(packets);
    tracing::debug!(%error, packets, "could not send");
}

//! A shard's receive queues, as its task waits for them.

use std::{
    io,
    os::fd::{AsFd, OwnedFd},
    sync::Arc,
    task::Context,
};

use qxdp_umem::Socket;
use rustix::event::epoll;

use super::suspended::SuspendedQueues;
use crate::sys::Signal;

/// The sockets of one shard's queues, on all NICs. They stay bound for as long as this lives.
#[derive(Default)]
pub(crate) struct ShardQueues {
    /// Fires when a frame arrives. `None` if there is no queue.
    arrivals: Option<Signal>,
    suspended: Option<SuspendedQueues>,
    sockets: Vec<Arc<Socket>>,
}

impl ShardQueues {
    pub(super) fn new(sockets: Vec<Arc<Socket>>) -> io::Result<Self> {
        let arrivals = match &sockets[..] {
            [] => None,
            [only] => Some(only.as_fd().try_clone_to_owned()?),
            several => Some(behind_one_epoll(several)?),
        };
        Ok(Self { arrivals: arrivals.map(Signal::register).transpose()?, suspended: None, sockets })
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.sockets.is_empty()
    }

    /// Whether a frame has arrived since the last call. Registers for the next one.
    pub(crate) fn has_fired(&mut self, cx: &mut Context<'_>) -> io::Result<bool> {
        self.arrivals.as_ref().map_or(Ok(false), |arrivals| arrivals.has_fired(cx))
    }

    /// Runs the NIC driver's poll for each queue.
    pub(crate) fn busy_poll(&self) {
        for socket in &self.sockets {
            socket.poll_driver();
        }
    }

    /// Whether busy polling does anything. Older kernels can say only once a frame has arrived.
    pub(crate) fn can_busy_poll(&self) -> bool {
        self.sockets.iter().any(|socket| socket.has_napi_id())
    }

    /// Lets [`poll_suspended`](Self::poll_suspended) suspend the queues' interrupts.
    pub(crate) fn allow_suspension(&mut self) -> io::Result<()> {
        self.suspended = Some(SuspendedQueues::new(&self.sockets)?);
        Ok(())
    }

    /// As [`Halves::poll_suspended`](qxdp_engine::Halves::poll_suspended) describes.
    pub(crate) fn poll_suspended(&mut self, signalled: bool) -> bool {
        self.suspended.as_mut().is_some_and(|queues| queues.poll(signalled))
    }
}

/// One descriptor for several sockets, so that 64 queues cost a task only one registration.
fn behind_one_epoll(sockets: &[Arc<Socket>]) -> io::Result<OwnedFd> {
    let set = epoll::create(epoll::CreateFlags::CLOEXEC)?;
    for socket in sockets {
        epoll::add(&set, socket, epoll::EventData::new_u64(0), epoll::EventFlags::IN)?;
    }
    Ok(set)
}

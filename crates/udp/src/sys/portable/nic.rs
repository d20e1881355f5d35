//! Stands in for `nic` in a build without AF_XDP.
//!
//! Attaching always fails, so no value of the attached types exists and their methods cannot run.

use std::{
    convert::Infallible,
    io,
    net::{IpAddr, SocketAddr},
    sync::{Arc, atomic::AtomicU64},
    task::Context,
    time::Instant,
};

use qxdp_engine::{Claim, Picks, Question, QueueStats, SocketId, Stats};
use qxdp_wire::Protocol;
use socket2::Socket;

use crate::{
    error::Error, modes::Device, options::Options, rules::Rules, shards::Traffic,
    task::TaskRegistry, watched::Watched,
};

/// Declares methods of a type that has no values.
macro_rules! unreachable_methods {
    ($($(#[$attribute:meta])* fn $name:ident($($argument:ty),*) $(-> $result:ty)?;)*) => {$(
        $(#[$attribute])*
        pub(crate) fn $name(&self, $(_: $argument),*) $(-> $result)? {
            match self.never {}
        }
    )*};
}

pub(crate) struct Prepared {
    never: Infallible,
}

impl Prepared {
    pub(crate) fn new(_: Options, _epoch: Instant) -> Result<Self, Error> {
        let advice = "use `fallback(true)`, or the mode `off`";
        Err(Error::KernelOnly { what: "attaching to an interface", advice })
    }

    unreachable_methods! {
        fn attached() -> &Arc<Attached>;
        fn names() -> Vec<String>;
        fn start(Arc<TaskRegistry>) -> Result<Running, Error>;
    }
}

pub(crate) struct Running {
    never: Infallible,
}

impl Running {
    unreachable_methods! {
        fn attached() -> &Arc<Attached>;
        fn release_queues() -> Result<(), Error>;
        #[cfg(unix)]
        fn hooks() -> Result<Vec<std::os::fd::OwnedFd>, Error>;
        #[cfg(unix)]
        fn take_queues(Vec<std::os::fd::OwnedFd>) -> Result<(), Error>;
    }
}

pub(crate) struct Attached {
    pub(crate) leases: Leases,
    never: Infallible,
}

impl Attached {
    unreachable_methods! {
        fn claim(SocketId, Claim, Option<Arc<Watched>>);
        fn change_claim(SocketId, Claim);
        fn read_options_of(SocketId);
        fn release(SocketId);
        fn ask(usize, Question, SocketOptions) -> bool;
        fn set_rules(&Rules) -> Result<(), Error>;
        fn is_running() -> bool;
        fn can_suspend() -> bool;
        fn kernel_reason(Traffic) -> Option<(String, bool)>;
        fn port_reason(u16, Option<SocketId>) -> Option<String>;
        fn awaits_predecessor() -> bool;
        fn queue_stats() -> Vec<QueueStats>;
        fn devices() -> Vec<Device>;
        fn queues_of(usize) -> io::Result<ShardQueues>;
        fn shares_namespace(&Socket) -> bool;
        fn stats() -> Stats;
        fn objection_to_tcp(Claim) -> Option<&'static str>;
        fn hides_ports_from_ipsec(SocketAddr, SocketAddr) -> bool;
    }
}

pub(crate) struct Leases {
    never: Infallible,
}

impl Leases {
    unreachable_methods! {
        fn grant(SocketId, Protocol, SocketAddr, SocketAddr, u32, Option<&[u8]>) -> bool;
        fn is_spilling(u16) -> bool;
        fn end_spill(u16, bool);
        fn picks() -> &Arc<Picks>;
        fn is_renewing(u32) -> bool;
        fn shed_new_flows(u16, bool);
        fn clock() -> Arc<AtomicU64>;
    }
}

/// A shard's queues, of which there are none.
#[derive(Default)]
pub(crate) struct ShardQueues {}

impl ShardQueues {
    pub(crate) fn is_empty(&self) -> bool {
        true
    }

    pub(crate) fn has_fired(&mut self, _: &mut Context<'_>) -> io::Result<bool> {
        Ok(false)
    }

    pub(crate) fn busy_poll(&self) {}

    pub(crate) fn can_busy_poll(&self) -> bool {
        false
    }

    pub(crate) fn allow_suspension(&mut self) -> io::Result<()> {
        Ok(())
    }

    pub(crate) fn poll_suspended(&mut self, _signalled: bool) -> bool {
        false
    }
}

/// The options that bear on a socket's routes. The kernel applies them all itself here.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct SocketOptions {
    pub(crate) device: Option<u32>,
    pub(crate) reports_errors: bool,
    pub(crate) default_buffer_bytes: usize,
}

impl SocketOptions {
    pub(crate) fn read(_: &Socket, _local: SocketAddr, _is_quic: bool) -> io::Result<Self> {
        Ok(Self::default())
    }

    pub(crate) fn read_again(self, _: &Socket) -> Self {
        self
    }

    pub(crate) fn traffic_class(&self, _peer: IpAddr) -> u8 {
        0
    }
}

#[cfg(unix)]
pub(crate) fn vacate_hooks(_: &[std::os::fd::OwnedFd]) {}

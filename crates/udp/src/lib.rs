//! A UDP socket on AF_XDP that behaves like a kernel socket.
//!
//! This crate owns the XDP program, the queues, routes and neighbours, the filter, the egress
//! scheduler and the counters. It imports `qxdp-wire` and `qxdp-umem`, and knows nothing of quinn.
//!
//! ```no_run
//! # async fn echo() -> Result<(), Box<dyn std::error::Error>> {
//! let nic = qxdp_udp::Interface::open("eth0")?;
//! let socket = nic.bind("[::]:7000".parse()?)?;
//! let mut buffer = [0; 1500];
//! let (len, peer) = socket.recv_from(&mut buffer).await?;
//! socket.send_to(&buffer[..len], peer).await?;
//! # Ok(()) }
//! ```
//!
//! Each [`UdpSocket`] has a kernel socket beside it, its *companion*. The companion holds the
//! port and carries whatever AF_XDP cannot, such as fragments, loopback traffic and the first
//! packet to a new peer. So unusual traffic is slower, but not lost.

mod attach;
mod budget;
mod builder;
mod control;
mod device;
mod error;
mod filter;
mod interface;
#[doc(hidden)]
pub mod probe;
mod program;
mod rules;
mod rx;
mod socket;
mod stats;
#[allow(unsafe_code)]
mod sys;
mod tap;
mod tx;

use std::{
    net::{IpAddr, Ipv6Addr},
    sync::{Mutex, MutexGuard, PoisonError, TryLockError},
};

pub use builder::{Builder, Wait, XdpMode};
pub use error::Error;
pub use interface::{Datapath, Interface};
pub use qxdp_wire::{Datagram, Ecn};
pub use rules::{Rules, RulesError};
#[doc(hidden)]
pub use socket::quic;
pub use socket::{RecvMeta, Transmit, UdpSocket};
pub use stats::{Metric, Stats};
pub use tap::Direction;

/// Nanoseconds since an interface opened. Logic takes time as an argument, so tests can set it.
type Nanos = u64;

const MICROSECOND: Nanos = 1_000;
const MILLISECOND: Nanos = 1_000_000;
const SECOND: Nanos = 1_000_000_000;

/// Locks without regard to poison: a caller's closure may panic, but never between two updates.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Like [`lock`], but gives up if the mutex is held, which may be by this very thread.
fn try_lock<T>(mutex: &Mutex<T>) -> Option<MutexGuard<'_, T>> {
    match mutex.try_lock() {
        Ok(guard) => Some(guard),
        Err(TryLockError::Poisoned(poisoned)) => Some(poisoned.into_inner()),
        Err(TryLockError::WouldBlock) => None,
    }
}

/// One form for both families: IPv4 mapped into IPv6.
#[inline]
fn widen(ip: IpAddr) -> Ipv6Addr {
    match ip {
        IpAddr::V4(ip) => ip.to_ipv6_mapped(),
        IpAddr::V6(ip) => ip,
    }
}

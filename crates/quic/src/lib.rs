//! AF_XDP for any fork of quinn or noq: the socket, workers, connection IDs and handovers.
//!
//! For quinn or noq as published, depend on `quinn-xdp` or `noq-xdp`, which are built on this crate.
//! For a fork, depend on this crate alone. It imports no QUIC library, has the same features as
//! those two, and is as stable as they are.
//!
//! # Writing an adapter
//!
//! An adapter wraps a [`QuicSocket`] in its library's socket traits, with the help of
//! [`transmit_from!`] and [`recv_meta_into!`]. That takes under 50 lines, which you can copy from
//! the guide: `docs/adapters.md` in the repository, or `quinn_xdp::guide::adapters` in rustdoc.
//!
//! For [`Workers`] and [`Handover`], it also wraps a [`Generator`] and a [`ResetKey`], and
//! implements [`Library`] to say how an endpoint is made from the three.
//!
//! # How a packet finds its connection
//!
//! A NIC picks a queue by address and port, so the packets of a client that migrates arrive at
//! another worker. Only the connection ID stays with the connection. Each ID therefore names its
//! host and its worker, encrypted in the format of QUIC-LB (draft-ietf-quic-load-balancers).
//!
//! [`ConnectionIds`] is one key and format, and a *keyring* holds the latest four. Each endpoint's
//! [`Generator`] makes IDs under the newest key. Each socket has a *router*, which decrypts the ID
//! of an arriving datagram, so that the datagram reaches its worker before the library sees it.
//!
//! When processes share a port, the ID also names the process's *generation*. [`Handover`] explains
//! how the newest process takes the port, and how it passes datagrams to the older ones.

#![cfg_attr(
    not(all(target_os = "linux", not(quinn_xdp_kernel_only))),
    allow(dead_code, reason = "only a handover passes keys on, and this build has none")
)]

mod cipher;
mod connection_ids;
mod convert;
mod counters;
mod ecn;
#[cfg(any(feature = "metrics", feature = "prometheus-client"))]
mod export;
mod generator;
#[cfg_attr(not(all(target_os = "linux", not(quinn_xdp_kernel_only))), path = "no_handover.rs")]
mod handover;
mod header;
mod id;
mod keyring;
mod library;
mod network_stack;
mod owner;
mod phase;
mod random;
mod reset_key;
mod router;
mod socket;
mod unroutable;
mod upgrade;
mod workers;

pub use connection_ids::ConnectionIds;
pub use generator::Generator;
pub use handover::{Generation, Handover, SharedListener};
pub use id::ConnectionId;
pub use keyring::IdRotation;
pub use library::{ExpiringIds, Library};
pub use phase::{HandoverStats, Phase};
pub use qxdp_udp::{
    Builder, Datapath, Device, Direction, Ecn, Error, Interface, Metric, QueueStats, RecvMeta,
    Rules, RulesError, Stats, Transmit, Wait, XdpMode,
};
pub use reset_key::ResetKey;
pub use socket::QuicSocket;
pub use workers::{Worker, Workers};
// The fuzz target and the command use these.
#[doc(hidden)]
pub use {keyring::Keyring, router::Router, workers::check_cores};

/// An error for a call or a setting that can never work.
fn invalid_input(problem: impl Into<String>) -> std::io::Error {
    std::io::Error::new(std::io::ErrorKind::InvalidInput, problem.into())
}

//! Connection IDs that name a host and a worker, and finding the worker that owns a packet.
//!
//! **This crate is unstable**: any release may change it. `quinn-xdp` and `noq-xdp` have the
//! stable API.
//!
//! It owns the QUIC-LB format (draft-ietf-quic-load-balancers), the keys and their rotation, and
//! the little of a QUIC header that holds a connection ID. None of that does I/O. It also owns what
//! else the adapters share, such as the workers' [`Threads`]. It imports `qxdp-udp`, and no QUIC
//! library.
//!
//! A [`Codec`] is one key and format. A [`Keyring`] holds the latest few. Each endpoint makes IDs
//! with a [`Generator`] on that keyring, and each reader of packets has a [`Router`].
//! Each endpoint signs its stateless resets with a [`ResetKey`] of its own.
//! Processes that follow each other on one port pass on an [`Inheritance`] and their [`Handshakes`].
//!
//! ```
//! use qxdp_quic::{Codec, Generator, Keyring, Router};
//!
//! # let random_bytes = [1; 32];
//! let keyring = Keyring::new(Codec::new(&[0x00, 0x2a], [7; 16])?);
//! let id = Generator::new(&keyring, 3, random_bytes).generate();
//!
//! let datagram = [&[0x40], &id[..], b"payload"].concat();
//! assert_eq!(Router::new(&keyring).worker(&datagram), Some(3));
//! # Ok::<(), qxdp_quic::ConfigError>(())
//! ```

mod affinity;
mod cipher;
mod codec;
mod counters;
mod generator;
mod handshakes;
mod header;
mod id;
mod keyring;
mod network_stack;
mod owner;
mod reset_key;
mod router;
mod secrets;
mod sockets;
mod threads;
mod unroutable;

pub use affinity::allowed_cores;
pub use codec::{Codec, ConfigError};
pub use generator::Generator;
pub use handshakes::Handshakes;
pub use header::{destination_id, is_long_header};
pub use id::ConnectionId;
pub use keyring::{Inheritance, InheritedKey, Keyring};
pub use network_stack::NetworkStack;
pub use owner::{GENERATIONS, Owner};
pub use reset_key::ResetKey;
pub use router::Router;
pub use secrets::random;
pub use sockets::{RECEIVE_SEGMENTS, bind_group};
pub use threads::{Threads, check_cores};

//! Attaches to NICs, and keeps the XDP program and the shards in step with the [host](crate::host).
//!
//! The rest of the crate sees four types. [`Prepared`] is an interface whose names and rights have
//! been checked, and starting it gives [`Running`], which owns the threads. Sockets use the
//! [`Attached`] that both hold, and each shard's task waits on its [`ShardQueues`].
//!
//! # Threads
//!
//! An interface has three threads, however many NICs it has. No packet ever waits for one of them.
//!
//! | Thread | Job | Why it is apart |
//! |---|---|---|
//! | [`binder`] | Binds and gives up NICs, and deals their rings to the shards | It blocks while a link resets, and alone may keep capabilities |
//! | [`control`] | Follows routes, devices, IPsec and NAT, and answers the shards' questions | It may spend seconds on a full routing table |
//! | [`watcher`] | Follows the host's policy, and keeps the time for leases | Leases must end on time |
//!
//! # From a name to a packet
//!
//! 1. [`names`] finds the devices, and the binder finds the NICs beneath them.
//! 2. [`device`] knows what each driver allows, and [`budget`] fits the rings into memory.
//! 3. [`attach`] puts the [`program`] on the NIC's hook, and binds a socket to each queue.
//! 4. The binder gives the rings to the shards, and lists the NIC in the [`inventory`].
//! 5. [`steering`] writes the bound addresses and ports into the program's maps. Only then does the
//!    program take a packet from the kernel.
//!
//! # Locks
//!
//! `Attached::reading_devices` is taken before `Attached::steering`, and never the other way round.
//! `bind`, `connect` and `drop` take `steering` on the application's threads, so nothing reads
//! netlink while it holds that lock. No lock is taken under `Attached::inventory`.

mod attach;
mod attached;
mod binder;
mod budget;
mod channel;
mod control;
mod device;
mod inventory;
mod names;
mod open;
pub mod probe;
mod program;
mod queues;
mod reason;
pub(crate) mod rights;
mod steering;
mod suspended;
mod watcher;

pub(crate) use attached::Attached;
pub(crate) use binder::vacate_hooks;
pub(crate) use open::{Prepared, Running};
pub(crate) use program::layout;
pub(crate) use queues::ShardQueues;

pub(crate) use crate::host::SocketOptions;

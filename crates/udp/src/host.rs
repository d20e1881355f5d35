//! What the kernel knows: devices, routes, neighbours and the host's policy.
//!
//! AF_XDP skips the kernel's network stack, so we must find out what that stack would have done.
//! This module only reads. It changes no setting, starts no thread and knows nothing of rings or of
//! the XDP program: [`nic`](crate::nic) calls it, and acts on what it finds.
//!
//! | Question | Answered by |
//! |---|---|
//! | Which NICs carry an interface's frames, and which addresses are ours? | [`Topology`], from [`Link`]s |
//! | What does a driver offer? | [`Netdev`] |
//! | Which of a socket's options bear on sending? | [`SocketOptions`] |
//! | How would the kernel send this flow? | [`Resolver`], which asks the kernel |
//! | Which other destinations would get the same answer? | [`Classifier`], less the [`Exceptions`] |
//! | What is the next hop's MAC address? | [`Neighbours`] |
//! | Does NAT or IPsec change this flow? | [`Translations`] and [`IpsecWatcher`] |
//! | May this socket's packets skip the kernel at all? | [`HostPolicy`] |
//!
//! # Mirrors
//!
//! Most of these mirror a table of the kernel's, and all mirrors work alike. A mirror subscribes to
//! the table's events *before* it dumps the table, so that no change falls between the two. If
//! netlink loses an event, the mirror discards the events that are still queued, which are older
//! than any new dump, and then dumps the table again. Until that succeeds it claims to know nothing,
//! and the traffic concerned goes through the kernel. So doubt costs speed, and never correctness.

mod classes;
mod conntrack;
mod default_routes;
mod descriptors;
mod exceptions;
mod fib;
#[cfg(any(test, feature = "fuzzing"))]
pub(crate) mod fuzzing;
mod ipsec;
mod link;
mod neighbours;
mod netdev;
mod netlink;
mod policy;
mod resolver;
mod socket_options;
mod stack;
mod topology;
mod version;

pub(crate) use classes::Classifier;
pub(crate) use conntrack::{NatChanges, NatTargets, Translations};
pub(crate) use default_routes::default_route_devices;
pub(crate) use descriptors::{receive_with_descriptors, send_with_descriptors};
pub(crate) use exceptions::Exceptions;
pub(crate) use ipsec::{IpsecPolicies, IpsecWatcher, SocketIpsec};
pub(crate) use link::Link;
pub(crate) use neighbours::Neighbours;
pub(crate) use netdev::Netdev;
pub use netdev::{Offers, Suspension};
pub(crate) use netlink::Netlink;
pub(crate) use policy::{
    Assessment, Firewall, HostPolicy, PolicySources, SocketPolicy, survey_policy,
};
pub use policy::{Ruling, Rulings, Treatment};
pub(crate) use resolver::Resolver;
pub(crate) use socket_options::SocketOptions;
pub(crate) use stack::{Carrier, carriers};
pub(crate) use topology::{Gso, Named, RoutedDevice, Topology, addresses};
pub(crate) use version::{Version, kernel_version, parse_version};

/// Reads a number under `/proc/sys/net`, in this thread's network namespace.
fn net_setting(path: &str) -> Option<u32> {
    std::fs::read_to_string(format!("/proc/sys/net/{path}")).ok()?.trim().parse().ok()
}

//! What the host's policy means for a socket, since AF_XDP bypasses all of it.
//!
//! We never evaluate the policy for a packet: the kernel does. We only sort it, for each socket and
//! direction, into one of three [`Treatment`]s, and whatever we are unsure of gets the stricter one.
//!
//! | Source | Read by | Followed by |
//! |---|---|---|
//! | nftables, and iptables on top of it | [`netfilter`] | Its events |
//! | iptables-legacy | [`netfilter`] | Polling |
//! | Qdiscs, tc filters, tcx programs, `rp_filter`, VLAN offloads, IPVS, and `sk_lookup` and netfilter programs | [`devices`] | Polling |
//! | cgroup programs, and a socket's own options | [`cgroups`] and [`sockets`] | Polling |
//!
//! [`HostPolicy`] holds the latest reading of them all.
//!
//! # Leases
//!
//! A policy that judges by flow gives every packet of a flow the verdict of the first. So the
//! kernel gets the first packet, and if it delivers or sends that, the flow has earned a *lease* on
//! the rings. Any event that could change a verdict ends all leases. A lease also ends after two
//! seconds, since ipsets and BPF maps change without an event, and only another packet through the
//! kernel renews it.

mod cgroups;
mod devices;
mod netfilter;
mod reader;
mod snapshot;
mod sockets;
mod sources;

use std::fmt;

#[cfg(any(test, feature = "fuzzing"))]
pub(super) use netfilter::parse_as_rules;
pub(crate) use netfilter::{Assessment, Firewall};
pub(super) use reader::Reader;
pub(crate) use snapshot::HostPolicy;
pub(crate) use sockets::SocketPolicy;
pub(crate) use sources::{PolicySources, survey_policy};

/// How packets get past the host's policy. The stricter is the greater.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Treatment {
    /// Nothing could judge them, so they take the rings at once.
    #[default]
    Direct,
    /// The policy judges by flow. Each flow starts in the kernel, and earns a lease there.
    Leased,
    /// The policy judges or changes each packet, or we do not understand it.
    Kernel,
}

/// A treatment, and the reason for it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Ruling {
    /// The treatment.
    pub treatment: Treatment,
    /// Completes a sentence that ends in "because of". It is empty for [`Treatment::Direct`].
    pub cause: &'static str,
}

impl Ruling {
    const fn leased(cause: &'static str) -> Self {
        Self { treatment: Treatment::Leased, cause }
    }

    const fn kernel(cause: &'static str) -> Self {
        Self { treatment: Treatment::Kernel, cause }
    }

    /// Takes on `other` if that is stricter.
    fn tighten(&mut self, other: Self) {
        if other.treatment > self.treatment {
            *self = other;
        }
    }
}

/// A ruling for each direction. It prints as one line for an operator.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Rulings {
    /// For receiving.
    pub inbound: Ruling,
    /// For sending.
    pub outbound: Ruling,
}

impl Rulings {
    const fn both(ruling: Ruling) -> Self {
        Self { inbound: ruling, outbound: ruling }
    }

    fn tighten(&mut self, other: Self) {
        self.inbound.tighten(other.inbound);
        self.outbound.tighten(other.outbound);
    }

    /// The stricter of the two.
    pub fn strictest(self) -> Ruling {
        let mut ruling = self.inbound;
        ruling.tighten(self.outbound);
        ruling
    }
}

impl fmt::Display for Rulings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let describe = |Ruling { treatment, cause }| match treatment {
            Treatment::Direct => "takes AF_XDP at once, since no policy applies to it".into(),
            Treatment::Leased => {
                format!("takes AF_XDP once the kernel has admitted a flow, because of {cause}")
            }
            Treatment::Kernel => format!("stays in the kernel, because of {cause}"),
        };
        if self.inbound == self.outbound {
            write!(f, "traffic {}", describe(self.inbound))
        } else {
            write!(f, "receiving {}; sending {}", describe(self.inbound), describe(self.outbound))
        }
    }
}

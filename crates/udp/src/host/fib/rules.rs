//! The ways in which policy rules can tell destinations apart.

use std::{collections::BTreeSet, io};

use ipnet::IpNet;

use crate::host::netlink::{Attributes, Netlink, u16_at};

/// The length of `fib_rule_hdr`.
const HEADER: usize = 12;
const FRA_DST: u16 = 1;
const FRA_SUPPRESS_PREFIXLEN: u16 = 14;
const FRA_DPORT_RANGE: u16 = 24;
const FRA_DPORT_MASK: u16 = 29;
/// The last attribute of Linux 6.15. A later one might select by destination.
const LAST_KNOWN: u16 = 30;

#[derive(Debug, Default)]
pub(crate) struct Rules {
    pub(super) destinations: Vec<IpNet>,
    /// The peers' ports at which some rule begins or ceases to match.
    ports: BTreeSet<u16>,
    /// `suppress_prefixlength` tells each prefix length below this from the longer ones.
    pub(super) lengths_that_matter: u8,
    /// A rule selects in a way that classes cannot express.
    pub(super) opaque: bool,
}

impl Rules {
    pub(crate) fn read(netlink: &mut Netlink) -> io::Result<Self> {
        match netlink.dump(libc::RTM_GETRULE, &[0; HEADER], Self::add) {
            // The kernel was built without policy routing.
            Err(error) if error.raw_os_error() == Some(libc::EOPNOTSUPP) => Ok(Self::default()),
            rules => rules,
        }
    }

    pub(crate) fn unreadable() -> Self {
        Self { opaque: true, ..Self::default() }
    }

    pub(crate) fn add(&mut self, payload: &[u8]) {
        let Some(&[family, destination_len]) = payload.first_chunk() else {
            return;
        };
        if ![libc::AF_INET, libc::AF_INET6].contains(&family.into()) {
            return;
        }
        let attributes = Attributes::after(HEADER, payload);
        let destination = attributes.ip(FRA_DST);
        self.destinations.extend(destination.and_then(|ip| IpNet::new(ip, destination_len).ok()));
        if let Some(range) = attributes.bytes(FRA_DPORT_RANGE) {
            self.ports.extend(u16_at(range, 0).filter(|&first| first != 0));
            self.ports.extend(u16_at(range, 2).and_then(|last| last.checked_add(1)));
        }
        if let Some(len @ 0..=128) = attributes.u32(FRA_SUPPRESS_PREFIXLEN) {
            self.lengths_that_matter = self.lengths_that_matter.max(len as u8 + 1);
        }
        self.opaque |= attributes.u16(FRA_DPORT_MASK).is_some_and(|mask| mask != u16::MAX)
            || attributes.iter().any(|(kind, _)| kind > LAST_KNOWN);
    }

    pub(super) fn port_ranges(&self) -> Vec<u16> {
        self.ports.iter().copied().collect()
    }
}

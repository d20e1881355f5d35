//! The address space, divided into classes of destinations that are routed alike.

use std::net::Ipv6Addr;

/// Stands for all the routes, rules and policies that cover a destination.
///
/// It is a hash of what they do. So a change of route moves its destinations to another class, and
/// leaves the answers for every class as true as they were.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Class(u64);

impl Class {
    /// The class of every destination while there are no [`Classes`].
    pub const UNKNOWN: Self = Self(0);

    /// If it is `shared`, one answer may serve all of its destinations.
    pub fn new(hash: u64, shared: bool) -> Self {
        Self(hash << 1 | u64::from(shared))
    }

    /// Whether one answer may serve all of its destinations.
    #[inline]
    pub fn is_shared(self) -> bool {
        self.0 & 1 != 0
    }

    #[inline]
    pub(super) fn bits(self) -> u64 {
        self.0
    }
}

/// The class of every address, and the ports that routing rules tell apart.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Classes {
    /// IPv4.
    pub v4: Intervals<u32>,
    /// IPv6.
    pub v6: Intervals<u128>,
    /// The ports at which a new range begins, in order.
    pub port_ranges: Vec<u16>,
}

impl Classes {
    /// The class of a destination, with IPv4 mapped into IPv6.
    #[inline]
    pub fn of(&self, destination: Ipv6Addr) -> Class {
        match destination.to_ipv4_mapped() {
            Some(v4) => self.v4.at(v4.to_bits()),
            None => self.v6.at(destination.to_bits()),
        }
    }

    /// The number of the range that a port lies in.
    #[inline]
    pub fn port_range(&self, port: u16) -> u16 {
        self.port_ranges.partition_point(|&start| start <= port) as u16
    }
}

/// Ranges of addresses, each of which lasts until the next begins.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Intervals<Address> {
    starts: Vec<Address>,
    classes: Vec<Class>,
}

impl<Address: Copy + Ord> Intervals<Address> {
    /// Gives `class` to all addresses from `start`, which is no lower than any before it.
    pub fn push(&mut self, start: Address, class: Class) {
        if self.starts.pop_if(|last| *last == start).is_some() {
            self.classes.pop();
        }
        if self.classes.last() != Some(&class) {
            self.starts.push(start);
            self.classes.push(class);
        }
    }

    #[inline]
    fn at(&self, address: Address) -> Class {
        let after = self.starts.partition_point(|&start| start <= address);
        after.checked_sub(1).map_or(Class::UNKNOWN, |index| self.classes[index])
    }
}

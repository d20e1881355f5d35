//! The filter's rules.

mod error;
mod filter;
mod limits;
mod list;

use std::{collections::HashMap, io::Read, net::IpAddr};

pub use error::RulesError;
pub(crate) use filter::Filter;
use ipnet::IpNet;
use list::Action;
use qxdp_engine::{Nanos, SECOND};

/// Which sources may reach our ports, and how fast.
///
/// The longest matching prefix decides. A source that matches none is let in, so an allow list
/// needs [`deny_others`](Self::deny_others). A prefix that is both allowed and denied is denied.
///
/// ```
/// # use qxdp_udp::Rules;
/// let mut rules = Rules::new();
/// rules.deny("198.51.100.0/24")?.allow("198.51.100.7")?.source_rate(10_000)?;
/// rules.deny_list(b"# scanners\n203.0.113.0/24\n2001:db8:bad::/48 ; since May\n")?;
/// assert!(!rules.admits("198.51.100.8".parse()?));
/// assert!(rules.admits("198.51.100.7".parse()?));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct Rules {
    /// Each prefix, with true if it is allowed.
    prefixes: HashMap<IpNet, bool>,
    /// The prefix lengths in use, longest first.
    lengths: Vec<u8>,
    /// Packets a second for each source, and never 0.
    source_rate: Option<u32>,
}

impl Rules {
    /// The most prefixes in one set of rules.
    pub const MAX_PREFIXES: usize = limits::MAX_RULES as usize;

    /// Rules that let everything in.
    pub fn new() -> Self {
        Self::default()
    }

    /// Lets in an address, or a prefix such as `192.0.2.0/24`.
    ///
    /// # Errors
    ///
    /// If the text is neither, or there would be too many prefixes.
    pub fn allow(&mut self, prefix: &str) -> Result<&mut Self, RulesError> {
        self.insert(list::parse_prefix(prefix)?, true)
    }

    /// Drops packets from an address, or from a prefix such as `2001:db8::/32`.
    ///
    /// # Errors
    ///
    /// If the text is neither, or there would be too many prefixes.
    pub fn deny(&mut self, prefix: &str) -> Result<&mut Self, RulesError> {
        self.insert(list::parse_prefix(prefix)?, false)
    }

    /// Lets in one address.
    ///
    /// # Errors
    ///
    /// If there would be more than [`MAX_PREFIXES`](Self::MAX_PREFIXES).
    pub fn allow_ip(&mut self, address: IpAddr) -> Result<&mut Self, RulesError> {
        self.insert(address.to_canonical().into(), true)
    }

    /// Drops packets from one address.
    ///
    /// # Errors
    ///
    /// If there would be more than [`MAX_PREFIXES`](Self::MAX_PREFIXES).
    pub fn deny_ip(&mut self, address: IpAddr) -> Result<&mut Self, RulesError> {
        self.insert(address.to_canonical().into(), false)
    }

    /// Denies each entry of a list. On an error, nothing is added.
    ///
    /// A line has an address, a prefix or a range such as `192.0.2.0-192.0.2.255`. It may be a row
    /// of a table, or nginx's `deny 192.0.2.0/24;`. A line whose other columns could change its
    /// meaning is refused. Comments start with `#` or `;`, and may be in any encoding.
    ///
    /// JSON, quoted cells and UTF-16 need the feature `list-formats`.
    ///
    /// # Errors
    ///
    /// Names the first line that cannot be read, or says that there are too many prefixes.
    pub fn deny_list(&mut self, list: &[u8]) -> Result<&mut Self, RulesError> {
        self.merge(&Self::from_deny_list(list)?)
    }

    /// Lets in each entry of a list, which is read as by [`deny_list`](Self::deny_list).
    ///
    /// # Errors
    ///
    /// Names the first line that cannot be read, or says that there are too many prefixes.
    pub fn allow_list(&mut self, list: &[u8]) -> Result<&mut Self, RulesError> {
        self.merge(&Self::from_allow_list(list)?)
    }

    /// Reads a list as [`deny_list`](Self::deny_list) does, without holding all of its text.
    ///
    /// ```no_run
    /// # use std::fs::File;
    /// # use qxdp_udp::Rules;
    /// let mut rules = Rules::from_deny_list(File::open("scanners.txt")?)?;
    /// rules.merge(&Rules::from_allow_list(File::open("partners.txt")?)?)?;
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Errors
    ///
    /// As `deny_list`, and if reading fails.
    pub fn from_deny_list(list: impl Read) -> Result<Self, RulesError> {
        list::read(list, Action::Deny)
    }

    /// Reads a list as [`allow_list`](Self::allow_list) does, without holding all of its text.
    ///
    /// # Errors
    ///
    /// As `allow_list`, and if reading fails.
    pub fn from_allow_list(list: impl Read) -> Result<Self, RulesError> {
        list::read(list, Action::Allow)
    }

    /// Adds the prefixes of `other`, but not its rate. On an error, nothing is added.
    ///
    /// # Errors
    ///
    /// If there would be more than [`MAX_PREFIXES`](Self::MAX_PREFIXES).
    pub fn merge(&mut self, other: &Self) -> Result<&mut Self, RulesError> {
        let added = other.prefixes.keys().filter(|net| !self.prefixes.contains_key(net)).count();
        if self.prefixes.len() + added > Self::MAX_PREFIXES {
            return Err(RulesError::TooMany);
        }
        self.prefixes.reserve(added);
        for (net, allow) in other.prefixes() {
            self.insert(net, allow)?;
        }
        Ok(self)
    }

    /// Denies every source that no prefix matches, which makes the rules an allow list.
    ///
    /// # Errors
    ///
    /// If there would be more than [`MAX_PREFIXES`](Self::MAX_PREFIXES).
    pub fn deny_others(&mut self) -> Result<&mut Self, RulesError> {
        for everyone in [IpNet::V4(Default::default()), IpNet::V6(Default::default())] {
            if !self.prefixes.contains_key(&everyone) {
                self.insert(everyone, false)?;
            }
        }
        Ok(self)
    }

    /// Limits each IPv4 address, and each IPv6 /64, to this many packets a second.
    ///
    /// A source may burst a tenth of a second's packets, and at least 10.
    ///
    /// # Errors
    ///
    /// If the rate is not from 1 to 100,000,000.
    pub fn source_rate(&mut self, packets_per_second: u32) -> Result<&mut Self, RulesError> {
        if !(1..=100_000_000).contains(&packets_per_second) {
            return Err(RulesError::Rate(packets_per_second));
        }
        self.source_rate = Some(packets_per_second);
        Ok(self)
    }

    /// Whether the prefixes let `source` in.
    pub fn admits(&self, source: IpAddr) -> bool {
        self.verdict(source.to_canonical()) != Some(false)
    }

    /// The number of distinct prefixes.
    pub fn prefix_count(&self) -> usize {
        self.prefixes.len()
    }

    /// Each prefix, and whether it is allowed.
    pub(crate) fn prefixes(&self) -> impl ExactSizeIterator<Item = (IpNet, bool)> {
        self.prefixes.iter().map(|(&net, &allow)| (net, allow))
    }

    /// The rate limit as [`limits::charge`] takes it: the cost of a packet, which is 0 for no
    /// limit, and the burst.
    pub(crate) fn rate(&self) -> (Nanos, Nanos) {
        let packet_cost = self.source_rate.map_or(0, |rate| SECOND / u64::from(rate));
        (packet_cost, (SECOND / 10).max(10 * packet_cost) - packet_cost)
    }

    /// Whether the longest prefix that covers `source` allows it, if there is one.
    fn verdict(&self, source: IpAddr) -> Option<bool> {
        let mut covering = self.lengths.iter().filter_map(|&len| IpNet::new(source, len).ok());
        covering.find_map(|net| self.prefixes.get(&net.trunc())).copied()
    }

    fn insert(&mut self, net: IpNet, allow: bool) -> Result<&mut Self, RulesError> {
        if self.prefixes.len() >= Self::MAX_PREFIXES && !self.prefixes.contains_key(&net) {
            return Err(RulesError::TooMany);
        }
        // A denial wins over an allowance of the same prefix, in either order.
        *self.prefixes.entry(net).or_insert(allow) &= allow;
        if let Err(index) = self.lengths.binary_search_by(|len| net.prefix_len().cmp(len)) {
            self.lengths.insert(index, net.prefix_len());
        }
        Ok(self)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn admits(rules: &Rules, source: &str) -> bool {
        rules.admits(source.parse().unwrap())
    }

    #[test]
    fn the_longest_prefix_wins_and_families_stay_apart() {
        let mut rules = Rules::new();
        rules.deny("192.0.2.9/24").unwrap().allow("192.0.2.128/25").unwrap();
        rules.deny("::ffff:192.0.2.200").unwrap().allow("192.0.2.200").unwrap();
        rules.deny("::/0").unwrap().allow("2001:db8::/32").unwrap();
        for source in ["192.0.2.129", "198.51.100.1", "::ffff:198.51.100.1", "2001:db8::1"] {
            assert!(admits(&rules, source), "{source}");
        }
        for source in ["192.0.2.1", "192.0.2.200", "::ffff:192.0.2.1", "3fff::1"] {
            assert!(!admits(&rules, source), "{source}");
        }
    }

    #[test]
    fn lists_are_read_as_people_save_them() {
        let text =
            "\u{feff}; list\r\n\r\n 192.0.2.1\t# one\r\n2001:db8::/32 ; two\r198.51.100.0/24";
        let utf16: Vec<u8> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
        let latin1 = [text.as_bytes(), b" # caf\xe9\n"].concat();
        for list in [text.as_bytes(), &utf16, &latin1] {
            let mut rules = Rules::new();
            if list == utf16 && cfg!(not(feature = "list-formats")) {
                assert_eq!(
                    rules.deny_list(list).unwrap_err(),
                    RulesError::NeedsFeature { line: 1 }
                );
                continue;
            }
            rules.deny_list(list).unwrap();
            assert_eq!(rules.prefix_count(), 3);
            assert!(!admits(&rules, "192.0.2.1") && admits(&rules, "192.0.2.2"));
        }
    }

    #[test]
    fn a_bad_line_is_named_and_adds_nothing() {
        for bad in ["192.0.2.0/33", "192.0.2", "192.0.2.010", "192.0.2.1 192.0.2.2", "/", "\0"] {
            let mut rules = Rules::new();
            let error = rules.deny_list(format!("192.0.2.1\r\n\r\n{bad}").as_bytes()).unwrap_err();
            assert!(error.to_string().starts_with("line 3: "), "{error}");
            assert_eq!(rules.prefix_count(), 0);
        }
    }

    #[test]
    fn one_prefix_past_the_limit_is_refused() {
        let line = |n: usize| format!("2001:db8:{:x}:{:x}::/64\n", n >> 16, n & 0xffff);
        let list: String = (0..Rules::MAX_PREFIXES).map(line).collect();
        let mut rules = Rules::new();
        rules.deny_list(list.as_bytes()).unwrap();
        assert_eq!(rules.deny("192.0.2.1").unwrap_err(), RulesError::TooMany);
        assert_eq!(rules.deny_list(b"192.0.2.1").unwrap_err(), RulesError::TooMany);
        assert_eq!(rules.prefix_count(), Rules::MAX_PREFIXES);
    }
}

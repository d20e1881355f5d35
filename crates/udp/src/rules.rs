//! The filter's rules.

// The fuzz targets include this file by its path.
#[path = "rules/list.rs"]
mod list;

use std::{collections::HashMap, net::IpAddr};

use ipnet::IpNet;

use crate::program::layout::{self, FilterState};

/// Which sources may reach our ports, and how fast.
///
/// The longest matching prefix decides. A source that matches none is let in, so an allow list
/// needs [`deny_others`](Self::deny_others). A prefix that is both allowed and denied is denied.
///
/// ```
/// use qxdp_udp::Rules;
///
/// let mut rules = Rules::new();
/// rules.deny("198.51.100.0/24")?.allow("198.51.100.7")?.source_rate(10_000)?;
/// rules.deny_list(b"# scanners\n203.0.113.0/24\n2001:db8:bad::/48 ; since May\n")?;
/// assert!(!rules.admits("198.51.100.8".parse()?));
/// assert!(rules.admits("198.51.100.7".parse()?));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct Rules {
    /// True for allow.
    prefixes: HashMap<IpNet, bool>,
    /// The prefix lengths in use, longest first.
    lengths: Vec<u8>,
    source_rate: Option<u32>,
}

impl Rules {
    /// The most prefixes in one set of rules.
    pub const MAX_PREFIXES: usize = layout::MAX_RULES as usize;

    /// Rules that let everything in.
    pub fn new() -> Self {
        Self::default()
    }

    /// Lets in an address, or a prefix such as `192.0.2.0/24`.
    pub fn allow(&mut self, prefix: &str) -> Result<&mut Self, RulesError> {
        self.insert(list::parse_prefix(prefix)?, true)
    }

    /// Drops packets from an address, or from a prefix such as `2001:db8::/32`.
    pub fn deny(&mut self, prefix: &str) -> Result<&mut Self, RulesError> {
        self.insert(list::parse_prefix(prefix)?, false)
    }

    /// Denies each entry of a list, one to a line. On an error, nothing is added.
    ///
    /// An entry is an address, a prefix, a range such as `192.0.2.0-192.0.2.255`, or a JSON object
    /// with one of those as its `cidr`. Counts may follow in further columns. A line whose other
    /// columns or fields could change its meaning is refused.
    ///
    /// Comments start with `#` or `;`, and may be in any encoding. Blank lines, any line ending
    /// and a byte order mark, for UTF-8 or UTF-16, are fine.
    pub fn deny_list(&mut self, list: &[u8]) -> Result<&mut Self, RulesError> {
        self.insert_list(list, false)
    }

    /// Lets in each entry of a list, which is read as by [`deny_list`](Self::deny_list).
    pub fn allow_list(&mut self, list: &[u8]) -> Result<&mut Self, RulesError> {
        self.insert_list(list, true)
    }

    /// Denies every source that no prefix matches, which makes the rules an allow list.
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

    pub(crate) fn verdict(&self, source: IpAddr) -> Option<bool> {
        let covering = self.lengths.iter().filter_map(|&len| IpNet::new(source, len).ok());
        covering.filter_map(|net| self.prefixes.get(&net.trunc())).next().copied()
    }

    pub(crate) fn prefixes(&self) -> impl Iterator<Item = (IpNet, bool)> {
        self.prefixes.iter().map(|(&net, &allow)| (net, allow))
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.prefixes.is_empty() && self.source_rate.is_none()
    }

    /// The rate limit, in the form that the XDP program reads.
    pub(crate) fn rate(&self) -> FilterState {
        let packet_cost = self.source_rate.map_or(0, |rate| crate::SECOND / u64::from(rate));
        FilterState {
            packet_cost,
            burst: (crate::SECOND / 10).max(10 * packet_cost) - packet_cost,
            rule_set: 0,
        }
    }

    fn insert_list(&mut self, list: &[u8], allow: bool) -> Result<&mut Self, RulesError> {
        let mut rules = self.clone();
        list::read(list, |net| rules.insert(net, allow).map(drop))?;
        *self = rules;
        Ok(self)
    }

    fn insert(&mut self, net: IpNet, allow: bool) -> Result<&mut Self, RulesError> {
        if self.prefixes.len() >= Self::MAX_PREFIXES && !self.prefixes.contains_key(&net) {
            return Err(RulesError::TooMany);
        }
        *self.prefixes.entry(net).or_insert(allow) &= allow;
        if let Err(at) = self.lengths.binary_search_by(|len| net.prefix_len().cmp(len)) {
            self.lengths.insert(at, net.prefix_len());
        }
        Ok(self)
    }
}

/// Why a rule was refused.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum RulesError {
    /// The text is neither an address nor a prefix.
    #[error(
        "{}{text:?} is not an address or a prefix: write it like 192.0.2.7, 192.0.2.0/24 or \
         2001:db8::/32",
        .line.map(|line| format!("line {line}: ")).unwrap_or_default()
    )]
    #[non_exhaustive]
    Syntax {
        /// The line of a list, from 1.
        line: Option<usize>,
        /// The start of the text.
        text: String,
    },
    /// A line of a list has more columns or fields, which could change what it means.
    #[error(
        "line {line}: {text:?} has more than one address, prefix or range, and the rest could \
         change its meaning: write it like 192.0.2.0/24, and put anything else after a #"
    )]
    #[non_exhaustive]
    Ambiguous {
        /// The line, from 1.
        line: usize,
        /// The start of the text.
        text: String,
    },
    /// A line of a list starts as JSON does, and is not one whole object.
    #[error(
        "line {line}: {text:?} is not one JSON object: put each on a line of its own, as \
         `jq -c '.[]'` does"
    )]
    #[non_exhaustive]
    Json {
        /// The line, from 1.
        line: usize,
        /// The start of the text.
        text: String,
    },
    /// There are more than [`Rules::MAX_PREFIXES`].
    #[error("there are more than {} prefixes: merge or remove some", Rules::MAX_PREFIXES)]
    TooMany,
    /// The rate per source is out of range.
    #[error("a source rate of {0} is not possible: use 1 to 100000000 packets a second")]
    Rate(u32),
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
    }
}

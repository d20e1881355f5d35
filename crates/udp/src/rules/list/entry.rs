//! One address, prefix or range.

use std::net::IpAddr;

use ipnet::{IpNet, Ipv4Net, Ipv4Subnets, Ipv6Subnets};

pub(super) struct Entry {
    pub(super) nets: Vec<IpNet>,
    /// Set if the entry is an address alone, which a number beside it could widen.
    pub(super) address: Option<IpAddr>,
}

impl Entry {
    pub(super) fn parse(text: &str) -> Option<Self> {
        let nets = match text.split_once(['-', '\u{2013}']) {
            Some((first, last)) => range(first, last)?,
            None => vec![prefix(text)?],
        };
        Some(Self { nets, address: text.parse().ok() })
    }

    pub(super) fn everyone() -> Self {
        let nets = vec![IpNet::V4(Default::default()), IpNet::V6(Default::default())];
        Self { nets, address: None }
    }
}

pub(super) fn prefix(text: &str) -> Option<IpNet> {
    // The standard parser refuses leading zeroes, which some tools read as octal.
    let net = match text.split_once('/') {
        Some((ip, len)) => IpNet::new(ip.parse().ok()?, len.parse().ok()?).ok()?,
        None => text.parse::<IpAddr>().ok()?.into(),
    };
    // Logs of dual-stack servers show IPv4 peers in mapped form.
    let net = match (net, net.addr().to_canonical()) {
        (IpNet::V6(_), IpAddr::V4(ip)) if net.prefix_len() >= 96 => {
            Ipv4Net::new(ip, net.prefix_len() - 96).ok()?.into()
        }
        _ => net,
    };
    Some(net.trunc())
}

/// Whether there is an address anywhere in `text`.
pub(super) fn mentions_address(text: &str) -> bool {
    text.split([' ', ',', '/', '-']).any(|word| word.parse::<IpAddr>().is_ok())
}

/// Whether `word` is an entry or a netmask, or may be a mistyped one.
pub(super) fn resembles_address(word: &str) -> bool {
    let is_octet = |part: &str| part.len() <= 3 && part.parse::<u16>().is_ok();
    let is_dotted = word.split('.').count() >= 4 && word.split('.').take(2).all(is_octet);
    is_dotted || word.starts_with("0xff") || mentions_address(word)
}

fn range(first: &str, last: &str) -> Option<Vec<IpNet>> {
    let first = first.trim().parse::<IpAddr>().ok()?.to_canonical();
    let last = last.trim().parse::<IpAddr>().ok()?.to_canonical();
    match (first, last) {
        (IpAddr::V4(first), IpAddr::V4(last)) if first <= last => {
            Some(Ipv4Subnets::new(first, last, 0).map(Into::into).collect())
        }
        (IpAddr::V6(first), IpAddr::V6(last)) if first <= last => {
            Some(Ipv6Subnets::new(first, last, 0).map(Into::into).collect())
        }
        _ => None,
    }
}

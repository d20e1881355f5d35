//! Lists of addresses, in the forms that they are published in.

use std::net::IpAddr;

use ipnet::{IpNet, Ipv4Net, Ipv4Subnets, Ipv6Subnets};
use serde_json::{Map, Value};

use super::error::RulesError;

/// The JSON fields that hold an entry.
const ENTRY_FIELDS: [&str; 5] = ["cidr", "ip", "prefix", "network", "address"];
/// JSON fields that would widen or reverse an entry, or that name something else to deny.
const MEANINGFUL_FIELDS: [&str; 12] = [
    "mask",
    "netmask",
    "prefixlen",
    "prefix_len",
    "prefix_length",
    "length",
    "action",
    "allow",
    "asn",
    "domain",
    "host",
    "hostname",
];

enum Problem {
    Syntax,
    Ambiguous,
    Json,
}

pub(super) fn read(
    list: &[u8],
    mut each: impl FnMut(IpNet) -> Result<(), RulesError>,
) -> Result<(), RulesError> {
    let text = encoding_rs::UTF_8.decode(list).0.replace("\r\n", "\n");
    // Appending a newline to UTF-16 leaves half a character at its end.
    let text = text.strip_suffix(char::REPLACEMENT_CHARACTER).unwrap_or(&text);
    for (line, number) in text.split(['\n', '\r']).zip(1..) {
        let line = trim(line);
        let (entry, nets) = if line.starts_with(['{', '[']) {
            (line, read_object(line))
        } else {
            let entry = trim(line.split(['#', ';']).next().unwrap_or_default());
            (entry, read_columns(entry))
        };
        let nets = nets.map_err(|problem| match problem {
            Problem::Syntax => RulesError::Syntax { line: Some(number), text: excerpt(entry) },
            Problem::Json => RulesError::Json { line: number, text: excerpt(entry) },
            Problem::Ambiguous => RulesError::Ambiguous { line: number, text: excerpt(entry) },
        });
        nets?.into_iter().try_for_each(&mut each)?;
    }
    Ok(())
}

pub(super) fn parse_prefix(text: &str) -> Result<IpNet, RulesError> {
    prefix(text).ok_or_else(|| RulesError::Syntax { line: None, text: excerpt(text) })
}

fn read_columns(line: &str) -> Result<Vec<IpNet>, Problem> {
    if line.is_empty() {
        return Ok(Vec::new());
    }
    if let Some(nets) = entry(line) {
        return Ok(nets);
    }
    let columns = line.split(|c: char| c.is_whitespace() || c == ',');
    let mut columns =
        columns.map(|column| column.trim_matches('"')).filter(|column| !column.is_empty());
    let first = columns.next().unwrap_or_default();
    let nets = entry(first).ok_or(Problem::Syntax)?;
    for column in columns {
        let number = column.parse::<f64>().map_err(|_| Problem::Ambiguous)? as u64;
        if first.parse().is_ok_and(|ip| could_be_size(ip, number)) {
            return Err(Problem::Ambiguous);
        }
    }
    Ok(nets)
}

/// Whether a number beside an address could be a prefix length or a count of addresses.
fn could_be_size(ip: IpAddr, number: u64) -> bool {
    let (bits, usual) = if ip.is_ipv4() { (32, 16..32) } else { (128, 32..128) };
    let starts_network = |len: u64| IpNet::new(ip, len as u8).is_ok_and(|net| net.network() == ip);
    let as_length = usual.contains(&number) || number < bits && starts_network(number);
    let as_count = number >= 256
        && number.is_power_of_two()
        && starts_network(bits.saturating_sub(number.ilog2().into()));
    as_length || as_count
}

/// An object with no address in it describes the list.
fn read_object(line: &str) -> Result<Vec<IpNet>, Problem> {
    let object: Map<String, Value> = serde_json::from_str(line).map_err(|_| Problem::Json)?;
    let mut nets = None;
    for (name, value) in &object {
        let name = name.to_ascii_lowercase();
        if ENTRY_FIELDS.contains(&name.as_str()) && nets.is_none() {
            nets = Some(value.as_str().and_then(|text| entry(text.trim())).ok_or(Problem::Syntax)?);
        } else if MEANINGFUL_FIELDS.contains(&name.as_str()) || holds_address(value) {
            return Err(Problem::Ambiguous);
        }
    }
    Ok(nets.unwrap_or_default())
}

fn holds_address(value: &Value) -> bool {
    match value {
        Value::String(text) => {
            text.split([' ', ',', '/', '-']).any(|word| word.parse::<IpAddr>().is_ok())
        }
        Value::Array(values) => values.iter().any(holds_address),
        Value::Object(object) => object.values().any(holds_address),
        _ => false,
    }
}

/// An address, a prefix or a range.
fn entry(text: &str) -> Option<Vec<IpNet>> {
    let Some((first, last)) = text.split_once(['-', '\u{2013}']) else {
        return prefix(text).map(|net| vec![net]);
    };
    let [first, last] =
        [first, last].map(|end| end.trim().parse::<IpAddr>().ok().map(|ip| ip.to_canonical()));
    match (first?, last?) {
        (IpAddr::V4(first), IpAddr::V4(last)) if first <= last => {
            Some(Ipv4Subnets::new(first, last, 0).map(Into::into).collect())
        }
        (IpAddr::V6(first), IpAddr::V6(last)) if first <= last => {
            Some(Ipv6Subnets::new(first, last, 0).map(Into::into).collect())
        }
        _ => None,
    }
}

fn prefix(text: &str) -> Option<IpNet> {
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

/// Joining two files leaves the second one's byte order mark at the start of a line.
fn trim(text: &str) -> &str {
    text.trim_matches(|c: char| c.is_whitespace() || c == '\u{feff}')
}

fn excerpt(text: &str) -> String {
    text.chars().take(60).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn nets(list: &str) -> Result<String, RulesError> {
        let mut all = Vec::new();
        read(list.as_bytes(), |net| {
            all.push(net.to_string());
            Ok(())
        })?;
        Ok(all.join(" "))
    }

    #[test]
    fn published_lists_are_read_whole() {
        for (list, expected) in [
            (
                "{\"cidr\":\"192.0.2.0/24\",\"id\":\"X#1;\"}\n{\"type\":\"metadata\",\"size\":2,\"terms\":\"https://example.com/\"}",
                "192.0.2.0/24",
            ),
            ("{\"IP\": \"2001:db8::1\", \"seen\": \"2026-01-02 03:04:05\"}", "2001:db8::1/128"),
            ("192.0.2.2\t9\n192.0.2.0\t3\n192.0.2.4,2,", "192.0.2.2/32 192.0.2.0/32 192.0.2.4/32"),
            ("192.0.2.0/25  24  1000 # why", "192.0.2.0/25"),
            ("192.0.2.0-192.0.2.255\t7", "192.0.2.0/24"),
            ("\"192.0.2.2\",\"9.0\"", "192.0.2.2/32"),
            ("192.0.2.1 - 192.0.2.4", "192.0.2.1/32 192.0.2.2/31 192.0.2.4/32"),
            ("2001:db8::-2001:db8::ffff", "2001:db8::/112"),
            ("0.0.0.0-255.255.255.255", "0.0.0.0/0"),
        ] {
            assert_eq!(nets(list).as_deref(), Ok(expected), "{list}");
        }
    }

    #[test]
    fn a_line_that_could_mean_more_is_refused_by_number() {
        for line in [
            "192.0.2.0\t24",
            "192.0.2.7 24",
            "10.0.0.0,8",
            "192.0.2.0 256",
            "2001:db8::\t32",
            "192.0.2.0 255.255.255.0",
            "192.0.2.0\t192.0.2.255\t24\t1234",
            "192.0.2.1, 192.0.2.2",
            "192.0.2.0/24 except 192.0.2.7",
            "192.0.2.7 allow",
            r#"{"ip":"192.0.2.0","mask":24}"#,
            r#"{"ip":"192.0.2.0","last":"192.0.2.9"}"#,
            r#"{"cidr":"192.0.2.0/24","action":"allow"}"#,
            r#"{"prefixes":[{"ip_prefix":"192.0.2.0/24"}]}"#,
            r#"{"asn":64496}"#,
        ] {
            assert!(
                matches!(nets(&format!("\n{line}")), Err(RulesError::Ambiguous { line: 2, .. })),
                "{line}"
            );
        }
        for line in ["192.0.2.9-192.0.2.1", "192.0.2.1-9", "192.0.2.1-::1", r#"{"cidr":7}"#, ","] {
            assert!(matches!(nets(line), Err(RulesError::Syntax { line: Some(1), .. })), "{line}");
        }
        for line in ["{", "[", r#"[{"cidr":"192.0.2.0/24"}]"#] {
            assert!(matches!(nets(line), Err(RulesError::Json { line: 1, .. })), "{line}");
        }
    }
}

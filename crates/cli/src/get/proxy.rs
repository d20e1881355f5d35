//! The variables that name a proxy. QUIC cannot go through one, and must not go round it unasked.

use std::{env, net::IpAddr};

use anyhow::{Result, anyhow};
use ipnet::IpNet;
use url::{Host, Url};

use super::Exit;

/// The variables that apply to an https URL, in curl's order.
const PROXY_VARIABLES: [&str; 4] = ["https_proxy", "HTTPS_PROXY", "all_proxy", "ALL_PROXY"];
const EXCEPTION_VARIABLES: [&str; 2] = ["no_proxy", "NO_PROXY"];

/// Fails if the environment wants `url` to be fetched through a proxy.
pub(super) fn ensure_direct(url: &Url) -> Result<()> {
    let value = |name: &str| env::var_os(name).unwrap_or_default().to_string_lossy().into_owned();
    let Some(variable) = PROXY_VARIABLES.into_iter().find(|name| !value(name).is_empty()) else {
        return Ok(());
    };
    if EXCEPTION_VARIABLES.into_iter().any(|name| is_listed(url, &value(name))) {
        return Ok(());
    }
    // The variable's value may hold a password, so only its name is shown.
    let host = url.host_str().unwrap_or_default();
    let problem = anyhow!(
        "{variable} names a proxy, which HTTP/3 cannot go through: add {host} to NO_PROXY to \
         connect directly"
    );
    Err(problem.context(Exit::Connect))
}

/// Whether a list of names, addresses and prefixes covers the host of `url`.
fn is_listed(url: &Url, list: &str) -> bool {
    let port = format!(":{}", url.port().unwrap_or(443));
    let mut entries = list.split(|c: char| c == ',' || c.is_whitespace());
    entries.any(|entry| {
        let without_port = entry.strip_suffix(&port).unwrap_or(entry);
        entry == "*" || covers(entry, url) || covers(without_port, url)
    })
}

fn covers(entry: &str, url: &Url) -> bool {
    let address = match url.host() {
        Some(Host::Ipv4(address)) => IpAddr::from(address),
        Some(Host::Ipv6(address)) => IpAddr::from(address),
        Some(Host::Domain(name)) => {
            let domain = entry.trim_start_matches("*.").trim_matches('.').to_ascii_lowercase();
            let prefix = name.trim_end_matches('.').strip_suffix(&domain);
            return !domain.is_empty()
                && prefix.is_some_and(|prefix| prefix.is_empty() || prefix.ends_with('.'));
        }
        None => return false,
    };
    entry.trim_matches(['[', ']']).parse() == Ok(address)
        || entry.parse::<IpNet>().is_ok_and(|net| net.contains(&address))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_exception_covers_its_subdomains_and_its_prefix_and_nothing_else() {
        for (host, list, expected) in [
            ("example.com", "*", true),
            ("192.0.2.1", "a, *", true),
            ("www.example.com.", "localhost, .Example.com", true),
            ("www.example.com", "*.example.com", true),
            ("example.com", "example.com:443", true),
            ("192.0.2.1:8443", "192.0.2.1:8443", true),
            ("192.0.2.1", "::1 192.0.2.0/24", true),
            ("[2001:db8::443]", "2001:db8:0::443", true),
            ("[2001:db8::1]", "[2001:db8::1]:443", true),
            ("example.com", ",. ,", false),
            ("badexample.com", "example.com", false),
            ("example.com", "www.example.com", false),
            ("example.com:8443", "example.com:443", false),
            ("192.0.2.1", "2.1,192.0.2.128/25", false),
        ] {
            let url = format!("https://{host}/").parse().unwrap();
            assert_eq!(is_listed(&url, list), expected, "{host} in {list}");
        }
    }
}

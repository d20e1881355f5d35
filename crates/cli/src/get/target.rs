//! The URL to fetch.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use url::Url;

/// A URL, and the zone of its IPv6 address, for which `Url` has no place.
#[derive(Clone, Debug)]
pub(crate) struct Target {
    pub(super) url: Url,
    zone: Option<String>,
}

impl Target {
    pub(crate) fn parse(text: &str) -> Result<Self> {
        let text = text.trim();
        let is_scheme =
            |name: &str| name.chars().all(|c| c.is_ascii_alphanumeric() || "+-.".contains(c));
        let (scheme, rest) =
            text.split_once("://").filter(|(name, _)| is_scheme(name)).unwrap_or(("https", text));
        let (rest, zone) = match split_zone(rest) {
            Some((rest, zone)) => (rest, Some(zone.into())),
            None => (rest.into(), None),
        };
        let url = Url::parse(&format!("{scheme}://{rest}"))?;
        Ok(Self { url: checked(url)?, zone })
    }

    /// Where a redirect leads. The zone goes along to the same address.
    pub(super) fn join(&self, location: &str) -> Result<Self> {
        let url = checked(self.url.join(location)?)?;
        Ok(Self { zone: self.zone.clone().filter(|_| url.host() == self.url.host()), url })
    }

    /// The file for `-O`. As in curl, the name is not decoded, so it cannot leave the folder.
    pub(super) fn remote_name(&self) -> Result<PathBuf> {
        let name = self.url.path().rsplit('/').find(|segment| !segment.is_empty());
        // The folder keeps a name such as `-` from meaning standard output.
        Ok(Path::new(".").join(name.context("the URL names no file: give -o FILE in place of -O")?))
    }

    /// The host and the port to connect to.
    pub(super) fn address(&self) -> (String, u16) {
        let host = self.url.host_str().unwrap_or_default();
        let host = match &self.zone {
            Some(zone) => host.replace(']', &format!("%{zone}]")),
            None => host.into(),
        };
        (host, self.url.port().unwrap_or(443))
    }
}

/// Takes the zone out of a URL that has no scheme, if the URL starts with an address that has one.
fn split_zone(text: &str) -> Option<(String, &str)> {
    let (host, rest) = text.strip_prefix('[')?.split_once(']')?;
    let (address, zone) = host.split_once('%')?;
    // RFC 6874 writes the percent sign as %25, and people write it bare.
    let zone = zone.strip_prefix("25").filter(|name| !name.is_empty()).unwrap_or(zone);
    Some((format!("[{address}]{rest}"), zone))
}

fn checked(mut url: Url) -> Result<Url> {
    ensure!(url.scheme() == "https", "HTTP/3 needs an https:// URL");
    ensure!(
        url.username().is_empty() && url.password().is_none(),
        "logging in is not supported: remove the user name, and send -H 'Authorization: ...'"
    );
    url.set_fragment(None);
    Ok(url)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn zones_and_missing_schemes_are_understood() {
        for (text, url, host) in [
            ("https://[fe80::1%25eth0]/", "https://[fe80::1]/", "[fe80::1%eth0]"),
            ("[fe80::1%eth0]:9/a%20b", "https://[fe80::1]:9/a%20b", "[fe80::1%eth0]"),
            ("[fe80::1%25]", "https://[fe80::1]/", "[fe80::1%25]"),
            ("[::1]/%5B[a%b]", "https://[::1]/%5B[a%b]", "[::1]"),
            ("host/v?next=https://x", "https://host/v?next=https://x", "host"),
            ("HTTPS://host:9#a://b", "https://host:9/", "host"),
        ] {
            let target = Target::parse(text).unwrap();
            assert_eq!((target.url.as_str(), &*target.address().0), (url, host));
        }
        let zoned = Target::parse("[fe80::1%eth0]").unwrap();
        assert_eq!(
            ["/a", "//[fe80::2]/"].map(|next| zoned.join(next).unwrap().address().0),
            ["[fe80::1%eth0]", "[fe80::2]"]
        );
        assert!(
            ["http://host", "ftp://host/https://", "user@host"]
                .iter()
                .all(|text| Target::parse(text).is_err())
        );
    }
}

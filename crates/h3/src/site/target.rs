//! The path of a request, as file names.

use std::{
    ffi::OsStr,
    fmt::{Display, Write},
    os::unix::ffi::OsStrExt,
    path::PathBuf,
};

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, percent_encode};

/// Everything but RFC 3986's unreserved characters.
const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Target {
    /// Names are bytes, as in the file system. None is empty, `.` or `..`, or has a slash or NUL.
    pub(super) names: Vec<Vec<u8>>,
    pub(super) ends_with_slash: bool,
}

impl Target {
    /// `None` if the path is malformed or tries to climb.
    pub(super) fn parse(path: &str) -> Option<Self> {
        let mut names = Vec::new();
        for segment in path.strip_prefix('/')?.split('/') {
            // `percent_decode_str` would leave a malformed escape as it is.
            if !segment.split('%').skip(1).all(starts_with_hex_pair) {
                return None;
            }
            let name: Vec<u8> = percent_decode_str(segment).collect();
            match &name[..] {
                b"" | b"." => {}
                b".." => return None,
                bytes if bytes.contains(&0) || bytes.contains(&b'/') => return None,
                _ => names.push(name),
            }
        }
        Some(Self { names, ends_with_slash: path.ends_with('/') })
    }

    pub(super) fn path(&self) -> PathBuf {
        let mut path = PathBuf::from(".");
        for name in &self.names {
            path.push(OsStr::from_bytes(name));
        }
        path
    }

    pub(super) fn is_hidden(&self) -> bool {
        self.names.iter().enumerate().any(|(depth, name)| is_hidden(depth, name))
    }

    /// The path with a final slash. It is rebuilt from the names, so that `//example.com` cannot
    /// become a redirect to that host.
    pub(super) fn folder_url(&self) -> String {
        let mut url = String::from("/");
        for name in &self.names {
            _ = write!(url, "{}/", encode(name));
        }
        url
    }
}

/// Whether a name that lies `depth` folders deep is a dotfile. `/.well-known` is not (RFC 8615).
pub(super) fn is_hidden(depth: usize, name: &[u8]) -> bool {
    name.starts_with(b".") && (depth, name) != (0, b".well-known")
}

pub(super) fn encode(name: &[u8]) -> impl Display {
    percent_encode(name, RESERVED)
}

/// Reads a size such as `64`, `1K` or `2G`, in powers of 1,024, up to what a QUIC stream holds.
pub(super) fn parse_size(text: &str) -> Option<u64> {
    let (digits, unit) =
        text.split_at(text.find(|c: char| !c.is_ascii_digit()).unwrap_or(text.len()));
    let power = ["", "K", "M", "G", "T"].iter().position(|name| name.eq_ignore_ascii_case(unit))?;
    digits.parse::<u64>().ok()?.checked_mul(1 << (10 * power)).filter(|&size| size <= 1 << 60)
}

fn starts_with_hex_pair(text: &str) -> bool {
    text.as_bytes().get(..2).is_some_and(|pair| pair.iter().all(u8::is_ascii_hexdigit))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_legal_name_survives_its_url() {
        let name: Vec<u8> = (1..=255).filter(|&byte| byte != b'/').collect();
        assert_eq!(Target::parse(&format!("/{}", encode(&name))).unwrap().names, [name]);
    }

    #[test]
    fn climbing_and_malformed_paths_are_refused() {
        for path in
            ["", "*", "a", "/..", "/a/%2e%2E/b", "/a%2fb", "/%00", "/%", "/%4", "/%zz", "/%é"]
        {
            assert_eq!(Target::parse(path), None, "{path}");
        }
        assert_eq!(
            Target::parse("//example.com/./a b").unwrap().folder_url(),
            "/example.com/a%20b/"
        );
    }

    #[test]
    fn sizes_are_in_powers_of_1024() {
        assert_eq!(["0", "64", "1K", "2g"].map(parse_size), [0, 64, 1024, 2 << 30].map(Some));
        assert_eq!(["", "K", "-1", "+1", "1KB", "1.5M", "99999999999T"].map(parse_size), [None; 7]);
    }
}

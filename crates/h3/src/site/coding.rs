//! Which precompressed siblings a client accepts (RFC 9110, section 12.5.3).

use http::{HeaderMap, header};

/// A content coding.
#[derive(Clone, Copy, Hash)]
pub(super) enum Coding {
    Brotli,
    Zstd,
    Gzip,
}

/// Every coding, in the order that breaks a tie.
const CODINGS: [Coding; 3] = [Coding::Brotli, Coding::Zstd, Coding::Gzip];

impl Coding {
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Brotli => "br",
            Self::Zstd => "zstd",
            Self::Gzip => "gzip",
        }
    }

    pub(super) fn extension(self) -> &'static str {
        match self {
            Self::Brotli => "br",
            Self::Zstd => "zst",
            Self::Gzip => "gz",
        }
    }
}

/// The weight of each of [`CODINGS`], in thousandths. A coding of weight 0 must not be used.
#[derive(Clone, Copy, Default, Hash, PartialEq, Eq)]
pub(super) struct Codings([u16; 3]);

impl Codings {
    pub(super) fn accepted(headers: &HeaderMap) -> Self {
        let any = weight(headers, &["*"]);
        let identity = weight(headers, &["identity"]).unwrap_or(0);
        let names: [&[&str]; 3] = [&["br"], &["zstd"], &["gzip", "x-gzip"]];
        Self(names.map(|names| {
            let weight = weight(headers, names).or(any).unwrap_or(0);
            // A client that weighs `identity` higher than a coding prefers the plain file.
            if weight >= identity { weight } else { 0 }
        }))
    }

    pub(super) fn is_empty(self) -> bool {
        self.0 == [0; 3]
    }

    /// Each coding that is accepted, best first.
    pub(super) fn iter(self) -> impl Iterator<Item = Coding> {
        let mut order = [0, 1, 2];
        order.sort_by_key(|&index| std::cmp::Reverse(self.0[index]));
        order.into_iter().filter(move |&index| self.0[index] > 0).map(|index| CODINGS[index])
    }
}

/// The weight of the first item of `Accept-Encoding` that has one of `names`.
fn weight(headers: &HeaderMap, names: &[&str]) -> Option<u16> {
    let values = headers.get_all(header::ACCEPT_ENCODING).into_iter();
    for item in values.filter_map(|value| value.to_str().ok()).flat_map(|value| value.split(',')) {
        let (name, parameter) = item.split_once(';').unwrap_or((item, "q=1"));
        if names.iter().any(|known| known.eq_ignore_ascii_case(name.trim())) {
            return Some(parse_weight(parameter).unwrap_or(0));
        }
    }
    None
}

/// Reads a parameter such as `q=0.5`, in thousandths.
fn parse_weight(parameter: &str) -> Option<u16> {
    let number = parameter.trim().strip_prefix(['q', 'Q'])?.strip_prefix('=')?;
    let number: f32 = number.parse().ok()?;
    (0.0..=1.0).contains(&number).then(|| (1000.0 * number).round() as u16)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn codings_come_in_the_order_of_their_weights() {
        for (value, expected) in [
            ("gzip, deflate, br, zstd", "br zstd gzip"),
            ("GZIP ; Q=0.9,br;q=0.1", "gzip br"),
            ("*", "br zstd gzip"),
            ("br;q=0, *;q=0.5, x-gzip", "gzip zstd"),
            ("gzip;q=0.5, identity", ""),
            ("gzip;q=0.000, br;q=NaN, zstd;q=2", ""),
            ("brotli, , deflate", ""),
            ("", ""),
        ] {
            let headers = HeaderMap::from_iter([(header::ACCEPT_ENCODING, value.parse().unwrap())]);
            let names: Vec<_> = Codings::accepted(&headers).iter().map(Coding::name).collect();
            assert_eq!(names.join(" "), expected, "{value}");
        }
    }
}

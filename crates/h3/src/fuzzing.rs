//! The entry points of the fuzz targets. Each panics if a parser breaks one of its invariants.

use crate::{protocol, site, tls};

/// Reads `bytes` as each thing that an HTTP client controls. `number` serves as limits and lengths.
pub fn request(number: u16, bytes: &[u8]) {
    let text = String::from_utf8_lossy(bytes);
    site::fuzzing::check_target(&text);
    site::fuzzing::check_range(bytes, number.into());
    site::fuzzing::check_codings(bytes);
    protocol::fuzzing::check_field_section(bytes, number.into());
    protocol::fuzzing::check_priority(bytes);
    protocol::fuzzing::check_instructions(bytes);
    protocol::fuzzing::check_frames(bytes, usize::from(number % 16) + 1);
}

/// Reads `bytes` as a file of certificates and keys, and as the rest of a DER or a PEM file.
pub fn certificates(bytes: &[u8]) {
    for prefix in [&b""[..], b"\x30", b"-----BEGIN CERTIFICATE-----"] {
        _ = tls::Contents::parse(&[prefix, bytes].concat());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_invariants_hold_for_an_input_of_each_kind() {
        let field_section = b"\0\0\xd1\xd7\xc1\x50\x01a";
        let frames = b"\x01\x02\0\0\0\x03abc";
        for input in [&b""[..], b"/a/%2e/b", b"2-5", b"br;q=0.5", field_section, frames] {
            request(1000, input);
            certificates(input);
        }
    }
}

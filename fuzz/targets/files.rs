//! The files that an operator gives: deny lists, certificates and keys.
//!
//! The parsers' files are compiled in, beside the little that they use of their crates.

#![no_main]
#![allow(dead_code)]

#[path = "../../crates/udp/src/program/layout.rs"]
pub(crate) mod layout;
#[path = "../../crates/h3/src/tls/pem.rs"]
mod pem;
#[path = "../../crates/udp/src/rules.rs"]
mod rules;

mod program {
    pub(crate) use crate::layout;
}

const SECOND: u64 = 1_000_000_000;

struct TlsError;

impl TlsError {
    fn at(_: &std::path::Path, _: impl std::fmt::Display) -> Self {
        Self
    }
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    _ = pem::Contents::parse(bytes);
    _ = pem::Contents::parse(&[b"\x30", bytes].concat());
    _ = pem::Contents::parse(&[b"-----BEGIN CERTIFICATE-----", bytes].concat());

    let mut rules = rules::Rules::new();
    match rules.deny_list(bytes) {
        Ok(rules) => {
            assert!(rules.prefixes().all(|(net, _)| rules.verdict(net.broadcast()) == Some(false)))
        }
        Err(error) => {
            assert!(!error.to_string().contains(char::is_control));
            assert_eq!(rules.prefix_count(), 0);
        }
    }
});

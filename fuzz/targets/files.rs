//! The files that an operator gives: deny lists, certificates and keys.
//!
//! The PEM parser's file is compiled in, beside the little that it uses of its crate.

#![no_main]
#![allow(dead_code)]

#[path = "../../crates/h3/src/tls/pem.rs"]
mod pem;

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

    let mut rules = qxdp_udp::Rules::new();
    match rules.deny_list(bytes) {
        Ok(rules) => {
            let count = rules.prefix_count();
            assert_eq!(rules.deny_list(bytes).map(|again| again.prefix_count()), Ok(count));
        }
        Err(error) => {
            assert!(!error.to_string().contains(char::is_control));
            assert_eq!(rules.prefix_count(), 0);
        }
    }
});

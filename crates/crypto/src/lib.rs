//! The fastest AES-GCM on this CPU for QUIC packets, with any rustls provider.
//!
//! Which library is faster depends on the CPU: ring has code for 256-bit VAES, and aws-lc for
//! 512-bit. So [`with_fastest_gcm`] times the provider's against ring's, once. The handshake, with
//! its post-quantum key exchange, stays the provider's.
//!
//! ```
//! # fn run() -> Result<(), rustls::Error> {
//! let provider = qxdp_crypto::with_fastest_gcm(rustls::crypto::aws_lc_rs::default_provider());
//! let builder = rustls::ServerConfig::builder_with_provider(provider.into())
//!     .with_protocol_versions(&[&rustls::version::TLS13])?;
//! # Ok(()) }
//! # run().unwrap();
//! ```
//!
//! A packet key that this crate gives to ring is wiped before its memory is freed, as aws-lc's are.
//! Keys that stay with the provider are the provider's to wipe.
//!
//! This crate imports only rustls, ring and zeroize, and turns on none of rustls's providers.

#[cfg(test)]
#[allow(unsafe_code)]
mod freed;
mod gcm;

use std::{
    hint::black_box,
    ptr,
    sync::{Mutex, PoisonError},
    time::{Duration, Instant},
};

use rustls::{
    SupportedCipherSuite, Tls13CipherSuite,
    crypto::CryptoProvider,
    quic::{Keys, Version},
};

/// Returns `provider`, with ring's AES-GCM for QUIC packets where that is faster.
///
/// The first call takes under a millisecond. Suites in FIPS mode are left as they are.
pub fn with_fastest_gcm(mut provider: CryptoProvider) -> CryptoProvider {
    for suite in &mut provider.cipher_suites {
        if let Some(original) = suite.tls13() {
            *suite = SupportedCipherSuite::Tls13(fastest(original));
        }
    }
    provider
}

/// A suite that has been timed, and the suite that is used in its place.
struct Choice {
    original: &'static Tls13CipherSuite,
    fastest: &'static Tls13CipherSuite,
}

fn fastest(original: &'static Tls13CipherSuite) -> &'static Tls13CipherSuite {
    // rustls needs suites to live for ever, so each replacement is leaked. Remembering the choices
    // keeps that to one leak for each suite, even if a provider is passed through twice.
    static CHOICES: Mutex<Vec<Choice>> = Mutex::new(Vec::new());
    let mut choices = CHOICES.lock().unwrap_or_else(PoisonError::into_inner);
    for choice in choices.iter() {
        if ptr::eq(choice.original, original) || ptr::eq(choice.fastest, original) {
            return choice.fastest;
        }
    }
    let fastest = match gcm::with_ring(original) {
        Some(ring) if is_faster(ring, original) => ring,
        _ => original,
    };
    choices.push(Choice { original, fastest });
    fastest
}

/// Compares the best of several rounds, since an interruption can only make a round slower.
fn is_faster(first: &'static Tls13CipherSuite, second: &'static Tls13CipherSuite) -> bool {
    let (Some(first), Some(second)) = (keys_of(first), keys_of(second)) else {
        return false;
    };
    let mut first_best = Duration::MAX;
    let mut second_best = Duration::MAX;
    for _ in 0..16 {
        first_best = first_best.min(time_to_encrypt(&first));
        second_best = second_best.min(time_to_encrypt(&second));
    }
    first_best < second_best
}

/// The time to encrypt a few full packets.
fn time_to_encrypt(keys: &Keys) -> Duration {
    let mut packet = [0; 1400];
    let started = Instant::now();
    for number in 0..8 {
        _ = black_box(keys.local.packet.encrypt_in_place(number, &[0; 12], &mut packet));
    }
    started.elapsed()
}

/// Keys for timing alone. They protect nothing, so their nonces may repeat.
fn keys_of(suite: &'static Tls13CipherSuite) -> Option<Keys> {
    Some(suite.quic_suite()?.keys(&[0; 8], rustls::Side::Client, Version::V1))
}

#[cfg(test)]
mod tests {
    use rustls::{CipherSuite, Side, crypto::aws_lc_rs};

    use super::*;

    #[test]
    fn ring_and_the_provider_read_each_others_packets_and_refuse_forged_ones() {
        let mut replaced = Vec::new();
        for own in
            aws_lc_rs::default_provider().cipher_suites.iter().filter_map(|suite| suite.tls13())
        {
            let Some(ring) = gcm::with_ring(own) else {
                continue;
            };
            replaced.push(ring.common.suite);
            for (sender, receiver) in [(own, ring), (ring, own)] {
                let keys = |suite: &'static Tls13CipherSuite, side| {
                    suite.quic_suite().unwrap().keys(b"an ID", side, Version::V1)
                };
                let sealer = keys(sender, Side::Client).local.packet;
                let opener = keys(receiver, Side::Server).remote.packet;
                assert_eq!(
                    (sealer.tag_len(), sealer.confidentiality_limit(), sealer.integrity_limit()),
                    (opener.tag_len(), opener.confidentiality_limit(), opener.integrity_limit())
                );
                for (len, number) in [(0, 0), (1, 1), (1420, 1 << 40), (8950, (1 << 62) - 1)] {
                    let plain: Vec<_> = (0..len).map(|n| n as u8).collect();
                    let mut sealed = plain.clone();
                    let mut on_path = plain.clone();
                    let tag = sealer.encrypt_in_place(number, b"head", &mut sealed).unwrap();
                    sealed.extend(tag.as_ref());
                    let open = |number, header: &[u8], mut packet: Vec<u8>| {
                        opener.decrypt_in_place(number, header, &mut packet).ok().map(Vec::from)
                    };
                    assert_eq!(open(number, b"head", sealed.clone()).as_ref(), Some(&plain));
                    assert_eq!(open(number ^ 1, b"head", sealed.clone()), None);
                    assert_eq!(open(number, b"hear", sealed.clone()), None);
                    assert_eq!(open(number, b"head", sealed[1..].into()), None);

                    let tag =
                        sealer.encrypt_in_place_for_path(3, number, b"", &mut on_path).unwrap();
                    on_path.extend(tag.as_ref());
                    assert_eq!(
                        opener.decrypt_in_place_for_path(3, number, b"", &mut on_path).unwrap(),
                        plain
                    );
                }
            }
        }
        replaced.sort_by_key(|&suite| u16::from(suite));
        assert_eq!(
            replaced,
            [CipherSuite::TLS13_AES_128_GCM_SHA256, CipherSuite::TLS13_AES_256_GCM_SHA384]
        );
    }

    #[test]
    fn rings_packet_keys_are_wiped_before_they_are_freed() {
        use aws_lc_rs::cipher_suite::{TLS13_AES_128_GCM_SHA256, TLS13_AES_256_GCM_SHA384};

        for suite in [TLS13_AES_128_GCM_SHA256, TLS13_AES_256_GCM_SHA384] {
            let keys = keys_of(gcm::with_ring(suite.tls13().unwrap()).unwrap()).unwrap();
            let freed = freed::by_dropping(keys.local.packet, size_of::<ring::aead::LessSafeKey>());
            assert_eq!(freed.blocks, 1);
            assert_eq!(freed.nonzero_bytes, 0);
        }
    }

    #[test]
    fn the_handshake_stays_the_providers_and_the_choice_is_made_once() {
        let own = aws_lc_rs::default_provider();
        let first = with_fastest_gcm(own.clone());
        let groups = |provider: &CryptoProvider| -> Vec<_> {
            provider.kx_groups.iter().map(|group| group.name()).collect()
        };
        assert_eq!((groups(&first), &first.cipher_suites), (groups(&own), &own.cipher_suites));
        assert_eq!(groups(&first)[0], rustls::NamedGroup::X25519MLKEM768);
        let addresses = |provider: CryptoProvider| -> Vec<_> {
            provider.cipher_suites.iter().map(|suite| suite.tls13().map(ptr::from_ref)).collect()
        };
        for again in [own, first.clone()] {
            assert_eq!(addresses(with_fastest_gcm(again)), addresses(first.clone()));
        }
    }
}

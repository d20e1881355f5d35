//! The Internet checksum of RFC 1071.
//!
//! [`sum`] and [`copy_and_sum`] pick AVX2, SSE2 or portable code at run time.
//!
//! ```
//! use qxdp_wire::checksum;
//!
//! let header = [0x00, 0x01, 0xf2, 0x03];
//! let mut copy = [0; 4];
//! let sum = checksum::sum(&header) + checksum::copy_and_sum(&mut copy, &[0xf4, 0xf5, 0xf6, 0xf7]);
//! assert_eq!(sum.finish(), 0x220d);
//! ```

mod partial;
#[cfg(target_arch = "x86_64")]
#[allow(unsafe_code)]
mod simd;

use std::ops::Add;

pub use partial::Sum;

/// Sums `bytes`, as if a zero followed an odd last byte.
#[inline]
pub fn sum(bytes: &[u8]) -> Sum {
    #[cfg(target_arch = "x86_64")]
    if let Some(sum) = simd::sum(simd::Level::best(), bytes, None) {
        return sum;
    }
    portable(bytes)
}

/// Copies `source` to `target` and sums it, in one pass.
///
/// # Panics
///
/// If the lengths differ.
#[inline]
pub fn copy_and_sum(target: &mut [u8], source: &[u8]) -> Sum {
    #[cfg(target_arch = "x86_64")]
    if let Some(sum) = simd::sum(simd::Level::best(), source, Some(target)) {
        return sum;
    }
    target.copy_from_slice(source);
    portable(source)
}

/// Sums eight bytes at a time. Headers use this directly: at a fixed length it compiles to a few
/// additions, which cost less than choosing vector code would.
#[inline]
pub(crate) fn portable(bytes: &[u8]) -> Sum {
    let (words, rest) = bytes.as_chunks::<8>();
    // Zeroes add nothing to a sum, so they pad the last word.
    let mut last = [0; 8];
    for (to, from) in last.iter_mut().zip(rest) {
        *to = *from;
    }
    let word = |bytes: &[u8; 8]| Sum(u64::from_ne_bytes(*bytes));
    words.iter().map(word).fold(word(&last), Sum::add)
}

#[cfg(test)]
mod tests {
    use etherparse::checksum::Sum16BitWords;
    use proptest::{collection::vec, prelude::*, test_runner::RngSeed};

    use super::*;

    fn reference(bytes: &[u8]) -> u16 {
        let mut sum = 0u32;
        for pair in bytes.chunks(2) {
            sum += u32::from(u16::from_be_bytes([pair[0], *pair.get(1).unwrap_or(&0)]));
            sum = (sum & 0xffff) + (sum >> 16);
        }
        !(sum as u16)
    }

    fn check_every_path(bytes: &[u8], target_offset: usize) {
        let expected = reference(bytes);
        let theirs = Sum16BitWords::new().add_slice(bytes).ones_complement();
        assert_eq!(u16::from_be(theirs), expected);
        assert_eq!(portable(bytes).finish(), expected);
        assert_eq!(sum(bytes).finish(), expected);

        let check_copy = |copy: &dyn Fn(&mut [u8]) -> Option<Sum>| {
            let mut memory = vec![0xa5; target_offset + bytes.len() + 32];
            let (before, rest) = memory.split_at_mut(target_offset);
            let (target, after) = rest.split_at_mut(bytes.len());
            assert_eq!(copy(target).map(Sum::finish), Some(expected));
            assert!(target == bytes);
            assert!(before.iter().chain(&*after).all(|&byte| byte == 0xa5));
        };
        check_copy(&|target| Some(copy_and_sum(target, bytes)));

        #[cfg(target_arch = "x86_64")]
        if simd::LENGTHS.contains(&bytes.len()) {
            for level in [simd::Level::SSE2, simd::Level::best()] {
                assert_eq!(simd::sum(level, bytes, None).unwrap().finish(), expected);
                check_copy(&|target| simd::sum(level, bytes, Some(target)));
            }
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 2,
            rng_seed: RngSeed::Fixed(1071),
            max_shrink_iters: 0,
            ..ProptestConfig::default()
        })]

        #[test]
        fn paths_agree_at_every_length_and_alignment(bytes in vec(any::<u8>(), 1600 + 32)) {
            for len in 0..=1600 {
                for offset in 0..32 {
                    check_every_path(&bytes[offset..][..len], (offset + len) % 32);
                }
            }
        }
    }

    #[test]
    fn carries_survive_the_longest_inputs() {
        for len in [65_534, 65_535, 65_536, 65_537, 1 << 20] {
            check_every_path(&vec![0xff; len], 1);
            check_every_path(&vec![0x00; len], 1);
        }
    }

    #[test]
    fn matches_the_example_of_rfc_1071() {
        let bytes = [0x00, 0x01, 0xf2, 0x03, 0xf4, 0xf5, 0xf6, 0xf7];
        assert_eq!(sum(&bytes).fold(), 0xddf2);
        assert_eq!((sum(&bytes[..6]) + Sum::word(0xf6f7)).fold(), 0xddf2);
    }
}

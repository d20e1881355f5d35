//! Vector code for the checksum on x86-64.
//!
//! Each 32-bit lane holds two 16-bit words. One accumulator adds whole lanes, and may wrap. Another
//! adds the high words alone. At the end, taking the second out of the first leaves the sum of the
//! low words. So each vector costs two additions and a shift, and no carry needs handling.

use std::{
    arch::{asm, x86_64::*},
    ops::RangeInclusive,
    ptr,
};

use super::partial::Sum;

/// The lengths that vector code takes: a whole vector, and too few words to overflow 32 bits.
pub(super) const LENGTHS: RangeInclusive<usize> = 32..=65_536;

/// An instruction set that this CPU has. The field is private, so a `Level` is proof of that.
#[derive(Clone, Copy)]
pub(super) struct Level {
    avx2: bool,
}

impl Level {
    #[cfg(test)]
    pub(super) const SSE2: Self = Self { avx2: false };

    #[inline]
    pub(super) fn best() -> Self {
        Self { avx2: is_x86_feature_detected!("avx2") }
    }
}

/// Sums `source` and copies it to `target`, if its length is in [`LENGTHS`].
#[inline]
pub(super) fn sum(level: Level, source: &[u8], target: Option<&mut [u8]>) -> Option<Sum> {
    if !LENGTHS.contains(&source.len()) {
        return None;
    }
    let target = target.map(|target| {
        assert_eq!(target.len(), source.len(), "the slices differ in length");
        target.as_mut_ptr()
    });
    // SAFETY: `Level` proves AVX2, and SSE2 is part of x86-64. The length is in `LENGTHS`, and
    // `target` is an exclusive slice of the same length.
    Some(unsafe {
        match (level.avx2, target) {
            (true, Some(target)) => avx2::<true>(source, target),
            (true, None) => avx2::<false>(source, ptr::null_mut()),
            (false, Some(target)) => sse2::<true>(source, target),
            (false, None) => sse2::<false>(source, ptr::null_mut()),
        }
    })
}

/// A window into this keeps the last bytes of a vector and clears the rest.
static TAIL_MASK: [[u8; 32]; 2] = [[0; 32], [0xff; 32]];

/// Defines the same function for each width of vector, from that width's intrinsics.
macro_rules! vector_sum {
    ($name:ident, $feature:literal, $vector:ty, $zero:ident, $load:ident, $store:ident,
     $add:ident, $sub:ident, $and:ident, $right:ident, $left:ident) => {
        /// # Safety
        ///
        /// The CPU has the feature and `source.len()` is in [`LENGTHS`]. With `COPY`, `target` is
        /// valid for that many writes and does not overlap `source`.
        #[target_feature(enable = $feature)]
        unsafe fn $name<const COPY: bool>(source: &[u8], target: *mut u8) -> Sum {
            const WIDTH: usize = size_of::<$vector>();
            let even = source.len() & !1;
            let mut lanes = $zero();
            let mut high = $zero();
            let mut add = |vector| {
                lanes = $add(lanes, vector);
                high = $add(high, $right::<16>(vector));
            };
            let fetch = |from: *const u8, to: *mut u8| {
                // SAFETY: every call below passes the same offset into the source and the target,
                // and that offset is at least `WIDTH` bytes before `even`.
                unsafe {
                    let vector = $load(from.cast());
                    if COPY {
                        $store(to.cast(), vector);
                    }
                    vector
                }
            };

            let mut from = source.as_ptr();
            let mut to = target;
            let mut run = |vectors: usize| {
                for at in (0..vectors).map(|vector| vector * WIDTH) {
                    add(fetch(from.wrapping_add(at), to.wrapping_add(at)));
                }
                from = from.wrapping_add(vectors * WIDTH);
                to = to.wrapping_add(vectors * WIDTH);
                // The compiler would index both pointers by one counter, which slows the stores.
                // Passing them through assembly hides that they move together.
                // SAFETY: the assembly is only a comment.
                unsafe {
                    asm!("/* {} {} */", inout(reg) from, inout(reg) to, options(nostack, readonly, preserves_flags));
                }
            };
            // Each run has a constant length, so the compiler unrolls it.
            let vectors = even / WIDTH;
            for _ in 0..vectors / 8 {
                run(8);
            }
            for rest in [4, 2, 1] {
                if vectors & rest != 0 {
                    run(rest);
                }
            }
            // The last vector overlaps the one before it, and the mask clears the overlap.
            let mask = &TAIL_MASK.as_flattened()[32 - WIDTH + even % WIDTH..][..WIDTH];
            let last = even - WIDTH;
            let tail = fetch(source.as_ptr().wrapping_add(last), target.wrapping_add(last));
            // SAFETY: `mask` is `WIDTH` bytes long.
            add($and(tail, unsafe { $load(mask.as_ptr().cast()) }));

            let words = $add($sub(lanes, $left::<16>(high)), high);
            // SAFETY: the sizes match, and every bit pattern is valid for both types.
            let words = unsafe { std::mem::transmute::<$vector, [u32; WIDTH / 4]>(words) };
            let mut sum = words.into_iter().fold(0, u32::wrapping_add);
            // An odd last byte is the low half of a word, since x86-64 is little-endian.
            if let Some(&last) = source.get(even) {
                sum += u32::from(last);
                if COPY {
                    // SAFETY: `even` is an index of `source`, so also of `target`.
                    unsafe { target.add(even).write(last) };
                }
            }
            Sum(sum.into())
        }
    };
}

#[rustfmt::skip]
vector_sum!(
    avx2, "avx2", __m256i, _mm256_setzero_si256, _mm256_loadu_si256, _mm256_storeu_si256,
    _mm256_add_epi32, _mm256_sub_epi32, _mm256_and_si256, _mm256_srli_epi32, _mm256_slli_epi32
);
#[rustfmt::skip]
vector_sum!(
    sse2, "sse2", __m128i, _mm_setzero_si128, _mm_loadu_si128, _mm_storeu_si128,
    _mm_add_epi32, _mm_sub_epi32, _mm_and_si128, _mm_srli_epi32, _mm_slli_epi32
);

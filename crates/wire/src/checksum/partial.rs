//! Arithmetic on partial sums.

use std::ops::Add;

/// A partial one's complement sum of 16-bit words.
///
/// Sums add up to the sum of the joined bytes if only the last part has an odd length.
// Words are read in the machine's byte order, which gives the same bytes (RFC 1071, 2B).
#[derive(Clone, Copy, Debug, Default)]
pub struct Sum(pub(super) u64);

impl Sum {
    /// The sum of one word.
    #[inline]
    pub(crate) fn word(value: u16) -> Self {
        Self(value.to_be().into())
    }

    /// Folds the carries in. The sum of data that holds its own checksum folds to `0xffff`.
    #[inline]
    pub(crate) fn fold(self) -> u16 {
        // Each step adds the two halves, and then adds the carry back in at the low end.
        let (sum, carry) = (self.0 as u32).overflowing_add((self.0 >> 32) as u32);
        let sum = sum + u32::from(carry);
        let (sum, carry) = (sum as u16).overflowing_add((sum >> 16) as u16);
        u16::from_be(sum + u16::from(carry))
    }

    /// The sum that cancels this one, which takes its words out of a larger sum (RFC 1624).
    #[inline]
    pub(crate) fn negate(self) -> Self {
        Self(!self.0)
    }

    /// The value for a checksum field.
    #[inline]
    pub fn finish(self) -> u16 {
        !self.fold()
    }
}

impl Add for Sum {
    type Output = Self;

    #[inline]
    fn add(self, other: Self) -> Self {
        let (sum, carry) = self.0.overflowing_add(other.0);
        Self(sum + u64::from(carry))
    }
}

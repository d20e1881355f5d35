//! The value of `--cores`.

use std::ops::RangeInclusive;

/// Linux has no more cores than this, and the limit bounds the length of a range.
const MAX_CORES: usize = 8192;

/// Reads a core, or a range of them as the kernel and `qxdp doctor` write it.
pub(super) fn parse_range(text: &str) -> Result<RangeInclusive<usize>, String> {
    let number = |text: &str| text.trim().parse().ok().filter(|&core| core < MAX_CORES);
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    match (number(first), number(last)) {
        (Some(first), Some(last)) if first <= last => Ok(first..=last),
        _ => Err(format!("write cores below {MAX_CORES}, or rising ranges of them, as in 0-3,8")),
    }
}

/// The cores in the order in which they were written.
pub(super) fn expand(ranges: &[RangeInclusive<usize>]) -> Vec<usize> {
    ranges.iter().cloned().flatten().collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranges_keep_their_order_and_bad_ones_are_refused() {
        let ranges = ["4-6", "1", " 0 - 0"].map(|text| parse_range(text).unwrap());
        assert_eq!(expand(&ranges), [4, 5, 6, 1, 0]);
        for text in ["", "-", "1-", "-1", "3-2", "0-1-2", "0-99999999999", "a"] {
            assert!(parse_range(text).is_err(), "{text:?}");
        }
    }
}

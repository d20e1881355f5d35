//! Numbers with units. Each error says what to write.

use std::time::Duration;

/// Reads a rate in bits a second, as `tc` writes it.
///
/// # Errors
///
/// If the unit is missing, or the rate is out of range.
pub fn rate(text: &str) -> Result<u64, String> {
    match scaled(text, &[("bit", 1.0), ("kbit", 1e3), ("mbit", 1e6), ("gbit", 1e9)]) {
        Some(bits) if (8e3..=1e13).contains(&bits) => Ok(bits as u64),
        _ => Err("write a rate from 8kbit up, such as 500kbit, 100mbit or 2.5gbit".into()),
    }
}

/// Reads a size in bytes.
pub(super) fn size(text: &str) -> Result<usize, String> {
    let power = |bits| f64::from(1u32 << bits);
    match scaled(text, &[("B", 1.0), ("KiB", power(10)), ("MiB", power(20)), ("GiB", power(30))]) {
        Some(bytes) if (0.0..=1e13).contains(&bytes) => Ok(bytes as usize),
        _ => Err("write a size with its unit, such as 512KiB, 64MiB or 1.5GiB".into()),
    }
}

/// Reads a length of time.
pub(super) fn time(text: &str) -> Result<Duration, String> {
    match scaled(text, &[("us", 1e3), ("µs", 1e3), ("ms", 1e6), ("s", 1e9)]) {
        Some(nanos) if (0.0..=1e18).contains(&nanos) => Ok(Duration::from_nanos(nanos as u64)),
        _ => Err("write a time with its unit, such as 100us, 2ms or 0.5s".into()),
    }
}

fn scaled(text: &str, units: &[(&str, f64)]) -> Option<f64> {
    let (number, unit) = text.split_at(text.find(char::is_alphabetic)?);
    let (_, scale) = units.iter().find(|(name, _)| name.eq_ignore_ascii_case(unit))?;
    Some(number.trim().parse::<f64>().ok()? * scale)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_needs_a_unit_of_its_kind() {
        let rates = ["100mbit", "2.5Gbit", "8000bit"].map(rate);
        assert_eq!(rates, [100_000_000, 2_500_000_000, 8000].map(Ok));
        assert_eq!(["64 MiB", "1.5gib", "9B"].map(size), [64 << 20, 3 << 29, 9].map(Ok));
        let times = ["100us", "100 µs", "0.5s", "0ms"].map(time);
        assert_eq!(times, [100, 100, 500_000, 0].map(Duration::from_micros).map(Ok));
        for text in ["", "100", "100mb", "mbit", "-1mbit", "0mbit", "nanbit", "1e99gbit", "-1s"] {
            assert!(rate(text).is_err() && size(text).is_err() && time(text).is_err(), "{text}");
        }
    }
}

//! The values of flags.

use std::time::Duration;

/// Reads a rate in bits a second, as `tc` writes it.
pub(crate) fn rate(text: &str) -> Result<u64, String> {
    let (number, unit) =
        text.split_at(text.find(|c: char| c.is_alphabetic()).unwrap_or(text.len()));
    let power =
        ["bit", "kbit", "mbit", "gbit"].iter().position(|name| name.eq_ignore_ascii_case(unit));
    let bits = number
        .trim()
        .parse::<f64>()
        .ok()
        .zip(power)
        .map(|(number, power)| number * 1000f64.powi(power as i32));
    match bits {
        Some(bits) if (8e3..=1e13).contains(&bits) => Ok(bits as u64),
        _ => Err("write a rate from 8kbit up, such as 500kbit, 100mbit or 2.5gbit".into()),
    }
}

pub(crate) fn seconds(text: &str) -> Result<Duration, String> {
    match text.trim_end_matches('s').parse::<f64>() {
        Ok(seconds) if (0.001..=1e7).contains(&seconds) => Ok(Duration::from_secs_f64(seconds)),
        _ => Err("write seconds from 0.001 to 10000000, such as 30 or 0.5".into()),
    }
}

pub(crate) fn hex(text: &str) -> Option<Vec<u8>> {
    let digits: Vec<u32> = text.chars().map(|digit| digit.to_digit(16)).collect::<Option<_>>()?;
    let (pairs, rest) = digits.as_chunks();
    rest.is_empty().then(|| pairs.iter().map(|[high, low]| (high << 4 | low) as u8).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_are_read_or_refused() {
        assert_eq!(
            ["100mbit", "2.5Gbit", "8000bit"].map(rate),
            [100_000_000, 2_500_000_000, 8000].map(Ok)
        );
        assert!(
            ["100", "100mb", "mbit", "-1mbit", "0mbit", "nanbit", "1e99gbit"]
                .iter()
                .all(|text| rate(text).is_err())
        );
        assert_eq!(seconds("0.5s"), Ok(Duration::from_millis(500)));
        assert!(["0", "-1", "inf", "NaN", "1e30", "1ms"].iter().all(|text| seconds(text).is_err()));
        assert_eq!(["00fF", "f", "+1", "é1"].map(hex), [Some(vec![0, 255]), None, None, None]);
    }
}

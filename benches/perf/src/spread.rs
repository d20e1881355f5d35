//! The summary of several rounds.

use std::fmt;

use serde::Serialize;

/// A median, with the range around it. It is displayed with two decimals unless told otherwise.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub(crate) struct Spread {
    pub(crate) median: f64,
    pub(crate) min: f64,
    pub(crate) max: f64,
}

impl Spread {
    /// There must be at least one item.
    pub(crate) fn of<T>(items: impl IntoIterator<Item = T>, value: impl FnMut(T) -> f64) -> Self {
        let mut values: Vec<f64> = items.into_iter().map(value).collect();
        values.sort_by(f64::total_cmp);
        let last = values.len() - 1;
        Self {
            median: values[last / 2].midpoint(values[last.div_ceil(2)]),
            min: values[0],
            max: values[last],
        }
    }

    /// Divides within each round, so that a slow moment touches both sides alike.
    pub(crate) fn of_ratios<T>(above: &[T], below: &[T], value: impl Fn(&T) -> f64) -> Self {
        Self::of(above.iter().zip(below), |(above, below)| value(above) / value(below))
    }
}

impl fmt::Display for Spread {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let digits = f.precision().unwrap_or(2);
        write!(f, "{:.digits$} ({:.digits$}-{:.digits$})", self.median, self.min, self.max)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_ratio_is_the_median_of_the_rounds() {
        let spread =
            Spread::of_ratios(&[2.0, 30.0, 4.0, 8.0], &[1.0, 10.0, 4.0, 1.0], |&value| value);
        assert_eq!(spread, Spread { median: 2.5, min: 1.0, max: 8.0 });
    }
}

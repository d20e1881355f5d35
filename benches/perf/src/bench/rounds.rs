//! Contestants take turns.

use anyhow::Result;
use indicatif::ProgressBar;

use super::options::Options;

/// Measures each of `count` contestants once a round, and returns the results by contestant.
pub(super) fn in_turns<T>(
    options: &Options,
    count: usize,
    mut measure: impl FnMut(usize) -> Result<T>,
) -> Result<Vec<Vec<T>>> {
    let progress = ProgressBar::new(u64::from(options.rounds) * count as u64);
    let mut results: Vec<Vec<T>> = (0..count).map(|_| Vec::new()).collect();
    for round in 0..options.rounds {
        for turn in 0..count {
            // Every other round runs backwards, so that drift favours nobody.
            let contestant = if round % 2 == 0 { turn } else { count - 1 - turn };
            results[contestant].push(measure(contestant)?);
            progress.inc(1);
        }
    }
    progress.finish_and_clear();
    Ok(results)
}

//! A list of queues, as in `0-3,8`.

/// The most that Linux gives a device.
pub(super) const MAX_QUEUES: usize = 4096;

/// In rising order, and not empty.
#[derive(Clone, Debug, PartialEq)]
pub struct QueueList(pub Vec<u32>);

impl QueueList {
    /// Reads numbers and ranges, with commas between them.
    ///
    /// # Errors
    ///
    /// Says what to write, if a part is neither.
    pub fn parse(text: &str) -> Result<Self, String> {
        let number = |text: &str| {
            text.trim().parse::<u32>().ok().filter(|&queue| (queue as usize) < MAX_QUEUES)
        };
        let mut queues = std::collections::BTreeSet::new();
        for part in text.split(',') {
            let (first, last) = part.split_once('-').unwrap_or((part, part));
            match number(first).zip(number(last)).filter(|(first, last)| first <= last) {
                Some((first, last)) => queues.extend(first..=last),
                None => {
                    return Err(format!(
                        "{part:?} is no queue and no rising range: use numbers below \
                         {MAX_QUEUES}, as in 0-3,8"
                    ));
                }
            }
        }
        Ok(Self(queues.into_iter().collect()))
    }
}

/// Sorts a caller's queues, which may be endless. A list that is too long stays too long.
pub(super) fn in_order(queues: impl IntoIterator<Item = u32>) -> Vec<u32> {
    let mut queues: Vec<_> = queues.into_iter().take(MAX_QUEUES + 1).collect();
    if queues.len() <= MAX_QUEUES {
        queues.sort_unstable();
        queues.dedup();
    }
    queues
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_and_ranges_come_out_in_order_and_all_else_is_refused() {
        assert_eq!(QueueList::parse("8, 1-3,2"), Ok(QueueList(vec![1, 2, 3, 8])));
        for bad in ["", "1,", "3-1", "-1", "1-2-3", "all", "4096", "0-4294967295"] {
            assert!(QueueList::parse(bad).unwrap_err().contains("as in 0-3,8"), "{bad}");
        }
    }
}

//! Why a rule was refused.

/// Why a rule was refused.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum RulesError {
    /// The text is neither an address nor a prefix.
    #[error(
        "{}{text:?} is not an address or a prefix: write it like 192.0.2.7, 192.0.2.0/24 or \
         2001:db8::/32",
        .line.map(|line| format!("line {line}: ")).unwrap_or_default()
    )]
    #[non_exhaustive]
    Syntax {
        /// The line of a list, from 1.
        line: Option<usize>,
        /// The start of the text.
        text: String,
    },
    /// A line of a list has more columns or fields, which could change what it means.
    #[error(
        "line {line}: {text:?} has more than one address, prefix or range, and the rest could \
         change its meaning: write it like 192.0.2.0/24, and put anything else after a #"
    )]
    #[non_exhaustive]
    Ambiguous {
        /// The line, from 1.
        line: usize,
        /// The start of the text.
        text: String,
    },
    /// A line of a list starts as JSON does, and is not one whole object.
    #[error(
        "line {line}: {text:?} is not one JSON object: put each on a line of its own, as \
         `jq -c '.[]'` does"
    )]
    #[non_exhaustive]
    Json {
        /// The line, from 1.
        line: usize,
        /// The start of the text.
        text: String,
    },
    /// There are more than [`Rules::MAX_PREFIXES`](crate::Rules::MAX_PREFIXES).
    #[error("there are more than {} prefixes: merge or remove some", super::Rules::MAX_PREFIXES)]
    TooMany,
    /// The rate per source is out of range.
    #[error("a source rate of {0} is not possible: use 1 to 100000000 packets a second")]
    Rate(u32),
}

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
        "line {line}: {text:?} has another address, a size or an action, which could \
         change what its entry means: write it like 192.0.2.0/24, and put anything else after a #"
    )]
    #[non_exhaustive]
    Ambiguous {
        /// The line, from 1.
        line: usize,
        /// The start of the text.
        text: String,
    },
    /// A list has JSON that is malformed or cut short.
    #[error("line {line}: the JSON that starts here is broken ({text}): fetch the list again")]
    #[non_exhaustive]
    Json {
        /// The line where the value starts, from 1.
        line: usize,
        /// What is wrong, and where.
        text: String,
    },
    /// A list's JSON reports an error, or is about something else.
    #[error("line {line}: {text:?} is a message, and not a list: fetch the list again")]
    #[non_exhaustive]
    NotAList {
        /// The line, from 1.
        line: usize,
        /// The start of the message.
        text: String,
    },
    /// A line of a list is over 64 KiB, or one JSON value is over 8 MiB.
    #[error(
        "line {line} is too long, since a line may have 64 KiB and a JSON value 8 MiB: put each \
         entry on a line of its own, as `jq -c '.[]'` does"
    )]
    #[non_exhaustive]
    TooLong {
        /// The line, from 1.
        line: usize,
    },
    /// A list has JSON, quoted cells or UTF-16, and the feature `list-formats` is off.
    #[error("line {line} has JSON, quotes or UTF-16: turn on the Cargo feature `list-formats`")]
    #[non_exhaustive]
    NeedsFeature {
        /// The line, from 1.
        line: usize,
    },
    /// The reader of a list has failed, with this message.
    #[error("{0}")]
    Read(String),
    /// There are more than [`Rules::MAX_PREFIXES`](crate::Rules::MAX_PREFIXES).
    #[error("there are more than {} prefixes: merge or remove some", super::Rules::MAX_PREFIXES)]
    TooMany,
    /// The rate per source is out of range.
    #[error("a source rate of {0} is not possible: use 1 to 100000000 packets a second")]
    Rate(u32),
}

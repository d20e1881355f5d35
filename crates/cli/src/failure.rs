//! Failures that every command can have, and how errors are printed.

/// Flags that conflict in a way that clap cannot see. The exit code is clap's, 2.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(crate) struct BadFlags(pub(crate) String);

/// The error and its causes on one line, as with `{:#}`, but with no cause twice.
///
/// Some errors include their cause in their own message and give it as their `source` too.
pub(crate) fn describe(error: &anyhow::Error) -> String {
    let mut messages: Vec<_> = error.chain().map(ToString::to_string).collect();
    messages.dedup_by(|cause, previous| previous.contains(cause.as_str()));
    messages.join(": ")
}

#[cfg(test)]
mod tests {
    use std::io;

    use anyhow::anyhow;

    use super::*;

    #[derive(Debug, thiserror::Error)]
    #[error("cannot bind: {0}: choose another port")]
    struct Bind(#[source] io::Error);

    #[test]
    fn a_cause_that_the_message_includes_is_not_repeated() {
        let bind = || Bind(io::Error::other("in use"));
        for error in [anyhow!(bind()), anyhow!(io::Error::other(bind()))] {
            let text = describe(&error.context("cannot serve"));
            assert_eq!(text, "cannot serve: cannot bind: in use: choose another port");
        }
    }

    #[test]
    fn other_causes_follow_in_order() {
        let error = anyhow!("disk full").context("cannot write").context("stopped: cannot write");
        assert_eq!(describe(&error), "stopped: cannot write: disk full");
    }
}

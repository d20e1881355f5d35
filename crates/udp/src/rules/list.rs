//! Lists of addresses, in the forms that they are published and saved in.
//!
//! A list is a stream of rows and JSON values. Each row, and each JSON object, is a
//! [`Record`](record::Record) with at most one entry. A record is refused if any other part of it
//! could change what the entry means, since a rule that is misread fails in silence.

mod cells;
mod entry;
#[cfg(feature = "list-formats")]
mod json;
mod lines;
mod record;
mod role;
mod row;
#[cfg(all(test, feature = "list-formats"))]
mod tests;

use std::io::Read;

use ipnet::IpNet;

use super::{Rules, error::RulesError};
use entry::Entry;
use lines::{Lines, Next};
use row::{Row, Table};

/// What a list does with its entries.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Action {
    Allow,
    Deny,
}

impl Action {
    /// The action that a word of a firewall's or a web server's configuration stands for.
    fn named(word: &str) -> Option<Self> {
        match &*word.to_ascii_lowercase() {
            "allow" | "allowed" | "allowlist" | "accept" | "permit" | "pass" | "whitelist"
            | "whitelisted" | "unblock" | "unban" => Some(Self::Allow),
            "deny" | "denied" | "denylist" | "drop" | "reject" | "block" | "blocked"
            | "blocklist" | "blacklist" | "blacklisted" | "ban" | "banned" => Some(Self::Deny),
            _ => None,
        }
    }
}

/// Why a record is refused.
#[derive(Clone, Copy)]
enum Problem {
    Syntax,
    Ambiguous,
}

impl Problem {
    fn at(self, line: usize, text: &str) -> RulesError {
        match self {
            Self::Syntax => RulesError::Syntax { line: Some(line), text: excerpt(text) },
            Self::Ambiguous => RulesError::Ambiguous { line, text: excerpt(text) },
        }
    }
}

/// The rules of one list, as far as it has been read.
struct List {
    action: Action,
    rules: Rules,
    /// The first line that is neither an entry nor a known header. It is refused unless a known
    /// header follows it, which makes it a title.
    title: Option<RulesError>,
    /// The first line or value that may only describe the list. It is refused unless the list has
    /// entries, since a feed's reply to a failed request looks the same.
    description: Option<RulesError>,
}

pub(super) fn read(source: impl Read, action: Action) -> Result<Rules, RulesError> {
    let mut list = List { action, rules: Rules::new(), title: None, description: None };
    let mut lines = Lines::new(source);
    let mut table = Table::new(action);
    loop {
        match lines.next()? {
            Next::Line(line) => {
                let number = lines.last_number();
                list.add_row(table.read(&line, &mut lines)?, number, &line)?;
            }
            #[cfg(feature = "list-formats")]
            Next::Json => json::read(&mut lines, &mut list)?,
            #[cfg(not(feature = "list-formats"))]
            Next::Json => return Err(RulesError::NeedsFeature { line: lines.number() }),
            Next::End => return list.finish(),
        }
    }
}

pub(super) fn parse_prefix(text: &str) -> Result<IpNet, RulesError> {
    entry::prefix(text).ok_or_else(|| RulesError::Syntax { line: None, text: excerpt(text) })
}

impl List {
    fn add_row(&mut self, row: Row, number: usize, line: &str) -> Result<(), RulesError> {
        let refusal = |problem: Problem| problem.at(number, trim(line));
        match row {
            Row::Blank => {}
            Row::Entry(entry) => self.add(entry)?,
            Row::DenyOthers => _ = self.rules.deny_others()?,
            Row::Header => self.title = None,
            Row::Words if self.is_empty() => {
                self.description.get_or_insert_with(|| refusal(Problem::Syntax));
            }
            Row::Text if self.is_empty() => {
                self.title.get_or_insert_with(|| refusal(Problem::Syntax));
            }
            Row::Words | Row::Text => return Err(refusal(Problem::Syntax)),
            Row::Refused(problem) => return Err(self.title.take().unwrap_or(refusal(problem))),
        }
        Ok(())
    }

    fn add(&mut self, entry: Entry) -> Result<(), RulesError> {
        if let Some(error) = self.title.take() {
            return Err(error);
        }
        for net in entry.nets {
            self.rules.insert(net, self.action == Action::Allow)?;
        }
        Ok(())
    }

    fn is_empty(&self) -> bool {
        self.rules.prefixes.is_empty()
    }

    fn finish(self) -> Result<Rules, RulesError> {
        let is_empty = self.is_empty();
        match self.title.or(self.description.filter(|_| is_empty)) {
            Some(error) => Err(error),
            None => Ok(self.rules),
        }
    }
}

/// Joining two files leaves the second one's byte order mark at the start of a line, and copying
/// from a web page leaves spaces of no width.
fn trim(text: &str) -> &str {
    text.trim_matches(|c: char| c.is_whitespace() || matches!(c, '\u{feff}' | '\u{200b}'))
}

fn excerpt(text: &str) -> String {
    text.chars().take(60).collect()
}

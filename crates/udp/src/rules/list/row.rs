//! Lines of text: an entry alone, a row of a table, or a web server's `deny` directive.

use std::net::IpAddr;

use super::{
    Action, Problem,
    cells::{self, Splitter},
    entry::{Entry, resembles_address},
    lines::Lines,
    record::{Record, could_be_distant_size, could_be_size, number},
    role::Role,
    trim,
};
use crate::rules::RulesError;

/// Words that take an entry back, or make an exception to it.
const NEGATIONS: [&str; 5] = ["except", "excluding", "exclude", "not", "!"];

pub(super) enum Row {
    /// Nothing but delimiters and comments.
    Blank,
    Entry(Entry),
    /// `deny all;`, which ends nginx's allow lists.
    DenyOthers,
    /// The names of columns, of which one is known to hold the entries.
    Header,
    /// Plain words, which may be a header in another language.
    Words,
    /// Other text without an address, which may be a title.
    Text,
    Refused(Problem),
}

/// Reads rows by the last header.
pub(super) struct Table {
    action: Action,
    splitter: Splitter,
    /// Empty until there has been a header.
    roles: Vec<Role>,
    /// The header's, if it has several columns.
    delimiter: Option<char>,
}

impl Table {
    pub(super) fn new(action: Action) -> Self {
        Self { action, splitter: Splitter::default(), roles: Vec::new(), delimiter: None }
    }

    /// Reads the row that starts with `line`, and takes any further lines of it from `lines`.
    pub(super) fn read(&mut self, line: &str, lines: &mut Lines) -> Result<Row, RulesError> {
        // A row starts with a semicolon if its first cell is empty, but so does a comment.
        let may_start_empty = self.delimiter == Some(';') && self.roles[0] != Role::Entry;
        if trim(line).starts_with(';') && !may_start_empty {
            return Ok(Row::Blank);
        }
        let (text, comment) = cells::split_comment(line);
        if let Some(entry) = Entry::parse(trim(text)) {
            return Ok(with_comment(entry, comment));
        }
        let delimiter = self.delimiter.filter(|&known| text.contains(known));
        let delimiter = delimiter.or_else(|| cells::delimiter(text));
        let cells = self.splitter.split(text, delimiter.unwrap_or(','), lines)?;
        if cells.iter().all(String::is_empty) {
            return Ok(Row::Blank);
        }
        if let Some(row) = self.read_all_directive(&cells) {
            return Ok(row);
        }
        if !cells.iter().flat_map(|cell| words(cell)).any(resembles_address) {
            return Ok(self.read_heading(&cells, delimiter, comment));
        }
        let entry = self.read_cells(&cells, delimiter);
        Ok(entry.map_or_else(Row::Refused, |entry| with_comment(entry, comment)))
    }

    /// Reads `deny all` or `allow from all`.
    fn read_all_directive(&self, cells: &[String]) -> Option<Row> {
        let words: Vec<_> = cells.iter().flat_map(|cell| words(cell)).collect();
        let (action, [subject]) = directive(&words)? else { return None };
        subject.eq_ignore_ascii_case("all").then(|| match action {
            _ if action == self.action => Row::Entry(Entry::everyone()),
            Action::Deny => Row::DenyOthers,
            // A deny list lets all others in as it is.
            Action::Allow => Row::Blank,
        })
    }

    /// Reads a row that has no address.
    fn read_heading(&mut self, cells: &[String], delimiter: Option<char>, comment: &str) -> Row {
        let roles: Vec<_> = cells.iter().map(|name| Role::of(name)).collect();
        let first = cells.iter().find(|cell| !cell.is_empty()).map_or("", String::as_str);
        if first.starts_with(|c: char| c.is_ascii_digit()) || words(comment).any(resembles_address)
        {
            return Row::Refused(Problem::Syntax);
        }
        if roles.iter().any(|role| matches!(role, Role::Entry | Role::Entries)) {
            let singular = |role| if role == Role::Entries { Role::Entry } else { role };
            self.roles = roles.into_iter().map(singular).collect();
            self.delimiter = delimiter;
            return Row::Header;
        }
        // A host's name or an AS number is meant as an entry, and must not pass for a header.
        let is_plain = first.chars().all(|c| !c.is_numeric() && !c.is_control())
            && !first.contains(['.', ':', '<', '*'])
            && !["localhost", "all", "any"].contains(&&*first.to_ascii_lowercase())
            && directive(&words(first).collect::<Vec<_>>()).is_none_or(|(_, rest)| rest.is_empty());
        if is_plain && self.roles.is_empty() { Row::Words } else { Row::Text }
    }

    fn read_cells(&self, cells: &[String], delimiter: Option<char>) -> Result<Entry, Problem> {
        let roles = if delimiter == self.delimiter { &self.roles[..] } else { &[] };
        let role = |index: usize| roles.get(index).copied().filter(|_| roles.len() > 1);
        let found = cells.iter().enumerate().find_map(|(index, cell)| {
            let may_be_entry = role(index).is_none_or(|role| role == Role::Entry);
            Some((index, may_be_entry.then(|| leading_entry(cell)).flatten()?))
        });
        let (position, (action, entry, rest)) = found.ok_or(Problem::Syntax)?;

        // Spaces alone separate the columns of the entry's own cell.
        let mut unnamed = Unnamed { action: self.action, address: entry.address, is_next: true };
        let mut is_ambiguous = action.is_some_and(|action| action != self.action);
        is_ambiguous |= unnamed.could_change_entry(&rest);
        let mut record = Record::new(self.action);
        record.add_entry(entry);
        for (index, cell) in cells.iter().enumerate() {
            // A quote that was left open has swallowed the lines that follow it.
            is_ambiguous |= cell.lines().skip(1).any(|line| words(line).any(resembles_address));
            if index == position || cell.is_empty() {
                continue;
            }
            let words: Vec<_> = words(cell).collect();
            if let Some(role) = role(index) {
                record.add(role, cell);
            } else if index < position {
                // A size never comes before its address, but the number of a row does.
                let mut before = Unnamed { address: None, ..unnamed };
                is_ambiguous |= before.could_change_entry(&words);
            } else if delimiter == Some(';') && is_remark(cell, &words) {
                unnamed.is_next = false;
            } else {
                is_ambiguous |= unnamed.could_change_entry(&words);
            }
        }
        record.finish()?.filter(|_| !is_ambiguous).ok_or(Problem::Ambiguous)
    }
}

/// Judges the columns that no header names.
#[derive(Clone, Copy)]
struct Unnamed {
    action: Action,
    /// The entry, if it is an address alone.
    address: Option<IpAddr>,
    /// Only numbers and punctuation have followed the entry so far.
    is_next: bool,
}

impl Unnamed {
    fn could_change_entry(&mut self, words: &[&str]) -> bool {
        let mut is_after_joiner = false;
        for &word in words {
            let is_reversed = Action::named(word).is_some_and(|action| action != self.action);
            let is_negated = NEGATIONS.contains(&&*word.to_ascii_lowercase());
            if resembles_address(word) || (is_reversed || is_negated) && words[0] == word {
                return true;
            }
            let Some(address) = self.address else { continue };
            let bare = word.trim_start_matches(['/', '-', '\u{2013}']);
            if let Some(number) = number(bare) {
                // The number ends a range or a prefix, as in `192.0.2.0 - 255`.
                let is_joined = self.is_next && (is_after_joiner || bare != word);
                let could_widen = if self.is_next { could_be_size } else { could_be_distant_size };
                if is_joined || could_widen(address, number) {
                    return true;
                }
            } else if bare.is_empty() || word == "to" {
                is_after_joiner = true;
            } else if self.is_next && is_hosts_file(address, word) {
                return true;
            } else {
                self.is_next = false;
            }
        }
        false
    }
}

/// Finds the entry at the start of a cell, with the directive before it and the words after it.
fn leading_entry(cell: &str) -> Option<(Option<Action>, Entry, Vec<&str>)> {
    if let Some(entry) = Entry::parse(cell) {
        return Some((None, entry, Vec::new()));
    }
    let words: Vec<_> = words(cell).collect();
    let (action, words) = match directive(&words) {
        Some((action, rest)) => (Some(action), rest),
        None => (None, &words[..]),
    };
    // A range may have a space on each side of its dash.
    let (entry, rest) = [3, 1].into_iter().find_map(|len| {
        let (entry, rest) = words.split_at_checked(len)?;
        Some((Entry::parse(&entry.join(" "))?, rest))
    })?;
    Some((action, entry, rest.to_vec()))
}

/// Splits off nginx's `deny`, or Apache's `Deny from`.
fn directive<'a, 'b>(words: &'a [&'b str]) -> Option<(Action, &'a [&'b str])> {
    let (first, rest) = words.split_first()?;
    let has_from = rest.first().is_some_and(|word| word.eq_ignore_ascii_case("from"));
    Some((Action::named(first)?, &rest[usize::from(has_from)..]))
}

/// A spreadsheet's row may have spaces around its semicolons, and then looks like a comment.
fn with_comment(entry: Entry, comment: &str) -> Row {
    let cell = comment.strip_prefix(';').and_then(|rest| rest.split([';', '#']).next());
    let cell = trim(cell.unwrap_or_default());
    let could_be_wider = entry.address.is_some_and(|address| {
        let size = number(cell.trim_start_matches('/'));
        Entry::parse(cell).is_some()
            || size.is_some_and(|size| could_be_distant_size(address, size))
    });
    if could_be_wider { Row::Refused(Problem::Ambiguous) } else { Row::Entry(entry) }
}

/// A semicolon also starts a comment, so a sentence after one says nothing about the entry.
fn is_remark(cell: &str, words: &[&str]) -> bool {
    let [first, _, ..] = words else { return false };
    number(cell).is_none()
        && !resembles_address(first)
        && !NEGATIONS[..3].contains(&&*first.to_ascii_lowercase())
        && Entry::parse(&words[1..].concat()).filter(|_| Action::named(first).is_some()).is_none()
}

/// A hosts file blocks the name in its second column, and not the address in its first.
fn is_hosts_file(address: IpAddr, word: &str) -> bool {
    (address.is_unspecified() || address.is_loopback()) && word.trim_end_matches('.').contains('.')
}

fn words(cell: &str) -> impl Iterator<Item = &str> {
    let words = cell.split(|c: char| c.is_whitespace() || matches!(c, ',' | ';' | '|'));
    words.map(cells::unquote).filter(|word| !word.is_empty())
}

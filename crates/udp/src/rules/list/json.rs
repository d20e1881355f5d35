//! Lists in JSON, which are read as they come and never held as a tree.

use std::{
    fmt::{self, Display},
    io::Read,
};

use serde::de::{self, DeserializeSeed, Deserializer, MapAccess, SeqAccess, Visitor};

use super::{
    List, Problem,
    entry::{Entry, mentions_address},
    excerpt,
    lines::Lines,
    record::Record,
    role::Role,
    trim,
};
use crate::rules::RulesError;

/// The longest value. The parser holds one string at a time, which could be all of it.
const MAX_VALUE_BYTES: u64 = 8 << 20;
/// The fields that feeds wrap their entries in, besides plurals such as `prefixes`. Addresses in any
/// other field could be exceptions or reporters.
const WRAPPERS: [&str; 10] = [
    "data",
    "entries",
    "items",
    "list",
    "properties",
    "records",
    "regions",
    "result",
    "results",
    "values",
];

/// Adds the entries of the object or array that starts at the next byte of `lines`.
pub(super) fn read(lines: &mut Lines, list: &mut List) -> Result<(), RulesError> {
    let line = lines.number();
    let mut text = lines.take(MAX_VALUE_BYTES);
    let mut walk = Walk { list, refusal: None, entries: 0, is_list: false, summary: String::new() };
    let root = Value { walk: &mut walk, place: Place::Root };
    let outcome = root.deserialize(&mut serde_json::Deserializer::from_reader(&mut text));
    let is_too_long = text.limit() == 0;
    let reached = lines.number();

    match (outcome, walk.refusal) {
        (_, Some(Refusal::Record(problem, text))) => Err(problem.at(reached, &text)),
        (_, Some(Refusal::Failure(text))) => Err(RulesError::NotAList { line: reached, text }),
        (_, Some(Refusal::Rules(error))) => Err(error),
        (Err(_), None) if is_too_long => Err(RulesError::TooLong { line }),
        (Err(error), None) if error.is_io() => Err(RulesError::Read(error.to_string())),
        (Err(error), None) => {
            // serde_json counts lines from the start of the value.
            let error = error.to_string();
            let cause = error.split(" at line ").next().unwrap_or_default();
            Err(RulesError::Json { line, text: format!("{cause} in line {reached}") })
        }
        (Ok(_), None) => {
            if !walk.is_list {
                let text = format!("{{{}}}", walk.summary);
                walk.list.description.get_or_insert(RulesError::NotAList { line, text });
            }
            Ok(())
        }
    }
}

/// What is known of one whole value.
struct Walk<'a> {
    list: &'a mut List,
    /// Why the walk has stopped, which serde's errors have no room for.
    refusal: Option<Refusal>,
    entries: usize,
    /// The value is a list or a list's metadata, even if it has no entries.
    is_list: bool,
    /// The first fields of the last object, for the error if the value turns out to be no list.
    summary: String,
}

enum Refusal {
    Record(Problem, String),
    /// The feed reports an error.
    Failure(String),
    Rules(RulesError),
}

impl Walk<'_> {
    fn stop<E: de::Error>(&mut self, refusal: Refusal) -> E {
        self.refusal = Some(refusal);
        E::custom("refused")
    }

    fn add<E: de::Error>(&mut self, entry: Entry) -> Result<(), E> {
        self.entries += 1;
        self.list.add(entry).map_err(|error| self.stop(Refusal::Rules(error)))
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Place {
    Root,
    /// Where entries are expected.
    Entries,
    /// Where any address is refused.
    Elsewhere,
}

/// Reads one value, and adds the entries within it.
struct Value<'a, 'b> {
    walk: &'a mut Walk<'b>,
    place: Place,
}

/// What is left of a value once it has been read.
enum Seen {
    /// A string, a number or a boolean. `null` is an empty string.
    Scalar(String),
    Container {
        is_empty: bool,
    },
}

impl<'de> DeserializeSeed<'de> for Value<'_, '_> {
    type Value = Seen;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<Seen, D::Error> {
        deserializer.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Value<'_, '_> {
    type Value = Seen;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a list")
    }

    fn visit_unit<E>(self) -> Result<Seen, E> {
        scalar("")
    }

    fn visit_bool<E>(self, value: bool) -> Result<Seen, E> {
        scalar(value)
    }

    fn visit_i64<E>(self, value: i64) -> Result<Seen, E> {
        scalar(value)
    }

    fn visit_u64<E>(self, value: u64) -> Result<Seen, E> {
        scalar(value)
    }

    fn visit_f64<E>(self, value: f64) -> Result<Seen, E> {
        scalar(value)
    }

    fn visit_str<E>(self, value: &str) -> Result<Seen, E> {
        scalar(trim(value))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut elements: A) -> Result<Seen, A::Error> {
        let Self { walk, place } = self;
        let is_root = place == Place::Root;
        let place = if is_root { Place::Entries } else { place };
        let entries_before = walk.entries;
        let mut stray = None;
        let mut is_empty = true;
        while let Some(seen) = elements.next_element_seed(Value { walk, place })? {
            is_empty = false;
            let Seen::Scalar(text) = seen else { continue };
            match Entry::parse(&text) {
                Some(entry) if place == Place::Entries => walk.add(entry)?,
                _ if mentions_address(&text) => {
                    let is_expected = place == Place::Entries;
                    let problem = if is_expected { Problem::Syntax } else { Problem::Ambiguous };
                    return Err(walk.stop(Refusal::Record(problem, text)));
                }
                _ if !text.is_empty() => stray = Some(text),
                _ => {}
            }
            // An array without any entry may hold an entry's tags.
            if let Some(text) = stray.take_if(|_| is_root || walk.entries > entries_before) {
                return Err(walk.stop(Refusal::Record(Problem::Syntax, text)));
            }
        }
        walk.is_list |= is_empty && place == Place::Entries;
        Ok(Seen::Container { is_empty })
    }

    fn visit_map<A: MapAccess<'de>>(self, mut fields: A) -> Result<Seen, A::Error> {
        let Self { walk, place } = self;
        let entries_before = walk.entries;
        let mut record = Record::new(walk.list.action);
        let mut summary = String::new();
        let mut is_empty = true;
        while let Some(name) = fields.next_key::<String>()? {
            is_empty = false;
            if mentions_address(&name) {
                return Err(walk.stop(Refusal::Record(Problem::Ambiguous, name)));
            }
            let role = Role::of(&name);
            let name = name.to_ascii_lowercase();
            let wraps = matches!(role, Role::Entry | Role::Entries) || WRAPPERS.contains(&&*name);
            // What stands beside an entry describes that entry.
            let may_have_entries = wraps && place != Place::Elsewhere && !record.has_entry();
            let inner = if may_have_entries { Place::Entries } else { Place::Elsewhere };
            let seen = fields.next_value_seed(Value { walk, place: inner })?;

            let shown = match &seen {
                Seen::Scalar(text) => excerpt(text),
                Seen::Container { .. } => "...".into(),
            };
            let field = format!("{}: {shown}", excerpt(&name));
            if place == Place::Root && reports_failure(&name, &seen) {
                return Err(walk.stop(Refusal::Failure(field)));
            }
            let separator = if summary.is_empty() { "" } else { ", " };
            summary = excerpt(&format!("{summary}{separator}{field}"));
            match seen {
                Seen::Scalar(text) if place == Place::Elsewhere => {
                    if mentions_address(&text) {
                        return Err(walk.stop(Refusal::Record(Problem::Ambiguous, field)));
                    }
                }
                Seen::Scalar(text) => {
                    walk.is_list |= name == "type" && text == "metadata";
                    record.add(role, &text);
                }
                Seen::Container { .. } => {}
            }
        }

        let has_inner_entries = walk.entries > entries_before;
        match record.finish() {
            Ok(Some(_)) if has_inner_entries => {
                return Err(walk.stop(Refusal::Record(Problem::Ambiguous, summary)));
            }
            Ok(Some(entry)) => walk.add(entry)?,
            Ok(None) => walk.summary = summary,
            Err(problem) => return Err(walk.stop(Refusal::Record(problem, summary))),
        }
        Ok(Seen::Container { is_empty })
    }
}

fn scalar<E>(value: impl Display) -> Result<Seen, E> {
    Ok(Seen::Scalar(value.to_string()))
}

/// Whether a field of the outermost object says that the request for the list has failed.
fn reports_failure(name: &str, value: &Seen) -> bool {
    match (name, value) {
        ("error" | "errors", Seen::Container { is_empty }) => !is_empty,
        ("error" | "errors", Seen::Scalar(text)) => !matches!(&**text, "" | "false" | "0"),
        ("success" | "ok", Seen::Scalar(text)) => text == "false",
        ("status", Seen::Scalar(text)) => matches!(&**text, "error" | "fail"),
        _ => false,
    }
}

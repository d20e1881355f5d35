//! Splitting a line into its cells and its comment.

use super::{lines::Lines, trim};
use crate::rules::RulesError;

const DELIMITERS: [char; 4] = [',', ';', '\t', '|'];

/// Splits rows, with the quoting of CSV.
#[derive(Default)]
pub(super) struct Splitter {
    /// The parser of the last delimiter. Building one takes far longer than reading a row.
    #[cfg(feature = "list-formats")]
    parser: Option<(char, csv_core::Reader)>,
}

impl Splitter {
    /// The cells of the row that starts with `text`, without their padding.
    pub(super) fn split(
        &mut self,
        text: &str,
        delimiter: char,
        lines: &mut Lines,
    ) -> Result<Vec<String>, RulesError> {
        if text.contains('"') {
            return self.split_quoted(text.trim_start_matches([' ', '\u{feff}']), delimiter, lines);
        }
        Ok(text.split(delimiter).map(|cell| unquote(cell).into()).collect())
    }

    #[cfg(not(feature = "list-formats"))]
    fn split_quoted(&self, _: &str, _: char, lines: &Lines) -> Result<Vec<String>, RulesError> {
        Err(RulesError::NeedsFeature { line: lines.last_number() })
    }

    /// A quoted cell may go on in the lines that follow.
    #[cfg(feature = "list-formats")]
    fn split_quoted(
        &mut self,
        text: &str,
        delimiter: char,
        lines: &mut Lines,
    ) -> Result<Vec<String>, RulesError> {
        use csv_core::{ReadFieldResult, ReaderBuilder};

        use super::{
            Problem,
            lines::{MAX_LINE_BYTES, Next},
        };

        self.parser.take_if(|(known, _)| *known != delimiter);
        let build = || (delimiter, ReaderBuilder::new().delimiter(delimiter as u8).build());
        let (_, parser) = self.parser.get_or_insert_with(build);
        let first_line = lines.last_number();
        let mut row = format!("{text}\n");
        let mut position = 0;
        let mut cell = Vec::new();
        let mut cells = Vec::new();
        loop {
            let mut piece = [0; 256];
            let (result, read, written) =
                parser.read_field(&row.as_bytes()[position..], &mut piece);
            position += read;
            cell.extend_from_slice(&piece[..written]);
            if let ReadFieldResult::Field { record_end } = result {
                cells.push(unquote(&String::from_utf8_lossy(&cell)).into());
                cell.clear();
                if record_end {
                    return Ok(cells);
                }
            }
            if position == row.len() {
                let Next::Line(line) = lines.next()? else {
                    return Err(Problem::Ambiguous.at(first_line, text));
                };
                row.extend([&line, "\n"]);
                if row.len() > MAX_LINE_BYTES {
                    return Err(RulesError::TooLong { line: first_line });
                }
            }
        }
    }
}

/// Splits a line before its comment, which starts at a `#`, or at a `;` that follows a space.
pub(super) fn split_comment(line: &str) -> (&str, &str) {
    let starts_comment = |&(index, c): &(usize, char)| {
        c == '#' || c == ';' && line[..index].ends_with(char::is_whitespace)
    };
    line.split_at(unquoted(line).find(starts_comment).map_or(line.len(), |(index, _)| index))
}

/// The first delimiter in `text`. A tab that only indents or pads is none.
pub(super) fn delimiter(text: &str) -> Option<char> {
    unquoted(trim(text)).map(|(_, c)| c).find(|c| DELIMITERS.contains(c))
}

/// Removes padding, and the quotes that are not CSV's.
pub(super) fn unquote(text: &str) -> &str {
    let quotes = ['"', '\'', '\u{2018}', '\u{2019}', '\u{201c}', '\u{201d}'];
    trim(trim(text).trim_matches(quotes))
}

/// The characters that are outside double quotes, with their offsets.
fn unquoted(text: &str) -> impl Iterator<Item = (usize, char)> {
    let mut is_quoted = false;
    text.char_indices().filter(move |&(_, c)| {
        is_quoted ^= c == '"';
        !is_quoted
    })
}

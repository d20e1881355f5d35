//! The text of a list, of which only one line is held at a time.

use std::io::{self, BufRead, BufReader, Read};

use super::trim;
use crate::rules::RulesError;

/// The longest line, and the longest row whose quoted cells span lines.
pub(super) const MAX_LINE_BYTES: usize = 64 << 10;

/// Splits at LF, CRLF or CR, and counts the lines of what is taken through [`Read`] too.
pub(super) struct Lines<'a> {
    text: BufReader<Box<dyn Read + 'a>>,
    number: usize,
    last_number: usize,
    previous_byte: u8,
}

pub(super) enum Next {
    Line(String),
    /// A JSON object or array starts here, and none of it has been taken.
    Json,
    End,
}

impl<'a> Lines<'a> {
    pub(super) fn new(source: impl Read + 'a) -> Self {
        #[cfg(feature = "list-formats")]
        let source = encoding_rs_io::DecodeReaderBytesBuilder::new()
            .encoding(Some(encoding_rs::UTF_8))
            .bom_override(true)
            .build(source);
        Self { text: BufReader::new(Box::new(source)), number: 1, last_number: 0, previous_byte: 0 }
    }

    /// The line of the next byte, from 1.
    pub(super) fn number(&self) -> usize {
        self.number
    }

    /// The line that [`next`](Self::next) last gave.
    pub(super) fn last_number(&self) -> usize {
        self.last_number
    }

    pub(super) fn next(&mut self) -> Result<Next, RulesError> {
        if self.previous_byte == b'\r' && self.peek()? == Some(b'\n') {
            self.consume(b'\n');
        }
        self.last_number = self.number;
        let mut line = Vec::new();
        let mut is_indented = true;
        while let Some(byte) = self.peek()? {
            if is_indented && byte.is_ascii_graphic() {
                is_indented = false;
                if matches!(byte, b'{' | b'[') && trim(&String::from_utf8_lossy(&line)).is_empty() {
                    return Ok(Next::Json);
                }
            }
            if matches!(byte, b'\n' | b'\r') {
                self.consume(byte);
                return Ok(Next::Line(String::from_utf8_lossy(&line).into()));
            }
            if line.len() == MAX_LINE_BYTES {
                return Err(RulesError::TooLong { line: self.number });
            }
            self.consume(byte);
            line.push(byte);
            // These byte order marks get this far only if nothing has decoded the UTF-16.
            if matches!(line[..], [0xff, 0xfe] | [0xfe, 0xff]) {
                return Err(RulesError::NeedsFeature { line: self.number });
            }
        }
        if line.is_empty() {
            return Ok(Next::End);
        }
        // Appending a newline to UTF-16 leaves half a character at its end.
        let line = String::from_utf8_lossy(&line);
        Ok(Next::Line(line.strip_suffix(char::REPLACEMENT_CHARACTER).unwrap_or(&line).into()))
    }

    fn peek(&mut self) -> Result<Option<u8>, RulesError> {
        self.try_peek().map_err(|error| RulesError::Read(error.to_string()))
    }

    fn try_peek(&mut self) -> io::Result<Option<u8>> {
        loop {
            match self.text.fill_buf() {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                filled => return Ok(filled?.first().copied()),
            }
        }
    }

    fn consume(&mut self, byte: u8) {
        self.text.consume(1);
        if byte == b'\r' || byte == b'\n' && self.previous_byte != b'\r' {
            self.number += 1;
        }
        self.previous_byte = byte;
    }
}

/// Gives one byte at a time, so that a parser takes nothing beyond the end of its value.
impl Read for Lines<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let (Some(first), Some(byte)) = (buffer.first_mut(), self.try_peek()?) else {
            return Ok(0);
        };
        self.consume(byte);
        *first = byte;
        Ok(1)
    }
}

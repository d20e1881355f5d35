//! Field sections with the static table alone (RFC 9204, section 4.5).

use bytes::{Bytes, BytesMut};

use super::{
    code::{Code, Violation},
    huffman,
    static_table::{self, ENTRIES, Match},
};

/// What a field counts for beyond its name and value (RFC 9114, section 4.2.2).
const FIELD_OVERHEAD_BYTES: usize = 32;
const UNREADABLE: Violation =
    Code::QPACK_DECOMPRESSION_FAILED.because("the headers cannot be decoded");
pub(super) const TOO_LONG: Violation = Code::H3_EXCESSIVE_LOAD.because("the headers are too long");

/// Reads a section's fields. They are copies, so none keeps a received packet alive.
pub(super) struct Decoder<'a> {
    unread: &'a [u8],
    text: BytesMut,
    /// What the remaining fields may count for.
    room: usize,
}

impl<'a> Decoder<'a> {
    pub(super) fn new(section: &'a [u8], max_size: usize) -> Result<Self, Violation> {
        // A response is charged for its request's decoded length, so the buffer starts small.
        let text = BytesMut::with_capacity((2 * section.len()).min(1024));
        let mut this = Self { unread: section, text, room: max_size };
        // With no dynamic table, the required insert count is 0 and the base is not negative.
        let required_insert_count = this.integer(8).ok_or(UNREADABLE)?;
        let is_base_negative = this.unread.first().is_some_and(|byte| byte & 0x80 != 0);
        this.integer(7).ok_or(UNREADABLE)?;
        if required_insert_count != 0 || is_base_negative {
            return Err(UNREADABLE);
        }
        Ok(this)
    }

    /// The next name and value.
    pub(super) fn field(&mut self) -> Result<Option<(Bytes, Bytes)>, Violation> {
        let Some(&first) = self.unread.first() else {
            return Ok(None);
        };
        let (name, value) = self.line(first).ok_or(UNREADABLE)?;
        self.room = self
            .room
            .checked_sub(name.len() + value.len() + FIELD_OVERHEAD_BYTES)
            .ok_or(TOO_LONG)?;
        Ok(Some((name, value)))
    }

    fn line(&mut self, first: u8) -> Option<(Bytes, Bytes)> {
        match first >> 4 {
            // The whole field is in the static table (section 4.5.2).
            0b1100..=0b1111 => {
                let &(name, value) = ENTRIES.get(self.integer(6)?)?;
                Some((name.into(), value.into()))
            }
            // The name is in the static table, and the value is a literal (section 4.5.4).
            0b0101 | 0b0111 => {
                let &(name, _) = ENTRIES.get(self.integer(4)?)?;
                Some((name.into(), self.string(7)?))
            }
            // The name and the value are literals (section 4.5.6).
            0b0010 | 0b0011 => Some((self.string(3)?, self.string(7)?)),
            // The other kinds of line refer to the dynamic table.
            _ => None,
        }
    }

    fn string(&mut self, prefix_bits: u32) -> Option<Bytes> {
        let is_coded = self.unread.first()? >> prefix_bits & 1 == 1;
        let len = self.integer(prefix_bits)?;
        let bytes = self.unread.split_off(..len)?;
        if is_coded {
            huffman::decode(bytes, &mut self.text)?;
        } else {
            self.text.extend_from_slice(bytes);
        }
        Some(self.text.split().freeze())
    }

    /// Reads an integer that starts in the low `prefix_bits` of a byte (RFC 7541, section 5.1).
    fn integer(&mut self, prefix_bits: u32) -> Option<usize> {
        let most = (1 << prefix_bits) - 1;
        let mut value = u64::from(*self.unread.split_off_first()?) & most;
        if value < most {
            return Some(value as usize);
        }
        for shift in (0..63).step_by(7) {
            let byte = *self.unread.split_off_first()?;
            value = value.checked_add(u64::from(byte & 0x7f) << shift)?;
            if byte & 0x80 == 0 {
                return value.try_into().ok();
            }
        }
        None
    }
}

/// How a field's value is written.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Literals {
    /// As it is, which costs a few bytes and saves both ends the work.
    Plain,
    /// In the Huffman code where that is shorter, for a field that is sent many times.
    Shortest,
}

/// Begins a section that needs no dynamic table.
pub(super) fn emit_prefix(output: &mut Vec<u8>) {
    output.extend_from_slice(&[0, 0]);
}

/// Appends a field.
///
/// A proxy must not put a `sensitive` field in a table of its own.
pub(super) fn emit_field(
    output: &mut Vec<u8>,
    name: &str,
    value: &[u8],
    sensitive: bool,
    literals: Literals,
) {
    let never_indexed = u8::from(sensitive);
    match static_table::find(name, value) {
        Some(Match::Field(index)) if !sensitive => {
            emit_integer(output, 0xc0, 6, index);
            return;
        }
        Some(Match::Field(index) | Match::Name(index)) => {
            emit_integer(output, 0x50 | never_indexed << 5, 4, index);
        }
        None => {
            emit_integer(output, 0x20 | never_indexed << 4, 3, name.len());
            output.extend_from_slice(name.as_bytes());
        }
    }
    if literals == Literals::Shortest
        && let coded_len = huffman::encoded_len(value)
        && coded_len < value.len()
    {
        emit_integer(output, 0x80, 7, coded_len);
        huffman::encode(value, output);
    } else {
        emit_integer(output, 0, 7, value.len());
        output.extend_from_slice(value);
    }
}

fn emit_integer(output: &mut Vec<u8>, flags: u8, prefix_bits: u32, value: usize) {
    let most = (1 << prefix_bits) - 1;
    output.push(flags | value.min(most) as u8);
    if let Some(mut rest) = value.checked_sub(most) {
        while rest >= 0x80 {
            output.push(rest as u8 | 0x80);
            rest >>= 7;
        }
        output.push(rest as u8);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn decode(section: &[u8], max_size: usize) -> Result<Vec<(Bytes, Bytes)>, Violation> {
        let mut decoder = Decoder::new(section, max_size)?;
        std::iter::from_fn(|| decoder.field().transpose()).collect()
    }

    #[test]
    fn every_kind_and_length_of_field_comes_back() {
        let long = "x".repeat(20_000);
        let lengths = [1, 6, 7, 8, 126, 127, 128, 254, 255, 256, 16_510, 16_511];
        let mut fields = ENTRIES.to_vec();
        fields.extend(ENTRIES.map(|(name, _)| (name, "other")));
        fields.extend(lengths.map(|len| (&long[..len], &long[..len])));
        for (sensitive, literals) in
            [(false, Literals::Plain), (true, Literals::Plain), (false, Literals::Shortest)]
        {
            let mut section = Vec::new();
            emit_prefix(&mut section);
            for (name, value) in &fields {
                emit_field(&mut section, name, value.as_bytes(), sensitive, literals);
            }
            let size = fields.iter().map(|(name, value)| name.len() + value.len() + 32).sum();
            let decoded = decode(&section, size).unwrap();
            let text = |bytes| str::from_utf8(bytes).unwrap();
            assert!(
                decoded.iter().map(|(name, value)| (text(name), text(value))).eq(fields.clone())
            );
            assert_eq!(decode(&section, size - 1), Err(TOO_LONG));
        }
    }

    #[test]
    fn the_dynamic_table_and_cut_fields_are_refused() {
        for section in [
            &[][..],
            &[0],
            &[1, 0],
            &[0, 0x80],
            &[0, 0, 0x80],
            &[0, 0, 0x10],
            &[0, 0, 0x40, 0],
            &[0, 0, 0xff, 99 - 63],
            &[0, 0, 0x51, 2, b'/'],
            &[0, 0, 0x51, 0x81, 0xff],
            &[0, 0, 0x51, 0x7f, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 1],
        ] {
            assert_eq!(decode(section, 1000), Err(UNREADABLE), "{section:?}");
        }
    }
}

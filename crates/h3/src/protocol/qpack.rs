//! Field sections with the static table alone (RFC 9204, section 4.5).

use bytes::{Bytes, BytesMut};

use super::{
    code::{Code, Violation},
    huffman,
    static_table::{self, ENTRIES, Match},
};

/// What a field counts for beyond its name and value (RFC 9114, section 4.2.2).
const FIELD_OVERHEAD: usize = 32;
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
        // A response is charged for the decoded length, so a long section grows it as needed.
        let text = BytesMut::with_capacity((2 * section.len()).min(1024));
        let mut this = Self { unread: section, text, room: max_size };
        // The required insert count, and the base, which may not be negative.
        match (this.integer(8), this.unread.first().map(|sign| sign >> 7), this.integer(7)) {
            (Some(0), Some(0), Some(_)) => Ok(this),
            _ => Err(UNREADABLE),
        }
    }

    /// The next name and value.
    pub(super) fn field(&mut self) -> Result<Option<(Bytes, Bytes)>, Violation> {
        let Some(&first) = self.unread.first() else {
            return Ok(None);
        };
        let (name, value) = self.line(first).ok_or(UNREADABLE)?;
        self.room =
            self.room.checked_sub(name.len() + value.len() + FIELD_OVERHEAD).ok_or(TOO_LONG)?;
        Ok(Some((name, value)))
    }

    fn line(&mut self, first: u8) -> Option<(Bytes, Bytes)> {
        match first >> 4 {
            0b1100..=0b1111 => {
                let &(name, value) = ENTRIES.get(self.integer(6)?)?;
                Some((name.into(), value.into()))
            }
            0b0101 | 0b0111 => Some((ENTRIES.get(self.integer(4)?)?.0.into(), self.string(7)?)),
            0b0010 | 0b0011 => Some((self.string(3)?, self.string(7)?)),
            // The others refer to the dynamic table.
            _ => None,
        }
    }

    fn string(&mut self, prefix_bits: u32) -> Option<Bytes> {
        let is_coded = self.unread.first()? >> prefix_bits & 1 == 1;
        let len = self.integer(prefix_bits)?;
        let bytes = self.unread.split_off(..len)?;
        match is_coded {
            true => huffman::decode(bytes, &mut self.text)?,
            false => self.text.extend_from_slice(bytes),
        }
        Some(self.text.split().freeze())
    }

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

/// Begins a section that needs no dynamic table.
pub(super) fn emit_prefix(output: &mut Vec<u8>) {
    output.extend_from_slice(&[0, 0]);
}

/// Appends a field. Its text is left uncoded, which costs a few bytes and saves both ends the work.
///
/// A proxy must not put a `sensitive` field in a table of its own.
pub(super) fn emit_field(output: &mut Vec<u8>, name: &str, value: &[u8], sensitive: bool) {
    let never_indexed = u8::from(sensitive);
    match static_table::find(name, value) {
        Some(Match::Field(index)) if !sensitive => return emit_integer(output, 0xc0, 6, index),
        Some(Match::Field(index) | Match::Name(index)) => {
            emit_integer(output, 0x50 | never_indexed << 5, 4, index);
        }
        None => {
            emit_integer(output, 0x20 | never_indexed << 4, 3, name.len());
            output.extend_from_slice(name.as_bytes());
        }
    }
    emit_integer(output, 0, 7, value.len());
    output.extend_from_slice(value);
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
        for sensitive in [false, true] {
            let mut section = Vec::new();
            emit_prefix(&mut section);
            for (name, value) in &fields {
                emit_field(&mut section, name, value.as_bytes(), sensitive);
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

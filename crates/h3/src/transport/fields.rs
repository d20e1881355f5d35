//! Finds the pseudo-header fields in a QPACK field section (RFC 9204), which h3 takes anywhere.

/// Whether the first `count` fields are pseudo-headers and no other is.
///
/// A section that cannot be read passes, since h3 then refuses it with the proper error.
pub(super) fn has_pseudo_fields(mut section: &[u8], count: usize) -> bool {
    let mut check = || {
        // The required insert count and the base.
        integer(&mut section, 8).and(integer(&mut section, 7))?;
        let mut seen = 0;
        while !section.is_empty() {
            if is_pseudo(&mut section)? != (seen < count) {
                return Some(false);
            }
            seen += 1;
        }
        Some(seen >= count)
    };
    check().unwrap_or(true)
}

/// Reads one field line. We allow no dynamic table, so a reference to it cannot be read.
fn is_pseudo(section: &mut &[u8]) -> Option<bool> {
    let in_static_table = |index| matches!(index, 0 | 1 | 15..=28 | 63..=71);
    let first = *section.first()?;
    let pseudo = match first >> 4 {
        0b1100..=0b1111 => return integer(section, 6).map(in_static_table),
        0b0101 | 0b0111 => in_static_table(integer(section, 4)?),
        // In the Huffman code, a colon is the seven bits 1011100.
        0b0010 | 0b0011 => match (first & 0x08 != 0, string(section, 3)?.first()) {
            (true, byte) => byte.is_some_and(|byte| byte >> 1 == 0b101_1100),
            (false, byte) => byte == Some(&b':'),
        },
        _ => return None,
    };
    string(section, 7).map(|_| pseudo)
}

fn string<'a>(section: &mut &'a [u8], prefix_bits: u32) -> Option<&'a [u8]> {
    let len = integer(section, prefix_bits)?;
    section.split_off(..usize::try_from(len).ok()?)
}

fn integer(section: &mut &[u8], prefix_bits: u32) -> Option<u64> {
    let most = (1 << prefix_bits) - 1;
    let mut value = u64::from(*section.split_off_first()?) & most;
    if value < most {
        return Some(value);
    }
    for shift in (0..63).step_by(7) {
        let byte = *section.split_off_first()?;
        value = value.checked_add(u64::from(byte & 0x7f) << shift)?;
        if byte & 0x80 == 0 {
            return Some(value);
        }
    }
    None
}

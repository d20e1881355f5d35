//! The Huffman code of header fields (RFC 7541, appendix B).
//!
//! The code is canonical: sorted by length and then by symbol, its words count up. So the lengths
//! are all that defines it.

use bytes::BytesMut;

/// The bits of each byte's word, and last of the end-of-string symbol.
const LENGTHS: [u8; 257] = [
    13, 23, 28, 28, 28, 28, 28, 28, 28, 24, 30, 28, 28, 30, 28, 28, 28, 28, 28, 28, 28, 28, 30, 28,
    28, 28, 28, 28, 28, 28, 28, 28, 6, 10, 10, 12, 13, 6, 8, 11, 10, 10, 8, 11, 8, 6, 6, 6, 5, 5,
    5, 6, 6, 6, 6, 6, 6, 6, 7, 8, 15, 6, 12, 10, 13, 6, 7, 7, 7, 7, 7, 7, 7, 7, 7, 7, 7, 7, 7, 7,
    7, 7, 7, 7, 7, 7, 7, 7, 8, 7, 8, 13, 19, 13, 14, 6, 15, 5, 6, 5, 6, 5, 6, 6, 6, 5, 7, 7, 6, 6,
    6, 5, 6, 7, 6, 5, 5, 6, 7, 7, 7, 7, 7, 15, 11, 14, 13, 28, 20, 22, 20, 20, 22, 22, 22, 23, 22,
    23, 23, 23, 23, 23, 24, 23, 24, 24, 22, 23, 24, 23, 23, 23, 23, 21, 22, 23, 22, 23, 23, 24, 22,
    21, 20, 22, 22, 23, 23, 21, 23, 22, 22, 24, 21, 22, 23, 23, 21, 21, 22, 21, 23, 22, 23, 23, 20,
    22, 22, 22, 23, 22, 22, 23, 26, 26, 20, 19, 22, 23, 22, 25, 26, 26, 26, 27, 27, 26, 24, 25, 19,
    21, 26, 27, 27, 26, 27, 24, 21, 21, 26, 26, 28, 27, 27, 27, 20, 24, 20, 21, 22, 21, 21, 23, 22,
    22, 25, 25, 24, 24, 26, 23, 26, 27, 26, 26, 27, 27, 27, 27, 27, 28, 27, 27, 27, 27, 27, 26, 30,
];
const LONGEST_BITS: usize = 30;

struct Tables {
    /// Each symbol's word, in the low bits.
    words: [u32; 257],
    /// The symbols in the order of their words.
    symbols: [u16; 257],
    /// For each length, its first word and that word's index in `symbols`.
    first: [(u32, u16); LONGEST_BITS + 2],
    /// The symbol and the length of the word that starts a byte, or a length of 0 if it is longer.
    short: [(u8, u8); 256],
}

static TABLES: Tables = {
    let mut tables = Tables {
        words: [0; 257],
        symbols: [0; 257],
        first: [(0, 0); LONGEST_BITS + 2],
        short: [(0, 0); 256],
    };
    let mut word = 0u32;
    let mut index = 0;
    let mut len = 1;
    while len <= LONGEST_BITS + 1 {
        tables.first[len] = (word, index as u16);
        let mut symbol = 0;
        while symbol < LENGTHS.len() {
            if LENGTHS[symbol] as usize == len {
                tables.words[symbol] = word;
                tables.symbols[index] = symbol as u16;
                let mut tail = 0;
                while len <= 8 && tail < 1 << (8 - len) {
                    tables.short[(word << (8 - len)) as usize + tail] = (symbol as u8, len as u8);
                    tail += 1;
                }
                word += 1;
                index += 1;
            }
            symbol += 1;
        }
        word = word.wrapping_shl(1);
        len += 1;
    }
    tables
};

/// Appends the decoded bytes, or returns `None` if the input is no valid string.
pub(super) fn decode(mut input: &[u8], output: &mut BytesMut) -> Option<()> {
    // The unread bits are the highest `count` bits of `bits`.
    let mut bits = 0u64;
    let mut count = 0;
    loop {
        // Symbols are gathered on the stack, since appending each to `output` would cost more.
        let mut block = [0; 64];
        for at in 0..block.len() {
            if count < LONGEST_BITS as u32 {
                while count <= 48
                    && let Some(&byte) = input.split_off_first()
                {
                    bits |= u64::from(byte) << (56 - count);
                    count += 8;
                }
                // The string ends with up to seven ones of padding, which cannot be a word.
                if count < 8 && bits.leading_ones() == count {
                    output.extend_from_slice(&block[..at]);
                    return Some(());
                }
            }
            let (symbol, len) = match TABLES.short[(bits >> 56) as usize] {
                (_, 0) => long_word(bits)?,
                short => short,
            };
            count = count.checked_sub(len.into())?;
            bits <<= len;
            block[at] = symbol;
        }
        output.extend_from_slice(&block);
    }
}

pub(super) fn encoded_len(text: &[u8]) -> usize {
    text.iter().map(|&byte| usize::from(LENGTHS[usize::from(byte)])).sum::<usize>().div_ceil(8)
}

pub(super) fn encode(text: &[u8], output: &mut Vec<u8>) {
    // The unwritten bits are the lowest `count` bits of `bits`.
    let mut bits = 0u64;
    let mut count = 0;
    for &byte in text {
        let len = LENGTHS[usize::from(byte)];
        bits = bits << len | u64::from(TABLES.words[usize::from(byte)]);
        count += len;
        while count >= 8 {
            count -= 8;
            output.push((bits >> count) as u8);
        }
    }
    if count > 0 {
        output.push((bits << (8 - count)) as u8 | 0xff >> count);
    }
}

/// The symbol and the length of a word of more than 8 bits, at the top of `bits`.
///
/// Returns `None` for the end-of-string symbol, which a string must not hold.
#[cold]
fn long_word(bits: u64) -> Option<(u8, u8)> {
    for len in 9..=LONGEST_BITS {
        let (first_word, first_index) = TABLES.first[len];
        let (_, end_index) = TABLES.first[len + 1];
        let word = (bits >> (64 - len)) as u32;
        let Some(rank) = word.checked_sub(first_word) else {
            continue;
        };
        let index = usize::from(first_index) + rank as usize;
        if index < end_index.into() {
            return Some((TABLES.symbols[index].try_into().ok()?, len as u8));
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    fn decoded(hex: &str) -> Option<Vec<u8>> {
        let input = data_encoding::HEXLOWER.decode(hex.as_bytes()).unwrap();
        let mut output = BytesMut::new();
        decode(&input, &mut output).map(|()| output.to_vec())
    }

    fn encoded(text: &[u8]) -> String {
        let mut output = Vec::new();
        encode(text, &mut output);
        assert_eq!(output.len(), encoded_len(text));
        data_encoding::HEXLOWER.encode(&output)
    }

    #[test]
    fn every_byte_comes_back_with_any_padding() {
        for byte in 0..=255 {
            // The word for `0` has five bits, so these prefixes end at each bit of a byte.
            for prefix_len in 0..8 {
                let text = [vec![b'0'; prefix_len], vec![byte]].concat();
                assert_eq!(decoded(&encoded(&text)), Some(text));
            }
        }
    }

    #[test]
    fn the_examples_of_rfc_7541_decode_and_encode() {
        for (hex, text) in [
            ("", ""),
            ("f1e3c2e5f23a6ba0ab90f4ff", "www.example.com"),
            ("25a849e95bb8e8b4bf", "custom-value"),
            ("d07abe941054d444a8200595040b8166e082a62d1bff", "Mon, 21 Oct 2013 20:13:21 GMT"),
            ("ffc7", "\0"),
        ] {
            assert_eq!(decoded(hex).as_deref(), Some(text.as_bytes()));
            assert_eq!(encoded(text.as_bytes()), hex);
        }
    }

    #[test]
    fn bad_padding_and_the_end_of_string_symbol_are_refused() {
        for hex in ["ff", "1fff", "18", "1e", "ffffffff", "fffffffc1f", "fe"] {
            assert_eq!(decoded(hex), None, "{hex}");
        }
    }
}

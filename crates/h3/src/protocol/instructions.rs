//! A peer's QPACK streams (RFC 9204, sections 4.3 and 4.4).
//!
//! Neither side has a dynamic table, so each stream has one valid instruction, which has no effect.

use super::code::{Code, Violation};

/// Sets the dynamic table's capacity to 0.
const NO_CAPACITY: u8 = 0x20;
/// The two high bits of a Stream Cancellation. The other six begin a stream's ID.
const STREAM_CANCELLATION: u8 = 0b01;
const ID_PREFIX_MASK: u8 = 0x3f;
/// An integer of 62 bits takes this many bytes after its prefix.
const MAX_CONTINUATION_BYTES: u8 = 9;

/// Checks a stream's bytes, which may come in any pieces.
pub(super) enum Instructions {
    Encoder,
    Decoder {
        /// How many more bytes the current stream ID may take, or 0 between instructions.
        id_bytes_left: u8,
    },
}

impl Instructions {
    pub(super) const DECODER: Self = Self::Decoder { id_bytes_left: 0 };

    pub(super) fn check(&mut self, byte: u8) -> Result<(), Violation> {
        match self {
            Self::Encoder if byte == NO_CAPACITY => {}
            Self::Encoder => {
                let reason = "no dynamic table was allowed";
                return Err(Code::QPACK_ENCODER_STREAM_ERROR.because(reason));
            }
            Self::Decoder { id_bytes_left: 0 } if byte >> 6 != STREAM_CANCELLATION => {
                let reason = "no dynamic table was used, so nothing can be acknowledged";
                return Err(Code::QPACK_DECODER_STREAM_ERROR.because(reason));
            }
            Self::Decoder { id_bytes_left: left @ 0 } => {
                if byte & ID_PREFIX_MASK == ID_PREFIX_MASK {
                    *left = MAX_CONTINUATION_BYTES;
                }
            }
            // The high bit says that the integer goes on.
            Self::Decoder { id_bytes_left } if byte & 0x80 == 0 => *id_bytes_left = 0,
            Self::Decoder { id_bytes_left: 1 } => {
                return Err(Code::QPACK_DECODER_STREAM_ERROR.because("a stream's ID is too long"));
            }
            Self::Decoder { id_bytes_left } => *id_bytes_left -= 1,
        }
        Ok(())
    }
}

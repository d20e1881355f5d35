//! Error codes (RFC 9114, section 8.1, and RFC 9204, section 6).

use std::fmt;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Code(pub(crate) u64);

macro_rules! codes {
    ($($name:ident = $value:literal,)*) => {
        impl Code {
            $(pub(crate) const $name: Self = Self($value);)*

            /// An unknown code means the same as `H3_NO_ERROR` (RFC 9114, section 8).
            pub(crate) fn is_error(self) -> bool {
                self != Self::H3_NO_ERROR && matches!(self, $(Self::$name)|*)
            }

            /// The error of a peer that has broken a rule.
            pub(crate) const fn because(self, reason: &'static str) -> Violation {
                Violation { code: self, reason }
            }
        }

        impl fmt::Display for Code {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                match *self {
                    $(Self::$name => f.write_str(stringify!($name)),)*
                    Self(other) => write!(f, "{other:#x}"),
                }
            }
        }
    };
}

codes! {
    H3_NO_ERROR = 0x100,
    H3_GENERAL_PROTOCOL_ERROR = 0x101,
    H3_INTERNAL_ERROR = 0x102,
    H3_STREAM_CREATION_ERROR = 0x103,
    H3_CLOSED_CRITICAL_STREAM = 0x104,
    H3_FRAME_UNEXPECTED = 0x105,
    H3_FRAME_ERROR = 0x106,
    H3_EXCESSIVE_LOAD = 0x107,
    H3_ID_ERROR = 0x108,
    H3_SETTINGS_ERROR = 0x109,
    H3_MISSING_SETTINGS = 0x10a,
    H3_REQUEST_REJECTED = 0x10b,
    H3_REQUEST_CANCELLED = 0x10c,
    H3_REQUEST_INCOMPLETE = 0x10d,
    H3_MESSAGE_ERROR = 0x10e,
    H3_CONNECT_ERROR = 0x10f,
    H3_VERSION_FALLBACK = 0x110,
    QPACK_DECOMPRESSION_FAILED = 0x200,
    QPACK_ENCODER_STREAM_ERROR = 0x201,
    QPACK_DECODER_STREAM_ERROR = 0x202,
}

/// A rule that the peer has broken.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{reason} ({code})")]
pub(crate) struct Violation {
    pub(crate) code: Code,
    pub(crate) reason: &'static str,
}

impl Violation {
    /// Whether the violation ends only its request, and not the connection.
    pub(crate) fn is_stream_error(self) -> bool {
        matches!(
            self.code,
            Code::H3_MESSAGE_ERROR
                | Code::H3_EXCESSIVE_LOAD
                | Code::H3_REQUEST_INCOMPLETE
                | Code::H3_REQUEST_REJECTED
        )
    }
}

//! The congestion mark of an IP packet.

/// The Explicit Congestion Notification field of an IP header.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(u8)]
pub enum Ecn {
    /// The sender does not use ECN.
    #[default]
    NotEct = 0b00,
    /// The sender uses ECN, with code point 1.
    Ect1 = 0b01,
    /// The sender uses ECN, with code point 0.
    Ect0 = 0b10,
    /// A router met congestion.
    Ce = 0b11,
}

impl Ecn {
    /// Reads the two low bits of a type-of-service or traffic-class byte.
    #[doc(hidden)]
    #[inline]
    pub fn from_bits(bits: u8) -> Self {
        match bits & 0b11 {
            0b00 => Self::NotEct,
            0b01 => Self::Ect1,
            0b10 => Self::Ect0,
            _ => Self::Ce,
        }
    }
}

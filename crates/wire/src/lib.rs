//! Ethernet, IP and UDP headers and checksums.
//!
//! This crate owns the bytes on the wire. It does no I/O and imports no other quinn-xdp crate.
//! [`Datagram::parse`] reads a frame, and a [`Template`] writes the frames of one flow.
//!
//! ```
//! use qxdp_wire::{Datagram, Ecn, Flow, Template, Verify};
//!
//! let flow = Flow::new("192.0.2.1:4433".parse()?, "192.0.2.2:50000".parse()?);
//! let template = Template::new(&flow).expect("both addresses are IPv4");
//! let mut frame = [0; 1514];
//! let len = template.emit(&mut frame, b"hello", Ecn::Ect0).expect("the frame has room");
//!
//! let datagram = Datagram::parse(&frame[..len], Verify::All)?;
//! assert_eq!(datagram.payload, b"hello");
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

pub mod checksum;
mod datagram;
mod template;

pub use datagram::{Datagram, ParseError, Verify};
pub use template::{Flow, Template};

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

//! Ethernet, IP and UDP headers and checksums.
//!
//! This crate owns the bytes on the wire. It does no I/O and imports no other quinn-xdp crate.
//! [`Datagram::parse`] reads a frame, and a [`Template`] writes the frames of one flow.
//! For TCP, both deal with the headers up to IP and with the checksum, and leave the rest to a stack.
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
mod ecn;
mod protocol;
mod template;

pub use datagram::{Datagram, ParseError, Verify};
pub use ecn::Ecn;
pub use protocol::Protocol;
pub use template::{Flow, Template};

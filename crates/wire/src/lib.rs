//! Ethernet, IP and UDP headers and checksums.
//!
//! A program that sends on AF_XDP writes every header itself. This crate does that, and reads them
//! back. It does no I/O, allocates nothing, and works on any `[u8]`.
//!
//! # Writing and reading
//!
//! The headers of one [`Flow`] hardly change from packet to packet. So a [`Template`] builds and sums
//! them once, and each packet adds only its lengths, its [`Ecn`] mark and the sum of its payload,
//! which is taken while the payload is copied. [`Datagram::parse`] reads a frame in place, and
//! checks the checksums that [`Verify`] names. A [`ParseError`] says why it refused one.
//!
//! ```
//! use qxdp_wire::{Datagram, Ecn, Flow, Template, Verify};
//!
//! let mut flow = Flow::new("192.0.2.1:4433".parse()?, "192.0.2.2:50000".parse()?);
//! flow.source_mac = [2, 0, 0, 0, 0, 1];
//! flow.destination_mac = [2, 0, 0, 0, 0, 2];
//! flow.vlan = Some(7);
//! flow.hop_limit = 32;
//! flow.dscp = 46;
//! let template = Template::new(&flow).expect("both addresses are IPv4");
//!
//! let mut frame = [0; 1518];
//! let len = template.emit(&mut frame, b"hello", Ecn::Ect0).expect("the frame has room");
//! assert_eq!(len, template.header_len() + 5);
//!
//! let datagram = Datagram::parse(&frame[..len], Verify::All)?;
//! assert_eq!(datagram, Datagram::new(flow.source, flow.destination, Ecn::Ect0, b"hello"));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! The parser takes only plain packets: IPv4 or IPv6 behind at most one VLAN tag, with no fragments,
//! options or extension headers. Leave anything else to the kernel.
//!
//! # Many peers
//!
//! One template can serve every peer behind a next hop, since changing its destination only adjusts
//! its sums. [`Template::emit_with`] saves the copy too, if the payload can be made in place.
//!
//! ```
//! # use qxdp_wire::{Datagram, Ecn, Flow, Template, Verify};
//! # let flow = Flow::new("192.0.2.1:4433".parse()?, "192.0.2.2:50000".parse()?);
//! # let mut template = Template::new(&flow).unwrap();
//! # let mut frame = [0; 1514];
//! let peer = "198.51.100.9:443".parse()?;
//! assert!(template.set_destination(peer));
//! let len = template.emit_with(&mut frame, 100, Ecn::NotEct, |payload| payload.fill(1)).unwrap();
//!
//! assert_eq!(Datagram::parse(&frame[..len], Verify::All)?.destination, peer);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! # TCP
//!
//! With [`Protocol::Tcp`] in the flow, a payload is a whole segment from a TCP stack. The template
//! adds the headers up to IP and fills in the checksum. [`Datagram::parse_tcp`] does the reverse.
//!
//! # Checksums
//!
//! [`checksum`] has the Internet checksum by itself, for other protocols.

pub mod checksum;
mod datagram;
mod ecn;
mod protocol;
mod template;

pub use datagram::{Datagram, ParseError, Verify};
pub use ecn::Ecn;
pub use protocol::Protocol;
pub use template::{Flow, Template};

//! Ethernet frames and checksums, held against etherparse.

#![no_main]

use etherparse::{SlicedPacket, TransportSlice, checksum::Sum16BitWords};
use qxdp_wire::{Datagram, Flow, Template, Verify, checksum};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let expected = u16::from_be(Sum16BitWords::new().add_slice(bytes).ones_complement());
    let mut copy = vec![0; bytes.len()];
    assert_eq!(checksum::sum(bytes).finish(), expected);
    assert_eq!(checksum::copy_and_sum(&mut copy, bytes).finish(), expected);
    assert_eq!(copy, bytes);

    let verified = Datagram::parse(bytes, Verify::All);
    let Ok(ours) = Datagram::parse(bytes, Verify::Headers) else {
        assert!(verified.is_err());
        return;
    };
    let Some(TransportSlice::Udp(theirs)) = SlicedPacket::from_ethernet(bytes).unwrap().transport
    else {
        panic!("etherparse sees no UDP");
    };
    assert_eq!((ours.source.port(), ours.payload), (theirs.source_port(), theirs.payload()));

    let template = Template::new(&Flow::new(ours.source, ours.destination)).unwrap();
    let mut frame = vec![0; bytes.len()];
    let len = template.emit(&mut frame, ours.payload, ours.ecn).unwrap();
    assert_eq!(Datagram::parse(&frame[..len], Verify::All), Ok(ours));
});

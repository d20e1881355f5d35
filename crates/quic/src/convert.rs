//! Converting to and from the types of quinn-udp, of which each fork has a copy under its own name.

/// Turns a library's `&Transmit` into a [`Transmit`](crate::Transmit).
///
/// It reads the fields `destination`, `contents`, `src_ip`, `segment_size` and `ecn`, which
/// quinn-udp and noq-udp both have.
#[macro_export]
macro_rules! transmit_from {
    ($transmit:expr) => {{
        let theirs = $transmit;
        let mut ours = $crate::Transmit::new(theirs.destination, theirs.contents);
        ours.source_ip = theirs.src_ip;
        ours.segment_size = theirs.segment_size;
        ours.ecn = $crate::Ecn::from_bits(theirs.ecn.map_or(0, |ecn| ecn as u8));
        ours
    }};
}

/// Makes the closure for [`QuicSocket::poll_recv`](crate::QuicSocket::poll_recv), which turns a
/// [`RecvMeta`](crate::RecvMeta) into that of the library's `udp` module.
///
/// It sets the fields `addr`, `len`, `stride`, `ecn` and `dst_ip`, and leaves any others at their
/// defaults.
#[macro_export]
macro_rules! recv_meta_into {
    ($($udp:ident)::+) => {
        |ours: &$crate::RecvMeta| {
            let mut theirs = $($udp)::+::RecvMeta::default();
            theirs.addr = ours.source;
            theirs.len = ours.len;
            theirs.stride = ours.stride;
            theirs.ecn = $($udp)::+::EcnCodepoint::from_bits(ours.ecn as u8);
            theirs.dst_ip = ::core::option::Option::Some(ours.destination_ip);
            theirs
        }
    };
}

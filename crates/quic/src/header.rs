//! The parts of a packet's header that need no key. All but its type are the same in every version
//! of QUIC (RFC 8999).

/// Whether `datagram` starts with a long header, as the packets of a handshake do.
///
/// Peers grease the fixed bit (RFC 9287), so only the header's form is tested.
#[inline]
pub(crate) fn is_long_header(datagram: &[u8]) -> bool {
    datagram.first().is_some_and(|first| first & 0x80 != 0)
}

/// The destination connection ID of the first packet in `datagram`, unless that is cut short.
///
/// A long header states the ID's length. In a short header it has `short_len` bytes.
#[inline]
pub(crate) fn destination_id(datagram: &[u8], short_len: usize) -> Option<&[u8]> {
    if is_long_header(datagram) {
        // The first byte and the version come before the length.
        let (&len, rest) = datagram.get(5..)?.split_first()?;
        rest.get(..len.into())
    } else {
        datagram.get(1..)?.get(..short_len)
    }
}

/// Both connection IDs with their lengths, if `datagram` starts with an Initial packet.
///
/// The type is that of version 1 and its drafts, which are all that quinn and noq speak.
pub(crate) fn initial_ids(datagram: &[u8]) -> Option<&[u8]> {
    // This tests the form and the type, and leaves out the fixed bit between them.
    if datagram.first()? & 0xb0 != 0x80 {
        return None;
    }
    let ids = datagram.get(5..)?;
    let source_start = 1 + usize::from(*ids.first()?);
    ids.get(..source_start + 1 + usize::from(*ids.get(source_start)?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_top_bit_decides_the_form() {
        for first in 0..=u8::MAX {
            let datagram = [first, 0, 0, 0, 1, 2, 0xaa, 0xbb, 0xcc];
            let expected: &[u8] = if first < 0x80 { &[0, 0, 0] } else { &[0xaa, 0xbb] };
            assert_eq!(destination_id(&datagram, 3), Some(expected));
        }
    }

    #[test]
    fn a_long_header_may_have_any_version_and_any_length_of_id() {
        for len in [0, 1, 20, 21, 255] {
            let id = vec![7; len.into()];
            let datagram = [&[0xc0, 0x1a, 0x2a, 0x3a, 0x4a, len], &id[..], b"rest"].concat();
            assert_eq!(destination_id(&datagram, 8), Some(&id[..]));
        }
    }

    #[test]
    fn only_a_whole_initial_header_has_initial_ids() {
        for first in 0..=u8::MAX {
            let header = [first, 0, 0, 0, 1, 2, 0xaa, 0xbb, 1, 0xcc];
            let is_initial = matches!(first >> 4, 0x8 | 0xc);
            assert_eq!(initial_ids(&header), is_initial.then_some(&header[5..]));
            for len in 0..header.len() {
                assert_eq!(initial_ids(&header[..len]), None);
            }
        }
    }

    #[test]
    fn a_header_that_is_cut_short_has_no_id() {
        for header in [&[0x40, 1, 2, 3][..], &[0xc0, 0, 0, 0, 1, 3, 1, 2, 3]] {
            assert_eq!(destination_id(header, 3), Some(&[1, 2, 3][..]));
            for len in 0..header.len() {
                assert_eq!(destination_id(&header[..len], 3), None);
            }
        }
    }
}

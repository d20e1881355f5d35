//! Writes and reads the control messages that go with a datagram.

use std::{ffi::c_int, net::IpAddr};

use crate::sys::Details;

const HEADER_BYTES: usize = size_of::<libc::cmsghdr>();
const WORD_BYTES: usize = size_of::<usize>();

/// Room for packet info, a traffic class, a segment size, a drop count and a caller's options.
#[derive(Clone, Copy)]
#[repr(C, align(8))]
pub(crate) struct ControlBuffer {
    pub(crate) bytes: [u8; 256],
    pub(crate) len: usize,
}

impl ControlBuffer {
    pub(crate) const EMPTY: Self = Self { bytes: [0; 256], len: 0 };

    pub(crate) fn for_sending(
        destination: IpAddr,
        source: Option<IpAddr>,
        traffic_class: Option<u8>,
        segment_size: Option<u16>,
    ) -> Self {
        let mut control = Self::EMPTY;
        if let Some(class) = traffic_class.map(|class| c_int::from(class).to_ne_bytes()) {
            match destination.to_canonical() {
                IpAddr::V4(_) => control.push(libc::IPPROTO_IP, libc::IP_TOS, &[&class]),
                IpAddr::V6(_) => control.push(libc::IPPROTO_IPV6, libc::IPV6_TCLASS, &[&class]),
            }
        }
        match source.map(|source| source.to_canonical()) {
            Some(IpAddr::V4(ip)) => {
                control.push(libc::IPPROTO_IP, libc::IP_PKTINFO, &[&[0; 4], &ip.octets(), &[0; 4]]);
            }
            Some(IpAddr::V6(ip)) => {
                control.push(libc::IPPROTO_IPV6, libc::IPV6_PKTINFO, &[&ip.octets(), &[0; 4]]);
            }
            None => {}
        }
        if let Some(size) = segment_size {
            control.push(libc::IPPROTO_UDP, libc::UDP_SEGMENT, &[&size.to_ne_bytes()]);
        }
        control
    }

    fn push(&mut self, level: c_int, kind: c_int, parts: &[&[u8]]) {
        let len = HEADER_BYTES + parts.iter().map(|part| part.len()).sum::<usize>();
        let header: [&[u8]; 3] = [&len.to_ne_bytes(), &level.to_ne_bytes(), &kind.to_ne_bytes()];
        for part in header.iter().chain(parts) {
            self.bytes[self.len..][..part.len()].copy_from_slice(part);
            self.len += part.len();
        }
        self.len = self.len.next_multiple_of(WORD_BYTES);
    }
}

impl Details {
    /// Reads messages up to the end, or up to the first that is cut short.
    pub(crate) fn parse(mut bytes: &[u8]) -> Self {
        let mut details = Self::default();
        while let Some(rest) = details.read_one(bytes) {
            bytes = rest;
        }
        details
    }

    fn read_one<'a>(&mut self, bytes: &'a [u8]) -> Option<&'a [u8]> {
        let int = |bytes: &[u8], at| Some(c_int::from_ne_bytes(*bytes.get(at..)?.first_chunk()?));
        let len = usize::from_ne_bytes(*bytes.first_chunk()?);
        let data = bytes.get(HEADER_BYTES..len)?;
        match (int(bytes, WORD_BYTES)?, int(bytes, WORD_BYTES + 4)?) {
            (libc::IPPROTO_IP, libc::IP_PKTINFO) => {
                self.destination = Some((*data.last_chunk::<4>()?).into());
                self.device = int(data, 0)? as u32;
            }
            (libc::IPPROTO_IPV6, libc::IPV6_PKTINFO) => {
                self.destination = Some((*data.first_chunk::<16>()?).into());
                self.device = int(data, 16)? as u32;
            }
            (libc::IPPROTO_IP, libc::IP_TOS) => self.traffic_class = *data.first()?,
            (libc::IPPROTO_IPV6, libc::IPV6_TCLASS) => self.traffic_class = int(data, 0)? as u8,
            (libc::IPPROTO_UDP, libc::UDP_GRO) => {
                self.segment_size = usize::try_from(int(data, 0)?).ok().filter(|&size| size > 0);
            }
            (libc::SOL_SOCKET, libc::SO_RXQ_OVFL) => self.drops = Some(int(data, 0)? as u32),
            _ => {}
        }
        bytes.get(len.next_multiple_of(WORD_BYTES)..)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn messages_are_read_up_to_the_first_that_is_cut_short() {
        let ip: IpAddr = "2001:db8::1".parse().unwrap();
        let mut control = ControlBuffer::for_sending(ip, Some(ip), Some(0xb9), Some(1200));
        control.push(libc::SOL_SOCKET, libc::SO_TIMESTAMP, &[&[9; 17]]);
        control.push(libc::IPPROTO_UDP, libc::UDP_GRO, &[&1200i32.to_ne_bytes()]);
        let before_last = control.len;
        control.push(libc::SOL_SOCKET, libc::SO_RXQ_OVFL, &[&7i32.to_ne_bytes()]);

        let mut expected = Details {
            destination: Some(ip),
            device: 0,
            traffic_class: 0xb9,
            segment_size: Some(1200),
            drops: Some(7),
        };
        assert_eq!(Details::parse(&control.bytes[..control.len]), expected);
        expected.drops = None;
        for len in before_last..before_last + HEADER_BYTES + 4 {
            assert_eq!(Details::parse(&control.bytes[..len]), expected);
        }
    }

    #[test]
    fn impossible_lengths_and_sizes_are_ignored() {
        for len in [0, HEADER_BYTES - 1, usize::MAX] {
            assert_eq!(Details::parse(&[len.to_ne_bytes(); 8].concat()), Details::default());
        }
        for size in [0i32, -1] {
            let mut control = ControlBuffer::EMPTY;
            control.push(libc::IPPROTO_UDP, libc::UDP_GRO, &[&size.to_ne_bytes()]);
            assert_eq!(Details::parse(&control.bytes).segment_size, None);
        }
    }
}

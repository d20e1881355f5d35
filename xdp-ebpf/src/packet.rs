//! Recognises plain UDP and TCP packets: no fragments, options or extension headers.

use core::mem::MaybeUninit;

use aya_ebpf::{
    helpers::{bpf_xdp_get_buff_len, bpf_xdp_load_bytes},
    programs::XdpContext,
};

use crate::layout::{Address, Binding, TCP_PORT, connection_key};

const ETHERNET_LEN: usize = 14;
const VLAN_LEN: usize = 4;
const IPV4_LEN: usize = 20;
const IPV6_LEN: usize = 40;
/// The shorter of the two transport headers. Both start with the ports.
const UDP_LEN: usize = 8;

const VLAN: u16 = 0x8100;
const IPV4: u16 = 0x0800;
const IPV6: u16 = 0x86dd;
const TCP: u8 = 6;
const UDP: u8 = 17;

pub(crate) struct Packet {
    /// The destination MAC address.
    pub(crate) mac: [u16; 3],
    pub(crate) source: Address,
    /// In network byte order.
    pub(crate) source_port: u16,
    pub(crate) destination: Binding,
    pub(crate) ipv4: bool,
    /// The source is an IPv6 address that means something only on one link.
    pub(crate) link_local: bool,
    /// Everything after the link header, padding included.
    pub(crate) len: u16,
    /// The bytes before that.
    pub(crate) link_header_len: u16,
}

impl Packet {
    #[inline(always)]
    pub(crate) fn parse(ctx: &XdpContext) -> Option<Self> {
        // On a jumbo link, mlx5 puts even the headers in a fragment.
        match ctx.data() + ETHERNET_LEN + IPV4_LEN + UDP_LEN > ctx.data_end() {
            true => Self::parse_link::<false>(ctx),
            false => Self::parse_link::<true>(ctx),
        }
    }

    /// The [`connection_key`] of a UDP packet, or 0 if it is too short for QUIC.
    #[inline(always)]
    pub(crate) fn connection(&self, ctx: &XdpContext) -> u64 {
        let ip_len = if self.ipv4 { IPV4_LEN } else { IPV6_LEN };
        let payload = usize::from(self.link_header_len) + ip_len + UDP_LEN;
        read::<false, _>(ctx, payload).map_or(0, connection_key)
    }

    #[inline(always)]
    fn parse_link<const LINEAR: bool>(ctx: &XdpContext) -> Option<Self> {
        let [a, b, c, .., ether_type] = read::<LINEAR, { ETHERNET_LEN / 2 }>(ctx, 0)?;
        match u16::from_be(ether_type) {
            VLAN => {
                let [tag, ether_type] = read::<LINEAR, _>(ctx, ETHERNET_LEN)?;
                let vlan = u16::from_be(tag) & 0x0fff;
                Self::parse_ip::<LINEAR>(ctx, ETHERNET_LEN + VLAN_LEN, ether_type, [a, b, c], vlan)
            }
            _ => Self::parse_ip::<LINEAR>(ctx, ETHERNET_LEN, ether_type, [a, b, c], 0),
        }
    }

    #[inline(always)]
    fn parse_ip<const LINEAR: bool>(
        ctx: &XdpContext,
        ip: usize,
        ether_type: u16,
        mac: [u16; 3],
        vlan: u16,
    ) -> Option<Self> {
        let first = |word: u16| word.to_ne_bytes()[0];
        let (source, address, [source_port, port], protocol, ipv4) = match u16::from_be(ether_type)
        {
            IPV4 => {
                let [version, _, _, fragment, protocol, _, a, b, c, d, from, to, ..] =
                    read::<LINEAR, { (IPV4_LEN + UDP_LEN) / 2 }>(ctx, ip)?;
                // The mask covers the flag for more fragments, and the offset.
                let fragment = u16::from_be(fragment) & 0x3fff != 0;
                let martian = first(a) == 0 || first(a) == 127 || first(a) >= 224;
                // 0x45 is version 4 with a header of five words, which leaves no room for options.
                if first(version) != 0x45 || fragment || martian {
                    return None;
                }
                let mapped = |high, low| [0, 0, 0, 0, 0, 0xffff, high, low];
                (mapped(a, b), mapped(c, d), [from, to], protocol.to_ne_bytes()[1], true)
            }
            IPV6 => {
                let [version, _, _, next_header, .., from, to, _, _] =
                    read::<LINEAR, { (IPV6_LEN + UDP_LEN) / 2 }>(ctx, ip)?;
                let (source, destination): (Address, Address) =
                    (read::<LINEAR, _>(ctx, ip + 8)?, read::<LINEAR, _>(ctx, ip + 24)?);
                // `::/8` holds the unspecified, loopback and mapped addresses.
                let special = matches!(first(source[0]), 0 | 0xff) || first(destination[0]) == 0;
                if first(version) >> 4 != 6 || special {
                    return None;
                }
                (source, destination, [from, to], first(next_header), false)
            }
            _ => return None,
        };
        let tag = match protocol {
            UDP => vlan,
            TCP => vlan | TCP_PORT,
            _ => return None,
        };
        if port == 0 {
            return None;
        }
        // Subtracting the packet's two pointers would need `CAP_PERFMON`.
        // SAFETY: the pointer is the program's own context.
        let frame_len = unsafe { bpf_xdp_get_buff_len(ctx.ctx) } as usize;
        Some(Self {
            mac,
            source,
            source_port,
            destination: Binding { address, port, tag },
            ipv4,
            link_local: first(source[0]) == 0xfe,
            len: u16::try_from(frame_len - ip).ok()?,
            link_header_len: ip as u16,
        })
    }
}

/// Reads by words, since BPF would move an array of bytes one byte at a time.
#[inline(always)]
fn read<const LINEAR: bool, const N: usize>(ctx: &XdpContext, offset: usize) -> Option<[u16; N]> {
    if !LINEAR {
        let mut words = MaybeUninit::<[u16; N]>::uninit();
        // Without `CAP_PERFMON`, the verifier wants the buffer written first. A plain write would
        // become a call to `memset`.
        for index in 0..N {
            // SAFETY: the index is within the array.
            unsafe { words.as_mut_ptr().cast::<u16>().add(index).write_volatile(0) };
        }
        let buffer = words.as_mut_ptr().cast();
        // SAFETY: the pointer is the program's own context, and the buffer has the stated length.
        let status = unsafe { bpf_xdp_load_bytes(ctx.ctx, offset as u32, buffer, 2 * N as u32) };
        // SAFETY: the helper has filled the buffer if it succeeded.
        return (status == 0).then(|| unsafe { words.assume_init() });
    }
    let start = ctx.data() + offset;
    if start + 2 * N > ctx.data_end() {
        return None;
    }
    // SAFETY: the range lies within the packet. Packets start at even addresses, and every
    // offset here is even.
    Some(unsafe { *(start as *const [u16; N]) })
}

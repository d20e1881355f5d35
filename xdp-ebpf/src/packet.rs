//! Recognises plain UDP packets: no fragments, options or extension headers.

use aya_ebpf::{helpers::bpf_xdp_get_buff_len, programs::XdpContext};

use crate::layout::Binding;

const ETHERNET_LEN: usize = 14;
const VLAN_LEN: usize = 4;
const IPV4_LEN: usize = 20;
const IPV6_LEN: usize = 40;
const UDP_LEN: usize = 8;

const VLAN: u16 = 0x8100;
const IPV4: u16 = 0x0800;
const IPV6: u16 = 0x86dd;
const UDP: u8 = 17;

pub(crate) struct Packet {
    /// The destination MAC address.
    pub(crate) mac: [u8; 6],
    pub(crate) source: [u8; 16],
    pub(crate) destination: Binding,
    pub(crate) ipv4: bool,
    /// Everything after the link header, padding included.
    pub(crate) len: u16,
}

impl Packet {
    #[inline(always)]
    pub(crate) fn parse(ctx: &XdpContext) -> Option<Self> {
        let mac = read(ctx, 0)?;
        match read_u16(ctx, 12)? {
            VLAN => {
                let vlan = read_u16(ctx, 14)? & 0x0fff;
                Self::parse_ip(ctx, ETHERNET_LEN + VLAN_LEN, mac, vlan)
            }
            _ => Self::parse_ip(ctx, ETHERNET_LEN, mac, 0),
        }
    }

    #[inline(always)]
    fn parse_ip(ctx: &XdpContext, ip: usize, mac: [u8; 6], vlan: u16) -> Option<Self> {
        let [version] = read(ctx, ip)?;
        let (source, address, udp, ipv4) = match read_u16(ctx, ip - 2)? {
            IPV4 => {
                let fragment = read_u16(ctx, ip + 6)? & 0x3fff != 0;
                let [protocol] = read(ctx, ip + 9)?;
                let source: [u8; 4] = read(ctx, ip + 12)?;
                let martian = source[0] == 0 || source[0] == 127 || source[0] >= 224;
                if version != 0x45 || fragment || protocol != UDP || martian {
                    return None;
                }
                let destination = mapped(read(ctx, ip + 16)?);
                (mapped(source), destination, ip + IPV4_LEN, true)
            }
            IPV6 => {
                let [next_header] = read(ctx, ip + 6)?;
                let source: [u8; 16] = read(ctx, ip + 8)?;
                let destination: [u8; 16] = read(ctx, ip + 24)?;
                // `::/8` holds the unspecified, loopback and mapped addresses.
                let special = source[0] == 0 || source[0] == 0xff || destination[0] == 0;
                // User space does not know which VLAN device a link-local source is scoped to.
                let scoped = vlan != 0 && source[0] == 0xfe;
                if version >> 4 != 6 || next_header != UDP || special || scoped {
                    return None;
                }
                (source, destination, ip + IPV6_LEN, false)
            }
            _ => return None,
        };
        let port: [u8; 2] = read(ctx, udp + 2)?;
        read::<UDP_LEN>(ctx, udp)?;
        if u16::from_ne_bytes(port) == 0 {
            return None;
        }
        // Subtracting the packet's two pointers would need `CAP_PERFMON`.
        // SAFETY: the pointer is the program's own context.
        let frame_len = unsafe { bpf_xdp_get_buff_len(ctx.ctx) } as usize;
        Some(Self {
            mac,
            source,
            destination: Binding { address, port, vlan },
            ipv4,
            len: u16::try_from(frame_len - ip).ok()?,
        })
    }
}

#[inline(always)]
fn mapped([a, b, c, d]: [u8; 4]) -> [u8; 16] {
    [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff, a, b, c, d]
}

#[inline(always)]
fn read_u16(ctx: &XdpContext, offset: usize) -> Option<u16> {
    read(ctx, offset).map(u16::from_be_bytes)
}

#[inline(always)]
fn read<const N: usize>(ctx: &XdpContext, offset: usize) -> Option<[u8; N]> {
    let start = ctx.data() + offset;
    if start + N > ctx.data_end() {
        return None;
    }
    // SAFETY: the range lies within the packet, and a byte array needs no alignment.
    Some(unsafe { *(start as *const [u8; N]) })
}

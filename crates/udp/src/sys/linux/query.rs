//! The questions about the host's policy that only `CAP_NET_ADMIN` may ask.
//!
//! The helper process answers them for a parent that it does not trust, so none of them can change
//! anything. It is a fork of a threaded process, so nothing here allocates, locks or panics.

use std::{
    io,
    os::fd::{AsRawFd, BorrowedFd},
    ptr,
};

use rustix::{
    io::Errno,
    mm::{MapFlags, ProtFlags, mmap, munmap},
    net::{AddressFamily, SendFlags, SocketType, netlink::SocketAddrNetlink, sendto, socket},
};

use super::{
    bpf::count_programs,
    socket::{check, option},
};

/// The netlink requests that only read, by protocol and type.
const READS: [(i32, u16); 10] = [
    (libc::NETLINK_NETFILTER, nftables(libc::NFT_MSG_GETCHAIN)),
    (libc::NETLINK_NETFILTER, nftables(libc::NFT_MSG_GETRULE)),
    (libc::NETLINK_NETFILTER, nftables(libc::NFT_MSG_GETSET)),
    (libc::NETLINK_NETFILTER, nftables(libc::NFT_MSG_GETSETELEM)),
    (libc::NETLINK_NETFILTER, nftables(libc::NFT_MSG_GETGEN)),
    (libc::NETLINK_NETFILTER, NFNL_MSG_HOOK_GET),
    (libc::NETLINK_NETFILTER, IPCTNL_MSG_CT_GET),
    (libc::NETLINK_XFRM, XFRM_MSG_GETPOLICY),
    (libc::NETLINK_XFRM, XFRM_MSG_GETSPDINFO),
    (libc::NETLINK_XFRM, XFRM_MSG_GETDEFAULT),
];
// The type of a netfilter message has its subsystem in the upper byte.
const NFNL_MSG_HOOK_GET: u16 = 0x0c00;
const IPCTNL_MSG_CT_GET: u16 = 0x0101;
const XFRM_MSG_GETPOLICY: u16 = 0x15;
const XFRM_MSG_GETSPDINFO: u16 = 0x25;
const XFRM_MSG_GETDEFAULT: u16 = 0x28;

const fn nftables(message: i32) -> u16 {
    (libc::NFNL_SUBSYS_NFTABLES << 8 | message) as u16
}

/// A question. Each comes with a descriptor, and is answered with a number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Query<'a> {
    /// Sends one message on the netlink socket, where the reply then waits.
    Netlink(&'a [u8]),
    /// Counts the BPF programs on a hook of a device, and ignores the descriptor.
    DevicePrograms { device: u32, attach_type: u32 },
    /// Counts the BPF programs on a hook of the cgroup or the namespace.
    Programs { attach_type: u32, flags: u32 },
    /// Reads the summary or the entries of a table of iptables-legacy. The descriptor is a memory
    /// file that holds the argument of `getsockopt`, and gets its result.
    LegacyTable { ipv6: bool, entries: bool },
}

impl<'a> Query<'a> {
    /// Three words that name the question, and the bytes that follow them.
    pub(crate) fn encode(self) -> ([u32; 3], &'a [u8]) {
        match self {
            Self::Netlink(message) => ([0, 0, 0], message),
            Self::DevicePrograms { device, attach_type } => ([1, device, attach_type], &[]),
            Self::Programs { attach_type, flags } => ([2, attach_type, flags], &[]),
            Self::LegacyTable { ipv6, entries } => ([3, ipv6.into(), entries.into()], &[]),
        }
    }

    pub(crate) fn decode(words: [u32; 3], bytes: &'a [u8]) -> Option<Self> {
        match words {
            [0, ..] => Some(Self::Netlink(bytes)),
            [1, device, attach_type] => Some(Self::DevicePrograms { device, attach_type }),
            [2, attach_type, flags] => Some(Self::Programs { attach_type, flags }),
            [3, ipv6, entries] => {
                Some(Self::LegacyTable { ipv6: ipv6 != 0, entries: entries != 0 })
            }
            _ => None,
        }
    }

    /// Asks the kernel, with this thread's capabilities.
    pub(crate) fn run(self, descriptor: BorrowedFd<'_>) -> io::Result<u32> {
        match self {
            Self::Netlink(message) => send_read_request(descriptor, message).map(|()| 0),
            Self::DevicePrograms { device, attach_type } => count_programs(device, attach_type, 0),
            Self::Programs { attach_type, flags } => {
                count_programs(descriptor.as_raw_fd() as u32, attach_type, flags)
            }
            Self::LegacyTable { ipv6, entries } => {
                read_legacy_table(descriptor, ipv6, entries).map(|()| 0)
            }
        }
    }
}

fn send_read_request(netlink: BorrowedFd<'_>, message: &[u8]) -> io::Result<()> {
    // `nlmsghdr` starts with the length and the type. A second message could hide behind the first.
    let &[a, b, c, d, low, high] = message.first_chunk().ok_or(Errno::INVAL)?;
    let is_one_message = u32::from_ne_bytes([a, b, c, d]) as usize == message.len();
    let protocol = option(netlink, libc::SOL_SOCKET, libc::SO_PROTOCOL).map(i32::from_ne_bytes)?;
    if !is_one_message || !READS.contains(&(protocol, u16::from_ne_bytes([low, high]))) {
        return Err(Errno::PERM.into());
    }
    // With an explicit address, the kernel checks the sender's rights alone, and not also those of
    // whoever opened the socket.
    sendto(netlink, message, SendFlags::empty(), &SocketAddrNetlink::new(0, 0))?;
    Ok(())
}

fn read_legacy_table(memory: BorrowedFd<'_>, ipv6: bool, entries: bool) -> io::Result<()> {
    const GET_INFO: i32 = 64;
    const GET_ENTRIES: i32 = 65;

    let name = if entries { GET_ENTRIES } else { GET_INFO };
    let (family, level) = if ipv6 {
        (AddressFamily::INET6, libc::IPPROTO_IPV6)
    } else {
        (AddressFamily::INET, libc::IPPROTO_IP)
    };
    let socket = socket(family, SocketType::DGRAM, None)?;
    let size = u32::try_from(rustix::fs::fstat(memory)?.st_size).map_err(|_| Errno::FBIG)?;
    let access = ProtFlags::READ | ProtFlags::WRITE;
    let mut len = size;
    // SAFETY: the kernel picks an address that is not in use. Only `getsockopt` reaches the
    // mapping, within the length stated, and it is unmapped whole.
    unsafe {
        let start = mmap(ptr::null_mut(), size as usize, access, MapFlags::SHARED, memory, 0)?;
        let read =
            check(libc::getsockopt(socket.as_raw_fd(), level, name, start, &mut len) as isize);
        _ = munmap(start, size as usize);
        read.map(drop)
    }
}

/// Whether a socket has a filter of either kind of BPF. This needs no capability.
pub(crate) fn has_socket_filter(socket: BorrowedFd<'_>) -> bool {
    const SO_GET_FILTER: i32 = 26;

    let fd = socket.as_raw_fd();
    let mut instructions = 0;
    // SAFETY: with a length of 0, the kernel only reports the length of the filter.
    let status = unsafe {
        libc::getsockopt(fd, libc::SOL_SOCKET, SO_GET_FILTER, ptr::null_mut(), &mut instructions)
    };
    // The call fails for an eBPF filter, which cannot be read back.
    status != 0 || instructions > 0
}

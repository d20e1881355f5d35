//! What binding a queue takes and gives, with or without xsk-rs.

use std::{fs, io, sync::Arc};

use rustix::net::xdp::SocketAddrXdpFlags;

use super::socket::Socket;
use crate::{
    layout::{Layout, LayoutError},
    memory::Memory,
    rx::RxRing,
    tx::TxRing,
};

/// Rounding up to huge pages may always waste this much, however small the queue is.
const TOLERATED_WASTE_BYTES: usize = 2 << 20;

/// Where and how to bind a queue.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Bind<'a> {
    /// The device's name.
    pub device: &'a str,
    /// The queue's number.
    pub queue: u32,
    /// Bind in zero-copy, and fail if the driver lacks it. Otherwise the kernel copies each packet.
    pub zero_copy: bool,
    /// Make system calls only when the driver asks for them.
    pub need_wakeup: bool,
    /// Use huge pages if the system has some free, and the memory rounded up to whole pages is
    /// within this many bytes. 0 keeps to ordinary pages.
    pub huge_page_limit: usize,
    /// Have [`Pool::build`](crate::Pool::build) leave checksums to the device, through TX metadata.
    ///
    /// This needs Linux 6.11. In zero-copy, a driver that does not advertise it ignores the
    /// request, and sends wrong checksums.
    pub checksum_offload: bool,
}

impl<'a> Bind<'a> {
    /// Copy mode with need-wakeup, on ordinary pages.
    pub fn new(device: &'a str, queue: u32) -> Self {
        Self {
            device,
            queue,
            zero_copy: false,
            need_wakeup: true,
            huge_page_limit: 0,
            checksum_offload: false,
        }
    }
}

/// Why [`Queue::open`](crate::Queue::open) failed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum OpenError {
    /// The layout has a size that is not possible.
    #[error(transparent)]
    Layout(#[from] LayoutError),
    /// The socket could not be made, or its memory not locked. `ENOBUFS` means `RLIMIT_MEMLOCK`.
    #[error("cannot register memory with an AF_XDP socket: {0}")]
    Memory(io::Error),
    /// The queue could not be bound. `EBUSY` means that another socket has it.
    #[error("cannot bind an AF_XDP socket: {0}")]
    Bind(io::Error),
}

/// The parts of a bound queue.
pub(crate) struct Opened {
    pub(crate) receiver: Box<dyn RxRing>,
    pub(crate) sender: Box<dyn TxRing>,
    pub(crate) memory: Arc<Memory>,
    pub(crate) socket: Socket,
}

/// Calls `create` with a size in bytes and whether to use huge pages, and says which kind it got.
///
/// Only an attempt shows whether enough huge pages are free, so a failure falls back to ordinary ones.
pub(super) fn with_pages<T>(
    bind: &Bind<'_>,
    layout: Layout,
    create: impl Fn(usize, bool) -> io::Result<T>,
) -> io::Result<(T, bool)> {
    let meminfo = fs::read_to_string("/proc/meminfo").unwrap_or_default();
    if let Some(rounded) = on_huge_pages(&meminfo, layout.bytes(), bind.huge_page_limit)
        && let Ok(mapped) = create(rounded, true)
    {
        return Ok((mapped, true));
    }
    Ok((create(layout.bytes(), false)?, false))
}

/// The fill ring has room for every frame twice. The kernel publishes its position late, so the
/// entries of frames that have already come back can still seem to be on the ring.
pub(super) fn fill_ring_size(layout: Layout) -> u32 {
    2 * layout.rx_frames().next_power_of_two()
}

/// `bytes` in whole huge pages of the default size, unless that is over `limit` or mostly waste.
///
/// The size is 2 MiB on most hosts, but 512 MiB with 64 KiB pages, and may be set to 1 GiB. A
/// mapping of less than whole pages would get them all the same, and could not be unmapped.
fn on_huge_pages(meminfo: &str, bytes: usize, limit: usize) -> Option<usize> {
    let size = meminfo.lines().find_map(|line| line.strip_prefix("Hugepagesize:"))?;
    let kib: usize = size.split_whitespace().next()?.parse().ok()?;
    let rounded = bytes.checked_next_multiple_of(kib.checked_mul(1024)?)?;
    let is_mostly_waste = rounded - bytes > bytes.max(TOLERATED_WASTE_BYTES);
    (rounded <= limit && !is_mostly_waste).then_some(rounded)
}

pub(super) fn bind_flags(bind: &Bind<'_>, layout: Layout) -> SocketAddrXdpFlags {
    let mut flags = SocketAddrXdpFlags::empty();
    // With neither of these two flags, the kernel would choose the mode without saying which.
    flags.set(SocketAddrXdpFlags::XDP_ZEROCOPY, bind.zero_copy);
    flags.set(SocketAddrXdpFlags::XDP_COPY, !bind.zero_copy);
    flags.set(SocketAddrXdpFlags::XDP_USE_NEED_WAKEUP, bind.need_wakeup);
    flags.set(SocketAddrXdpFlags::XDP_USE_SG, layout.chains);
    flags
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_queue_takes_huge_pages_only_where_it_fills_them() {
        const MIB: usize = 1 << 20;
        for (page_kib, bytes, limit, expected) in [
            (2048, 5 * MIB, 64 * MIB, Some(6 * MIB)),
            (2048, 5 * MIB, 5 * MIB, None),
            (2048, MIB / 2, 64 * MIB, Some(2 * MIB)),
            (32 << 10, 20 * MIB, 64 * MIB, Some(32 * MIB)),
            (512 << 10, 12 * MIB, usize::MAX, None),
            (1 << 20, 12 * MIB, usize::MAX, None),
            (0, 12 * MIB, usize::MAX, None),
        ] {
            let meminfo = format!("HugePages_Free:  4\nHugepagesize:    {page_kib} kB\n");
            assert_eq!(on_huge_pages(&meminfo, bytes, limit), expected, "{page_kib} KiB pages");
        }
        assert_eq!(on_huge_pages("MemTotal: 1 kB\n", MIB, usize::MAX), None);
    }
}

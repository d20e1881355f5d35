//! What binding a queue takes and gives, with or without xsk-rs.

use std::{fs, io, sync::Arc};

use xsk_rs::config::BindFlags;

use super::socket::Socket;
use crate::{
    layout::{Layout, LayoutError},
    memory::Memory,
    rx::RxRing,
    tx::TxRing,
};

/// Where and how to bind a queue.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Bind<'a> {
    /// The device's name.
    pub device: &'a str,
    /// The queue's number.
    pub queue: u32,
    /// Insist on zero-copy. Otherwise the kernel copies.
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
    /// A size is not possible.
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

/// Calls `create` with a size and whether to use huge pages, and says whether it did use them.
pub(super) fn with_pages<T>(
    bind: &Bind<'_>,
    layout: Layout,
    create: impl Fn(usize, bool) -> io::Result<T>,
) -> io::Result<(T, bool)> {
    let memory = fs::read_to_string("/proc/meminfo").unwrap_or_default();
    if let Some(rounded) = on_huge_pages(&memory, layout.bytes(), bind.huge_page_limit)
        && let Ok(mapped) = create(rounded, true)
    {
        return Ok((mapped, true));
    }
    Ok((create(layout.bytes(), false)?, false))
}

/// The kernel publishes its position in the fill ring late, so this leaves slack.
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
    (rounded <= limit && rounded - bytes <= bytes.max(2 << 20)).then_some(rounded)
}

pub(super) fn bind_flags(bind: &Bind<'_>, layout: Layout) -> BindFlags {
    let mut flags = match bind.zero_copy {
        true => BindFlags::XDP_ZEROCOPY,
        false => BindFlags::XDP_COPY,
    };
    flags.set(BindFlags::XDP_USE_NEED_WAKEUP, bind.need_wakeup);
    flags.set(BindFlags::XDP_USE_SG, layout.chains);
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

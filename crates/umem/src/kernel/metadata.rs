//! An AF_XDP socket whose frames carry TX metadata, which is how a checksum is left to the device.
//!
//! The room for it is declared when the memory is registered, and neither xsk-rs nor libxdp can do
//! that. So this makes the socket and maps its rings itself. All other queues go through xsk-rs.

use std::{
    io,
    os::fd::{AsFd, AsRawFd, OwnedFd},
    sync::Arc,
};

use rustix::net::{
    AddressFamily, SocketFlags, SocketType, netdevice, socket_with, sockopt,
    xdp::{
        SocketAddrXdp, SocketAddrXdpFlags, XDP_PGOFF_RX_RING, XDP_PGOFF_TX_RING,
        XDP_UMEM_PGOFF_COMPLETION_RING, XDP_UMEM_PGOFF_FILL_RING, XdpDesc, XdpDescOptions,
        XdpUmemReg, XdpUmemRegFlags,
    },
};

use super::{
    bind::{Bind, OpenError, Opened, bind_flags, fill_ring_size, with_pages},
    mapping::{Mapping, Ring},
    socket::{Socket, poll_driver, wake_sender},
};
use crate::{
    layout::Layout,
    memory::{Memory, Span},
    rx::RxRing,
    tx::{TxRing, Wake},
    tx_metadata::METADATA_LEN,
};

const XDP_UMEM_TX_METADATA_LEN: XdpUmemRegFlags = XdpUmemRegFlags::from_bits_retain(1 << 2);
const XDP_TX_METADATA: XdpDescOptions = XdpDescOptions::from_bits_retain(1 << 1);

pub(super) fn open(bind: &Bind<'_>, layout: Layout) -> Result<Opened, OpenError> {
    let register = |bytes, huge| register(layout, bytes, huge);
    let ((fd, frames), huge_pages) =
        with_pages(bind, layout, register).map_err(OpenError::Memory)?;
    // SAFETY: the mapping is zeroed, writable and at least this long, and the memory keeps it.
    let memory =
        unsafe { Memory::new(frames.start(), layout.bytes(), layout.frame_size, Box::new(frames)) };
    let memory = Arc::new(memory);
    let (receiver, sender) = map_rings(fd, bind, layout, &memory).map_err(OpenError::Bind)?;
    let socket = Socket::new(&*sender.fd, huge_pages, layout).map_err(OpenError::Bind)?;
    Ok(Opened { receiver: Box::new(receiver), sender: Box::new(sender), memory, socket })
}

fn register(layout: Layout, bytes: usize, huge: bool) -> io::Result<(OwnedFd, Mapping)> {
    let frames = Mapping::anonymous(bytes, huge)?;
    let fd = socket_with(AddressFamily::XDP, SocketType::RAW, SocketFlags::CLOEXEC, None)?;
    let registration = XdpUmemReg {
        addr: frames.start().as_ptr().expose_provenance() as u64,
        len: bytes as u64,
        chunk_size: layout.frame_size,
        headroom: 0,
        flags: XDP_UMEM_TX_METADATA_LEN,
        tx_metadata_len: METADATA_LEN,
    };
    sockopt::set_xdp_umem_reg(&fd, registration)?;
    Ok((fd, frames))
}

fn map_rings(
    fd: OwnedFd,
    bind: &Bind<'_>,
    layout: Layout,
    memory: &Arc<Memory>,
) -> io::Result<(Receiver, Sender)> {
    let (fd, fill_size) = (Arc::new(fd), fill_ring_size(layout));
    sockopt::set_xdp_umem_fill_ring_size(&fd, fill_size)?;
    sockopt::set_xdp_umem_completion_ring_size(&fd, layout.tx_ring)?;
    sockopt::set_xdp_rx_ring_size(&fd, layout.rx_ring)?;
    sockopt::set_xdp_tx_ring_size(&fd, layout.tx_ring)?;
    let (at, socket) = (sockopt::xdp_mmap_offsets(&fd)?, fd.as_fd());
    // SAFETY: each ring gets its own offsets, the size that was just set, and its type of entry.
    let (rx, fill, tx, completion) = unsafe {
        (
            Ring::map(socket, XDP_PGOFF_RX_RING, at.rx, layout.rx_ring)?,
            Ring::map(socket, XDP_UMEM_PGOFF_FILL_RING, at.fr, fill_size)?,
            Ring::map(socket, XDP_PGOFF_TX_RING, at.tx, layout.tx_ring)?,
            Ring::map(socket, XDP_UMEM_PGOFF_COMPLETION_RING, at.cr, layout.tx_ring)?,
        )
    };

    let index =
        netdevice::name_to_index(std::os::unix::net::UnixDatagram::unbound()?, bind.device)?;
    let flags = SocketAddrXdpFlags::from_bits_retain(bind_flags(bind, layout).bits());
    rustix::net::bind(&fd, &SocketAddrXdp::new(flags, index, bind.queue))?;
    let receiver = Receiver { ring: rx, fill, memory: memory.clone(), fd: fd.clone() };
    Ok((receiver, Sender { ring: tx, completion, need_wakeup: bind.need_wakeup, fd }))
}

struct Sender {
    ring: Ring<XdpDesc>,
    completion: Ring<u64>,
    need_wakeup: bool,
    fd: Arc<OwnedFd>,
}

// SAFETY: the kernel only reads a frame from the transmit ring, and has finished with it when it
// puts it on the completion ring. It writes metadata only for a timestamp, which we never request.
unsafe impl TxRing for Sender {
    fn publish(&mut self, spans: &[Span]) -> usize {
        let fitting = &spans[..spans.len().min(self.ring.room())];
        let count = fitting.iter().rposition(|span| !span.continues).map_or(0, |last| last + 1);
        let mut starts_packet = true;
        self.ring.produce(spans[..count].iter().map(|span| {
            let mut options = XdpDescOptions::empty();
            options.set(XDP_TX_METADATA, std::mem::replace(&mut starts_packet, !span.continues));
            options.set(XdpDescOptions::XDP_PKT_CONTD, span.continues);
            XdpDesc { addr: span.offset.into(), len: span.len, options }
        }))
    }

    fn wake(&mut self) -> io::Result<Wake> {
        match self.need_wakeup && !self.ring.needs_wakeup() {
            true => Ok(Wake::Needless),
            false => wake_sender(self.fd.as_raw_fd()),
        }
    }

    fn complete(&mut self, offsets: &mut Vec<u32>) {
        self.completion.consume(usize::MAX, |address| offsets.push(offset(address)));
    }

    fn completed(&mut self) -> usize {
        self.completion.len()
    }

    fn unsent(&mut self) -> usize {
        self.ring.len()
    }
}

struct Receiver {
    ring: Ring<XdpDesc>,
    fill: Ring<u64>,
    memory: Arc<Memory>,
    fd: Arc<OwnedFd>,
}

// SAFETY: the kernel writes only to frames from the fill ring, and has finished with one when it
// puts it on the receive ring.
unsafe impl RxRing for Receiver {
    fn fill(&mut self, indexes: &[u32]) -> usize {
        self.fill.produce(indexes.iter().map(|&index| self.memory.offset_of(index).into()))
    }

    fn consume(&mut self, max: usize, spans: &mut Vec<Span>) {
        self.ring.consume(max, |XdpDesc { addr, len, options }| {
            let continues = options.contains(XdpDescOptions::XDP_PKT_CONTD);
            spans.push(Span { offset: offset(addr), len, continues });
        });
    }

    fn is_ready(&mut self) -> bool {
        self.ring.len() > 0
    }

    fn waiting(&mut self) -> usize {
        self.ring.len()
    }

    fn wake(&mut self) -> bool {
        let asked = self.fill.needs_wakeup();
        if asked {
            poll_driver(self.fd.as_raw_fd());
        }
        asked
    }
}

/// An address that is out of range must stay so, and not wrap round to a frame.
#[inline]
fn offset(address: u64) -> u32 {
    address.try_into().unwrap_or(u32::MAX)
}

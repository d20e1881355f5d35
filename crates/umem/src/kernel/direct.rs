//! An AF_XDP socket that is made by plain system calls, with no C library.
//!
//! It serves the queues that offload checksums, and every queue in a build without xsk-rs.

mod ring;

use std::{
    io,
    os::{
        fd::{AsFd, AsRawFd, OwnedFd},
        unix::net::UnixDatagram,
    },
    sync::Arc,
};

use rustix::net::{
    AddressFamily, SocketFlags, SocketType, netdevice, socket_with, sockopt,
    xdp::{
        SocketAddrXdp, XDP_PGOFF_RX_RING, XDP_PGOFF_TX_RING, XDP_UMEM_PGOFF_COMPLETION_RING,
        XDP_UMEM_PGOFF_FILL_RING, XdpDesc, XdpDescOptions, XdpUmemReg, XdpUmemRegFlags,
    },
};

use super::{
    bind::{Bind, OpenError, Opened, bind_flags, fill_ring_size, with_pages},
    mapping::Mapping,
    offset,
    socket::{Socket, poll_driver, wake_sender},
};
use crate::{
    layout::Layout,
    memory::{Memory, Span},
    rx::RxRing,
    tx::{TxRing, Wake},
    tx_metadata::METADATA_LEN,
};
use ring::Ring;

const XDP_UMEM_TX_METADATA_LEN: XdpUmemRegFlags = XdpUmemRegFlags::from_bits_retain(1 << 2);
const XDP_TX_METADATA: XdpDescOptions = XdpDescOptions::from_bits_retain(1 << 1);

pub(super) fn open(bind: &Bind<'_>, layout: Layout) -> Result<Opened, OpenError> {
    let ((fd, frames), huge_pages) =
        with_pages(bind, layout, |bytes, huge| register(bind, layout, bytes, huge))
            .map_err(OpenError::Memory)?;
    // SAFETY: the mapping is zeroed, writable and at least this long, and the memory keeps it.
    let memory =
        unsafe { Memory::new(frames.start(), layout.bytes(), layout.frame_size, Box::new(frames)) };
    let memory = Arc::new(memory);

    let fd = Arc::new(fd);
    let (receiver, sender) = map_rings(&fd, bind, layout, &memory).map_err(OpenError::Bind)?;
    bind_to_queue(&fd, bind, layout).map_err(OpenError::Bind)?;
    let socket = Socket::new(fd.as_fd(), huge_pages, layout).map_err(OpenError::Bind)?;
    Ok(Opened { receiver: Box::new(receiver), sender: Box::new(sender), memory, socket })
}

/// Makes a socket, and has it pin `bytes` of new memory as its UMEM.
fn register(
    bind: &Bind<'_>,
    layout: Layout,
    bytes: usize,
    huge_pages: bool,
) -> io::Result<(OwnedFd, Mapping)> {
    let frames = Mapping::anonymous(bytes, huge_pages)?;
    let fd = socket_with(AddressFamily::XDP, SocketType::RAW, SocketFlags::CLOEXEC, None)?;
    let mut registration = XdpUmemReg {
        addr: frames.start().as_ptr().expose_provenance() as u64,
        len: bytes as u64,
        chunk_size: layout.frame_size,
        headroom: 0,
        flags: XdpUmemRegFlags::empty(),
        tx_metadata_len: 0,
    };
    // Kernels before 6.11 refuse the flag, so only a queue that needs metadata asks for it.
    if bind.checksum_offload {
        registration.flags = XDP_UMEM_TX_METADATA_LEN;
        registration.tx_metadata_len = METADATA_LEN;
    }
    sockopt::set_xdp_umem_reg(&fd, registration)?;
    Ok((fd, frames))
}

/// Has the kernel make the four rings, and maps them. It allows both only before the bind.
fn map_rings(
    fd: &Arc<OwnedFd>,
    bind: &Bind<'_>,
    layout: Layout,
    memory: &Arc<Memory>,
) -> io::Result<(DirectRx, DirectTx)> {
    let socket = fd.as_fd();
    let fill_size = fill_ring_size(layout);
    sockopt::set_xdp_umem_fill_ring_size(socket, fill_size)?;
    sockopt::set_xdp_umem_completion_ring_size(socket, layout.tx_ring)?;
    sockopt::set_xdp_rx_ring_size(socket, layout.rx_ring)?;
    sockopt::set_xdp_tx_ring_size(socket, layout.tx_ring)?;
    let offsets = sockopt::xdp_mmap_offsets(socket)?;

    // SAFETY: each ring gets its own offsets, the size that was just set, and its type of entry.
    let receiver = unsafe {
        DirectRx {
            ring: Ring::map(socket, XDP_PGOFF_RX_RING, offsets.rx, layout.rx_ring)?,
            fill: Ring::map(socket, XDP_UMEM_PGOFF_FILL_RING, offsets.fr, fill_size)?,
            memory: memory.clone(),
            fd: fd.clone(),
        }
    };
    // SAFETY: as for the receiver's rings.
    let sender = unsafe {
        DirectTx {
            ring: Ring::map(socket, XDP_PGOFF_TX_RING, offsets.tx, layout.tx_ring)?,
            completion: Ring::map(
                socket,
                XDP_UMEM_PGOFF_COMPLETION_RING,
                offsets.cr,
                layout.tx_ring,
            )?,
            need_wakeup: bind.need_wakeup,
            has_metadata: bind.checksum_offload,
            fd: fd.clone(),
        }
    };
    Ok((receiver, sender))
}

fn bind_to_queue(fd: &OwnedFd, bind: &Bind<'_>, layout: Layout) -> io::Result<()> {
    // An AF_XDP socket does not answer the ioctl that looks a name up, so another socket asks.
    let device = netdevice::name_to_index(UnixDatagram::unbound()?, bind.device)?;
    let address = SocketAddrXdp::new(bind_flags(bind, layout), device, bind.queue);
    Ok(rustix::net::bind(fd, &address)?)
}

struct DirectTx {
    ring: Ring<XdpDesc>,
    completion: Ring<u64>,
    need_wakeup: bool,
    /// The memory has room for TX metadata, which the pool writes before every packet.
    has_metadata: bool,
    fd: Arc<OwnedFd>,
}

// SAFETY: the kernel only reads a frame from the transmit ring, and has finished with it when it
// puts it on the completion ring. It writes metadata only for a timestamp, which we never request.
unsafe impl TxRing for DirectTx {
    fn publish(&mut self, spans: &[Span]) -> usize {
        let fitting = &spans[..spans.len().min(self.ring.room())];
        let mut starts_packet = true;
        self.ring.produce(Span::whole_packets(fitting).iter().map(|span| {
            let mut options = XdpDescOptions::empty();
            // Only the first frame of a chain has metadata before it.
            options.set(XDP_TX_METADATA, self.has_metadata && starts_packet);
            options.set(XdpDescOptions::XDP_PKT_CONTD, span.continues);
            starts_packet = !span.continues;
            XdpDesc { addr: span.offset.into(), len: span.len, options }
        }))
    }

    fn wake(&mut self) -> io::Result<Wake> {
        if self.need_wakeup && !self.ring.needs_wakeup() {
            return Ok(Wake::Needless);
        }
        wake_sender(self.fd.as_raw_fd())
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

struct DirectRx {
    ring: Ring<XdpDesc>,
    fill: Ring<u64>,
    memory: Arc<Memory>,
    fd: Arc<OwnedFd>,
}

// SAFETY: the kernel writes only to frames from the fill ring, and has finished with one when it
// puts it on the receive ring.
unsafe impl RxRing for DirectRx {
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

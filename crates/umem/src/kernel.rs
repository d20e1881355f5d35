//! Opening an AF_XDP socket through xsk-rs.

mod bind;
mod close_on_exec;
mod mapping;
mod metadata;
mod rings;
mod socket;

use std::{error::Error, ffi::CString, io, num::NonZeroU32, ptr::NonNull, sync::Arc};

use xsk_rs::{
    FrameDesc, Umem,
    config::{FrameSize, Interface, LibxdpFlags, QueueSize, SocketConfig, UmemConfig},
};

use crate::{layout::Layout, memory::Memory};
pub(crate) use bind::Opened;
pub use bind::{Bind, OpenError};
use bind::{bind_flags, fill_ring_size, with_pages};
pub use socket::{KernelStats, Socket};

pub(crate) fn open(bind: &Bind<'_>, layout: Layout) -> Result<Opened, OpenError> {
    if bind.checksum_offload {
        return metadata::open(bind, layout);
    }
    let ((umem, descs), huge_pages) = map(bind, layout).map_err(OpenError::Memory)?;
    let config = socket_config(bind, layout).map_err(OpenError::Bind)?;
    let device = CString::new(bind.device).map_err(|error| OpenError::Bind(error.into()))?;
    // SAFETY: the memory is new, so no other socket shares it, and no program is loaded.
    let opened = unsafe { xsk_rs::Socket::new(config, &umem, &Interface::new(device), bind.queue) };
    let (tx, rx, rest) = opened.map_err(|error| OpenError::Bind(os_error(&error)))?;
    let (fill, completion) = rest.ok_or(OpenError::Bind(io::ErrorKind::AddrInUse.into()))?;
    let socket = Socket::new(rx.fd(), huge_pages, layout).map_err(OpenError::Bind)?;

    // SAFETY: the descriptor is this memory's, and no ring has it yet.
    let first = unsafe { umem.data(&descs[0]) }.contents().as_ptr().addr();
    // The mapping comes from `mmap`, so its provenance counts as exposed.
    let base = std::ptr::with_exposed_provenance_mut(first - descs[0].addr());
    let base = NonNull::new(base).ok_or(OpenError::Memory(io::ErrorKind::OutOfMemory.into()))?;
    // A mapping of huge pages can be advised only in whole pages.
    let mapped = descs.len() * layout.frame_size as usize;
    mapping::exclude_from_dumps(base, mapped).map_err(OpenError::Memory)?;
    let owner = Box::new(umem.clone());
    // SAFETY: the mapping is zeroed, writable and at least this long, and `owner` keeps it.
    let memory = Arc::new(unsafe { Memory::new(base, layout.bytes(), layout.frame_size, owner) });

    let descs: Arc<[FrameDesc]> = descs.into();
    let receiver = rings::Receiver::new(rx, fill, descs.clone(), layout);
    let sender = rings::Sender::new(tx, completion, umem, descs, layout, bind.need_wakeup);
    Ok(Opened { receiver: Box::new(receiver), sender: Box::new(sender), memory, socket })
}

/// Maps and registers the memory, and says whether it is on huge pages.
fn map(bind: &Bind<'_>, layout: Layout) -> io::Result<((Umem, Vec<FrameDesc>), bool)> {
    let config = UmemConfig::builder()
        .frame_size(FrameSize::new(layout.frame_size).map_err(io::Error::other)?)
        .fill_queue_size(ring(fill_ring_size(layout))?)
        .comp_queue_size(ring(layout.tx_ring)?)
        .build()
        .map_err(io::Error::other)?;
    with_pages(bind, layout, |bytes, huge| {
        let frames = NonZeroU32::new((bytes / layout.frame_size as usize) as u32);
        let frames = frames.ok_or(io::ErrorKind::InvalidInput)?;
        let new = || Umem::new(config, frames, huge).map_err(|error| os_error(&error));
        // SAFETY: the only descriptor that `Umem::new` uses is its socket, which the `Umem` owns.
        unsafe { close_on_exec::with_socket(new) }
    })
}

fn socket_config(bind: &Bind<'_>, layout: Layout) -> io::Result<SocketConfig> {
    Ok(SocketConfig::builder()
        .rx_queue_size(ring(layout.rx_ring)?)
        .tx_queue_size(ring(layout.tx_ring)?)
        .libxdp_flags(LibxdpFlags::XSK_LIBXDP_FLAGS_INHIBIT_PROG_LOAD)
        .bind_flags(bind_flags(bind, layout))
        .build())
}

fn ring(size: u32) -> io::Result<QueueSize> {
    QueueSize::new(size).map_err(io::Error::other)
}

/// Digs the error number out of an xsk-rs error.
fn os_error(error: &dyn Error) -> io::Error {
    let source = error.source().and_then(|source| source.downcast_ref::<io::Error>());
    match source.and_then(io::Error::raw_os_error) {
        Some(code) => io::Error::from_raw_os_error(code),
        None => io::Error::other(error.to_string()),
    }
}

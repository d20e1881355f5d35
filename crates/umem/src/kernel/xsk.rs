//! An AF_XDP socket that xsk-rs and libxdp make.

mod close_on_exec;
#[cfg(feature = "omit-libxdp-programs")]
mod omitted_programs;
mod rings;

use std::{
    error::Error,
    ffi::CString,
    io,
    num::NonZeroU32,
    os::fd::{AsRawFd, BorrowedFd},
    ptr::NonNull,
    sync::Arc,
};

use rustix::io::{FdFlags, fcntl_setfd};
use xsk_rs::{
    FrameDesc, Umem,
    config::{BindFlags, FrameSize, Interface, LibxdpFlags, QueueSize, SocketConfig, UmemConfig},
};

use super::{
    bind::{Bind, OpenError, Opened, bind_flags, fill_ring_size, with_pages},
    mapping,
    socket::Socket,
};
use crate::{layout::Layout, memory::Memory};

pub(super) fn open(bind: &Bind<'_>, layout: Layout) -> Result<Opened, OpenError> {
    let ((umem, descs), huge_pages) = register(bind, layout).map_err(OpenError::Memory)?;
    let config = socket_config(bind, layout).map_err(OpenError::Bind)?;
    let device = CString::new(bind.device).map_err(|error| OpenError::Bind(error.into()))?;
    // SAFETY: the memory is new, so no other socket shares it, and no program is loaded.
    let opened = unsafe { xsk_rs::Socket::new(config, &umem, &Interface::new(device), bind.queue) };
    let (tx, rx, umem_rings) = opened.map_err(|error| OpenError::Bind(os_error(&error)))?;
    let (fill, completion) = umem_rings.ok_or(OpenError::Bind(io::ErrorKind::AddrInUse.into()))?;

    // SAFETY: `rx` keeps the descriptor open, and outlives this borrow.
    let fd = unsafe { BorrowedFd::borrow_raw(rx.fd().as_raw_fd()) };
    // Where `close_range` is refused, `close_on_exec` has had to leave the flag off.
    fcntl_setfd(fd, FdFlags::CLOEXEC).map_err(|error| OpenError::Bind(error.into()))?;
    let socket = Socket::new(fd, huge_pages, layout).map_err(OpenError::Bind)?;

    // xsk-rs does not show where its mapping starts, so work back from the first frame.
    // SAFETY: the descriptor is this memory's, and no ring has it yet.
    let first = unsafe { umem.data(&descs[0]) }.contents().as_ptr().addr();
    // The mapping comes from `mmap`, so its provenance counts as exposed.
    let base = std::ptr::with_exposed_provenance_mut(first - descs[0].addr());
    let base = NonNull::new(base).ok_or(OpenError::Memory(io::ErrorKind::OutOfMemory.into()))?;
    // Huge pages can be advised only whole, so this length may exceed the layout's.
    let mapped_len = descs.len() * layout.frame_size as usize;
    mapping::exclude_from_dumps(base, mapped_len).map_err(OpenError::Memory)?;
    let owner = Box::new(umem.clone());
    // SAFETY: the mapping is zeroed, writable and at least this long, and `owner` keeps it.
    let memory = Arc::new(unsafe { Memory::new(base, layout.bytes(), layout.frame_size, owner) });

    let descs: Arc<[FrameDesc]> = descs.into();
    let receiver = rings::XskRx::new(rx, fill, descs.clone(), layout);
    let sender = rings::XskTx::new(tx, completion, umem, descs, layout, bind.need_wakeup);
    Ok(Opened { receiver: Box::new(receiver), sender: Box::new(sender), memory, socket })
}

/// Maps and registers the memory, and says whether it is on huge pages.
fn register(bind: &Bind<'_>, layout: Layout) -> io::Result<((Umem, Vec<FrameDesc>), bool)> {
    let config = UmemConfig::builder()
        .frame_size(FrameSize::new(layout.frame_size).map_err(io::Error::other)?)
        .fill_queue_size(queue_size(fill_ring_size(layout))?)
        .comp_queue_size(queue_size(layout.tx_ring)?)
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
        .rx_queue_size(queue_size(layout.rx_ring)?)
        .tx_queue_size(queue_size(layout.tx_ring)?)
        .libxdp_flags(LibxdpFlags::XSK_LIBXDP_FLAGS_INHIBIT_PROG_LOAD)
        .bind_flags(BindFlags::from_bits_retain(bind_flags(bind, layout).bits()))
        .build())
}

fn queue_size(size: u32) -> io::Result<QueueSize> {
    QueueSize::new(size).map_err(io::Error::other)
}

/// Finds the error number in an xsk-rs error, since callers choose their next step by it.
fn os_error(error: &dyn Error) -> io::Error {
    let source = error.source().and_then(|source| source.downcast_ref::<io::Error>());
    match source.and_then(io::Error::raw_os_error) {
        Some(code) => io::Error::from_raw_os_error(code),
        None => io::Error::other(error.to_string()),
    }
}

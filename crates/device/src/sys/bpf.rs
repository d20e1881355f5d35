//! Loading and attaching a program, and mapping its gates.

use std::{
    ffi::{CStr, c_int},
    fs::{self, File},
    io,
    os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd},
    ptr::{self, NonNull},
    sync::atomic::AtomicU64,
};

use aya_obj::generated::{BPF_F_XDP_HAS_FRAGS, bpf_attach_type, bpf_cmd, bpf_insn, bpf_prog_type};
use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};

use super::socket::check;
use crate::program::layout::{Admission, Binding, FilterState, FlowId, Gate, RuleKey};

// SAFETY: each of these is `repr(C)`, has no padding, and is valid for every bit pattern.
unsafe impl aya::Pod for Binding {}
// SAFETY: as above.
unsafe impl aya::Pod for Admission {}
// SAFETY: as above.
unsafe impl aya::Pod for FilterState {}
// SAFETY: as above.
unsafe impl aya::Pod for RuleKey {}
// SAFETY: as above.
unsafe impl aya::Pod for FlowId {}

/// The start of `bpf_attr`, as `BPF_PROG_LOAD` reads it.
#[repr(C)]
struct Load {
    kind: u32,
    instruction_count: u32,
    instructions: u64,
    license: u64,
    log_level: u32,
    log_size: u32,
    log: u64,
    kernel_version: u32,
    flags: u32,
    name: [u8; 16],
    ifindex: u32,
    attach_type: u32,
}

/// Loads an XDP program. With `frags`, drivers may give it packets in several buffers.
pub(crate) fn load_xdp(
    name: &str,
    instructions: &[bpf_insn],
    license: &CStr,
    frags: bool,
) -> io::Result<OwnedFd> {
    let load = |log: &mut [u8]| {
        let attributes = Load {
            kind: bpf_prog_type::BPF_PROG_TYPE_XDP as u32,
            instruction_count: instructions.len() as u32,
            instructions: instructions.as_ptr() as u64,
            license: license.as_ptr() as u64,
            log_level: (!log.is_empty()).into(),
            log_size: log.len() as u32,
            log: if log.is_empty() { 0 } else { log.as_mut_ptr() as u64 },
            kernel_version: 0,
            flags: if frags { BPF_F_XDP_HAS_FRAGS } else { 0 },
            name: std::array::from_fn(|at| name.as_bytes().get(at).copied().unwrap_or(0)),
            ifindex: 0,
            attach_type: bpf_attach_type::BPF_XDP as u32,
        };
        // SAFETY: each pointer is valid for the length beside it, and the licence ends in a NUL.
        unsafe { bpf(bpf_cmd::BPF_PROG_LOAD, &attributes) }
    };
    load(&mut []).or_else(|_| {
        let mut log = vec![0; 1 << 20];
        load(&mut log).map_err(|error| {
            let log = CStr::from_bytes_until_nul(&log).unwrap_or_default().to_string_lossy();
            // The verifier ends with its complaint, and then with a line of statistics.
            match log.lines().nth_back(1) {
                Some(complaint) => io::Error::new(error.kind(), format!("{error}: {complaint}")),
                None => error,
            }
        })
    })
}

/// Attaches an XDP program through a BPF link.
pub(crate) fn link_xdp(program: BorrowedFd<'_>, ifindex: u32, native: bool) -> io::Result<OwnedFd> {
    const SKB_MODE: u32 = 1 << 1;
    const DRV_MODE: u32 = 1 << 2;

    let mode = if native { DRV_MODE } else { SKB_MODE };
    let attributes = [program.as_raw_fd() as u32, ifindex, bpf_attach_type::BPF_XDP as u32, mode];
    // SAFETY: the array is the start of `bpf_attr.link_create`, and holds no pointer.
    unsafe { bpf(bpf_cmd::BPF_LINK_CREATE, &attributes) }
}

/// Whether a BPF program judges the packets that this thread's cgroup sends, as far as can be told.
pub(crate) fn has_egress_programs() -> bool {
    const EFFECTIVE: u32 = 1;

    let groups = fs::read_to_string("/proc/thread-self/cgroup").unwrap_or_default();
    let path = groups.lines().find_map(|line| line.strip_prefix("0::"));
    let Some(Ok(group)) = path.map(|path| File::open(format!("/sys/fs/cgroup{path}"))) else {
        return false;
    };
    // The whole of `bpf_attr.query`, whose seventh word the kernel sets to the count.
    let mut query = [0u32; 16];
    query[0] = group.as_raw_fd() as u32;
    query[1] = bpf_attach_type::BPF_CGROUP_INET_EGRESS as u32;
    query[2] = EFFECTIVE;
    let (command, len) = (bpf_cmd::BPF_PROG_QUERY as c_int, size_of_val(&query));
    // SAFETY: the array is writable for the length stated, and its pointers are null.
    unsafe { libc::syscall(libc::SYS_bpf, command, query.as_mut_ptr(), len) == 0 && query[6] > 0 }
}

/// # Safety
///
/// `attributes` is the start of `bpf_attr` for a command that returns a new descriptor, and its
/// pointers are valid. The kernel takes the rest as zero.
unsafe fn bpf<T>(command: bpf_cmd, attributes: &T) -> io::Result<OwnedFd> {
    let pointer = ptr::from_ref(attributes);
    // SAFETY: the pointer is valid for the length stated, and the caller vouches for the rest.
    let fd = unsafe { libc::syscall(libc::SYS_bpf, command as c_int, pointer, size_of::<T>()) };
    // SAFETY: the descriptor is new, so nothing else owns it.
    check(fd as isize).map(|fd| unsafe { OwnedFd::from_raw_fd(fd as c_int) })
}

/// The values of the `GATES` map, shared with the program.
pub(crate) struct GateMapping(NonNull<[Gate<AtomicU64>]>);

// SAFETY: the mapping belongs to no thread, and is written only through atomics.
unsafe impl Send for GateMapping {}
// SAFETY: as for `Send`.
unsafe impl Sync for GateMapping {}

impl GateMapping {
    /// Maps the first `count` gates. The kernel refuses to map more than `map` has.
    pub(crate) fn new(map: BorrowedFd<'_>, count: usize) -> io::Result<Self> {
        let (len, access) = (count * size_of::<Gate<u64>>(), ProtFlags::READ | ProtFlags::WRITE);
        // SAFETY: the kernel picks an address that is not in use.
        let start = unsafe { mmap(ptr::null_mut(), len, access, MapFlags::SHARED, map, 0) }?;
        let start = NonNull::new(start.cast()).ok_or(io::ErrorKind::OutOfMemory)?;
        Ok(Self(NonNull::slice_from_raw_parts(start, count)))
    }

    /// Gates that no program shares.
    #[cfg(test)]
    pub(crate) fn detached(count: usize) -> io::Result<Self> {
        let file = tempfile::tempfile()?;
        file.set_len((count * size_of::<Gate<u64>>()) as u64)?;
        Self::new(std::os::fd::AsFd::as_fd(&file), count)
    }

    #[inline]
    pub(crate) fn gates(&self) -> &[Gate<AtomicU64>] {
        // SAFETY: the mapping is page-aligned, lives as long as `self`, and holds only integers.
        unsafe { self.0.as_ref() }
    }
}

impl Drop for GateMapping {
    fn drop(&mut self) {
        // SAFETY: this is the whole mapping, and no borrow of it is left.
        _ = unsafe { munmap(self.0.as_ptr().cast(), size_of_val(self.gates())) };
    }
}

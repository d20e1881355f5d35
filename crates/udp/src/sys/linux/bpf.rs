//! Loading, attaching and pinning a program, and mapping its arrays.

use std::{
    ffi::{CStr, CString, c_int},
    fs, io,
    os::{
        fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd},
        unix::ffi::OsStrExt,
    },
    path::Path,
    ptr::{self, NonNull},
    sync::atomic::AtomicU64,
};

use aya_obj::generated::{BPF_F_XDP_HAS_FRAGS, bpf_attach_type, bpf_cmd, bpf_insn, bpf_prog_type};
use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};

use super::socket::check;
use crate::nic::layout::{Admission, Binding, FilterState, FlowId, Gate, LeaseTerms, RuleKey};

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
        let mut attributes = Load {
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
        unsafe { bpf(bpf_cmd::BPF_PROG_LOAD, &mut attributes) }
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

/// Attaches an XDP program until every copy of the link is closed, which even `SIGKILL` does.
///
/// aya's own attach falls back to netlink, which outlives the process.
pub(crate) fn link_xdp(program: BorrowedFd<'_>, ifindex: u32, native: bool) -> io::Result<OwnedFd> {
    const SKB_MODE: u32 = 1 << 1;
    const DRV_MODE: u32 = 1 << 2;

    let mode = if native { DRV_MODE } else { SKB_MODE };
    let mut attributes =
        [program.as_raw_fd() as u32, ifindex, bpf_attach_type::BPF_XDP as u32, mode];
    // SAFETY: the array is the start of `bpf_attr.link_create`, and holds no pointer.
    unsafe { bpf(bpf_cmd::BPF_LINK_CREATE, &mut attributes) }
}

/// Puts another program in a link. No packet finds the hook empty.
pub(crate) fn update_link(link: BorrowedFd<'_>, program: BorrowedFd<'_>) -> io::Result<()> {
    let mut attributes = [link.as_raw_fd() as u32, program.as_raw_fd() as u32];
    // SAFETY: the array is the start of `bpf_attr.link_update`, and holds no pointer.
    unsafe { call(bpf_cmd::BPF_LINK_UPDATE, &mut attributes) }.map(drop)
}

/// Takes a link's program off its hook, whoever else holds the link.
pub(crate) fn detach_link(link: BorrowedFd<'_>) -> io::Result<()> {
    let mut attributes = [link.as_raw_fd() as u32];
    // SAFETY: the array is `bpf_attr.link_detach`, and holds no pointer.
    unsafe { call(bpf_cmd::BPF_LINK_DETACH, &mut attributes) }.map(drop)
}

/// The id of an XDP link's program and the index of its device, which is 0 once that is gone.
pub(crate) fn describe_link(link: BorrowedFd<'_>) -> io::Result<(u32, u32)> {
    let text = describe(link)?;
    let field = |name| text.lines().find_map(|line| line.strip_prefix(name)).map(str::trim);
    let number = |name| field(name)?.parse().ok();
    let is_xdp = field("link_type:") == Some("xdp");
    let described = number("prog_id:").zip(number("ifindex:")).filter(|_| is_xdp);
    described.ok_or_else(|| io::Error::new(io::ErrorKind::InvalidInput, "it is not an XDP link"))
}

pub(crate) fn is_xdp_program(program: BorrowedFd<'_>) -> bool {
    let kind = format!("\nprog_type:\t{}\n", bpf_prog_type::BPF_PROG_TYPE_XDP as u32);
    describe(program).is_ok_and(|text| text.contains(&kind))
}

fn describe(descriptor: BorrowedFd<'_>) -> io::Result<String> {
    fs::read_to_string(format!("/proc/self/fdinfo/{}", descriptor.as_raw_fd()))
}

/// Fills one slot of an array of programs.
pub(crate) fn set_program(
    map: BorrowedFd<'_>,
    slot: u32,
    program: BorrowedFd<'_>,
) -> io::Result<()> {
    /// `bpf_attr`, as `BPF_MAP_UPDATE_ELEM` reads it.
    #[repr(C)]
    struct Update {
        map: u32,
        zero: u32,
        key: u64,
        value: u64,
    }

    let program = program.as_raw_fd();
    let key = &raw const slot as u64;
    let value = &raw const program as u64;
    let mut update = Update { map: map.as_raw_fd() as u32, zero: 0, key, value };
    // SAFETY: an array of programs has keys and values of four bytes, which the kernel only reads.
    unsafe { call(bpf_cmd::BPF_MAP_UPDATE_ELEM, &mut update) }.map(drop)
}

/// `bpf_attr`, as the commands for pinned objects read it.
#[repr(C)]
struct Pinned {
    path: u64,
    object: u32,
    flags: u32,
}

pub(crate) fn open_pinned(path: &Path) -> io::Result<OwnedFd> {
    let path = CString::new(path.as_os_str().as_bytes())?;
    let mut attributes = Pinned { path: path.as_ptr() as u64, object: 0, flags: 0 };
    // SAFETY: the path ends in a NUL, and outlives the call.
    unsafe { bpf(bpf_cmd::BPF_OBJ_GET, &mut attributes) }
}

pub(crate) fn pin(object: BorrowedFd<'_>, path: &Path) -> io::Result<()> {
    let path = CString::new(path.as_os_str().as_bytes())?;
    let object = object.as_raw_fd() as u32;
    let mut attributes = Pinned { path: path.as_ptr() as u64, object, flags: 0 };
    // SAFETY: the path ends in a NUL, and outlives the call.
    unsafe { call(bpf_cmd::BPF_OBJ_PIN, &mut attributes) }.map(drop)
}

/// Runs a program on one frame, with an `xdp_md` unless `context` is empty. Returns its verdict.
#[cfg(test)]
pub(crate) fn test_run(program: BorrowedFd<'_>, frame: &[u8], context: &[u8]) -> io::Result<u32> {
    // SAFETY: the union holds only integers.
    let mut attributes: aya_obj::generated::bpf_attr = unsafe { std::mem::zeroed() };
    attributes.test.prog_fd = program.as_raw_fd() as u32;
    attributes.test.data_in = frame.as_ptr() as u64;
    attributes.test.data_size_in = frame.len() as u32;
    attributes.test.ctx_in = if context.is_empty() { 0 } else { context.as_ptr() as u64 };
    attributes.test.ctx_size_in = context.len() as u32;
    // SAFETY: each pointer is valid for the length beside it, and the kernel sets the verdict.
    unsafe { call(bpf_cmd::BPF_PROG_TEST_RUN, &mut attributes).map(|_| attributes.test.retval) }
}

/// Counts the programs on a hook of a device or, given its descriptor, of a cgroup or a namespace.
///
/// This neither allocates nor panics, so the helper process may call it.
pub(super) fn count_programs(target: u32, attach_type: u32, flags: u32) -> io::Result<u32> {
    // The whole of `bpf_attr.query`, whose seventh word the kernel sets to the count.
    let mut query = [target, attach_type, flags, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0];
    // SAFETY: the array's pointers are null.
    unsafe { call(bpf_cmd::BPF_PROG_QUERY, &mut query) }.map(|_| query[6])
}

/// # Safety
///
/// `attributes` is the start of `bpf_attr` for the command, and its pointers are valid. The kernel
/// takes the rest as zero.
unsafe fn call<T>(command: bpf_cmd, attributes: &mut T) -> io::Result<usize> {
    let pointer = ptr::from_mut(attributes);
    let len = size_of::<T>();
    // SAFETY: the pointer is valid for the length stated, and the caller vouches for the rest.
    check(unsafe { libc::syscall(libc::SYS_bpf, command as c_int, pointer, len) } as isize)
}

/// # Safety
///
/// As for [`call`], and the command returns a new descriptor.
unsafe fn bpf<T>(command: bpf_cmd, attributes: &mut T) -> io::Result<OwnedFd> {
    // SAFETY: the caller vouches for the call. The descriptor is new, so nothing else owns it.
    unsafe { call(command, attributes).map(|fd| OwnedFd::from_raw_fd(fd as c_int)) }
}

/// A value that memory shared with the program can hold.
///
/// # Safety
///
/// Every bit pattern is valid for it, and whatever the program writes in it is atomic.
pub(crate) unsafe trait Shared: Sync {}

// SAFETY: each of these holds only atomic words, and padding that nobody writes.
unsafe impl Shared for Gate<AtomicU64> {}
// SAFETY: as above.
unsafe impl Shared for LeaseTerms<AtomicU64> {}
// SAFETY: as above.
unsafe impl Shared for qxdp_engine::LeaseBucket {}

/// The values of an array map, shared with the program.
pub(crate) struct Mapping<T: Shared>(NonNull<[T]>);

// SAFETY: the mapping belongs to no thread, and is written only through atomics.
unsafe impl<T: Shared> Send for Mapping<T> {}
// SAFETY: as for `Send`.
unsafe impl<T: Shared> Sync for Mapping<T> {}

impl<T: Shared> Mapping<T> {
    /// Maps the first `count` values. The kernel refuses to map more than `map` has.
    pub(crate) fn new(map: BorrowedFd<'_>, count: usize) -> io::Result<Self> {
        let len = count * size_of::<T>();
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel picks an address that is not in use.
        let start = unsafe { mmap(ptr::null_mut(), len, access, MapFlags::SHARED, map, 0) }?;
        let start = NonNull::new(start.cast()).ok_or(io::ErrorKind::OutOfMemory)?;
        Ok(Self(NonNull::slice_from_raw_parts(start, count)))
    }

    /// Values that no program shares.
    #[cfg(test)]
    pub(crate) fn detached(count: usize) -> io::Result<Self> {
        let file = tempfile::tempfile()?;
        file.set_len((count * size_of::<T>()) as u64)?;
        Self::new(std::os::fd::AsFd::as_fd(&file), count)
    }

    #[inline]
    pub(crate) fn values(&self) -> &[T] {
        // SAFETY: the mapping is page-aligned and lives as long as `self`, and `T` is `Shared`.
        unsafe { self.0.as_ref() }
    }
}

impl<T: Shared> Drop for Mapping<T> {
    fn drop(&mut self) {
        // SAFETY: this is the whole mapping, and no borrow of it is left.
        _ = unsafe { munmap(self.0.as_ptr().cast(), size_of_val(self.values())) };
    }
}

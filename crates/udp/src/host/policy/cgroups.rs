//! The BPF programs of the cgroups that our sockets belong to.
//!
//! A socket stays in the cgroup of the thread that made it, wherever it is passed. systemd's
//! `IPAddressDeny=` is such a program, and so is Cilium's translation of service addresses.

use std::{
    collections::HashMap,
    fs::{self, File},
    io,
    os::{
        fd::{AsFd, OwnedFd},
        unix::fs::MetadataExt,
    },
    path::{Path, PathBuf},
    sync::{Arc, Mutex, Weak},
};

use qxdp_wire::Protocol;
use rustix::fs::{Dir, FileType, Mode, OFlags, fstat, openat};

use super::{Ruling, Rulings, reader::Reader};
use crate::{lock::lock, sys::Query};

// The hooks, from `enum bpf_attach_type`.
const INGRESS: &[u32] = &[0];
const EGRESS: &[u32] = &[1];
const UDP_SENDMSG_AND_RECVMSG: &[u32] = &[14, 15, 19, 20];
const CONNECT: &[u32] = &[10, 11];
/// Counts the programs of a cgroup's ancestors too.
const EFFECTIVE: u32 = 1;

/// The search for a cgroup by its ID looks into at most this many others.
const MAX_SEARCHED: usize = 20_000;
/// The search for the mount looks at this many processes, from ours towards `init`.
const MAX_ANCESTORS: usize = 8;

const HIDDEN: Rulings = Rulings::both(Ruling::leased("a cgroup that this process cannot see"));
const UNREADABLE: Rulings = Rulings::both(Ruling::kernel("a cgroup that cannot be read"));

/// The hierarchy of cgroup v2.
pub(crate) struct Cgroups {
    /// The mounted folder, and its path in the hierarchy.
    mount: Option<(File, PathBuf)>,
    /// By ID, which is the inode of the cgroup's folder.
    in_use: Mutex<HashMap<u64, Weak<Cgroup>>>,
    reader: Arc<Reader>,
}

pub(crate) struct Cgroup {
    /// `None` if there is nothing to read.
    folder: Option<OwnedFd>,
    /// For UDP, and for TCP.
    rulings: Mutex<[Rulings; 2]>,
}

impl Cgroup {
    pub(crate) fn rulings(&self, protocol: Protocol) -> Rulings {
        lock(&self.rulings)[usize::from(protocol == Protocol::Tcp)]
    }

    fn without_folder(rulings: Rulings) -> Arc<Self> {
        Arc::new(Self { folder: None, rulings: Mutex::new([rulings; 2]) })
    }

    /// Says whether the rulings have changed.
    fn read(&self, reader: &Reader) -> bool {
        let Some(folder) = &self.folder else {
            return false;
        };
        let rulings = match read_programs(reader, folder) {
            // A cgroup that has been removed gets no new programs, and its sockets keep the old.
            Err(error) if error.raw_os_error() == Some(libc::ENOENT) => return false,
            rulings => rulings.unwrap_or([UNREADABLE; 2]),
        };
        std::mem::replace(&mut *lock(&self.rulings), rulings) != rulings
    }
}

impl Cgroups {
    /// Finds the hierarchy. Call this before dropping capabilities, since it may be another's mount.
    pub(crate) fn new(reader: Arc<Reader>) -> Self {
        Self { mount: find_mount(), in_use: Mutex::default(), reader }
    }

    /// The cgroup with this ID, or without one the cgroup of this thread.
    pub(crate) fn get(&self, id: Option<u64>) -> Arc<Cgroup> {
        let groups = fs::read_to_string("/proc/thread-self/cgroup").unwrap_or_default();
        // The kernel lists the hierarchy only once somebody has mounted it.
        let Some(own) = groups.lines().find_map(|line| line.strip_prefix("0::")) else {
            return Cgroup::without_folder(Rulings::default());
        };
        let mut in_use = lock(&self.in_use);
        let known = |id| in_use.get(&id).and_then(Weak::upgrade);
        if let Some(cgroup) = id.and_then(known) {
            return cgroup;
        }
        let Some((folder, id)) = self.open(Path::new(own), id) else {
            return Cgroup::without_folder(HIDDEN);
        };
        if let Some(cgroup) = known(id) {
            return cgroup;
        }
        let cgroup = Arc::new(Cgroup { folder: Some(folder), rulings: Mutex::new([HIDDEN; 2]) });
        cgroup.read(&self.reader);
        in_use.insert(id, Arc::downgrade(&cgroup));
        cgroup
    }

    /// Reads the programs of each cgroup that is in use, and says whether any ruling has changed.
    pub(crate) fn read_again(&self) -> bool {
        let mut cgroups = Vec::new();
        lock(&self.in_use).retain(|_, cgroup| {
            cgroups.extend(cgroup.upgrade());
            cgroup.strong_count() > 0
        });
        let mut has_changed = false;
        for cgroup in cgroups {
            has_changed |= cgroup.read(&self.reader);
        }
        has_changed
    }

    /// Most sockets are in our `own` cgroup, which spares them the search.
    fn open(&self, own: &Path, wanted: Option<u64>) -> Option<(OwnedFd, u64)> {
        let (mount, root) = self.mount.as_ref()?;
        let open = |path: &Path| {
            let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
            let folder = openat(mount, Path::new(".").join(path), flags, Mode::empty()).ok()?;
            let id = fstat(&folder).ok()?.st_ino;
            Some((folder, id))
        };
        let own = own.strip_prefix(root).ok().and_then(open);
        if wanted.is_none() || own.as_ref().map(|own| own.1) == wanted {
            return own;
        }
        let mut pending = vec![PathBuf::new()];
        for _ in 0..MAX_SEARCHED {
            let path = pending.pop()?;
            let Some((folder, id)) = open(&path) else {
                continue;
            };
            if Some(id) == wanted {
                return Some((folder, id));
            }
            for entry in Dir::read_from(&folder).ok()?.map_while(Result::ok) {
                let name = entry.file_name().to_string_lossy();
                if entry.file_type() == FileType::Directory && name != "." && name != ".." {
                    pending.push(path.join(&*name));
                }
            }
        }
        None
    }
}

/// We cannot tell what a program does, so its direction stays in the kernel.
fn read_programs(reader: &Reader, folder: &OwnedFd) -> io::Result<[Rulings; 2]> {
    let ruling = |hooks: &[u32]| {
        for &attach_type in hooks {
            let query = Query::Programs { attach_type, flags: EFFECTIVE };
            if reader.finds_program(query, folder.as_fd())? {
                return Ok(Ruling::kernel("a BPF program of the cgroup"));
            }
        }
        io::Result::Ok(Ruling::default())
    };
    let mut tcp = Rulings { inbound: ruling(INGRESS)?, outbound: ruling(EGRESS)? };
    let mut udp = tcp;
    // A program that translates addresses does so for both directions.
    udp.tighten(Rulings::both(ruling(UDP_SENDMSG_AND_RECVMSG)?));
    // A UDP socket's `connect` goes to its companion, so the kernel has applied such a program.
    tcp.outbound.tighten(ruling(CONNECT)?);
    Ok([udp, tcp])
}

/// `ip netns exec` hides the mount under a new `/sys`, but the process that ran it still has one.
fn find_mount() -> Option<(File, PathBuf)> {
    let mut process = PathBuf::from("/proc/thread-self");
    for _ in 0..MAX_ANCESTORS {
        if let Some(mount) = mount_of(&process) {
            return Some(mount);
        }
        let status = fs::read_to_string(process.join("status")).ok()?;
        let parent = status.lines().find_map(|line| line.strip_prefix("PPid:"))?;
        process = Path::new("/proc").join(parent.trim());
    }
    None
}

fn mount_of(process: &Path) -> Option<(File, PathBuf)> {
    let mounts = fs::read_to_string(process.join("mountinfo")).ok()?;
    mounts.lines().filter(|line| line.contains(" - cgroup2 ")).find_map(|line| {
        let [_, _, device, root, point, ..] = line.split(' ').collect::<Vec<_>>()[..] else {
            return None;
        };
        let folder = File::open(process.join("root").join(point.trim_start_matches('/'))).ok()?;
        // Another mount may cover this one.
        let found = folder.metadata().ok()?.dev();
        let found = format!("{}:{}", rustix::fs::major(found), rustix::fs::minor(found));
        (found == device).then(|| (folder, root.into()))
    })
}

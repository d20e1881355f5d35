//! A cgroup of a test's own, for BPF programs that judge only that test's sockets.

use std::{
    fs::{self, File},
    path::{Path, PathBuf},
    process::{self, Command},
    sync::atomic::{AtomicU32, Ordering},
    thread,
    time::Duration,
};

use crate::{
    bpf::{self, BpfLink, Hook},
    sys,
};

/// A child of this process's cgroup. Dropping it removes it, so end its processes first.
#[derive(Debug)]
pub struct Cgroup {
    path: PathBuf,
    folder: File,
}

impl Cgroup {
    /// Makes one, which needs root and a mounted cgroup v2.
    pub fn create() -> Self {
        static MADE: AtomicU32 = AtomicU32::new(0);
        let number = MADE.fetch_add(1, Ordering::Relaxed);
        let path = own_cgroup().join(format!("qxdp-lab-{}-{number}", process::id()));
        fs::create_dir(&path).expect("cannot make a cgroup: run as root");
        let cgroup = Self { folder: File::open(&path).expect("it was just made"), path };
        // Only a threaded cgroup can take one thread, and leave the other tests' threads alone.
        fs::write(cgroup.path.join("cgroup.type"), "threaded").expect("cannot set its type");
        cgroup
    }

    /// Runs `work` on this thread, inside the cgroup. Sockets that it makes stay there.
    pub fn within<T>(&self, work: impl FnOnce() -> T) -> T {
        struct Return<'a>(&'a Path);

        impl Drop for Return<'_> {
            fn drop(&mut self) {
                move_this_thread(self.0);
            }
        }

        let _return = Return(self.path.parent().expect("it is a child"));
        move_this_thread(&self.path);
        work()
    }

    /// Has `command` start inside the cgroup.
    pub fn confine<'a>(&self, command: &'a mut Command) -> &'a mut Command {
        let members = File::options().write(true).open(self.path.join("cgroup.procs"));
        sys::join_cgroup(command, members.expect("cannot open the cgroup").into());
        command
    }

    /// Drops every IP packet of more than `longest` bytes, as `IPAddressDeny=` drops by address.
    pub fn drop_packets(&self, hook: Hook, longest: u16) -> BpfLink {
        bpf::drop_in_cgroup(&self.folder, hook, longest)
    }

    /// Sends UDP over IPv4 for the port `service` to `real`, and reports replies as from `service`.
    pub fn map_port(&self, service: u16, real: u16) -> [BpfLink; 2] {
        bpf::map_port_in_cgroup(&self.folder, service, real)
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        // A thread or a process that has been told to end may take a moment to leave.
        for _ in 0..200 {
            if fs::remove_dir(&self.path).is_ok() {
                return;
            }
            thread::sleep(Duration::from_millis(10));
        }
    }
}

fn move_this_thread(cgroup: &Path) {
    fs::write(cgroup.join("cgroup.threads"), "0").expect("cannot move this thread");
}

fn own_cgroup() -> PathBuf {
    let mounts = fs::read_to_string("/proc/self/mounts").unwrap_or_default();
    let mount = mounts.lines().find_map(|line| match line.split(' ').collect::<Vec<_>>()[..] {
        [_, folder, "cgroup2", ..] => Some(folder),
        _ => None,
    });
    let groups = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let own = groups.lines().find_map(|line| line.strip_prefix("0::/")).unwrap_or_default();
    Path::new(mount.expect("cgroup v2 is not mounted")).join(own)
}

//! What a process has used, and the sizes of its buffers.

use std::{
    fs, io, mem,
    os::fd::{AsFd, AsRawFd},
};

use rustix::{
    net::sockopt::set_socket_recv_buffer_size_force,
    process::{Pid, PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open},
};

/// The CPU time of all the threads of a process, including those that have ended.
pub(crate) fn cpu_seconds_of_process(id: u32) -> io::Result<f64> {
    let mut clock = 0;
    // SAFETY: the pointer is to a live clock id.
    let error = unsafe { libc::clock_getcpuclockid(id as libc::pid_t, &mut clock) };
    if error != 0 {
        return Err(io::Error::from_raw_os_error(error));
    }
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the pointer is to a live `timespec`.
    if unsafe { libc::clock_gettime(clock, &mut time) } != 0 {
        return Err(io::Error::last_os_error());
    }
    Ok(time.tv_sec as f64 + time.tv_nsec as f64 / 1e9)
}

/// How long the living threads of a process have waited for a core.
pub(crate) fn run_queue_seconds(id: u32) -> io::Result<f64> {
    let mut nanoseconds = 0.0;
    for thread in fs::read_dir(format!("/proc/{id}/task"))? {
        // A thread may end while the folder is read.
        let times = fs::read_to_string(thread?.path().join("schedstat")).unwrap_or_default();
        nanoseconds += times.split(' ').nth(1).and_then(|time| time.parse().ok()).unwrap_or(0.0);
    }
    Ok(nanoseconds / 1e9)
}

/// The times that a thread of this process has gone to sleep.
pub(crate) fn sleeps() -> u64 {
    own_usage().ru_nvcsw as u64
}

pub(crate) fn peak_resident_mib() -> f64 {
    own_usage().ru_maxrss as f64 / 1024.0
}

/// Asks for a buffer of `bytes`, or else for the 1 MiB that needs no privilege.
pub(crate) fn enlarge_pipe(pipe: impl AsFd, bytes: libc::c_int) {
    for size in [1 << 20, bytes] {
        // SAFETY: the descriptor is open, and this command takes an integer and no pointer.
        unsafe { libc::fcntl(pipe.as_fd().as_raw_fd(), libc::F_SETPIPE_SZ, size) };
    }
}

/// Gives each socket of a child process a receive buffer of `bytes`.
pub(crate) fn enlarge_receive_buffers(child: u32, bytes: usize) -> io::Result<()> {
    let pid = Pid::from_raw(child as i32).ok_or(io::ErrorKind::InvalidInput)?;
    let process = pidfd_open(pid, PidfdFlags::empty())?;
    for entry in fs::read_dir(format!("/proc/{child}/fd"))? {
        let entry = entry?;
        let is_socket = fs::read_link(entry.path())?.to_string_lossy().starts_with("socket:");
        if is_socket && let Ok(descriptor) = entry.file_name().to_string_lossy().parse() {
            let socket = pidfd_getfd(&process, descriptor, PidfdGetfdFlags::empty())?;
            set_socket_recv_buffer_size_force(socket, bytes)?;
        }
    }
    Ok(())
}

fn own_usage() -> libc::rusage {
    // SAFETY: a zeroed `rusage` is valid.
    let mut usage = unsafe { mem::zeroed() };
    // SAFETY: the pointer is to a live `rusage`.
    unsafe { libc::getrusage(libc::RUSAGE_SELF, &mut usage) };
    usage
}

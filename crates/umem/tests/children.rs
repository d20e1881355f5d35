//! A child process must not inherit a queue's socket, or the queue stays bound while it lives.

use std::{
    fs,
    os::fd::{AsFd, AsRawFd},
    process::Command,
    thread,
};

use qxdp_lab::Lab;
use qxdp_umem::{Bind, Layout, Queue, Socket};

/// Enough memory that registering it takes longer than spawning a child.
fn open(lab: &Lab, queue: u32) -> (Queue, Socket) {
    let mut layout = Layout::default();
    layout.tx_frames = 8192;
    lab.server.within(|| Queue::open(&Bind::new("eth0", queue), layout)).unwrap()
}

/// Such as `socket:[1234]`.
fn name(socket: &Socket) -> String {
    let link = format!("/proc/self/fd/{}", socket.as_fd().as_raw_fd());
    fs::read_link(link).unwrap().display().to_string()
}

fn descriptors_of_a_child() -> String {
    let output = Command::new("ls").args(["-l", "/proc/self/fd/"]).output().unwrap();
    let listing = String::from_utf8(output.stdout).unwrap();
    assert!(listing.contains("pipe:["), "{listing}");
    listing
}

#[test]
#[ignore = "needs root"]
fn a_child_spawned_during_open_does_not_inherit_the_socket() {
    const QUEUES: u32 = 32;
    let lab = Lab::with_queues(QUEUES);
    let mut inherited = String::new();
    let sockets: Vec<_> = thread::scope(|scope| {
        let opener = scope.spawn(|| (0..QUEUES).map(|queue| name(&open(&lab, queue).1)).collect());
        while !opener.is_finished() {
            inherited += &descriptors_of_a_child();
        }
        opener.join().unwrap()
    });
    let leaked: Vec<_> = sockets.iter().filter(|&socket| inherited.contains(socket)).collect();
    assert!(leaked.is_empty(), "children inherited {leaked:?}");
}

#[test]
#[ignore = "needs root"]
fn a_queue_opens_where_seccomp_refuses_close_range() {
    let lab = Lab::pair();
    let confined = || {
        refuse_close_range_on_this_thread();
        open(&lab, 0)
    };
    let (_queue, socket) = thread::scope(|scope| scope.spawn(confined).join().unwrap());
    assert!(!descriptors_of_a_child().contains(&name(&socket)));
}

#[allow(unsafe_code)]
fn refuse_close_range_on_this_thread() {
    let step = |code: u32, k: u32, jf: u8| libc::sock_filter { code: code as u16, jt: 0, jf, k };
    let mut steps = [
        step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0),
        step(libc::BPF_JMP | libc::BPF_JEQ, libc::SYS_close_range as u32, 1),
        step(libc::BPF_RET, libc::SECCOMP_RET_ERRNO | libc::EPERM as u32, 0),
        step(libc::BPF_RET, libc::SECCOMP_RET_ALLOW, 0),
    ];
    let program = libc::sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
    let mode = libc::c_ulong::from(libc::SECCOMP_MODE_FILTER);
    // SAFETY: the program and its steps outlive the call, which copies them.
    assert_eq!(unsafe { libc::prctl(libc::PR_SET_SECCOMP, mode, &raw const program) }, 0);
}

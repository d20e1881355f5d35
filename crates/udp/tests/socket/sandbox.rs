//! System calls that a sandbox refuses.

use std::{
    thread,
    time::{Duration, Instant},
};

use qxdp_lab::Host;
use qxdp_udp::{Interface, XdpMode};

use crate::rig::{bind, kernel_socket, patiently};

#[test]
#[ignore = "needs root"]
fn a_capped_socket_sends_everything_though_its_timer_cannot_be_set() {
    const DATAGRAMS: u8 = 100;
    let host = Host::new().unwrap();
    let exchange = async || {
        let builder = Interface::builder("lo").mode(XdpMode::Off).max_rate(2_000_000);
        let nic = host.within(|| builder.open()).unwrap();
        let socket = bind(&host, &nic, "127.0.0.1:7000");
        let peer = kernel_socket(&host, "127.0.0.1:9");
        let started = Instant::now();
        for serial in 0..DATAGRAMS {
            patiently(socket.send_to(&[serial; 1200], peer.local_addr().unwrap())).await.unwrap();
        }
        for serial in 0..DATAGRAMS {
            let mut buffer = [0; 1200];
            patiently(peer.recv(&mut buffer)).await.unwrap();
            assert_eq!(buffer, [serial; 1200]);
        }
        // The cap makes these datagrams take half a second, so the task has needed its timer.
        assert!(started.elapsed() > Duration::from_millis(250), "{:?}", started.elapsed());
    };
    let confined = || {
        refuse_on_this_thread(libc::SYS_timerfd_settime);
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        runtime.block_on(exchange());
    };
    thread::scope(|scope| scope.spawn(confined).join().unwrap());
}

/// Installs a seccomp filter under which one system call fails with `EPERM`.
#[allow(unsafe_code)]
fn refuse_on_this_thread(call: libc::c_long) {
    let step = |code: u32, k: u32, jf: u8| libc::sock_filter { code: code as u16, jt: 0, jf, k };
    let mut steps = [
        step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0),
        step(libc::BPF_JMP | libc::BPF_JEQ, call as u32, 1),
        step(libc::BPF_RET, libc::SECCOMP_RET_ERRNO | libc::EPERM as u32, 0),
        step(libc::BPF_RET, libc::SECCOMP_RET_ALLOW, 0),
    ];
    let program = libc::sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
    let mode = libc::c_ulong::from(libc::SECCOMP_MODE_FILTER);
    // SAFETY: the program and its steps outlive the call, which copies them.
    assert_eq!(unsafe { libc::prctl(libc::PR_SET_SECCOMP, mode, &raw const program) }, 0);
}

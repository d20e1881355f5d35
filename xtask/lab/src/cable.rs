//! A cable that loses and reorders frames of any protocol, since not every kernel has netem.

use std::{
    io,
    os::fd::{AsRawFd, OwnedFd},
    sync::{
        Arc, Weak,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    thread,
    time::Duration,
};

use nix::{
    ifaddrs::getifaddrs,
    sys::socket::{AddressFamily, SockFlag, SockProtocol, SockType, bind, socket},
};
use rustix::net::{
    RecvFlags, SendFlags, recv, send,
    sockopt::{Timeout, set_socket_recv_buffer_size_force, set_socket_timeout},
};

use crate::host::Host;

/// A frame that is held back is released once this number of later frames have overtaken it.
const OVERTAKING_FRAMES: usize = 2;
/// A held frame is also released when no frame has come for this long.
const LONGEST_HOLD: Duration = Duration::from_millis(2);

/// Joins two hosts' `eth0` until it is dropped. Frames cross singly, with finished checksums.
#[derive(Debug)]
pub struct Cable(Arc<Faults>);

#[derive(Debug, Default)]
struct Faults {
    loss: f64,
    reordering: f64,
    lost: AtomicU64,
    reordered: AtomicU64,
}

impl Cable {
    /// `loss` and `reordering` are the shares of frames in each direction. The choice is seeded.
    ///
    /// # Errors
    ///
    /// Fails without root, or if a host already has an `eth0`.
    pub fn new(ends: [&Host; 2], loss: f64, reordering: f64) -> io::Result<Self> {
        let middle = Host::new()?;
        middle.try_run("echo 1 > /proc/sys/net/ipv6/conf/default/disable_ipv6")?;
        let open = |end: usize| {
            let device = format!("end{end}");
            middle.connect(&device, ends[end], "eth0", 1)?;
            middle.configure(&device, &[])?;
            ends[end].try_run("ethtool -K eth0 tx off")?;
            middle.within(|| packet_socket(&device)).map(Arc::new)
        };
        let sockets = [open(0)?, open(1)?];
        let faults = Arc::new(Faults { loss, reordering, ..Faults::default() });
        for end in 0..2 {
            let from = sockets[end].clone();
            let to = sockets[1 - end].clone();
            // The threads end when the cable, which holds the only strong reference, is dropped.
            let faults = Arc::downgrade(&faults);
            thread::spawn(move || carry(&from, &to, &faults, end as u64));
        }
        Ok(Self(faults))
    }

    /// The frames that the cable has dropped.
    pub fn lost(&self) -> u64 {
        self.0.lost.load(Relaxed)
    }

    /// The frames that others have overtaken.
    pub fn reordered(&self) -> u64 {
        self.0.reordered.load(Relaxed)
    }
}

fn packet_socket(device: &str) -> io::Result<OwnedFd> {
    let socket =
        socket(AddressFamily::Packet, SockType::Raw, SockFlag::SOCK_CLOEXEC, SockProtocol::EthAll)?;
    let mut addresses = getifaddrs()?.filter(|entry| entry.interface_name == device);
    let link = addresses.find_map(|entry| entry.address?.as_link_addr().copied());
    bind(socket.as_raw_fd(), &link.ok_or(io::ErrorKind::NotFound)?)?;
    set_socket_recv_buffer_size_force(&socket, 16 << 20)?;
    set_socket_timeout(&socket, Timeout::Recv, Some(LONGEST_HOLD))?;
    Ok(socket)
}

fn carry(from: &OwnedFd, to: &OwnedFd, faults: &Weak<Faults>, seed: u64) {
    let mut random = fastrand::Rng::with_seed(seed);
    let mut buffer = [0; 2048];
    let mut held: Option<Vec<u8>> = None;
    let mut overtakers = 0;
    let pass = |frame: &[u8]| _ = send(to, frame, SendFlags::empty());
    while let Some(faults) = faults.upgrade() {
        let received = recv(from, &mut buffer, RecvFlags::empty());
        match received.map(|(len, _)| &buffer[..len]) {
            Ok(_) if random.f64() < faults.loss => _ = faults.lost.fetch_add(1, Relaxed),
            Ok(frame) if held.is_none() && random.f64() < faults.reordering => {
                held = Some(frame.into());
                overtakers = 0;
            }
            Ok(frame) => {
                pass(frame);
                overtakers += 1;
            }
            Err(_) => {}
        }
        if let Some(frame) = held.take_if(|_| received.is_err() || overtakers == OVERTAKING_FRAMES)
        {
            faults.reordered.fetch_add((overtakers > 0).into(), Relaxed);
            pass(&frame);
        }
    }
}

//! Private networks for tests, benchmarks and the demo.
//!
//! Each [`Host`] is a network namespace with no name and no link to the outside. Only a file
//! descriptor and its processes hold it, so it disappears however the test ends. All addresses
//! are from the documentation ranges. Making a host needs root.
//!
//! This crate imports no other quinn-xdp crate. Helpers that tests call panic when they fail.
//!
//! ```no_run
//! use std::net::UdpSocket;
//!
//! let lab = qxdp_lab::Lab::pair();
//! let socket = lab.server.within(|| UdpSocket::bind("192.0.2.1:4433")).unwrap();
//! lab.client.run("ping -c 1 192.0.2.1");
//! ```

mod bpf;
mod bpf_fs;
mod bystander;
mod cable;
mod cgroup;
mod content;
pub mod firewalls;
mod host;
mod napi;
pub mod ngtcp2;
pub mod nics;
mod path;
mod process;
pub mod qemu;
mod relay;
mod sockets;
#[allow(unsafe_code)]
mod sys;
mod user;
pub mod wiretap;

use std::{
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    thread,
    time::{Duration, Instant},
};

use rustix::thread::{CpuSet, sched_getaffinity};

pub use bpf::{BpfLink, Hook};
pub use bpf_fs::BpfFs;
pub use bystander::Bystanders;
pub use cable::Cable;
pub use cgroup::Cgroup;
pub use content::{random_bytes, same_contents, write_random_file};
pub use host::Host;
pub use napi::set_napi;
pub use path::{Arrival, Bottleneck, Path, PathCounts, Queue};
pub use process::{Finished, Process};
pub use relay::Relay;
pub use sockets::{set_socket_option, steer_by_byte};
pub use user::new_user;

/// The server's IPv4 address in every [`Lab`].
pub const SERVER_V4: IpAddr = IpAddr::V4(Ipv4Addr::new(192, 0, 2, 1));
/// The server's IPv6 address in every [`Lab`].
pub const SERVER_V6: IpAddr = IpAddr::V6(Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, 1));

/// A server and a client, each with a device called `eth0`.
#[derive(Debug)]
pub struct Lab {
    /// Has 192.0.2.1 and 2001:db8::1.
    pub server: Host,
    /// Has 192.0.2.2 and 2001:db8::2, or behind a router 198.51.100.2 and 2001:db8:1::2.
    pub client: Host,
    router: Option<Host>,
}

impl Lab {
    /// Two hosts on a veth pair with one queue.
    pub fn pair() -> Self {
        Self::with_queues(1)
    }

    /// Two hosts on a veth pair with this many queues.
    pub fn with_queues(queues: u32) -> Self {
        Self::try_pair(queues).unwrap_or_else(|error| panic!("{error}"))
    }

    /// Like [`with_queues`](Self::with_queues), for callers that report errors.
    ///
    /// # Errors
    ///
    /// Fails without root, or if `ip` is missing.
    pub fn try_pair(queues: u32) -> io::Result<Self> {
        let server = Host::new()?;
        let client = Host::new()?;
        server.connect("eth0", &client, "eth0", queues)?;
        Self::direct(server, client)
    }

    /// Gives addresses to two hosts whose `eth0` devices are already joined.
    ///
    /// # Errors
    ///
    /// Fails if a host has no `eth0`, or the link gets no carrier.
    pub fn direct(server: Host, client: Host) -> io::Result<Self> {
        server.configure("eth0", &["192.0.2.1/24", "2001:db8::1/64"])?;
        client.configure("eth0", &["192.0.2.2/24", "2001:db8::2/64"])?;
        let lab = Self { server, client, router: None };
        lab.wait_for_carrier()?;
        Ok(lab)
    }

    /// Two hosts on a [`Cable`] with these shares of loss and reordering.
    pub fn faulty(loss: f64, reordering: f64) -> (Self, Cable) {
        let build = || {
            let server = Host::new()?;
            let client = Host::new()?;
            let cable = Cable::new([&server, &client], loss, reordering)?;
            Ok((Self::direct(server, client)?, cable))
        };
        build().unwrap_or_else(|error: io::Error| panic!("{error}"))
    }

    /// Two hosts with a router between them, whose addresses end in .254 and ::fe.
    pub fn routed() -> Self {
        let build = || {
            let server = Host::new()?;
            let client = Host::new()?;
            let router = Host::new()?;
            router.connect("to-server", &server, "eth0", 1)?;
            router.connect("to-client", &client, "eth0", 1)?;
            router.try_run(
                "echo 1 | tee /proc/sys/net/ipv4/ip_forward /proc/sys/net/ipv6/conf/all/forwarding",
            )?;
            router.configure("to-server", &["192.0.2.254/24", "2001:db8::fe/64"])?;
            router.configure("to-client", &["198.51.100.254/24", "2001:db8:1::fe/64"])?;
            server.configure("eth0", &["192.0.2.1/24", "2001:db8::1/64"])?;
            client.configure("eth0", &["198.51.100.2/24", "2001:db8:1::2/64"])?;
            server.try_run(
                "ip route add default via 192.0.2.254; ip route add default via 2001:db8::fe",
            )?;
            client.try_run(
                "ip route add default via 198.51.100.254; ip route add default via 2001:db8:1::fe",
            )?;
            let lab = Self { server, client, router: Some(router) };
            lab.wait_for_carrier().map(|()| lab)
        };
        build().unwrap_or_else(|error: io::Error| panic!("{error}"))
    }

    /// The router of a [`routed`](Self::routed) lab, with devices `to-server` and `to-client`.
    pub fn router(&self) -> &Host {
        self.router.as_ref().expect("this lab has no router")
    }

    /// Turns segmentation offload off and GRO on, so that packets cross as on a cable.
    ///
    /// # Errors
    ///
    /// Fails if `ethtool` is missing, or a device refuses.
    pub fn send_packets_singly(&self) -> io::Result<()> {
        for host in [&self.server, &self.client] {
            host.try_run("ethtool -K eth0 tx-udp-segmentation off tso off gro on")?;
        }
        Ok(())
    }

    /// Waits until the kernel has started every device, which it does in the background.
    ///
    /// # Errors
    ///
    /// Fails if a device has no carrier after 30 seconds.
    pub fn wait_for_carrier(&self) -> io::Result<()> {
        [&self.server, &self.client]
            .into_iter()
            .chain(&self.router)
            .try_for_each(Host::wait_for_carrier)
    }
}

/// The cores that this thread may run on.
///
/// # Errors
///
/// Fails if the kernel does not give the affinity.
pub fn cores() -> io::Result<Vec<usize>> {
    let allowed = sched_getaffinity(None)?;
    Ok((0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core)).collect())
}

/// Polls `condition` until it holds, and panics with `what` after 30 seconds.
pub fn eventually(what: &str, mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(30);
    while !condition() {
        assert!(Instant::now() < deadline, "timed out waiting until {what}");
        thread::sleep(Duration::from_millis(5));
    }
}

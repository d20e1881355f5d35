//! A bound port, which the stacks of its workers share.

use std::{
    io,
    net::SocketAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use qxdp_udp::{Interface, SegmentSocket};

use crate::{
    companion::Companion,
    directory::Directory,
    options::Options,
    stack::{Cookies, Nanos, Stack},
};

/// The longest packet that the rings carry.
const MAX_MTU: u32 = 9216;
/// The MTU to assume if the interface's is not known.
const ETHERNET_MTU: u32 = 1500;

/// A bound port. It is freed when its last stack and its [`ListenerGroup`](crate::ListenerGroup) end.
pub(crate) struct Port {
    pub(crate) interface: Interface,
    pub(crate) companion: Companion,
    pub(crate) local: SocketAddr,
    /// The only peer, if the port was bound in order to connect.
    pub(crate) peer: Option<SocketAddr>,
    pub(crate) directory: Arc<Directory>,
    options: Options,
    cookies: Cookies,
    /// Time 0 for all of the port's stacks, which must agree on the age of a cookie.
    epoch: Instant,
}

impl Port {
    pub(crate) fn bind(
        interface: &Interface,
        address: SocketAddr,
        peer: Option<SocketAddr>,
        workers: usize,
        options: Options,
    ) -> io::Result<Arc<Self>> {
        let companion = Companion::bind(address, peer).map_err(|error| explain(address, &error))?;
        Ok(Arc::new(Self {
            interface: interface.clone(),
            local: companion.holder.local_addr()?,
            companion,
            peer,
            directory: Arc::new(Directory::new(workers)),
            options,
            cookies: Cookies::default(),
            epoch: Instant::now(),
        }))
    }

    /// Whether the host has a policy for the port that only the kernel's own TCP can honour.
    pub(crate) fn needs_kernels_tcp(&self) -> io::Result<bool> {
        let objection = SegmentSocket::objection(&self.interface, &self.companion.holder)?;
        if let Some(cause) = objection {
            let port = self.local.port();
            tracing::info!("TCP port {port}: the kernel's TCP serves it, because of {cause}");
        }
        Ok(objection.is_some())
    }

    pub(crate) fn new_stack(&self, worker: usize) -> Stack {
        let mtu = self.interface.mtu().unwrap_or(ETHERNET_MTU).min(MAX_MTU) as usize;
        Stack::new(self.options, mtu, self.cookies.clone(), self.directory.clone(), worker)
    }

    pub(crate) fn now(&self) -> Nanos {
        self.epoch.elapsed().as_nanos() as Nanos
    }

    pub(crate) fn instant(&self, time: Nanos) -> Instant {
        self.epoch + Duration::from_nanos(time)
    }
}

/// Adds the address, and what to do, to the error of a bind.
pub(crate) fn explain(address: SocketAddr, error: &io::Error) -> io::Error {
    let advice = match error.raw_os_error() {
        Some(libc::EADDRINUSE) => ": choose another port, or end the program that `ss -tlp` names",
        Some(libc::EACCES) => ": a port below 1024 needs CAP_NET_BIND_SERVICE",
        Some(libc::EADDRNOTAVAIL) => ": use an address of this host",
        _ => "",
    };
    io::Error::new(error.kind(), format!("cannot bind TCP to {address}: {error}{advice}"))
}

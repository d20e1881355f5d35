//! The UDP ports that only older processes serve.
//!
//! The kernel gives a port's datagrams to one group of sockets, though several older processes may
//! have connections there, and the group's own process may be the first to exit. So the newest
//! process reads every port of the chain, also those that it has dropped, and passes the datagrams
//! on. It offers such a port with the rest, so that a successor can serve it again.

use std::{
    future::poll_fn,
    io::{self, IoSliceMut},
    sync::{Arc, atomic::Ordering::Relaxed},
};

use qxdp_udp::{Interface, RecvMeta, UdpSocket};
use tokio::{
    runtime::Handle,
    task::{JoinSet, coop},
};

use super::{demux::Demux, sorter::Sorter, udp_ports::UdpPort};
use crate::{Keyring, Router};

/// The most that the kernel returns for one read, with GRO.
const BUFFER_BYTES: usize = 65_535;

/// Closes when it is dropped, unless an older process still has the sockets.
pub(super) struct LeftoverPort {
    /// The predecessor's sockets.
    pub(super) port: UdpPort,
    /// The port's place in the [`Demux`].
    index: usize,
    forwarders: JoinSet<()>,
}

impl LeftoverPort {
    pub(super) fn new(index: usize, port: UdpPort) -> Self {
        Self { port, index, forwarders: JoinSet::new() }
    }

    /// Starts a task for each socket, which reads for as long as `demux` says to.
    ///
    /// `runtime` is that of the first worker.
    pub(super) fn start(
        &mut self,
        nic: &Interface,
        demux: &Arc<Demux>,
        keyring: &Keyring,
        runtime: &Handle,
    ) -> io::Result<()> {
        let _runtime = runtime.enter();
        for (slot, socket) in (0..=u8::MAX).zip(&self.port.group) {
            // The interface applies this process's filter. The port itself stays with the kernel,
            // through which the older processes answer.
            let udp = nic.socket().quic(true).worker(0).shared(true).adopt(socket.try_clone()?)?;
            udp.release();
            let sorter = Sorter::new(demux.clone(), self.index, slot, Router::new(keyring));
            self.forwarders.spawn(forward(udp, sorter, demux.clone()));
        }
        Ok(())
    }
}

async fn forward(udp: UdpSocket, sorter: Sorter, demux: Arc<Demux>) {
    let mut buffer = vec![0; BUFFER_BYTES];
    let mut meta = [RecvMeta::default()];
    loop {
        let buffers = &mut [IoSliceMut::new(&mut buffer)];
        if poll_fn(|cx| sorter.poll_recv(Some(&udp), cx, buffers, &mut meta)).await.is_err() {
            return;
        }
        // What the sorter leaves belongs to no running process, and there is no endpoint to answer it.
        let [RecvMeta { len, stride, .. }] = meta;
        demux.dropped.fetch_add(len.div_ceil(stride) as u64, Relaxed);
        coop::consume_budget().await;
    }
}

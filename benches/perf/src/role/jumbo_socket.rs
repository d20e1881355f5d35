//! quinn's own socket, with its batches of jumbo packets kept within the limit of GSO.
//!
//! quinn sends ten packets in a call whatever their size, and the kernel refuses over 64 KiB.

use std::{
    io::{self, IoSliceMut},
    net::SocketAddr,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
};

use quinn::{
    AsyncUdpSocket, UdpPoller,
    udp::{RecvMeta, Transmit},
};

/// The payload bytes of one call, in either family.
const MAX_GSO_BYTES: u16 = u16::MAX - 48;

#[derive(Debug)]
pub(super) struct JumboSocket {
    socket: Arc<dyn AsyncUdpSocket>,
    segments: usize,
}

impl JumboSocket {
    pub(super) fn new(socket: Arc<dyn AsyncUdpSocket>, largest_payload: u16) -> Self {
        Self { socket, segments: (MAX_GSO_BYTES / largest_payload).max(1).into() }
    }
}

impl AsyncUdpSocket for JumboSocket {
    fn create_io_poller(self: Arc<Self>) -> Pin<Box<dyn UdpPoller>> {
        self.socket.clone().create_io_poller()
    }

    fn try_send(&self, transmit: &Transmit<'_>) -> io::Result<()> {
        self.socket.try_send(transmit)
    }

    fn poll_recv(
        &self,
        cx: &mut Context<'_>,
        buffers: &mut [IoSliceMut<'_>],
        meta: &mut [RecvMeta],
    ) -> Poll<io::Result<usize>> {
        self.socket.poll_recv(cx, buffers, meta)
    }

    fn local_addr(&self) -> io::Result<SocketAddr> {
        self.socket.local_addr()
    }

    fn max_transmit_segments(&self) -> usize {
        self.socket.max_transmit_segments().min(self.segments)
    }

    fn max_receive_segments(&self) -> usize {
        self.socket.max_receive_segments()
    }

    fn may_fragment(&self) -> bool {
        self.socket.may_fragment()
    }
}

use std::io::{self, IoSliceMut};
use std::task::{Context, Poll};
use std::{net::SocketAddr, pin::Pin, sync::Arc};

use quinn::udp::{self, RecvMeta, Transmit};
use qxdp_quic::{QuicSocket, recv_meta_into, transmit_from};

#[derive(Debug)]
pub struct Socket(pub QuicSocket);

impl quinn::AsyncUdpSocket for Socket {
    fn create_io_poller(self: Arc<Self>) -> Pin<Box<dyn quinn::UdpPoller>> {
        Box::pin(Self(self.0.clone()))
    }

    fn try_send(&self, transmit: &Transmit) -> io::Result<()> {
        self.0.try_send(&transmit_from!(transmit))
    }

    fn poll_recv(
        &self,
        cx: &mut Context,
        bufs: &mut [IoSliceMut],
        meta: &mut [RecvMeta],
    ) -> Poll<io::Result<usize>> {
        self.0.poll_recv(cx, bufs, meta, recv_meta_into!(udp))
    }

    fn local_addr(&self) -> io::Result<SocketAddr> {
        self.0.local_addr()
    }

    fn max_transmit_segments(&self) -> usize {
        self.0.max_transmit_segments().get()
    }

    fn max_receive_segments(&self) -> usize {
        QuicSocket::RECEIVE_SEGMENTS.get()
    }

    fn may_fragment(&self) -> bool {
        self.0.may_fragment()
    }
}

impl quinn::UdpPoller for Socket {
    fn poll_writable(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        self.0.poll_writable(cx)
    }
}

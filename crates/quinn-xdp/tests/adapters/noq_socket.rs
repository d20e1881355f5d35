use std::io::{self, IoSliceMut};
use std::task::{Context, Poll};
use std::{net::SocketAddr, num::NonZeroUsize, pin::Pin};

use noq::udp::{self, RecvMeta, Transmit};
use qxdp_quic::{QuicSocket, recv_meta_into, transmit_from};

#[derive(Debug)]
pub struct Socket(pub QuicSocket);

impl noq::AsyncUdpSocket for Socket {
    fn create_sender(&self) -> Pin<Box<dyn noq::UdpSender>> {
        Box::pin(Self(self.0.clone()))
    }

    fn poll_recv(
        &mut self,
        cx: &mut Context,
        bufs: &mut [IoSliceMut],
        meta: &mut [RecvMeta],
    ) -> Poll<io::Result<usize>> {
        self.0.poll_recv(cx, bufs, meta, recv_meta_into!(udp))
    }

    fn local_addr(&self) -> io::Result<SocketAddr> {
        self.0.local_addr()
    }

    fn max_receive_segments(&self) -> NonZeroUsize {
        QuicSocket::RECEIVE_SEGMENTS
    }

    fn may_fragment(&self) -> bool {
        self.0.may_fragment()
    }
}

impl noq::UdpSender for Socket {
    fn poll_send(
        mut self: Pin<&mut Self>,
        transmit: &Transmit,
        cx: &mut Context,
    ) -> Poll<io::Result<()>> {
        self.0.poll_send(cx, &transmit_from!(transmit))
    }

    fn max_transmit_segments(&self) -> NonZeroUsize {
        self.0.max_transmit_segments()
    }
}

//! Plain UDP in batches of 32: on AF_XDP, or with `sendmmsg` and `recvmmsg`.

use std::{
    io::{self, ErrorKind},
    net::{self, SocketAddr},
    pin::pin,
    task::{Context, Poll, Waker},
};

use anyhow::Result;
use quinn_xdp::Interface;
use qxdp_udp::{Transmit, UdpSocket};

use super::{kernel, setup::Stack};
use crate::sys::{self, BATCH};

pub(super) enum Port {
    Xdp(UdpSocket),
    Kernel(net::UdpSocket, Box<[[u8; 2048]; BATCH]>),
}

impl Port {
    pub(super) fn bind(stack: Stack, nic: &Interface, address: SocketAddr) -> Result<Self> {
        if stack.is_ours() {
            Ok(Self::Xdp(nic.bind(address)?))
        } else {
            Ok(Self::Kernel(kernel::bind(address)?, Box::new([[0; 2048]; BATCH])))
        }
    }

    /// Sends datagrams from the front of `datagrams`, and returns how many.
    pub(super) async fn send(&self, datagrams: &[(&[u8], SocketAddr)]) -> io::Result<usize> {
        match self {
            Self::Kernel(socket, _) => sys::send_batch(socket, datagrams),
            Self::Xdp(socket) => {
                // The array avoids an allocation. Its spare entries are filled, and never sent.
                let transmits: [_; BATCH] = std::array::from_fn(|index| {
                    let (payload, target) = *datagrams.get(index).unwrap_or(&datagrams[0]);
                    Transmit::new(target, payload)
                });
                socket.send_batch(&transmits[..datagrams.len().min(BATCH)]).await
            }
        }
    }

    /// Shows up to a batch of datagrams to `each`. Without `wait`, there may be none.
    pub(super) async fn receive(
        &mut self,
        wait: bool,
        mut each: impl FnMut(&[u8], SocketAddr),
    ) -> io::Result<usize> {
        match self {
            Self::Kernel(socket, buffers) => {
                let each = |payload: &[u8], source: Option<_>| {
                    if let Some(source) = source {
                        each(payload, source);
                    }
                };
                match sys::receive_batch(socket, buffers, wait, each) {
                    Err(error)
                        if [ErrorKind::WouldBlock, ErrorKind::Interrupted]
                            .contains(&error.kind()) =>
                    {
                        Ok(0)
                    }
                    received => received,
                }
            }
            Self::Xdp(socket) => {
                let receive =
                    socket.recv_in_place(BATCH, |datagram| each(datagram.payload, datagram.source));
                if wait {
                    return receive.await;
                }
                // The caller seldom yields, so tokio's budget for the task would soon refuse.
                let receive = pin!(tokio::task::unconstrained(receive));
                match receive.poll(&mut Context::from_waker(Waker::noop())) {
                    Poll::Ready(received) => received,
                    Poll::Pending => Ok(0),
                }
            }
        }
    }
}

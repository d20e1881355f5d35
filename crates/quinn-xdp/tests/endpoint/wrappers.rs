//! A caller's own `AsyncUdpSocket` around ours.

use std::{
    io::{self, IoSliceMut},
    net::SocketAddr,
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    task::{Context, Poll},
};

use quinn::{
    AsyncUdpSocket, Endpoint, EndpointConfig, TokioRuntime, UdpPoller,
    udp::{RecvMeta, Transmit},
};
use quinn_xdp::XdpSocket;
use qxdp_lab::Lab;
use tokio::sync::Notify;

use crate::support::{
    End, MIB, V4, V6, connect, eth0, exchange_fast, open, serve, server_config, stock_client,
};

/// Some ten for each packet of the transfers.
const MAX_POLLS: usize = 20_000;

#[tokio::test]
#[ignore = "needs root"]
async fn a_socket_made_of_two_of_ours_waits_under_a_rate_cap() {
    let lab = Lab::pair();
    let nic = open(&lab.server, eth0().max_rate(20_000_000));
    let bind = |address| Arc::new(lab.server.within(|| XdpSocket::bind(&nic, address)).unwrap());
    let socket = Arc::new(DualStack {
        sockets: [V4, V6].map(bind),
        polls: AtomicUsize::new(0),
        livelock: Notify::new(),
    });
    let endpoint = Endpoint::new_with_abstract_socket(
        EndpointConfig::default(),
        Some(server_config()),
        socket.clone(),
        Arc::new(TokioRuntime),
    );
    let server = End { endpoint: endpoint.unwrap(), nic };
    tokio::spawn(serve(server.endpoint.clone()));

    let client = stock_client(&lab.client);
    let transfers = async {
        for address in [V4, V6] {
            exchange_fast(&[&server.nic], &connect(&client, address).await, MIB).await;
        }
    };
    tokio::select! {
        () = transfers => {}
        () = socket.livelock.notified() => panic!("livelock: {:?}", server.nic.stats()),
    }
    assert!(server.nic.stats().tx_blocked > 0);
}

/// One socket for IPv4 and one for IPv6.
#[derive(Debug)]
struct DualStack {
    sockets: [Arc<XdpSocket>; 2],
    polls: AtomicUsize,
    livelock: Notify,
}

impl AsyncUdpSocket for DualStack {
    fn create_io_poller(self: Arc<Self>) -> Pin<Box<dyn UdpPoller>> {
        let pollers = self.sockets.clone().map(AsyncUdpSocket::create_io_poller);
        Box::pin(BothWritable { pollers, socket: self })
    }

    fn try_send(&self, transmit: &Transmit<'_>) -> io::Result<()> {
        self.sockets[usize::from(transmit.destination.is_ipv6())].try_send(transmit)
    }

    fn poll_recv(
        &self,
        cx: &mut Context<'_>,
        buffers: &mut [IoSliceMut<'_>],
        meta: &mut [RecvMeta],
    ) -> Poll<io::Result<usize>> {
        let mut polls = self.sockets.iter().map(|socket| socket.poll_recv(cx, buffers, meta));
        polls.find(Poll::is_ready).unwrap_or(Poll::Pending)
    }

    fn local_addr(&self) -> io::Result<SocketAddr> {
        self.sockets[1].local_addr()
    }

    fn max_transmit_segments(&self) -> usize {
        self.sockets[0].max_transmit_segments()
    }

    fn max_receive_segments(&self) -> usize {
        self.sockets[0].max_receive_segments()
    }
}

#[derive(Debug)]
struct BothWritable {
    pollers: [Pin<Box<dyn UdpPoller>>; 2],
    socket: Arc<DualStack>,
}

impl UdpPoller for BothWritable {
    fn poll_writable(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        // quinn retries without yielding, so only the poller can give the test its thread back.
        if self.socket.polls.fetch_add(1, Relaxed) > MAX_POLLS {
            self.socket.livelock.notify_one();
            return Poll::Pending;
        }
        let [v4, v6] = self.pollers.each_mut().map(|poller| poller.as_mut().poll_writable(cx));
        if v4?.is_ready() & v6?.is_ready() { Poll::Ready(Ok(())) } else { Poll::Pending }
    }
}

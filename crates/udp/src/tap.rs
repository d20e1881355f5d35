//! Showing traffic to the caller, for capture.

use std::{
    fmt,
    net::{self, SocketAddr},
    sync::Arc,
};

use qxdp_wire::{Datagram, Flow, Template};

/// Which way a tapped frame is going.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// From the network.
    Received,
    /// To the network.
    Sent,
}

type Observer = dyn Fn(Direction, &[u8]) + Send + Sync;

#[derive(Clone)]
pub(crate) struct Tap(Arc<Observer>);

impl Tap {
    pub(crate) fn new(tap: impl Fn(Direction, &[u8]) + Send + Sync + 'static) -> Self {
        Self(Arc::new(tap))
    }

    pub(crate) fn frame(&self, direction: Direction, frame: &[u8]) {
        self.0(direction, frame);
    }

    /// Shows a datagram of the kernel's, whose real headers we never see.
    pub(crate) fn datagram(&self, direction: Direction, datagram: &Datagram<'_>) {
        let plain = |address: SocketAddr| (address.ip().to_canonical(), address.port()).into();
        let mut flow = Flow::new(plain(datagram.source), plain(datagram.destination));
        if flow.source.ip().is_unspecified() {
            flow.source = source_for(datagram.destination, flow);
        }
        let Some(template) = Template::new(&flow) else {
            return;
        };
        let mut frame = vec![0; template.header_len() + datagram.payload.len()];
        if template.emit(&mut frame, datagram.payload, datagram.ecn).is_some() {
            self.frame(direction, &frame);
        }
    }
}

impl fmt::Debug for Tap {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Tap")
    }
}

/// The source that the kernel picks for a peer. Connecting a UDP socket sends nothing.
fn source_for(peer: SocketAddr, flow: Flow) -> SocketAddr {
    let (any, peer) = match flow.destination {
        SocketAddr::V4(_) => (net::Ipv4Addr::UNSPECIFIED.into(), flow.destination),
        SocketAddr::V6(_) => (net::Ipv6Addr::UNSPECIFIED.into(), peer),
    };
    let picked = net::UdpSocket::bind(SocketAddr::new(any, 0))
        .and_then(|socket| socket.connect(peer).and_then(|()| socket.local_addr()));
    SocketAddr::new(picked.map_or(any, |local| local.ip()), flow.source.port())
}

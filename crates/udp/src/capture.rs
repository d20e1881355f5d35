//! Showing traffic to the caller, for capture.

use std::{
    collections::HashMap,
    fmt,
    net::{self, IpAddr, SocketAddr},
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{Arc, Mutex, Once},
    time::{Duration, Instant},
};

use qxdp_engine::{Direction, Tap};
use qxdp_wire::{Datagram, Flow, Template};

use crate::lock::lock;

/// For how many peers, and for how long, the source address that the kernel picks is remembered.
const MAX_SOURCES: usize = 4096;
const SOURCE_TIME: Duration = Duration::from_secs(1);

/// A caller's tap, and what it takes to show it the kernel path too.
#[derive(Clone)]
pub(crate) struct Capture {
    pub(crate) tap: Tap,
    sources: Arc<Mutex<HashMap<IpAddr, (IpAddr, Instant)>>>,
}

impl Capture {
    /// A panic in `tap` goes no further, since it may run on a thread or a task of ours.
    pub(crate) fn new(tap: impl Fn(Direction, &[u8]) + Send + Sync + 'static) -> Self {
        let warning = Once::new();
        let guarded = move |direction, frame: &[u8]| {
            if catch_unwind(AssertUnwindSafe(|| tap(direction, frame))).is_err() {
                warning.call_once(|| tracing::warn!("the tap has panicked; traffic goes on"));
            }
        };
        Self { tap: Arc::new(guarded), sources: Arc::default() }
    }

    /// Shows a datagram of the kernel's, whose real headers we never see.
    pub(crate) fn datagram(&self, direction: Direction, datagram: &Datagram<'_>) {
        let plain = |address: SocketAddr| (address.ip().to_canonical(), address.port()).into();
        let mut flow = Flow::new(plain(datagram.source), plain(datagram.destination));
        if flow.source.ip().is_unspecified() {
            let peer =
                if flow.destination.is_ipv4() { flow.destination } else { datagram.destination };
            flow.source = SocketAddr::new(self.source_for(peer), flow.source.port());
        }
        let Some(template) = Template::new(&flow) else {
            return;
        };
        let mut frame = vec![0; template.header_len() + datagram.payload.len()];
        if template.emit(&mut frame, datagram.payload, datagram.ecn).is_some() {
            (self.tap)(direction, &frame);
        }
    }

    /// The source that the kernel picks for a peer. Connecting a UDP socket sends nothing.
    fn source_for(&self, peer: SocketAddr) -> IpAddr {
        let mut sources = lock(&self.sources);
        if let Some(&(source, _)) =
            sources.get(&peer.ip()).filter(|(_, at)| at.elapsed() < SOURCE_TIME)
        {
            return source;
        }
        let any = match peer {
            SocketAddr::V4(_) => net::Ipv4Addr::UNSPECIFIED.into(),
            SocketAddr::V6(_) => net::Ipv6Addr::UNSPECIFIED.into(),
        };
        let picked = net::UdpSocket::bind(SocketAddr::new(any, 0))
            .and_then(|socket| socket.connect(peer).and_then(|()| socket.local_addr()));
        let source = picked.map_or(any, |local| local.ip());
        if sources.len() >= MAX_SOURCES {
            sources.clear();
        }
        sources.insert(peer.ip(), (source, Instant::now()));
        source
    }
}

impl fmt::Debug for Capture {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Capture")
    }
}

//! The kernel socket beside each of ours.

use std::{
    io,
    net::{self, IpAddr, SocketAddr},
    sync::{
        Mutex,
        atomic::{AtomicU64, Ordering},
    },
};

use qxdp_wire::{Datagram, Ecn, Verify};
use socket2::{Domain, Socket, Type};
use tokio::io::{Interest, unix::AsyncFd};

use crate::{
    Direction, Error,
    control::routes::{FamilyOptions, SocketOptions},
    interface::Common,
    lock,
    rx::{Claim, Drained},
    stats::Counters,
    sys, widen,
};

/// Whole transfers can come this way. Without `CAP_NET_ADMIN`, `rmem_max` and `wmem_max` cap it.
const BUFFER: i32 = 8 << 20;
/// Datagrams read in one go, filtered ones included.
const MAX_READS: usize = 64;
const UDP_GRO: i32 = 104;

pub(crate) fn bind(address: SocketAddr) -> Result<net::UdpSocket, Error> {
    bind_with(address, |_| Ok(())).map(Socket::into).map_err(|error| Error::Bind { address, error })
}

pub(super) fn bind_dual_stack(address: SocketAddr) -> Result<net::UdpSocket, Error> {
    let prepare =
        |socket: &Socket| if address.is_ipv6() { socket.set_only_v6(false) } else { Ok(()) };
    bind_with(address, prepare).map(Socket::into).map_err(|error| Error::Bind { address, error })
}

/// Binds `count` sockets that share a port, and between which the kernel divides the peers.
pub(super) fn bind_group(
    address: SocketAddr,
    count: usize,
    only_v6: bool,
) -> Result<Vec<net::UdpSocket>, Error> {
    let restrict = |socket: &Socket| if only_v6 { socket.set_only_v6(true) } else { Ok(()) };
    let group = || {
        // The first is bound alone, so that a port in use is noticed.
        let first = bind_with(address, restrict)?;
        first.set_reuse_port(count > 1)?;
        let local = first.local_addr()?.as_socket().unwrap_or(address);
        let others = (1..count).map(|_| {
            bind_with(local, |socket| socket.set_reuse_port(true).and_then(|()| restrict(socket)))
        });
        [Ok(first)]
            .into_iter()
            .chain(others)
            .map(|socket| socket.map(Socket::into))
            .collect::<io::Result<_>>()
    };
    group().map_err(|error| Error::Bind { address, error })
}

fn bind_with(
    address: SocketAddr,
    prepare: impl FnOnce(&Socket) -> io::Result<()>,
) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(address), Type::DGRAM, None)?;
    prepare(&socket)?;
    for (forced, capped) in
        [(libc::SO_RCVBUFFORCE, libc::SO_RCVBUF), (libc::SO_SNDBUFFORCE, libc::SO_SNDBUF)]
    {
        let set = |name| sys::set_option(&socket, libc::SOL_SOCKET, name, BUFFER);
        _ = set(forced).or_else(|_| set(capped));
    }
    socket.bind(&address.into())?;
    Ok(socket)
}

pub(super) struct Companion {
    pub(super) socket: AsyncFd<Socket>,
    pub(super) claim: Claim,
    pub(super) options: SocketOptions,
    /// The kernel then drops other senders' datagrams, which we do not imitate.
    pub(super) connected: bool,
    /// The times that the driver has seen it become readable, and that count as of the last read
    /// that found it empty. While they are equal, it costs no system call.
    signals: AtomicU64,
    emptied: AtomicU64,
    reader: Mutex<Reader>,
}

struct Reader {
    buffer: Box<[u8]>,
    drops: u32,
}

impl Companion {
    pub(super) fn new(socket: Socket, quic: bool) -> io::Result<Self> {
        let local = socket.local_addr()?.as_socket().ok_or(io::ErrorKind::InvalidInput)?;
        configure(&socket, local, quic)?;
        let options = read_options(&socket, local)?;
        Ok(Self {
            claim: Claim {
                local,
                dual_stack: local.is_ipv6() && !socket.only_v6()?,
                device: options.device,
                verify: if quic { Verify::Headers } else { Verify::All },
            },
            options,
            connected: socket.peer_addr().is_ok(),
            signals: AtomicU64::new(1),
            emptied: AtomicU64::new(0),
            reader: Mutex::new(Reader { buffer: vec![0; 1 << 16].into(), drops: 0 }),
            socket: sys::register(socket, Interest::READABLE | Interest::WRITABLE)?,
        })
    }

    pub(super) fn send(
        &self,
        payload: &[u8],
        destination: SocketAddr,
        source: Option<IpAddr>,
        ecn: Ecn,
    ) -> io::Result<()> {
        let class = self.options.for_peer(destination.ip()).class | ecn as u8;
        sys::send(self.socket.get_ref(), payload, destination, source, class)
    }

    pub(super) fn signal(&self) {
        self.signals.fetch_add(1, Ordering::SeqCst);
    }

    #[inline]
    pub(super) fn may_be_readable(&self) -> bool {
        self.signals.load(Ordering::SeqCst) != self.emptied.load(Ordering::SeqCst)
    }

    #[cold]
    pub(super) fn drain(
        &self,
        max: usize,
        common: &Common,
        counters: &Counters,
        each: &mut impl FnMut(&Datagram<'_>),
    ) -> io::Result<Drained> {
        let reader = &mut *lock(&self.reader);
        let mut delivered = 0;
        for _ in 0..MAX_READS {
            // Taken before the read, so that the driver's news of a later arrival is kept.
            let signals = self.signals.load(Ordering::SeqCst);
            let received = match sys::receive(self.socket.get_ref(), &mut reader.buffer) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    self.emptied.store(signals, Ordering::SeqCst);
                    return Ok(Drained { delivered, more: false });
                }
                Err(_) if delivered > 0 => break,
                received => received?,
            };
            if let Some(drops) = received.drops {
                let earlier = std::mem::replace(&mut reader.drops, drops);
                counters.rx_dropped_companion.add(drops.wrapping_sub(earlier) as usize);
            }
            if !common.filter.admits(received.source.ip(), common.now(), counters) {
                continue;
            }
            let mut destination = self.claim.local;
            match received.destination {
                Some(ip) if destination.is_ipv6() => destination.set_ip(widen(ip).into()),
                Some(ip) => destination.set_ip(ip),
                None => {}
            }
            let (ecn, payload) =
                (Ecn::from_bits(received.traffic_class), &reader.buffer[..received.len]);
            let datagram = Datagram::new(received.source, destination, ecn, payload);
            counters.rx_kernel_packets.add(1);
            counters.rx_kernel_bytes.add(payload.len());
            if let Some(tap) = &common.tap {
                tap.datagram(Direction::Received, &datagram);
            }
            each(&datagram);
            delivered += 1;
            if delivered == max {
                break;
            }
        }
        Ok(Drained { delivered, more: true })
    }
}

fn configure(socket: &Socket, local: SocketAddr, quic: bool) -> io::Result<()> {
    let set = |level, name, value| sys::set_option(socket, level, name, value);
    socket.set_nonblocking(true)?;
    set(libc::SOL_SOCKET, libc::SO_RXQ_OVFL, 1)?;
    set(libc::IPPROTO_UDP, UDP_GRO, 0)?;
    set(libc::IPPROTO_IP, libc::IP_RECVTOS, 1)?;
    if quic {
        // QUIC finds the path's MTU itself, so set don't-fragment and ignore what ICMP claims.
        set(libc::IPPROTO_IP, libc::IP_MTU_DISCOVER, libc::IP_PMTUDISC_PROBE)?;
    }
    if local.is_ipv4() {
        return set(libc::IPPROTO_IP, libc::IP_PKTINFO, 1);
    }
    if quic {
        set(libc::IPPROTO_IPV6, libc::IPV6_MTU_DISCOVER, libc::IPV6_PMTUDISC_PROBE)?;
        set(libc::IPPROTO_IPV6, libc::IPV6_DONTFRAG, 1)?;
    }
    set(libc::IPPROTO_IPV6, libc::IPV6_RECVPKTINFO, 1)?;
    set(libc::IPPROTO_IPV6, libc::IPV6_RECVTCLASS, 1)
}

fn read_options(socket: &Socket, local: SocketAddr) -> io::Result<SocketOptions> {
    const SO_BINDTOIFINDEX: i32 = 62;
    let read = |socket: &Socket, level, name| {
        sys::option(socket, level, name).map_or(0, u32::from_ne_bytes)
    };
    // The kernel reports its default for a hop limit that was never set.
    let fresh = Socket::new(Domain::for_address(local), Type::DGRAM, None)?;
    let family = |level, class, hops| FamilyOptions {
        class: read(socket, level, class) as u8 & !0b11,
        hop_limit: Some(read(socket, level, hops))
            .filter(|&limit| limit != read(&fresh, level, hops))
            .map(|limit| limit as u8),
    };
    Ok(SocketOptions {
        port: local.port(),
        uid: rustix::fs::fstat(socket)?.st_uid,
        mark: socket.mark()?,
        device: Some(read(socket, libc::SOL_SOCKET, SO_BINDTOIFINDEX)).filter(|&index| index != 0),
        v4: family(libc::IPPROTO_IP, libc::IP_TOS, libc::IP_TTL),
        v6: family(libc::IPPROTO_IPV6, libc::IPV6_TCLASS, libc::IPV6_UNICAST_HOPS),
    })
}

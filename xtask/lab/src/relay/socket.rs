//! A relay's IPv4 socket: times of arrival, ECN, and many datagrams for each system call.

use std::{
    io::{self, IoSlice, IoSliceMut},
    net::{SocketAddr, UdpSocket},
    os::fd::AsRawFd,
    time::{Duration, Instant, SystemTime},
};

use nix::{
    cmsg_space,
    sys::{
        socket::{
            ControlMessage, ControlMessageOwned, MsgFlags, SockaddrIn, SockaddrStorage, recvmsg,
            sendmsg, setsockopt, sockopt,
        },
        time::TimeSpec,
    },
};

/// Room for the datagrams that GRO has merged.
pub(super) const BUFFER_BYTES: usize = 1 << 16;

const RECEIVE_BUFFER_BYTES: usize = 32 << 20;
/// A sender that is faster than the relay must not keep it from delivering.
const MOST_READS: usize = 4096;
/// The bounds of what GSO takes in one call.
const MOST_SEGMENTS: usize = 64;
const MOST_TRAIN_BYTES: usize = 65_000;
/// The ECN field of the type of service. With both bits set, it is the mark of congestion.
const ECN_BITS: u8 = 0b11;
/// How far the wall clock may stray from its pairing with the monotonic clock.
const MOST_SKEW: Duration = Duration::from_micros(100);

#[derive(Debug)]
pub(super) struct Datagram {
    pub(super) payload: Vec<u8>,
    pub(super) type_of_service: u8,
}

impl Datagram {
    pub(super) fn allows_ecn(&self) -> bool {
        self.type_of_service & ECN_BITS != 0
    }

    pub(super) fn mark_congestion(&mut self) {
        self.type_of_service |= ECN_BITS;
    }
}

#[derive(Debug)]
pub(super) struct Socket {
    socket: UdpSocket,
    last_arrival: Instant,
}

impl Socket {
    pub(super) fn bind(address: &str) -> io::Result<Self> {
        let socket = UdpSocket::bind(address)?;
        if setsockopt(&socket, sockopt::RcvBufForce, &RECEIVE_BUFFER_BYTES).is_err() {
            setsockopt(&socket, sockopt::RcvBuf, &RECEIVE_BUFFER_BYTES)?;
        }
        setsockopt(&socket, sockopt::ReceiveTimestampns, &true)?;
        setsockopt(&socket, sockopt::IpRecvTos, &true)?;
        setsockopt(&socket, sockopt::UdpGroSegment, &true)?;
        Ok(Self { socket, last_arrival: Instant::now() })
    }

    pub(super) fn local_addr(&self) -> io::Result<SocketAddr> {
        self.socket.local_addr()
    }

    /// Gives `take` each waiting datagram, with its time of arrival and its source. Never blocks.
    pub(super) fn receive(
        &mut self,
        clock: &Clock,
        buffer: &mut [u8],
        mut take: impl FnMut(Instant, SocketAddr, Datagram),
    ) {
        let mut control = cmsg_space!(TimeSpec, i32, i32);
        for _ in 0..MOST_READS {
            let mut buffers = [IoSliceMut::new(buffer)];
            let flags = MsgFlags::MSG_DONTWAIT;
            let received = recvmsg::<SockaddrIn>(
                self.socket.as_raw_fd(),
                &mut buffers,
                Some(&mut control),
                flags,
            );
            let Ok(message) = received else { return };
            let Some(source) = message.address else { continue };

            let len = message.bytes;
            let mut segment_len = len;
            let mut arrival = Instant::now();
            let mut type_of_service = 0;
            for control in message.cmsgs().into_iter().flatten() {
                match control {
                    ControlMessageOwned::ScmTimestampns(stamp) => {
                        arrival = clock.instant_of(SystemTime::UNIX_EPOCH + Duration::from(stamp));
                    }
                    ControlMessageOwned::UdpGroSegments(len) => segment_len = len as usize,
                    ControlMessageOwned::Ipv4Tos(value) => type_of_service = value,
                    _ => {}
                }
            }
            // Whatever the wall clock does, datagrams keep their order and none is from the future.
            let arrival = arrival.clamp(self.last_arrival, Instant::now());
            self.last_arrival = arrival;
            for payload in buffer[..len].chunks(segment_len.max(1)) {
                take(arrival, source.into(), Datagram { payload: payload.into(), type_of_service });
            }
        }
    }

    /// Sends datagrams in their order. Like a network, it does not report those that it loses.
    pub(super) fn send<'a>(
        &self,
        target: SocketAddr,
        datagrams: impl Iterator<Item = &'a Datagram>,
    ) {
        let datagrams: Vec<&Datagram> = datagrams.collect();
        let are_alike = |first: &&Datagram, second: &&Datagram| {
            first.payload.len() == second.payload.len()
                && first.type_of_service == second.type_of_service
        };
        for alike in datagrams.chunk_by(are_alike) {
            let segments = (MOST_TRAIN_BYTES / alike[0].payload.len()).clamp(1, MOST_SEGMENTS);
            for train in alike.chunks(segments) {
                self.send_train(target, train);
            }
        }
    }

    fn send_train(&self, target: SocketAddr, train: &[&Datagram]) {
        let payloads: Vec<_> =
            train.iter().map(|datagram| IoSlice::new(&datagram.payload)).collect();
        let segment_len = train[0].payload.len() as u16;
        let mut control = vec![ControlMessage::Ipv4Tos(&train[0].type_of_service)];
        if train.len() > 1 {
            control.push(ControlMessage::UdpGsoSegments(&segment_len));
        }
        let target = SockaddrStorage::from(target);
        _ = sendmsg(self.socket.as_raw_fd(), &payloads, &control, MsgFlags::empty(), Some(&target));
    }
}

/// Turns the kernel's stamps, which are by the wall clock, into instants. All the sockets of a path
/// share one, so that the stamps of different flows keep their order.
#[derive(Debug)]
pub(super) struct Clock {
    monotonic: Instant,
    wall: SystemTime,
}

impl Clock {
    pub(super) fn new() -> Self {
        Self { monotonic: Instant::now(), wall: SystemTime::now() }
    }

    /// Pairs the clocks again if the wall clock has been set, or the last pairing was held up.
    pub(super) fn follow(&mut self) {
        let before = Instant::now();
        let wall = SystemTime::now();
        let after = Instant::now();
        if !(before - MOST_SKEW..=after + MOST_SKEW).contains(&self.instant_of(wall)) {
            *self = Self { monotonic: before, wall };
        }
    }

    fn instant_of(&self, time: SystemTime) -> Instant {
        match time.duration_since(self.wall) {
            Ok(later) => self.monotonic + later,
            Err(earlier) => self.monotonic - earlier.duration(),
        }
    }
}

//! quinn-udp's calls and tokio's timer, for a build without AF_XDP.

pub(crate) mod nic;

use std::{
    io::{self, IoSliceMut},
    net::SocketAddr,
    pin::Pin,
    task::Context,
    time::Duration,
};

use quinn_udp::{EcnCodepoint, UdpSocketState};
use qxdp_engine::Transmit;
use socket2::{SockRef, Socket};
use tokio::{net::UdpSocket, time::Sleep};

use super::{Details, Received};
use crate::{error::Error, options::Options};

/// Only Linux divides a port's flows by `SO_REUSEPORT`. So here the members of a group are copies
/// of one kernel socket, and whichever reads it deals the datagrams.
pub(crate) const HAS_REUSE_PORT_GROUPS: bool = false;
pub(crate) const RECEIVE_BATCH: usize = quinn_udp::BATCH_SIZE;
pub(crate) const EMSGSIZE: i32 = error_number(90, 40, 10_040);
pub(crate) const EDESTADDRREQ: i32 = error_number(89, 39, 10_039);
pub(crate) const EPERM: i32 = 1;

/// The most that macOS grants by default. Linux caps it at `rmem_max` and `wmem_max`.
const BUFFER_BYTES: usize = 6 << 20;

const fn error_number(linux: i32, bsd: i32, windows: i32) -> i32 {
    if cfg!(windows) {
        windows
    } else if cfg!(any(target_os = "linux", target_os = "android")) {
        linux
    } else {
        bsd
    }
}

/// Refuses the options that this build can never honour, and that a fallback must not pass over.
pub(crate) fn check_options(options: &Options) -> Result<(), Error> {
    // A rate cap needs a finer timer than these platforms are sure to have.
    if options.max_rate.is_some() {
        let advice = "leave `max_rate` out in this build";
        return Err(Error::KernelOnly { what: "a cap on the sending rate", advice });
    }
    if options.chains_programs() {
        let advice = "leave `next_program` and `pin_program` out in this build";
        return Err(Error::KernelOnly { what: "sharing the XDP hook", advice });
    }
    Ok(())
}

pub(crate) fn enlarge_buffers(socket: &Socket) {
    _ = socket.set_recv_buffer_size(BUFFER_BYTES);
    _ = socket.set_send_buffer_size(BUFFER_BYTES);
}

pub(crate) fn join_group(member: &Socket, _new: Socket) -> io::Result<Socket> {
    member.try_clone()
}

pub(crate) fn is_udp(socket: &Socket) -> bool {
    socket.r#type().is_ok_and(|kind| kind == socket2::Type::DGRAM)
}

pub(crate) fn is_reusable(socket: &Socket) -> bool {
    socket.reuse_address().unwrap_or(false)
}

/// Nothing here depends on who made a socket.
pub(crate) fn identity_of(_: &Socket) -> Option<u64> {
    None
}

pub(crate) fn is_in_group(_: &Socket, is_workers: bool) -> io::Result<bool> {
    Ok(is_workers)
}

/// Not every route can segment, and the platforms say so in different ways.
pub(crate) fn may_be_gso_failure(_: &io::Error) -> bool {
    true
}

pub(crate) struct UdpCalls(UdpSocketState);

impl UdpCalls {
    pub(crate) fn configure(socket: &Socket, _: SocketAddr, _quic: bool) -> io::Result<Self> {
        UdpSocketState::new(socket.into()).map(Self)
    }

    pub(crate) fn may_fragment(&self) -> bool {
        self.0.may_fragment()
    }

    pub(crate) fn max_segments(&self) -> usize {
        self.0.max_gso_segments().min(Transmit::MAX_SEGMENTS)
    }

    pub(crate) fn send(
        &self,
        socket: &UdpSocket,
        transmit: &Transmit<'_>,
        _traffic_class: u8,
    ) -> io::Result<()> {
        let Transmit { destination, source_ip, ecn, contents, segment_size, .. } = *transmit;
        // The BSDs refuse an address on a connected socket, and quinn-udp always gives one.
        let is_bsd = !cfg!(any(target_os = "linux", windows));
        if is_bsd && socket.peer_addr().is_ok_and(|peer| peer == destination) {
            return SockRef::from(socket).send(contents).map(drop);
        }
        let ecn = EcnCodepoint::from_bits(ecn as u8);
        let src_ip = source_ip.filter(|ip| !ip.is_unspecified());
        let transmit = quinn_udp::Transmit { destination, ecn, contents, segment_size, src_ip };
        self.0.try_send(socket.into(), &transmit)
    }

    /// Only a flow that wants to return to a ring asks, and this build has no rings.
    pub(crate) fn is_drained(&self, _: &UdpSocket) -> bool {
        false
    }

    pub(crate) fn receive(
        &self,
        socket: &UdpSocket,
        buffers: &mut [IoSliceMut<'_>],
        mut each: impl FnMut(&mut [IoSliceMut<'_>], usize, Received),
    ) -> io::Result<usize> {
        let wanted = buffers.len().min(RECEIVE_BATCH);
        let mut messages = [quinn_udp::RecvMeta::default(); RECEIVE_BATCH];
        let count = match self.0.recv(socket.into(), &mut buffers[..wanted], &mut messages) {
            // Windows tells even a socket without a peer what ICMP reports. Linux would not.
            Err(error)
                if error.kind() != io::ErrorKind::WouldBlock && socket.peer_addr().is_err() =>
            {
                return Err(io::ErrorKind::Interrupted.into());
            }
            outcome => outcome?,
        };
        for (index, message) in messages[..count].iter().enumerate() {
            let details = Details {
                destination: message.dst_ip,
                traffic_class: message.ecn.map_or(0, |ecn| ecn as u8),
                segment_size: Some(message.stride).filter(|&stride| stride > 0),
                ..Details::default()
            };
            each(buffers, index, Received { len: message.len, source: message.addr, details });
        }
        Ok(count)
    }
}

/// Is set only while polling senders take turns, so other programs need no timers in their runtime.
pub(crate) struct Timer(Option<Pin<Box<Sleep>>>);

impl Timer {
    pub(crate) fn new() -> io::Result<Self> {
        Ok(Self(None))
    }

    pub(crate) fn set(&mut self, delay: Duration, cx: &mut Context<'_>) -> io::Result<()> {
        // A sleep wakes only a task that has polled it.
        if self.0.insert(Box::pin(tokio::time::sleep(delay))).as_mut().poll(cx).is_ready() {
            cx.waker().wake_by_ref();
        }
        Ok(())
    }

    pub(crate) fn has_fired(&mut self, cx: &mut Context<'_>) -> io::Result<bool> {
        Ok(self.0.take_if(|sleep| sleep.as_mut().poll(cx).is_ready()).is_some())
    }
}

/// A network device, of which this build can ask nothing.
pub(crate) enum Ethtool {}

impl Ethtool {
    pub(crate) fn new(_name: &str) -> io::Result<Self> {
        Err(io::ErrorKind::Unsupported.into())
    }

    pub(crate) fn is_running(&self) -> io::Result<bool> {
        match *self {}
    }

    pub(crate) fn mtu(&self) -> io::Result<u32> {
        match *self {}
    }
}

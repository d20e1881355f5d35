//! The rings for a TCP stack in user space. To the engine, segments are the payloads of datagrams.

use std::{
    fmt, io,
    net::{IpAddr, SocketAddr, TcpListener},
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    task::{Context, Waker},
};

use qxdp_engine::{Claim, Direction, KickTiming, SendingSocket, Transmit};
use qxdp_wire::{Datagram, Ecn, Flow, Protocol, Template};
use socket2::SockRef;
use tokio::runtime::Handle;

use crate::{
    error::Error,
    interface::Interface,
    nic::SocketOptions,
    socket::{burst::SendError, membership::Membership, waiters::Readers},
};

/// Where a TCP header has its checksum.
const CHECKSUM_BYTES: Range<usize> = 16..18;

/// A TCP segment for [`SegmentSocket::send`].
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Segment<'a> {
    /// Our address.
    pub source: IpAddr,
    /// The peer, as the socket reports it.
    pub destination: SocketAddr,
    /// The TCP header, with a checksum of zero, and the data.
    pub bytes: &'a [u8],
    /// It must take the kernel, as the reply to a segment that NAT may have translated.
    pub through_kernel: bool,
}

impl<'a> Segment<'a> {
    /// A segment that may take AF_XDP.
    pub fn new(source: IpAddr, destination: SocketAddr, bytes: &'a [u8]) -> Self {
        Self { source, destination, bytes, through_kernel: false }
    }
}

/// Sends and receives the TCP segments of one port, beside an interface's UDP sockets.
///
/// It has no protocol and no companion. The caller keeps the kernel from answering on the port, and
/// carries what AF_XDP cannot through a raw socket. `qxdp-tcp` does all of that.
///
/// One task drives it. Its segments count in [`Stats`](crate::Stats) as datagrams.
pub struct SegmentSocket {
    member: Membership,
    claim: Claim,
    has_warned_of_ipsec: AtomicBool,
}

impl SegmentSocket {
    /// False if the interface will never use AF_XDP, as after a fallback.
    pub fn is_possible(interface: &Interface) -> bool {
        interface.state.attached().is_some()
    }

    /// The part of the host's policy that only the kernel's own TCP can honour for the port of
    /// `holder`, if there is one. It completes a sentence that ends in "because of".
    ///
    /// # Errors
    ///
    /// If the address or the options of `holder` cannot be read.
    pub fn objection(
        interface: &Interface,
        holder: &TcpListener,
    ) -> Result<Option<&'static str>, Error> {
        let (claim, _) = describe(holder, None, None).map_err(failed)?;
        Ok(interface.state.attached().and_then(|attached| attached.objection_to_tcp(claim)))
    }

    /// Steers the address and port of `holder` to the current tokio runtime.
    ///
    /// With a `peer`, it takes only that flow. The sockets of several workers divide the flows.
    ///
    /// # Errors
    ///
    /// Outside a runtime, where that is not [possible](Self::is_possible), for a worker that the
    /// interface lacks, or for a `holder` of another network namespace.
    pub fn claim(
        interface: &Interface,
        holder: &TcpListener,
        peer: Option<SocketAddr>,
        worker: Option<usize>,
    ) -> Result<Self, Error> {
        let runtime = Handle::try_current().map_err(|_| Error::NoRuntime)?;
        let state = &interface.state;
        state.check_socket(&SockRef::from(holder), worker)?;
        let Some(attached) = state.attached() else {
            return Err(Error::Invalid(
                "this interface has no AF_XDP: use the kernel's TCP".into(),
            ));
        };
        let (claim, options) = describe(holder, peer, worker).map_err(failed)?;

        let readers = Arc::<Readers>::default();
        let waker = Waker::from(readers.clone());
        let on_shutdown = Box::new(move || waker.wake());
        let options = Arc::new(options.into());
        let member =
            Membership::new(state.clone(), worker, options, readers, &runtime, on_shutdown);
        let member = member.map_err(failed)?;
        member.join(claim, None, Arc::default());
        attached.claim(member.id, claim, None);
        Ok(Self { member, claim, has_warned_of_ipsec: AtomicBool::new(false) })
    }

    /// Lends up to `max` segments to `each`, as the payloads of datagrams whose checksums are right.
    ///
    /// The task is woken when there are more.
    ///
    /// # Errors
    ///
    /// Once the runtime has shut down.
    #[inline]
    pub fn receive(
        &self,
        cx: &mut Context<'_>,
        max: usize,
        mut each: impl FnMut(&Datagram<'_>),
    ) -> io::Result<()> {
        let member = &self.member;
        member.readers.set_poller(cx.waker());
        let drained = member.shards.ingress(member.home).receive(member.id, max, &mut each);
        if drained.delivered > 0 {
            member.task.note_traffic();
        }
        if drained.more {
            cx.waker().wake_by_ref();
        }
        member.task.check()
    }

    /// Takes the first of `segments` and returns how many. The task is woken when more would fit.
    ///
    /// Those that cannot take AF_XDP go to `kernel` with their checksum, and count as dropped if it
    /// fails.
    #[inline]
    pub fn send<'a>(
        &self,
        cx: &mut Context<'_>,
        segments: impl IntoIterator<Item = Segment<'a>>,
        mut kernel: impl FnMut(&Segment<'_>) -> io::Result<()>,
    ) -> usize {
        let mut burst = self.member.burst(KickTiming::Now);
        let mut taken = 0;
        for segment in segments {
            let mut socket = SendingSocket::new(self.member.id, &self.claim);
            socket.needs_kernel = segment.through_kernel;
            let mut transmit = Transmit::new(segment.destination, segment.bytes);
            transmit.source_ip = Some(segment.source);
            let outcome = burst.send(socket, &transmit, None, &mut |_, _| {
                self.send_through_kernel(segment, &mut kernel)
                    .map_err(|error| SendError::count_failure(self.member.counters(), error, 1))
            });
            if let Err(SendError::Blocked(blocked)) = outcome {
                drop(burst);
                if self.member.is_unblocked(blocked, cx.waker()) {
                    cx.waker().wake_by_ref();
                }
                break;
            }
            taken += 1;
        }
        taken
    }

    /// Filters, counts and taps a segment that came through the kernel, and returns it if it may pass.
    ///
    /// `device` is the index of the device that it came by.
    pub fn screen<'a>(
        &self,
        source: IpAddr,
        destination: IpAddr,
        device: u32,
        segment: &'a [u8],
    ) -> Option<Datagram<'a>> {
        let interface = &self.member.interface;
        let counters = self.member.counters();
        if !interface.filter.admits(source, counters, self.member.shards.now()) {
            return None;
        }
        let count_error = |error| counters.count_unreadable(error);
        let datagram =
            Datagram::from_tcp(source, destination, segment).map_err(count_error).ok()?;
        if let Some(attached) = interface.attached() {
            let Datagram { source, destination, .. } = datagram;
            attached.leases.grant(self.member.id, Protocol::Tcp, destination, source, device, None);
        }
        counters.rx_kernel_packets.add(1);
        counters.rx_kernel_bytes.add(segment.len());
        if let Some(capture) = &interface.capture {
            let mut segment = segment.to_vec();
            segment[CHECKSUM_BYTES].fill(0);
            if let Some(frame) = made_up_frame(source, destination, &segment) {
                (capture.tap)(Direction::Received, &frame);
            }
        }
        Some(datagram)
    }

    #[cold]
    fn send_through_kernel(
        &self,
        segment: Segment<'_>,
        kernel: &mut impl FnMut(&Segment<'_>) -> io::Result<()>,
    ) -> io::Result<()> {
        let len = segment.bytes.len();
        // A raw socket leaves the checksum to us, and building a frame fills it in.
        let frame = made_up_frame(segment.source, segment.destination.ip(), segment.bytes)
            .ok_or(io::ErrorKind::InvalidInput)?;
        self.refuse_plaintext(&segment)?;
        kernel(&Segment { bytes: &frame[frame.len() - len..], ..segment })?;

        let counters = self.member.counters();
        counters.tx_kernel_packets.add(1);
        counters.tx_kernel_bytes.add(len);
        if let Some(capture) = &self.member.interface.capture {
            (capture.tap)(Direction::Sent, &frame);
        }
        Ok(())
    }

    /// The kernel looks up a raw socket's IPsec policy without its ports, so it would miss a policy
    /// that names one, and send in the clear.
    fn refuse_plaintext(&self, segment: &Segment<'_>) -> io::Result<()> {
        let local = SocketAddr::new(segment.source, self.claim.port());
        let peer = segment.destination;
        let attached = self.member.interface.attached();
        if !attached.is_some_and(|attached| attached.hides_ports_from_ipsec(local, peer)) {
            return Ok(());
        }
        if !self.has_warned_of_ipsec.swap(true, Ordering::Relaxed) {
            tracing::warn!(
                "a new IPsec policy names a port of the flow from {local} to {peer}, so its segments \
                 are dropped: bind the port again, and the kernel's TCP will serve it"
            );
        }
        Err(io::ErrorKind::PermissionDenied.into())
    }
}

impl fmt::Debug for SegmentSocket {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "SegmentSocket({})", self.claim.local)
    }
}

fn describe(
    holder: &TcpListener,
    peer: Option<SocketAddr>,
    worker: Option<usize>,
) -> io::Result<(Claim, SocketOptions)> {
    let local = holder.local_addr()?;
    let holder = SockRef::from(holder);
    let options = SocketOptions::read(&holder, local, false)?;
    let claim = Claim {
        protocol: Protocol::Tcp,
        peer,
        dual_stack: local.is_ipv6() && !holder.only_v6()?,
        reuse_port: worker.is_some(),
        device: options.device,
        ..Claim::new(local)
    };
    Ok((claim, options))
}

fn failed(error: io::Error) -> Error {
    Error::System { action: "set up a TCP port", error }
}

/// A frame with zero MAC addresses, around a segment whose checksum it fills in.
fn made_up_frame(source: IpAddr, destination: IpAddr, segment: &[u8]) -> Option<Vec<u8>> {
    let [source, destination] = [source, destination].map(|ip| (ip.to_canonical(), 0).into());
    let mut flow = Flow::new(source, destination);
    flow.protocol = Protocol::Tcp;
    let template = Template::new(&flow)?;
    let mut frame = vec![0; template.header_len() + segment.len()];
    template.emit(&mut frame, segment, Ecn::NotEct).map(|_| frame)
}

//! The rings for a TCP stack in user space.

use std::{
    fmt, io,
    net::{IpAddr, SocketAddr, TcpListener},
    task::Context,
};

use qxdp_wire::Datagram;

use crate::{backend::SegmentState, error::Error, interface::Interface, segment::Segment};

/// Sends and receives the TCP segments of one port, beside an interface's UDP sockets.
///
/// It has no protocol and no companion. The caller keeps the kernel from answering on the port, and
/// carries what AF_XDP cannot through a raw socket. `qxdp-tcp` does all of that.
///
/// One task drives it. Its segments count in [`Stats`](crate::Stats) as datagrams.
pub struct SegmentSocket(SegmentState);

impl SegmentSocket {
    /// False if the interface will never use AF_XDP, as after a fallback.
    pub fn is_possible(interface: &Interface) -> bool {
        SegmentState::is_possible(&interface.state)
    }

    /// The part of the host's policy that only the kernel's own TCP can honour for the port of
    /// `holder`, if there is one. It completes a sentence that ends in "because of".
    pub fn objection(
        interface: &Interface,
        holder: &TcpListener,
    ) -> Result<Option<&'static str>, Error> {
        SegmentState::objection(&interface.state, holder)
    }

    /// Counts one packet against the interface's filter, for a connection of the kernel's TCP.
    pub fn admits(interface: &Interface, source: IpAddr) -> bool {
        SegmentState::admits(&interface.state, source)
    }

    /// Steers the address and port of `holder` to the current tokio runtime.
    ///
    /// With a `peer`, it takes only that flow. The sockets of several workers divide the flows.
    pub fn claim(
        interface: &Interface,
        holder: &TcpListener,
        peer: Option<SocketAddr>,
        worker: Option<usize>,
    ) -> Result<Self, Error> {
        let runtime = tokio::runtime::Handle::try_current().map_err(|_| Error::NoRuntime)?;
        Error::check_worker(worker, interface.workers())?;
        SegmentState::new(interface.state.clone(), holder, peer, worker, &runtime).map(Self)
    }

    /// Lends up to `max` segments to `each`, as the payloads of datagrams whose checksums are right.
    ///
    /// The task is woken when there are more. It fails once the runtime has shut down.
    #[inline]
    pub fn receive(
        &self,
        cx: &mut Context<'_>,
        max: usize,
        each: impl FnMut(&Datagram<'_>),
    ) -> io::Result<()> {
        self.0.receive(cx, max, each)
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
        kernel: impl FnMut(&Segment<'_>) -> io::Result<()>,
    ) -> usize {
        self.0.send(cx, segments.into_iter(), kernel)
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
        self.0.screen(source, destination, device, segment)
    }
}

impl fmt::Debug for SegmentSocket {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("SegmentSocket")
    }
}

//! Without AF_XDP there are no rings for TCP.

use std::{
    io,
    net::{IpAddr, SocketAddr, TcpListener},
    sync::Arc,
    task::Context,
};

use qxdp_wire::Datagram;
use tokio::runtime::Handle;

use super::state::InterfaceState;
use crate::{error::Error, segment::Segment};

pub(crate) enum SegmentState {}

impl SegmentState {
    pub(crate) fn is_possible(_: &InterfaceState) -> bool {
        false
    }

    pub(crate) fn objection(
        _: &InterfaceState,
        _: &TcpListener,
    ) -> Result<Option<&'static str>, Error> {
        Ok(None)
    }

    pub(crate) fn admits(interface: &InterfaceState, source: IpAddr) -> bool {
        interface.admits_now(source)
    }

    pub(crate) fn new(
        _: Arc<InterfaceState>,
        _: &TcpListener,
        _: Option<SocketAddr>,
        _: Option<usize>,
        _: &Handle,
    ) -> Result<Self, Error> {
        Err(Error::KernelOnly { what: "TCP in user space", advice: "use the kernel's TCP" })
    }

    pub(crate) fn receive(
        &self,
        _: &mut Context<'_>,
        _: usize,
        _: impl FnMut(&Datagram<'_>),
    ) -> io::Result<()> {
        match *self {}
    }

    pub(crate) fn send<'a>(
        &self,
        _: &mut Context<'_>,
        _: impl Iterator<Item = Segment<'a>>,
        _: impl FnMut(&Segment<'_>) -> io::Result<()>,
    ) -> usize {
        match *self {}
    }

    pub(crate) fn screen<'a>(
        &self,
        _: IpAddr,
        _: IpAddr,
        _: u32,
        _: &'a [u8],
    ) -> Option<Datagram<'a>> {
        match *self {}
    }
}

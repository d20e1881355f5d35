//! Questions about routes, and their answers.

use std::net::{IpAddr, Ipv6Addr};

use qxdp_wire::Template;

use super::classes::Class;
use crate::{claim::SocketId, time::Nanos};

/// Everything about a transmit that its route can depend on. IPv4 is mapped into IPv6.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct FlowKey {
    /// The peer's address.
    pub destination: Ipv6Addr,
    /// Our address. If it is unspecified, the kernel picks one.
    pub source: Ipv6Addr,
    /// Stands for the socket's port, and with `revision` for its options.
    pub socket: SocketId,
    /// As in [`SendingSocket`](crate::SendingSocket).
    pub revision: u16,
    /// The device of a link-local peer.
    pub scope: u32,
    /// The peer's port.
    pub port: u16,
}

/// A request to ask the kernel how it would send a flow.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Question {
    /// The flow.
    pub flow: FlowKey,
    /// The class that the sender took its destination to be in.
    pub class: Class,
    /// Whom the answer is for.
    pub subject: Subject,
    /// What netfilter made of the flow.
    pub kernel: KernelSend,
}

/// Whom an answer is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Subject {
    /// The flow alone.
    Flow,
    /// Every flow of the same socket and source to the same class.
    Class {
        /// The number of the range that the peers' ports lie in.
        ports: u16,
    },
}

/// What became of the flow's latest datagram through the kernel, which netfilter has judged.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KernelSend {
    /// None has been tried, or it failed for another reason.
    Unknown,
    /// It was let out.
    Sent,
    /// A filter refused it.
    Refused,
}

/// How the kernel would send a flow.
#[derive(Clone, Debug)]
pub struct Route {
    /// The headers. The sender fills in the peer and the next hop's MAC address.
    pub template: Template,
    /// The longest payload that fits both the MTU and a frame, or a chain of them.
    pub max_payload: usize,
    /// The index of the device that it leaves by.
    pub device: u32,
    /// Which of the [`Exits`](crate::Message::Exits) carries that device's frames.
    pub exit: u8,
    /// `None` if the peer is on the link.
    pub gateway: Option<IpAddr>,
    /// As in the question that this answers.
    pub kernel: KernelSend,
    /// The host's policy judges by flow, so each flow needs a lease for sending.
    pub needs_lease: bool,
    /// After this long without a transmit, conntrack may have forgotten the flow, and NAT may
    /// treat it differently.
    pub longest_idle: Nanos,
}

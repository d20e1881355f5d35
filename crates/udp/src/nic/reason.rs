//! Why an open interface carries nothing on AF_XDP, or not all that it could.

use crate::shards::Traffic;

pub(super) const ALL_DEAF: &str = "none of its queues delivers to our sockets";
pub(super) const NOT_RECEIVING: &str = "datagrams arrive only through the kernel: they may come by another \
    device or another process's queue, skip the XDP hook (as behind Cilium's bpf_redirect_peer), \
    need NAT, IPsec or reassembly, or belong to flows that end before they earn a lease";
pub(super) const NOT_SENDING: &str = "datagrams leave only through the kernel: their routes may name another \
    device, or they need NAT, IPsec or fragments, or belong to flows that end before they earn a \
    lease";

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum KernelReason {
    /// No packet can take AF_XDP.
    Certain(String),
    /// No packet is likely to take AF_XDP, and the first that does refutes this.
    UntilFirstPacket(&'static str),
    /// The caller has asked for the kernel, so it is nothing to warn of.
    Intended(&'static str),
    /// No NIC is bound, and the binder has logged why.
    Declined(String),
    /// The host's policy keeps a direction or a socket in the kernel.
    Restricted(String),
    /// Receiving has stayed off the rings since they had delivered `xdp` datagrams.
    NotReceiving { xdp: u64 },
    /// Sending has stayed off the rings since they had sent `xdp` datagrams.
    NotSending { xdp: u64 },
}

impl KernelReason {
    pub(super) fn text(&self) -> &str {
        match self {
            Self::Certain(text) | Self::Declined(text) | Self::Restricted(text) => text,
            Self::UntilFirstPacket(text) | Self::Intended(text) => text,
            Self::NotReceiving { .. } => NOT_RECEIVING,
            Self::NotSending { .. } => NOT_SENDING,
        }
    }

    /// Whether other traffic may still take AF_XDP.
    pub(super) fn is_partial(&self) -> bool {
        matches!(self, Self::Restricted(_) | Self::NotReceiving { .. } | Self::NotSending { .. })
    }

    /// Whether traffic since the control thread's last look has shown the reason to be wrong.
    pub(super) fn is_refuted_by(&self, traffic: Traffic) -> bool {
        match *self {
            Self::UntilFirstPacket(_) => traffic.total().xdp > 0,
            Self::NotReceiving { xdp } => traffic.inbound.xdp > xdp,
            Self::NotSending { xdp } => traffic.outbound.xdp > xdp,
            _ => false,
        }
    }
}

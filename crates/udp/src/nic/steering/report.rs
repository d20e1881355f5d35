//! Explains to an operator what is steered, and why the rest is not.

use std::collections::HashMap;

use qxdp_engine::SocketId;
use qxdp_wire::Protocol;

use super::{PortId, Steering};
use crate::{
    host::{HostPolicy, Rulings, Treatment},
    nic::{
        device::quote,
        reason::{NOT_RECEIVING, NOT_SENDING},
    },
};

/// A client may open any number of ports, so past this many they share one line in the log.
const MAX_LOGGED_PORTS: usize = 16;

impl Steering {
    /// Why no packet can take AF_XDP though a NIC is attached, if none can.
    pub(crate) fn obstacle(&self) -> Option<String> {
        if let Some(obstacle) = self.device_obstacle() {
            return Some(obstacle);
        }
        let (_, first) = self.rulings_of_sockets().next()?;
        let all_are_in_kernel = self.rulings_of_sockets().all(|(_, rulings)| {
            rulings.inbound.treatment == Treatment::Kernel
                && rulings.outbound.treatment == Treatment::Kernel
        });
        all_are_in_kernel.then(|| format!("{} cannot be honoured there", first.inbound.cause))
    }

    /// What the host's policy keeps in the kernel, if that is any direction of any socket.
    pub(crate) fn restriction(&self) -> Option<String> {
        let ((protocol, port), rulings) = self
            .rulings_of_sockets()
            .filter(|(_, rulings)| rulings.strictest().treatment == Treatment::Kernel)
            .min_by_key(|&((_, port), _)| port)?;
        Some(format!("on {protocol} port {port}, {rulings}"))
    }

    /// What keeps a UDP port in the kernel, or `only` one of its sockets.
    pub(crate) fn port_reason(&self, number: u16, only: Option<SocketId>) -> Option<String> {
        let Some(port) = self.ports.get(&(Protocol::Udp, number)) else {
            return Some(format!("no socket of this interface has UDP port {number}"));
        };
        let is_meant = |id: &SocketId| only.is_none_or(|only| only == *id);
        for (id, socket) in &port.sockets {
            let rulings =
                self.policy.strictest_rulings(&socket.claim, &socket.policy, &port.netfilter);
            // The strictest socket on an address decides for all that receive there.
            let ruling = if is_meant(id) { rulings.strictest() } else { rulings.inbound };
            if ruling.treatment == Treatment::Kernel && (is_meant(id) || !port.is_steered) {
                return Some(format!("on UDP port {number}, {rulings}"));
            }
        }
        if let Some(obstacle) = self.device_obstacle() {
            return Some(obstacle);
        }
        if !port.is_steered {
            let reason =
                "it is bound to another device or its address, or an IPsec policy covers it";
            return Some(reason.into());
        }
        let meant = port.sockets.iter().filter(|(id, _)| is_meant(id));
        meant.filter_map(|(_, socket)| socket.policy.watched.as_ref()).find_map(|watched| {
            let inbound = watched.inbound.is_telling().then_some(NOT_RECEIVING);
            inbound.or(watched.outbound.is_telling().then_some(NOT_SENDING)).map(String::from)
        })
    }

    /// Why no packet is likely to take AF_XDP, though one could.
    pub(crate) fn doubt(&self) -> Option<&'static str> {
        let topology = &self.policy.topology;
        let is_served = topology.routed.iter().any(|device| !device.addresses.is_empty());
        let steers_any = self.ports.values().any(|port| port.is_steered);
        if !topology.has_address {
            Some("it has no address of its own: open the device that has, such as a macvlan on it")
        } else if !self.ports.is_empty() && is_served && !steers_any {
            Some("its sockets are bound to other devices' addresses, or IPsec policies cover them")
        } else {
            None
        }
    }

    /// Each socket's port, and the strictest rulings that the socket meets on any device.
    pub(super) fn rulings_of_sockets(&self) -> impl Iterator<Item = (PortId, Rulings)> {
        self.ports.iter().flat_map(move |(&id, port)| {
            port.sockets.values().map(move |socket| {
                (id, self.policy.strictest_rulings(&socket.claim, &socket.policy, &port.netfilter))
            })
        })
    }

    fn device_obstacle(&self) -> Option<String> {
        let topology = &self.policy.topology;
        if topology.interfaces.iter().all(|interface| interface.controller.is_some())
            && let Some(last) = topology.interfaces.last()
            && let Some(controller) = &last.controller
        {
            return Some(format!(
                "it is a port of {controller}, which takes its packets: open {} instead",
                quote(controller)
            ));
        }

        let active: Vec<_> = topology.carriers().filter(|carrier| carrier.active).collect();
        let is_attached = |index| self.nics.values().any(|nic| nic.index == index);
        if let Some(first) = active.first()
            && !active.iter().any(|carrier| is_attached(carrier.link.index))
        {
            return Some(format!(
                "its packets pass {}, which has none of our sockets: open it again, or follow devices",
                first.link.name
            ));
        }
        None
    }
}

/// The rulings that were last logged for each port, or under `None` for all further ports.
#[derive(Default)]
pub(super) struct RulingLog(HashMap<(Protocol, Option<u16>), Rulings>);

impl RulingLog {
    /// Logs a port's rulings, unless they are the ones that were logged last.
    pub(super) fn note(&mut self, policy: &HostPolicy, (protocol, port): PortId, rulings: Rulings) {
        let Some(device) = policy.topology.routed.first() else {
            return;
        };
        let has_own_line =
            self.0.len() < MAX_LOGGED_PORTS || self.0.contains_key(&(protocol, Some(port)));
        let earlier = self.0.insert((protocol, has_own_line.then_some(port)), rulings);
        if earlier == Some(rulings) {
            return;
        }
        let interface = &device.name;
        if policy.is_bypassed() && rulings == Rulings::default() {
            tracing::info!(interface, "{protocol} port {port}: the host's policy is bypassed");
        } else {
            tracing::info!(interface, "{protocol} port {port}: {rulings}");
        }
    }
}

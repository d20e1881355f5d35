//! Finds the NICs that carry the frames of a bond, a VLAN, or a device with a virtual function.

use super::link::Link;

/// balance-rr, active-backup, balance-xor and 802.3ad. The others send a frame by every port, or
/// give each port a MAC address of its own.
const PLAIN_BOND_MODES: [u8; 4] = [0, 1, 2, 4];

/// A NIC that carries an interface's frames.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Carrier {
    pub(crate) link: Link,
    /// The device that the kernel gives its untagged frames to.
    pub(crate) receiver: u32,
    /// The kernel would send and receive by this NIC now.
    pub(crate) active: bool,
}

impl Carrier {
    pub(crate) fn itself(link: &Link) -> Self {
        Self { link: link.clone(), receiver: link.index, active: link.running }
    }
}

/// The NICs beneath `link`, or the device itself if we cannot stand in for what lies between.
pub(crate) fn carriers(links: &[Link], link: &Link) -> Vec<Carrier> {
    let parent = links.iter().find(|other| Some(other.index) == link.vlan_parent());
    let is_port = |link: &Link| link.controller.is_some();
    let beneath = if is_port(link) || parent.is_some_and(is_port) {
        // A controller decides what becomes of its port's frames.
        None
    } else if let Some(parent) = parent {
        ports(links, parent).or_else(|| is_nic(parent).then(|| vec![Carrier::itself(parent)]))
    } else {
        ports(links, link)
    };
    beneath.unwrap_or_else(|| vec![Carrier::itself(link)])
}

/// The NICs beneath a bond or a device with a virtual function, or `None` for any other device.
fn ports(links: &[Link], upper: &Link) -> Option<Vec<Carrier>> {
    let ports: Vec<_> = links.iter().filter(|port| port.controller == Some(upper.index)).collect();
    let carrier = |port: &Link, active: bool| Carrier {
        link: port.clone(),
        receiver: upper.index,
        active: active && port.running && upper.running,
    };
    if let Some(mode) = upper.bond_mode {
        let is_plain = PLAIN_BOND_MODES.contains(&mode) && ports.iter().all(|port| is_nic(port));
        let is_active = |port: &Link| port.in_service && port.aggregator == upper.aggregator;
        return is_plain.then(|| ports.iter().map(|port| carrier(port, is_active(port))).collect());
    }
    // netvsc and virtio-net's failover device take over a virtual function that has their MAC
    // address. The latter also has a standby port, on its own hardware.
    let is_function = |port: &&&Link| port.mac == upper.mac && port.hardware != upper.hardware;
    let function = ports.iter().find(is_function).filter(|_| upper.kind.is_empty())?;
    Some(vec![carrier(function, true)])
}

/// Devices on real or emulated hardware have no kind.
fn is_nic(link: &Link) -> bool {
    link.mac.is_some() && ["", "veth"].contains(&link.kind.as_str())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn device(index: u32, kind: &str) -> Link {
        let kind = kind.into();
        let hardware = Some(format!("0000:0{index}:00.0"));
        Link { index, kind, hardware, mac: Some([2; 6]), running: true, ..Link::default() }
    }

    fn port(index: u32, in_service: bool, aggregator: Option<u16>) -> Link {
        Link { controller: Some(1), in_service, aggregator, ..device(index, "") }
    }

    fn bond(mode: u8, aggregator: Option<u16>) -> Link {
        Link { bond_mode: Some(mode), aggregator, ..device(1, "bond") }
    }

    fn vlan(index: u32, parent: u32) -> Link {
        Link { vlan: Some((parent, 5)), ..device(index, "vlan") }
    }

    /// For the last device: each carrier's index, its receiver, and whether it is active.
    fn of(links: &[Link]) -> Vec<(u32, u32, bool)> {
        let found = carriers(links, links.last().unwrap()).into_iter();
        found.map(|carrier| (carrier.link.index, carrier.receiver, carrier.active)).collect()
    }

    #[test]
    fn a_bond_is_carried_by_the_ports_that_it_would_send_by() {
        let first = port(2, true, None);
        let second = port(3, false, None);
        let expected = [(2, 1, true), (3, 1, false)];
        assert_eq!(of(&[first.clone(), second.clone(), bond(1, None)]), expected);
        assert_eq!(of(&[first.clone(), second, bond(1, None), vlan(4, 1)]), expected);
        let chosen = port(2, true, Some(7));
        let spare = port(3, true, Some(8));
        assert_eq!(of(&[chosen, spare, bond(4, Some(7))]), expected);
        // The bond notices a lost carrier only at its next look.
        assert_eq!(of(&[Link { running: false, ..first }, bond(1, None)]), [(2, 1, false)]);
        assert_eq!(of(&[bond(1, None)]), []);
    }

    #[test]
    fn netvsc_and_a_failover_device_are_carried_by_their_virtual_function() {
        let upper = device(1, "");
        let function = port(3, false, None);
        let standby = Link { hardware: upper.hardware.clone(), ..port(2, false, None) };
        assert_eq!(of(&[function.clone(), upper.clone()]), [(3, 1, true)]);
        assert_eq!(of(&[standby.clone(), function, upper.clone(), vlan(4, 1)]), [(3, 1, true)]);
        assert_eq!(of(&[standby, upper]), [(1, 1, true)]);
    }

    #[test]
    fn a_device_that_we_cannot_stand_in_for_carries_itself() {
        let plain = port(2, true, None);
        for links in [
            vec![plain.clone(), bond(6, None)],
            vec![plain.clone(), bond(3, None), vlan(4, 1)],
            vec![Link { controller: Some(1), ..vlan(2, 9) }, bond(1, None)],
            vec![plain.clone(), Link { controller: Some(9), ..bond(1, None) }],
            vec![plain.clone(), device(1, "bridge")],
            vec![plain.clone(), device(1, "bridge"), vlan(4, 1)],
            vec![plain, vlan(4, 2)],
            vec![device(2, ""), vlan(3, 2), vlan(4, 3)],
        ] {
            let index = links.last().unwrap().index;
            assert_eq!(of(&links), [(index, index, true)], "{links:?}");
        }
        assert_eq!(of(&[device(2, "veth"), vlan(3, 2)]), [(2, 2, true)]);
    }
}

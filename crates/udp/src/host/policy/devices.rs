//! The policy that sits on devices, or between them and the sockets.

use std::{collections::BTreeMap, fs::File, io, os::fd::AsFd, sync::Arc};

use super::{Ruling, Rulings, netfilter, reader::Reader};
use crate::{
    host::{
        net_setting,
        netlink::{Attributes, Netlink, u32_at},
        topology::{RoutedDevice, Topology},
    },
    sys::Query,
};

const TCX_INGRESS: u32 = 46;
const TCX_EGRESS: u32 = 47;
const SK_LOOKUP: u32 = 36;

/// The length of `tcmsg`, and where it has its fields.
const TC_HEADER: usize = 20;
const DEVICE_AT: usize = 4;
const HANDLE_AT: usize = 8;
const PARENT_AT: usize = 12;
/// The parents of the filters of a `clsact` qdisc. An `ingress` qdisc answers to the first too.
const INGRESS_FILTERS: u32 = 0xffff_fff2;
const EGRESS_FILTERS: u32 = 0xffff_fff3;
const TCA_FQ_FLOW_MAX_RATE: u16 = 7;
/// These qdiscs only decide the order in which a full link is shared, and set no rate of their own.
const WORK_CONSERVING: [&str; 12] = [
    "noqueue",
    "mq",
    "pfifo_fast",
    "pfifo",
    "bfifo",
    "prio",
    "sfq",
    "codel",
    "fq_codel",
    "pie",
    "fq_pie",
    "fq",
];

const UNREADABLE: Rulings = Rulings::both(Ruling::kernel("device settings that cannot be read"));

/// The rulings for each device that routes can name.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Devices(BTreeMap<u32, Device>);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Device {
    rulings: Rulings,
    checks_reverse_path: bool,
}

impl Devices {
    pub(crate) fn read(reader: &Arc<Reader>, topology: &Topology) -> Self {
        let mut devices = Self::default();
        let hooks = read_hooks(reader, topology);
        if let Err(error) = &hooks {
            tracing::debug!(%error, "cannot read the devices' qdiscs and programs");
        }
        for device in &topology.routed {
            let rulings = hooks.as_ref().map_or(UNREADABLE, |hooks| hooks.rulings(device));
            // The kernel takes the stricter of the device's setting and the one for all devices.
            let checks_reverse_path = ["all", &device.name]
                .into_iter()
                .any(|name| net_setting(&format!("ipv4/conf/{name}/rp_filter")) != Some(0));
            devices.0.insert(device.index, Device { rulings, checks_reverse_path });
        }
        devices
    }

    pub(crate) fn rulings(&self, device: u32, ipv4: bool) -> Rulings {
        let Some(&Device { mut rulings, checks_reverse_path }) = self.0.get(&device) else {
            return UNREADABLE;
        };
        if ipv4 && checks_reverse_path {
            rulings.inbound.tighten(Ruling::leased("rp_filter"));
        }
        rulings
    }
}

struct Hooks {
    /// For each device in the topology's stack.
    by_device: BTreeMap<u32, Rulings>,
    /// What could give a flow to another socket than the one that is bound to its address.
    lookup: Ruling,
    netfilter_programs: Rulings,
}

impl Hooks {
    fn rulings(&self, device: &RoutedDevice) -> Rulings {
        let mut rulings = self.netfilter_programs;
        for index in &device.stack {
            rulings.tighten(self.by_device.get(index).copied().unwrap_or(UNREADABLE));
        }
        rulings.inbound.tighten(self.lookup);
        if device.hides_tags {
            rulings.inbound.tighten(Ruling::leased("a NIC that strips VLAN tags (rxvlan)"));
        }
        rulings
    }
}

fn read_hooks(reader: &Arc<Reader>, topology: &Topology) -> io::Result<Hooks> {
    let namespace = File::open("/proc/thread-self/ns/net")?;
    let has_program = |query| reader.finds_program(query, namespace.as_fd());
    let mut hooks = Hooks {
        by_device: BTreeMap::new(),
        lookup: Ruling::default(),
        netfilter_programs: netfilter::programs::rulings(reader)?,
    };
    if has_program(Query::Programs { attach_type: SK_LOOKUP, flags: 0 })? {
        hooks.lookup = Ruling::leased("an sk_lookup program");
    } else if has_ipvs_services() {
        hooks.lookup = Ruling::leased("IPVS services");
    }

    for device in &topology.stack {
        let mut rulings = Rulings::default();
        for (attach_type, ruling) in
            [(TCX_INGRESS, &mut rulings.inbound), (TCX_EGRESS, &mut rulings.outbound)]
        {
            match has_program(Query::DevicePrograms { device: device.index, attach_type }) {
                Ok(true) => *ruling = Ruling::kernel("a tcx program"),
                Err(error) if error.raw_os_error() != Some(libc::ENODEV) => return Err(error),
                // A device that has just gone carries nothing.
                Ok(false) | Err(_) => {}
            }
        }
        hooks.by_device.insert(device.index, rulings);
    }

    let each = |all: &mut Vec<Vec<u8>>, qdisc: &[u8]| all.push(qdisc.into());
    for qdisc in Netlink::route()?.dump(libc::RTM_GETQDISC, &[0; TC_HEADER], each)? {
        let device = u32_at(&qdisc, DEVICE_AT).unwrap_or(0);
        if let Some(rulings) = hooks.by_device.get_mut(&device) {
            rulings.tighten(judge_qdisc(device, &qdisc)?);
        }
    }
    Ok(hooks)
}

/// A filter may police, redirect or run a program, and we read none of that.
fn judge_qdisc(device: u32, qdisc: &[u8]) -> io::Result<Rulings> {
    let attributes = Attributes::after(TC_HEADER, qdisc);
    let kind = attributes.text(libc::TCA_KIND).unwrap_or_default();
    let filtered = |parent| match has_filter(device, parent) {
        Ok(true) => Ok(Ruling::kernel("a tc filter")),
        found => found.map(|_| Ruling::default()),
    };
    let mut rulings = Rulings::default();
    match &*kind {
        "ingress" => rulings.inbound = filtered(INGRESS_FILTERS)?,
        "clsact" => {
            rulings.inbound = filtered(INGRESS_FILTERS)?;
            rulings.outbound = filtered(EGRESS_FILTERS)?;
        }
        kind if !WORK_CONSERVING.contains(&kind) || sets_a_limit(kind, attributes) => {
            rulings.outbound = Ruling::kernel("a qdisc that shapes traffic");
        }
        // The default qdiscs have no handle, and so can have no filter.
        _ => match u32_at(qdisc, HANDLE_AT) {
            None | Some(0) => {}
            Some(handle) => rulings.outbound = filtered(handle)?,
        },
    }
    Ok(rulings)
}

/// Whether a qdisc that usually only queues has been told to hold packets back, or to drop all.
fn sets_a_limit(kind: &str, qdisc: Attributes<'_>) -> bool {
    match kind {
        "fq" => {
            let rate = qdisc.nested(libc::TCA_OPTIONS).u32(TCA_FQ_FLOW_MAX_RATE);
            rate.is_some_and(|rate| rate != u32::MAX)
        }
        "pfifo" | "bfifo" => qdisc.u32(libc::TCA_OPTIONS) == Some(0),
        _ => false,
    }
}

fn has_filter(device: u32, parent: u32) -> io::Result<bool> {
    let mut header = [0; TC_HEADER];
    header[DEVICE_AT..][..4].copy_from_slice(&device.to_ne_bytes());
    header[PARENT_AT..][..4].copy_from_slice(&parent.to_ne_bytes());
    let mut found = false;
    let netlink = Netlink::route()?;
    netlink.dump_first(1, libc::RTM_GETTFILTER, &header, &[], |_| found = true)?;
    Ok(found)
}

/// The list has three lines of headings, and a line for each service.
fn has_ipvs_services() -> bool {
    use io::BufRead;

    let list = File::open("/proc/thread-self/net/ip_vs").map(io::BufReader::new);
    list.is_ok_and(|list| list.lines().nth(3).is_some())
}

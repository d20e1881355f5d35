//! What a device and this thread offer, read without changing anything.

#![allow(missing_docs, reason = "`qxdp doctor` prints each field with its meaning")]

use std::{net::IpAddr, sync::Arc};

use netlink_sys::protocols::NETLINK_ROUTE;
use qxdp_wire::Protocol;

use crate::{
    error::Error,
    host::{
        conntrack::{Targets, Translations},
        link::Link,
        netdev::Netdev,
        netlink::Netlink,
        policy::{
            cgroups::Cgroups,
            devices::Devices,
            netfilter::{Conntrack, Firewall},
            reader::Reader,
        },
        stack::Carrier,
        topology::{
            Named, Topology, {self},
        },
    },
    nic::{budget::Limits, device, names, rights},
    options::Options,
};
pub use crate::{
    host::{
        netdev::{Offers, Suspension},
        policy::{Ruling, Rulings, Treatment},
    },
    nic::{
        attach::Occupant,
        device::{Device, Forecast, Obstacle},
    },
};

/// All that can be told about a NIC without attaching to it.
#[derive(Debug)]
pub struct Survey {
    pub device: Device,
    /// The driver has a row in the table of driver facts.
    pub known_driver: bool,
    /// Attaching interrupts all traffic on the interface.
    pub resets_link: bool,
    pub occupant: Option<Occupant>,
    /// With the default options, under this process's limits.
    pub forecast: Forecast,
    /// The same with no limit on locked memory.
    pub unlimited: Forecast,
    /// The frame memory that the default options need at least.
    pub least_memory: usize,
    /// The capabilities that opening an interface needs and this thread lacks.
    pub missing_capabilities: Vec<&'static str>,
    /// `RLIMIT_MEMLOCK`, unless it is unlimited or `CAP_IPC_LOCK` lifts it.
    pub lock_limit: Option<usize>,
    /// `None` without `CAP_NET_ADMIN`, which reading the host's policy takes.
    pub policy: Option<Rulings>,
    pub suspension: Suspension,
}

/// An interface, and the NICs that carry its packets.
#[derive(Debug)]
pub struct Surveys {
    /// The kernel's name for it, or for each device that `auto` takes.
    pub name: String,
    /// At least one.
    pub nics: Vec<Survey>,
}

impl Surveys {
    /// Without a `port`, a netfilter rule counts if it could match any.
    pub fn new(name: &str, port: Option<u16>, queues: Option<Vec<u32>>) -> Result<Self, Error> {
        let netlink = Netlink::open(NETLINK_ROUTE, &[]);
        let mut netlink = netlink.map_err(Error::system("open a netlink socket"))?;
        let (options, mut named) = (Options { queues, ..Options::new(name) }, Vec::new());
        for name in names::expand(&mut netlink, &options.names)? {
            let Link { name, index, .. } = device::find(&mut netlink, &name)?;
            named.push(Named { name, index: Some(index) });
        }
        let topology = Topology::read(&mut netlink, &named, &[]);
        let topology = topology.map_err(Error::system("list the interfaces"))?;
        let mut carriers = Vec::<Carrier>::new();
        for interface in &topology.interfaces {
            let itself = interface.link.iter().filter(|_| interface.carriers.is_empty());
            for carrier in interface.carriers.iter().cloned().chain(itself.map(Carrier::itself)) {
                if carriers.iter().all(|other| other.link.index != carrier.link.index) {
                    carriers.push(carrier);
                }
            }
        }
        if carriers.is_empty() {
            return Err(Error::NoSuchInterface { name: name.into(), available: Vec::new() });
        }
        let can_read = !rights::missing().contains(&"CAP_NET_ADMIN");
        let policy = can_read.then(|| read_policy(&topology, port));
        let limits = Limits { others: carriers.len() - 1, ..Limits::current() };
        let survey = |carrier: &Carrier| {
            let device = Device::read_carrier(&mut netlink, carrier)?;
            device.check_queues(&options)?;
            Ok(Survey::new(device, &carrier.link, &options, limits, policy))
        };
        Ok(Self {
            name: named.into_iter().map(|it| it.name).collect::<Vec<_>>().join(","),
            nics: carriers.iter().map(survey).collect::<Result<_, Error>>()?,
        })
    }
}

impl Survey {
    fn new(
        device: Device,
        link: &Link,
        options: &Options,
        limits: Limits,
        policy: Option<Rulings>,
    ) -> Self {
        let queues = device.queue_numbers(options);
        Self {
            suspension: Suspension::read(Netdev::open().as_mut(), device.index, |it| {
                queues.contains(&it)
            }),
            known_driver: device.facts().is_known(),
            resets_link: device.facts().resets,
            occupant: Occupant::of(link),
            forecast: device.forecast(options, limits),
            unlimited: device.forecast(options, Limits { locked: None, ..limits }),
            least_memory: match device.copy_plan(options, Limits { locked: Some(0), ..limits }) {
                Err(Error::LockedMemory { needed, .. }) => needed,
                _ => usize::MAX,
            },
            missing_capabilities: rights::missing(),
            lock_limit: limits.locked,
            policy,
            device,
        }
    }

    /// Whether the named device is up now, with a carrier.
    pub fn is_running(name: &str) -> bool {
        let link = Netlink::open(NETLINK_ROUTE, &[])
            .ok()
            .and_then(|mut netlink| Link::named(&mut netlink, name));
        link.is_some_and(|link| link.running)
    }
}

/// The strictest rulings that a UDP socket of this thread would meet.
fn read_policy(topology: &Topology, port: Option<u16>) -> Rulings {
    let reader = Arc::new(Reader::Direct);
    let mut firewall = Firewall::default();
    firewall.read_nftables(&reader);
    firewall.read_legacy(&reader);
    let translations = Translations::open(false, &mut Targets::default());
    let conntrack =
        Conntrack { misses_translations: !translations.is_complete(), shares_port: false };
    let mut rulings = firewall.assess(Protocol::Udp, port, topology, conntrack, false).rulings;
    rulings.tighten(Cgroups::new(reader.clone()).get(None).rulings(Protocol::Udp));
    let devices = Devices::read(&reader, topology);
    for device in &topology.routed {
        rulings.tighten(devices.rulings(device.index, true));
    }
    rulings
}

/// The addresses of every device.
pub fn addresses() -> Vec<IpAddr> {
    let addresses =
        Netlink::open(NETLINK_ROUTE, &[]).and_then(|mut netlink| topology::addresses(&mut netlink));
    addresses.unwrap_or_default().into_iter().map(|(_, ip)| ip).collect()
}

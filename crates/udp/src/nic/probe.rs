//! What a device and this thread offer, read without changing anything.

#![allow(missing_docs, reason = "`qxdp doctor` prints each field with its meaning")]

use std::net::IpAddr;

pub use super::{
    attach::Occupant,
    device::{Device, Forecast, Obstacle},
};
use super::{budget::Limits, device, names, rights};
pub use crate::host::{Offers, Ruling, Rulings, Suspension, Treatment};
use crate::{
    Interface,
    error::Error,
    host::{self, Carrier, Link, Named, Netdev, Netlink, Topology, survey_policy},
    options::Options,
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
    /// The forecast with no limit on locked memory.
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
    ///
    /// # Errors
    ///
    /// If no device has the name, if it lacks one of the `queues`, or if netlink fails.
    pub fn new(name: &str, port: Option<u16>, queues: Option<Vec<u32>>) -> Result<Self, Error> {
        let mut netlink = Netlink::route().map_err(Error::system("open a netlink socket"))?;
        let options = Options { queues, ..Options::new(name) };
        let mut named = Vec::new();
        for name in names::expand(&mut netlink, &options.names)? {
            let Link { name, index, .. } = device::find(&mut netlink, &name)?;
            named.push(Named { name, index: Some(index) });
        }
        let topology = Topology::read(&mut netlink, &named, &[]);
        let topology = topology.map_err(Error::system("list the interfaces"))?;
        let mut carriers = Vec::<Carrier>::new();
        for interface in &topology.interfaces {
            // A bond without ports is surveyed itself.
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
        let policy = can_read.then(|| survey_policy(&topology, port));
        let limits = Limits { others: carriers.len() - 1, ..Limits::current() };
        let survey = |carrier: &Carrier| {
            let device = Device::read_carrier(&mut netlink, carrier)?;
            device.check_queues(&options)?;
            Ok(Survey::new(device, &carrier.link, &options, limits, policy))
        };
        Ok(Self {
            name: names::join(&named),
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
            suspension: Suspension::read(Netdev::open().as_mut(), device.index, |queue| {
                queues.contains(&queue)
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
        let link = Netlink::route().ok().and_then(|mut netlink| Link::named(&mut netlink, name));
        link.is_some_and(|link| link.running)
    }
}

/// The addresses of every device.
pub fn addresses() -> Vec<IpAddr> {
    let addresses = Netlink::route().and_then(|mut netlink| host::addresses(&mut netlink));
    addresses.unwrap_or_default().into_iter().map(|(_, ip)| ip).collect()
}

/// Waits until an interface's threads have taken in the changes made to the host before this call.
///
/// Tests use this in place of a sleep. It voids no route, so it hides no missing invalidation.
/// Returns false if a thread did not answer within seconds.
#[must_use]
pub fn catch_up(interface: &Interface) -> bool {
    // The watcher passes what it finds to the control thread, so the watcher goes first.
    let attached = interface.state.attached();
    attached.is_none_or(|attached| attached.watcher.barrier() && attached.control.mailbox.barrier())
}

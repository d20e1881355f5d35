//! What a device and this thread offer, read without changing anything.

#![allow(missing_docs, reason = "`qxdp doctor` prints each field with its meaning")]

use std::net::IpAddr;

use netlink_sys::protocols::NETLINK_ROUTE;

use crate::{
    Error, Options, attach,
    budget::Limits,
    control::{
        netfilter::{Firewall, Translations},
        netlink::Netlink,
        topology::{self, Link, Topology},
    },
    device,
};
pub use crate::{
    attach::Occupant,
    control::netfilter::{Assessment, Treatment},
    device::{Device, Forecast, Obstacle, Offers},
};

/// All that can be told about an interface without attaching to it.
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
    /// `None` without `CAP_NET_ADMIN`, which reading the rules takes.
    pub netfilter: Option<Assessment>,
}

impl Survey {
    /// Without a `port`, a netfilter rule counts if it could match any.
    pub fn new(name: &str, port: Option<u16>) -> Result<Self, Error> {
        let netlink = Netlink::open(NETLINK_ROUTE, &[]);
        let mut netlink = netlink.map_err(Error::system("open a netlink socket"))?;
        let device = Device::read(&mut netlink, name)?;
        let topology = Topology::read(&mut netlink, device.index);
        let topology = topology.map_err(Error::system("list the interfaces"))?;
        let (options, limits) = (Options::new(name), Limits::current());
        let missing_capabilities = attach::missing_capabilities();
        let may_read_rules = !missing_capabilities.contains(&"CAP_NET_ADMIN");
        Ok(Self {
            known_driver: device.facts().is_known(),
            resets_link: device.facts().resets,
            occupant: Occupant::of(&device::find(&mut netlink, name)?),
            forecast: device.forecast(&options, limits),
            unlimited: device.forecast(&options, Limits { locked: None, ..limits }),
            least_memory: match device.copy_plan(&options, Limits { locked: Some(0), ..limits }) {
                Err(Error::LockedMemory { needed, .. }) => needed,
                _ => usize::MAX,
            },
            missing_capabilities,
            lock_limit: limits.locked,
            netfilter: may_read_rules.then(|| {
                let mut firewall = Firewall::read();
                firewall.misses_translations =
                    !Translations::open(false, &mut firewall.targets).is_complete();
                firewall.assess(port, &topology)
            }),
            device,
        })
    }

    /// Whether the named device is up now, with a carrier.
    pub fn is_running(name: &str) -> bool {
        let link = Netlink::open(NETLINK_ROUTE, &[])
            .ok()
            .and_then(|mut netlink| Link::named(&mut netlink, name));
        link.is_some_and(|link| link.running)
    }
}

/// The addresses of every device.
pub fn addresses() -> Vec<IpAddr> {
    let addresses =
        Netlink::open(NETLINK_ROUTE, &[]).and_then(|mut netlink| topology::addresses(&mut netlink));
    addresses.unwrap_or_default().into_iter().map(|(_, ip)| ip).collect()
}

//! What a device reports about itself, read without changing anything.

mod choice;
mod drivers;
#[cfg(test)]
mod tests;

use std::{fs, path::Path};

pub use choice::{Forecast, Obstacle};
pub(crate) use drivers::{Bind, Driver};

use crate::{
    error::Error,
    host::{Carrier, Link, Netdev, Netlink, Offers, Version, kernel_version, parse_version},
    options::Options,
    sys::{Channels, Ethtool},
};

/// The facts that every decision about a device rests on.
#[derive(Clone, Debug, Default)]
pub struct Device {
    /// The interface's name.
    pub name: String,
    /// The interface's index.
    pub index: u32,
    /// `None` unless the device is Ethernet.
    pub mac: Option<[u8; 6]>,
    /// As `ethtool -i` names it.
    pub driver: Option<String>,
    /// The version of a driver that is not the kernel's own.
    pub own_version: Option<Version>,
    /// The running kernel's version.
    pub kernel: Version,
    /// The host's CPUs.
    pub cpus: u32,
    /// The MTU.
    pub mtu: u32,
    /// Up, with a carrier.
    pub running: bool,
    /// The bond, bridge or VRF that the device is a port of.
    pub controller: Option<String>,
    /// Of the devices whose packets this one takes over, the one with the most receive queues.
    pub widest_port: Option<(String, u32)>,
    /// The queues in use.
    pub rx_queues: u32,
    /// The transmit queues in use.
    pub tx_queues: u32,
    /// The receive queues that could ever be in use.
    pub(super) allocated_queues: u32,
    pub(super) channels: Option<Channels>,
    /// The entries in each of the device's receive rings.
    pub rx_descriptors: Option<u32>,
    /// `None` before Linux 6.3, which cannot say.
    pub offers: Option<Offers>,
    /// `tx-checksum-ip-generic` is on.
    pub checksums_anywhere: bool,
    /// `lro` is on.
    pub large_receive_offload: bool,
    /// `rx-gro-hw` is on.
    pub hardware_gro: bool,
    /// `rx-vlan-offload` is on.
    pub strips_vlan_tags: bool,
    /// SR-IOV functions are enabled on it.
    pub has_virtual_functions: bool,
}

impl Device {
    pub(super) fn read(netlink: &mut Netlink, name: &str) -> Result<Self, Error> {
        let link = find(netlink, name)?;
        let links = Link::all(netlink).map_err(Error::system("list the interfaces"))?;
        let ethtool = Ethtool::new(&link.name).map_err(Error::system("open a socket"))?;
        let release = rustix::system::uname().release().to_string_lossy().into_owned();
        let (driver, version) = ethtool.driver().ok().unzip();
        let features = ethtool.features().unwrap_or_default();
        let has = |feature| features.iter().any(|name| name == feature);
        let (rx_queues, tx_queues) = queues(Path::new(SYSFS), &link);
        let controller = links.iter().find(|other| Some(other.index) == link.controller);
        let functions = folder(Path::new(SYSFS), &link)
            .and_then(|folder| fs::read_to_string(folder.join("device/sriov_numvfs")).ok());
        Ok(Self {
            name: link.name.clone(),
            index: link.index,
            mac: link.mac,
            driver,
            // A driver of the kernel's own reports the kernel's release as its version.
            own_version: version
                .filter(|version| !release.starts_with(version))
                .map(|version| parse_version(&version)),
            kernel: kernel_version(),
            cpus: aya::util::nr_cpus().unwrap_or(1) as u32,
            mtu: link.mtu,
            running: link.running,
            controller: controller.map(|controller| controller.name.clone()),
            widest_port: widest_port(&links, link.index),
            rx_queues,
            tx_queues,
            allocated_queues: link.queues.0.max(rx_queues),
            channels: ethtool.channels().ok(),
            rx_descriptors: ethtool.rx_descriptors().ok().filter(|&entries| entries > 0),
            offers: Netdev::open().and_then(|mut netdev| netdev.offers(link.index)),
            checksums_anywhere: has("tx-checksum-ip-generic"),
            large_receive_offload: has("rx-lro"),
            hardware_gro: has("rx-gro-hw"),
            strips_vlan_tags: has("rx-vlan-hw-parse"),
            has_virtual_functions: functions.is_some_and(|count| count.trim() != "0"),
        })
    }

    /// Reads a NIC that carries another interface's packets, to which it thus loses none.
    pub(super) fn read_carrier(netlink: &mut Netlink, carrier: &Carrier) -> Result<Self, Error> {
        let mut device = Self::read(netlink, &carrier.link.name)?;
        device.controller.take_if(|_| carrier.receiver != carrier.link.index);
        Ok(device)
    }

    /// The receive queues that are to be bound.
    pub(super) fn queue_numbers(&self, options: &Options) -> Vec<u32> {
        let is_chosen = |queue: &u32| options.queues.as_ref().is_none_or(|all| all.contains(queue));
        (0..self.rx_queues).filter(is_chosen).collect()
    }

    /// Where devices are followed, all but one of the chosen queues may come later.
    pub(super) fn check_queues(&self, options: &Options) -> Result<(), Error> {
        let chosen = options.queues.as_deref().unwrap_or_default();
        let needed = if options.follow_devices { chosen.first() } else { chosen.last() };
        match needed.filter(|&&queue| queue >= self.rx_queues) {
            Some(queue) => Err(Error::Invalid(format!(
                "{} has no receive queue {queue}: choose from 0 to {}, or add queues with \
                 `ethtool -L`",
                self.name,
                self.rx_queues - 1
            ))),
            None => Ok(()),
        }
    }

    /// The name, fit for a command that is advised.
    pub fn shell_name(&self) -> String {
        quote(&self.name)
    }
}

const SYSFS: &str = "/sys/class/net";

pub(super) fn find(netlink: &mut Netlink, name: &str) -> Result<Link, Error> {
    Link::named(netlink, name).ok_or_else(|| {
        let links = Link::all(netlink).unwrap_or_default().into_iter();
        Error::NoSuchInterface {
            name: name.into(),
            available: links
                .filter(|link| link.mac.is_some())
                .map(|link| link.name)
                .take(16)
                .collect(),
        }
    })
}

/// Interface names may hold characters that a shell would act on.
pub(super) fn quote(name: &str) -> String {
    if name.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c)) {
        name.into()
    } else {
        format!("'{}'", name.replace('\'', r"'\''"))
    }
}

pub(super) fn receive_queues(link: &Link) -> u32 {
    queues(Path::new(SYSFS), link).0
}

/// The receive and transmit queues in use.
///
/// Only sysfs has the kernel's own counts. Some drivers cannot be asked for their channels, and
/// most allocate more queues than they use.
fn queues(sysfs: &Path, link: &Link) -> (u32, u32) {
    let listed = || {
        let entries = fs::read_dir(folder(sysfs, link)?.join("queues")).ok()?;
        let names: Vec<_> =
            entries.filter_map(|entry| entry.ok()?.file_name().into_string().ok()).collect();
        let count = |prefix| names.iter().filter(|name| name.starts_with(prefix)).count() as u32;
        Some((count("rx-"), count("tx-"))).filter(|&(rx, _)| rx > 0)
    };
    let asked = || {
        let channels = Ethtool::new(&link.name).and_then(|ethtool| ethtool.channels()).ok()?;
        Some((channels.rx, channels.tx))
    };
    let (rx, tx) = listed().or_else(asked).unwrap_or(link.queues);
    (rx.max(1), tx.max(1))
}

/// sysfs shows the namespace that it was mounted in, where the name may be another device's.
fn folder(sysfs: &Path, link: &Link) -> Option<std::path::PathBuf> {
    let folder = sysfs.join(&link.name);
    let holds = |file, expected: String| {
        fs::read_to_string(folder.join(file)).is_ok_and(|text| text.trim() == expected)
    };
    let mac = link.mac?.map(|byte| format!("{byte:02x}")).join(":");
    (holds("ifindex", link.index.to_string()) && holds("address", mac)).then_some(folder)
}

fn widest_port(links: &[Link], controller: u32) -> Option<(String, u32)> {
    let ports = links.iter().filter(|link| link.controller == Some(controller));
    let widths = ports.map(|port| {
        let own = || (port.name.clone(), receive_queues(port));
        widest_port(links, port.index).unwrap_or_else(own)
    });
    widths.max_by_key(|&(_, queues)| queues)
}

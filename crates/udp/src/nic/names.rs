//! Turns the names that the caller gave into devices.

use std::collections::HashSet;

use crate::{
    error::Error,
    host::{Link, Named, Netlink, default_route_devices},
    nic::device,
    options::Options,
};

/// Stands for the devices of the default routes, unless a device has this name.
const AUTO: &str = "auto";
const MAX_INTERFACES: usize = 64;

/// Spells out `auto`, and leaves out repeats.
pub(super) fn expand(netlink: &mut Netlink, given: &[String]) -> Result<Vec<String>, Error> {
    let mut names = Vec::new();
    for name in given {
        if name != AUTO || Link::named(netlink, name).is_some() {
            names.push(name.clone());
            continue;
        }
        let links = default_route_devices(netlink).map_err(Error::system("read the routes"))?;
        let chosen: Vec<_> = links.into_iter().map(|link| link.name).collect();
        if chosen.is_empty() {
            return Err(Error::NoDefaultRoute);
        }
        tracing::info!("`auto` takes the devices of the default routes: {}", chosen.join(", "));
        names.extend(chosen);
    }
    // Two names can mean one device, since a device may have alternative names.
    let mut seen = HashSet::new();
    names.retain(|name| {
        seen.insert(Link::named(netlink, name).map_or(name.clone(), |link| link.name))
    });
    let count = names.len();
    if count > MAX_INTERFACES {
        return Err(Error::Invalid(format!(
            "{count} interfaces are too many: name at most {MAX_INTERFACES}. The VLANs on a device \
             need no naming"
        )));
    }
    Ok(names)
}

/// The names as one, for messages.
pub(super) fn join(named: &[Named]) -> String {
    named.iter().map(|named| named.name.as_str()).collect::<Vec<_>>().join(",")
}

/// With a fallback, a name may lack its device, if another has one or devices are followed.
pub(super) fn resolve(netlink: &mut Netlink, options: &Options) -> Result<Vec<Named>, Error> {
    let mut named = Vec::new();
    let mut errors = Vec::new();
    for name in expand(netlink, &options.names)? {
        let index = index_of(netlink, &name).map_err(|error| errors.push(error)).ok();
        named.push(Named { name, index });
    }
    let is_tolerated = options.fallback && (options.follow_devices || errors.len() < named.len());
    for error in errors {
        if !is_tolerated {
            return Err(error);
        }
        tracing::warn!("an interface is left to the kernel, because {error}");
    }
    Ok(named)
}

pub(super) fn index_of(netlink: &mut Netlink, name: &str) -> Result<u32, Error> {
    let link = device::find(netlink, name)?;
    link.mac.map(|_| link.index).ok_or(Error::NotEthernet { name: link.name })
}

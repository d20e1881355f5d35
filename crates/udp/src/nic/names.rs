//! Turns the names that the caller gave into devices.

use crate::{
    error::Error,
    host::{default_routes, link::Link, netlink::Netlink, topology::Named},
    nic::device,
    options::Options,
};

/// Stands for the devices of the default routes, unless a device has this name.
const AUTO: &str = "auto";
const MAX_INTERFACES: usize = 64;

/// Spells out `auto`, and leaves out repeats.
pub(crate) fn expand(netlink: &mut Netlink, given: &[String]) -> Result<Vec<String>, Error> {
    let mut names = Vec::new();
    for name in given {
        if name != AUTO || Link::named(netlink, name).is_some() {
            names.push(name.clone());
            continue;
        }
        let links = default_routes::devices(netlink).map_err(Error::system("read the routes"))?;
        let chosen: Vec<_> = links.into_iter().map(|link| link.name).collect();
        if chosen.is_empty() {
            return Err(Error::NoDefaultRoute);
        }
        tracing::info!("`auto` takes the devices of the default routes: {}", chosen.join(", "));
        names.extend(chosen);
    }
    let mut seen = Vec::new();
    names.retain(|name| {
        let device = Link::named(netlink, name).map_or(name.clone(), |link| link.name);
        !seen.contains(&device) && {
            seen.push(device);
            true
        }
    });
    match names.len() {
        count if count > MAX_INTERFACES => Err(Error::Invalid(format!(
            "{count} interfaces are too many: name at most {MAX_INTERFACES}. The VLANs on a device \
             need no naming"
        ))),
        _ => Ok(names),
    }
}

/// With a fallback, a name may lack its device, if another has one or devices are followed.
pub(crate) fn resolve(netlink: &mut Netlink, options: &Options) -> Result<Vec<Named>, Error> {
    let (mut named, mut errors) = (Vec::new(), Vec::new());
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

pub(crate) fn index_of(netlink: &mut Netlink, name: &str) -> Result<u32, Error> {
    let link = device::find(netlink, name)?;
    link.mac.map(|_| link.index).ok_or(Error::NotEthernet { name: link.name })
}

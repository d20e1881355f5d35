//! The public forms of what `qxdp-device` reports.

use qxdp_base::Error as Device;

use crate::{
    error::Error,
    modes::{Datapath, XdpMode},
};

impl Error {
    pub(crate) fn from_device(error: Device) -> Self {
        match error {
            Device::NoSuchInterface { name, available } => {
                Self::NoSuchInterface { name, available }
            }
            Device::NoDefaultRoute => Self::NoDefaultRoute,
            Device::NotEthernet { name } => Self::NotEthernet { name },
            Device::Capabilities { missing } => Self::Capabilities { missing },
            Device::UserNamespace => Self::UserNamespace,
            Device::LockedMemory { needed, limit } => Self::LockedMemory { needed, limit },
            Device::Occupied { name, program, advice } => Self::Occupied { name, program, advice },
            Device::QueueBusy { name, queue } => Self::QueueBusy { name, queue },
            Device::Mode { name, mode, reason } => {
                Self::Mode { name, mode: XdpMode::from_device(mode), reason }
            }
            Device::Invalid(problem) => Self::Invalid(problem),
            Device::System { action, error } => Self::System { action, error },
        }
    }
}

impl XdpMode {
    fn from_device(mode: qxdp_base::XdpMode) -> Self {
        let modes = [Self::Auto, Self::ZeroCopy, Self::Native, Self::Generic];
        modes.into_iter().find(|ours| ours.to_device() == Some(mode)).unwrap_or_default()
    }
}

impl Datapath {
    pub(crate) fn from_device(datapath: qxdp_base::Datapath) -> Self {
        let paths = [Self::ZeroCopy, Self::Native, Self::Generic];
        paths.into_iter().find(|ours| ours.to_device() == datapath).unwrap_or(Self::Kernel)
    }
}

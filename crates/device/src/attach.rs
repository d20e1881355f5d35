//! Attaching to a device: tries each mode that the device's facts allow, best first.

mod occupant;
mod queues;
#[cfg(test)]
mod tests;

use std::{
    os::fd::OwnedFd,
    thread,
    time::{Duration, Instant},
};

use netlink_sys::protocols::NETLINK_ROUTE;
use qxdp_engine::FLOWS;
use rustix::thread::{CapabilitySet, capabilities};

use crate::{
    budget::{Limits, Plan},
    control::netlink::Netlink,
    device::{self, Bind, Device, Obstacle},
    error::Error,
    options::{Datapath, Options, XdpMode},
    program::{Hook, Program},
};
pub use occupant::Occupant;
use queues::Queues;

/// A child process holds our previous link for the moment between `fork` and `exec`.
const DETACH_TIME: Duration = Duration::from_millis(200);

/// A device with the program attached and a socket on each queue. Nothing is steered yet.
///
/// The link is dropped first, so that the driver does not restart a queue for each socket.
pub struct Attachment {
    pub(crate) link: OwnedFd,
    pub(crate) program: Program,
    pub(crate) queues: Queues,
    pub(crate) datapath: Datapath,
    pub(crate) device: Device,
}

/// How attaching has ended, short of an error.
pub enum Outcome {
    /// The device is ready.
    Attached(Box<Attachment>),
    /// The only mode left would harm the host, for this reason.
    Declined(String),
}

/// Attaches in the best mode that the options and the device allow. This blocks.
pub fn attach(options: &Options) -> Result<Outcome, Error> {
    let netlink = Netlink::open(NETLINK_ROUTE, &[]);
    let mut netlink = netlink.map_err(Error::system("open a netlink socket"))?;
    let device = Device::read(&mut netlink, &options.name)?;
    Attempt { options, netlink, device, limits: Limits::current() }.run()
}

/// The capabilities that opening an interface needs and this thread lacks.
pub(crate) fn missing_capabilities() -> Vec<&'static str> {
    let held = capabilities(None).map_or(CapabilitySet::empty(), |sets| sets.effective);
    let needed = [
        ("CAP_NET_RAW", CapabilitySet::NET_RAW),
        ("CAP_NET_ADMIN", CapabilitySet::NET_ADMIN),
        ("CAP_BPF", CapabilitySet::BPF | CapabilitySet::SYS_ADMIN),
    ];
    needed.into_iter().filter(|(_, any)| !held.intersects(*any)).map(|(name, _)| name).collect()
}

struct Attempt<'a> {
    options: &'a Options,
    netlink: Netlink,
    device: Device,
    limits: Limits,
}

type Mode = (OwnedFd, Queues, Datapath);

impl Attempt<'_> {
    fn run(mut self) -> Result<Outcome, Error> {
        if self.device.mac.is_none() {
            return Err(Error::NotEthernet { name: self.device.name });
        }
        let missing = missing_capabilities();
        if !missing.is_empty() {
            return Err(Error::Capabilities { missing });
        }
        self.wait_until_vacant()?;
        // Attaching can reset the link, so first find out whether the memory could ever do.
        self.device.copy_plan(self.options, self.limits)?;
        let program =
            Program::load(self.device.allocated_queues, (FLOWS * self.options.workers) as u32);
        let mut program = program.map_err(Error::system("load the XDP program"))?;

        let before = self.device.clone();
        let native = match self.options.mode {
            XdpMode::Generic => Err(Obstacle::new("it was asked for")),
            _ => self.native(&program)?,
        };
        let (link, queues, datapath) =
            match (native, self.options.mode, self.device.generic_obstacle()) {
                (Ok(mode), ..) => mode,
                (Err(native), XdpMode::ZeroCopy | XdpMode::Native, _) => {
                    return Err(self.refusal(&native));
                }
                (Err(_), XdpMode::Generic, Some(generic)) => return Err(self.refusal(&generic)),
                (Err(native), _, Some(generic)) => {
                    return Ok(Outcome::Declined(format!("{native}, and {generic}")));
                }
                (Err(native), _, None) => self.generic(&program, &native)?,
            };
        let device = self.device;
        warn_of_lost_offloads(&before, &device);

        for (queue, (_, socket)) in queues.bound.iter().enumerate() {
            let set = program.sockets.set(queue, socket);
            set.map_err(Error::system("give the XDP program its sockets"))?;
            if self.options.busy_poll {
                let enabled = socket.enable_busy_poll(64, device.can_prefer_busy_poll(datapath));
                enabled.map_err(Error::system("turn on busy polling"))?;
            }
        }
        Ok(Outcome::Attached(Box::new(Attachment { link, program, queues, datapath, device })))
    }

    /// Zero-copy is had only under a native attach: under a generic one it binds, then stalls.
    fn native(&mut self, program: &Program) -> Result<Result<Mode, Obstacle>, Error> {
        let foreseen = self.device.native_obstacle();
        if let Some(harmful) = foreseen.clone().filter(|obstacle| obstacle.harmful) {
            return Ok(Err(harmful));
        }
        let mut zero_copy = self.options.mode != XdpMode::Native;
        let mut early = None;
        if zero_copy && foreseen.is_none() {
            let first =
                self.device.zero_copy().is_some_and(|facts| facts.bind == Bind::FreeBeforeAttach);
            let plan = self.device.zero_copy_plan(self.options, self.limits);
            match plan.and_then(|plan| first.then(|| self.bind_zero_copy(plan)).transpose()) {
                Ok(bound) => early = bound,
                Err(obstacle) => {
                    self.forgo_zero_copy(&obstacle)?;
                    zero_copy = false;
                }
            }
        }
        if let Some(queues) = early {
            let hook = if queues.plan.has_chains() { Hook::NativeWithFrags } else { Hook::Native };
            match program.attach(self.device.index, hook) {
                Ok(link) => {
                    return self.read_again().map(|()| Ok((link, queues, Datapath::ZeroCopy)));
                }
                Err(error) => {
                    drop(queues);
                    self.wait_until_vacant()?;
                    let driver = self.device.driver_name();
                    let reason = format!("the {driver} driver refused the program ({error})");
                    self.forgo_zero_copy(&self.device.with_hint(Obstacle::new(reason)))?;
                    zero_copy = false;
                    // The driver must have let go of the sockets before it is asked again.
                    thread::sleep(DETACH_TIME);
                }
            }
        }

        let (link, hook) = match self.attach_natively(program, foreseen) {
            Ok(attached) => attached,
            Err(obstacle) => return self.wait_until_vacant().map(|()| Err(obstacle)),
        };
        self.read_again()?;
        if zero_copy {
            let plan = self.device.zero_copy_plan(self.options, self.limits);
            let bound = plan.and_then(|plan| match hook {
                Hook::Native => self.bind_zero_copy(plan),
                _ if plan.has_chains() => self.bind_zero_copy(plan),
                _ => Err(Obstacle::absent(format!(
                    "at an MTU of {}, packets come in several buffers",
                    self.device.mtu
                ))),
            });
            match bound {
                Ok(queues) => return Ok(Ok((link, queues, Datapath::ZeroCopy))),
                Err(obstacle) => self.forgo_zero_copy(&obstacle)?,
            }
        }
        Ok(Ok((link, self.bind_copying()?, Datapath::Native)))
    }

    fn attach_natively(
        &self,
        program: &Program,
        foreseen: Option<Obstacle>,
    ) -> Result<(OwnedFd, Hook), Obstacle> {
        let (device, driver) = (&self.device, self.device.driver_name());
        let mut refusal = std::io::ErrorKind::Unsupported.into();
        for &hook in device.native_hooks() {
            match program.attach(device.index, hook) {
                Ok(link) => return Ok((link, hook)),
                Err(error) => refusal = error,
            }
        }
        Err(foreseen.unwrap_or_else(|| match (refusal.raw_os_error(), device.mtu) {
            (_, mtu @ 3001..) if !device.facts().is_known() => Obstacle::new(format!(
                "the {driver} driver refuses XDP at an MTU of {mtu} ({refusal})"
            ))
            .fix(format!("ip link set dev {} mtu 3000", device.shell_name())),
            (Some(libc::EOPNOTSUPP), _) => device.with_hint(Obstacle::absent(format!(
                "the {driver} driver offers no native XDP here"
            ))),
            _ => device.with_hint(Obstacle::new(format!(
                "the {driver} driver refused the program ({refusal})"
            ))),
        }))
    }

    fn generic(&mut self, program: &Program, why: &Obstacle) -> Result<Mode, Error> {
        let link = match program.attach(self.device.index, Hook::Generic) {
            Ok(link) => link,
            Err(error) => {
                self.wait_until_vacant()?;
                return Err(Error::system("attach the XDP program")(error));
            }
        };
        tracing::warn!(
            interface = self.device.name,
            "using generic mode, because {why}. That slows the interface for every other program: \
             the kernel turns GRO off while we are attached, and may copy each packet"
        );
        self.read_again()?;
        Ok((link, self.bind_copying()?, Datapath::Generic))
    }

    fn bind_zero_copy(&self, plan: Plan) -> Result<Queues, Obstacle> {
        let unsupported = self.device.lacks_zero_copy();
        if self.device.facts().is_known()
            && self.device.zero_copy().is_some_and(|facts| facts.bind == Bind::RestartsDevice)
        {
            tracing::warn!(
                interface = self.device.name,
                "this driver restarts the device for each of {} zero-copy queues, now and on \
                 closing: the mode `native` restarts it once",
                plan.queues
            );
        }
        match Queues::bind(&self.device, self.options, plan, true) {
            Ok(queues)
                if queues
                    .bound
                    .iter()
                    .all(|(_, socket)| socket.is_zero_copy().unwrap_or(false)) =>
            {
                Ok(queues)
            }
            Ok(_) => Err(unsupported),
            Err(Error::System { error, .. }) => {
                Err(Obstacle::absent(format!("{unsupported} ({error})")))
            }
            Err(error) => Err(Obstacle::new(error.to_string())),
        }
    }

    fn bind_copying(&self) -> Result<Queues, Error> {
        let plan = self.device.copy_plan(self.options, self.limits)?;
        Queues::bind(&self.device, self.options, plan, false)
    }

    /// Attaching changes offloads, and on virtio-net and ixgbevf the number of queues.
    fn read_again(&mut self) -> Result<(), Error> {
        self.device = Device::read(&mut self.netlink, &self.device.name)?;
        Ok(())
    }

    fn wait_until_vacant(&mut self) -> Result<(), Error> {
        let deadline = Instant::now() + DETACH_TIME;
        loop {
            let link = device::find(&mut self.netlink, &self.device.name)?;
            if link.xdp_program.is_none() {
                return Ok(());
            }
            if Instant::now() > deadline
                && let Some(Occupant { program, advice }) = Occupant::of(&link)
            {
                return Err(Error::Occupied { name: link.name, program, advice });
            }
            thread::sleep(Duration::from_millis(10));
        }
    }

    fn forgo_zero_copy(&self, obstacle: &Obstacle) -> Result<(), Error> {
        let interface = &self.device.name;
        match self.options.mode {
            XdpMode::ZeroCopy => return Err(self.refusal(obstacle)),
            _ if obstacle.absent => {
                tracing::info!(interface, "not using zero-copy mode, because {obstacle}")
            }
            _ => tracing::warn!(interface, "not using zero-copy mode, because {obstacle}"),
        }
        Ok(())
    }

    fn refusal(&self, obstacle: &Obstacle) -> Error {
        Error::Mode {
            name: self.device.name.clone(),
            mode: self.options.mode,
            reason: obstacle.to_string(),
        }
    }
}

fn warn_of_lost_offloads(before: &Device, after: &Device) {
    let lost = [
        ("lro", before.large_receive_offload && !after.large_receive_offload),
        ("rx-gro-hw", before.hardware_gro && !after.hardware_gro),
    ];
    for (offload, _) in lost.into_iter().filter(|&(_, lost)| lost) {
        tracing::warn!(
            interface = after.name,
            "attaching made the kernel turn {offload} off, and it may stay off afterwards: \
             `ethtool -K {} {offload} on` then restores it",
            after.shell_name()
        );
    }
}

//! Attaching to a device: tries each mode that the device's facts allow, best first.
//!
//! `auto` stops at native mode. Generic mode turns GRO off for every program on the interface, and
//! takes a local sender's GSO batch for one datagram, so it is only for a caller who names it.
//!
//! # Hooks
//!
//! A device has one XDP hook, and we never take it from another program. Our program comes to run
//! there in one of four ways, and the [`Hold`] that results keeps it running.
//!
//! | The hook | We |
//! |---|---|
//! | Is empty | Attach through a BPF link, which the kernel removes even after `SIGKILL` |
//! | Has a predecessor's link | Bind the queues, and then replace the link's program in one step |
//! | Is [shared](sharing) by processes that own some queues each | Put our program in the slots of our queues |
//! | Belongs to somebody else | [Pin](pin) our program, for the owner to call |
//!
//! Only in the first case can we choose the hook's mode. In the others we bind under the hook as it is.

mod hook;
mod occupant;
mod pin;
mod queues;
mod sharing;

use std::{
    io,
    os::fd::OwnedFd,
    thread,
    time::{Duration, Instant},
};

pub(crate) use hook::Hold;
use hook::Installer;
pub use occupant::Occupant;
pub(crate) use pin::Pins;
use queues::Queues;
use qxdp_engine::Wait;
use qxdp_umem::{Queue, Socket};
use sharing::Entry;
pub(crate) use sharing::is_shared;

use crate::{
    error::Error,
    host::Netlink,
    modes::{Datapath, XdpMode},
    nic::{
        budget::{Limits, Plan},
        device::{self, Bind, Device, Obstacle},
        program::{Hook, NextProgram, Program, SharedMaps},
    },
    options::Options,
};

/// A child process holds our previous link for the moment between `fork` and `exec`.
const DETACH_TIME: Duration = Duration::from_millis(200);
/// The most packets that one busy poll takes from the driver.
const BUSY_POLL_PACKETS: u16 = 64;

/// A device with the program attached and a socket on each queue. Nothing is steered yet.
///
/// The hold is dropped first, so that the driver does not restart a queue for each socket.
pub(super) struct Attachment {
    pub(super) hold: Hold,
    pub(super) program: Program,
    pub(super) queues: Queues,
    pub(super) datapath: Datapath,
    pub(super) device: Device,
}

impl Attachment {
    /// Does what needs both the hook and the sockets.
    fn activate(&self, options: &Options) -> Result<(), Error> {
        self.hold
            .claim_queues(&self.program, &self.queues.numbers)
            .map_err(Error::system("put the XDP program on the shared hook"))?;
        if options.wait == Wait::BusyPoll {
            let is_preferred = self.device.can_prefer_busy_poll(self.datapath);
            for (_, socket) in &self.queues.bound {
                socket
                    .enable_busy_poll(BUSY_POLL_PACKETS, is_preferred)
                    .map_err(Error::system("turn on busy polling"))?;
            }
        }
        Ok(())
    }

    fn warn_of_limits(&self, options: &Options) {
        let interface = &self.device.name;
        if options.checksum_offload
            && let Some(reason) = self.device.offload_obstacle(self.datapath == Datapath::ZeroCopy)
        {
            tracing::warn!(interface, "computing checksums ourselves, because {reason}");
        }
        if let Some(shortfall) = self.queues.plan.cramped {
            tracing::warn!(
                interface,
                "bursts will be dropped, because each receive ring has only {} entries. Larger \
                 rings need {shortfall}",
                self.queues.plan.layout(0).rx_ring
            );
        }
    }
}

/// Why a NIC was not attached.
pub(super) enum Failure {
    /// `auto` leaves the NIC to the kernel, for this reason.
    Declined(String),
    Error(Error),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Error(error)
    }
}

/// What this process already has of a device's hook.
pub(super) enum Prior {
    /// A predecessor's link.
    Inherited(OwnedFd),
    /// Our own program, whose queues are to be bound again.
    Own(Hold, Program),
}

/// One try at one NIC.
pub(super) struct Attempt<'a> {
    pub(super) options: &'a Options,
    pub(super) maps: &'a SharedMaps,
    pub(super) next: Option<&'a NextProgram>,
    pub(super) netlink: &'a mut Netlink,
    pub(super) device: Device,
    pub(super) limits: Limits,
}

/// A filled hook, the queues that are bound under it, and the mode that they have.
type Mode = (Hold, Queues, Datapath);

/// Fails unless the device's hook is empty, or becomes so in a moment.
pub(super) fn wait_until_vacant(netlink: &mut Netlink, name: &str) -> Result<(), Error> {
    let deadline = Instant::now() + DETACH_TIME;
    let mut link = device::find(netlink, name)?;
    while link.xdp_program.is_some() && Instant::now() < deadline {
        thread::sleep(Duration::from_millis(10));
        link = device::find(netlink, name)?;
    }
    match Occupant::of(&link) {
        Some(Occupant { program, advice, .. }) => {
            Err(Error::Occupied { name: link.name, program, advice })
        }
        None => Ok(()),
    }
}

impl Attempt<'_> {
    /// Attaches in the best mode that the options and the device allow. This blocks.
    pub(super) fn run(mut self, prior: Option<Prior>) -> Result<Attachment, Failure> {
        self.device.check_queues(self.options)?;
        let mut held = None;
        let mut inherited = None;
        let program = match prior {
            Some(Prior::Own(hold, program)) => {
                held = Some(hold);
                program
            }
            Some(Prior::Inherited(link)) => {
                inherited = Some(link);
                self.new_program()?
            }
            None => self.new_program()?,
        };
        // A process that takes only some of the queues leaves room for others on the hook.
        let mut listener = None;
        if held.is_none() && self.options.queues.is_some() && self.options.pin_program.is_none() {
            match sharing::enter(self.device.index, &self.device.name)? {
                Entry::First(first) => listener = Some(first),
                Entry::Joined(share) => {
                    share
                        .slots()
                        .set_next(self.next)
                        .map_err(Error::system("set the next program of the shared hook"))?;
                    // The first process may have attached only now.
                    self.read_again()?;
                    held = Some(Hold::Shared(share));
                }
            }
        }

        let installer = Installer { program: &program, next: self.next, listener, inherited };
        let (hold, queues, datapath) = if let Some(hold) = held {
            let (queues, datapath) = self.bind_under_hook()?;
            (hold, queues, datapath)
        } else if let Some(folder) = &self.options.pin_program {
            let (queues, datapath) = self.bind_under_hook()?;
            let pins = Pins::new(folder, &self.device.name, &program, self.next)
                .map_err(Error::system("pin the XDP program"))?;
            (Hold::Pinned(pins), queues, datapath)
        } else if installer.inherited.is_some() {
            self.take_over(&installer)?
        } else {
            self.attach(&installer)?
        };
        let attachment = Attachment { hold, program, queues, datapath, device: self.device };
        attachment.activate(self.options)?;
        attachment.warn_of_limits(self.options);
        Ok(attachment)
    }

    fn new_program(&self) -> Result<Program, Error> {
        let program = Program::new(self.maps, self.device.allocated_queues);
        program.map_err(Error::system("load the XDP program"))
    }

    /// For an empty hook.
    fn attach(&mut self, installer: &Installer<'_>) -> Result<Mode, Failure> {
        self.wait_until_vacant()?;
        // Attaching can reset the link, so first find out whether the memory could ever do.
        self.device.copy_plan(self.options, self.limits)?;
        let before = self.device.clone();
        let mode = match self.options.mode {
            XdpMode::Generic => self.generic(installer)?,
            _ => self.native(installer)?,
        };
        warn_of_lost_offloads(&before, &self.device);
        Ok(mode)
    }

    /// The queues come first, so that a hook is not taken from a process that still uses it.
    fn take_over(&mut self, installer: &Installer<'_>) -> Result<Mode, Failure> {
        let (queues, datapath) = self.bind_under_hook()?;
        let mut hooks = match datapath {
            Datapath::Generic => vec![Hook::Generic],
            _ => installer.native_hooks(&self.device),
        };
        if datapath == Datapath::ZeroCopy && queues.plan.has_chains() {
            hooks.retain(|&hook| hook == Hook::NativeWithFrags);
        }
        let (hold, _) = self
            .install_first(installer, &hooks)
            .map_err(Error::system("replace the XDP program of the previous process"))?;
        Ok((hold, queues, datapath))
    }

    /// Binds the queues in the best mode that the hook allows as it is.
    fn bind_under_hook(&mut self) -> Result<(Queues, Datapath), Failure> {
        let link = device::find(self.netlink, &self.device.name)?;
        let mode = if link.xdp_generic { Datapath::Generic } else { Datapath::Native };
        let held_in = link.xdp_program.and(Some(mode));
        // A hook that is still empty can later be filled only in a mode that the device has.
        if held_in.is_none()
            && self.options.mode == XdpMode::Auto
            && let Some(obstacle) = self.device.native_obstacle()
        {
            return Err(self.give_up(&obstacle));
        }
        let zero_copy = match (self.options.mode, held_in) {
            (XdpMode::Generic, Some(Datapath::Native)) => {
                return Err(self.give_up(&Obstacle::new("its XDP hook is held in native mode")));
            }
            (XdpMode::Generic, _) => return Ok((self.bind_copying()?, Datapath::Generic)),
            (_, Some(Datapath::Generic)) => return Err(self.give_up(&Obstacle::generic_hook())),
            (XdpMode::Native, _) => return Ok((self.bind_copying()?, Datapath::Native)),
            (_, None) => Err(Obstacle::new("no XDP program is on its hook yet")),
            (_, Some(_)) => self.device.zero_copy_plan(self.options, self.limits),
        };
        match zero_copy.and_then(|plan| self.bind_zero_copy(plan)) {
            Ok(queues) => return Ok((queues, Datapath::ZeroCopy)),
            Err(obstacle) => self.forgo_zero_copy(&obstacle)?,
        }
        Ok((self.bind_copying()?, Datapath::Native))
    }

    /// Zero-copy is had only under a native attach: under a generic one it binds, then stalls.
    fn native(&mut self, installer: &Installer<'_>) -> Result<Mode, Failure> {
        let foreseen = self.device.native_obstacle();
        if let Some(harmful) = foreseen.clone().filter(|obstacle| obstacle.harmful) {
            return Err(self.give_up(&harmful));
        }
        let hooks = installer.native_hooks(&self.device);
        let Some(&preferred) = hooks.first() else {
            return Err(self.give_up(&Obstacle::new(NextProgram::mismatch(false))));
        };
        let mut zero_copy = self.options.mode != XdpMode::Native;
        if zero_copy && foreseen.is_none() {
            let facts = self.device.zero_copy();
            let binds_first = facts.is_some_and(|facts| facts.bind == Bind::FreeBeforeAttach);
            match self.device.zero_copy_plan(self.options, self.limits) {
                Ok(plan) if binds_first => {
                    match self.bind_then_attach(plan, installer, preferred)? {
                        Some(mode) => return Ok(mode),
                        None => zero_copy = false,
                    }
                }
                Ok(_) => {}
                Err(obstacle) => {
                    self.forgo_zero_copy(&obstacle)?;
                    zero_copy = false;
                }
            }
        }

        let (hold, hook) = match self.install_first(installer, &hooks) {
            Ok(installed) => installed,
            Err(refusal) => {
                let obstacle = foreseen.unwrap_or_else(|| self.device.explain_refusal(&refusal));
                // Another program may have won the hook meanwhile, which is then the better error.
                self.wait_until_vacant()?;
                return Err(self.give_up(&obstacle));
            }
        };
        self.read_again()?;
        if zero_copy {
            let plan = self.device.zero_copy_plan(self.options, self.limits);
            let bound = plan.and_then(|plan| {
                // A driver that took only the hook with frags needs frames that can be chained.
                if hook != preferred && !plan.has_chains() {
                    let mtu = self.device.mtu;
                    let reason = format!("at an MTU of {mtu}, packets come in several buffers");
                    return Err(Obstacle::absent(reason));
                }
                self.bind_zero_copy(plan)
            });
            match bound {
                Ok(queues) => return Ok((hold, queues, Datapath::ZeroCopy)),
                Err(obstacle) => self.forgo_zero_copy(&obstacle)?,
            }
        }
        Ok((hold, self.bind_copying()?, Datapath::Native))
    }

    /// Binds in zero-copy before attaching, so that the link resets only once.
    ///
    /// Returns `None`, with the hook empty again, if a copy mode is to be tried instead.
    fn bind_then_attach(
        &mut self,
        plan: Plan,
        installer: &Installer<'_>,
        preferred: Hook,
    ) -> Result<Option<Mode>, Error> {
        let queues = match self.bind_zero_copy(plan) {
            Ok(queues) => queues,
            Err(obstacle) => {
                self.forgo_zero_copy(&obstacle)?;
                return Ok(None);
            }
        };
        let hook = if queues.plan.has_chains() { Hook::NativeWithFrags } else { preferred };
        match installer.install(&self.device, hook) {
            Ok(hold) => {
                self.read_again()?;
                Ok(Some((hold, queues, Datapath::ZeroCopy)))
            }
            Err(error) => {
                drop(queues);
                self.wait_until_vacant()?;
                let driver = self.device.driver_name();
                let reason = format!("the {driver} driver refused the program ({error})");
                self.forgo_zero_copy(&self.device.with_hint(Obstacle::new(reason)))?;
                // The driver must have let go of the sockets before it is asked again.
                thread::sleep(DETACH_TIME);
                Ok(None)
            }
        }
    }

    /// Takes the first of `hooks` that the driver accepts.
    fn install_first(&self, installer: &Installer<'_>, hooks: &[Hook]) -> io::Result<(Hold, Hook)> {
        let mut refusal = io::Error::other(NextProgram::mismatch(false));
        for &hook in hooks {
            match installer.install(&self.device, hook) {
                Ok(hold) => return Ok((hold, hook)),
                Err(error) => refusal = error,
            }
        }
        Err(refusal)
    }

    fn generic(&mut self, installer: &Installer<'_>) -> Result<Mode, Error> {
        if let Some(obstacle) = self.device.generic_obstacle() {
            return Err(self.refusal(&obstacle));
        }
        let hold = match installer.install(&self.device, Hook::Generic) {
            Ok(hold) => hold,
            Err(error) => {
                self.wait_until_vacant()?;
                return Err(Error::system("attach the XDP program")(error));
            }
        };
        tracing::warn!(
            interface = self.device.name,
            "generic mode slows the interface for every other program: the kernel turns GRO off \
             while we are attached, and may copy each packet"
        );
        self.read_again()?;
        Ok((hold, self.bind_copying()?, Datapath::Generic))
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
        let is_zero_copy = |(_, socket): &(Queue, Socket)| socket.is_zero_copy().unwrap_or(false);
        match Queues::bind(&self.device, self.options, plan, true) {
            Ok(queues) if queues.bound.iter().all(is_zero_copy) => Ok(queues),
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
        let controller = self.device.controller.take();
        self.device = Device { controller, ..Device::read(self.netlink, &self.device.name)? };
        Ok(())
    }

    fn wait_until_vacant(&mut self) -> Result<(), Error> {
        wait_until_vacant(self.netlink, &self.device.name)
    }

    /// Fails if the caller has named zero-copy, and otherwise logs why it is not used.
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

    /// Ends the attempt: `auto` leaves the NIC to the kernel, and a named mode fails.
    fn give_up(&self, obstacle: &Obstacle) -> Failure {
        if self.options.mode != XdpMode::Auto {
            return self.refusal(obstacle).into();
        }
        let mut reason = format!("{} cannot run in native mode: {obstacle}", self.device.name);
        if obstacle.fix.is_none() && self.device.generic_obstacle().is_none() {
            reason += ". The mode `generic` would attach, but slows the interface's other traffic";
        }
        Failure::Declined(reason)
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

//! Attaching to a device: picks a mode that works, and explains it when none does.

use std::{
    io,
    os::fd::OwnedFd,
    thread,
    time::{Duration, Instant},
};

use netlink_sys::protocols::NETLINK_ROUTE;
use qxdp_umem::{Bind, OpenError, Queue, Socket};
use rustix::process::{Resource, getrlimit};

use crate::{
    Builder, Datapath, Error, Wait, XdpMode,
    budget::Plan,
    control::{netlink::Netlink, topology::Link},
    probe::{self, Privileges},
    program::{self, Program},
    sys::Ethtool,
};

/// The kernel releases a closed socket's queue and memory a moment later, in the background.
const RELEASE_TIME: Duration = Duration::from_secs(2);
/// A child process holds our previous link for the moment between `fork` and `exec`.
const DETACH_TIME: Duration = Duration::from_millis(200);

/// A device with the program attached and a socket on each queue. Nothing is steered yet.
pub(crate) struct Attachment {
    pub(crate) link: OwnedFd,
    pub(crate) program: Program,
    pub(crate) queues: Vec<(Queue, Socket)>,
    pub(crate) plan: Plan,
    pub(crate) datapath: Datapath,
    pub(crate) ifindex: u32,
}

pub(crate) fn attach(options: &Builder) -> Result<Attachment, Error> {
    let netlink = Netlink::open(NETLINK_ROUTE, &[]);
    let mut netlink = netlink.map_err(Error::system("open a netlink socket"))?;
    let mut device = Device::find(&mut netlink, options)?;
    let privileges = Privileges::current();
    if !privileges.missing.is_empty() {
        return Err(Error::Capabilities { missing: privileges.missing });
    }
    device.lock_limit = privileges.lock_limit;
    device.wait_until_vacant(&mut netlink)?;
    // Attaching can reset the link, so first find out whether the memory could ever do.
    device.plan(false)?;

    let mut program =
        Program::load(device.rx_queues).map_err(Error::system("load the XDP program"))?;
    let (link, native) = device.link(&program, &mut netlink)?;
    let (datapath, (plan, queues)) = device.bind(native)?;
    for (queue, (_, socket)) in queues.iter().enumerate() {
        let set = program.set_socket(queue as u32, socket);
        set.map_err(Error::system("give the XDP program its sockets"))?;
        if options.wait == Wait::BusyPoll {
            // With zero-copy, preferring the poll stops virtio-net and igb from sending.
            let enabled = socket.enable_busy_poll(64, datapath != Datapath::ZeroCopy);
            enabled.map_err(Error::system("turn on busy polling"))?;
        }
    }
    Ok(Attachment { link, program, queues, plan, datapath, ifindex: device.link.index })
}

struct Device<'a> {
    options: &'a Builder,
    link: Link,
    driver: String,
    rx_queues: u32,
    tx_queues: u32,
    lock_limit: Option<usize>,
}

type Bound = (Plan, Vec<(Queue, Socket)>);

impl<'a> Device<'a> {
    fn find(netlink: &mut Netlink, options: &'a Builder) -> Result<Self, Error> {
        let link = probe::find(netlink, &options.name)?;
        if link.mac.is_none() {
            return Err(Error::NotEthernet { name: link.name });
        }
        if link.controller.is_some() {
            tracing::warn!(
                interface = link.name,
                "this is a port of a bond, bridge or VRF, so its traffic goes through the kernel: \
                 name that device instead"
            );
        }
        let (rx_queues, tx_queues) = probe::queues(&link);
        Ok(Self {
            options,
            driver: Ethtool::new(&link.name).and_then(|tool| tool.driver()).unwrap_or_default(),
            link,
            rx_queues,
            tx_queues,
            lock_limit: None,
        })
    }

    fn wait_until_vacant(&self, netlink: &mut Netlink) -> Result<(), Error> {
        let deadline = Instant::now() + DETACH_TIME;
        while let Some(id) = probe::find(netlink, &self.link.name)?.xdp_program {
            if Instant::now() > deadline {
                return Err(Error::Occupied {
                    name: self.link.name.clone(),
                    program: program::describe(id),
                });
            }
            thread::sleep(Duration::from_millis(10));
        }
        Ok(())
    }

    /// Attaches the program, and says whether natively.
    fn link(&self, program: &Program, netlink: &mut Netlink) -> Result<(OwnedFd, bool), Error> {
        if self.options.mode != XdpMode::Generic {
            let refusal = match self.link.kind.as_str() {
                // The program would run on the bond's ports, where our sockets are not bound.
                "bond" => "a bond cannot deliver to AF_XDP natively".into(),
                _ => match program.attach(self.link.index, true) {
                    Ok(link) => return Ok((link, true)),
                    Err(error) => {
                        self.wait_until_vacant(netlink)?;
                        self.explain_native(&error)
                    }
                },
            };
            self.step_down(self.options.mode != XdpMode::Auto, "native", refusal)?;
        }
        match program.attach(self.link.index, false) {
            Ok(link) => Ok((link, false)),
            Err(error) => {
                self.wait_until_vacant(netlink)?;
                Err(Error::system("attach the XDP program")(error))
            }
        }
    }

    fn explain_native(&self, error: &io::Error) -> String {
        let (driver, mtu) = (&self.driver, self.link.mtu);
        match error.raw_os_error() {
            _ if mtu > 3000 => {
                format!("the {driver} driver refuses XDP at an MTU of {mtu} ({error})")
            }
            Some(libc::EOPNOTSUPP) => format!("the {driver} driver offers no native XDP here"),
            _ => format!("the {driver} driver refused the program ({error})"),
        }
    }

    /// Zero-copy is tried only under a native attach: under a generic one it binds, then stalls.
    fn bind(&self, native: bool) -> Result<(Datapath, Bound), Error> {
        let forced = self.options.mode == XdpMode::ZeroCopy;
        if native && (forced || self.options.mode == XdpMode::Auto) {
            match self.bind_zero_copy() {
                Ok(bound) => return Ok((Datapath::ZeroCopy, bound)),
                Err(refusal) => self.step_down(forced, "zero-copy", refusal)?,
            }
        }
        let datapath = if native { Datapath::Native } else { Datapath::Generic };
        Ok((datapath, self.bind_all(false)?))
    }

    fn bind_zero_copy(&self) -> Result<Bound, String> {
        let driver = &self.driver;
        if driver == "igb" && self.options.frame_size == Some(2048) {
            return Err("igb cuts packets short in frames of 2048 bytes, and needs 4096".into());
        }
        let unsupported = format!("the {driver} driver offers no zero-copy here");
        if probe::offers(self.link.index).is_some_and(|offers| !offers.zero_copy) {
            return Err(unsupported);
        }
        match self.bind_all(true) {
            Ok((_, queues))
                if !queues.iter().all(|(_, socket)| socket.is_zero_copy().unwrap_or(false)) =>
            {
                Err(unsupported)
            }
            Ok(bound) => Ok(bound),
            Err(Error::System { error, .. }) => Err(format!("{unsupported} ({error})")),
            Err(error) => Err(error.to_string()),
        }
    }

    fn bind_all(&self, zero_copy: bool) -> Result<Bound, Error> {
        let plan = self.plan(zero_copy)?;
        let deadline = Instant::now() + RELEASE_TIME;
        let open = |queue| loop {
            let mut bind = Bind::new(&self.link.name, queue);
            (bind.zero_copy, bind.need_wakeup) = (zero_copy, self.options.need_wakeup);
            bind.huge_page_limit = plan.allowance(queue);
            let error = match Queue::open(&bind, plan.layout(queue)) {
                Ok(opened) => return Ok(opened),
                Err(error) => self.explain_open(error, queue, &plan),
            };
            let passing = matches!(error, Error::QueueBusy { .. } | Error::LockedMemory { .. });
            if !passing || Instant::now() > deadline {
                return Err(error);
            }
            thread::sleep(Duration::from_millis(5));
        };
        Ok((plan, (0..plan.queues).map(open).collect::<Result<_, _>>()?))
    }

    fn explain_open(&self, error: OpenError, queue: u32, plan: &Plan) -> Error {
        match error {
            OpenError::Memory(error) if error.raw_os_error() == Some(libc::ENOBUFS) => {
                Error::LockedMemory {
                    needed: plan.bytes(),
                    limit: getrlimit(Resource::Memlock).current.unwrap_or(u64::MAX) as usize,
                }
            }
            OpenError::Memory(error) if error.raw_os_error() == Some(libc::EAFNOSUPPORT) => {
                Error::System {
                    action: "use AF_XDP, which needs CONFIG_XDP_SOCKETS and a sandbox that allows it",
                    error,
                }
            }
            OpenError::Memory(error) => Error::system("set up memory for AF_XDP")(error),
            OpenError::Bind(error) if error.raw_os_error() == Some(libc::EBUSY) => {
                Error::QueueBusy { name: self.link.name.clone(), queue }
            }
            OpenError::Bind(error) => Error::system("bind an AF_XDP socket")(error),
            other => Error::Invalid(other.to_string()),
        }
    }

    fn plan(&self, zero_copy: bool) -> Result<Plan, Error> {
        // Drivers round a frame's room down, igb as far as 1,024 bytes of 2,048.
        let roomy = zero_copy || self.link.mtu > 1774;
        let frame_size = self.options.frame_size.unwrap_or(if roomy { 4096 } else { 2048 });
        // A socket past the last transmit queue would silently send nothing.
        let senders = self.rx_queues.min(self.tx_queues).min(self.options.workers as u32);
        Plan::new(self.options, frame_size, self.rx_queues, senders, self.lock_limit)
    }

    fn step_down(&self, forced: bool, from: &str, reason: String) -> Result<(), Error> {
        if forced {
            return Err(Error::Mode {
                name: self.link.name.clone(),
                mode: self.options.mode,
                reason,
            });
        }
        tracing::info!(interface = self.link.name, "not using {from} mode, because {reason}");
        Ok(())
    }
}

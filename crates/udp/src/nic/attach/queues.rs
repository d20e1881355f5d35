//! Binds an AF_XDP socket to each queue of a device.

use std::{
    thread,
    time::{Duration, Instant},
};

use qxdp_umem::{Bind, OpenError, Queue, Socket};
use rustix::process::{Resource, getrlimit};

use crate::{
    error::Error,
    nic::{budget::Plan, device::Device},
    options::Options,
};

/// The kernel releases a closed socket's queue and memory in the background. It takes one queue
/// after another, and some drivers restart for each, so every queue gets this long.
const RELEASE_TIME: Duration = Duration::from_secs(2);
/// The time for each queue of a driver that resets the link.
const RELEASE_TIME_WITH_RESET: Duration = Duration::from_secs(10);

pub(crate) struct Queues {
    pub(crate) plan: Plan,
    /// The queue of each socket. The plan goes by position.
    pub(crate) numbers: Vec<u32>,
    pub(crate) bound: Vec<(Queue, Socket)>,
    pub(crate) checksum_offload: bool,
}

impl Queues {
    pub(super) fn bind(
        device: &Device,
        options: &Options,
        mut plan: Plan,
        zero_copy: bool,
    ) -> Result<Self, Error> {
        let timeout = if device.facts().resets { RELEASE_TIME_WITH_RESET } else { RELEASE_TIME };
        let mut numbers = device.queue_numbers(options);
        let mut bound = Vec::new();
        let checksum_offload =
            options.checksum_offload && device.offload_obstacle(zero_copy).is_none();
        for (queue, &number) in (0..plan.queues).zip(&numbers) {
            let mut bind = Bind::new(&device.name, number);
            bind.zero_copy = zero_copy;
            bind.need_wakeup = options.need_wakeup;
            bind.huge_page_limit = plan.allowance(queue);
            bind.checksum_offload = checksum_offload && plan.layout(queue).tx_frames > 0;
            match once_released(timeout, || Queue::open(&bind, plan.layout(queue))) {
                Ok(opened) => bound.push(opened),
                // Without sysfs or a channel query, only this shows where the queues in use end.
                Err(OpenError::Bind(error))
                    if error.raw_os_error() == Some(libc::EINVAL)
                        && queue > 0
                        && device.channels.is_none() =>
                {
                    plan.queues = queue;
                    plan.senders = plan.senders.min(queue);
                    break;
                }
                Err(error) => return Err(explain(error, device, number, &plan)),
            }
        }
        numbers.truncate(bound.len());
        Ok(Self { plan, numbers, bound, checksum_offload })
    }
}

/// Tries `open` again for as long as a predecessor may still hold the queue or the memory.
fn once_released<T>(
    timeout: Duration,
    mut open: impl FnMut() -> Result<T, OpenError>,
) -> Result<T, OpenError> {
    let started = Instant::now();
    loop {
        let outcome = open();
        let held = match &outcome {
            Err(OpenError::Bind(error)) => error.raw_os_error() == Some(libc::EBUSY),
            Err(OpenError::Memory(error)) => error.raw_os_error() == Some(libc::ENOBUFS),
            _ => false,
        };
        if !held || started.elapsed() >= timeout {
            return outcome;
        }
        thread::sleep(Duration::from_millis(5));
    }
}

fn explain(error: OpenError, device: &Device, queue: u32, plan: &Plan) -> Error {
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
            Error::QueueBusy { name: device.name.clone(), queue }
        }
        OpenError::Bind(error) => Error::system("bind an AF_XDP socket")(error),
        other => Error::Invalid(other.to_string()),
    }
}

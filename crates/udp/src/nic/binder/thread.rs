//! The binder's thread, which alone may keep the capabilities that attaching needs.

use std::{
    io,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
        mpsc::{self, RecvTimeoutError},
    },
    thread::JoinHandle,
    time::{Duration, Instant},
};

use rustix::thread::CapabilitySet;

use super::Binder;
use crate::nic::rights;

/// How often the binder checks for what netlink does not announce, such as more queues or larger rings.
const CHECK_PERIOD: Duration = Duration::from_millis(500);

enum Order {
    Look,
    Run(Box<dyn FnOnce(&mut Binder) + Send>),
    Stop,
}

/// Gives the thread its orders.
#[derive(Clone)]
pub(crate) struct Remote {
    orders: mpsc::Sender<Order>,
    /// A look has been ordered and has not begun, so that a storm of events queues only one.
    looking: Arc<AtomicBool>,
}

/// The thread's end of a [`Remote`].
pub(crate) struct Orders {
    orders: mpsc::Receiver<Order>,
    looking: Arc<AtomicBool>,
}

impl Remote {
    pub(crate) fn new() -> (Self, Orders) {
        let (sender, orders) = mpsc::channel();
        let looking = Arc::<AtomicBool>::default();
        (Self { orders: sender, looking: looking.clone() }, Orders { orders, looking })
    }

    pub(crate) fn devices_changed(&self) {
        if !self.looking.swap(true, Ordering::AcqRel) {
            _ = self.orders.send(Order::Look);
        }
    }

    /// Runs `work` on the thread, and waits for it.
    pub(crate) fn run<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Binder) -> T + Send + 'static,
    ) -> io::Result<T> {
        let (reply, replied) = mpsc::channel();
        _ = self.orders.send(Order::Run(Box::new(move |binder| _ = reply.send(work(binder)))));
        replied.recv().map_err(|_| io::Error::other("the thread that binds queues has ended"))
    }

    pub(crate) fn stop(&self) {
        _ = self.orders.send(Order::Stop);
    }
}

impl Binder {
    pub(crate) fn spawn(mut self, orders: Orders) -> io::Result<JoinHandle<()>> {
        let kept =
            if self.needs_rights() { rights::for_attaching() } else { CapabilitySet::empty() };
        rights::spawn("qxdp-binder", kept, move || self.obey(&orders))
    }

    fn obey(&mut self, Orders { orders, looking }: &Orders) {
        let mut next_check = Instant::now() + CHECK_PERIOD;
        let mut failed = false;
        loop {
            match orders.recv_timeout(next_check.saturating_duration_since(Instant::now())) {
                Ok(Order::Look) => looking.store(false, Ordering::Release),
                Ok(Order::Run(work)) => {
                    work(self);
                    continue;
                }
                Ok(Order::Stop) | Err(RecvTimeoutError::Disconnected) => return,
                Err(RecvTimeoutError::Timeout) => {
                    next_check = Instant::now() + CHECK_PERIOD;
                    if !failed && !self.is_due() {
                        continue;
                    }
                }
            }
            failed =
                self.look().inspect_err(|error| tracing::warn!("{error}; will retry")).is_err();
            if !self.needs_rights() {
                rights::keep_only(CapabilitySet::empty());
            }
        }
    }
}

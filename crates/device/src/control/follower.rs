//! Starting and stopping the control thread.

use std::{
    io,
    sync::{Arc, Mutex, atomic::AtomicU64, mpsc},
    thread::{self, JoinHandle},
    time::Instant,
};

use qxdp_engine::GatedRx;
use rustix::thread::{CapabilitySet, CapabilitySets, set_capabilities};

use super::{
    channel::Channel,
    steering::Steering,
    thread::{Control, Setup},
};
use crate::{
    attach::Attachment,
    attached::Attached,
    device::Device,
    error::Error,
    lock::lock,
    options::Options,
    shards::{Rings, Shards},
    sys,
};

const ACTION: &str = "follow the kernel's routes";

/// An attached device whose rings have been handed out, and which nobody follows yet.
pub struct Follower {
    attached: Arc<Attached>,
    setup: Setup,
}

impl Follower {
    /// Deals the rings out, one [`Rings`] for each worker. All times count from `epoch`.
    pub fn new(
        attachment: Attachment,
        options: &Options,
        epoch: Instant,
    ) -> Result<(Vec<Rings>, Self), Error> {
        let (control, requests) = Channel::new().map_err(Error::system(ACTION))?;
        let Attachment { link, program, queues, datapath, device } = attachment;
        let (plan, receiving_shards) = (queues.plan, options.workers.min(queues.bound.len()));
        let gates: Vec<_> = (0..queues.bound.len()).map(|queue| program.gate(queue)).collect();
        let mut rings: Vec<_> = (0..options.workers).map(|_| Rings::default()).collect();
        let (mut sockets, mut huge_page_bytes) = (Vec::new(), 0);
        for (index, (queue, socket)) in queues.bound.into_iter().enumerate() {
            let (layout, shard) = (plan.layout(index as u32), &mut rings[index % receiving_shards]);
            let mut rx = GatedRx::new(queue.rx, gates[index].clone(), layout.rx_ring);
            if let Some(bytes) = Device::chained_frame_bytes(datapath, &plan) {
                gates[index].set_frame_bytes(bytes);
                rx = rx.with_chains(bytes);
            }
            shard.queues.push(rx);
            if index < plan.senders as usize {
                shard.tx = Some(queue.tx);
            }
            if socket.has_huge_pages() {
                huge_page_bytes += layout.bytes();
            }
            sockets.push(socket);
        }
        let max_packet = device.longest_steered_packet(datapath, &plan);
        let attached = Attached {
            steering: Mutex::new(Steering::new(link, program.bindings, program.leases, max_packet)),
            filter: Mutex::new(program.filter),
            verdicts: program.verdicts,
            gates,
            namespace: sys::namespace_of(&sockets[0]),
            sockets,
            control,
            name: options.name.clone(),
            epoch,
            ifindex: device.index,
            receiving_shards,
            datapath,
            frame_bytes: plan.bytes(),
            huge_page_bytes,
            kernel_reason: Mutex::new(None),
            undelivered: AtomicU64::new(0),
            deaf_queues: AtomicU64::new(0),
        };
        let setup = Setup {
            requests,
            sockets: program.sockets,
            packet_capacity: plan.layout(0).packet_capacity(),
            ipv4_checksum: options.ipv4_checksum,
            largest_safe_ring: device.largest_safe_ring(&plan),
            largest_safe_mtu: device.largest_safe_mtu(datapath, &plan),
        };
        Ok((rings, Self { attached: Arc::new(attached), setup }))
    }

    /// The device.
    pub fn attached(&self) -> &Arc<Attached> {
        &self.attached
    }

    /// Reads the kernel's state, tells `shards` of it, and starts the thread that follows it.
    pub fn start(self, shards: Arc<dyn Shards>) -> Result<Running, Error> {
        let mut running = Running { attached: self.attached.clone(), thread: None };
        let thread = Control::new(self.attached, shards, self.setup).and_then(spawn);
        running.thread = Some(thread.map_err(Error::system(ACTION))?);
        Ok(running)
    }
}

/// A device that is being followed. Dropping this stops the thread and detaches the program.
pub struct Running {
    attached: Arc<Attached>,
    thread: Option<JoinHandle<()>>,
}

impl Running {
    /// The device.
    #[inline]
    pub fn attached(&self) -> &Arc<Attached> {
        &self.attached
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.attached.control.stop();
        // A tap runs on the control thread too, and may hold the interface's last handle.
        let others = |thread: &JoinHandle<()>| thread.thread().id() != thread::current().id();
        _ = self.thread.take().filter(others).map(JoinHandle::join);
        lock(&self.attached.steering).detach("it is closed".into());
    }
}

fn spawn(mut control: Control) -> io::Result<JoinHandle<()>> {
    // Capabilities belong to threads. This one needs none, and the caller could not drop them.
    let (dropped, has_dropped) = mpsc::channel();
    let thread = thread::Builder::new().name("qxdp-control".into()).spawn(move || {
        let none = CapabilitySet::empty();
        let sets = CapabilitySets { effective: none, permitted: none, inheritable: none };
        _ = rustix::thread::set_no_new_privs(true);
        _ = dropped.send(set_capabilities(None, sets));
        control.run();
    })?;
    _ = has_dropped.recv();
    Ok(thread)
}

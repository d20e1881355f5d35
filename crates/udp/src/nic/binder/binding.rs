//! A NIC from the moment that its queues are bound until they are given up.

use std::{
    io,
    os::unix::net::UnixDatagram,
    sync::{Arc, Mutex, atomic::AtomicU64},
};

use qxdp_engine::{GatedRx, NicId, RxQueue};

use crate::{
    host::{Carrier, Link},
    modes::Datapath,
    nic::{
        attach::{Attachment, Hold, Prior},
        device::{self, Device},
        inventory::{BoundQueue, Nic},
        program::Program,
        steering::SteeredNic,
    },
    shards::Rings,
    sys::Ethtool,
};

/// Drivers whose peer may be a process on the same machine, though they look like hardware.
const PARAVIRTUAL: [&str; 4] = ["virtio_net", "hv_netvsc", "vif", "vmxnet3"];

/// The hold is dropped first, so that the driver does not restart a queue for each socket.
pub(super) struct Binding {
    /// `None` once the program has been taken off in haste.
    pub(super) hold: Option<Hold>,
    program: Program,
    pub(super) nic: Arc<Nic>,
    /// As of the last look.
    link: Link,
    /// As in [`Carrier`].
    receiver: u32,
    rx_queues: u32,
    /// With a larger receive ring than this, the driver would stop receiving.
    largest_safe_ring: Option<u32>,
    /// The driver would accept a larger MTU, and then drop every program's large packets.
    largest_safe_mtu: u32,
    /// Shows a successor that the NIC is held by a process of ours.
    _announcement: Option<UnixDatagram>,
}

impl Binding {
    /// Deals the queues to the shards in turn.
    pub(super) fn new(
        id: NicId,
        carrier: &Carrier,
        attachment: Attachment,
        workers: usize,
        announcement: Option<UnixDatagram>,
    ) -> io::Result<(Self, Vec<Rings>, SteeredNic)> {
        let Attachment { program, queues, datapath, device, hold } = attachment;
        let plan = queues.plan;
        let mut sockets = program.sockets()?;
        let bindings = program.bindings()?;
        let mut rings: Vec<_> = (0..workers).map(|_| Rings::default()).collect();
        let is_virtual = !carrier.link.kind.is_empty()
            || device.driver.as_deref().is_some_and(|driver| PARAVIRTUAL.contains(&driver));
        let mut bound = Vec::new();
        let mut huge_page_bytes = 0;
        for (at, ((queue, socket), number)) in
            queues.bound.into_iter().zip(queues.numbers).enumerate()
        {
            let layout = plan.layout(at as u32);
            let shard = at % workers;
            let gate = program.gate(number as usize);
            gate.reset();
            let mut rx = GatedRx::new(queue.rx, gate.clone(), layout.rx_ring);
            if let Some(bytes) = Device::chained_frame_bytes(datapath, &plan) {
                gate.set_frame_bytes(bytes);
                rx = rx.with_chains(bytes);
            }
            let receiver = carrier.receiver;
            rings[shard].queues.push(RxQueue { nic: id, number, device: receiver, is_virtual, rx });
            if at < plan.senders as usize {
                rings[shard].tx = Some(queue.tx);
            }
            if socket.has_huge_pages() {
                huge_page_bytes += layout.bytes();
            }
            sockets.set(number as usize, &socket)?;
            bound.push(BoundQueue { number, shard, socket: Arc::new(socket), gate });
        }
        let nic = Nic {
            id,
            index: device.index,
            name: device.name.clone(),
            datapath,
            queues: bound,
            senders: plan.senders as usize,
            packet_capacity: plan.layout(0).packet_capacity(),
            checksum_offload: queues.checksum_offload,
            frame_bytes: plan.bytes(),
            huge_page_bytes,
            sockets: Mutex::new(sockets),
            undelivered: AtomicU64::new(0),
            deaf_queues: AtomicU64::new(0),
        };
        let max_packet = device.longest_steered_packet(datapath, &plan);
        let binding = Self {
            hold: Some(hold),
            program,
            nic: Arc::new(nic),
            link: carrier.link.clone(),
            receiver: carrier.receiver,
            rx_queues: device.rx_queues,
            largest_safe_ring: device.largest_safe_ring(&plan),
            largest_safe_mtu: device.largest_safe_mtu(datapath, &plan),
            _announcement: announcement,
        };
        let rx_ring = plan.layout(0).rx_ring as usize;
        Ok((binding, rings, SteeredNic { index: device.index, bindings, max_packet, rx_ring }))
    }

    /// Takes in the NIC's present state, and returns why it must be given up, if it must.
    pub(super) fn follow(&mut self, wanted: &[Carrier]) -> Option<String> {
        let is_ours = |carrier: &&Carrier| {
            carrier.link.index == self.nic.index && carrier.receiver == self.receiver
        };
        match wanted.iter().find(is_ours) {
            Some(carrier) if !self.nic.is_gone() => {
                self.link.clone_from(&carrier.link);
                self.danger()
            }
            _ if self.receiver == self.nic.index => Some("the interface is gone".into()),
            _ => Some(format!("{} no longer carries its packets", self.nic.name)),
        }
    }

    /// Why staying attached would harm the host, if it would.
    pub(super) fn danger(&self) -> Option<String> {
        // The owner of a hook can attach after we have pinned our program for it.
        let is_pinned = matches!(self.hold, Some(Hold::Pinned(_)));
        if is_pinned && self.link.xdp_generic && self.nic.datapath != Datapath::Generic {
            return Some("its XDP hook is now held in generic mode".into());
        }
        let mtu = self.link.mtu;
        let most = self.largest_safe_mtu;
        if mtu > most {
            return Some(format!(
                "its MTU has grown to {mtu}, and the mode that it was opened in takes only {most}"
            ));
        }
        let most = self.largest_safe_ring?;
        let ring = Ethtool::new(&self.link.name).and_then(|ethtool| ethtool.rx_descriptors());
        ring.ok().filter(|&ring| ring > most).map(|ring| {
            format!(
                "its receive ring has grown to {ring} entries, and with frames for only {most} \
                 the driver would stop receiving"
            )
        })
    }

    pub(super) fn has_other_queues(&self) -> bool {
        device::receive_queues(&self.link) != self.rx_queues
    }

    /// Closes the sockets, and leaves the program on its hook for the next ones.
    pub(super) fn vacate(self) -> Option<Prior> {
        Some(Prior::Own(self.hold?, self.program))
    }
}

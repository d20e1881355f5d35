//! A NIC whose transmit queues share one wire, and the host's qdisc in front of each queue.

use std::collections::VecDeque;

use qxdp_engine::{Nanos, SECOND};
use qxdp_umem::SimulatedDevice;

use crate::byte_limit::ByteLimit;

const PING_BYTES: usize = 98;

/// When the driver learns that packets have left.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Interrupts {
    /// This long after the first packet that it does not know of.
    After(Nanos),
    /// Once three quarters of what was in flight at the last interrupt has left, as on virtio-net.
    ThreeQuarters,
    /// Only when it is kicked.
    Never,
}

struct Packet {
    bytes: usize,
    /// The frames that it holds, which is none for the host's.
    frames: usize,
    /// Whether it counts against the byte queue limit.
    counted: bool,
}

pub(crate) struct TxQueue {
    device: SimulatedDevice,
    waiting: VecDeque<Packet>,
    /// On the wire or gone, and not yet completed.
    in_flight: usize,
    gone: Vec<Packet>,
    interrupt_at: Option<Nanos>,
    interrupt_after_packets: usize,
    limit: ByteLimit,
    ping_in_qdisc: bool,
    /// Our packets that have left.
    pub(crate) delivered: usize,
    /// The host's packets that have left.
    pub(crate) pings: usize,
}

impl TxQueue {
    pub(crate) fn new(device: SimulatedDevice, limit: ByteLimit) -> Self {
        Self {
            device,
            waiting: VecDeque::new(),
            in_flight: 0,
            gone: Vec::new(),
            interrupt_at: None,
            interrupt_after_packets: 1,
            limit,
            ping_in_qdisc: false,
            delivered: 0,
            pings: 0,
        }
    }

    fn push(&mut self, packet: Packet) {
        if packet.counted {
            self.limit.queued(packet.bytes);
        }
        self.waiting.push_back(packet);
    }

    fn run_qdisc(&mut self) {
        if self.limit.lets_qdisc_run() && std::mem::take(&mut self.ping_in_qdisc) {
            self.push(Packet { bytes: PING_BYTES, frames: 0, counted: true });
        }
    }

    fn complete(&mut self, now: Nanos) {
        let mut counted = 0;
        for packet in self.gone.drain(..) {
            self.device.complete(packet.frames);
            self.in_flight -= 1;
            counted += if packet.counted { packet.bytes } else { 0 };
        }
        if counted > 0 {
            self.limit.completed(counted, now);
        }
        self.interrupt_at = None;
        self.interrupt_after_packets = (self.waiting.len() + self.in_flight) * 3 / 4;
        self.run_qdisc();
    }
}

pub(crate) struct Nic {
    pub(crate) queues: Vec<TxQueue>,
    pub(crate) bits_per_second: u64,
    interrupts: Interrupts,
    /// Most drivers count our frames against the byte queue limit only in copy mode.
    zero_copy: bool,
    /// The packet on the wire, with its queue and the time at which it will have left.
    sending: Option<(Packet, usize, Nanos)>,
    last_served: usize,
}

impl Nic {
    pub(crate) fn new(bits_per_second: u64, interrupts: Interrupts, zero_copy: bool) -> Self {
        Self {
            queues: Vec::new(),
            bits_per_second,
            interrupts,
            zero_copy,
            sending: None,
            last_served: 0,
        }
    }

    /// Takes what has been published on a queue, in packets of `frames` frames.
    pub(crate) fn kick(&mut self, index: usize, frames: usize, now: Nanos) {
        let queue = &mut self.queues[index];
        if matches!(self.interrupts, Interrupts::Never) {
            queue.complete(now);
        }
        for packet in queue.device.transmit(usize::MAX) {
            queue.push(Packet { bytes: packet.len(), frames, counted: !self.zero_copy });
        }
        self.start_sending(now);
    }

    /// Gives the first queue's qdisc a packet of the host's.
    pub(crate) fn ping(&mut self, now: Nanos) {
        self.queues[0].ping_in_qdisc = true;
        self.queues[0].run_qdisc();
        self.start_sending(now);
    }

    pub(crate) fn next_event(&self) -> Option<Nanos> {
        let interrupts = self.queues.iter().filter_map(|queue| queue.interrupt_at);
        interrupts.chain(self.sending.as_ref().map(|(_, _, until)| *until)).min()
    }

    /// Does what is due at `now`, which is no later than [`next_event`](Self::next_event).
    pub(crate) fn run(&mut self, now: Nanos) {
        if let Some((packet, index, _)) = self.sending.take_if(|(_, _, until)| *until <= now) {
            let queue = &mut self.queues[index];
            if packet.frames == 0 {
                queue.pings += 1;
            } else {
                queue.delivered += 1;
            }
            queue.gone.push(packet);
            match self.interrupts {
                Interrupts::After(delay) => _ = queue.interrupt_at.get_or_insert(now + delay),
                Interrupts::ThreeQuarters if queue.gone.len() >= queue.interrupt_after_packets => {
                    queue.interrupt_at = Some(now);
                }
                Interrupts::ThreeQuarters | Interrupts::Never => {}
            }
        }
        for queue in &mut self.queues {
            if queue.interrupt_at.is_some_and(|at| at <= now) {
                queue.complete(now);
            }
        }
        self.start_sending(now);
    }

    /// The wire serves the queues in turn.
    fn start_sending(&mut self, now: Nanos) {
        for _ in 0..self.queues.len() {
            if self.sending.is_some() {
                return;
            }
            self.last_served = (self.last_served + 1) % self.queues.len();
            let queue = &mut self.queues[self.last_served];
            if let Some(packet) = queue.waiting.pop_front() {
                queue.in_flight += 1;
                let until = now + packet.bytes as u64 * 8 * SECOND / self.bits_per_second;
                self.sending = Some((packet, self.last_served, until));
            }
        }
    }
}

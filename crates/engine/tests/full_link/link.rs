//! Runs bulk senders and a host that pings over one link, and measures what each gets.

use fastrand::Rng;
use qxdp_engine::{MICROSECOND, MILLISECOND, Nanos, SECOND};
use qxdp_umem::{Layout, Queue};

use crate::{
    byte_limit::ByteLimit,
    nic::{Interrupts, Nic, TxQueue},
    worker::{Load, Worker},
};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Scenario {
    pub(crate) bits_per_second: u64,
    pub(crate) interrupts: Interrupts,
    pub(crate) zero_copy: bool,
    pub(crate) workers: usize,
    pub(crate) tx_ring: u32,
    pub(crate) load: Load,
}

impl Scenario {
    /// The time that one of our packets takes on the wire.
    pub(crate) fn packet_time(&self) -> Nanos {
        self.load.packet_bytes as u64 * 8 * SECOND / self.bits_per_second
    }
}

#[derive(Debug)]
pub(crate) struct Outcome {
    /// The part of the wire's time that our packets took.
    pub(crate) utilisation: f64,
    /// The part of a core that the busiest shard's task took.
    pub(crate) task_load: f64,
    /// From the qdisc to the far end of the wire.
    pub(crate) median_ping: Nanos,
    pub(crate) slowest_ping: Nanos,
}

pub(crate) struct Link {
    scenario: Scenario,
    random: Rng,
    now: Nanos,
    nic: Nic,
    workers: Vec<Worker>,
    frames_per_packet: usize,
}

impl Link {
    /// `hold_time` is how often the kernel may lower a byte queue limit.
    pub(crate) fn new(scenario: Scenario, hold_time: Nanos, random: Rng) -> Self {
        let mut layout = Layout::default();
        layout.rx_ring = 8;
        layout.tx_ring = scenario.tx_ring;
        layout.tx_frames = scenario.tx_ring + 768;
        layout.chains = scenario.load.packet_bytes > layout.frame_capacity();
        let mut nic = Nic::new(scenario.bits_per_second, scenario.interrupts, scenario.zero_copy);
        let mut workers = Vec::new();
        for _ in 0..scenario.workers {
            let (queue, device) = Queue::simulated(layout).unwrap();
            nic.queues.push(TxQueue::new(device, ByteLimit::new(hold_time)));
            workers.push(Worker::new(queue.tx, scenario.load));
        }
        let frames_per_packet = scenario.load.packet_bytes.div_ceil(layout.frame_capacity());
        Self { scenario, random, now: 0, nic, workers, frames_per_packet }
    }

    pub(crate) fn set_speed(&mut self, bits_per_second: u64) {
        self.scenario.bits_per_second = bits_per_second;
        self.nic.bits_per_second = bits_per_second;
    }

    /// The host sends one ping after another, with a pause between them.
    pub(crate) fn run(&mut self, duration: Nanos) -> Outcome {
        let end = self.now + duration;
        let delivered = self.delivered();
        for worker in &mut self.workers {
            worker.task_time = 0;
        }
        let mut pings = Vec::new();
        while self.now < end {
            let pause = self.random.u64(..duration / 20).max(MILLISECOND);
            self.run_until(end.min(self.now + pause), |_| false);
            let sent_at = self.now;
            let answered = self.nic.queues[0].pings;
            self.nic.ping(sent_at);
            self.run_until(end, |nic| nic.queues[0].pings > answered);
            pings.push(self.now - sent_at);
        }
        pings.sort_unstable();
        let wire_time = (self.delivered() - delivered) as u64 * self.scenario.packet_time();
        let task_time = self.workers.iter().map(|worker| worker.task_time).max().unwrap();
        Outcome {
            utilisation: wire_time as f64 / duration as f64,
            task_load: task_time as f64 / duration as f64,
            median_ping: pings[pings.len() / 2],
            slowest_ping: pings[pings.len() - 1],
        }
    }

    fn delivered(&self) -> usize {
        self.nic.queues.iter().map(|queue| queue.delivered).sum()
    }

    fn run_until(&mut self, end: Nanos, is_done: impl Fn(&Nic) -> bool) {
        while self.now < end && !is_done(&self.nic) {
            let workers = self.workers.iter().zip(&self.nic.queues);
            let events = workers.filter_map(|(worker, queue)| worker.next_event(queue.delivered));
            self.now = events.chain(self.nic.next_event()).fold(end, Nanos::min).max(self.now);
            self.nic.run(self.now);
            for (index, worker) in self.workers.iter_mut().enumerate() {
                let delivered = self.nic.queues[index].delivered;
                if worker.next_event(delivered).is_some_and(|at| at <= self.now) {
                    let kicks = worker.counters.tx_system_calls.get();
                    worker.run(delivered, self.random.u64(..30 * MICROSECOND), self.now);
                    if worker.counters.tx_system_calls.get() > kicks {
                        self.nic.kick(index, self.frames_per_packet, self.now);
                    }
                }
            }
        }
    }
}

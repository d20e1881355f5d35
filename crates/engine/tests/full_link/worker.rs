//! One core, which runs a bulk sender and its shard's task in turn.

use std::{
    net::{Ipv4Addr, SocketAddr},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    task::Wake,
};

use qxdp_engine::{
    Blocked, Claim, Counters, Followup, KernelSend, KickTiming, Message, Nanos, Neighbour, NextHop,
    Readiness, Route, SendingSocket, Shard, ShardConfig, Signals, Task, Transmit, Verdict, Wait,
};
use qxdp_umem::Tx;
use qxdp_wire::{Flow, Template};

/// The Ethernet, IPv4 and UDP headers.
const HEADERS: usize = 42;
const LOCAL: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 1);
const PEER: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 2);

/// What a bulk sender sends.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Load {
    pub(crate) packet_bytes: usize,
    /// The packets in a transmit.
    pub(crate) segments: usize,
    /// The CPU time of one packet.
    pub(crate) packet_cost: Nanos,
    /// The CPU time of one turn of the task.
    pub(crate) turn_cost: Nanos,
    /// The most packets that may have been sent and not yet have left, as under flow control.
    pub(crate) window: usize,
}

struct Woken(AtomicBool);

impl Wake for Woken {
    fn wake(self: Arc<Self>) {
        self.0.store(true, Ordering::Relaxed);
    }
}

pub(crate) struct Worker {
    pub(crate) counters: Arc<Counters>,
    /// The CPU time that the task has taken.
    pub(crate) task_time: Nanos,
    shard: Shard,
    load: Load,
    busy_until: Nanos,
    sent: usize,
    blocked: Option<Blocked>,
    woken: Arc<Woken>,
    sender_ran_last: bool,
    task: Task,
    task_is_ready: bool,
    timer: Option<Nanos>,
}

impl Worker {
    pub(crate) fn new(tx: Tx, load: Load) -> Self {
        let config = ShardConfig { batch_size: 64, ..ShardConfig::default() };
        let mut worker = Self {
            counters: config.counters.clone(),
            task_time: 0,
            shard: Shard::new(&config),
            load,
            busy_until: 0,
            sent: 0,
            blocked: None,
            woken: Arc::new(Woken(AtomicBool::new(true))),
            sender_ran_last: false,
            task: Task::new(0, 0),
            task_is_ready: true,
            timer: None,
        };
        let next_hop = NextHop { device: 0, address: PEER.to_ipv6_mapped() };
        let neighbour = Neighbour { mac: [2; 6], stale: false };
        worker.shard.egress.add_ring(0, String::new(), tx);
        worker.shard.egress.tell(&Message::Exits(vec![vec![0]]), 0);
        worker.shard.egress.tell(&Message::Neighbours(vec![(next_hop, Some(neighbour))]), 0);
        let mut followup = Followup::default();
        worker.send(&mut followup, 0);
        let route = Route {
            template: Template::new(&Flow::new((LOCAL, 1).into(), (PEER, 9).into())).unwrap(),
            max_payload: load.packet_bytes,
            device: 0,
            exit: 0,
            gateway: Some(PEER.into()),
            kernel: KernelSend::Unknown,
            needs_lease: false,
            longest_idle: Nanos::MAX,
        };
        worker.shard.egress.tell(&Message::Answer(followup.flow.unwrap(), Some(route)), 0);
        worker
    }

    /// When it next has something to do, given how many of its packets have left.
    pub(crate) fn next_event(&self, delivered: usize) -> Option<Nanos> {
        let is_ready = self.task_is_ready || self.sender_is_ready(delivered);
        let at = if is_ready { Some(0) } else { self.timer };
        at.map(|at| at.max(self.busy_until))
    }

    /// Runs the sender or the task once. A timer that the task sets fires `lateness` late.
    pub(crate) fn run(&mut self, delivered: usize, lateness: Nanos, now: Nanos) {
        let timer = self.timer.is_some_and(|at| at <= now);
        let task_is_due = self.task_is_ready || timer;
        self.sender_ran_last =
            self.sender_is_ready(delivered) && !(task_is_due && self.sender_ran_last);
        if self.sender_ran_last {
            return self.run_sender(now);
        }
        let signals = Signals { timer, sending: self.task_is_ready, ..Signals::default() };
        let plan = self.task.turn(&mut self.shard, signals, Wait::Block, now);
        self.task_is_ready = plan.again;
        self.timer = plan.timer.map(|at| at + lateness).or(self.timer.filter(|_| !timer));
        self.task_time += self.load.turn_cost;
        self.busy_until = now + self.load.turn_cost;
    }

    fn sender_is_ready(&self, delivered: usize) -> bool {
        self.woken.0.load(Ordering::Relaxed)
            && self.sent + self.load.segments - delivered <= self.load.window
    }

    fn run_sender(&mut self, now: Nanos) {
        if let Some(blocked) = self.blocked {
            let waker = self.woken.clone().into();
            let readiness = self.shard.egress.poll_unblocked(blocked, &waker, 0, now);
            if readiness == Readiness::Pending {
                self.task_is_ready = true;
                self.woken.0.store(false, Ordering::Relaxed);
                return;
            }
            self.blocked = None;
        }
        match self.send(&mut Followup::default(), now) {
            Verdict::Queued => {
                self.sent += self.load.segments;
                self.busy_until = now + self.load.segments as u64 * self.load.packet_cost;
            }
            Verdict::Blocked(blocked) => self.blocked = Some(blocked),
            Verdict::Kernel | Verdict::Train { .. } => panic!("the ring was given up"),
            Verdict::Split => panic!("the route needs no lease"),
        }
        self.task_is_ready |= self.shard.egress.finish(0, KickTiming::Lazy, now);
    }

    fn send(&mut self, followup: &mut Followup, now: Nanos) -> Verdict {
        let claim = Claim::new((LOCAL, 1).into());
        let destination = SocketAddr::from((PEER, 9));
        let count = self.load.segments;
        let len = self.load.packet_bytes - HEADERS;
        self.shard.egress.send(
            SendingSocket::new(0, &claim),
            &Transmit::in_place(destination, count, len),
            Some(&mut |_, _| {}),
            followup,
            || 0,
            now,
        )
    }
}

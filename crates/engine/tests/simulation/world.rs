//! One shard on a simulated device, with a kernel that answers when it likes.

use std::{
    collections::HashSet,
    net::{Ipv4Addr, SocketAddr},
    sync::Arc,
};

use fastrand::Rng;
use qxdp_engine::{
    Claim, Class, Classes, Counters, Followup, Gate, GatedRx, KickTiming, MICROSECOND, Message,
    Nanos, Neighbour, NextHop, Question, RateCap, Readiness, Recipient, Route, SECOND,
    SendingSocket, Shard, ShardConfig, SocketEntry, Transmit, Verdict, Wait,
};
use qxdp_umem::{Layout, Queue, SimulatedDevice};
use qxdp_wire::{Datagram, Ecn, Flow, Template, Verify};

use crate::actors::{ShardTask, Socket};

const LOCAL: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 1);
const GATEWAY: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 254);

/// A wake-up that the runtime sometimes loses.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Fault {
    /// The one that `Egress::finish` asks for.
    Finish,
    Timer,
    /// The one that a task asks for itself.
    Again,
    Reader,
    Sender,
}

struct Open;

impl Gate for Open {
    fn set_limit(&self, _: u64) {}

    fn redirected(&self) -> u64 {
        0
    }
}

pub(crate) struct World {
    random: Rng,
    fault: Option<Fault>,
    now: Nanos,
    shard: Shard,
    device: SimulatedDevice,
    counters: Arc<Counters>,
    wait: Wait,
    /// The longest payload, which on a jumbo link takes a chain of frames.
    longest: usize,
    tasks: Vec<ShardTask>,
    sockets: Vec<Socket>,
    questions: Vec<Question>,
    link_was_down: bool,
    /// Counts up to give datagrams, sockets and tasks their numbers.
    serial: u32,
    arrived: u64,
    delivered: u64,
    /// The datagrams that the ring has taken and the wire has yet to see.
    queued: HashSet<u32>,
}

impl World {
    pub(crate) fn run(seed: u64, fault: Option<Fault>) -> Result<Arc<Counters>, String> {
        let mut world = Self::new(Rng::with_seed(seed), fault);
        // Each seed has its own mix, so that some starve the device and others the tasks.
        let weights: Vec<_> =
            (0..8).flat_map(|kind| vec![kind; world.random.usize(1..8)]).collect();
        for _ in 0..world.random.usize(20..400) {
            match weights[world.random.usize(..weights.len())] {
                0 => {
                    for _ in 0..world.random.usize(1..12) {
                        world.arrive();
                    }
                }
                1 => world.want_to_send(),
                2 => {
                    let sent = world.random.usize(..12);
                    let completed = world.random.usize(..12);
                    world.run_device(sent, completed)?;
                }
                3 => world.answer(),
                4 => world.disturb(),
                _ => _ = world.run_someone()?,
            }
            let most = if world.random.u8(..) == 0 { 3 * SECOND } else { 100 * MICROSECOND };
            let pause = world.random.u64(..most);
            world.advance(world.now + pause);
        }
        world.settle()?;
        world.check().map(|()| world.counters)
    }

    fn new(mut random: Rng, fault: Option<Fault>) -> Self {
        let mut layout = Layout::default();
        layout.rx_ring = 1 << random.u32(2..7);
        layout.tx_ring = 1 << random.choice([1, 2, 3, 4, 5, 8]).unwrap();
        layout.tx_frames = layout.tx_ring + random.u32(10..60);
        if random.u8(..3) == 0 {
            layout.chains = true;
            layout.frame_size = 4096;
            layout.rx_ring *= 2;
            layout.tx_frames += layout.tx_ring;
            layout.tx_ring *= 2;
        }
        let (queue, device) = Queue::simulated(layout).unwrap();
        device.set_synchronous(random.u8(..4) == 0);
        let config = ShardConfig {
            batch_size: random.usize(1..20),
            rate_cap: (random.u8(..3) == 0)
                .then(|| Arc::new(RateCap::new(random.u64(1..50) << 16))),
            seed: random.u64(..),
            ..ShardConfig::default()
        };
        let mut world = Self {
            wait: random.choice([Wait::Block, Wait::Adaptive]).unwrap(),
            longest: if layout.chains { 8972 } else { 200 },
            tasks: (0..random.u64(1..3)).map(ShardTask::new).collect(),
            random,
            fault,
            now: 1,
            counters: config.counters.clone(),
            shard: Shard::new(&config),
            device,
            sockets: Vec::new(),
            questions: Vec::new(),
            link_was_down: false,
            serial: 2,
            arrived: 0,
            delivered: 0,
            queued: HashSet::new(),
        };
        let rx = GatedRx::new(queue.rx, Open, layout.rx_ring);
        world.shard.ingress.add_queue(qxdp_engine::RxQueue {
            nic: 0,
            number: 0,
            device: 0,
            is_virtual: false,
            rx,
        });
        world.shard.egress.add_ring(0, String::new(), queue.tx);
        world.tell(Message::Exits(vec![vec![0]]));
        world.tell(Message::TranslationsRead(Nanos::MAX));
        world.change_routes();
        world.change_neighbour();
        for _ in 0..world.random.usize(1..5) {
            world.open_socket();
        }
        world
    }

    fn next_serial(&mut self) -> u32 {
        self.serial += 1;
        self.serial
    }

    fn loses(&mut self, fault: Fault) -> bool {
        self.fault == Some(fault) && self.random.u8(..4) == 0
    }

    fn tell(&mut self, message: Message) {
        self.shard.egress.tell(&message, self.now);
    }

    fn advance(&mut self, now: Nanos) {
        self.now = now;
        for index in 0..self.tasks.len() {
            if self.tasks[index].timer.take_if(|at| *at <= now).is_some()
                && !self.loses(Fault::Timer)
            {
                self.tasks[index].signal(|signals| signals.timer = true);
            }
        }
    }

    fn open_socket(&mut self) {
        let claim = Claim { reuse_port: true, ..Claim::new((LOCAL, self.random.u16(1..4)).into()) };
        let socket = Socket {
            id: self.next_serial().into(),
            claim,
            task: self.random.usize(..self.tasks.len()),
            reader: Arc::default(),
            latest: 0,
            writers: Default::default(),
        };
        let member = SocketEntry::new(Recipient { socket: socket.id, home: 0 }, claim);
        self.shard.ingress.join(&member, &socket.reader.waker());
        self.sockets.push(socket);
    }

    fn arrive(&mut self) {
        let source = ([198, 51, 100, 1], self.random.u16(1..9)).into();
        let template = Template::new(&Flow::new(source, (LOCAL, self.random.u16(1..5)).into()));
        let len = self.random.usize(4..=self.longest);
        let serial = self.next_serial();
        let mut frame = vec![0; 42 + len];
        let fill = |payload: &mut [u8]| {
            payload.fill(serial as u8);
            payload[..4].copy_from_slice(&serial.to_be_bytes());
        };
        template.unwrap().emit_with(&mut frame, len, Ecn::NotEct, fill).unwrap();
        frame[41 + len] ^= u8::from(self.random.u8(..50) == 0);
        if self.device.receive(&frame[..if self.random.u8(..50) == 0 { 40 } else { 42 + len }]) {
            self.arrived += 1;
            self.signal_frames();
        }
    }

    fn signal_frames(&mut self) {
        for task in &mut self.tasks {
            task.signal(|signals| signals.frames = true);
        }
    }

    fn want_to_send(&mut self) {
        let socket = self.random.usize(..self.sockets.len());
        let writer = &mut self.sockets[socket].writers[self.random.usize(..3)];
        // A writer that is waiting for its turn has no reason to run.
        writer.runnable.set(writer.runnable.get() || writer.transmits.is_empty());
        for _ in 0..self.random.usize(1..5) {
            let count = self.random.usize(1..=10);
            let len = self.random.usize(200..=self.longest);
            writer.transmits.push_back((self.random.u8(126..130), count, len));
        }
    }

    /// Says whether the device had anything to do.
    fn run_device(&mut self, sent: usize, completed: usize) -> Result<bool, String> {
        let frames = self.device.transmit(sent);
        for frame in &frames {
            let datagram =
                Datagram::parse(frame, Verify::All).map_err(|error| error.to_string())?;
            let serial = u32::from_be_bytes(*datagram.payload.first_chunk().unwrap());
            let peer = SocketAddr::from(([198, 51, 100, datagram.payload[4]], 9));
            if !self.queued.remove(&serial) || datagram.destination != peer {
                return Err(format!("datagram {serial} left twice, or for another peer"));
            }
        }
        Ok(self.device.complete(completed) + frames.len() > 0)
    }

    fn answer(&mut self) {
        for question in std::mem::take(&mut self.questions) {
            let peer = (question.flow.destination.to_canonical(), question.flow.port).into();
            let route = Route {
                template: Template::new(&Flow::new((LOCAL, 1).into(), peer)).unwrap(),
                max_payload: self.longest,
                device: 0,
                exit: 0,
                gateway: Some(GATEWAY.into()),
                kernel: question.kernel,
                needs_lease: false,
                longest_idle: Nanos::MAX,
            };
            let route = Some(route).filter(|_| self.random.u8(..8) > 0);
            self.tell(Message::Answer(question, route));
        }
    }

    fn change_routes(&mut self) {
        let mut classes = Classes::default();
        classes.v4.push(0, Class::new(0, true));
        let upper = Class::new(self.random.u64(..3), self.random.bool());
        classes.v4.push(Ipv4Addr::new(198, 51, 100, 128).to_bits(), upper);
        self.tell(Message::Classes(Some(Arc::new(classes))));
    }

    fn change_neighbour(&mut self) {
        let next_hop = NextHop { device: 0, address: GATEWAY.to_ipv6_mapped() };
        let neighbour = Neighbour { mac: [2; 6], stale: self.random.bool() };
        let neighbour = Some(neighbour).filter(|_| self.random.u8(..8) > 0);
        self.tell(Message::Neighbours(vec![(next_hop, neighbour)]));
    }

    fn set_link(&mut self, up: bool) {
        self.link_was_down |= !up;
        self.device.set_down(!up);
        self.tell(Message::Exits(vec![Vec::from_iter(up.then_some(0))]));
        self.shard.egress.service(self.now);
    }

    fn disturb(&mut self) {
        match self.random.u8(..40) {
            0..4 => self.change_routes(),
            4..8 => self.change_neighbour(),
            8 => self.tell(Message::Age),
            9 => self.tell(Message::Void),
            10 => self.set_link(false),
            11..15 if self.link_was_down => self.set_link(true),
            15..17 => self.device.repeat_completion(),
            17..20 => {
                self.device.repeat_receive();
                self.signal_frames();
            }
            20 => {
                self.device.bogus_descriptor();
                self.signal_frames();
            }
            21 if self.sockets.len() < 6 => self.open_socket(),
            // Its writers may be waiting for their turn, or may have been woken for it.
            22 | 23 if self.sockets.len() > 1 => {
                let socket = self.sockets.swap_remove(self.random.usize(..self.sockets.len()));
                self.shard.ingress.leave(socket.id);
            }
            24 => {
                let index = self.random.usize(..self.tasks.len());
                let id = self.next_serial();
                let old = std::mem::replace(&mut self.tasks[index], ShardTask::new(id.into()));
                self.shard.egress.forget_task(old.id);
            }
            _ => {}
        }
    }

    /// Runs one actor that has been woken, and says whether there was one.
    fn run_someone(&mut self) -> Result<bool, String> {
        let tasks = self.tasks.iter().enumerate().filter(|(_, task)| task.runnable);
        let mut ready: Vec<_> = tasks.map(|(index, _)| (index, None)).collect();
        for (index, socket) in self.sockets.iter().enumerate() {
            let parts =
                socket.writers.iter().map(|writer| &writer.runnable).chain([&socket.reader]);
            ready.extend(
                parts
                    .enumerate()
                    .filter(|(_, actor)| actor.get())
                    .map(|(part, _)| (index, Some(part))),
            );
        }
        match self.random.choice(ready) {
            Some((task, None)) => self.run_task(task),
            Some((socket, Some(writer @ 0..3))) => self.run_writer(socket, writer),
            Some((socket, Some(_))) => self.run_reader(socket)?,
            None => return Ok(false),
        }
        Ok(true)
    }

    fn run_task(&mut self, index: usize) {
        let loses = self.loses(Fault::Again);
        let shard_task = &mut self.tasks[index];
        let mut signals = std::mem::take(&mut shard_task.signals);
        signals.packets = self.delivered;
        let plan = shard_task.task.turn(&mut self.shard, signals, self.wait, self.now);
        shard_task.runnable = (plan.again || plan.spin) && !loses;
        shard_task.timer = plan.timer.or(shard_task.timer);
    }

    fn run_reader(&mut self, index: usize) -> Result<(), String> {
        let loses = self.loses(Fault::Reader);
        let max = self.random.usize(1..40);
        let socket = &mut self.sockets[index];
        let mut in_order = true;
        socket.reader.set(false);
        if loses {
            return Ok(());
        }
        let drained = self.shard.ingress.receive(socket.id, max, &mut |datagram| {
            let serial = u32::from_be_bytes(*datagram.payload.first_chunk().unwrap());
            in_order &= std::mem::replace(&mut socket.latest, serial) < serial
                && datagram.destination == socket.claim.local;
        });
        self.delivered += drained.delivered as u64;
        socket.reader.set(socket.reader.get() || drained.delivered > 0 || drained.more);
        in_order.then_some(()).ok_or("a datagram came twice, late or to another socket".into())
    }

    fn run_writer(&mut self, index: usize, owner: usize) {
        let loses_own = self.loses(Fault::Sender);
        let loses_tasks = self.loses(Fault::Finish);
        let Socket { id, claim, task, writers, .. } = &mut self.sockets[index];
        let writer = &mut writers[owner];
        let task = &mut self.tasks[*task];
        let egress = &mut self.shard.egress;
        writer.runnable.set(false);
        if let Some(blocked) = writer.blocked {
            if loses_own {
                return;
            }
            let waker = writer.runnable.waker();
            if egress.poll_unblocked(blocked, &waker, task.id, self.now) == Readiness::Pending {
                task.signal(|signals| signals.sending = true);
                return;
            }
            writer.blocked = None;
        }
        for _ in 0..self.random.usize(1..4) {
            let Some(&(peer, count, len)) = writer.transmits.front() else {
                break;
            };
            let mut followup = Followup::default();
            let verdict = egress.send(
                SendingSocket::new(*id, claim),
                &Transmit::in_place(([198, 51, 100, peer], 9).into(), count, len),
                Some(&mut |_, payload| {
                    self.serial += 1;
                    self.queued.insert(self.serial);
                    payload[..4].copy_from_slice(&self.serial.to_be_bytes());
                    payload[4] = peer;
                }),
                &mut followup,
                || *id * 3 + owner as u64,
                self.now,
            );
            self.questions.extend(followup.class.into_iter().chain(followup.flow));
            if let Verdict::Blocked(blocked) = verdict {
                writer.blocked = Some(blocked);
                break;
            }
            egress.left_through_kernel(&followup);
            writer.transmits.pop_front();
        }
        let kick = if self.random.bool() { KickTiming::Now } else { KickTiming::Lazy };
        if egress.finish(task.id, kick, self.now) && !loses_tasks {
            task.signal(|signals| signals.sending = true);
        }
        writer.runnable.set(!writer.transmits.is_empty());
    }

    /// Lets everything that has been woken run, on a healthy device, until nothing has.
    fn settle(&mut self) -> Result<(), String> {
        if self.link_was_down {
            self.set_link(true);
        }
        for _ in 0..200_000 {
            let ran = self.run_someone()?;
            let moved = self.run_device(usize::MAX, usize::MAX)?;
            match self.tasks.iter().filter_map(|task| task.timer).min() {
                _ if ran || moved => self.advance(self.now + 5 * MICROSECOND),
                Some(at) => self.advance(at.max(self.now)),
                // What a dead link has left behind is sent by the control thread.
                None if self.link_was_down && !self.queued.is_empty() => {
                    self.now += SECOND;
                    self.shard.egress.service(self.now);
                }
                None => return Ok(()),
            }
        }
        Err("the world never became quiet".into())
    }

    fn check(&mut self) -> Result<(), String> {
        let Shard { ingress, egress } = &mut self.shard;
        if !self.queued.is_empty() {
            return Err("a lost wake-up has left frames unsent".into());
        }
        for socket in &self.sockets {
            if socket.writers.iter().any(|writer| !writer.transmits.is_empty()) {
                return Err("a lost wake-up has left a writer waiting".into());
            }
            if ingress.has_frames() || ingress.receive(socket.id, 1, &mut |_| {}).delivered > 0 {
                return Err("a lost wake-up has left a datagram unread".into());
            }
        }
        egress.service(self.now);
        let frames = [ingress.count_frames(), egress.count_frames()];
        if frames.iter().any(|count| count.lost + count.sending > 0) {
            return Err(format!("frames are lost: {frames:?}"));
        }
        let counters = &self.counters;
        let dropped = [
            &counters.rx_dropped_malformed,
            &counters.rx_dropped_checksum,
            &counters.rx_dropped_no_socket,
            &counters.rx_dropped_inbox_full,
        ];
        let accounted = self.delivered + dropped.iter().map(|count| count.get()).sum::<u64>();
        if accounted != self.arrived || counters.tx_dropped_other.get() > 0 {
            return Err(format!(
                "{} arrived, {} delivered: {counters:?}",
                self.arrived, self.delivered
            ));
        }
        Ok(())
    }
}

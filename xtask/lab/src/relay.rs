//! A distant, slow or lossy path for UDP clients, since not every kernel has netem.
//!
//! One thread carries all the flows of a path. The kernel stamps each datagram as it arrives, and
//! the [`Path`] judges it by that time. So the thread need not wake for each datagram, and a thread
//! that reads late makes no burst at the bottleneck.

mod socket;
#[cfg(test)]
mod tests;

use std::{
    collections::BTreeMap,
    io,
    net::SocketAddr,
    sync::{Arc, Mutex, MutexGuard, Weak},
    thread,
    time::{Duration, Instant},
};

use crate::path::{Bottleneck, Path, PathCounts};
use socket::{Clock, Datagram, Socket};

/// The most datagrams on their way. The relay drops further ones.
const MOST_IN_FLIGHT: usize = 131_072;
/// Datagrams that follow each other closely are delivered together, as by a NIC that coalesces its
/// interrupts. Waking the relay and the receiver for each would take much of a core.
const SHORTEST_SLEEP: Duration = Duration::from_micros(250);
/// How often the sockets are read. A datagram must be read before it is due, so a path whose round
/// trip is under twice this time delays some datagrams by more than it should.
const READ_INTERVAL: Duration = Duration::from_millis(1);
/// A datagram that is delivered this long after it was due shows that the relay lacked a core.
const OVERDUE: Duration = Duration::from_millis(1);

/// One flow over a path. It passes datagrams between its latest client and a server, with their ECN
/// marks, until it is dropped.
#[derive(Debug)]
pub struct Relay {
    /// Where the client sends to, on loopback.
    pub address: SocketAddr,
    state: Arc<Mutex<State>>,
}

impl Relay {
    /// Starts in this thread's namespace. Each direction gets half of `round_trip`, and the rate.
    ///
    /// # Errors
    ///
    /// Fails if the relay's sockets cannot be bound.
    pub fn start(
        server: SocketAddr,
        round_trip: Duration,
        bits_per_second: f64,
    ) -> io::Result<Self> {
        let queue = Duration::from_millis(100);
        Self::over(server, Path::new(bits_per_second / 1e6, round_trip, queue))
    }

    /// Like [`start`](Self::start), with every property of the path given.
    ///
    /// # Errors
    ///
    /// Fails if the relay's sockets cannot be bound.
    pub fn over(server: SocketAddr, path: Path) -> io::Result<Self> {
        let state = Arc::new(Mutex::new(State::new(path)));
        let weak_state = Arc::downgrade(&state);
        thread::Builder::new().name("relay".into()).spawn(move || run(&weak_state))?;
        Self::join(state, server)
    }

    /// Starts another flow in this thread's namespace, which shares this flow's bottlenecks.
    ///
    /// # Errors
    ///
    /// Fails if the flow's sockets cannot be bound.
    pub fn beside(&self, server: SocketAddr) -> io::Result<Self> {
        Self::join(self.state.clone(), server)
    }

    /// When a client first sent something.
    pub fn first_datagram(&self) -> Option<Instant> {
        lock(&self.state).flows[&self.address].first_datagram
    }

    /// What became of the server's datagrams.
    pub fn to_client(&self) -> PathCounts {
        lock(&self.state).flows[&self.address].counts[Direction::ToClient as usize]
    }

    /// How many of the server's datagrams the relay delivered over a millisecond after their time.
    pub fn overdue(&self) -> u64 {
        lock(&self.state).flows[&self.address].overdue
    }

    fn join(state: Arc<Mutex<State>>, server: SocketAddr) -> io::Result<Self> {
        let flow = Flow {
            front: Socket::bind("127.0.0.1:0")?,
            back: Socket::bind("0.0.0.0:0")?,
            server,
            client: None,
            first_datagram: None,
            counts: Default::default(),
            overdue: 0,
        };
        let address = flow.front.local_addr()?;
        lock(&state).flows.insert(address, flow);
        Ok(Self { address, state })
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        lock(&self.state).flows.remove(&self.address);
    }
}

/// The thread of a path, which ends with the path's last flow.
fn run(state: &Weak<Mutex<State>>) {
    // A real path does not wait for a core. Without the privilege, the relay is only less exact.
    _ = rustix::process::setpriority_process(None, -15);
    let mut buffer = vec![0; socket::BUFFER_BYTES];
    let mut next_read = Instant::now();
    while let Some(state) = state.upgrade() {
        let mut state = lock(&state);
        let now = Instant::now();
        if now >= next_read {
            state.read(now, &mut buffer);
            next_read = now + READ_INTERVAL;
        }
        state.deliver(Instant::now());
        let next_due = state.in_flight.first_key_value().map(|(&(due, _), _)| due);
        drop(state);

        let wake_at = next_due.map_or(next_read, |due| due.min(next_read));
        thread::sleep(wake_at.saturating_duration_since(Instant::now()).max(SHORTEST_SLEEP));
    }
}

fn lock(state: &Mutex<State>) -> MutexGuard<'_, State> {
    state.lock().expect("never poisoned")
}

/// As an index, it picks from the arrays that have a value for each direction.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Direction {
    ToServer,
    ToClient,
}

/// A flow's [`Relay::address`], and one of its directions.
type Route = (SocketAddr, Direction);

#[derive(Debug)]
struct Flow {
    /// Faces the client.
    front: Socket,
    /// Faces the server.
    back: Socket,
    server: SocketAddr,
    client: Option<SocketAddr>,
    first_datagram: Option<Instant>,
    counts: [PathCounts; 2],
    overdue: u64,
}

#[derive(Debug)]
struct State {
    flows: BTreeMap<SocketAddr, Flow>,
    bottlenecks: [Bottleneck; 2],
    clock: Clock,
    /// The datagrams that have been read and have yet to enter the path, each with its arrival.
    arrived: Vec<(Instant, Route, Datagram)>,
    /// The keys are when a datagram is due, and a serial number that keeps equal times in order.
    in_flight: BTreeMap<(Instant, u64), (Route, Datagram)>,
    next_serial: u64,
}

impl State {
    fn new(path: Path) -> Self {
        Self {
            flows: BTreeMap::new(),
            bottlenecks: path.directions(),
            clock: Clock::new(),
            arrived: Vec::new(),
            in_flight: BTreeMap::new(),
            next_serial: 0,
        }
    }

    /// Sends all that arrived before `now` down the path, in the order of arrival.
    fn read(&mut self, now: Instant, buffer: &mut [u8]) {
        self.clock.follow();
        for (&address, flow) in &mut self.flows {
            flow.front.receive(&self.clock, buffer, |arrival, source, datagram| {
                flow.client = Some(source);
                flow.first_datagram.get_or_insert(arrival);
                self.arrived.push((arrival, (address, Direction::ToServer), datagram));
            });
            flow.back.receive(&self.clock, buffer, |arrival, _, datagram| {
                self.arrived.push((arrival, (address, Direction::ToClient), datagram));
            });
        }

        // A datagram that came during this pass waits for the next pass, since an earlier datagram
        // may meanwhile have reached a socket that was already read.
        self.arrived.sort_by_key(|&(arrival, ..)| arrival);
        let earlier = self.arrived.partition_point(|&(arrival, ..)| arrival <= now);
        let later = self.arrived.split_off(earlier);
        for (arrival, route, datagram) in std::mem::replace(&mut self.arrived, later) {
            self.carry(arrival, route, datagram);
        }
    }

    fn carry(&mut self, sent: Instant, route: Route, mut datagram: Datagram) {
        let (address, direction) = route;
        let Some(flow) = self.flows.get_mut(&address) else { return };
        let counts = &mut flow.counts[direction as usize];
        let bottleneck = &mut self.bottlenecks[direction as usize];

        // The bottleneck has one set of counts, so it borrows those of the datagram's flow.
        bottleneck.counts = *counts;
        let arrival = bottleneck.carry(sent, datagram.payload.len(), datagram.allows_ecn());
        *counts = bottleneck.counts;

        let Some(arrival) = arrival else { return };
        if self.in_flight.len() >= MOST_IN_FLIGHT {
            counts.queue_drops += 1;
            return;
        }
        if arrival.is_marked {
            datagram.mark_congestion();
        }
        self.in_flight.insert((arrival.due, self.next_serial), (route, datagram));
        self.next_serial += 1;
    }

    /// Sends on what is due at `now`. Each route keeps its order, and gets its datagrams together.
    fn deliver(&mut self, now: Instant) {
        let mut due = Vec::new();
        while let Some(entry) = self.in_flight.first_entry()
            && entry.key().0 <= now
        {
            let ((due_at, _), (route, datagram)) = entry.remove_entry();
            let (address, direction) = route;
            if direction == Direction::ToClient
                && now - due_at > OVERDUE
                && let Some(flow) = self.flows.get_mut(&address)
            {
                flow.overdue += 1;
            }
            due.push((route, datagram));
        }

        for (&address, flow) in &self.flows {
            let due_on = |direction| {
                let on_route = due.iter().filter(move |(route, _)| *route == (address, direction));
                on_route.map(|(_, datagram)| datagram)
            };
            flow.back.send(flow.server, due_on(Direction::ToServer));
            if let Some(client) = flow.client {
                flow.front.send(client, due_on(Direction::ToClient));
            }
        }
    }
}

//! A distant, slow or lossy path for one UDP client, since not every kernel has netem.

use std::{
    io,
    net::{SocketAddr, UdpSocket},
    sync::{Arc, Mutex, Weak, mpsc},
    thread,
    time::{Duration, Instant},
};

use rustix::net::sockopt::set_socket_recv_buffer_size_force;

use crate::path::{Bottleneck, Path, PathCounts};

/// The most datagrams on their way in one direction.
const MOST_IN_FLIGHT: usize = 65_536;
/// Datagrams that follow each other closely are delivered together, as by a NIC that coalesces its
/// interrupts. Waking the relay and the receiver for each would take much of a core.
const SHORTEST_SLEEP: Duration = Duration::from_micros(500);

/// Passes datagrams between its latest client and a server, until it is dropped.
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
        let front = UdpSocket::bind("127.0.0.1:0")?;
        let back = UdpSocket::bind("0.0.0.0:0")?;
        let [to_server, to_client] = path.directions();
        let state = State { client: None, first_datagram: None, to_server, to_client };
        let state = Arc::new(Mutex::new(state));
        carry(Arc::downgrade(&state), front.try_clone()?, back.try_clone()?, Some(server))?;
        let address = front.local_addr()?;
        carry(Arc::downgrade(&state), back, front, None)?;
        Ok(Self { address, state })
    }

    /// When a client first sent something.
    pub fn first_datagram(&self) -> Option<Instant> {
        self.state.lock().expect("never poisoned").first_datagram
    }

    /// What became of the server's datagrams.
    pub fn to_client(&self) -> PathCounts {
        self.state.lock().expect("never poisoned").to_client.counts
    }
}

#[derive(Debug)]
struct State {
    client: Option<SocketAddr>,
    first_datagram: Option<Instant>,
    to_server: Bottleneck,
    to_client: Bottleneck,
}

/// Starts the two threads of one direction: one decides when each datagram is due, and the other
/// sends it then. Without a `server`, datagrams go to the client.
fn carry(
    state: Weak<Mutex<State>>,
    from: UdpSocket,
    to: UdpSocket,
    server: Option<SocketAddr>,
) -> io::Result<()> {
    // The timeout lets the reading thread notice that the relay has been dropped.
    from.set_read_timeout(Some(Duration::from_millis(100)))?;
    _ = set_socket_recv_buffer_size_force(&from, 32 << 20);
    let (queue, arrivals) = mpsc::sync_channel::<(Instant, SocketAddr, Vec<u8>)>(MOST_IN_FLIGHT);
    thread::spawn(move || {
        for (due, target, datagram) in arrivals {
            if let Some(wait) = due.checked_duration_since(Instant::now()) {
                thread::sleep(wait.max(SHORTEST_SLEEP));
            }
            _ = to.send_to(&datagram, target);
        }
    });
    thread::spawn(move || {
        let mut buffer = [0; 2048];
        loop {
            let received = from.recv_from(&mut buffer);
            let Some(state) = state.upgrade() else { return };
            let Ok((len, source)) = received else { continue };
            let now = Instant::now();
            let mut state = state.lock().expect("never poisoned");
            let due = if server.is_some() {
                state.client = Some(source);
                state.first_datagram.get_or_insert(now);
                state.to_server.carry(now, len, false)
            } else {
                state.to_client.carry(now, len, false)
            };
            if let Some((arrival, target)) = due.zip(server.or(state.client)) {
                _ = queue.try_send((arrival.due, target, buffer[..len].into()));
            }
        }
    });
    Ok(())
}

//! A distant or slow path for one UDP client, since not every kernel has netem.

use std::{
    io,
    net::{SocketAddr, UdpSocket},
    sync::{Arc, Mutex, Weak, mpsc},
    thread,
    time::{Duration, Instant},
};

use rustix::net::sockopt::set_socket_recv_buffer_size_force;

/// How long a datagram may queue at the bottleneck before it is dropped.
const QUEUE_TIME: Duration = Duration::from_millis(100);
/// The most datagrams on their way in one direction.
const IN_FLIGHT: usize = 65_536;

/// Passes datagrams between its latest client and a server, until it is dropped.
#[derive(Debug)]
pub struct Relay {
    /// Where the client sends to, on loopback.
    pub address: SocketAddr,
    _client: Arc<Mutex<Option<SocketAddr>>>,
}

impl Relay {
    /// Starts in this thread's namespace. Each direction gets half of `round_trip`, and the rate.
    pub fn start(
        server: SocketAddr,
        round_trip: Duration,
        bits_per_second: f64,
    ) -> io::Result<Self> {
        let (front, back) = (UdpSocket::bind("127.0.0.1:0")?, UdpSocket::bind("0.0.0.0:0")?);
        let client = Arc::new(Mutex::new(None));
        let path = Path { delay: round_trip / 2, bits_per_second, client: Arc::downgrade(&client) };
        path.clone().carry(front.try_clone()?, back.try_clone()?, Some(server))?;
        let address = front.local_addr()?;
        path.carry(back, front, None)?;
        Ok(Self { address, _client: client })
    }
}

#[derive(Clone)]
struct Path {
    delay: Duration,
    bits_per_second: f64,
    client: Weak<Mutex<Option<SocketAddr>>>,
}

impl Path {
    /// Without a `server`, datagrams go to the client.
    fn carry(self, from: UdpSocket, to: UdpSocket, server: Option<SocketAddr>) -> io::Result<()> {
        from.set_read_timeout(Some(Duration::from_millis(100)))?;
        _ = set_socket_recv_buffer_size_force(&from, 32 << 20);
        let (queue, arrivals) = mpsc::sync_channel::<(Instant, SocketAddr, Vec<u8>)>(IN_FLIGHT);
        thread::spawn(move || {
            for (due, target, datagram) in arrivals {
                thread::sleep(due.saturating_duration_since(Instant::now()));
                _ = to.send_to(&datagram, target);
            }
        });
        thread::spawn(move || {
            let (mut buffer, mut free_at) = ([0; 2048], Instant::now());
            loop {
                let received = from.recv_from(&mut buffer);
                let Some(client) = self.client.upgrade() else { return };
                let (Ok((len, source)), now) = (received, Instant::now()) else { continue };
                let mut client = client.lock().expect("never poisoned");
                if server.is_some() {
                    *client = Some(source);
                }
                if let Some(target) = server.or(*client).filter(|_| free_at < now + QUEUE_TIME) {
                    free_at = free_at.max(now)
                        + Duration::from_secs_f64(8.0 * len as f64 / self.bits_per_second);
                    _ = queue.try_send((free_at + self.delay, target, buffer[..len].into()));
                }
            }
        });
        Ok(())
    }
}

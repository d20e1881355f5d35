//! These tests judge orders, counts and the least delays, all of which hold on a busy machine.

use super::*;
use crate::{Queue, eventually};

const MS: Duration = Duration::from_millis(1);
const ECT_0: u8 = 0b10;
const CONGESTION: u8 = 0b11;

/// The server and the client of one flow, after the client's first datagram has arrived.
struct Ends {
    relay: Relay,
    server: Socket,
    client: Socket,
    /// The client's address, as the server sees it.
    peer: SocketAddr,
}

impl Ends {
    fn new(start: impl FnOnce(SocketAddr) -> io::Result<Relay>) -> Self {
        let mut server = Socket::bind("127.0.0.1:0").unwrap();
        let client = Socket::bind("127.0.0.1:0").unwrap();
        let relay = start(server.local_addr().unwrap()).unwrap();
        client.send(relay.address, numbered(1, 100, ECT_0).iter());
        let (peer, hello) = receive(&mut server, 1).remove(0);
        assert_eq!(hello.type_of_service, ECT_0);
        Self { relay, server, client, peer }
    }

    /// Sends a burst to the client, and waits until it has entered the path.
    fn send(&self, burst: &[Datagram]) {
        let expected = self.relay.to_client().sent + burst.len() as u64;
        self.server.send(self.peer, burst.iter());
        eventually("the relay has read the burst", || self.relay.to_client().sent == expected);
    }

    fn receive(&mut self, count: u64) -> Vec<Datagram> {
        receive(&mut self.client, count).into_iter().map(|(_, datagram)| datagram).collect()
    }
}

/// Datagrams whose bytes are their numbers.
fn numbered(count: u8, len: usize, type_of_service: u8) -> Vec<Datagram> {
    (0..count).map(|number| Datagram { payload: vec![number; len], type_of_service }).collect()
}

fn receive(socket: &mut Socket, count: u64) -> Vec<(SocketAddr, Datagram)> {
    let mut buffer = vec![0; socket::BUFFER_BYTES];
    let mut received = Vec::new();
    eventually("the datagrams have come", || {
        socket.receive(&Clock::new(), &mut buffer, |_, source, datagram| {
            received.push((source, datagram));
        });
        received.len() as u64 >= count
    });
    received
}

#[test]
fn datagrams_of_any_size_keep_their_bytes_and_order_and_take_their_time() {
    let mut ends = Ends::new(|server| Relay::start(server, 100 * MS, 1e9));
    let mut burst = numbered(70, 1200, 0);
    burst[10].payload.truncate(30);
    burst[20].payload.resize(9000, 1);

    let started = Instant::now();
    ends.send(&burst);
    let received = ends.receive(70);
    assert!(started.elapsed() >= 49 * MS);
    assert!(received.iter().map(|got| &got.payload).eq(burst.iter().map(|sent| &sent.payload)));
}

#[test]
fn a_late_datagram_is_overtaken() {
    let path = Path { reordering: 0.2, lateness: 3 * MS, ..Path::new(1000.0, 10 * MS, 100 * MS) };
    let mut ends = Ends::new(|server| Relay::over(server, path));
    ends.send(&numbered(60, 100, 0));

    let mut numbers: Vec<u8> = ends.receive(60).iter().map(|got| got.payload[0]).collect();
    assert!(!numbers.is_sorted());
    numbers.sort();
    assert!(numbers.into_iter().eq(0..60));
}

#[test]
fn flows_share_a_bottleneck_and_are_counted_apart() {
    // The bucket holds ten large datagrams, and takes 80 s to regain one.
    let path = Path { queue: Queue::Policer(10_500), ..Path::new(1e-4, 10 * MS, Duration::ZERO) };
    let mut first = Ends::new(|server| Relay::over(server, path));
    let mut second = Ends::new(|server| first.relay.beside(server));

    first.send(&numbered(7, 972, 0));
    assert_eq!(first.receive(7).len(), 7);
    assert_eq!(first.relay.to_client().queue_drops, 0);
    drop(first);
    second.send(&numbered(5, 972, 0));
    assert_eq!(second.receive(3).len(), 3);
    let counts = second.relay.to_client();
    assert_eq!((counts.sent, counts.queue_drops), (5, 2));
}

#[test]
fn codel_marks_the_datagrams_that_allow_it_and_drops_the_others() {
    // A burst of 60 datagrams makes a queue of 300 ms.
    let path = Path { queue: Queue::CoDel, ..Path::new(1.6, 10 * MS, Duration::ZERO) };
    let mut ends = Ends::new(|server| Relay::over(server, path));
    ends.send(&numbered(60, 972, ECT_0));
    let received = ends.receive(60);
    let count = |ecn| received.iter().filter(|got| got.type_of_service == ecn).count() as u64;
    let marks = ends.relay.to_client().marks;
    assert!(marks > 0);
    assert_eq!((count(CONGESTION), count(ECT_0)), (marks, 60 - marks));

    ends.send(&numbered(60, 972, 0));
    let drops = ends.relay.to_client().queue_drops;
    assert!(drops > 0);
    assert!(ends.receive(60 - drops).iter().all(|got| got.type_of_service == 0));
}

#[test]
fn a_relay_that_reads_late_makes_no_burst() {
    // The queue holds two datagrams, and each leaves in a millisecond.
    let mut ends = Ends::new(|server| Relay::over(server, Path::new(8.0, 2 * MS, 2 * MS)));
    // The kernel begins to stamp arrivals a moment after the first socket has asked for that.
    let mut probe = Socket::bind("127.0.0.1:0").unwrap();
    eventually("the kernel stamps arrivals", || {
        probe.send(probe.local_addr().unwrap(), numbered(1, 1, 0).iter());
        thread::sleep(2 * MS);
        let read_at = Instant::now();
        let mut is_stamped = false;
        probe.receive(&Clock::new(), &mut [0], |arrival, _, _| is_stamped = arrival + MS < read_at);
        is_stamped
    });

    let stall = lock(&ends.relay.state);
    for datagram in &numbered(20, 972, 0) {
        ends.server.send(ends.peer, [datagram].into_iter());
        thread::sleep(5 * MS);
    }
    drop(stall);
    assert_eq!(ends.receive(20).len(), 20);
    assert_eq!(ends.relay.overdue(), 20);
}

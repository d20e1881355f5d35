//! A path on which a server hears only what a client sent before it had any answer.
//!
//! What reaches the client over it has taken one round trip, however slow the machine is. To the
//! server, the client is no different from a forged address.

use std::{
    net::SocketAddr,
    sync::{Arc, Mutex, MutexGuard},
};

use tokio::{net::UdpSocket, task::JoinSet};

pub(super) struct FirstFlight {
    /// Where the client sends to.
    pub(super) address: SocketAddr,
    relay: Arc<Relay>,
    _task: JoinSet<()>,
}

#[derive(Default)]
pub(super) struct Traffic {
    pub(super) first_flight: Vec<Vec<u8>>,
    pub(super) bytes_to_client: usize,
    held: Vec<Vec<u8>>,
    is_open: bool,
}

impl FirstFlight {
    pub(super) async fn to(server: SocketAddr) -> Self {
        let socket = UdpSocket::bind("127.0.0.1:0").await.unwrap();
        let address = socket.local_addr().unwrap();
        let relay = Arc::new(Relay { socket, server, traffic: Mutex::default() });
        let mut task = JoinSet::new();
        task.spawn(relay.clone().run());
        Self { address, relay, _task: task }
    }

    pub(super) fn traffic(&self) -> MutexGuard<'_, Traffic> {
        self.relay.traffic.lock().unwrap()
    }

    /// Delivers the client's later flights after all, and from now on.
    pub(super) fn open(&self) {
        let mut traffic = self.traffic();
        traffic.is_open = true;
        for datagram in traffic.held.drain(..) {
            _ = self.relay.socket.try_send_to(&datagram, self.relay.server);
        }
    }
}

struct Relay {
    socket: UdpSocket,
    server: SocketAddr,
    traffic: Mutex<Traffic>,
}

impl Relay {
    async fn run(self: Arc<Self>) {
        let mut buffer = [0; 2048];
        let mut client = None;
        loop {
            let (len, source) = self.socket.recv_from(&mut buffer).await.unwrap();
            let datagram = &buffer[..len];
            if source == self.server {
                self.traffic.lock().unwrap().bytes_to_client += len;
                _ = self.socket.send_to(datagram, client.unwrap()).await;
            } else if self.admits(datagram) {
                client = Some(source);
                _ = self.socket.send_to(datagram, self.server).await;
            }
        }
    }

    fn admits(&self, datagram: &[u8]) -> bool {
        let mut traffic = self.traffic.lock().unwrap();
        // A client takes up the server's connection ID as soon as it has heard from the server.
        let is_long_header = datagram[0] & 0x80 != 0;
        let has_first_id =
            traffic.first_flight.first().is_none_or(|first| first[6..14] == datagram[6..14]);
        if is_long_header && has_first_id {
            traffic.first_flight.push(datagram.to_vec());
            return true;
        }
        if !traffic.is_open {
            traffic.held.push(datagram.to_vec());
        }
        traffic.is_open
    }
}

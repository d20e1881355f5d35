//! A relay on loopback that keeps a copy of a client's packet, to see who answers it with a reset.

use std::{
    net::{SocketAddr, UdpSocket},
    sync::{Arc, Mutex, Weak},
    thread,
    time::Duration,
};

/// Longer than the 20 ms that an endpoint leaves between two resets.
const ANSWER_TIME: Duration = Duration::from_millis(50);

/// A relay between one client and one server, which runs until it is cut or dropped.
pub struct Wiretap {
    socket: UdpSocket,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct State {
    client: Option<SocketAddr>,
    /// The client's latest datagram with a short header.
    copy: Vec<u8>,
    is_cut: bool,
}

impl Wiretap {
    /// Starts a relay to `server`, on the loopback of this thread's namespace.
    pub fn start(server: SocketAddr) -> Self {
        let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
        socket.set_read_timeout(Some(ANSWER_TIME)).unwrap();
        let state = Arc::<Mutex<State>>::default();
        let relayed = socket.try_clone().unwrap();
        let shared = Arc::downgrade(&state);
        thread::spawn(move || relay(&relayed, server, &shared));
        Self { socket, state }
    }

    /// The address that the client connects to.
    pub fn address(&self) -> SocketAddr {
        self.socket.local_addr().unwrap()
    }

    /// Stops relaying, so that both ends keep the connection and hear no more of each other.
    pub fn cut(&self) {
        self.state.lock().unwrap().is_cut = true;
    }

    /// Sends the copy to `target`, gives the client every answer, and returns how many came.
    ///
    /// Each copy leaves from another port of this thread's namespace, to reach several workers.
    pub fn replay(&self, target: SocketAddr) -> usize {
        let state = self.state.lock().unwrap();
        // An endpoint does not reset a datagram that is too short.
        let copy = [&state.copy[..], &[0; 64]].concat();
        let mut answers = 0;
        for _ in 0..8 {
            let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
            socket.set_read_timeout(Some(2 * ANSWER_TIME)).unwrap();
            socket.send_to(&copy, target).unwrap();
            let mut answer = [0; 2048];
            if let Ok(len) = socket.recv(&mut answer) {
                self.socket.send_to(&answer[..len], state.client.unwrap()).unwrap();
                answers += 1;
                thread::sleep(ANSWER_TIME);
            }
        }
        answers
    }
}

fn relay(socket: &UdpSocket, server: SocketAddr, state: &Weak<Mutex<State>>) {
    let mut buffer = vec![0; 65_536];
    while let Some(state) = state.upgrade() {
        let Ok((len, source)) = socket.recv_from(&mut buffer) else {
            continue;
        };
        let datagram = &buffer[..len];
        let mut state = state.lock().unwrap();
        if state.is_cut {
            return;
        }
        if source == server {
            _ = socket.send_to(datagram, state.client.unwrap());
            continue;
        }
        state.client = Some(source);
        if datagram[0] & 0x80 == 0 {
            state.copy = datagram.into();
        }
        _ = socket.send_to(datagram, server);
    }
}

//! Other people's traffic on a lab's link, and a flood to disturb it.

use std::{
    io::{self, Read, Write},
    net::{SocketAddr, TcpListener, TcpStream, UdpSocket},
    thread,
    time::Duration,
};

use crate::{Lab, SERVER_V4, random_bytes};

/// Enough flows that each of four queues is all but sure to have one.
const CONNECTIONS: usize = 16;

/// TCP connections from a lab's client to an echo service on its server.
#[derive(Debug)]
pub struct Bystanders(Vec<TcpStream>);

impl Bystanders {
    /// Connects. The service ends when this is dropped.
    pub fn connect(lab: &Lab) -> Self {
        let connect = || {
            let listener = lab.server.within(|| TcpListener::bind((SERVER_V4, 0)))?;
            let connect_one = |_| {
                let stream = lab.client.within(|| TcpStream::connect(listener.local_addr()?))?;
                stream.set_read_timeout(Some(Duration::from_secs(30)))?;
                let (served, _) = listener.accept()?;
                for end in [&stream, &served] {
                    // A connection that lingered would keep its namespace, and the NIC in it.
                    rustix::net::sockopt::set_socket_linger(end, Some(Duration::ZERO))?;
                }
                thread::spawn(move || io::copy(&mut &served, &mut &served));
                Ok(stream)
            };
            (0..CONNECTIONS).map(connect_one).collect::<io::Result<_>>()
        };
        Self(connect().expect("cannot connect the bystanders"))
    }

    /// Asserts that the server answers ping, and that each connection moves 32 KiB both ways.
    #[track_caller]
    pub fn assert_served(&mut self, lab: &Lab, when: &str) {
        let ping = lab.client.try_run(&format!("ping -n -c 2 -i 0.2 -w 20 {SERVER_V4}"));
        assert!(ping.is_ok(), "ping gets no answer {when}");
        let sent = random_bytes(32 << 10, 1);
        let mut received = vec![0; sent.len()];
        for stream in &mut self.0 {
            let echo = stream.write_all(&sent).and_then(|()| stream.read_exact(&mut received));
            assert!(echo.is_ok() && received == sent, "TCP stalls {when}: {echo:?}");
        }
    }
}

impl Lab {
    /// Sends `count` small datagrams from the client, from 64 ports in turn.
    pub fn flood(&self, target: SocketAddr, count: usize) {
        let bind = |_| self.client.within(|| UdpSocket::bind("0.0.0.0:0")).expect("cannot bind");
        let sockets: Vec<_> = (0..64).map(bind).collect();
        for (index, socket) in sockets.iter().cycle().take(count).enumerate() {
            _ = socket.send_to(&[0; 32], target);
            // An emulated NIC would otherwise lose most of them before the driver sees them.
            if index % 64 == 63 {
                thread::sleep(Duration::from_millis(1));
            }
        }
    }
}

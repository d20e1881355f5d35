//! Clients of every kind, which run until they are told to finish and panic at any failure.

use std::{
    io::{Read, Write},
    net::{SocketAddr, TcpStream, UdpSocket},
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
    },
    thread::{self, JoinHandle},
    time::Duration,
};

use quinn::{Endpoint, TransportConfig};
use qxdp_h3::{Client, ClientError, Connection, Trust};
use qxdp_lab::{Host, SERVER_V4, eventually};
use tokio::time::sleep;

use crate::site::Site;

const CLIENT_TIMEOUT: Duration = Duration::from_secs(60);

pub(crate) struct Load {
    clients: Arc<Clients>,
    threads: Vec<JoinHandle<()>>,
}

/// What has succeeded so far.
#[derive(Debug, Default)]
pub(crate) struct Tally {
    pub(crate) connections: AtomicUsize,
    pub(crate) requests: AtomicUsize,
    /// Requests that crossed a `GOAWAY`, and were sent again.
    pub(crate) repeated: AtomicUsize,
    pub(crate) downloads: AtomicUsize,
    pub(crate) migrations: AtomicUsize,
    pub(crate) over_tcp: AtomicUsize,
}

struct Clients {
    /// Between two steps of each client.
    pause: Duration,
    small: Vec<u8>,
    medium: Vec<u8>,
    large: Vec<u8>,
    /// What the longest download must leave unread for now.
    held_back: AtomicUsize,
    finishing: AtomicBool,
    tally: Tally,
}

impl Load {
    /// Returns once a download has begun that lasts until [`finish`](Self::finish).
    pub(crate) fn start(site: &Site, host: &Host, pause: Duration) -> Self {
        let clients = Arc::new(Clients {
            pause,
            small: site.add("small", 10_000),
            medium: site.add("medium", 400_000),
            large: site.add("large", 4 << 20),
            held_back: AtomicUsize::new(4_000_000),
            finishing: AtomicBool::new(false),
            tally: Tally::default(),
        });
        let spawn = |work: fn(&Clients, &Host)| {
            let clients = clients.clone();
            let host = host.clone();
            thread::spawn(move || host.within(|| work(&clients, &host)))
        };
        let threads = vec![spawn(Clients::quic), spawn(Clients::http), spawn(Clients::https)];
        eventually("the long download runs", || {
            clients.tally.migrations.load(SeqCst) > 0 && clients.tally.downloads.load(SeqCst) > 0
        });
        Self { clients, threads }
    }

    /// Waits until one more new connection, over QUIC and over TCP, has been served. The longest
    /// download goes on by a hundredth of what it has left.
    pub(crate) fn assert_served(&self) {
        self.clients.held_back.fetch_sub(self.clients.held_back.load(SeqCst) / 100, SeqCst);
        let Tally { connections, over_tcp, .. } = &self.clients.tally;
        let before = [connections, over_tcp].map(|count| (count, count.load(SeqCst)));
        eventually("new clients are served", || {
            assert!(!self.threads.iter().any(JoinHandle::is_finished), "a client has failed");
            before.iter().all(|(count, before)| count.load(SeqCst) > before + 1)
        });
    }

    /// Waits until the clients that keep their connections for longer have got on too. One whose
    /// handshake met an outage may be waiting out its timer.
    pub(crate) fn assert_all_served(&self) {
        let Tally { requests, downloads, .. } = &self.clients.tally;
        let before = [requests, downloads].map(|count| (count, count.load(SeqCst)));
        eventually("every client is served", || {
            before.iter().all(|(count, before)| count.load(SeqCst) > *before)
        });
    }

    pub(crate) fn finish(mut self) -> String {
        self.clients.finishing.store(true, SeqCst);
        for thread in self.threads.drain(..) {
            assert!(thread.join().is_ok(), "a client has failed");
        }
        format!("{:?}", self.clients.tally)
    }
}

impl Drop for Load {
    fn drop(&mut self) {
        self.clients.finishing.store(true, SeqCst);
    }
}

impl Clients {
    fn quic(&self, _: &Host) {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let downloads = async {
            while self.goes_on().await {
                self.download("medium", &self.medium, |pauses| {
                    400_000usize.saturating_sub(16_000 * pauses)
                })
                .await;
            }
        };
        let longest = self.download("large", &self.large, |_| self.held_back.load(SeqCst));
        runtime
            .block_on(async { tokio::join!(self.newcomers(), self.regular(), downloads, longest) });
    }

    async fn newcomers(&self) {
        while self.goes_on().await {
            self.fetch(&mut connect().await.1).await.unwrap();
            self.tally.connections.fetch_add(1, SeqCst);
        }
    }

    /// Keeps a connection for as long as the server lets it.
    async fn regular(&self) {
        let mut connection = connect().await.1;
        while self.goes_on().await {
            if !connection.is_open() {
                connection = connect().await.1;
            }
            let count = match self.fetch(&mut connection).await {
                Err(ClientError::Rejected) => &self.tally.repeated,
                outcome => outcome.map(|()| &self.tally.requests).unwrap(),
            };
            count.fetch_add(1, SeqCst);
        }
    }

    async fn fetch(&self, connection: &mut Connection) -> Result<(), ClientError> {
        let mut response = connection.send(request("small")).await?;
        let mut body = Vec::new();
        while let Some(chunk) = response.chunk().await? {
            body.extend(chunk);
        }
        assert!(body == self.small, "{response:?}");
        Ok(())
    }

    /// Leaves `unread(pauses)` bytes for later, and moves to another port after every 16th pause.
    async fn download(&self, name: &str, contents: &[u8], unread: impl Fn(usize) -> usize) {
        let (endpoint, mut connection) = connect().await;
        let mut response = connection.send(request(name)).await.unwrap();
        let mut rest = contents;
        let mut pauses = 0;
        while let Some(chunk) = response.chunk().await.unwrap() {
            rest = rest.strip_prefix(&chunk[..]).expect("the download has wrong bytes");
            while rest.len() < unread(pauses) && self.goes_on().await {
                pauses += 1;
                if pauses % 16 == 0 {
                    endpoint.rebind(UdpSocket::bind("0.0.0.0:0").unwrap()).unwrap();
                    self.tally.migrations.fetch_add(1, SeqCst);
                }
            }
        }
        assert!(rest.is_empty());
        // Otherwise the server could wait for its last acknowledgement until it timed out.
        drop((response, connection));
        endpoint.wait_idle().await;
        self.tally.downloads.fetch_add(1, SeqCst);
    }

    fn http(&self, _: &Host) {
        while !self.finishing.load(SeqCst) {
            assert!(get_over_tcp(8080).contains("https://192.0.2.1:4433/"));
            assert!(get_over_tcp(9100).contains("qxdp_handover_generation"));
            self.tally.over_tcp.fetch_add(1, SeqCst);
            thread::sleep(self.pause);
        }
    }

    fn https(&self, host: &Host) {
        for version in
            ["--http1.1", "--http2"].iter().cycle().take_while(|_| !self.finishing.load(SeqCst))
        {
            let curl = "curl --silent --show-error --fail --insecure --noproxy '*' --max-time 60";
            let twice = "-o /dev/null https://192.0.2.1:4433/small ".repeat(2);
            assert_eq!(
                host.run(&format!("{curl} {version} -w '%{{size_download}} ' {twice}")),
                "10000 10000 "
            );
            thread::sleep(8 * self.pause);
        }
    }

    async fn goes_on(&self) -> bool {
        if !self.finishing.load(SeqCst) {
            sleep(self.pause).await;
        }
        !self.finishing.load(SeqCst)
    }
}

/// The whole response of the server's port, for a thread in either host.
pub(crate) fn get_over_tcp(port: u16) -> String {
    let mut stream =
        TcpStream::connect_timeout(&SocketAddr::new(SERVER_V4, port), CLIENT_TIMEOUT).unwrap();
    stream.set_read_timeout(Some(CLIENT_TIMEOUT)).unwrap();
    stream.write_all(b"GET / HTTP/1.1\r\nHost: 192.0.2.1\r\nConnection: close\r\n\r\n").unwrap();
    let mut response = String::new();
    stream.read_to_string(&mut response).unwrap();
    response
}

async fn connect() -> (Endpoint, Connection) {
    let endpoint = Endpoint::client("0.0.0.0:0".parse().unwrap()).unwrap();
    // A small window keeps the server sending for as long as the client reads.
    let mut transport = TransportConfig::default();
    transport.stream_receive_window(50_000u32.into());
    // quinn keeps a handshake's back-off until something is acknowledged. After an outage at the end
    // of a handshake, it could otherwise wait half a minute to send a lost request again.
    transport.keep_alive_interval(Some(Duration::from_secs(1)));
    let client = Client::new(endpoint.clone(), &Trust::insecure(), transport).unwrap();
    (endpoint, client.connect_timeout(CLIENT_TIMEOUT).connect("192.0.2.1", 4433).await.unwrap())
}

fn request(name: &str) -> http::Request<()> {
    http::Request::get(format!("https://192.0.2.1:4433/{name}")).body(()).unwrap()
}

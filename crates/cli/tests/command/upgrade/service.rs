//! One service, whose versions differ in any flag, and the clients that keep old versions running.

use std::{
    io::ErrorKind,
    net::{SocketAddr, TcpStream},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
        mpsc,
    },
    thread::{self, JoinHandle},
    time::Duration,
};

use quinn::{Endpoint, TransportConfig};
use qxdp_h3::{Client, Trust};
use qxdp_lab::{Lab, Process, SERVER_V4, eventually};

use super::relay::{self, Relay};
use crate::site::Site;

const HELD_BYTES: usize = 700_000;
const CLIENT_TIMEOUT: Duration = Duration::from_secs(60);

pub(super) struct Service {
    pub(super) site: Site,
    pub(super) lab: Lab,
    held: Arc<[u8]>,
}

impl Service {
    pub(super) fn new() -> Self {
        let site = Site::new();
        site.add("small", 10_000);
        site.add("index.html", 100);
        let held = site.add("held", HELD_BYTES).into();
        Self { site, lab: Lab::with_queues(2), held }
    }

    /// Starts a version without waiting for it. `flags` has its `--handover`.
    pub(super) fn launch(&self, flags: &str) -> Process {
        let line = format!("qxdp serve www --cert cert.pem --key key.pem {flags}");
        Process::spawn(&mut self.site.command(Some(&self.lab.server), &line))
    }

    #[track_caller]
    pub(super) fn start(&self, flags: &str) -> Process {
        let mut server = self.launch(&format!("--handover socket {flags}"));
        server.wait_for("listening on");
        server
    }

    /// Starts a version, and holds up its handover just before a message of this kind arrives.
    pub(super) fn interrupt(&self, flags: &str, kind: u8) -> (Process, Relay) {
        let listener = relay::listen(&self.site.path("relay"));
        let server = self.launch(&format!("--handover relay {flags}"));
        let relay = Relay::new(listener, &self.site.path("socket"));
        relay.run_until(kind);
        (server, relay)
    }

    #[track_caller]
    pub(super) fn assert_serves_quic(&self, port: u16) {
        let line = format!("qxdp get -k 192.0.2.1:{port}/small -o copy");
        self.site.run(Some(&self.lab.client), &line).success();
    }

    /// `url` is the scheme and the port, as in `https://:4433`.
    #[track_caller]
    pub(super) fn assert_serves_tcp(&self, url: &str) {
        let url = url.replace("//", "//192.0.2.1");
        let line = format!("curl -sSfk --noproxy * -m 60 {url}/ -o copy");
        self.site.run(Some(&self.lab.client), &line).success();
    }

    #[track_caller]
    pub(super) fn assert_refuses_tcp(&self, port: u16) {
        let connect = || {
            TcpStream::connect_timeout(&SocketAddr::new(SERVER_V4, port), Duration::from_secs(1))
        };
        eventually(&format!("TCP port {port} refuses"), || {
            let outcome = self.lab.client.within(connect);
            outcome.is_err_and(|error| error.kind() == ErrorKind::ConnectionRefused)
        });
    }

    /// Begins a download, which keeps the version that answers it from exiting.
    pub(super) fn hold(&self, port: u16) -> HeldDownload {
        let finishing = Arc::<AtomicBool>::default();
        let (began, has_begun) = mpsc::channel();
        let host = self.lab.client.clone();
        let download = download(port, self.held.clone(), began, finishing.clone());
        let thread = thread::spawn(move || {
            host.enter();
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
            runtime.unwrap().block_on(download);
        });
        has_begun.recv().expect("the download did not begin");
        HeldDownload { finishing, thread: Some(thread) }
    }
}

/// A download that trickles until it is told to finish.
pub(super) struct HeldDownload {
    finishing: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
}

impl HeldDownload {
    #[track_caller]
    pub(super) fn assert_finishes_whole(mut self) {
        self.finishing.store(true, SeqCst);
        assert!(self.thread.take().unwrap().join().is_ok(), "a held download was cut");
    }
}

impl Drop for HeldDownload {
    fn drop(&mut self) {
        self.finishing.store(true, SeqCst);
    }
}

async fn download(
    port: u16,
    contents: Arc<[u8]>,
    began: mpsc::Sender<()>,
    finishing: Arc<AtomicBool>,
) {
    let endpoint = Endpoint::client("0.0.0.0:0".parse().unwrap()).unwrap();
    // With this window and the pause below, the file lasts for over 45 s.
    let mut transport = TransportConfig::default();
    transport.stream_receive_window(3000u32.into());
    let client = Client::new(endpoint.clone(), &Trust::insecure(), transport).unwrap();
    let client = client.connect_timeout(CLIENT_TIMEOUT);
    let mut connection = client.connect("192.0.2.1", port).await.unwrap();
    let request = http::Request::get(format!("https://192.0.2.1:{port}/held")).body(()).unwrap();
    let mut response = connection.send(request).await.unwrap();
    began.send(()).unwrap();

    let mut rest = &contents[..];
    while let Some(chunk) = response.chunk().await.unwrap() {
        rest = rest.strip_prefix(&chunk[..]).expect("the download has wrong bytes");
        if !finishing.load(SeqCst) {
            tokio::time::sleep(Duration::from_millis(200)).await;
        }
    }
    assert!(rest.is_empty());
    drop((response, connection));
    endpoint.wait_idle().await;
}

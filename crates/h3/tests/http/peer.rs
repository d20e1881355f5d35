//! A client that writes its own frames, and counts the bytes that each response brings.

use std::{
    net::SocketAddr,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use quinn::{Connection, RecvStream, SendStream, TransportConfig};

use crate::{
    rig::{Rig, until},
    script::{get, priority_update},
};

pub(crate) struct Peer {
    pub(crate) quic: Connection,
    control: SendStream,
    /// The bytes that have been read of all responses. Tests use this count as their clock.
    total: Arc<AtomicU64>,
}

/// A response that is read as fast as it comes.
#[derive(Default)]
pub(crate) struct Download {
    received: AtomicU64,
    /// The peer's total when the first byte came.
    pub(crate) started_at: OnceLock<u64>,
    ended_at: OnceLock<u64>,
}

impl Peer {
    pub(crate) async fn connect(rig: &Rig, address: SocketAddr, windows: TransportConfig) -> Self {
        let quic = rig.connect_bare_to(address, windows).await;
        let mut control = quic.open_uni().await.unwrap();
        control.write_all(&[0, 4, 0]).await.unwrap();
        Self { quic, control, total: Arc::default() }
    }

    /// Sends a request whose response is not read. An empty `priority` sends no such header.
    pub(crate) async fn ask(&self, path: &str, priority: &str) -> RecvStream {
        let fields = if priority.is_empty() { &[][..] } else { &[("priority", priority)] };
        let (mut send, recv) = self.quic.open_bi().await.unwrap();
        send.write_all(&get(path, fields)).await.unwrap();
        recv
    }

    pub(crate) async fn fetch(&self, path: &str, priority: &str) -> Arc<Download> {
        self.read(self.ask(path, priority).await)
    }

    pub(crate) async fn fetch_many(
        &self,
        count: usize,
        path: &str,
        priority: &str,
    ) -> Vec<Arc<Download>> {
        let mut downloads = Vec::new();
        for _ in 0..count {
            downloads.push(self.fetch(path, priority).await);
        }
        downloads
    }

    pub(crate) fn read(&self, mut stream: RecvStream) -> Arc<Download> {
        let download = Arc::new(Download::default());
        let shared = download.clone();
        let total = self.total.clone();
        tokio::spawn(async move {
            while let Ok(chunk) = stream.read_chunk(usize::MAX, true).await {
                let Some(chunk) = chunk else {
                    shared.ended_at.get_or_init(|| total.load(Relaxed));
                    break;
                };
                let before = total.fetch_add(chunk.bytes.len() as u64, Relaxed);
                shared.started_at.get_or_init(|| before);
                shared.received.fetch_add(chunk.bytes.len() as u64, Relaxed);
            }
        });
        download
    }

    pub(crate) async fn update(&mut self, stream: u16, priority: &str) {
        self.control.write_all(&priority_update(stream, priority)).await.unwrap();
    }

    pub(crate) fn total(&self) -> u64 {
        self.total.load(Relaxed)
    }

    /// Waits until `bytes` more have come.
    pub(crate) async fn receive(&self, bytes: u64) {
        let goal = self.total() + bytes;
        until("enough has come", || self.total() >= goal).await;
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        self.quic.close(0x100_u32.into(), b"");
    }
}

impl Download {
    pub(crate) fn received(&self) -> u64 {
        self.received.load(Relaxed)
    }

    /// Waits for the response's end, and returns what the peer's total was then.
    pub(crate) async fn end(&self) -> u64 {
        until("the response ends", || self.ended_at.get().is_some()).await;
        *self.ended_at.wait()
    }
}

/// The receive windows of a client, in bytes.
pub(crate) fn windows(stream: u32, connection: u32) -> TransportConfig {
    let mut transport = TransportConfig::default();
    transport.stream_receive_window(stream.into()).receive_window(connection.into());
    transport
}

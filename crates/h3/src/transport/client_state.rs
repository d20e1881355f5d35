//! What the transport shares with a client, past h3.

use std::sync::{Arc, Mutex, MutexGuard};

use foldhash::HashMap;
use h3::quic;
use tokio::sync::watch;

use super::response::ResponseReader;
use crate::lock;

/// What a client learns of its connection beneath h3.
#[derive(Default)]
pub(crate) struct ClientState {
    /// For each open request.
    pub(super) readers: Mutex<HashMap<quic::StreamId, Reader>>,
    /// The server will not answer this stream or any later one.
    pub(crate) goaway: watch::Sender<Option<u64>>,
}

impl ClientState {
    pub(crate) fn reader(&self, stream: quic::StreamId) -> Option<Reader> {
        lock(&self.readers).get(&stream).cloned()
    }
}

/// Direct access to a response's frames.
#[derive(Clone)]
pub(crate) struct Reader(pub(super) Arc<Mutex<ResponseReader>>);

impl Reader {
    pub(crate) fn lock(&self) -> MutexGuard<'_, ResponseReader> {
        lock(&self.0)
    }
}

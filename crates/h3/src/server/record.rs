//! Follows a response to its end, for the access log.

use std::{net::SocketAddr, sync::Arc, time::Instant};

use http::{Request, StatusCode};

use super::{Access, Server};
use crate::budget::Place;

/// A response under way, which is logged when it is dropped, however it ends.
pub(super) struct Record {
    /// `None` if the server keeps no log.
    origin: Option<Origin>,
    pub(super) request: Request<()>,
    status: StatusCode,
    /// The response's place, and the length of its body.
    body: Option<(Arc<Place>, u64)>,
    /// The bytes that the transport has taken.
    pub(super) queued: u64,
    pub(super) complete: bool,
}

struct Origin {
    server: Server,
    peer: SocketAddr,
    started: Instant,
}

impl Record {
    pub(super) fn new(
        server: &Server,
        peer: impl FnOnce() -> SocketAddr,
        request: Request<()>,
    ) -> Self {
        let origin = |_| Origin { server: server.clone(), peer: peer(), started: Instant::now() };
        Self {
            origin: server.0.log.get().map(origin),
            request,
            status: StatusCode::INTERNAL_SERVER_ERROR,
            body: None,
            queued: 0,
            complete: false,
        }
    }

    pub(super) fn is_logged(&self) -> bool {
        self.origin.is_some()
    }

    pub(super) fn begin(&mut self, status: StatusCode, place: Arc<Place>, len: u64) {
        self.status = status;
        self.body = Some((place, len));
    }
}

impl Drop for Record {
    fn drop(&mut self) {
        if let Some(Origin { server, peer, started }) = &self.origin
            && let Some(log) = server.0.log.get()
        {
            let delivered = |(place, len): &(Arc<Place>, u64)| match self.complete {
                true => *len,
                false => place.released().min(self.queued),
            };
            log(&Access {
                peer: *peer,
                request: &self.request,
                status: self.status,
                bytes: self.body.as_ref().map_or(0, delivered),
                complete: self.complete,
                elapsed: started.elapsed(),
            });
        }
    }
}

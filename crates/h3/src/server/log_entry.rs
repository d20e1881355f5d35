//! Follows a response to its end, for the access log.

use std::{net::SocketAddr, sync::Arc, time::Instant};

use http::{Request, StatusCode};

use super::{Access, Server};
use crate::budget::Reservation;

/// A response under way. It is logged when this is dropped, however the response ends.
pub(super) struct LogEntry {
    /// `None` if the server keeps no log, which saves a request the clock and the peer's address.
    origin: Option<Origin>,
    pub(super) request: Request<()>,
    pub(super) status: StatusCode,
    /// `None` until the response has begun.
    reservation: Option<Arc<Reservation>>,
    body_len: u64,
    /// The bytes of the body that the transport has taken.
    pub(super) queued_bytes: u64,
    pub(super) is_complete: bool,
}

struct Origin {
    server: Server,
    peer: SocketAddr,
    started: Instant,
}

impl LogEntry {
    pub(super) fn new(
        server: &Server,
        peer: impl FnOnce() -> SocketAddr,
        request: Request<()>,
    ) -> Self {
        let origin = || Origin { server: server.clone(), peer: peer(), started: Instant::now() };
        Self {
            origin: server.0.log.get().is_some().then(origin),
            request,
            status: StatusCode::INTERNAL_SERVER_ERROR,
            reservation: None,
            body_len: 0,
            queued_bytes: 0,
            is_complete: false,
        }
    }

    pub(super) fn is_logged(&self) -> bool {
        self.origin.is_some()
    }

    pub(super) fn begin(&mut self, status: StatusCode, reservation: Arc<Reservation>, len: u64) {
        self.status = status;
        self.reservation = Some(reservation);
        self.body_len = len;
    }

    fn delivered_bytes(&self) -> u64 {
        match &self.reservation {
            None => 0,
            Some(_) if self.is_complete => self.body_len,
            // A chunk is also released when its write fails, but is then never counted as queued.
            Some(reservation) => reservation.released_bytes().min(self.queued_bytes),
        }
    }
}

impl Drop for LogEntry {
    fn drop(&mut self) {
        if let Some(Origin { server, peer, started }) = &self.origin
            && let Some(log) = server.0.log.get()
        {
            log(&Access {
                peer: *peer,
                request: &self.request,
                status: self.status,
                bytes: self.delivered_bytes(),
                complete: self.is_complete,
                elapsed: started.elapsed(),
            });
        }
    }
}

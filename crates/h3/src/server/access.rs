//! The record of one response.

use std::{
    fmt,
    net::SocketAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use http::{Request, StatusCode};

use super::Server;
use crate::budget::Place;

/// A response that has ended. It displays as one line, with the client's text escaped.
#[derive(Debug)]
#[non_exhaustive]
pub struct Access<'a> {
    /// The client.
    pub peer: SocketAddr,
    /// What it asked for.
    pub request: &'a Request<()>,
    /// The answer.
    pub status: StatusCode,
    /// The bytes of the body that were delivered: acknowledged over QUIC, or written to TCP.
    ///
    /// For a response that was cut, this is rounded to a chunk of up to 256 KiB.
    pub bytes: u64,
    /// Whether that was all of them.
    pub complete: bool,
    /// The time from the request to the last byte.
    pub elapsed: Duration,
}

impl fmt::Display for Access<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { peer, request, status, bytes, complete, elapsed } = self;
        let target = request.uri().path_and_query().map_or("", |target| target.as_str());
        write!(
            f,
            "{} \"{} {} {:?}\" {} {bytes} {:.3} {}",
            SocketAddr::new(peer.ip().to_canonical(), peer.port()),
            request.method(),
            target.as_bytes().escape_ascii(),
            request.version(),
            status.as_u16(),
            elapsed.as_secs_f64(),
            if *complete { "complete" } else { "cut" },
        )
    }
}

/// A response under way, which is logged when it is dropped, however it ends.
pub(super) struct Record {
    server: Server,
    peer: SocketAddr,
    pub(super) request: Request<()>,
    status: StatusCode,
    /// The response's place, and the length of its body.
    body: Option<(Arc<Place>, u64)>,
    /// The bytes that the transport has taken.
    pub(super) queued: u64,
    pub(super) complete: bool,
    started: Instant,
}

impl Record {
    pub(super) fn new(server: Server, peer: SocketAddr, request: Request<()>) -> Self {
        Self {
            server,
            peer,
            request,
            status: StatusCode::INTERNAL_SERVER_ERROR,
            body: None,
            queued: 0,
            complete: false,
            started: Instant::now(),
        }
    }

    pub(super) fn begin(&mut self, status: StatusCode, place: Arc<Place>, len: u64) {
        self.status = status;
        self.body = Some((place, len));
    }
}

impl Drop for Record {
    fn drop(&mut self) {
        if let Some(log) = self.server.0.log.get() {
            let delivered = |(place, len): &(Arc<Place>, u64)| match self.complete {
                true => *len,
                false => place.released().min(self.queued),
            };
            log(&Access {
                peer: self.peer,
                request: &self.request,
                status: self.status,
                bytes: self.body.as_ref().map_or(0, delivered),
                complete: self.complete,
                elapsed: self.started.elapsed(),
            });
        }
    }
}

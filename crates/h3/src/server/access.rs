//! What the access log is told of one response.

use std::{fmt, net::SocketAddr, time::Duration};

use http::{Request, StatusCode};

/// A response that has ended. It displays as one line, with the client's text escaped.
#[derive(Debug)]
#[non_exhaustive]
pub struct Access<'a> {
    /// The client.
    pub peer: SocketAddr,
    /// What it asked for. Of a request that is refused as malformed or too long, this has only the
    /// first 256 bytes of the method and of the path, or `-` where they cannot be read.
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
        let target = request.uri().path_and_query().map_or("-", |target| target.as_str());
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

//! HTTP over TCP: where a browser starts before it learns of HTTP/3, and the redirect to HTTPS.

use std::{
    future::poll_fn,
    io,
    net::SocketAddr,
    pin::{Pin, pin},
    sync::Arc,
    task::{Context, Poll, ready},
    time::Duration,
};

use bytes::Bytes;
use http::{HeaderValue, Request, Response, StatusCode, Version, header};
use hyper::{
    body::{Frame, Incoming},
    server::conn::{http1, http2},
    service::service_fn,
};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use socket2::SockRef;
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, copy, sink},
    net::TcpStream,
    task::JoinSet,
    time::{sleep, timeout},
};
use tokio_rustls::TlsAcceptor;

use super::{
    Server, cost, join_all,
    limits::{HANDSHAKE_TIMEOUT, RETIREMENT_GRACE},
    listener::Listener,
    log_entry::LogEntry,
    until_unresponsive,
};
use crate::{
    Identities, TlsError,
    budget::{Account, Reservation},
    site::{self, Body},
};

const HTTP_2: &[u8] = b"h2";
/// The most that waits for a slow reader in the kernel, and again in rustls and for each HTTP/2
/// stream.
const MAX_UNSENT_BYTES: usize = 64 << 10;
/// hyper accepts no smaller buffer for HTTP/1.
const MIN_BUFFER_BYTES: usize = 8 << 10;
/// The most that is read and discarded while a client is left to close.
const MAX_DISCARDED_BYTES: u64 = 1 << 20;
/// The pause after `accept` has failed.
const ACCEPT_RETRY_PAUSE: Duration = Duration::from_millis(100);
/// Where an ACME client puts its proofs, which the authority fetches over plain HTTP.
const ACME_CHALLENGES: &str = "/.well-known/acme-challenge/";

/// What a listener is for.
#[derive(Clone)]
enum Role {
    Https { acceptor: TlsAcceptor, alt_svc: HeaderValue },
    Redirect { https_port: u16 },
}

impl Server {
    /// Serves HTTP/1.1 and HTTP/2 over TLS 1.2 and 1.3, with an `Alt-Svc` that points to `h3_port`.
    ///
    /// `identities` is as for [`quic_config`](Self::quic_config). Ends when
    /// [`shutdown`](Self::shutdown) has drained.
    ///
    /// # Errors
    ///
    /// Fails at once if TLS cannot be set up. A failure to accept is tried again, and a failure on
    /// one connection ends only that connection.
    pub async fn serve_tcp(
        &self,
        listener: impl Listener,
        identities: impl Into<Identities>,
        h3_port: u16,
    ) -> Result<(), TlsError> {
        let protocols = [HTTP_2, b"http/1.1", b"http/1.0"];
        let config = identities.into().server_config(rustls::ALL_VERSIONS, &protocols)?;
        let config = self.0.resumption.for_tcp(config)?;
        let alt_svc = HeaderValue::try_from(format!("h3=\":{h3_port}\"; ma=86400"))
            .map_err(TlsError::other)?;
        self.listen(listener, Role::Https { acceptor: Arc::new(config).into(), alt_svc }).await;
        Ok(())
    }

    /// Redirects plain HTTP to the same host and path on `https_port`.
    ///
    /// Files in `/.well-known/acme-challenge/` are served instead, so that certificates can be
    /// issued. Ends when [`shutdown`](Self::shutdown) has drained.
    pub async fn serve_redirects(&self, listener: impl Listener, https_port: u16) {
        self.listen(listener, Role::Redirect { https_port }).await;
    }

    async fn listen(&self, listener: impl Listener, role: Role) {
        let mut connections = JoinSet::new();
        // The listener closes with this future, so that new clients are refused during the drain.
        tokio::select! {
            () = self.accept_forever(listener, &role, &mut connections) => {}
            () = self.until_stopped() => {}
        }
        _ = timeout(self.0.limits.drain_timeout, join_all(&mut connections)).await;
        connections.shutdown().await;
    }

    async fn accept_forever(
        &self,
        mut listener: impl Listener,
        role: &Role,
        connections: &mut JoinSet<()>,
    ) {
        loop {
            self.until_retired_is(false).await;
            let accepted = tokio::select! {
                biased;
                () = self.until_retired_is(true) => continue,
                accepted = poll_fn(|cx| listener.poll_accept(cx)) => accepted,
            };
            let Ok((stream, peer)) = accepted else {
                // The process is most likely out of descriptors, and retrying at once would spin.
                sleep(ACCEPT_RETRY_PAUSE).await;
                continue;
            };
            if !self.admits(peer.ip()) {
                reset_on_close(&stream);
                continue;
            }
            while connections.try_join_next().is_some() {}
            let Some(slot) = self.take_connection_slot(&self.0.tcp) else {
                continue;
            };
            let account = Account::open(&self.0.budget);
            // While this waits for the budget, later clients wait in the kernel's backlog.
            let socket_charge = account.take_socket().await;
            let client = TcpClient { server: self.clone(), role: role.clone(), account, peer };
            connections.spawn(async move {
                client.serve(stream).await;
                drop(socket_charge);
                drop(slot);
            });
        }
    }
}

/// What the requests of one connection share.
#[derive(Clone)]
struct TcpClient {
    server: Server,
    role: Role,
    account: Arc<Account>,
    peer: SocketAddr,
}

impl TcpClient {
    async fn serve(self, mut stream: TcpStream) {
        _ = stream.set_nodelay(true);
        _ = SockRef::from(&stream).set_tcp_notsent_lowat(MAX_UNSENT_BYTES as u32);
        tokio::select! {
            biased;
            () = self.server.until_banned(self.peer.ip()) => {}
            () = self.account.eviction.raised() => {}
            () = self.negotiate_and_serve(&mut stream) => return,
        }
        reset_on_close(&stream);
    }

    async fn negotiate_and_serve(&self, stream: &mut TcpStream) {
        let Role::Https { acceptor, .. } = &self.role else {
            self.serve_http_1(&mut *stream).await;
            self.linger(stream).await;
            return;
        };
        let handshake = timeout(HANDSHAKE_TIMEOUT, acceptor.accept(stream)).await;
        let tls = handshake.ok().and_then(Result::ok);
        self.server.0.tcp.count_handshake(tls.is_some());
        let Some(mut tls) = tls else {
            return;
        };
        if tls.get_ref().1.alpn_protocol() == Some(HTTP_2) {
            self.serve_http_2(&mut tls).await;
        } else {
            self.serve_http_1(&mut tls).await;
        }
        self.linger(&mut tls).await;
    }

    /// Ends our half of the connection, and waits for the client to end its own.
    ///
    /// The kernel answers anything that reaches a closed socket with a reset, and drops what it has
    /// yet to send. An HTTP/2 client sends `WINDOW_UPDATE` frames for as long as it reads, and an
    /// HTTP/1.1 client may have sent its next request.
    async fn linger(&self, stream: &mut (impl AsyncRead + AsyncWrite + Unpin)) {
        if !self.account.activity.has_responded() {
            return;
        }
        let until_closed = async {
            stream.shutdown().await?;
            copy(&mut stream.take(MAX_DISCARDED_BYTES), &mut sink()).await
        };
        tokio::select! {
            _ = until_closed => {}
            () = self.until_read() => {}
        }
    }

    /// Ends once a client that was asked to close has had its time to read every response.
    async fn until_read(&self) {
        let activity = &self.account.activity;
        if !activity.has_responded() {
            until_unresponsive(&self.account).await;
        }
        if activity.has_responded() {
            activity.linger_for(self.server.0.limits.reading_time()).await;
        }
    }

    async fn serve_http_1(&self, stream: impl AsyncRead + AsyncWrite + Unpin) {
        let limits = &self.server.0.limits;
        let service = service_fn(|request| self.clone().answer(request));
        let connection = http1::Builder::new()
            .timer(TokioTimer::new())
            .header_read_timeout(limits.idle_timeout)
            .max_buf_size((limits.header_bytes as usize).max(MIN_BUFFER_BYTES))
            .serve_connection(TokioIo::new(stream), service);
        self.drive(pin!(connection), |connection| connection.graceful_shutdown()).await;
    }

    async fn serve_http_2(&self, stream: impl AsyncRead + AsyncWrite + Unpin) {
        let limits = &self.server.0.limits;
        let service = service_fn(|request| self.clone().answer(request));
        let connection = http2::Builder::new(TokioExecutor::new())
            .timer(TokioTimer::new())
            .max_concurrent_streams(limits.streams)
            .max_header_list_size(limits.header_bytes)
            .max_send_buf_size(MAX_UNSENT_BYTES)
            .initial_connection_window_size(MAX_UNSENT_BYTES as u32)
            .serve_connection(TokioIo::new(stream), service);
        self.drive(pin!(connection), |connection| connection.graceful_shutdown()).await;
    }

    /// Runs a connection, and asks it to end once it is idle, or the server stops or retires.
    async fn drive<C: Future>(
        &self,
        mut connection: Pin<&mut C>,
        shut_down: impl FnOnce(Pin<&mut C>),
    ) {
        let retired = async {
            self.server.until_retired_is(true).await;
            sleep(RETIREMENT_GRACE).await;
        };
        tokio::select! {
            _ = &mut connection => return,
            () = self.server.until_stopped() => {}
            () = retired => {}
            () = self.account.activity.idle_for(self.server.0.limits.idle_timeout) => {}
        }
        shut_down(connection.as_mut());
        // hyper waits for an HTTP/2 client to answer the shutdown, which the client need never do.
        tokio::select! {
            _ = connection => {}
            () = self.until_read() => {}
        }
    }

    async fn answer(self, request: Request<Incoming>) -> io::Result<Response<StreamingBody>> {
        let Self { server, account, peer, .. } = &self;
        let passes_filter = server.admits(peer.ip());
        if !passes_filter && server.bans(peer.ip()) {
            return Err(io::ErrorKind::PermissionDenied.into());
        }
        let request = request.map(drop);
        let charge = account.admit(cost::of_admission(&server.0.site, &request)).await;
        let mut entry = LogEntry::new(server, || *peer, request);
        let request = &entry.request;
        let mut response = if !passes_filter {
            server.0.site.refuse(request, StatusCode::TOO_MANY_REQUESTS)
        } else if charge.is_none() {
            server.0.site.refuse(request, StatusCode::SERVICE_UNAVAILABLE)
        } else {
            self.respond(request).await
        };
        // A retired server says in the response that it will close. Closing between two requests
        // could cross with the second, which would then fail.
        if request.version() < Version::HTTP_2 && *server.0.retired.borrow() {
            response.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
        }

        let charge = charge.unwrap_or_else(|| account.empty_charge());
        let head_bytes = cost::of_headers(response.headers());
        let reservation = cost::settle(charge, request, head_bytes, response.body());
        entry.begin(response.status(), reservation.clone(), response.body().len());
        entry.is_complete = response.body().len() == 0;
        Ok(response.map(|body| StreamingBody { next: next_chunk(body, reservation), entry }))
    }

    async fn respond(&self, request: &Request<()>) -> Response<Body> {
        match &self.role {
            Role::Https { alt_svc, .. } => {
                let mut response = self.server.respond(request, &self.account).await;
                response.headers_mut().entry(header::ALT_SVC).or_insert_with(|| alt_svc.clone());
                response
            }
            Role::Redirect { https_port } => {
                let token = request.uri().path().strip_prefix(ACME_CHALLENGES);
                if token.is_some_and(|token| !token.is_empty()) {
                    let proof = self.server.respond(request, &self.account).await;
                    if proof.status().is_success() {
                        return proof;
                    }
                }
                site::redirect_to_https(request, *https_port)
            }
        }
    }
}

/// Makes closing `stream` a reset, which also discards what waits in the kernel's buffers.
fn reset_on_close(stream: &TcpStream) {
    _ = SockRef::from(stream).set_linger(Some(Duration::ZERO));
}

/// A [`Body`] in the form that hyper polls.
struct StreamingBody {
    next: NextChunk,
    entry: LogEntry,
}

/// The future of a body's next chunk. It owns the body, and hands it back with the chunk.
type NextChunk =
    Pin<Box<dyn Future<Output = (io::Result<Option<Bytes>>, Body, Arc<Reservation>)> + Send>>;

impl hyper::body::Body for StreamingBody {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        let (chunk, body, reservation) = ready!(self.next.as_mut().poll(cx));
        self.entry.is_complete = body.len() == 0;
        self.next = next_chunk(body, reservation);
        match chunk {
            Ok(Some(chunk)) => {
                self.entry.queued_bytes += chunk.len() as u64;
                Poll::Ready(Some(Ok(Frame::data(chunk))))
            }
            Ok(None) => Poll::Ready(None),
            Err(error) => {
                tracing::warn!(path = ?self.entry.request.uri().path(), "{error}");
                Poll::Ready(Some(Err(error)))
            }
        }
    }

    fn is_end_stream(&self) -> bool {
        self.entry.is_complete
    }
}

fn next_chunk(mut body: Body, reservation: Arc<Reservation>) -> NextChunk {
    Box::pin(async move { (body.next(&reservation).await, body, reservation) })
}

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
use http::{HeaderValue, Request, Response, Version, header};
use hyper::{
    body::{Frame, Incoming},
    server::conn::{http1, http2},
    service::service_fn,
};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use socket2::SockRef;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpStream,
    task::JoinSet,
    time::{sleep, timeout},
};
use tokio_rustls::TlsAcceptor;

use super::{
    LAST_CALL, PATIENCE, Server, headers_cost, listener::Listener, record::Record, settle,
};
use crate::{
    Identities, Identity, TlsError,
    budget::{Account, Place},
    site::{self, Body},
};

const HTTP_2: &[u8] = b"h2";
/// What waits for a slow reader in the kernel, and again in rustls and for each HTTP/2 stream.
const UNSENT: usize = 64 << 10;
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
    /// Ends when [`shutdown`](Self::shutdown) has drained.
    pub async fn serve_tcp(
        &self,
        listener: impl Listener,
        identity: &Identity,
        h3_port: u16,
    ) -> Result<(), TlsError> {
        self.serve_tcp_for(listener, &Identities::new(identity.clone()), h3_port).await
    }

    /// Like [`serve_tcp`](Self::serve_tcp), for certificates that are several or that change.
    pub async fn serve_tcp_for(
        &self,
        listener: impl Listener,
        identities: &Identities,
        h3_port: u16,
    ) -> Result<(), TlsError> {
        let config =
            identities.server_config(rustls::ALL_VERSIONS, &[HTTP_2, b"http/1.1", b"http/1.0"])?;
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

    async fn listen(&self, mut listener: impl Listener, role: Role) {
        let mut connections = JoinSet::new();
        let accept = async {
            loop {
                self.until_retired_is(false).await;
                let accepted = tokio::select! {
                    biased;
                    () = self.until_retired_is(true) => continue,
                    accepted = poll_fn(|cx| listener.poll_accept(cx)) => accepted,
                };
                let Ok((stream, peer)) = accepted else {
                    // Out of descriptors, most likely. Retrying at once would spin.
                    sleep(Duration::from_millis(100)).await;
                    continue;
                };
                if !self.admits(peer.ip()) {
                    reset(&stream);
                    continue;
                }
                while connections.try_join_next().is_some() {}
                let Some(member) = self.enter(&self.0.tcp) else {
                    continue;
                };
                // Later clients wait in the kernel's backlog meanwhile.
                let account = Account::open(&self.0.budget);
                let socket = account.socket().await;
                let client = Client { server: self.clone(), role: role.clone(), account, peer };
                connections.spawn(async move {
                    client.serve(stream).await;
                    drop((socket, member));
                });
            }
        };
        tokio::select! {
            () = accept => {}
            () = self.stopped() => {}
        }
        drop(listener);
        let drain = async { while connections.join_next().await.is_some() {} };
        _ = timeout(self.0.limits.drain_timeout, drain).await;
        connections.shutdown().await;
    }
}

#[derive(Clone)]
struct Client {
    server: Server,
    role: Role,
    account: Arc<Account>,
    peer: SocketAddr,
}

impl Client {
    async fn serve(self, mut stream: TcpStream) {
        _ = stream.set_nodelay(true);
        _ = SockRef::from(&stream).set_tcp_notsent_lowat(UNSENT as u32);
        let speak = async {
            let Role::Https { acceptor, .. } = &self.role else {
                return self.speak(&mut stream, false).await;
            };
            let handshake = timeout(PATIENCE, acceptor.accept(&mut stream)).await;
            self.server.0.tcp.count_handshake(matches!(handshake, Ok(Ok(_))));
            if let Ok(Ok(tls)) = handshake {
                let is_http_2 = tls.get_ref().1.alpn_protocol() == Some(HTTP_2);
                self.speak(tls, is_http_2).await;
            }
        };
        tokio::select! {
            biased;
            () = self.server.until_banned(self.peer.ip()) => {}
            () = self.account.evicted() => {}
            () = speak => return,
        }
        reset(&stream);
    }

    async fn speak(&self, stream: impl AsyncRead + AsyncWrite + Unpin, is_http_2: bool) {
        let (limits, stream) = (&self.server.0.limits, TokioIo::new(stream));
        let service = service_fn(|request| self.clone().answer(request));
        if is_http_2 {
            let connection = http2::Builder::new(TokioExecutor::new())
                .timer(TokioTimer::new())
                .max_concurrent_streams(limits.streams)
                .max_header_list_size(limits.header_bytes)
                .max_send_buf_size(UNSENT)
                .initial_connection_window_size(UNSENT as u32)
                .serve_connection(stream, service);
            self.drive(pin!(connection), |connection| connection.graceful_shutdown()).await;
        } else {
            let connection = http1::Builder::new()
                .timer(TokioTimer::new())
                .header_read_timeout(limits.idle_timeout)
                // hyper accepts no smaller buffer.
                .max_buf_size((limits.header_bytes as usize).max(8192))
                .serve_connection(stream, service);
            self.drive(pin!(connection), |connection| connection.graceful_shutdown()).await;
        }
    }

    /// Runs a connection, and asks it to end once it is idle, or the server stops or retires.
    async fn drive<C: Future>(
        &self,
        mut connection: Pin<&mut C>,
        shut_down: impl FnOnce(Pin<&mut C>),
    ) {
        tokio::select! {
            _ = &mut connection => return,
            () = self.server.stopped() => {}
            () = async { self.server.until_retired_is(true).await; sleep(LAST_CALL).await } => {}
            () = self.account.idle(self.server.0.limits.idle_timeout) => {}
        }
        shut_down(connection.as_mut());
        // An HTTP/2 client need not answer.
        tokio::select! {
            _ = connection => {}
            () = async { sleep(PATIENCE).await; self.account.idle(PATIENCE).await } => {}
        }
    }

    async fn answer(self, request: Request<Incoming>) -> io::Result<Response<Streaming>> {
        let Self { server, role, account, peer } = self;
        let is_admitted = server.admits(peer.ip());
        if !is_admitted && server.bans(peer.ip()) {
            return Err(io::ErrorKind::PermissionDenied.into());
        }
        let request = request.map(drop);
        let charge = account.admit(server.admission_cost(&request)).await;
        let mut record = Record::new(&server, || peer, request);
        let request = &record.request;
        let mut response = match role {
            _ if !is_admitted => site::too_many_requests(request),
            _ if charge.is_none() => site::unavailable(request),
            Role::Https { alt_svc, .. } => {
                let mut response = server.respond(request, &account).await;
                response.headers_mut().entry(header::ALT_SVC).or_insert(alt_svc);
                response
            }
            Role::Redirect { https_port } => {
                let is_challenge = request
                    .uri()
                    .path()
                    .strip_prefix(ACME_CHALLENGES)
                    .is_some_and(|token| !token.is_empty());
                let proof =
                    if is_challenge { Some(server.respond(request, &account).await) } else { None };
                proof
                    .filter(|proof| proof.status().is_success())
                    .unwrap_or_else(|| site::redirect_to_https(request, https_port))
            }
        };
        // Closing between two requests could cross with the second.
        if request.version() < Version::HTTP_2 && *server.0.retired.borrow() {
            response.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
        }
        let charge = charge.unwrap_or_else(|| account.no_charge());
        let place = settle(charge, request, headers_cost(response.headers()), response.body());
        record.begin(response.status(), place.clone(), response.body().len());
        record.complete = response.body().len() == 0;
        Ok(response.map(|body| Streaming { next: next_chunk(body, place), record }))
    }
}

/// Makes closing `stream` a reset, which also discards what waits in the kernel's buffers.
fn reset(stream: &TcpStream) {
    _ = SockRef::from(stream).set_linger(Some(Duration::ZERO));
}

type NextChunk =
    Pin<Box<dyn Future<Output = (io::Result<Option<Bytes>>, Body, Arc<Place>)> + Send>>;

struct Streaming {
    next: NextChunk,
    record: Record,
}

impl hyper::body::Body for Streaming {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        let (chunk, body, place) = ready!(self.next.as_mut().poll(cx));
        self.record.complete = body.len() == 0;
        self.next = next_chunk(body, place);
        let chunk = chunk.inspect_err(
            |error| tracing::warn!(path = ?self.record.request.uri().path(), "{error}"),
        )?;
        let chunk = chunk.inspect(|chunk| self.record.queued += chunk.len() as u64);
        Poll::Ready(chunk.map(Frame::data).map(Ok))
    }

    fn is_end_stream(&self) -> bool {
        self.record.complete
    }
}

fn next_chunk(mut body: Body, place: Arc<Place>) -> NextChunk {
    Box::pin(async move { (body.next(&place).await, body, place) })
}

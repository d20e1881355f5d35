//! HTTPS over TCP, where a browser starts before it learns of HTTP/3.

use std::{
    convert::Infallible,
    io,
    net::SocketAddr,
    pin::{Pin, pin},
    sync::Arc,
    task::{Context, Poll, ready},
    time::Duration,
};

use bytes::Bytes;
use http::{HeaderValue, Request, header};
use hyper::{body::Frame, server::conn::http1, service::service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::{
    net::{TcpListener, TcpStream},
    task::JoinSet,
    time::{sleep, timeout},
};
use tokio_rustls::TlsAcceptor;

use super::{PATIENCE, Server, access::Record};
use crate::{Identity, TlsError, site::Body};

impl Server {
    /// Serves HTTP/1.1 over TLS 1.3, with an `Alt-Svc` header that points to `h3_port`.
    ///
    /// Ends when [`shutdown`](Self::shutdown) has drained.
    pub async fn serve_tcp(
        &self,
        listener: TcpListener,
        identity: &Identity,
        h3_port: u16,
    ) -> Result<(), TlsError> {
        let acceptor = TlsAcceptor::from(Arc::new(identity.server_config(b"http/1.1")?));
        let alt_svc = HeaderValue::try_from(format!("h3=\":{h3_port}\"; ma=86400"))
            .map_err(TlsError::other)?;
        let mut connections = JoinSet::new();
        let mut stopped = pin!(self.stopped());
        loop {
            tokio::select! {
                accepted = listener.accept() => match accepted {
                    Ok((stream, peer)) => {
                        let place = self.0.connections.enter();
                        let serve = self.clone().serve_stream(stream, peer, acceptor.clone(), alt_svc.clone());
                        if place.position <= self.0.limits.connections {
                            connections.spawn(async move { (serve.await, drop(place)) });
                        }
                    }
                    // Out of descriptors, most likely. Retrying at once would spin.
                    Err(_) => sleep(Duration::from_millis(100)).await,
                },
                Some(_) = connections.join_next() => {}
                () = &mut stopped => break,
            }
        }
        drop(listener);
        _ = timeout(self.0.limits.drain_timeout, connections.join_all()).await;
        Ok(())
    }

    async fn serve_stream(
        self,
        stream: TcpStream,
        peer: SocketAddr,
        acceptor: TlsAcceptor,
        alt_svc: HeaderValue,
    ) {
        _ = stream.set_nodelay(true);
        let Ok(Ok(stream)) = timeout(PATIENCE, acceptor.accept(stream)).await else {
            return;
        };
        let service = service_fn(|request: Request<hyper::body::Incoming>| {
            let (server, alt_svc) = (self.clone(), alt_svc.clone());
            async move {
                let mut record = Record::new(server.clone(), peer, request.map(drop));
                let mut response = server.0.site.respond(&record.request).await;
                response.headers_mut().insert(header::ALT_SVC, alt_svc);
                (record.status, record.complete) = (response.status(), response.body().len() == 0);
                Ok::<_, Infallible>(
                    response.map(|body| Streaming { next: next_chunk(body), record }),
                )
            }
        });
        let connection = http1::Builder::new()
            .timer(TokioTimer::new())
            .header_read_timeout(self.0.limits.idle_timeout)
            // hyper accepts no smaller buffer.
            .max_buf_size((self.0.limits.header_bytes as usize).max(8192))
            .serve_connection(TokioIo::new(stream), service);
        let mut connection = pin!(connection);
        tokio::select! {
            _ = &mut connection => return,
            () = self.stopped() => connection.as_mut().graceful_shutdown(),
        }
        _ = connection.await;
    }
}

type NextChunk = Pin<Box<dyn Future<Output = (io::Result<Option<Bytes>>, Body)> + Send>>;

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
        let (chunk, body) = ready!(self.next.as_mut().poll(cx));
        self.record.complete = body.len() == 0;
        self.next = next_chunk(body);
        let chunk = chunk?.inspect(|chunk| self.record.bytes += chunk.len() as u64);
        Poll::Ready(chunk.map(Frame::data).map(Ok))
    }
}

fn next_chunk(mut body: Body) -> NextChunk {
    Box::pin(async move { (body.next().await, body) })
}

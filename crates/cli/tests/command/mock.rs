//! An HTTP/3 server on loopback that answers as a test tells it to, rightly or not.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use http::{Request, Response, response};
use qxdp_h3::{Identity, Limits, Server};
use tokio::runtime::Runtime;

/// How the stream ends once the body's bytes have been sent.
pub(crate) enum End {
    Finish,
    Reset,
    Stall,
}

pub(crate) type Reply = (response::Builder, Vec<u8>, End);

pub(crate) struct Mock {
    pub(crate) origin: String,
    _runtime: Runtime,
}

impl Mock {
    pub(crate) fn new(reply: impl Fn(&Request<()>) -> Reply + Send + Sync + 'static) -> Self {
        Self::closing_after(usize::MAX, reply)
    }

    /// Sends `GOAWAY` once a connection has had so many requests.
    pub(crate) fn closing_after(
        requests: usize,
        reply: impl Fn(&Request<()>) -> Reply + Send + Sync + 'static,
    ) -> Self {
        let runtime = tokio::runtime::Builder::new_multi_thread()
            .worker_threads(1)
            .enable_all()
            .build()
            .unwrap();
        let server =
            Server::new(qxdp_h3::Site::open(std::env::temp_dir()).unwrap(), Limits::default());
        let config = server
            .quic_config(&Identity::self_signed(["localhost"]).unwrap(), Default::default())
            .unwrap();
        let endpoint = runtime
            .block_on(async { quinn::Endpoint::server(config, "127.0.0.1:0".parse().unwrap()) })
            .unwrap();
        let origin = format!("https://{}", endpoint.local_addr().unwrap());
        let reply = Arc::new(reply);
        runtime.spawn(async move {
            while let Some(incoming) = endpoint.accept().await {
                tokio::spawn(answer(incoming, requests, reply.clone()));
            }
        });
        Self { origin, _runtime: runtime }
    }
}

pub(crate) fn status(code: u16) -> response::Builder {
    Response::builder().status(code)
}

async fn answer(
    incoming: quinn::Incoming,
    mut requests: usize,
    reply: Arc<impl Fn(&Request<()>) -> Reply>,
) -> anyhow::Result<()> {
    let quic = incoming.await?;
    let mut connection =
        h3::server::Connection::<_, Bytes>::new(h3_quinn::Connection::new(quic.clone())).await?;
    let mut stalled = Vec::new();
    while let Some(request) = connection.accept().await? {
        let (request, mut stream) = request.resolve_request().await?;
        let (head, body, end) = reply(&request);
        stream.send_response(head.body(())?).await?;
        // The client may have seen enough in the headers.
        _ = stream.send_data(body.into()).await;
        match end {
            End::Finish => _ = stream.finish().await,
            End::Reset => {
                tokio::time::sleep(Duration::from_millis(300)).await;
                stream.stop_stream(h3::error::Code::H3_INTERNAL_ERROR);
            }
            End::Stall => stalled.push(stream),
        }
        requests -= 1;
        if requests == 0 {
            // By then the client has sent its next request, which is never answered.
            tokio::time::sleep(Duration::from_millis(20)).await;
            connection.shutdown(1).await?;
            break;
        }
    }
    quic.closed().await;
    Ok(())
}

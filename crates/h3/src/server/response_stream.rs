//! The sending side of a request's stream, which a connection follows until it is acknowledged.
//!
//! quinn's way to follow a stream is `SendStream::stopped`. That allocates for each stream, and
//! does not wait for a reset to be acknowledged. So this module relies on two things that quinn
//! does and does not promise, and its tests fail if an update changes either:
//!
//! - A second `finish` fails only if the first one really finished the stream.
//! - `priority` fails once, and not before, the stream's end or its reset has been acknowledged.

use std::sync::Mutex;

use quinn::SendStream;

use crate::{lock, protocol::Code};

/// A response's stream. Dropping it resets the stream unless that has been finished, since quinn
/// would finish the stream and so make a cut response look whole.
pub(super) struct ResponseStream<'a> {
    /// `None` only during the drop.
    stream: Option<SendStream>,
    is_ended: bool,
    ended: &'a EndedStreams,
}

impl<'a> ResponseStream<'a> {
    /// The stream joins `ended` when this is dropped.
    pub(super) fn new(stream: SendStream, ended: &'a EndedStreams) -> Self {
        Self { stream: Some(stream), is_ended: false, ended }
    }

    pub(super) fn quic(&mut self) -> &mut SendStream {
        self.stream.as_mut().expect("the stream is taken only by the drop")
    }

    pub(super) fn finish(&mut self) {
        // If the client has stopped the stream, quinn does nothing and reports success each time.
        // Such a stream must be reset, or quinn would keep it for as long as the connection lasts.
        self.is_ended = self.quic().finish().is_ok() && self.quic().finish().is_err();
    }

    pub(super) fn reset(&mut self, code: Code) {
        _ = self.quic().reset(code.into());
        self.is_ended = true;
    }
}

impl Drop for ResponseStream<'_> {
    fn drop(&mut self) {
        if !self.is_ended {
            self.reset(Code::H3_REQUEST_CANCELLED);
        }
        if let Some(stream) = self.stream.take() {
            self.ended.push(stream);
        }
    }
}

/// A connection's streams that have been finished or reset, and may not be acknowledged yet.
///
/// Closing the connection would discard whatever they have yet to deliver.
#[derive(Default)]
pub(super) struct EndedStreams(Mutex<List>);

impl EndedStreams {
    pub(super) fn are_acknowledged(&self) -> bool {
        let mut list = lock(&self.0);
        list.remove_acknowledged();
        list.streams.is_empty()
    }

    /// Gives up the data that the client has yet to acknowledge.
    pub(super) fn reset(&self, code: Code) {
        for stream in &mut lock(&self.0).streams {
            _ = stream.reset(code.into());
        }
    }

    fn push(&self, stream: SendStream) {
        let mut list = lock(&self.0);
        // Pruning only when the list has doubled keeps the cost for each stream constant.
        if list.streams.len() >= 2 * list.len_when_pruned + 8 {
            list.remove_acknowledged();
        }
        list.streams.push(stream);
    }
}

#[derive(Default)]
struct List {
    streams: Vec<SendStream>,
    len_when_pruned: usize,
}

impl List {
    fn remove_acknowledged(&mut self) {
        // quinn knows a stream's priority until it forgets the stream.
        self.streams.retain(|stream| stream.priority().is_ok());
        self.len_when_pruned = self.streams.len();
    }
}

// Each test runs on one thread, so no packet moves between two of its awaits.
#[cfg(test)]
mod tests {
    use std::{sync::Arc, time::Duration};

    use quinn::{
        ClientConfig, Connection, Endpoint, ReadError, ReadToEndError, RecvStream, ServerConfig,
        crypto::rustls::{QuicClientConfig, QuicServerConfig},
    };
    use tokio::time::{sleep, timeout};

    use super::*;
    use crate::{
        ALPN, Identities, Identity, Trust,
        budget::{Account, Budget, Reservation},
    };

    /// A stream from a server to a client, on loopback.
    struct Pair {
        send: SendStream,
        recv: RecvStream,
        client: Connection,
        _server: Connection,
    }

    impl Pair {
        async fn new() -> Self {
            let identities = Identities::new(Identity::self_signed(["localhost"]).unwrap());
            let tls = identities.server_config(&[&rustls::version::TLS13], &[ALPN]).unwrap();
            let tls = QuicServerConfig::try_from(tls).unwrap();
            let config = ServerConfig::with_crypto(Arc::new(tls));
            let endpoint = Endpoint::server(config, "127.0.0.1:0".parse().unwrap()).unwrap();

            let tls = Trust::insecure().client_config().unwrap();
            let config = ClientConfig::new(Arc::new(QuicClientConfig::try_from(tls).unwrap()));
            let address = endpoint.local_addr().unwrap();
            let connecting = endpoint.connect_with(config, address, "localhost").unwrap();
            let server = endpoint.accept().await.unwrap().await.unwrap();
            let client = connecting.await.unwrap();

            let (mut request, recv) = client.open_bi().await.unwrap();
            request.write_all(b"request").await.unwrap();
            let (send, _) = server.accept_bi().await.unwrap();
            Self { send, recv, client, _server: server }
        }
    }

    /// A late acknowledgement makes the server send the frame again, so there may be several.
    fn has_heard_reset(client: &Connection) -> bool {
        client.stats().frame_rx.reset_stream > 0
    }

    async fn until_acknowledged(ended: &EndedStreams) {
        assert!(!ended.are_acknowledged(), "nothing has been sent yet");
        let wait = async {
            while !ended.are_acknowledged() {
                sleep(Duration::from_millis(1)).await;
            }
        };
        timeout(Duration::from_secs(10), wait).await.expect("quinn never forgot the stream");
    }

    #[tokio::test]
    async fn a_finished_stream_and_its_chunks_are_kept_until_the_client_has_them() {
        let mut pair = Pair::new().await;
        let account = Account::open(&Arc::new(Budget::new(1 << 20)));
        let reservation = Reservation::new(account.empty_charge());
        let ended = EndedStreams::default();
        let mut stream = ResponseStream::new(pair.send, &ended);
        stream.quic().write_chunk(reservation.chunk(b"response", None)).await.unwrap();
        stream.finish();
        drop(stream);
        assert_eq!(reservation.released_bytes(), 0);

        until_acknowledged(&ended).await;
        assert_eq!(reservation.released_bytes(), 8);
        pair.client.close(0u32.into(), b"");
        assert_eq!(pair.recv.read_to_end(100).await.unwrap(), b"response");
    }

    #[tokio::test]
    async fn an_unfinished_stream_is_reset_and_kept_until_the_client_knows() {
        let mut pair = Pair::new().await;
        let ended = EndedStreams::default();
        drop(ResponseStream::new(pair.send, &ended));

        until_acknowledged(&ended).await;
        assert!(has_heard_reset(&pair.client));
        let reset = ReadError::Reset(Code::H3_REQUEST_CANCELLED.into());
        assert_eq!(pair.recv.read_to_end(100).await, Err(ReadToEndError::Read(reset)));
    }

    #[tokio::test]
    async fn finishing_a_stream_that_the_client_has_stopped_resets_it() {
        let mut pair = Pair::new().await;
        pair.recv.stop(Code::H3_REQUEST_CANCELLED.into()).unwrap();
        assert!(pair.send.stopped().await.unwrap().is_some());
        let ended = EndedStreams::default();
        let mut stream = ResponseStream::new(pair.send, &ended);
        stream.finish();
        drop(stream);

        until_acknowledged(&ended).await;
        assert!(has_heard_reset(&pair.client));
    }
}

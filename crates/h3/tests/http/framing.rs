//! The client, against a server that writes a script's bytes whatever RFC 9114 says.

use std::{sync::Arc, time::Duration};

use quinn::ConnectionError;
use qxdp_h3::{Client, ClientError, Connection, Identity, Limits, Server, Site, Trust};
use tokio::time::{sleep, timeout};

use crate::{
    rig::{read, request},
    script::{data, field, frame, headers, priority_update},
};

/// Fields from QPACK's static table.
const OK: &[u8] = &[0xd9];
const EARLY_HINTS: &[u8] = &[0xd8];
const NO_CONTENT: &[u8] = &[0xff, 0x01];
const GET: &[u8] = &[0xd1];
const ACCEPT_RANGES: &[u8] = &[0xe0];

/// A connection, as the client and as the server hold it, and the server's control stream.
async fn connect() -> (Connection, quinn::Connection, quinn::SendStream) {
    let identity = Identity::self_signed(["127.0.0.1"]).unwrap();
    let loopback = "127.0.0.1:0".parse().unwrap();
    let config = Server::new(Site::open(std::env::temp_dir()).unwrap(), Limits::default())
        .quic_config(&identity, Default::default());
    let server = quinn::Endpoint::server(config.unwrap(), loopback).unwrap();
    let client = Client::new(
        quinn::Endpoint::client(loopback).unwrap(),
        &Trust::identity(&identity),
        Default::default(),
    )
    .unwrap();
    let (ours, theirs) =
        tokio::join!(client.connect("127.0.0.1", server.local_addr().unwrap().port()), async {
            server.accept().await.unwrap().await.unwrap()
        });
    let mut control = theirs.open_uni().await.unwrap();
    control.write_all(&[0, 4, 0]).await.unwrap();
    (ours.unwrap(), theirs, control)
}

async fn fetch(connection: &mut Connection) -> Result<Vec<u8>, ClientError> {
    let fetch = async { read(&mut connection.send(request("/").body(()).unwrap()).await?).await };
    timeout(Duration::from_secs(30), fetch).await.expect("the client hangs")
}

/// Plays a response in pieces of several sizes, and returns the client's outcome for each.
async fn play(frames: &[Vec<u8>]) -> Vec<Result<Vec<u8>, ClientError>> {
    let bytes = Arc::new(frames.concat());
    let mut outcomes = Vec::new();
    for pieces in [1, 7, 100] {
        let (mut client, server, _control) = connect().await;
        let bytes = bytes.clone();
        let held = server.clone();
        let piece = bytes.len().div_ceil(pieces).max(1);
        tokio::spawn(async move {
            let (mut send, _request) = server.accept_bi().await.ok()?;
            for piece in bytes.chunks(piece) {
                send.write_all(piece).await.ok()?;
                sleep(Duration::from_micros(1)).await;
            }
            send.finish().ok()
        });
        outcomes.push(fetch(&mut client).await);
        drop(held);
    }
    outcomes
}

#[tokio::test]
async fn every_legal_framing_gives_the_whole_body() {
    let ok = headers(&[OK]);
    let trailers = headers(&[&field("x-sum", "1")]);
    let grease = frame(0x21, b"grease");
    let with_length = |value| headers(&[OK, &field("content-length", value)]);
    for (what, frames, body) in [
        ("one frame", vec![ok.clone(), data(b"ab")], "ab"),
        ("no body", vec![ok.clone()], ""),
        ("only an empty frame", vec![with_length("0"), data(b"")], ""),
        (
            "empty frames",
            vec![ok.clone(), data(b""), data(b"a"), data(b""), data(b"b"), data(b"")],
            "ab",
        ),
        (
            "thousands of them",
            vec![ok.clone(), data(b"a"), data(b"").repeat(5000), data(b"b")],
            "ab",
        ),
        ("the shortest integers", vec![vec![1, 3, 0, 0, 0xd9, 0, 2], b"ab".into()], "ab"),
        (
            "the longest",
            vec![
                ok.clone(),
                [[0xc0, 0, 0, 0, 0, 0, 0, 0], [0xc0, 0, 0, 0, 0, 0, 0, 2]].concat(),
                b"ab".into(),
            ],
            "ab",
        ),
        (
            "unknown frames",
            vec![
                grease.clone(),
                ok.clone(),
                grease.clone(),
                data(b"a"),
                frame(0x21, b""),
                data(b"b"),
                grease.clone(),
            ],
            "ab",
        ),
        ("a long one", vec![ok.clone(), data(b"a"), frame(0x21, &[0; 300_000]), data(b"b")], "ab"),
        (
            "WebTransport's type",
            vec![ok.clone(), data(b"a"), vec![0x40, 0x41, 1, 9], data(b"b")],
            "ab",
        ),
        (
            "interim responses",
            vec![
                headers(&[EARLY_HINTS]),
                grease.clone(),
                headers(&[EARLY_HINTS]),
                ok.clone(),
                data(b"ab"),
            ],
            "ab",
        ),
        ("trailers", vec![with_length("2"), data(b"ab"), trailers.clone(), grease], "ab"),
        ("trailers and no body", vec![ok.clone(), trailers], ""),
        ("empty trailers", vec![ok, data(b"ab"), headers(&[])], "ab"),
        (
            "a literal status",
            vec![headers(&[&field(":status", "200"), ACCEPT_RANGES]), data(b"ab")],
            "ab",
        ),
        ("a repeated length", vec![with_length("2, 2"), data(b"ab")], "ab"),
    ] {
        for outcome in play(&frames).await {
            assert_eq!(outcome.as_deref().ok(), Some(body.as_bytes()), "{what}: {outcome:?}");
        }
    }
}

#[tokio::test]
async fn every_illegal_framing_is_an_error() {
    let ok = headers(&[OK]);
    let trailers = headers(&[&field("x-sum", "1")]);
    let with = |name, value| vec![headers(&[OK, &field(name, value)]), data(b"ab")];
    let after_data = |bytes: Vec<u8>| vec![ok.clone(), data(b"ab"), bytes];
    let cut = |mut frame: Vec<u8>, by: usize| {
        frame.truncate(frame.len() - by);
        frame
    };
    let mut cases = vec![
        ("nothing", vec![]),
        ("only an interim response", vec![headers(&[EARLY_HINTS])]),
        ("data first", vec![data(b"ab"), ok.clone()]),
        ("empty data first", vec![data(b""), ok.clone()]),
        ("data after an interim response", vec![headers(&[EARLY_HINTS]), data(b"ab"), ok.clone()]),
        ("an end inside the headers", vec![cut(ok.clone(), 1)]),
        ("an end inside data", after_data(cut(data(b"cd"), 1))),
        ("an end before data", after_data(cut(data(b"cd"), 2))),
        ("an end inside a length", after_data(cut(data(b""), 1))),
        ("an end after a type", after_data(vec![0])),
        ("an end inside a type", after_data(vec![0x40])),
        ("an end inside an unknown frame", after_data(cut(frame(0x21, b"cd"), 1))),
        ("an end inside the trailers", after_data(cut(trailers.clone(), 1))),
        ("data after the trailers", after_data([trailers.clone(), data(b"cd")].concat())),
        ("empty data after them", after_data([trailers.clone(), data(b"")].concat())),
        ("two trailers", after_data(trailers.repeat(2))),
        ("a second response", after_data(ok.clone())),
        ("capitals in the trailers", after_data(headers(&[&field("X-Sum", "1")]))),
        ("a push promise", after_data(frame(5, &[0, 0, 0, 0xd1]))),
        ("a priority update", after_data(priority_update(0, "u=1"))),
        ("no status", vec![headers(&[ACCEPT_RANGES]), data(b"ab")]),
        ("two statuses", vec![headers(&[OK, OK]), data(b"ab")]),
        ("a late status", vec![headers(&[ACCEPT_RANGES, OK]), data(b"ab")]),
        ("a request's pseudo-header", vec![headers(&[OK, GET]), data(b"ab")]),
        ("an unknown pseudo-header", with(":x", "1")),
        ("a status that is no number", vec![headers(&[&field(":status", "2xx")]), data(b"ab")]),
        ("101", vec![headers(&[&field(":status", "101")]), ok.clone(), data(b"ab")]),
        ("a body after 204", vec![headers(&[NO_CONTENT]), data(b"ab")]),
        ("capitals", with("X-Sum", "1")),
        ("a line break in a value", with("x", "a\nb")),
        ("chunked", with("transfer-encoding", "chunked")),
        ("a connection header", with("connection", "close")),
        ("too little", with("content-length", "3")),
        ("too much", with("content-length", "1")),
        ("two lengths", with("content-length", "2, 3")),
        ("a length that is no number", with("content-length", "+2")),
        ("the dynamic table", vec![frame(1, &[1, 0, 0x80]), data(b"ab")]),
        ("endless headers", vec![vec![1, 0xbf, 0xff, 0xff, 0xff]]),
    ];
    // The control stream's frames, and HTTP/2's.
    cases.extend(
        [2, 3, 4, 6, 7, 8, 9, 0x0d]
            .map(|kind| ("a frame of another stream", after_data(frame(kind, &[0])))),
    );
    for (what, frames) in cases {
        for outcome in play(&frames).await {
            assert!(
                matches!(outcome, Err(ClientError::Protocol(_) | ClientError::ShortBody(_))),
                "{what}: {outcome:?}"
            );
        }
    }
}

#[tokio::test]
async fn a_slow_reader_of_small_frames_holds_the_server_to_its_window() {
    let (mut client, server, _control) = connect().await;
    let flood = tokio::spawn(async move {
        let (mut send, _request) = server.accept_bi().await.unwrap();
        send.write_all(&headers(&[OK])).await.unwrap();
        let frames = data(b"x").repeat(10_000);
        while send.write_all(&frames).await.is_ok() {}
    });
    let mut response = client.send(request("/").body(()).unwrap()).await.unwrap();
    for _ in 0..100 {
        for _ in 0..100 {
            assert_eq!(response.chunk().await.unwrap().unwrap(), "x");
        }
        sleep(Duration::from_millis(5)).await;
    }
    // quinn's default window is 1.25 MB.
    assert!(client.quic().stats().udp_rx.bytes < 2 << 20, "{:?}", client.quic().stats().udp_rx);
    flood.abort();
}

#[tokio::test]
async fn a_request_that_the_server_will_not_process_is_told_apart() {
    for (goaway, reset, rejected) in
        [(Some(0), None, true), (None, Some(0x10b_u32), true), (Some(4), Some(0x102), false)]
    {
        let (mut client, server, mut control) = connect().await;
        let script = async {
            let mut streams = server.accept_bi().await.unwrap();
            if let Some(id) = goaway {
                control.write_all(&frame(7, &[id])).await.unwrap();
                sleep(Duration::from_millis(50)).await;
            }
            reset.inspect(|&code| streams.0.reset(code.into()).unwrap());
            streams
        };
        let (outcome, _streams) = tokio::join!(fetch(&mut client), script);
        assert!(
            outcome.is_err() && matches!(outcome, Err(ClientError::Rejected)) == rejected,
            "{outcome:?}"
        );
        assert_eq!(client.is_open(), goaway.is_none());
    }
}

#[tokio::test]
async fn a_server_that_misuses_a_control_stream_is_told_why() {
    for (frames, expected) in [
        (Some(priority_update(0, "u=1")), 0x105_u32),
        (Some(frame(0x0d, &[0])), 0x105),
        (Some(frame(7, &[1])), 0x108),
        (None, 0x104),
    ] {
        let (_client, server, mut control) = connect().await;
        match frames {
            Some(frames) => control.write_all(&frames).await.unwrap(),
            None => server.accept_uni().await.unwrap().stop(0x100_u32.into()).unwrap(),
        }
        let reason = timeout(Duration::from_secs(30), server.closed()).await.unwrap();
        let ConnectionError::ApplicationClosed(close) = reason else {
            panic!("{reason}");
        };
        assert_eq!(close.error_code, expected.into());
    }
}

#[tokio::test]
async fn dropping_a_response_cancels_its_request() {
    let (mut client, server, _control) = connect().await;
    let script = async {
        let (mut send, _request) = server.accept_bi().await.unwrap();
        send.write_all(&headers(&[OK])).await.unwrap();
        send.stopped().await
    };
    let abandon = async { drop(client.send(request("/").body(()).unwrap()).await.unwrap()) };
    let (stopped, ()) = tokio::join!(script, abandon);
    assert_eq!(stopped, Ok(Some(0x10c_u32.into())));
}

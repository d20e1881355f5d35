//! The server, against another implementation and against clients that write a script's bytes.

use std::{sync::mpsc, time::Duration};

use bytes::Buf;
use http::{HeaderValue, Version};
use quinn::{ConnectionError, ReadError, ReadToEndError};
use tokio::time::{sleep, timeout};

use crate::{
    rig::{Rig, request},
    script::{data, field, frame, headers},
};

const LONG: Duration = Duration::from_secs(30);
/// Fields from QPACK's static table.
const GET: &[u8] = &[0xd1];
const CONNECT: &[u8] = &[0xcf];
const HTTPS: &[u8] = &[0xd7];
const OK: &[u8] = &[0xd9];

#[derive(Debug, PartialEq)]
enum Outcome {
    Status(u16),
    Reset(u64),
    Closed(u64),
}
use Outcome::*;

fn closed(error: ConnectionError) -> Outcome {
    match error {
        ConnectionError::ApplicationClosed(close) => Closed(close.error_code.into()),
        other => panic!("{other}"),
    }
}

/// Sends a request's bytes in so many pieces.
async fn play(rig: &Rig, bytes: &[u8], pieces: usize) -> Outcome {
    let connection = rig.connect_bare().await;
    let (mut send, mut recv) = connection.open_bi().await.unwrap();
    for piece in bytes.chunks(bytes.len().div_ceil(pieces).max(1)) {
        sleep(Duration::from_micros(1)).await;
        _ = send.write_all(piece).await;
    }
    _ = send.finish();
    match timeout(LONG, recv.read_to_end(1000)).await.unwrap() {
        // The frame's header and the section's prefix come first.
        Ok(response) => Status(match response[7..] {
            [0xd9, ..] => 200,
            [0xff, 4] => 400,
            [0x5f, 0x09, 3, ..] => str::from_utf8(&response[10..13]).unwrap().parse().unwrap(),
            _ => panic!("{response:?}"),
        }),
        Err(ReadToEndError::Read(ReadError::Reset(code))) => Reset(code.into()),
        Err(_) => closed(connection.closed().await),
    }
}

#[tokio::test]
async fn each_request_gets_what_rfc_9114_says() {
    let rig = Rig::new();
    let host = &field(":authority", "a.test");
    let path = &field(":path", "/synthetic/1");
    let with = |name, value| headers(&[GET, HTTPS, host, path, &field(name, value)]);
    let good = headers(&[GET, HTTPS, host, path]);
    let grease = frame(0x21, b"grease");
    let mut cases = vec![
        ("plain", good.clone(), Status(200)),
        (
            "grease, a body and trailers",
            [&grease[..], &good, &data(b"a"), &grease, &headers(&[])].concat(),
            Status(200),
        ),
        ("a host alone", headers(&[GET, HTTPS, path, &field("host", "a.test")]), Status(200)),
        ("the same host twice", with("host", "a.test"), Status(200)),
        ("te: trailers", with("te", "trailers"), Status(200)),
        ("a tunnel", headers(&[CONNECT, host]), Status(405)),
        ("two hosts", with("host", "b.test"), Status(400)),
        ("no host", headers(&[GET, HTTPS, path]), Status(400)),
        ("no method", headers(&[HTTPS, host, path]), Status(400)),
        ("no scheme", headers(&[GET, host, path]), Status(400)),
        ("no path", headers(&[GET, HTTPS, host]), Status(400)),
        ("an empty path", headers(&[GET, HTTPS, host, &field(":path", "")]), Status(400)),
        ("two paths", headers(&[GET, HTTPS, host, path, path]), Status(400)),
        ("a late path", headers(&[GET, HTTPS, host, &field("a", "b"), path]), Status(400)),
        ("a status", headers(&[GET, HTTPS, host, path, OK]), Status(400)),
        ("an unknown pseudo-header", with(":protocol", "websocket"), Status(400)),
        ("capitals", with("Accept", "*"), Status(400)),
        ("no name", with("", "a"), Status(400)),
        ("a line break", with("a", "b\r\nc: d"), Status(400)),
        ("a connection header", with("connection", "close"), Status(400)),
        ("te: gzip", with("te", "gzip"), Status(400)),
        ("nothing", vec![], Reset(0x10d)),
        ("only grease", grease, Reset(0x10d)),
        ("data first", [data(b"a"), good.clone()].concat(), Closed(0x105)),
        ("an end inside the headers", good[..9].into(), Closed(0x106)),
        ("the dynamic table", frame(1, &[1, 0, 0x80]), Closed(0x200)),
    ];
    cases.extend(
        [2, 3, 4, 5, 6, 7, 8, 9, 0x0d]
            .map(|kind| ("another stream's frame", frame(kind, &[0]), Closed(0x105))),
    );
    for (what, bytes, expected) in cases {
        for pieces in [1, 100] {
            assert_eq!(play(&rig, &bytes, pieces).await, expected, "{what} in {pieces}");
        }
    }
}

#[tokio::test]
async fn each_unidirectional_stream_gets_what_rfc_9114_says() {
    let rig = Rig::new();
    let control = |frames: &[Vec<u8>]| [&[0][..], &frame(4, &[0x21, 7]), &frames.concat()].concat();
    let harmless =
        control(&[frame(0x21, b"grease"), frame(0x0d, &[9]), frame(7, &[3]), frame(7, &[1])]);
    for (what, streams, ends, expected) in [
        ("the usual ones", vec![harmless, vec![2, 0x20], vec![3, 0x44]], false, None),
        ("unknown and empty ones", vec![vec![0x21, 1], vec![0x40], vec![]], true, None),
        ("two control streams", vec![control(&[]), control(&[])], false, Some(0x103)),
        ("two encoders", vec![vec![2], vec![2]], false, Some(0x103)),
        ("a push", vec![vec![1, 0]], false, Some(0x103)),
        ("a closed control stream", vec![control(&[])], true, Some(0x104)),
        ("a closed decoder", vec![vec![3]], true, Some(0x104)),
        ("data", vec![control(&[data(b"a")])], false, Some(0x105)),
        ("settings twice", vec![control(&[frame(4, &[])])], false, Some(0x105)),
        ("half a setting", vec![vec![0, 4, 1, 6]], false, Some(0x106)),
        ("a long GOAWAY", vec![control(&[frame(7, &[0, 0])])], false, Some(0x106)),
        ("endless settings", vec![vec![0, 4, 0xbf, 0xff, 0xff, 0xff]], false, Some(0x107)),
        ("a growing GOAWAY", vec![control(&[frame(7, &[0]), frame(7, &[4])])], false, Some(0x108)),
        ("a cancelled push", vec![control(&[frame(3, &[0])])], false, Some(0x108)),
        ("a setting of HTTP/2", vec![vec![0, 4, 2, 2, 0]], false, Some(0x109)),
        ("no settings", vec![vec![0, 7, 1, 0]], false, Some(0x10a)),
        ("a dynamic table", vec![vec![2, 0x21]], false, Some(0x201)),
    ] {
        let connection = rig.connect_bare().await;
        let mut open = Vec::new();
        for bytes in streams {
            let mut stream = connection.open_uni().await.unwrap();
            stream.write_all(&bytes).await.unwrap();
            open.extend((!ends).then_some(stream));
        }
        let patience = if expected.is_some() { LONG } else { Duration::from_millis(200) };
        let outcome = timeout(patience, connection.closed()).await.ok().map(closed);
        assert_eq!(outcome, expected.map(Closed), "{what}");
    }
}

/// The h3 crate sends grease, and every string in the Huffman code.
#[tokio::test]
async fn the_h3_crate_and_the_server_read_each_other() {
    let rig = Rig::new();
    let (log, logged) = mpsc::channel();
    _ = rig.server.clone().access_log(move |access| _ = log.send(access.request.clone()));
    let transport = h3_quinn::Connection::new(rig.connect_bare().await);
    let (mut driver, mut sender) = h3::client::new(transport).await.unwrap();
    tokio::spawn(async move { driver.wait_idle().await });

    let mut random = fastrand::Rng::with_seed(9204);
    for round in 0..50 {
        let len = random.usize(..400);
        let value = std::iter::repeat_with(|| random.u8(..));
        let value: Vec<_> =
            value.filter(|&byte| byte == b'\t' || byte >= b' ' && byte != 0x7f).take(len).collect();
        let sent = request(&format!("/synthetic/{round}"))
            .header("x-random", HeaderValue::from_bytes(&value).unwrap())
            .header("accept", "*/*")
            .header("x-frame-options", "sameorigin")
            .header("user-agent", round)
            .body(())
            .unwrap();
        let mut stream = sender.send_request(sent.clone()).await.unwrap();
        stream.finish().await.unwrap();
        let response = stream.recv_response().await.unwrap();
        assert_eq!(response.headers()["content-length"], round.to_string());
        assert_eq!(response.headers()["content-type"], "application/octet-stream");
        let mut received = 0;
        while let Some(chunk) = stream.recv_data().await.unwrap() {
            received += chunk.remaining();
        }
        assert_eq!(received, round);

        // The log hears of it once the client's acknowledgement has come.
        let seen = loop {
            match logged.try_recv() {
                Ok(seen) => break seen,
                Err(_) => sleep(Duration::from_millis(1)).await,
            }
        };
        assert_eq!((seen.uri(), seen.headers()), (sent.uri(), sent.headers()));
        assert_eq!(seen.version(), Version::HTTP_3);
    }
}

//! The server, against another implementation and against clients that write a script's bytes.

use std::{sync::mpsc, time::Duration};

use bytes::Buf;
use http::{HeaderValue, Version};
use quinn::{ConnectionError, ReadError, ReadToEndError, TransportConfig};
use qxdp_lab::Relay;
use tokio::time::{sleep, timeout};

use crate::{
    peer::Peer,
    rig::{Rig, request, until},
    script::{data, field, frame, get, headers, priority_update},
};

const LONG: Duration = Duration::from_secs(30);
/// Fields from QPACK's static table.
const GET: &[u8] = &[0xd1];
const CONNECT: &[u8] = &[0xcf];
const HTTPS: &[u8] = &[0xd7];
const OK: &[u8] = &[0xd9];
const OPTIONS: &[u8] = &[0xd3];
const MALFORMED: Outcome = Reset(0x10e);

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
            [0xff, 4, ..] => 400,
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
        ("two hosts", with("host", "b.test"), MALFORMED),
        ("no host", headers(&[GET, HTTPS, path]), MALFORMED),
        ("no method", headers(&[HTTPS, host, path]), MALFORMED),
        ("no scheme", headers(&[GET, host, path]), MALFORMED),
        ("no path", headers(&[GET, HTTPS, host]), MALFORMED),
        ("an empty path", headers(&[GET, HTTPS, host, &field(":path", "")]), MALFORMED),
        ("two paths", headers(&[GET, HTTPS, host, path, path]), MALFORMED),
        ("a late path", headers(&[GET, HTTPS, host, &field("a", "b"), path]), MALFORMED),
        ("a status", headers(&[GET, HTTPS, host, path, OK]), MALFORMED),
        ("an unknown pseudo-header", with(":protocol", "websocket"), MALFORMED),
        ("capitals", with("Accept", "*"), MALFORMED),
        ("no name", with("", "a"), MALFORMED),
        ("a line break", with("a", "b\r\nc: d"), MALFORMED),
        ("a connection header", with("connection", "close"), Status(400)),
        ("te: gzip", with("te", "gzip"), Status(400)),
        ("a path without a slash", get("a", &[]), Status(400)),
        ("only a query", get("?a", &[]), Status(400)),
        ("a fragment", get("/synthetic/1#a", &[]), Status(400)),
        ("a star", get("*", &[]), Status(400)),
        ("options for a star", headers(&[OPTIONS, HTTPS, host, &field(":path", "*")]), Status(405)),
        ("two methods", headers(&[GET, HTTPS, host, path, GET]), MALFORMED),
        ("a tunnel with a path", headers(&[CONNECT, HTTPS, host, path]), MALFORMED),
        ("userinfo", headers(&[GET, HTTPS, &field(":authority", "u@a.test"), path]), MALFORMED),
        ("userinfo in host", headers(&[GET, HTTPS, path, &field("host", "u@a.test")]), MALFORMED),
        ("an empty host", headers(&[GET, HTTPS, &field(":authority", ""), path]), MALFORMED),
        ("a second host", get("/", &[("host", "a.test"), ("host", "b.test")]), MALFORMED),
        ("a right length", [with("content-length", "2"), data(b"ab")].concat(), Status(200)),
        ("a short body", [with("content-length", "3"), data(b"ab")].concat(), MALFORMED),
        ("a long body", [with("content-length", "0"), data(b"ab")].concat(), MALFORMED),
        ("a missing body", with("content-length", "1"), MALFORMED),
        ("a length that is no number", with("content-length", "x"), MALFORMED),
        ("a priority that is no dictionary", with("priority", "U=="), Status(200)),
        ("an index past the static table", headers(&[GET, &[0xff, 0x24]]), Closed(0x200)),
        ("a priority update", priority_update(0, "u=1"), Closed(0x105)),
        ("long settings", vec![4, 0xbf, 0xff, 0xff, 0xff], Closed(0x105)),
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
    let harmless = control(&[
        frame(0x21, b"grease"),
        frame(0x0d, &[9]),
        frame(0x0d, &[9]),
        priority_update(396, "u=9, x=(1 2), i"),
        priority_update(0, ""),
        frame(7, &[3]),
        frame(7, &[1]),
    ]);
    let cancellations = vec![3, 0x44, 0x7f, 0x81, 0x00, 0x48];
    let update = |stream, priority| vec![control(&[priority_update(stream, priority)])];
    let raw = |bytes: &[u8]| vec![control(&[bytes.into()])];
    for (what, streams, ends, expected) in [
        ("the usual ones", vec![harmless, vec![2, 0x20], cancellations], false, None),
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
        ("a repeated setting", vec![vec![0, 4, 4, 6, 9, 6, 9]], false, Some(0x109)),
        ("data before the settings", vec![vec![0, 0, 0]], false, Some(0x10a)),
        ("headers", vec![control(&[headers(&[])])], false, Some(0x105)),
        ("endless headers", raw(&[1, 0xbf, 0xff, 0xff, 0xff]), false, Some(0x105)),
        ("an endless GOAWAY", raw(&[7, 0xbf, 0xff, 0xff, 0xff]), false, Some(0x106)),
        ("a falling MAX_PUSH_ID", raw(&[0x0d, 1, 9, 0x0d, 1, 8]), false, Some(0x108)),
        ("a priority for no request", update(2, "u=1"), false, Some(0x108)),
        ("a priority past the stream limit", update(400, "u=1"), false, Some(0x108)),
        ("a priority that is no dictionary", update(0, "U=="), false, Some(0x101)),
        ("a priority for a push", raw(&[0x80, 0x0f, 0x07, 0x01, 1, 0]), false, Some(0x108)),
        ("an empty priority update", raw(&[0x80, 0x0f, 0x07, 0x00, 0]), false, Some(0x106)),
        ("a dynamic table", vec![vec![2, 0x21]], false, Some(0x201)),
        ("a huge one", vec![vec![2, 0x3f, 0xff, 0xff, 0xff, 0x7f]], false, Some(0x201)),
        ("an increment of 0", vec![vec![3, 0x00]], false, Some(0x202)),
        ("an increment", vec![vec![3, 0x44, 0x01]], false, Some(0x202)),
        ("an acknowledged section", vec![vec![3, 0x80]], false, Some(0x202)),
        ("an endless integer", vec![[&[3, 0x7f][..], &[0xff; 20]].concat()], false, Some(0x202)),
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

#[tokio::test]
async fn stopping_the_control_stream_closes_the_connection() {
    let rig = Rig::new();
    let connection = rig.connect_bare().await;
    connection.accept_uni().await.unwrap().stop(0x100_u32.into()).unwrap();
    assert_eq!(closed(timeout(LONG, connection.closed()).await.unwrap()), Closed(0x104));
}

#[tokio::test]
async fn a_refusal_has_a_date_and_is_logged() {
    let rig = Rig::with(false, |limits| limits.header_bytes = 1024);
    let (log, logged) = mpsc::channel();
    _ = rig.server.clone().access_log(move |access| _ = log.send(access.to_string()));
    // The delay keeps a reset from overtaking the reader of the response before it.
    let relay = Relay::start(rig.address, Duration::from_millis(20), 1e9).unwrap();
    let connection = rig.connect_bare_to(relay.address, TransportConfig::default()).await;
    for (head, expected) in [
        (get("/a", &[("connection", "close")]), r#""GET /a HTTP/3.0" 400 0 "#),
        (get("/b", &[("Capital", "1")]), r#""GET /b HTTP/3.0" 400 0 "#),
        (get("/c", &[("content-length", "1")]), r#""GET /c HTTP/3.0" 400 0 "#),
        (get("/d", &[("x", &"y".repeat(1100))]), r#""GET /d HTTP/3.0" 431 0 "#),
        (get("/e", &[("x", &"y".repeat(9000))]), r#""- - HTTP/3.0" 431 0 "#),
    ] {
        let (mut send, mut recv) = connection.open_bi().await.unwrap();
        send.write_all(&head).await.unwrap();
        drop(send);
        let response = recv.read_chunk(1000, true).await.unwrap().unwrap().bytes;
        // The date is the static table's name number 6, with a value of 29 bytes.
        let is_date = |field: &[u8]| field.starts_with(&[0x56, 29]) && field.ends_with(b" GMT");
        assert!(response.windows(31).any(is_date), "{response:?}");
        let line = timeout(LONG, receive(&logged)).await.unwrap();
        assert!(line.contains(expected), "{line}");
    }
}

#[tokio::test]
async fn a_response_is_reset_with_the_code_for_what_its_request_did() {
    let rig = Rig::new();
    let peer = Peer::connect(&rig, rig.address, TransportConfig::default()).await;
    let start = async || {
        let (mut send, mut recv) = peer.quic.open_bi().await.unwrap();
        send.write_all(&get("/synthetic/1G", &[])).await.unwrap();
        recv.read_chunk(1, true).await.unwrap();
        (send, recv)
    };
    let (mut send, mut recv) = start().await;
    send.reset(0x10c_u32.into()).unwrap();
    assert_eq!(timeout(LONG, recv.received_reset()).await.unwrap(), Ok(Some(0x10c_u32.into())));

    let (mut send, mut recv) = start().await;
    send.write_all(&headers(&[GET])).await.unwrap();
    assert_eq!(timeout(LONG, recv.received_reset()).await.unwrap(), Ok(Some(0x10e_u32.into())));
    until("all is given back", || rig.server.stats().response_memory == 0).await;
}

async fn receive<T>(receiver: &mpsc::Receiver<T>) -> T {
    loop {
        match receiver.try_recv() {
            Ok(item) => return item,
            Err(_) => sleep(Duration::from_millis(1)).await,
        }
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
        let seen = receive(&logged).await;
        assert_eq!((seen.uri(), seen.headers()), (sent.uri(), sent.headers()));
        assert_eq!(seen.version(), Version::HTTP_3);
    }
}

//! Several ranges in one request.

use std::{fs, ops::Range};

use qxdp_lab::random_bytes;

use crate::{
    rig::{Answer, Rig},
    siblings::compress,
};

async fn ask(rig: &Rig, path: &str, ranges: &str) -> Answer {
    rig.ask("GET", path, &[("range", &format!("bytes={ranges}")), ("accept-encoding", "gzip")])
        .await
}

#[track_caller]
fn assert_parts(answer: &Answer, media_type: &str, contents: &[u8], ranges: &[Range<usize>]) {
    assert_eq!((answer.status, answer.header("content-range")), (206, ""));
    assert_eq!(answer.header("content-encoding"), "");
    let boundary = answer.header("content-type").strip_prefix("multipart/byteranges; boundary=");
    let boundary = boundary.unwrap();
    let mut expected = Vec::new();
    for range in ranges {
        let described = format!("bytes {}-{}/{}", range.start, range.end - 1, contents.len());
        let head = format!("Content-Type: {media_type}\r\nContent-Range: {described}");
        expected.extend(format!("\r\n--{boundary}\r\n{head}\r\n\r\n").bytes());
        expected.extend(&contents[range.clone()]);
    }
    expected.extend(format!("\r\n--{boundary}--\r\n").bytes());
    assert!(answer.body == expected, "{ranges:?}");
}

#[tokio::test]
async fn several_ranges_come_as_parts_in_the_order_asked() {
    let rig = Rig::with_site(|site, _| site.precompressed(true), |_| {});
    let large = random_bytes(1 << 20, 1);
    fs::write(rig.path("large.pdf"), &large).unwrap();
    fs::write(rig.path("small.pdf"), "0123456789").unwrap();
    fs::write(rig.path("small.pdf.gz"), compress("gz", "0123456789")).unwrap();
    assert_eq!(rig.get("/small.pdf").await.status, 200);

    let answer = ask(&rig, "/small.pdf", "7-, 0-1,,50-60,3-3").await;
    assert_parts(&answer, "application/pdf", b"0123456789", &[7..10, 0..2, 3..4]);
    let answer = ask(&rig, "/large.pdf", "5-200000,-100000,300000-300000").await;
    let ranges = [5..200_001, large.len() - 100_000..large.len(), 300_000..300_001];
    assert_parts(&answer, "application/pdf", &large, &ranges);
    let pattern: Vec<_> = (0..1024).map(|n| (n % 251) as u8).collect();
    let answer = ask(&rig, "/synthetic/1K", "0-9,500-").await;
    assert_parts(&answer, "application/octet-stream", &pattern, &[0..10, 500..1024]);
}

#[tokio::test]
async fn ranges_that_are_too_many_or_would_multiply_the_file_get_it_once() {
    let rig = Rig::new();
    let contents = random_bytes(1000, 1);
    fs::write(rig.path("file"), &contents).unwrap();
    let list = |count| (0..count).map(|n| format!("{0}-{0},", 2 * n)).collect::<String>();

    let ranges: Vec<_> = (0..200).map(|n| 2 * n..2 * n + 1).collect();
    let answer = ask(&rig, "/file", &list(200)).await;
    assert_parts(&answer, "application/octet-stream", &contents, &ranges);
    for ranges in [&list(201), "0-,0-", "0-1,x"] {
        let answer = ask(&rig, "/file", ranges).await;
        assert!(answer.status == 200 && answer.body == contents, "{ranges}");
    }
    assert_eq!(ask(&rig, "/file", "2-3,5000-").await.header("content-range"), "bytes 2-3/1000");
    assert_eq!(ask(&rig, "/file", "1000-,5000-").await.status, 416);
}

//! Compressed siblings, which are sent only if they hold their file.

use std::{
    fs::{self, File},
    io::Write,
    os::unix::fs::symlink,
    path::Path,
    time::{Duration, UNIX_EPOCH},
};

use flate2::{Compression, write::GzEncoder};
use ruzstd::encoding::{CompressionLevel, compress_to_vec};
use tokio::time::{sleep, timeout};

use crate::rig::{Answer, Rig};

const CODINGS: [(&str, &str); 3] = [("gzip", "gz"), ("zstd", "zst"), ("br", "br")];
/// The date of every file here.
const DATE: &str = "Sun, 09 Sep 2001 01:46:40 GMT";

pub(crate) fn compress(extension: &str, text: &str) -> Vec<u8> {
    match extension {
        "gz" => {
            let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
            encoder.write_all(text.as_bytes()).unwrap();
            encoder.finish().unwrap()
        }
        "zst" => compress_to_vec(text.as_bytes(), CompressionLevel::Fastest),
        // This is one uncompressed meta-block and an empty last one (RFC 7932, section 9.2).
        _ => {
            let header = ((text.len() as u32 - 1) << 4) | (1 << 20);
            [&header.to_le_bytes()[..3], text.as_bytes(), &[3]].concat()
        }
    }
}

fn write(path: impl AsRef<Path>, contents: impl AsRef<[u8]>) {
    fs::write(&path, contents).unwrap();
    let date = UNIX_EPOCH + Duration::from_secs(1_000_000_000);
    File::open(path).unwrap().set_modified(date).unwrap();
}

/// Asks until a sibling comes, since a machine that stalls during the check gets the plain file.
pub(crate) async fn get_encoded(rig: &Rig, path: &str, accepted: &str, coding: &str) -> Answer {
    let ask = async {
        loop {
            let answer = rig.ask("GET", path, &[("accept-encoding", accepted)]).await;
            if answer.header("content-encoding") == coding {
                return answer;
            }
        }
    };
    timeout(Duration::from_secs(30), ask).await.expect("the sibling never came")
}

#[tokio::test]
async fn a_sibling_of_other_contents_is_not_sent_whatever_the_dates_say() {
    type Change = fn(&Path, &Path);
    let changes: [(&str, Change, &str); 5] = [
        ("replaced under its date", |file, _| write(file, "two"), "two"),
        ("made longer", |file, _| write(file, "one more"), "one more"),
        ("made shorter", |file, _| write(file, "on"), "on"),
        (
            "its link turned back",
            |file, _| {
                fs::remove_file(file).unwrap();
                symlink("older", file).unwrap();
            },
            "old",
        ),
        (
            "its sibling cut",
            |_, sibling| write(sibling, fs::read(sibling).unwrap().split_last().unwrap().1),
            "one",
        ),
    ];
    let rig = Rig::with_site(|site, _| site.precompressed(true), |_| {});
    write(rig.path("older"), "old");
    for (index, (story, change, expected)) in changes.into_iter().enumerate() {
        let paths = |extension| {
            let name = format!("{index}-{extension}");
            (format!("/{name}"), rig.path(&name), rig.path(format!("{name}.{extension}")))
        };
        for (_, extension) in CODINGS {
            let (_, file, sibling) = paths(extension);
            write(file, "one");
            write(sibling, compress(extension, "one"));
        }
        // Only what is known of a settled file is remembered.
        sleep(Duration::from_millis(150)).await;
        for (coding, extension) in CODINGS {
            let (url, file, sibling) = paths(extension);
            let before = get_encoded(&rig, &url, coding, coding).await;
            assert_eq!(before.body, compress(extension, "one"));
            change(&file, &sibling);
            let after = rig.ask("GET", &url, &[("accept-encoding", coding)]).await;
            assert_eq!(after.body, expected.as_bytes(), "{coding}, {story}");
        }
    }
}

#[tokio::test]
async fn a_sibling_is_sent_with_validators_and_ranges_of_its_own() {
    let rig = Rig::with_site(
        |site, _| site.precompressed(true).header("vary", "origin").unwrap(),
        |_| {},
    );
    write(rig.path("a.js"), "plain");
    write(rig.path("a.js.gz"), compress("gz", "plain"));
    write(rig.path("a.js.zst"), compress("zst", "plain"));
    write(rig.path("a.js.br"), compress("br", "stale"));
    write(rig.path("orphan.gz"), compress("gz", "orphan"));
    sleep(Duration::from_millis(150)).await;

    let mut tags = Vec::new();
    for (accepted, coding, body) in [
        ("br", "", b"plain".into()),
        ("br, gzip", "gzip", compress("gz", "plain")),
        ("gzip, zstd", "zstd", compress("zst", "plain")),
    ] {
        let ask = async |more: &[(&str, &str)]| {
            let answer =
                rig.ask("GET", "/a.js", &[&[("accept-encoding", accepted)], more].concat()).await;
            assert_eq!(
                answer.headers.get_all("vary").iter().collect::<Vec<_>>(),
                ["accept-encoding", "origin"]
            );
            answer
        };
        get_encoded(&rig, "/a.js", accepted, coding).await;
        let whole = ask(&[]).await;
        assert_eq!((whole.header("content-encoding"), &whole.body), (coding, &body));
        assert!(whole.header("content-type").contains("javascript"));
        let tag = whole.header("etag");
        let range = ("range", "bytes=1-");
        let part = ask(&[range, ("if-range", tag)]).await;
        assert_eq!(
            (part.status, part.header("content-encoding"), &part.body[..]),
            (206, coding, &body[1..])
        );
        assert_eq!(ask(&[("if-none-match", tag)]).await.status, 304);
        let beyond = ask(&[("range", "bytes=99-")]).await;
        assert_eq!(
            (beyond.header("content-range"), beyond.header("content-encoding")),
            (&*format!("bytes */{}", body.len()), "")
        );
        for other in tags.iter().map(String::as_str).chain([DATE]) {
            assert_eq!(
                ask(&[range, ("if-range", other)]).await.status,
                200,
                "{other} is not {accepted}'s"
            );
        }
        tags.push(tag.to_owned());
    }
    assert_eq!(rig.ask("GET", "/orphan", &[("accept-encoding", "gzip")]).await.status, 404);
    assert_eq!(
        rig.ask("GET", "/a.js.gz", &[("accept-encoding", "gzip")]).await.header("content-encoding"),
        ""
    );
}

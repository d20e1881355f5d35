//! A file that is hot is still as fresh as the file system.

use std::{
    fs::{self, File},
    os::unix::fs::{FileExt, symlink},
    path::Path,
    time::{Duration, UNIX_EPOCH},
};

use quinn::{RecvStream, TransportConfig};
use tokio::{task::JoinSet, time::sleep};

use crate::{
    peer::Peer,
    rig::Rig,
    script::get,
    siblings::{compress, get_encoded},
};

/// Every version has the same date and the same size, so that neither betrays a change.
fn write(path: impl AsRef<Path>, contents: impl AsRef<[u8]>) {
    let file = File::options().write(true).create(true).truncate(false).open(path).unwrap();
    file.write_all_at(contents.as_ref(), 0).unwrap();
    file.set_modified(UNIX_EPOCH + Duration::from_secs(1_000_000_000)).unwrap();
}

#[tokio::test]
async fn the_request_after_any_change_sees_it() {
    type Change = fn(&Path);
    fn replace(www: &Path, new: &str, old: &str) {
        fs::rename(www.join(new), www.join(old)).unwrap();
    }
    fn link(www: &Path, target: &str, name: &str) {
        symlink(target, www.join("next")).unwrap();
        replace(www, "next", name);
    }
    let cases: [(&str, Change, &str); 11] = [
        ("/a/file", |www| write(www.join("a/file"), "new"), "new"),
        ("/a/", |www| write(www.join("a/index.html"), "new"), "new"),
        ("/a/file", |www| replace(www, "b/file", "a/file"), "new"),
        ("/a/file", |www| fs::remove_file(www.join("a/file")).unwrap(), "404"),
        ("/a/file", |www| link(www, "../../secret", "a/file"), "404"),
        ("/current/file", |www| link(www, "b", "current"), "new"),
        (
            "/a/file",
            |www| {
                replace(www, "a", "c");
                replace(www, "b", "a")
            },
            "new",
        ),
        ("/a/file", |www| write(www.join("a/file.gz"), compress("gz", "old")), "gzip"),
        ("/a/packed", |www| write(www.join("a/packed.br"), compress("br", "raw")), "br"),
        ("/a/packed", |www| write(www.join("a/packed.gz"), compress("gz", "new")), "raw"),
        ("/a/packed", |www| fs::remove_file(www.join("a/packed.gz")).unwrap(), "raw"),
    ];
    let mut running = JoinSet::new();
    for (index, (path, change, expected)) in cases.into_iter().enumerate() {
        running.spawn(async move {
            let rig = Rig::with_site(|site, _| site.precompressed(true), |_| {});
            for folder in ["a", "b"] {
                fs::create_dir(rig.path(folder)).unwrap();
            }
            for name in ["a/file", "a/index.html"] {
                write(rig.path(name), "old");
            }
            write(rig.path("a/packed"), "raw");
            write(rig.path("a/packed.gz"), compress("gz", "raw"));
            write(rig.path("b/file"), "new");
            symlink("a", rig.path("current")).unwrap();
            sleep(Duration::from_millis(200)).await;
            let get = async || {
                let answer = rig.ask("GET", path, &[("accept-encoding", "br, gzip")]).await;
                match answer.header("content-encoding") {
                    "" => String::from_utf8_lossy(&answer.body[..3]).into_owned(),
                    coding => coding.into(),
                }
            };
            let before = if path == "/a/packed" { "gzip" } else { "old" };
            if before == "gzip" {
                get_encoded(&rig, path, "gzip", "gzip").await;
            }
            for _ in 0..3 {
                assert_eq!(get().await, before, "case {index}");
            }
            change(&rig.path(""));
            assert_eq!(get().await, expected, "case {index}");
        });
        if running.len() == 3 {
            running.join_next().await.unwrap().unwrap();
        }
    }
    running.join_all().await;
}

/// Requests that arrive together share one check of their file, which must serve no later request.
#[tokio::test]
async fn a_change_between_two_bursts_on_one_connection_is_seen_by_all_of_the_second() {
    let rig = Rig::new();
    let peer = Peer::connect(&rig, rig.address, TransportConfig::default()).await;
    for (hot, changed) in [("one", "two"), ("six", "ten")] {
        write(rig.path("file"), hot);
        sleep(Duration::from_millis(200)).await;
        // This request begins before the change, and is completed only after it.
        let head = get("/file", &[]);
        let (start, rest) = head.split_at(head.len() - 1);
        let (mut straddling, straddling_response) = peer.quic.open_bi().await.unwrap();
        straddling.write_all(start).await.unwrap();
        for _ in 0..2 {
            assert_all_end_with(burst(&peer).await, hot).await;
        }

        write(rig.path("file"), changed);
        straddling.write_all(rest).await.unwrap();
        straddling.finish().unwrap();
        assert_all_end_with(vec![straddling_response], changed).await;
        assert_all_end_with(burst(&peer).await, changed).await;
    }
}

async fn burst(peer: &Peer) -> Vec<RecvStream> {
    let mut responses = Vec::new();
    for _ in 0..20 {
        responses.push(peer.ask("/file", "").await);
    }
    responses
}

async fn assert_all_end_with(responses: Vec<RecvStream>, body: &str) {
    for mut response in responses {
        let frames = response.read_to_end(1000).await.unwrap();
        assert!(frames.ends_with(body.as_bytes()), "{body}: {}", frames.escape_ascii());
    }
}

#[tokio::test]
async fn a_hot_file_is_told_apart_by_host_and_coding_and_keeps_its_conditions() {
    let other = tempfile::tempdir().unwrap();
    let configure = |site: qxdp_h3::Site, _: &Path| {
        site.precompressed(true).header("x-a", "b").unwrap().host("b.test", &other).unwrap()
    };
    let rig = Rig::with_site(configure, |_| {});
    write(rig.path("file"), "plain");
    write(rig.path("file.gz"), compress("gz", "plain"));
    write(other.path().join("file"), "other");
    sleep(Duration::from_millis(200)).await;
    let mut first = rig.get("/file").await.headers;
    first.remove("date");
    for _ in 0..3 {
        let mut plain = rig.get("/file").await;
        assert!(plain.headers.remove("date").is_some());
        assert_eq!((&plain.body[..], &plain.headers), (&b"plain"[..], &first));
        assert_eq!(get_encoded(&rig, "/file", "gzip", "gzip").await.body, compress("gz", "plain"));
        assert_eq!(rig.ask("GET", "/file", &[("range", "bytes=1-2")]).await.body, b"la");
        let revalidated = rig.ask("GET", "/file", &[("if-none-match", plain.header("etag"))]).await;
        assert_eq!(revalidated.status, 304);
        assert_eq!(rig.ask("HEAD", "/file", &[]).await.header("content-length"), "5");

        let request = http::Request::get("https://b.test/file").body(()).unwrap();
        let mut response = rig.connect().await.unwrap().send(request).await.unwrap();
        assert_eq!(crate::rig::read(&mut response).await.unwrap(), b"other");
    }
}

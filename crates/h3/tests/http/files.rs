//! What each request gets.

use std::{
    ffi::OsStr,
    fs::{self, File},
    os::unix::{
        ffi::OsStrExt,
        fs::{FileExt, symlink},
    },
    time::{Duration, UNIX_EPOCH},
};

use qxdp_h3::ClientError;

use crate::rig::{Rig, read, start};

const MODIFIED: &str = "Sun, 09 Sep 2001 01:46:40 GMT";

fn write_dated(rig: &Rig, name: &str, contents: &str) {
    fs::write(rig.path(name), contents).unwrap();
    let file = File::options().write(true).open(rig.path(name)).unwrap();
    file.set_modified(UNIX_EPOCH + Duration::from_millis(1_000_000_000_500)).unwrap();
}

#[tokio::test]
async fn methods_types_and_ranges() {
    let rig = Rig::new();
    for (name, kind) in [
        ("a.html", "text/html; charset=utf-8"),
        ("a.PNG", "image/png"),
        ("a.wasm", "application/wasm"),
        ("a", "application/octet-stream"),
    ] {
        write_dated(&rig, name, "0123456789");
        let head = rig.ask("HEAD", &format!("/{name}?query"), &[("range", "bytes=0-1")]).await;
        assert_eq!(
            (
                head.status,
                head.header("content-type"),
                head.header("content-length"),
                head.body.len()
            ),
            (200, kind, "10", 0)
        );
    }
    for (range, status, described, body) in [
        ("2-4", 206, "bytes 2-4/10", "234"),
        ("7-", 206, "bytes 7-9/10", "789"),
        ("-2", 206, "bytes 8-9/10", "89"),
        ("4-3", 200, "", "0123456789"),
    ] {
        let answer = rig.ask("GET", "/a", &[("range", &format!("bytes={range}"))]).await;
        assert_eq!(
            (answer.status, answer.header("content-range"), &answer.body[..]),
            (status, described, body.as_bytes())
        );
    }
    let past = rig.ask("GET", "/a", &[("range", "bytes=10-")]).await;
    assert_eq!((past.status, past.header("content-range")), (416, "bytes */10"));
    for method in ["POST", "DELETE", "OPTIONS"] {
        let answer = rig.ask(method, "/a", &[]).await;
        assert_eq!((answer.status, answer.header("allow")), (405, "GET, HEAD"));
    }
    let synthetic = rig.get("/synthetic/1M").await.body;
    assert!(synthetic.into_iter().eq((0..1 << 20).map(|n| (n % 251) as u8)));
}

#[tokio::test]
async fn conditions_follow_rfc_9110_and_see_every_change() {
    let rig = Rig::new();
    write_dated(&rig, "a", "first");
    let first = rig.get("/a").await;
    let tag = first.header("etag");
    let earlier = "Sun, 09 Sep 2001 01:46:39 GMT";
    let later = "Sun, 09 Sep 2001 01:46:41 GMT";
    let weak = format!("W/{tag}");
    let listed = format!("\"other\", {tag}");
    let range = ("range", "bytes=1-");
    assert_eq!(first.header("last-modified"), MODIFIED);
    for (headers, status) in [
        (&[("if-none-match", &*listed)][..], 304),
        (&[("if-none-match", &weak), range], 304),
        (&[("if-none-match", "*")], 304),
        (&[("if-none-match", "\"other\""), ("if-modified-since", MODIFIED)], 200),
        (&[("if-modified-since", MODIFIED)], 304),
        (&[("if-modified-since", earlier)], 200),
        (&[("if-modified-since", "yesterday")], 200),
        (&[("if-match", "\"other\"")], 412),
        (&[("if-unmodified-since", earlier)], 412),
        (&[("if-range", tag), range], 206),
        (&[("if-range", MODIFIED), range], 206),
        (&[("if-range", &weak), range], 200),
        (&[("if-range", later), range], 200),
    ] {
        let answer = rig.ask("GET", "/a", headers).await;
        assert_eq!(answer.status, status, "{headers:?}");
        assert!(status != 304 || answer.header("etag") == tag);
    }
    write_dated(&rig, "a", "other");
    assert_eq!(rig.ask("GET", "/a", &[("if-none-match", tag)]).await.body, b"other");
}

#[tokio::test]
async fn folders_redirect_and_have_an_index_or_an_escaped_listing() {
    for listings in [false, true] {
        let rig = Rig::with(listings, |_| {});
        fs::create_dir_all(rig.path("a b/<i>")).unwrap();
        fs::write(rig.path("a b/\"><script>&.txt"), "").unwrap();
        fs::write(rig.path("index.html"), "home").unwrap();
        assert_eq!(rig.get("/").await.body, b"home");
        assert_eq!(rig.get("/index.html/").await.status, 404);
        let moved = rig.get("//a%20b?x=1").await;
        assert_eq!((moved.status, moved.header("location")), (301, "/a%20b/?x=1"));

        let listing = rig.get("/a%20b/").await;
        let page = String::from_utf8(listing.body).unwrap();
        assert_eq!(listing.status, if listings { 200 } else { 404 });
        assert_eq!(
            page.contains(
                r#"<a href="%22%3E%3Cscript%3E%26.txt">&quot;&gt;&lt;script&gt;&amp;.txt</a>"#
            ),
            listings
        );
        assert_eq!(page.contains(r#"<a href="%3Ci%3E/">&lt;i&gt;/</a>"#), listings);
    }
}

#[tokio::test]
async fn any_name_is_reachable_and_nothing_outside_is() {
    let rig = Rig::new();
    for name in [
        &b"a b+c%20#?"[..],
        b"back\\slash\n",
        b"\xff\xfe",
        "café".as_bytes(),
        b"...",
        b".hidden",
        &[b'n'; 255],
    ] {
        fs::write(rig.path(OsStr::from_bytes(name)), name).unwrap();
        let encoded: String = name.iter().map(|byte| format!("%{byte:02x}")).collect();
        assert_eq!(rig.get(&format!("/{encoded}")).await.body, name);
    }

    fs::create_dir(rig.path("folder")).unwrap();
    for (target, link) in [
        ("../secret".into(), "up"),
        (rig.path("../secret"), "absolute"),
        ("..".into(), "parent"),
        ("../../secret".into(), "folder/index.html"),
        ("loop".into(), "loop"),
        ("...".into(), "near"),
        (rig.path("..."), "far"),
    ] {
        symlink(target, rig.path(link)).unwrap();
    }
    rustix::fs::mknodat(
        rustix::fs::CWD,
        rig.path("pipe"),
        rustix::fs::FileType::Fifo,
        0o644.into(),
        0,
    )
    .unwrap();
    for (status, paths) in [
        (200, &["/near", "/far"][..]),
        (
            404,
            &[
                "/up",
                "/absolute",
                "/parent/secret",
                "/parent/",
                "/folder/",
                "/loop",
                "/pipe",
                "/near/x",
                &format!("/{}", "n".repeat(5000)),
            ],
        ),
        (
            400,
            &[
                "/../secret",
                "/%2e%2e/secret",
                "/folder/..%2f..%2fsecret",
                "/%00",
                "/%",
                "/synthetic/1X",
            ],
        ),
    ] {
        for path in paths {
            assert_eq!(rig.get(path).await.status, status, "{path}");
        }
    }
}

#[tokio::test]
async fn a_file_that_changes_mid_read_never_looks_complete() {
    const LEN: u64 = 128 << 20;
    fn overwrite_keeping_date(file: &File) {
        file.write_all_at(b"new", 0).unwrap();
        file.set_modified(UNIX_EPOCH).unwrap();
    }
    type Change = fn(&File, &std::path::Path);
    let changes: [(Change, bool); 8] = [
        (|file, _| file.set_len(LEN / 2).unwrap(), false),
        (|file, _| file.write_all_at(b"new", LEN - 3).unwrap(), false),
        (|file, _| file.set_len(2 * LEN).unwrap(), true),
        (|file, _| overwrite_keeping_date(file), false),
        (
            |file, path| {
                overwrite_keeping_date(file);
                fs::remove_file(path).unwrap();
            },
            false,
        ),
        (|_, path| fs::rename(path, path.with_extension("old")).unwrap(), true),
        (|_, path| fs::hard_link(path, path.with_extension("link")).unwrap(), true),
        (|_, path| fs::remove_file(path).unwrap(), true),
    ];
    let rig = Rig::new();
    for (change, whole) in changes {
        let file = File::create(rig.path("file")).unwrap();
        file.set_len(LEN).unwrap();
        file.set_modified(UNIX_EPOCH).unwrap();
        let mut response = start(&mut rig.connect().await.unwrap(), "/file").await;
        change(&file, &rig.path("file"));
        match read(&mut response).await {
            Ok(body) => assert!(whole && body.len() as u64 == LEN),
            Err(error) => assert!(
                !whole
                    && matches!(&error, ClientError::ShortBody(why) if why.contains("H3_INTERNAL_ERROR")),
                "{error}"
            ),
        }
    }
}

//! What a mirror needs: names, dates, listings and deploys.

use std::{
    fs::{self, File},
    os::unix::fs::symlink,
    path::Path,
    time::{Duration, UNIX_EPOCH},
};

use http::Request;
use qxdp_h3::Etag;

use crate::rig::{Rig, read};

fn write_dated(path: impl AsRef<Path>, contents: &str, seconds: u64) {
    fs::write(&path, contents).unwrap();
    File::open(path).unwrap().set_modified(UNIX_EPOCH + Duration::from_secs(seconds)).unwrap();
}

#[tokio::test]
async fn a_date_that_proves_nothing_never_gets_a_304_or_a_206() {
    let rig = Rig::new();
    for (seconds, held) in [
        (1, "Thu, 01 Jan 1970 00:00:01 GMT"),
        (0, "Thu, 01 Jan 1970 00:00:00 GMT"),
        (315_532_801, "Tue, 01 Jan 1980 00:00:01 GMT"),
        // A rollback, to a file that is older than the client's.
        (900_000_000, "Sun, 09 Sep 2001 01:46:40 GMT"),
    ] {
        write_dated(rig.path("a"), "other", seconds);
        for headers in
            [&[("if-modified-since", held)][..], &[("if-range", held), ("range", "bytes=1-")]]
        {
            let answer = rig.ask("GET", "/a", headers).await;
            assert_eq!((answer.status, &answer.body[..]), (200, &b"other"[..]), "{headers:?}");
            assert_eq!(answer.header("last-modified").is_empty(), seconds < 900_000_000);
        }
        assert_eq!(
            rig.ask("GET", "/a", &[("if-unmodified-since", held), ("range", "bytes=1-")])
                .await
                .status,
            412
        );
    }
    assert_eq!(
        rig.ask("GET", "/a", &[("if-modified-since", "Fri, 01 Jan 2100 00:00:00 GMT")])
            .await
            .status,
        304
    );
}

#[tokio::test]
async fn a_file_is_not_served_while_it_is_being_written() {
    let rig = Rig::new();
    let mut file = File::create(rig.path("a")).unwrap();
    let copy = std::thread::spawn(move || {
        for _ in 0..30 {
            std::io::Write::write_all(&mut file, b"x").unwrap();
            std::thread::sleep(Duration::from_millis(5));
        }
    });
    let answer = rig.get("/a").await;
    copy.join().unwrap();
    assert!(answer.body.len() == 30 || answer.status == 503, "{} bytes", answer.body.len());
}

#[tokio::test]
async fn a_new_release_is_served_within_a_second_however_it_is_put_in_place() {
    let rig = Rig::new();
    let www = rig.path("../www").canonicalize().unwrap();
    let beside = |name: &str| rig.path("..").canonicalize().unwrap().join(name);
    let [one, two, three, old, link] = ["1", "2", "3", "old", "link"].map(beside);
    for release in [&one, &two, &three] {
        fs::create_dir(release).unwrap();
        write_dated(release.join("a"), release.to_str().unwrap(), 1);
    }
    let serves = async |release: &Path| {
        assert_eq!(rig.get("/a").await.body, release.to_str().unwrap().as_bytes())
    };

    fs::rename(&www, &old).unwrap();
    fs::rename(&one, &www).unwrap();
    serves(&one).await;
    fs::remove_dir_all(&www).unwrap();
    symlink(&two, &www).unwrap();
    serves(&two).await;
    symlink(&three, &link).unwrap();
    fs::rename(&link, &www).unwrap();
    tokio::time::sleep(Duration::from_secs(1)).await;
    serves(&three).await;
}

#[tokio::test]
async fn a_rollback_to_an_older_folder_gets_no_304() {
    let rig = Rig::new();
    let www = rig.path("../www").canonicalize().unwrap();
    let older = rig.path("..").canonicalize().unwrap().join("older");
    fs::create_dir(&older).unwrap();
    fs::write(older.join("a"), "old").unwrap();
    tokio::time::sleep(Duration::from_millis(1100)).await;
    fs::write(rig.path("a"), "new").unwrap();
    let held = rig.get("/a").await.header("last-modified").to_owned();
    fs::remove_dir_all(&www).unwrap();
    symlink(&older, &www).unwrap();
    assert_eq!(rig.ask("GET", "/a", &[("if-modified-since", &held)]).await.body, b"old");
}

#[tokio::test]
async fn each_name_has_its_folder_and_every_response_the_extra_headers() {
    let rig = Rig::with_site(
        |site, www| {
            for name in ["exact", "wild"] {
                fs::create_dir(www.join(name)).unwrap();
                write_dated(www.join(name).join("index.html"), name, 1);
            }
            for (name, value) in
                [("etag", "x"), ("Content-Length", "1"), ("a b", "c"), ("a", "b\nc")]
            {
                assert!(site.clone().header(name, value).is_err(), "{name}");
            }
            for name in ["", "a:443", "https://a", "a.*.example", "bücher.example"] {
                assert!(site.clone().host(name, www).is_err(), "{name}");
            }
            let site = site
                .host("A.example", www.join("exact"))
                .unwrap()
                .host("*.example", www.join("wild"))
                .unwrap();
            site.header("x-frame-options", "DENY").unwrap()
        },
        |_| {},
    );
    for (host, body) in [
        ("a.example", "exact"),
        ("a.EXAMPLE.:443", "exact"),
        ("b.example", "wild"),
        ("b.b.example", "404"),
        ("[::1]", "404"),
    ] {
        let request = Request::get(format!("https://{host}/")).body(()).unwrap();
        let mut response = rig.connect().await.unwrap().send(request).await.unwrap();
        assert_eq!(response.headers()["x-frame-options"], "DENY");
        assert!(read(&mut response).await.unwrap().starts_with(body.as_bytes()), "{host}");
    }
}

#[tokio::test]
async fn listings_have_sizes_and_dates_and_dotfiles_can_be_hidden() {
    let rig = Rig::with_site(|site, _| site.listings(true).hide_dotfiles(true), |_| {});
    for name in [
        ".git/config",
        ".well-known/token",
        ".well-known/.secret",
        "sub/.well-known/token",
        "sub/.env",
        "a.rpm",
    ] {
        fs::create_dir_all(rig.path(name).parent().unwrap()).unwrap();
        write_dated(rig.path(name), "12345", 1_000_000_000);
    }
    for (target, link) in [
        (rig.path("a.rpm"), "latest"),
        (rig.path("../secret"), "outside"),
        ("sub".into(), "folder"),
    ] {
        symlink(target, rig.path(link)).unwrap();
    }
    for path in [
        "/.git/config",
        "/%2egit/config",
        "/.git",
        "/.well-known/.secret",
        "/sub/.well-known/token",
        "/sub/./.env",
    ] {
        assert_eq!(rig.get(path).await.status, 404, "{path}");
    }
    assert_eq!(rig.get("/.well-known/token").await.status, 200);

    let page = String::from_utf8(rig.get("/").await.body).unwrap();
    for row in [
        "a.rpm</a><td>2001-09-09 01:46<td>5\n",
        "latest</a><td>2001-09-09 01:46<td>5\n",
        "outside</a><td>\n",
        "folder/</a>",
        ".well-known/</a>",
    ] {
        assert!(page.contains(row) && !page.contains(".git"), "{row} in {page}");
    }
    assert_eq!(rig.get("/a.rpm").await.header("content-type"), "application/x-rpm");
    assert_eq!(rig.ask("BREW", "/a.rpm", &[]).await.status, 501);
}

#[tokio::test]
async fn with_tags_of_dates_a_download_resumes_on_a_replica() {
    let replicas = [(); 2].map(|()| Rig::with_site(|site, _| site.etag(Etag::Date), |_| {}));
    let now = UNIX_EPOCH.elapsed().unwrap().as_secs();
    // A placeholder date says nothing of the contents.
    for (seconds, status) in [(1_000_000_000, 206), (now, 206), (1, 200)] {
        for replica in &replicas {
            write_dated(replica.path("a"), "first", seconds);
        }
        let first = replicas[0].get("/a").await;
        let resume = [("range", "bytes=1-"), ("if-range", first.header("etag"))];
        assert_eq!(replicas[1].ask("GET", "/a", &resume).await.status, status, "{seconds}");
        write_dated(replicas[1].path("a"), "other", seconds - 1);
        assert_eq!(replicas[1].ask("GET", "/a", &resume).await.status, 200);
    }
}

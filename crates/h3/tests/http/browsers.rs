//! What browsers and caches go by: freshness, media types, CORS, and the pages for missing files.

use std::{fs, os::unix::fs::symlink, path::Path, time::Duration};

use qxdp_h3::Site;
use tokio::time::sleep;

use crate::rig::{Answer, Rig};

const ORIGIN: &str = "https://app.example";

fn with_headers(headers: &[(&str, &str)]) -> Rig {
    let rig = Rig::with_site(
        |site, _| {
            headers.iter().fold(site, |site, (name, value)| site.header(name, value).unwrap())
        },
        |_| {},
    );
    fs::write(rig.path("a"), "text").unwrap();
    rig
}

async fn preflight(rig: &Rig, origin: &str) -> Answer {
    let headers = [
        ("origin", origin),
        ("access-control-request-method", "GET"),
        ("access-control-request-headers", "authorization,range"),
    ];
    rig.ask("OPTIONS", "/a", &headers).await
}

#[tokio::test]
async fn only_a_success_may_be_kept_by_a_cache() {
    let freshness = [
        ("cache-control", "public, max-age=31536000, immutable"),
        ("expires", "Fri, 01 Jan 2100 00:00:00 GMT"),
        ("cdn-cache-control", "max-age=31536000"),
        ("surrogate-control", "max-age=31536000"),
    ];
    let rig = with_headers(&[&freshness[..], &[("x-frame-options", "DENY")]].concat());
    fs::create_dir(rig.path("folder")).unwrap();
    for (method, path, header, status) in [
        ("GET", "/a", ("x", ""), 200),
        ("GET", "/a", ("range", "bytes=1-"), 206),
        ("GET", "/a", ("if-none-match", "*"), 304),
        ("GET", "/folder", ("x", ""), 301),
        ("GET", "/%", ("x", ""), 400),
        ("GET", "/missing", ("x", ""), 404),
        ("POST", "/a", ("x", ""), 405),
        ("GET", "/a", ("if-match", "\"other\""), 412),
        ("GET", "/a", ("range", "bytes=9-"), 416),
    ] {
        let answer = rig.ask(method, path, &[header]).await;
        assert_eq!((answer.status, answer.header("x-frame-options")), (status, "DENY"));
        for (name, value) in freshness {
            let expected = if [200, 206, 304].contains(&status) { value } else { "" };
            assert_eq!(answer.header(name), expected, "{status}");
        }
    }

    let rig = with_headers(&[("cache-control", "max-age=60, Private, no-store")]);
    assert_eq!(rig.get("/missing").await.header("cache-control"), "private, no-store");
}

#[tokio::test]
async fn a_preflight_is_answered_where_a_header_allows_its_origin() {
    for (allowed, status) in [("*", 204), (ORIGIN, 204), ("https://other.example", 405)] {
        let rig = with_headers(&[("access-control-allow-origin", allowed)]);
        let answer = preflight(&rig, ORIGIN).await;
        assert_eq!(
            (answer.status, answer.header("access-control-allow-origin")),
            (status, allowed)
        );
        assert_eq!(answer.header("access-control-allow-headers").is_empty(), status == 405);
    }
    assert_eq!(preflight(&Rig::new(), ORIGIN).await.status, 405);
}

#[tokio::test]
async fn the_files_of_streams_and_of_web_apps_have_their_types() {
    let rig = Rig::new();
    let types = [
        ("m4s", "video/iso.segment"),
        ("cmfv", "video/mp4"),
        ("cmfa", "audio/mp4"),
        ("m4a", "audio/mp4"),
        ("m4v", "video/mp4"),
        ("mpd", "application/dash+xml"),
        ("vtt", "text/vtt; charset=utf-8"),
        ("mjs", "text/javascript; charset=utf-8"),
        ("cjs", "text/javascript; charset=utf-8"),
        ("map", "application/json"),
        ("jsonl", "application/jsonl"),
        ("woff", "font/woff"),
        ("otf", "font/otf"),
        ("zsync", "application/x-zsync"),
    ];
    for (extension, _) in types {
        fs::write(rig.path(format!("a.{extension}")), "").unwrap();
    }
    for (extension, media_type) in types {
        assert_eq!(rig.get(&format!("/a.{extension}")).await.header("content-type"), media_type);
    }
}

#[tokio::test]
async fn a_listed_origin_gets_its_own_name_back_even_for_a_hot_file() {
    let configure = |site: Site, _: &Path| {
        site.cors("https://first.example").unwrap().cors("HTTPS://App.example:443/").unwrap()
    };
    let rig = Rig::with_site(configure, |_| {});
    fs::write(rig.path("a"), "text").unwrap();
    sleep(Duration::from_millis(200)).await;
    for path in ["/a", "/a", "/missing"] {
        for (origin, allowed) in [(ORIGIN, ORIGIN), ("", ""), ("https://other.example", "")] {
            let headers = if origin.is_empty() { &[][..] } else { &[("origin", origin)] };
            let answer = rig.ask("GET", path, headers).await;
            assert_eq!(answer.header("access-control-allow-origin"), allowed);
            assert_eq!(answer.header("vary"), "origin");
        }
    }

    let answer = preflight(&rig, ORIGIN).await;
    assert_eq!((answer.status, answer.header("content-length")), (204, ""));
    assert_eq!(answer.header("access-control-allow-origin"), ORIGIN);
    assert_eq!(answer.header("access-control-allow-methods"), "GET, HEAD");
    assert_eq!(answer.header("access-control-allow-headers"), "authorization,range");
    assert_eq!(preflight(&rig, "https://other.example").await.status, 405);
    assert_eq!(rig.ask("OPTIONS", "/a", &[("origin", ORIGIN)]).await.status, 405);
}

#[tokio::test]
async fn any_origin_may_read_the_headers_of_a_range() {
    let rig = Rig::with_site(|site, _| site.cors("*").unwrap(), |_| {});
    let answer = rig.ask("GET", "/synthetic/9", &[("range", "bytes=1-")]).await;
    assert_eq!((answer.header("access-control-allow-origin"), answer.header("vary")), ("*", ""));
    assert!(answer.header("access-control-expose-headers").contains("content-range"));
    assert_eq!(preflight(&rig, ORIGIN).await.status, 204);
}

#[tokio::test]
async fn a_fallback_page_stands_in_for_any_missing_file_and_is_never_kept() {
    let configure = |site: Site, www: &Path| {
        fs::write(www.join("index.html"), "app").unwrap();
        let site = site.header("cache-control", "max-age=31536000").unwrap().hide_dotfiles(true);
        site.fallback_page(www.join("index.html")).unwrap()
    };
    let rig = Rig::with_site(configure, |_| {});
    fs::create_dir(rig.path("empty")).unwrap();
    for path in ["/users/7", "/users/a.b", "/old.js", "/empty/", "/index.html/x"] {
        let answer = rig.get(path).await;
        assert_eq!((answer.status, &answer.body[..]), (200, &b"app"[..]), "{path}");
        assert_eq!(answer.header("content-type"), "text/html; charset=utf-8");
        assert_eq!(answer.header("cache-control"), "no-cache");
    }
    assert_eq!(rig.get("/").await.header("cache-control"), "max-age=31536000");
    for (path, status) in [("/.well-known/acme-challenge/a", 404), ("/.env", 404), ("/../a", 400)] {
        assert_eq!(rig.get(path).await.status, status, "{path}");
    }

    let before = rig.get("/users/7").await;
    let revalidate = [("if-none-match", before.header("etag"))];
    assert_eq!(rig.ask("GET", "/users/7", &revalidate).await.status, 304);
    fs::write(rig.path("next"), "new").unwrap();
    fs::rename(rig.path("next"), rig.path("index.html")).unwrap();
    assert_eq!(rig.ask("GET", "/users/7", &revalidate).await.body, b"new");
    fs::remove_file(rig.path("index.html")).unwrap();
    assert_eq!(rig.get("/users/7").await.status, 404);
}

#[tokio::test]
async fn a_not_found_page_is_whole_whatever_the_request_asks_of_its_file() {
    let page = "gone ".repeat(20_000);
    let configure = |site: Site, www: &Path| {
        fs::write(www.join("../404.html"), &page).unwrap();
        symlink("../404.html", www.join("link")).unwrap();
        site.header("cache-control", "max-age=60")
            .unwrap()
            .not_found_page(www.join("link"))
            .unwrap()
    };
    let rig = Rig::with_site(configure, |_| {});
    for header in [("x", ""), ("range", "bytes=1-2"), ("if-none-match", "*")] {
        let answer = rig.ask("GET", "/missing.png", &[header]).await;
        assert!(answer.status == 404 && answer.body == page.as_bytes(), "{header:?}");
        assert_eq!(answer.header("content-type"), "text/html; charset=utf-8");
        assert_eq!([answer.header("etag"), answer.header("cache-control")], ["", ""]);
    }
    let head = rig.ask("HEAD", "/missing", &[]).await;
    assert_eq!((head.status, head.header("content-length"), head.body.len()), (404, "100000", 0));
}

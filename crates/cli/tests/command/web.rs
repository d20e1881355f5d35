//! The flags for web apps, replicas and partial downloads, on every version of HTTP.

use std::fs;

use qxdp_lab::{Lab, Process};

use crate::site::{Site, assert_fails, curl_with_http_3};

#[test]
#[ignore = "needs root"]
fn cors_pages_tags_and_ranges_work_on_every_version_of_http() {
    let site = Site::new();
    site.shell(
        "printf app > www/index.html; printf gone > 404.html
         printf 0123456789 > www/data; touch -d @1000000000 www/data",
    );
    let (_server, origin) = site.serve_locally(
        "--tcp --cors https://a.example --cors https://b.example --etag date \
         --fallback-page index.html --not-found-page 404.html",
    );
    let preflight = "-X OPTIONS -H Origin:https://b.example -H Access-Control-Request-Method:GET";
    for version in ["--http1.1", "--http2", "--http3-only"] {
        for (flags, path, status, text) in [
            (preflight, "data", "204", "access-control-allow-origin: https://b.example\r"),
            ("", "data", "200", "etag: \"3b9aca00-a\"\r"),
            ("--range 0-1,8-", "data", "206", "Content-Range: bytes 8-9/10\r\n\r\n89\r\n"),
            ("", "users/7", "200", "\r\n\r\napp"),
            ("", "old.js", "404", "\r\n\r\ngone"),
        ] {
            let line =
                format!("{} {version} --include {flags} {origin}/{path}", curl_with_http_3());
            let page = site.run(None, &line).success().stdout;
            assert!(
                page.split(' ').nth(1) == Some(status) && page.contains(text),
                "{line}: {page}"
            );
        }
    }
}

#[test]
fn a_bad_origin_page_or_header_is_explained() {
    let site = Site::new();
    let long = format!("--header X-A:{0} --header X-B:{0}", "a".repeat(20_000));
    for (flags, code, text) in [
        ("--cors app.example", 2, "a scheme and a host such as"),
        ("--fallback-page missing.html", 1, "cannot use \"missing.html\" for --fallback-page"),
        ("--not-found-page www", 1, "it is not a regular file"),
        ("--not-found-page /dev/zero", 1, "it is not a regular file"),
        (&long, 2, "the headers are over 32 KiB"),
    ] {
        let line = format!("qxdp serve www --listen 127.0.0.1:0 {flags}");
        assert_fails(&site.run(None, &line), code, text);
    }
}

#[test]
#[ignore = "needs root"]
fn zsync_fetches_only_the_blocks_that_differ() {
    let lab = Lab::pair();
    let site = Site::new();
    // zsync has no TLS, and this is the one folder that is served without it.
    let path = ".well-known/acme-challenge/image";
    site.shell("mkdir -p www/.well-known/acme-challenge");
    let contents = site.add(path, 2 << 20);
    let mut old = contents.clone();
    for byte in old.iter_mut().step_by(70_000) {
        *byte ^= 1;
    }
    fs::write(site.path("old"), old).unwrap();
    site.shell(&format!("zsyncmake -u http://192.0.2.1/{path} -o image.zsync www/{path}"));

    let line = "qxdp serve www --listen 192.0.2.1:443 --tcp --redirect 192.0.2.1:80 --access-log -";
    let mut server = Process::spawn(&mut site.command(Some(&lab.server), line));
    server.wait_for("listening on");
    site.run(Some(&lab.client), "env -u http_proxy zsync -q -i old -o copy image.zsync").success();
    assert!(site.read("copy") == contents);
    server.wait_for("HTTP/1.1\" 206");
    assert!(!server.output().contains("\" 200"), "{}", server.output());
}

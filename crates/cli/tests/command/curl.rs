//! `qxdp get` with the flags and the variables that users know from curl.

use std::fs;

use qxdp_lab::{Host, Process};

use crate::{
    mock::{End, Mock, status},
    site::{QXDP, Site, assert_fails},
};

/// Answers with the path and the headers whose names start with `x-`.
fn echo() -> Mock {
    Mock::new(|request| match request.uri().path() {
        "/missing" => (status(404), Vec::new(), End::Finish),
        "/moved.iso" => (status(302).header("location", "/.profile"), Vec::new(), End::Finish),
        "/away" => (status(302).header("location", "//127.0.0.2:1/"), Vec::new(), End::Finish),
        path => {
            let mut body = path.to_owned();
            for (name, value) in request.headers() {
                if name.as_str().starts_with("x-") {
                    body += &format!(" {name}={}", value.to_str().unwrap());
                }
            }
            (status(200), body.into(), End::Finish)
        }
    })
}

#[test]
fn the_remote_name_comes_from_the_given_url_and_stays_in_the_folder() {
    let site = Site::new();
    let mock = echo();
    let get = |arguments: &str| site.run(None, &format!("qxdp get -k {}{arguments}", mock.origin));
    for (arguments, name, body) in [
        ("/a/big.iso?key=b/c -O --continue", "big.iso", "/a/big.iso"),
        ("/moved.iso -LO", "moved.iso", "/.profile"),
        ("/..%2Fup -O -C -", "..%2Fup", "/..%2Fup"),
        ("/- --remote-name", "-", "/-"),
        ("/folder/ -O", "folder", "/folder/"),
    ] {
        assert_eq!(get(arguments).success().stdout, "");
        assert_eq!(site.read(name), body.as_bytes());
    }
    assert_fails(&get("/ -O"), 23, "names no file");
    assert_eq!(get("/a -O -o b").code, Some(2));
}

#[test]
fn silence_hides_the_log_and_hides_errors_unless_they_are_asked_for() {
    let site = Site::new();
    let mock = echo();
    for (arguments, code, stdout, has_error) in [
        ("/a -s", 0, "/a", false),
        ("/a -fsSL --http3-only -m 100", 0, "/a", false),
        ("/missing -s", 22, "", false),
        ("/missing -sS", 22, "", true),
    ] {
        let finished = site.run(None, &format!("qxdp get -k {}{arguments}", mock.origin));
        assert_eq!((finished.code, &*finished.stdout), (Some(code), stdout), "{finished:?}");
        assert_eq!(finished.stderr.lines().count(), usize::from(has_error), "{finished:?}");
    }
}

#[test]
fn headers_are_read_from_a_file_however_it_was_saved() {
    let site = Site::new();
    let mock = echo();
    let line = format!("qxdp get -k {}/ -H X-A:0 -H @headers", mock.origin);
    let text = "\u{feff}# tokens\r\nX-A: 1\r\n\r\n  X-B:2 \rX-C: 3";
    let utf16: Vec<_> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for saved in [text.as_bytes(), &utf16] {
        fs::write(site.path("headers"), saved).unwrap();
        assert_eq!(site.run(None, &line).success().stdout, "/ x-a=0 x-a=1 x-b=2 x-c=3");
    }
    let piped = format!("echo 'X-A: 1' | '{QXDP}' get -k {}/ -H @-", mock.origin);
    assert_eq!(site.shell(&piped), "/ x-a=1");

    fs::write(site.path("headers"), "X-A: 1\r\nBearer secret\r\n").unwrap();
    let refused = site.run(None, &line);
    assert_fails(&refused, 2, "line 2 of \"headers\"");
    assert!(!refused.stderr.contains("secret"));
    assert_fails(&site.run(None, &line.replace("@headers", "@/dev/zero")), 2, "over 64 KiB");
    assert_fails(&site.run(None, &line.replace("@headers", "@absent")), 2, "\"absent\"");
}

#[test]
fn a_proxy_is_never_passed_by_in_silence() {
    let site = Site::new();
    let mock = echo();
    let get = |variables: &[(&str, &str)], path: &str| {
        let mut command = site.command(None, &format!("qxdp get -k {}{path}", mock.origin));
        Process::run(command.env_clear().envs(variables.iter().copied()))
    };
    let proxy = "http://user:secret@127.0.0.1:1";
    for name in ["HTTPS_PROXY", "https_proxy", "ALL_PROXY", "all_proxy"] {
        let refused = get(&[(name, proxy), ("NO_PROXY", "example.com")], "/");
        assert_fails(&refused, 7, name);
        assert!(!refused.stderr.contains("secret"));
    }
    get(&[("HTTPS_PROXY", ""), ("HTTP_PROXY", proxy)], "/").success();
    get(&[("HTTPS_PROXY", proxy), ("no_proxy", "example.com, 127.0.0.0/8")], "/").success();
    let redirected = get(&[("HTTPS_PROXY", proxy), ("NO_PROXY", "127.0.0.1")], "/away");
    assert_fails(&redirected, 7, "add 127.0.0.2 to NO_PROXY");
}

#[test]
#[ignore = "needs root"]
fn only_the_chosen_ip_version_is_tried() {
    let host = Host::new().unwrap();
    let site = Site::new();
    fs::write(site.path("hosts"), "::1 files.example\n127.0.0.1 files.example\n").unwrap();
    let get = |arguments: &str| {
        let script = format!("mount --bind hosts /etc/hosts; exec '{QXDP}' get -k {arguments}");
        Process::run(site.command(Some(&host), "unshare --mount sh -ec").arg(script))
    };
    for (listen, right, wrong) in [("127.0.0.1", "-4", "-6"), ("[::1]", "-6", "-4")] {
        let line = format!("qxdp serve www --synthetic --listen {listen}:4433");
        let mut server = Process::spawn(&mut site.command(Some(&host), &line));
        server.wait_for("listening on");
        get(&format!("files.example:4433/synthetic/1 {wrong} {right}")).success();
        assert_fails(&get(&format!("files.example:4433/synthetic/1 {wrong}")), 7, "refused");
        assert_fails(&get(&format!("{listen}:4433/synthetic/1 {wrong}")), 6, "it has no IPv");
    }
}

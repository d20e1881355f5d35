//! `qxdp get` finishing in spite of the server, the network and its own output.

use std::{
    fs,
    sync::{
        Arc, Mutex,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use qxdp_lab::{Host, Lab, Process, random_bytes};
use serde_json::Value;

use crate::{
    mock::{End, Mock, status},
    site::{QXDP, Site, assert_fails},
};

#[test]
fn goaway_brings_a_new_connection_and_no_request_is_lost() {
    let site = Site::new();
    let mock = Mock::closing_after(10, |_| (status(200), b"x".into(), End::Finish));
    let output = site
        .run(None, &format!("qxdp get -k {} --repeat 101 --json", mock.origin))
        .success()
        .stdout;
    let report: Value = serde_json::from_str(&output).unwrap();
    assert!(report["bytes"] == 101 && report["connections"].as_u64() >= Some(10), "{report}");
}

#[test]
fn retries_back_off_and_resume_into_a_file_or_a_pipe() {
    let contents: Vec<u8> = random_bytes(3000, 1).iter().map(|byte| b'a' + byte % 26).collect();
    for output in ["-o copy", ""] {
        let site = Site::new();
        let seen = Arc::new(Mutex::new(Vec::new()));
        let body = contents.clone();
        let requests = seen.clone();
        let mock = Mock::new(move |request| {
            let mut requests = requests.lock().unwrap();
            requests.push((
                Instant::now(),
                request.headers().get("range").map(|range| range.to_str().unwrap().to_owned()),
            ));
            let head = |code, from: usize| {
                status(code).header("etag", "\"1\"").header("content-length", 3000 - from)
            };
            let part =
                |from| head(206, from).header("content-range", format!("bytes {from}-2999/3000"));
            match requests.len() {
                1 | 2 => (status(503), Vec::new(), End::Finish),
                3 => (head(200, 0), body[..1000].into(), End::Reset),
                4 => (status(429).header("retry-after", 2), Vec::new(), End::Finish),
                5 => (part(1000), body[1000..2000].into(), End::Stall),
                _ => (part(2000), body[2000..].into(), End::Finish),
            }
        });
        let finished = site
            .run(None, &format!("qxdp get -k {} --retry 5 --timeout 1 {output}", mock.origin))
            .success();
        assert!(
            contents
                == if output.is_empty() { finished.stdout.into_bytes() } else { site.read("copy") }
        );

        let seen = seen.lock().unwrap();
        let ranges: Vec<_> = seen.iter().map(|(_, range)| range.as_deref().unwrap_or("")).collect();
        assert_eq!(ranges, ["", "", "", "bytes=1000-", "bytes=1000-", "bytes=2000-"]);
        for (index, least) in [(0, 0.5), (1, 1.0), (3, 2.0)] {
            assert!((seen[index + 1].0 - seen[index].0).as_secs_f64() >= least, "pause {index}");
        }
    }
}

#[test]
fn retries_end_and_never_repeat_or_mix_bytes_in_a_pipe() {
    let site = Site::new();
    let count = Arc::new(AtomicUsize::new(0));
    let requests = count.clone();
    let mock = Mock::new(move |request| {
        let head = status(200).header("content-length", 4);
        match (request.uri().path(), requests.fetch_add(1, Relaxed)) {
            ("/missing", _) => (status(404), Vec::new(), End::Finish),
            ("/busy", _) => (status(503), Vec::new(), End::Finish),
            ("/changing", 0) => (head.header("etag", "\"old\""), b"ol".into(), End::Finish),
            ("/changing", _) => (head.header("etag", "\"new\""), b"new!".into(), End::Finish),
            (_, 0) => (
                head.header("last-modified", "Thu, 01 Jan 1970 00:00:01 GMT"),
                b"ol".into(),
                End::Finish,
            ),
            _ => (head, b"new!".into(), End::Finish),
        }
    });
    for (arguments, code, requests, stdout) in [
        ("/missing", 22, 1, ""),
        ("/busy", 22, 3, ""),
        ("/changing", 18, 2, "ol"),
        ("/undated", 18, 1, "ol"),
        ("/changing -o copy", 0, 2, ""),
        ("/undated -o copy", 0, 2, ""),
    ] {
        let finished = site.run(None, &format!("qxdp get -k --retry 2 {}{arguments}", mock.origin));
        assert_eq!(
            (finished.code, count.swap(0, Relaxed), &*finished.stdout),
            (Some(code), requests, stdout),
            "{arguments}"
        );
        assert!(code != 0 || site.read("copy") == b"new!");
    }
}

#[test]
fn headers_are_sent_and_credentials_stay_with_their_origin() {
    let echo = |request: &http::Request<()>| {
        let mut lines: Vec<_> = request
            .headers()
            .iter()
            .map(|(name, value)| format!("{name}={}", value.to_str().unwrap()))
            .collect();
        lines.sort();
        (
            status(200),
            format!("{} {}", request.uri().host().unwrap(), lines.join(" ")).into_bytes(),
            End::Finish,
        )
    };
    let site = Site::new();
    let other = Mock::new(echo);
    let elsewhere = other.origin.clone();
    let mock = Mock::new(move |request| match request.uri().path() {
        "/near" => (status(302).header("location", "/"), Vec::new(), End::Finish),
        "/far" => (status(302).header("location", &elsewhere), Vec::new(), End::Finish),
        _ => echo(request),
    });
    let flags = "-H Authorization:secret -H Cookie:a -H X-A:1 --header X-A:2 -H User-Agent: -H Host:files.example";
    for (path, expected) in [
        ("/near", "files.example authorization=secret cookie=a x-a=1 x-a=2"),
        ("/far", "127.0.0.1 x-a=1 x-a=2"),
    ] {
        assert_eq!(
            site.run(None, &format!("qxdp get -k {}{path} {flags}", mock.origin)).success().stdout,
            expected
        );
    }
    assert_fails(
        &site.run(None, &format!("qxdp get -k {} -H Connection:close", mock.origin)),
        2,
        "cannot have the header connection",
    );

    fs::write(site.path("www/digits"), "0123456789").unwrap();
    let (_server, origin) = site.serve_locally("");
    assert_eq!(
        site.run(None, &format!("qxdp get -k {origin}/digits -H Range:bytes=2-4")).success().stdout,
        "234"
    );
}

#[test]
fn max_time_holds_whatever_is_being_waited_for() {
    let site = Site::new();
    let (_server, origin) = site.serve_locally("--synthetic");
    let busy = Mock::new(|_| (status(503).header("retry-after", 500), Vec::new(), End::Finish));
    site.shell("mkfifo unopened unread");
    let big = format!("{origin}/synthetic/1G");
    for arguments in [
        format!("{big} -o unopened"),
        format!("{big} -o unread"),
        format!("{big} > unread 2> unread"),
        format!("{origin}/synthetic/1 --cacert unopened"),
        format!("{} --retry 9", busy.origin),
    ] {
        let insecure = if arguments.contains("--cacert") { "" } else { "-k" };
        let script = format!(
            "exec 3<> unread; timeout 20 '{QXDP}' get {insecure} --max-time 0.5 {arguments} || echo $?"
        );
        assert_eq!(site.shell(&script), "28\n", "{arguments}");
    }
}

#[test]
#[ignore = "needs root"]
fn the_target_keeps_its_owner_its_links_and_its_mount_and_survives_a_failure() {
    let host = Host::new().unwrap();
    let site = Site::new();
    host.enter();
    let mock = Mock::new(|request| match request.uri().path() {
        "/short" => (status(200).header("content-length", 9), b"bad".into(), End::Finish),
        _ => (status(200), b"new".into(), End::Finish),
    });
    site.shell(&format!("cp '{QXDP}' program; chmod a+rx program"));
    let user = "setpriv --reuid 64005 --regid 64005 --clear-groups";
    for (prepare, runner, target, check, expected) in [
        (
            "chown 64006:64007 real; chmod 640 real",
            "",
            "real",
            "stat -c %u:%g:%a real",
            "64006:64007:640\n",
        ),
        ("ln real alias", "", "alias", "", ""),
        ("touch mounted; mount --bind real mounted", "", "mounted", "", ""),
        ("chmod 666 real; chmod 777 .", user, "real", "stat -c %u real", "0\n"),
        ("chmod 666 real; chmod 755 .", user, "real", "stat -c %u real", "0\n"),
    ] {
        let get = format!(
            "TMPDIR=$PWD/../scratch {runner} ../program get -k -o {target} {}",
            mock.origin
        );
        let script = format!(
            "rm -rf case; mkdir -p case; mkdir -p -m 777 scratch; cd case; printf precious > real; {prepare}
             {get}/short || printf '%s ' $?; cat real; {get}/; cat real; ls | grep qxdp- || :; {check}"
        );
        let finished =
            Process::run(site.command(None, "unshare --mount sh -ec").arg(script)).success();
        assert_eq!(finished.stdout, format!("18 preciousnew{expected}"), "{prepare}");
    }
    site.shell(&format!(
        "ln -s absent dangling; '{QXDP}' get -k -o dangling {}; test -L dangling -a -f absent",
        mock.origin
    ));
}

#[test]
#[ignore = "needs root"]
fn a_missing_route_is_named_at_once_and_a_zone_is_followed() {
    let lab = Lab::pair();
    let site = Site::new();
    lab.client.run("ip route add prohibit 203.0.113.0/24");
    for (host, text) in [
        ("198.51.100.1", "Network is unreachable"),
        ("[2001:db8:9::1]", "Network is unreachable"),
        ("203.0.113.1", "Permission denied"),
    ] {
        for flags in ["", "-i eth0"] {
            let started = Instant::now();
            assert_fails(
                &site.run(
                    Some(&lab.client),
                    &format!("qxdp get {host} --connect-timeout 60 {flags}"),
                ),
                7,
                text,
            );
            assert!(started.elapsed() < Duration::from_secs(30));
        }
    }

    lab.server.configure("eth0", &["fe80::1/64"]).unwrap();
    let line = "qxdp serve www --synthetic --listen [fe80::1%eth0]:4433 --tcp -i eth0";
    let mut server = Process::spawn(&mut site.command(Some(&lab.server), line));
    server.wait_for("through AF_XDP");
    for url in [
        "https://[fe80::1%25eth0]:4433/synthetic/16M",
        "[fe80::1%eth0]:4433/synthetic/16M?next=https://x",
    ] {
        let report: Value = serde_json::from_str(
            &site
                .run(Some(&lab.client), &format!("qxdp get -k --json -i eth0 {url}"))
                .success()
                .stdout,
        )
        .unwrap();
        assert!(report["xdp_share"].as_f64() > Some(0.9), "{report}");
    }
}

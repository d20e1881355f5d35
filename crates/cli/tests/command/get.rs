//! `qxdp get` on loopback: its files, its exit codes and its reports.

use std::{
    fs,
    sync::atomic::{AtomicBool, Ordering},
};

use qxdp_lab::{Host, Process, eventually, random_bytes};
use serde_json::Value;

use crate::{
    mock::{End, Mock, status},
    site::{QXDP, Site, assert_fails},
};

#[test]
fn each_failure_has_its_exit_code_and_spares_the_existing_file() {
    let site = Site::new();
    let mock = Mock::new(|request| match request.uri().path() {
        "/missing" => (status(404), b"not here".into(), End::Finish),
        "/short" => (status(200).header("content-length", 10), b"12345".into(), End::Finish),
        "/long" => (status(200).header("content-length", 2), b"12345".into(), End::Finish),
        "/reset" => (status(200), b"12345".into(), End::Reset),
        "/stall" => (status(200), b"12345".into(), End::Stall),
        "/partial" => {
            (status(206).header("content-range", "bytes 0-4/10"), b"12345".into(), End::Finish)
        }
        "/downgrade" => {
            (status(302).header("location", "http://127.0.0.1/"), Vec::new(), End::Finish)
        }
        _ => (status(302).header("location", "/loop"), Vec::new(), End::Finish),
    });
    fs::write(site.path("kept"), "precious").unwrap();
    for (arguments, code, text) in [
        ("/missing", 22, "HTTP 404 Not Found"),
        ("/partial", 22, "HTTP 206"),
        ("/short", 18, "after 5 of 10 bytes"),
        ("/reset", 18, "the body ended after"),
        ("/long", 1, "longer than its Content-Length"),
        ("/stall --timeout 1", 28, "timed out waiting"),
        ("/stall --max-time 1", 28, "--max-time is over"),
        ("/loop", 47, "gave up after 10"),
        ("/downgrade", 1, "needs an https:// URL"),
    ] {
        for output in ["kept", "new"] {
            assert_fails(
                &site.run(None, &format!("qxdp get -k -o {output} {}{arguments}", mock.origin)),
                code,
                text,
            );
        }
        assert_eq!(
            (site.read("kept"), site.names("kept").len(), site.names("new").len()),
            (b"precious".into(), 1, 0)
        );
    }

    let silent = std::net::UdpSocket::bind("127.0.0.1:0").unwrap();
    let unanswered = site.run(
        None,
        &format!("qxdp get -k https://{} --connect-timeout 0.3", silent.local_addr().unwrap()),
    );
    assert_fails(&unanswered, 28, "timed out connecting");
}

#[test]
fn every_kind_of_output_is_written_or_refused() {
    let site = Site::new();
    let contents = site.add("file", 1 << 20);
    let _ = site.add("empty", 0);
    fs::create_dir(site.path("www/folder")).unwrap();
    fs::write(site.path("www/folder/index.html"), "index").unwrap();
    let (_server, origin) = site.serve_locally("");
    let get = |arguments: &str| site.run(None, &format!("qxdp get -k {origin}{arguments}"));

    assert_eq!(get("/folder").success().stdout, "index", "the redirect is followed");
    site.shell("echo old > real; chmod 600 real; ln -s real link");
    get("/file -o link").success();
    assert!(
        site.read("real") == contents && site.shell("test -L link; stat -c %a real") == "600\n"
    );
    get("/empty -o zero").success();
    assert!(site.read("zero").is_empty());
    get(&format!("/file -o {}", "n".repeat(255))).success();
    site.shell(&format!("mkfifo pipe; cat pipe > piped & '{QXDP}' get -k {origin}/file -o pipe; wait; cmp piped www/file"));
    for (output, text) in [
        ("/dev/full", "No space left"),
        ("www", "is a folder"),
        ("no/such", "not in a folder that exists"),
    ] {
        assert_fails(&get(&format!("/file -o {output}")), 23, text);
    }
}

#[test]
fn a_terminal_gets_a_progress_bar() {
    let site = Site::new();
    let (_server, origin) = site.serve_locally("--synthetic");
    let get = format!("'{QXDP}' get -k {origin}/synthetic/4M -o /dev/null");
    assert!(
        site.shell(&format!("TERM=xterm script -qec \"stty cols 80; {get}\" /dev/null"))
            .contains("4.00 MiB/4.00 MiB")
    );
    assert!(!site.shell(&format!("{get} 2>&1")).contains("MiB/"));
}

#[test]
fn repeats_report_means_and_deviations() {
    let site = Site::new();
    let (_server, origin) = site.serve_locally("--synthetic");
    for (flag, connections) in [("", 1), ("--reconnect", 5)] {
        let get = |more: &str| {
            site.run(None, &format!("qxdp get -k {origin}/synthetic/1K --repeat 5 {flag} {more}"))
                .success()
        };
        let report: Value = serde_json::from_str(&get("--json").stdout).unwrap();
        assert!(
            report["bytes"] == 5120
                && report["connections"] == connections
                && report["datapath"] == "kernel",
            "{report}"
        );
        let runs: Vec<f64> = serde_json::from_value(report["runs_ms"].clone()).unwrap();
        let number = |name: &str| report[name].as_f64().unwrap();
        assert!(
            runs.len() == 5 && (runs.iter().sum::<f64>() / 1e3 - number("seconds")).abs() < 1e-9
        );
        assert!((number("goodput_mbps") * number("seconds") - 0.04096).abs() < 1e-9);
        assert!(number("connect_ms") > 0.0 && number("first_byte_ms") <= number("download_ms"));

        let text = get("").stdout;
        assert!(text.contains("first byte  mean") && text.contains("download    mean"), "{text}");
        assert_eq!(text.contains("connect"), connections > 1);
    }
}

#[test]
fn a_killed_download_resumes_unless_the_file_has_changed() {
    for changed in [false, true] {
        let site = Site::new();
        let mut contents = site.add("file", 3 << 20);
        let (_server, origin) = site.serve_locally("--max-rate 16mbit");
        let line = format!("qxdp get -k {origin}/file -o copy --continue --json");
        let mut first = Process::spawn(&mut site.command(None, &line));
        eventually("a part has come", || {
            site.path("copy.qxdp-part").metadata().is_ok_and(|part| part.len() > 0)
        });
        first.signal("STOP");
        assert_fails(&site.run(None, &line), 23, "another download is writing");
        drop(first);
        assert_eq!(site.names("copy"), ["copy.qxdp-part", "copy.qxdp-resume"]);

        if changed {
            // The size and the modification time stay as they were.
            site.shell("touch -r www/file stamp");
            contents.reverse();
            fs::write(site.path("www/file"), &contents).unwrap();
            site.shell("touch -r stamp www/file");
        }
        let report: Value = serde_json::from_str(&site.run(None, &line).success().stdout).unwrap();
        assert_eq!(report["bytes"] == 3 << 20, changed, "{report}");
        assert!(site.read("copy") == contents && site.names("copy") == ["copy"]);
    }
}

#[test]
fn resuming_copes_with_servers_that_get_ranges_wrong() {
    for fault in ["ignores Range", "ignores If-Range", "sends another range", "has shrunk"] {
        let site = Site::new();
        let begun = AtomicBool::new(false);
        let old = random_bytes(1000, 1);
        let new = random_bytes(1000, 2);
        let expected = new.clone();
        let mock = Mock::new(move |request| {
            let head = |code, tag, len: usize| {
                status(code).header("etag", tag).header("content-length", len)
            };
            let part = |tag, range: &str| {
                (head(206, tag, 600).header("content-range", range), new[400..].into(), End::Finish)
            };
            match (
                request.headers().get("range").inspect(|range| assert_eq!(*range, "bytes=400-")),
                fault,
            ) {
                (None, _) if !begun.swap(true, Ordering::Relaxed) => {
                    (head(200, "\"old\"", 1000), old[..400].into(), End::Finish)
                }
                (Some(_), "ignores If-Range") => part("\"new\"", "bytes 400-999/1000"),
                (Some(_), "sends another range") => part("\"old\"", "bytes 0-599/1000"),
                (Some(_), "has shrunk") => (status(416), Vec::new(), End::Finish),
                _ => (head(200, "\"new\"", 1000), new.clone(), End::Finish),
            }
        });
        let line = format!("qxdp get -k {} -o copy --continue", mock.origin);
        assert_eq!(
            (site.run(None, &line).code, site.read("copy.qxdp-part").len()),
            (Some(18), 400)
        );
        site.run(None, &line).success();
        assert!(site.read("copy") == expected, "a server that {fault}");
    }
}

#[test]
#[ignore = "needs root"]
fn each_address_of_a_name_is_tried() {
    let host = Host::new().unwrap();
    let site = Site::new();
    host.configure("lo", &["2001:db8::7/128", "192.0.2.7/32", "192.0.2.8/32"]).unwrap();
    fs::write(
        site.path("hosts"),
        "2001:db8::7 files.example\n192.0.2.7 files.example\n192.0.2.8 files.example\n",
    )
    .unwrap();
    let get = |name: &str| {
        let script = format!(
            "mount --bind hosts /etc/hosts; exec '{QXDP}' get --cacert cert.pem https://{name}:4433/synthetic/1"
        );
        Process::run(site.command(Some(&host), "unshare --mount sh -ec").arg(script))
    };
    for listen in ["[2001:db8::7]", "192.0.2.7", "192.0.2.8"] {
        let line = format!(
            "qxdp serve www --synthetic --cert cert.pem --key key.pem --listen {listen}:4433"
        );
        let mut server = Process::spawn(&mut site.command(Some(&host), &line));
        server.wait_for("listening on");
        get("files.example").success();
    }
    assert_fails(&get("missing.example"), 6, "cannot resolve \"missing.example\"");
}

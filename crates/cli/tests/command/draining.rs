//! Other people's clients get every byte from a server that stops or hands over.

use std::fs;

use qxdp_lab::{Lab, Process, eventually};

use crate::site::{Site, curl_with_http_3, provided};

const ORIGIN: &str = "https://192.0.2.1:4433";
/// quic-go takes all of this into its buffer before its caller has read any.
const FILE_BYTES: usize = 400_000;

#[derive(Clone, Copy, Debug)]
enum Ending {
    Signal,
    Handover,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Slowness {
    Link,
    Reader,
}

const CASES: [(Ending, Slowness); 4] = [
    (Ending::Signal, Slowness::Link),
    (Ending::Signal, Slowness::Reader),
    (Ending::Handover, Slowness::Link),
    (Ending::Handover, Slowness::Reader),
];

fn serve(site: &Site, lab: &Lab) -> Process {
    let line = "qxdp serve www --listen 192.0.2.1:4433 --tcp --cert cert.pem --key key.pem \
                --handover socket --drain-timeout 120 --access-log -";
    let mut server = Process::spawn(&mut site.command(Some(&lab.server), line));
    server.wait_for("listening on");
    server
}

fn slow_down(lab: &Lab, megabits: usize) {
    lab.server.run(&format!(
        "tc qdisc add dev eth0 root tbf rate {megabits}mbit burst 16k latency 100ms"
    ));
}

/// Returns the successor, if there is one.
fn end(server: &mut Process, ending: Ending, site: &Site, lab: &Lab) -> Option<Process> {
    match ending {
        Ending::Signal => {
            server.signal("TERM");
            None
        }
        Ending::Handover => Some(serve(site, lab)),
    }
}

/// Each client's name, which is also that of its copy, and its command without the URL.
fn clients(slowness: Slowness) -> Vec<(String, String)> {
    let go = provided("QXDP_GO_CLIENT");
    let curl = format!("{} --fail --no-buffer", curl_with_http_3());
    let (go_pace, curl_pace) = match slowness {
        Slowness::Link => ("", ""),
        Slowness::Reader => ("-pause 35ms", "--limit-rate 120k"),
    };
    let mut clients = Vec::new();
    for (version, flag) in [(1, "--http1.1"), (2, "--http2"), (3, "--http3-only")] {
        let name = format!("go-{version}");
        clients.push((name.clone(), format!("{go} -http {version} {go_pace} -output {name}")));
        let name = format!("curl-{version}");
        clients.push((name.clone(), format!("{curl} {flag} {curl_pace} --output {name}")));
    }
    clients
}

#[test]
#[ignore = "needs root"]
fn go_quic_go_and_curl_get_every_byte_and_the_server_then_leaves() {
    let mut failures = Vec::new();
    for (ending, slowness) in CASES {
        let lab = Lab::pair();
        let site = Site::new();
        let contents = site.add("file", FILE_BYTES);
        if slowness == Slowness::Link {
            // A retired server leaves an HTTP/2 connection alone for 2 s, so the downloads last 4 s.
            slow_down(&lab, 5);
        }
        let mut server = serve(&site, &lab);
        let mut downloads = Vec::new();
        for (name, line) in clients(slowness) {
            let mut command = site.command(Some(&lab.client), &format!("{line} {ORIGIN}/file"));
            downloads.push((name, Process::spawn(&mut command)));
        }
        for (name, _) in &downloads {
            let has_bytes = || site.path(name).metadata().is_ok_and(|copy| copy.len() > 0);
            eventually("the download runs", has_bytes);
        }

        let _successor = end(&mut server, ending, &site, &lab);
        for (name, client) in downloads {
            let finished = client.finish();
            let copy = site.read(&name);
            if finished.code != Some(0) || copy != contents {
                let len = copy.len();
                failures.push(format!("{ending:?}, {slowness:?}, {name}: {len}, {finished:?}"));
            }
        }
        server.finish().success();
    }
    assert!(failures.is_empty(), "{failures:#?}");
}

#[test]
#[ignore = "needs root"]
fn chromium_gets_every_byte() {
    let protocols =
        [("--disable-quic", "HTTP/2.0"), ("--origin-to-force-quic-on=192.0.2.1:4433", "HTTP/3.0")];
    for (ending, slowness) in CASES {
        let lab = Lab::pair();
        let site = Site::new();
        // Chromium passes about 2 MiB on to a page that does not read.
        let (len, pause_ms) = match slowness {
            Slowness::Link => (1 << 20, 0),
            Slowness::Reader => (4 << 20, 3000),
        };
        site.add("file", len);
        fs::write(site.path("www/page.js"), include_str!("draining/page.js")).unwrap();
        fs::write(site.path("www/index.html"), "<script type=module src=page.js></script>")
            .unwrap();
        if slowness == Slowness::Link {
            slow_down(&lab, 5);
        }
        let mut server = serve(&site, &lab);
        let key_hash = site.key_hash();
        let mut browsers = protocols.map(|(flag, protocol)| {
            let line = format!(
                "chromium --user-data-dir=profile-{protocol} --headless --no-sandbox --disable-gpu \
                 --no-proxy-server --enable-logging=stderr --remote-debugging-port=0 \
                 --ignore-certificate-errors-spki-list={key_hash} {flag} {ORIGIN}/?{pause_ms}"
            );
            Process::spawn(site.command(Some(&lab.client), &line).env("HOME", site.path("")))
        });
        for browser in &mut browsers {
            browser.wait_for("download started");
        }

        let _successor = end(&mut server, ending, &site, &lab);
        let digest = &site.shell("sha256sum www/file")[..64];
        for (browser, (_, protocol)) in browsers.iter_mut().zip(protocols) {
            let outcome = browser.wait_for("download ended");
            assert!(outcome.contains(digest), "{ending:?}, {slowness:?}, {protocol}: {outcome}");
            server.wait_for(&format!("GET /file {protocol}\" 200"));
        }
    }
}

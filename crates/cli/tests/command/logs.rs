//! Logs and metrics, and what becomes of downloads when the server stops.

use std::{fs, time::Duration};

use qxdp_lab::{Host, Lab, Process, Relay, eventually};
use serde_json::{Value, json};

use crate::site::{QXDP, Site, assert_fails, metric};

fn lines(site: &Site, name: &str) -> Vec<String> {
    fs::read_to_string(site.path(name)).unwrap_or_default().lines().map(Into::into).collect()
}

fn await_part(site: &Site) {
    eventually("the download runs", || {
        site.path("copy.qxdp-part").metadata().is_ok_and(|part| part.len() > 0)
    });
}

#[test]
#[ignore = "needs root"]
fn no_pipe_that_nobody_reads_holds_up_serving_or_stopping() {
    let lab = Lab::pair();
    let site = Site::new();
    site.shell("mkfifo unread unopened");
    for flags in [
        "--access-log - > unread",
        "--access-log - > unread 2>&1",
        "--access-log unopened",
        "--capture unread",
        "--capture unopened",
    ] {
        let script = format!(
            "exec 3<> unread; export RUST_LOG=trace SSLKEYLOGFILE=unopened; exec '{QXDP}' serve www --synthetic --listen [::]:4433 -i eth0 {flags}"
        );
        let script = if flags.contains("2>&1") { script } else { script.replace("trace", "info") };
        let mut server = Process::spawn(site.command(Some(&lab.server), "sh -fec").arg(script));
        eventually("the server listens", || !lab.server.run("ss -Huln sport = 4433").is_empty());
        let url = format!("192.0.2.1:4433/synthetic/1?{}", "x".repeat(1000));
        site.run(Some(&lab.client), &format!("qxdp get -k {url} --repeat 300 --max-time 60"))
            .success();
        server.signal("TERM");
        eventually("the server has stopped", || !server.is_running());
        let finished = server.finish().success();
        assert!(
            flags.contains("2>&1") || finished.stderr.contains("which could not be written"),
            "{flags}: {finished:?}"
        );
        assert_eq!(lab.server.xdp_program("eth0"), None);
    }
}

#[test]
#[ignore = "needs root"]
fn the_log_resumes_after_a_full_disk_counts_its_losses_and_is_reopened() {
    let host = Host::new().unwrap();
    let site = Site::new();
    let script = format!(
        "mkdir disk; mount -t tmpfs -o size=64m disk disk; exec '{QXDP}' serve www --synthetic --listen 127.0.0.1:4433 --access-log disk/log"
    );
    let mut server =
        Process::spawn(site.command(Some(&host), "unshare --mount sh -ec").arg(script));
    server.wait_for("listening on");
    let disk = format!("/proc/{}/cwd/disk", server.id());
    let get = |count: u32| {
        site.run(Some(&host), &format!("qxdp get -k 127.0.0.1:4433/synthetic/1 --repeat {count}"))
            .success()
    };
    let logged = |name: &str| lines(&site, &format!("{disk}/{name}"));

    // These lines are more than may wait in memory.
    site.shell(&format!("head -c 66M /dev/zero > {disk}/filler || :"));
    let long =
        format!("qxdp get -k 127.0.0.1:4433/synthetic/1?{} --repeat 2000", "x".repeat(10_000));
    site.run(Some(&host), &long).success();
    server.wait_for("cannot write the access log (No space left");
    site.shell(&format!("rm {disk}/filler"));
    let report = server.wait_for("the access log is being written again, and lost ");
    let lost: usize =
        report.split_once("lost ").unwrap().1.split(' ').next().unwrap().parse().unwrap();
    get(1);
    eventually("every line is written or counted", || logged("log").len() + lost == 2001);
    assert!(
        lost > 100
            && logged("log")
                .iter()
                .all(|line| line.matches("GET").count() == 1 && line.ends_with(" complete"))
    );

    site.shell(&format!("mv {disk}/log {disk}/log.1"));
    server.signal("HUP");
    eventually("the log is there again", || fs::exists(format!("{disk}/log")).unwrap());
    get(1);
    eventually("the new log has the line", || logged("log").len() == 1);
}

#[test]
#[ignore = "needs root"]
fn every_protocol_is_logged_as_json_and_counted_on_both_paths() {
    for path in ["-i eth0", ""] {
        let lab = Lab::pair();
        let site = Site::new();
        site.add("file", 100_000);
        let line = format!(
            "qxdp serve www --listen [::]:4433 --tcp --access-log log --access-log-format json --metrics 127.0.0.1:9100 {path}"
        );
        let mut server = Process::spawn(&mut site.command(Some(&lab.server), &line));
        server.wait_for("listening on");
        let agent = "a \"b\"\t\\ é \u{9b}[31m \u{2028}";
        for (program, protocol) in [
            ("qxdp get -k", "HTTP/3.0"),
            ("curl -ks --noproxy * --http2", "HTTP/2.0"),
            ("curl -ks --noproxy * --http1.1", "HTTP/1.1"),
        ] {
            let count = lines(&site, "log").len();
            let mut command = site.command(
                Some(&lab.client),
                &format!("{program} -o /dev/null https://192.0.2.1:4433/file?a=%22"),
            );
            Process::run(command.args([
                "-H",
                &format!("User-Agent: {agent}"),
                "-H",
                "Referer: https://a.example/",
            ]))
            .success();
            eventually("it is logged", || lines(&site, "log").len() > count);
            let line = lines(&site, "log").pop().unwrap();
            let mut record: Value = serde_json::from_str(&line).unwrap();
            assert!(
                line.is_ascii()
                    && ["time", "seconds", "client_port"].iter().all(|name| record
                        .as_object_mut()
                        .unwrap()
                        .remove(*name)
                        .is_some())
            );
            let expected = json!({
                "client": "192.0.2.2", "protocol": protocol, "method": "GET", "host": "192.0.2.1:4433", "target": "/file?a=%22",
                "status": 200, "bytes": 100_000, "complete": true, "user_agent": agent, "referrer": "https://a.example/",
            });
            assert_eq!(record, expected);
        }
        site.run(Some(&lab.client), "qxdp get -k 192.0.2.1:4433/missing");
        site.run(Some(&lab.client), "qxdp get 192.0.2.1:4433/untrusted");
        site.run(Some(&lab.client), "curl -s --noproxy * https://192.0.2.1:4433/untrusted");

        let count = |name: &str| metric(&lab.server, name);
        eventually("all have closed", || {
            count("connections{transport=\"quic\"}") + count("connections{transport=\"tcp\"}") == 0
        });
        for (protocol, requests, bytes) in
            [("h3", 2, 100_000), ("h2", 1, 100_000), ("http/1.1", 1, 100_000)]
        {
            assert_eq!(
                count(&format!("http_requests_total{{protocol=\"{protocol}\",status=\"200\"}}")),
                1
            );
            assert_eq!(
                count(&format!("http_request_duration_seconds_count{{protocol=\"{protocol}\"}}")),
                requests
            );
            assert!((bytes..bytes + 20).contains(&count(&format!(
                "http_response_bytes_total{{protocol=\"{protocol}\"}}"
            ))));
        }
        assert_eq!(count("http_requests_total{protocol=\"h3\",status=\"404\"}"), 1);
        for transport in ["quic", "tcp"] {
            let handshakes = ["completed", "failed"].map(|outcome| {
                count(&format!(
                    "handshakes_total{{transport=\"{transport}\",outcome=\"{outcome}\"}}"
                ))
            });
            assert_eq!(handshakes, [2, 1], "{transport}");
        }
        assert!(
            count("certificate_expiry_timestamp_seconds{file=\"self-signed\"}") > 0
                && count("link_up") == 1
        );
        assert_eq!(
            (count("tx_xdp_packets_total") > 0, count("response_memory_bytes")),
            (!path.is_empty(), 0)
        );
    }
}

#[test]
fn a_download_that_is_cut_behind_a_bottleneck_ends_at_once_and_is_logged_as_delivered() {
    let site = Site::new();
    site.add("file", 32 << 20);
    let (mut server, origin) = site.serve_locally("--drain-timeout 1 --access-log log");
    let relay =
        Relay::start(origin["https://".len()..].parse().unwrap(), Duration::from_millis(40), 8e6)
            .unwrap();
    let client = Process::spawn(
        &mut site
            .command(None, &format!("qxdp get -k {}/file -o copy --timeout 20", relay.address)),
    );
    await_part(&site);
    server.signal("TERM");
    assert_fails(&client.finish(), 18, "the body ended after");
    server.finish().success();

    let line = lines(&site, "log").remove(0);
    let received = site.read("copy.qxdp-part").len();
    let logged: usize = line.split(' ').nth_back(2).unwrap().parse().unwrap();
    // What was in flight at the cut arrives after the line is written.
    assert!(
        line.ends_with(" cut") && logged <= received + (64 << 10) && logged > received / 2,
        "{received} came: {line}"
    );
}

#[test]
fn with_a_state_folder_a_restarted_server_resets_its_predecessors_connections() {
    let site = Site::new();
    let flags = "--synthetic --max-rate 16mbit --workers 2 --state-dir state/keys";
    let (first, origin) = site.serve_locally(flags);
    let client = Process::spawn(
        &mut site.command(None, &format!("qxdp get -k {origin}/synthetic/1G -o copy --timeout 20")),
    );
    await_part(&site);
    drop(first);
    let line = format!("qxdp serve www --listen {} {flags}", &origin["https://".len()..]);
    let _second = Process::spawn(&mut site.command(None, &line));
    assert_fails(&client.finish(), 18, "reset by peer");
    assert_eq!(site.shell("stat -c %a state/keys state/keys/keys.json"), "700\n600\n");

    site.shell("echo '{\"version\":2}' > state/keys/keys.json");
    assert_fails(&site.run(None, &line), 1, "another release of qxdp wrote it");
}

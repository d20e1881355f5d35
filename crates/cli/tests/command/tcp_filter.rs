//! The lists and the rate of each source, over TCP.

use std::{
    io::{Read, Write},
    net::TcpStream,
    time::{Duration, Instant},
};

use qxdp_lab::{Lab, Process, eventually};

use crate::site::{Site, metric};

const CURL: &str = "curl --silent --insecure --noproxy * --max-time 30";
const REQUEST: &[u8] = b"GET / HTTP/1.1\r\nHost: lab\r\n\r\n";
const LAST_REQUEST: &[u8] = b"GET / HTTP/1.1\r\nHost: lab\r\nConnection: close\r\n\r\n";

fn serve(site: &Site, lab: &Lab, flags: &str) -> Process {
    let line = format!(
        "qxdp serve www --synthetic --listen [::]:4433 --tcp --redirect [::]:8080 \
         --metrics 127.0.0.1:9100 {flags}"
    );
    let mut server = Process::spawn(&mut site.command(Some(&lab.server), &line));
    server.wait_for("listening on");
    server
}

/// All that the redirect's port sends in answer to `requests`.
fn answers(lab: &Lab, address: &str, requests: &[u8]) -> String {
    let mut received = Vec::new();
    // The reset can arrive at any of these steps.
    if let Ok(mut stream) = lab.client.within(|| TcpStream::connect(address)) {
        stream.set_read_timeout(Some(Duration::from_secs(30))).unwrap();
        _ = stream.write_all(requests);
        _ = stream.read_to_end(&mut received);
    }
    String::from_utf8(received).unwrap()
}

#[test]
#[ignore = "needs root"]
fn a_denied_source_gets_no_byte_and_no_place_over_tcp() {
    for datapath in ["", "--interface eth0"] {
        let lab = Lab::pair();
        let site = Site::new();
        let _server =
            serve(&site, &lab, &format!("--allow 2001:db8::2 --max-connections 1 {datapath}"));
        let fetch = |host: &str| {
            site.run(Some(&lab.client), &format!("{CURL} https://{host}:4433/synthetic/9 -o copy"))
        };
        assert_eq!(answers(&lab, "192.0.2.1:8080", LAST_REQUEST), "");
        assert_ne!(fetch("192.0.2.1").code, Some(0));
        let _silent = lab.client.within(|| TcpStream::connect("192.0.2.1:4433"));
        // The scraper is not on the list, and is answered all the same.
        eventually("each is counted", || metric(&lab.server, "rx_dropped_denied_total") == 3);
        assert_eq!(metric(&lab.server, "connections{transport=\"tcp\"}"), 0);
        fetch("[2001:db8::1]").success();
    }
}

#[test]
#[ignore = "needs root"]
fn a_reload_ends_the_tcp_downloads_of_a_banned_source_and_no_others() {
    let lab = Lab::pair();
    let site = Site::new();
    site.shell("touch deny");
    let mut server = serve(&site, &lab, "--deny-file deny");
    let download = |version: &str, host: &str| {
        let line = format!(
            "{CURL} {version} --limit-rate 2M https://{host}:4433/synthetic/1G -o /dev/null"
        );
        Process::spawn(&mut site.command(Some(&lab.client), &line))
    };
    let banned = ["--http1.1", "--http2"].map(|version| download(version, "192.0.2.1"));
    let mut other = download("--http2", "[2001:db8::1]");
    eventually("the downloads run", || {
        metric(&lab.server, "handshakes_total{transport=\"tcp\",outcome=\"completed\"}") == 3
    });

    site.shell("echo 192.0.2.2 > deny");
    server.signal("HUP");
    server.wait_for("loaded 1 prefixes");
    let reloaded = Instant::now();
    while !lab.client.run("ss -Htn state established dst 192.0.2.1").is_empty() {
        assert!(reloaded.elapsed() < Duration::from_secs(2), "a download goes on");
    }
    for download in banned {
        assert_ne!(download.finish().code, Some(0));
    }
    assert_eq!(metric(&lab.server, "rx_dropped_denied_total"), 2);
    assert_eq!(metric(&lab.server, "connections{transport=\"tcp\"}"), 1);
    assert!(other.is_running());
}

#[test]
#[ignore = "needs root"]
fn each_tcp_connection_and_each_request_counts_against_the_rate() {
    let lab = Lab::pair();
    let site = Site::new();
    // A source may burst 10, and then gains one each second.
    let _server = serve(&site, &lab, "--source-rate 1");
    let dropped = || metric(&lab.server, "rx_dropped_source_rate_total") as usize;

    let text = answers(&lab, "192.0.2.1:8080", &[&REQUEST.repeat(39), LAST_REQUEST].concat());
    let redirected = text.matches("https://lab:4433/\r\n").count();
    assert!((9..20).contains(&redirected), "{text}");
    assert_eq!(text.matches("HTTP/1.1 429").count(), 40 - redirected);
    assert_eq!(dropped(), 40 - redirected);

    let connect = |_| lab.client.within(|| TcpStream::connect("[2001:db8::1]:8080"));
    let _silent: Vec<_> = (0..40).map(connect).collect();
    eventually("most are dropped", || dropped() > 60 - redirected);
    assert!((10..20).contains(&metric(&lab.server, "connections{transport=\"tcp\"}")));
}

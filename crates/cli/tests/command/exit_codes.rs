//! The released flags, exit codes, metrics and JSON fields, which must keep working.
//!
//! Add to these lists with each release. Never change or remove an entry.

use std::fs;

use qxdp_lab::{Lab, Process};
use serde_json::Value;

use crate::{
    mock::{End, Mock, status},
    site::{Site, metric},
};

const DATAPATH_FLAGS: &str = "--interface eth0 --xdp-mode auto --wait adaptive --fallback \
    --rx-ring 512 --tx-ring 256 --frame-size 2048 --batch-size 64 --memory-budget 64 \
    --no-need-wakeup --no-ipv4-checksum";
const SERVE_FLAGS: &str = "--listen [::]:4433 --cert cert.pem --key key.pem --listings --synthetic \
    --tcp=[::]:4434 --access-log log --metrics 127.0.0.1:9100 --workers 1 --cores 0 \
    --max-rate 1gbit --capture server.pcap --allow 192.0.2.0/24 --deny 198.51.100.0/24 \
    --deny-file deny --source-rate 1000000 --max-connections 10 --max-handshakes 10 \
    --max-streams 10 --max-header-size 4096 --idle-timeout 30 --drain-timeout 1 \
    --lb-host-id 002a --lb-key-file lb.key --lb-config-id 1 --lb-nonce-len 8";
const GET_FLAGS: &str = "--output copy --cacert cert.pem --continue --repeat 2 --reconnect --json \
    --connect-timeout 10 --timeout 30 --max-time 60 --capture client.pcap";
const COUNTERS: &str = "rx_xdp_packets rx_xdp_bytes rx_kernel_packets rx_kernel_bytes tx_xdp_packets \
    tx_xdp_bytes tx_kernel_packets tx_kernel_bytes rx_dropped_malformed rx_dropped_checksum \
    rx_dropped_no_socket rx_dropped_inbox_full rx_dropped_companion rx_dropped_denied \
    rx_dropped_source_rate rx_allowed rx_handed_over rx_wakeups tx_dropped_device \
    tx_dropped_no_route tx_dropped_too_large tx_dropped_other tx_blocked tx_stalls \
    tx_system_calls path_lookups path_lookups_deferred rx_dropped_no_frame \
    rx_dropped_ring_full ring_fill_empty ring_rx_invalid ring_tx_invalid ring_tx_empty";
const GAUGES: &str =
    "link_up queues frame_memory_bytes huge_page_bytes frames frames_sending frames_lost";
const GET_NUMBERS: &str = "bytes seconds goodput_mbps connect_ms connect_deviation_ms first_byte_ms \
    first_byte_deviation_ms download_ms download_deviation_ms connections xdp_share";
const DOCTOR_CHECKS: &str = "kernel driver link queues mtu xdp_modes capabilities locked_memory \
    program offloads numa interrupts busy_polling firewall";

#[test]
#[ignore = "needs root"]
fn every_flag_is_taken_and_every_metric_and_field_is_there() {
    let (lab, site) = (Lab::pair(), Site::new());
    site.shell("touch deny; openssl rand -hex 16 > lb.key");
    let json = |line: &str| {
        serde_json::from_str::<Value>(&site.run(Some(&lab.client), line).success().stdout).unwrap()
    };
    let mut server = Process::spawn(
        &mut site
            .command(Some(&lab.server), &format!("qxdp serve www {SERVE_FLAGS} {DATAPATH_FLAGS}")),
    );
    server.wait_for("listening on [::]:4433 through AF_XDP on eth0 in native mode");

    let url = "https://192.0.2.1:4433/synthetic/1K";
    let report = json(&format!("qxdp get {url} {GET_FLAGS} {DATAPATH_FLAGS}"));
    assert!(GET_NUMBERS.split(' ').all(|name| report[name].is_number()), "{report}");
    assert!(
        report["datapath"] == "native"
            && report["wait"] == "adaptive"
            && report["runs_ms"][1].is_number()
    );
    for (names, suffix) in [(COUNTERS, "_total"), (GAUGES, "")] {
        for name in names.split(' ') {
            metric(&lab.server, &format!("{name}{suffix}"));
            assert!(report["counters"][name].is_u64(), "{name}");
        }
    }
    assert_eq!(metric(&lab.server, "modes{datapath=\"native\",wait=\"adaptive\"}"), 1);

    for (mode, wait) in [("native", "block"), ("generic", "spin"), ("native", "busy-poll")] {
        let report = json(&format!(
            "qxdp get {url} -k -c -o copy -i eth0 --json --xdp-mode {mode} --wait {wait}"
        ));
        assert_eq!(report["datapath"], mode);
    }
    let zero_copy =
        json(&format!("qxdp get {url} --insecure -i eth0 --json --xdp-mode zero-copy --fallback"));
    assert_eq!(zero_copy["datapath"], "kernel");

    let report = json("qxdp doctor eth0 --json");
    assert_eq!(report["interface"], "eth0");
    for name in DOCTOR_CHECKS.split(' ') {
        let check = report["checks"]
            .as_array()
            .unwrap()
            .iter()
            .find(|check| check["name"] == name)
            .unwrap();
        assert!(["ok", "warning", "problem"].contains(&check["status"].as_str().unwrap()));
        assert!(check["summary"].is_string() && check.get("value").and(check.get("fix")).is_some());
    }
}

#[test]
#[ignore = "needs root"]
fn every_exit_code_keeps_its_meaning() {
    let (host, site) = (qxdp_lab::Host::new().unwrap(), Site::new());
    host.enter();
    let mock = Mock::new(|request| match request.uri().path() {
        "/fine" => (status(200), b"fine".into(), End::Finish),
        "/short" => (status(200).header("content-length", 10), b"12345".into(), End::Finish),
        "/stall" => (status(200), b"12345".into(), End::Stall),
        "/loop" => (status(302).header("location", "/loop"), Vec::new(), End::Finish),
        _ => (status(404), Vec::new(), End::Finish),
    });
    let (_full, full) = site.serve_locally("--max-connections 1 --synthetic");
    let mut holder = Process::spawn(
        &mut site.command(None, &format!("qxdp get -k {full}/synthetic/1G -o held")),
    );
    qxdp_lab::eventually("the one place is taken", || {
        fs::metadata(site.path("held.qxdp-part")).is_ok_and(|file| file.len() > 0)
    });
    holder.signal("STOP");
    let origin = &mock.origin;
    for (arguments, code) in [
        (format!("get -k {origin}/fine"), 0),
        ("completions bash".into(), 0),
        ("doctor lo".into(), 1),
        ("serve missing --listen 127.0.0.1:0".into(), 1),
        ("get".into(), 2),
        (format!("get -k {origin}/fine --rx-ring 3"), 2),
        ("get https://missing.example/".into(), 6),
        (format!("get -k {full}/synthetic/1"), 7),
        (format!("get -k {origin}/short"), 18),
        (format!("get -k {origin}/missing"), 22),
        (format!("get -k {origin}/fine -o /dev/full"), 23),
        (format!("get -k {origin}/stall --max-time 0.5"), 28),
        (format!("get -k {origin}/loop"), 47),
        (format!("get --cacert cert.pem {origin}/fine"), 60),
    ] {
        let finished = site.run(Some(&host), &format!("qxdp {arguments}"));
        assert_eq!(finished.code, Some(code), "{arguments}: {finished:?}");
    }
}

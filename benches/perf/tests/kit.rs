//! The measuring kit runs, and says what it could not measure. No test here judges a speed.

use std::{
    fs,
    io::{BufRead, BufReader},
    process::{Child, Command, Stdio},
    sync::Mutex,
};

use qxdp_lab::{Lab, Process};
use serde_json::Value;

const PERF: &str = env!("CARGO_BIN_EXE_qxdp-perf");
/// A busy machine can stall a role for a tenth of a second, and a run must still see traffic.
const MILLISECONDS: &str = "1000";
const SERVER: &str = "192.0.2.1:4433";

/// Runs a benchmark on two named namespaces, which a private `/run` takes with it.
fn on_two_hosts(name: &str) -> Value {
    let script = format!(
        "mount -t tmpfs run /run; ip netns add a; ip netns add b
         ip -n a link add left type veth peer name right netns b
         ip -n a address add 198.51.100.1/24 dev left; ip -n a link set left up
         ip -n b address add 198.51.100.2/24 dev right; ip -n b link set right up
         exec '{PERF}' bench {name} --json --rounds 1 --milliseconds {MILLISECONDS} \
             --server-address 198.51.100.1 \
             --server-prefix 'ip netns exec a' --server-interface left \
             --client-prefix 'ip netns exec b' --client-interface right"
    );
    serde_json::from_str(
        &Process::run(Command::new("unshare").args(["--mount", "sh", "-ec", &script]))
            .success()
            .stdout,
    )
    .unwrap()
}

/// Runs one short round in the benchmark's own namespaces.
fn in_a_lab(arguments: &[&str]) -> Value {
    // A lab finds its NAPI threads by looking for new ones, so two at once would mix them up.
    static TURN: Mutex<()> = Mutex::new(());
    let _turn = TURN.lock();
    let mut command = Command::new(PERF);
    command
        .args(["bench", "--json", "--rounds", "1", "--milliseconds", MILLISECONDS])
        .args(arguments);
    serde_json::from_str(&Process::run(&mut command).success().stdout).unwrap()
}

/// A server role, which ends when it is dropped.
struct Server(Child);

impl Server {
    fn start(lab: &Lab, line: &str) -> Self {
        let mut command = lab.server.command(PERF);
        command.args(line.split(' ')).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut server = Self(command.spawn().unwrap());
        let mut ready = String::new();
        BufReader::new(server.0.stdout.as_mut().unwrap()).read_line(&mut ready).unwrap();
        assert!(ready.contains("client_flags"), "{ready}");
        server
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        _ = self.0.kill();
        _ = self.0.wait();
    }
}

/// Runs a client role to its end, and returns its report.
fn run_client(lab: &Lab, line: &str) -> Value {
    let output = Process::run(lab.client.command(PERF).args(line.split(' '))).success().stdout;
    serde_json::from_str(output.lines().last().unwrap()).unwrap()
}

#[track_caller]
fn assert_positive(object: &Value, names: &[&str]) {
    for name in names {
        let value = object[name].get("median").unwrap_or(&object[name]);
        assert!(value.as_f64() > Some(0.0), "{name} in {object}");
    }
}

#[test]
#[ignore = "needs root"]
fn a_comparison_runs_through_command_prefixes() {
    let report = on_two_hosts("requests");
    assert!(
        report["link"] == "real hosts" && report["ratios"]["kernel"].as_f64() > Some(0.0),
        "{report}"
    );
    assert_eq!(report["runs"]["xdp"][0]["server"]["datapath"], "native");
    for (contestant, end) in [("xdp", "server"), ("kernel", "client")] {
        for cost in ["cpu_us_per_packet", "cpu_seconds_per_gib", "system_calls_per_packet"] {
            assert!(
                report["results"][contestant][end][cost].as_f64() > Some(0.0),
                "{contestant} {end} {cost}"
            );
        }
    }
}

#[test]
#[ignore = "needs root"]
fn what_cannot_be_measured_is_unavailable_and_not_a_number() {
    let report = on_two_hosts("interrupts");
    assert!(report["unavailable"].is_string() && report["results"].is_null(), "{report}");
}

#[test]
#[ignore = "needs root"]
fn only_the_jumbo_contestants_send_jumbo_packets() {
    let report = in_a_lab(&["bulk-jumbo"]);
    assert_positive(&report["ratios"], &["xdp-1500", "kernel"]);
    for (contestant, is_jumbo) in [("xdp", true), ("xdp-1500", false), ("kernel", true)] {
        let run = &report["runs"][contestant][0];
        let [bytes, packets] = [&run["client"]["bytes"][0], &run["server"]["packets"]];
        let each = bytes.as_f64().unwrap() / packets.as_f64().unwrap();
        assert_eq!(each > 3000.0, is_jumbo, "{contestant}: {each} bytes a packet");
    }
}

#[test]
#[ignore = "needs root"]
fn a_million_peers_get_echoes_while_routes_change() {
    let report = in_a_lab(&["udp-peers"]);
    assert_positive(&report["ratios"], &["one-gateway", "two-gateways"]);
    assert_eq!(report["runs"]["one-peer"][0]["route_changes"], 0);
    for case in ["one-gateway", "two-gateways"] {
        let results = &report["results"][case];
        assert_positive(results, &["value", "peak_resident_mib"]);
        assert_positive(&report["runs"][case][0], &["route_changes"]);
        let counters = &report["runs"][case][0]["server"]["counters"];
        for direction in ["rx", "tx"] {
            let packets = |path| counters[format!("{direction}_{path}_packets")].as_u64();
            let by_kernel = packets("kernel").unwrap_or(0);
            assert!(packets("xdp") > Some(100 * by_kernel), "{case}, {direction}: {counters}");
        }
        for name in ["xdp_share_of_replies", "route_lookups_per_second", "generator_core_share"] {
            assert!(results[name]["median"].is_number(), "{name} in {results}");
        }
    }
}

#[test]
#[ignore = "needs root"]
fn behind_ufw_both_works_are_compared_with_an_open_host() {
    let report = in_a_lab(&["firewall"]);
    assert_positive(&report["ratios"], &["open", "open-100000-flows"]);
    let share = |name: &str| report["results"][name]["shares"]["fallback"].as_f64().unwrap();
    assert!(share("ufw") < 0.01 && share("ufw") > share("open"), "{report}");
}

#[test]
#[ignore = "needs root"]
fn a_thousand_sockets_are_compared_with_one() {
    let report = in_a_lab(&["sockets"]);
    assert_positive(&report["ratios"], &["one-of-1000", "all-of-1000"]);
    assert_positive(&report["results"]["all-of-1000"], &["value", "cpu_us_per_echo"]);
}

#[test]
#[ignore = "needs root"]
fn loopback_passes_through_our_sockets_and_its_baseline_does_not() {
    let report = in_a_lab(&["loopback"]);
    assert_positive(&report["ratios"], &["kernel", "fallback/kernel", "fallback-rules/kernel"]);
    for contestant in ["xdp", "fallback", "fallback-rules", "kernel"] {
        let run = &report["runs"][contestant][0];
        for end in [&run["server"], &run["client"]["usage"]] {
            assert!(
                end["queues"] == u64::from(contestant == "xdp") && end["xdp_share"] == 0.0,
                "{contestant}: {end}"
            );
            let is_counted = end["counters"]["tx_kernel_packets"].is_number();
            assert_eq!(is_counted, contestant != "kernel", "{contestant}: {end}");
        }
    }
}

#[test]
#[ignore = "needs root"]
fn short_connections_are_compared_with_the_kernel_and_under_a_flood() {
    let report = in_a_lab(&["tcp"]);
    assert_positive(&report["ratios"], &["kernel", "4000/kernel", "burn/kernel", "wrk/kernel"]);
    assert_positive(&report["cpu_us_per_packet"], &["400", "4000"]);
    assert_eq!(report["runs"]["kernel"][0]["server"]["counters"], serde_json::json!({}));

    let report = in_a_lab(&["tcp-flood", "--flood-rate", "2000"]);
    assert_positive(&report["ratios"], &["unfiltered", "quiet"]);
    for case in ["filtered", "unfiltered"] {
        let counters = &report["runs"][case][0]["server"]["counters"];
        assert_eq!(counters["rx_dropped_denied"].is_number(), case == "filtered", "{counters}");
    }
}

#[test]
#[ignore = "needs root"]
fn only_one_contestant_offloads_its_checksums() {
    let report = in_a_lab(&["offload-in-place"]);
    for contestant in ["offload", "software"] {
        let usage = &report["runs"][contestant][0]["client"]["usage"];
        assert_eq!(usage["checksum_offload"], contestant == "offload");
    }
}

#[test]
#[ignore = "needs root"]
fn shares_account_for_every_connection() {
    let report = in_a_lab(&["shares"]);
    for case in ["xdp-capped", "xdp", "fallback-capped", "fallback", "kernel"] {
        let results = &report["results"][case];
        assert_positive(results, &["jain_index", "goodput_mbps"]);
        assert!(
            results["failed"]["max"].is_number() && results["without_a_byte"]["max"].is_number()
        );
        assert_eq!(report["runs"][case][0]["client"]["bytes"].as_array().unwrap().len(), 1000);
    }
}

#[test]
#[ignore = "needs root"]
fn the_worst_case_of_the_chosen_paths_counts_and_a_shared_path_has_shares() {
    let flags = "wan --path policed,shared-40ms --file long --client gtlsclient --long-seconds 1";
    let report = in_a_lab(&flags.split(' ').collect::<Vec<_>>());
    let policed = "policed, long file, to gtlsclient";
    let shared = "shared-40ms, long file, to gtlsclient";
    assert_eq!(report["results"].as_object().unwrap().len(), 2, "{report}");

    let ratio = |name: &str| report["ratios"][name].as_f64().unwrap();
    assert_eq!(ratio("best"), ratio(policed).min(ratio(shared)));
    assert_eq!(ratio("best-unshared"), ratio(policed));
    assert!(ratio("best") <= ratio("gtlsserver"));
    for server in ["qxdp", "gtlsserver", "gtlsserver --cc=bbr2"] {
        let alone = &report["results"][policed][server];
        assert_positive(alone, &["value", "server_cpu_seconds"]);
        assert!(alone["share"].is_null() && alone["mean_wait_ms"]["max"] == 0.0, "{alone}");
        assert!(alone["value"]["max"].as_f64() < Some(10.6), "{alone}");
        let beside = &report["results"][shared][server];
        assert_positive(beside, &["value", "mean_wait_ms", "share"]);
        assert!(beside["share"]["max"].as_f64() < Some(1.0), "{beside}");
    }
}

#[test]
#[ignore = "needs root"]
fn another_build_plays_both_ends_of_its_own_turn() {
    let folder = tempfile::tempdir().unwrap();
    let other = folder.path().join("other");
    // A script that this process wrote could not be run while another test's child held it open.
    let script = format!("#!/bin/sh\necho $1 >> \"$0.log\"\nexec '{PERF}' \"$@\"");
    let write = r#"printf %s "$1" > "$0"; chmod +x "$0""#;
    Process::run(Command::new("sh").args(["-ec", write]).arg(&other).arg(script)).success();
    for (name, ratio) in [("latency", "against"), ("fairness", "jain_index")] {
        let report = in_a_lab(&[name, "--against", other.to_str().unwrap()]);
        assert_positive(&report["ratios"], &[ratio]);
    }
    let roles = fs::read_to_string(other.with_extension("log")).unwrap();
    assert_eq!(roles, "server\nclient\n".repeat(2));
}

#[test]
#[ignore = "needs root"]
fn the_demo_compares_three_works_and_checks_its_downloads() {
    let output = Process::run(Command::new(PERF).arg("demo")).success().stdout;
    let rows = output.lines().filter(|line| line.ends_with('x') && line.contains("x "));
    assert_eq!(rows.count(), 3, "{output}");
    assert!(output.contains("512 MiB match") && output.contains("AF_XDP alone"), "{output}");
    let (_, last) = output.split_once("In the last, ").unwrap();
    assert!(last.split('%').next().unwrap().parse::<f64>().unwrap() >= 99.0, "{output}");
}

#[test]
#[ignore = "needs root"]
fn without_capabilities_the_demo_says_why_and_uses_loopback() {
    let mut command = Command::new("setpriv");
    command.args(["--bounding-set=-all", "--inh-caps=-all", PERF, "demo"]);
    let demo = Process::run(&mut command).success();
    assert!(demo.stderr.contains("AF_XDP cannot be had here"), "{}", demo.stderr);
    assert!(demo.stdout.contains("over loopback") && demo.stdout.contains("512 MiB match"));
}

/// Whether a load is sustained depends on the machine, so this runs the roles of `threads` alone.
#[test]
#[ignore = "needs root"]
fn every_message_between_a_hub_and_its_spokes_arrives() {
    for work in ["fan-out", "ingest"] {
        let lab = Lab::pair();
        let load = format!("--work {work} --connections 60 --rate 10 --len 4096");
        let hub = format!("hub {load} --stack xdp --interface eth0 --listen {SERVER}");
        let _hub = Server::start(&lab, &hub);
        let spokes = format!("spokes {load} --stack kernel --target {SERVER} --milliseconds 200");
        let outcome = run_client(&lab, &spokes);
        assert!(outcome["traffic"]["sent"] == 300 && outcome["requests"] == 300, "{outcome}");
    }
}

/// Whether paths stay full depends on the machine, so this runs the roles of `viewers` alone.
#[test]
#[ignore = "needs root"]
fn viewers_keep_to_their_paths_and_ignore_the_request_for_fewer_acks() {
    let lab = Lab::pair();
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("file");
    qxdp_lab::write_random_file(&file, 16 << 20).unwrap();
    let server = format!("server --stack kernel --listen {SERVER} --file-mib 16");
    let _server = Server::start(&lab, &server);
    let viewers = format!(
        "viewers --target {SERVER} --viewers 4 --milliseconds 2000 --file {}",
        file.display()
    );
    let viewing = run_client(&lab, &viewers);

    let number = |value: &Value| value.as_f64().unwrap();
    for bytes in viewing["bytes"].as_array().unwrap() {
        // The bytes that wait behind a loss at the start are counted late, so this leaves room.
        let bits_per_second = 8.0 * number(bytes) / number(&viewing["seconds"]);
        assert!(bits_per_second > 0.0 && bits_per_second < 4e6, "{viewing}");
    }
    // A viewer that obeyed the server would acknowledge each packet, a millisecond after it came.
    let packets_per_ack = number(&viewing["received_packets"]) / number(&viewing["sent_packets"]);
    assert!(packets_per_ack > 1.2 && packets_per_ack < 2.5, "{viewing}");
}

#[test]
fn a_benchmark_that_cannot_compare_builds_says_so() {
    let refused = Process::run(Command::new(PERF).args(["bench", "rules", "--against", PERF]));
    assert!(refused.code == Some(1) && refused.stderr.contains("drop --against"));
}

#[test]
fn the_generator_needs_a_target_and_a_bound_and_accounts_for_every_packet() {
    let generate = |flags: &str| {
        Process::run(
            Command::new(PERF).args(["generate", "--stack", "kernel"]).args(flags.split(' ')),
        )
    };
    assert_eq!([generate("--count 1").code, generate("--target 127.0.0.1:9").code], [Some(2); 2]);

    // This reflector loses every tenth packet, and swaps the first two.
    let reflector = std::net::UdpSocket::bind("127.0.0.1:0").unwrap();
    let target = reflector.local_addr().unwrap();
    std::thread::spawn(move || {
        let mut packet = [0; 64];
        let mut first = [0; 64];
        while let Ok((_, peer)) = reflector.recv_from(&mut packet) {
            match u64::from_be_bytes(*packet.first_chunk().unwrap()) {
                0 => first = packet,
                1 => _ = [packet, first].map(|packet| reflector.send_to(&packet, peer)),
                serial if serial % 10 == 9 => {}
                _ => _ = reflector.send_to(&packet, peer),
            }
        }
    });
    let output = generate(&format!("--target {target} --rate 100 --count 30")).success().stdout;
    let traffic =
        &serde_json::from_str::<Value>(output.lines().last().unwrap()).unwrap()["traffic"];
    assert!(
        traffic["sent"] == 30 && traffic["lost"] == 3 && traffic["reordered"] == 1,
        "{traffic}"
    );
    assert!(traffic["rate_error"].is_number() && traffic["gap_error"]["p99_us"].is_number());
}

//! The measuring kit runs, and says what it could not measure. No test here judges a speed.

use std::process::Command;

use qxdp_lab::Process;
use serde_json::Value;

const PERF: &str = env!("CARGO_BIN_EXE_qxdp-perf");

/// Runs a benchmark on two named namespaces, which a private `/run` takes with it.
fn on_two_hosts(name: &str) -> Value {
    let script = format!(
        "mount -t tmpfs run /run; ip netns add a; ip netns add b
         ip -n a link add left type veth peer name right netns b
         ip -n a address add 198.51.100.1/24 dev left; ip -n a link set left up
         ip -n b address add 198.51.100.2/24 dev right; ip -n b link set right up
         exec '{PERF}' bench {name} --json --rounds 1 --milliseconds 300 --server-address 198.51.100.1 \
             --server-prefix 'ip netns exec a' --server-interface left --client-prefix 'ip netns exec b' --client-interface right"
    );
    serde_json::from_str(
        &Process::run(Command::new("unshare").args(["--mount", "sh", "-ec", &script]))
            .success()
            .stdout,
    )
    .unwrap()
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
        let (mut packet, mut first) = ([0; 64], [0; 64]);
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

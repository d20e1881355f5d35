//! `qxdp doctor`.

use std::process::Command;

use qxdp_lab::{Lab, Process, new_user};
use serde_json::{Value, json};

use crate::site::{Site, as_user};

#[test]
#[ignore = "needs root"]
fn the_doctor_changes_nothing_and_its_fixes_work() {
    let lab = Lab::with_queues(4);
    let site = Site::new();
    lab.server.run("ip link set eth0 down mtu 9000");
    let examine = |command: &mut Command| {
        let finished = Process::run(command);
        let report: Value = serde_json::from_str(&finished.stdout).unwrap();
        let check = move |name: &str| {
            report["checks"]
                .as_array()
                .unwrap()
                .iter()
                .find(|check| check["name"] == name)
                .unwrap()
                .clone()
        };
        (finished.code, check)
    };
    let doctor = || site.command(Some(&lab.server), "qxdp doctor eth0 --json");

    let before = lab.server.run("ip -d link; ethtool -k eth0");
    let (code, check) = examine(&mut doctor());
    assert_eq!((code, lab.server.run("ip -d link; ethtool -k eth0")), (Some(0), before));
    assert!(
        check("driver")["value"] == "veth"
            && check("queues")["value"]["rx"] == 4
            && check("mtu")["value"] == 9000
    );
    assert_eq!(check("xdp_modes")["value"], serde_json::json!(["native", "generic"]));
    assert!(check("irq_suspend")["value"] == "impossible" && check("tx_checksum")["value"] == true);
    assert!(check("firewall")["status"] == "ok");
    for name in [
        "kernel",
        "offloads",
        "numa",
        "interrupts",
        "busy_polling",
        "irq_suspend",
        "tx_checksum",
        "program",
        "capabilities",
        "mtu",
        "netfilter",
    ] {
        assert_eq!(check(name)["status"], "ok", "{name}");
    }
    lab.server.run(check("link")["fix"].as_str().unwrap());
    assert_eq!(examine(&mut doctor()).1("link")["status"], "ok");

    let _server = site.serve(&lab.server, "");
    let (code, check) =
        examine(&mut as_user(&site, &lab.server, new_user(), &[], 4096, "doctor eth0 --json"));
    assert_eq!(code, Some(1));
    for name in ["program", "capabilities", "locked_memory"] {
        assert!(check(name)["status"] == "problem" && check(name)["fix"].is_string(), "{name}");
    }
    assert!(site.run(Some(&lab.server), "qxdp doctor eth0").stdout.contains("\"quinn_xdp\" (id"));
}

#[test]
#[ignore = "needs root"]
fn the_doctor_names_the_kinds_of_rule_that_concern_a_port() {
    let lab = Lab::pair();
    let site = Site::new();
    lab.server.run(
        "nft 'table inet wall {
            chain pre { type nat hook prerouting priority 0; udp dport 1 redirect to :9; }
            chain in { type filter hook input priority 0; udp dport 2 jump checks; tcp dport 4 drop; }
            chain checks { ip saddr 198.51.100.0/24 reject; }
            chain out { type filter hook output priority 0; udp sport 3 udp sport set 9; udp sport 5 ip dscp set 8; }
        }'",
    );
    for (port, inbound, outbound, cause) in [
        (1, "tracked", "tracked", Some("DNAT, redirect or tproxy rules")),
        (2, "tracked", "direct", Some("firewall rules that judge flows")),
        (3, "kernel", "kernel", Some("stateless NAT rules")),
        (4, "direct", "direct", None),
        (5, "direct", "kernel", Some("firewall rules that change packets")),
    ] {
        let output = site
            .run(Some(&lab.server), &format!("qxdp doctor eth0 --json --port {port}"))
            .success();
        let report: Value = serde_json::from_str(&output.stdout).unwrap();
        let check = report["checks"]
            .as_array()
            .unwrap()
            .iter()
            .find(|check| check["name"] == "netfilter")
            .unwrap();
        let value = &check["value"];
        let found =
            [&value["inbound"]["treatment"], &value["outbound"]["treatment"], &value["cause"]];
        assert_eq!(json!(found), json!([inbound, outbound, cause]), "port {port}");
        let is_in_kernel = [inbound, outbound].contains(&"kernel");
        assert_eq!(value["treatment"] == "kernel", is_in_kernel, "port {port}");
        assert_eq!(check["status"], if is_in_kernel { "warning" } else { "ok" }, "port {port}");
        assert!(check["summary"].as_str().unwrap().contains(cause.unwrap_or("no policy")));
    }
}

#[test]
#[ignore = "needs root"]
fn trying_reports_each_mode_without_an_address_and_leaves_nothing_attached() {
    let lab = Lab::pair();
    let site = Site::new();
    let name = "enx020000c0ffee";
    lab.client.run(&format!(
        "ip link set eth0 down; ip link set eth0 name {name} address 02:00:00:c0:ff:ee up"
    ));
    lab.wait_for_carrier().unwrap();
    let _server = site.serve(&lab.server, "--synthetic");
    let doctor = |flags: &str| {
        let finished = site.run(Some(&lab.client), &format!("qxdp doctor {name} --try {flags}"));
        assert!(
            finished.stderr.starts_with("Trying each mode")
                && finished.stderr.contains("may reset its link")
        );
        assert_eq!(lab.client.xdp_program(name), None);
        finished
    };
    let trials = |flags: &str, code| {
        let finished = doctor(&format!("--json --cacert cert.pem {flags}"));
        for address in ["192.0.2.", "2001:db8", "c0ffee", "c0:ff:ee"] {
            assert!(
                !finished.stdout.contains(address) && finished.code == Some(code),
                "{finished:?}"
            );
        }
        serde_json::from_str::<Value>(&finished.stdout).unwrap()["trials"]
            .as_array()
            .unwrap()
            .clone()
    };

    let tried = trials("--peer https://192.0.2.1:4433/synthetic/16M", 0);
    let outcomes: Vec<_> =
        tried.iter().map(|trial| json!([trial["mode"], trial["datapath"]])).collect();
    let expected = json!([
        ["off", "kernel"],
        ["auto", "native"],
        ["zero-copy", null],
        ["native", "native"],
        ["generic", "generic"]
    ]);
    assert_eq!(json!(outcomes), expected);
    assert!(tried[2]["error"].as_str().unwrap().contains("offers no zero-copy"));
    for trial in tried.iter().filter(|trial| trial["error"].is_null()) {
        let share = trial["download"]["xdp_share"].as_f64().unwrap();
        assert!(
            trial["download"]["bytes"] == 16 << 20 && (share > 0.9) == (trial["mode"] != "off"),
            "{trial}"
        );
        assert!(
            ["open_ms", "carrier_ms", "close_ms"].iter().all(|time| trial[time].is_f64()),
            "{trial}"
        );
    }

    let failed = trials("--peer https://192.0.2.1:4433/missing", 1);
    assert_eq!(failed[1]["download"]["error"], "HTTP error");
    assert!(doctor("").success().stdout.contains("tried    native         native; opened in "));
}

#[test]
#[ignore = "needs root"]
fn the_forecast_is_kernel_where_only_generic_mode_is_left() {
    let lab = Lab::with_queues(2);
    let site = Site::new();
    lab.server.run("ip link add bridge0 up type bridge");
    let _sharer = site.serve(&lab.server, "--queues 0 --xdp-mode generic");
    for (arguments, cause) in
        [("bridge0", "offers no native XDP"), ("eth0 --queues 1", "held in generic mode")]
    {
        let report = site.run(Some(&lab.server), &format!("qxdp doctor {arguments}")).success();
        let line = report.stdout.lines().find(|line| line.contains("xdp modes")).unwrap();
        assert!(line.starts_with("warning") && line.contains("should come to kernel"), "{line}");
        assert!(line.contains(cause), "{line}");
    }
}

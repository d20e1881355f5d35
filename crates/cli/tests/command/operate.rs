//! Privileges, captures, metrics, the filter and signals.

use std::{fs, thread, time::Duration};

use qxdp_lab::{Host, Lab, Process, eventually, new_user};

use crate::site::{CAPABILITIES, QXDP, Site, as_user, assert_fails, metric, stop_fast};

#[test]
#[ignore = "needs root"]
fn a_missing_capability_or_memory_limit_is_named_with_its_fix() {
    let lab = Lab::pair();
    let site = Site::new();
    let serve = |held: &[&str], memlock| {
        Process::run(&mut as_user(
            &site,
            &lab.server,
            new_user(),
            held,
            memlock,
            "serve www --listen [::]:4433 -i eth0 --xdp-mode native",
        ))
    };
    for missing in CAPABILITIES {
        let held: Vec<_> = CAPABILITIES.into_iter().filter(|name| *name != missing).collect();
        let text = format!(
            "needs CAP_{}, which this process lacks: run it as root, or run `sudo setcap",
            missing.to_uppercase()
        );
        assert_fails(&serve(&held, 8 << 20), 1, &text);
    }
    assert_fails(&serve(&CAPABILITIES, 64 << 10), 1, "RLIMIT_MEMLOCK is 64 KiB");
    assert_eq!(lab.server.xdp_program("eth0"), None);

    let mut fallback = Process::spawn(&mut as_user(
        &site,
        &lab.server,
        new_user(),
        &[],
        0,
        "serve www --listen [::]:4433 -i eth0 --fallback",
    ));
    fallback.wait_for("using a kernel socket, because AF_XDP needs CAP_NET_RAW");
    fallback.wait_for("through a kernel socket");
}

#[test]
#[ignore = "needs root"]
fn three_capabilities_and_8_mib_serve_on_any_number_of_queues() {
    let site = Site::new();
    let flags = "serve www --listen [::]:4433 -i eth0 --synthetic --cert cert.pem --key key.pem";
    let start = |lab: &Lab, held: &[&str], mode: &str| {
        let flags = format!("{flags} --xdp-mode {mode}");
        Process::spawn(&mut as_user(&site, &lab.server, new_user(), held, 8 << 20, &flags))
    };
    for (queues, mode, path) in
        [(63, "native", "AF_XDP"), (128, "native", "AF_XDP"), (256, "auto", "a kernel socket")]
    {
        let lab = Lab::with_queues(queues);
        let mut server = start(&lab, &CAPABILITIES, mode);
        let warning = server.wait_for("cap_bpf,cap_ipc_lock+ep");
        assert!(warning.contains("RLIMIT_MEMLOCK is 8192 KiB"), "{warning}");
        server.wait_for(&format!("through {path}"));
        site.run(Some(&lab.client), "qxdp get -k --json https://192.0.2.1:4433/synthetic/4M")
            .success();
        if path == "AF_XDP" {
            stop_fast(server);
        }
    }

    let lab = Lab::with_queues(256);
    let mut advised = start(&lab, &["net_raw", "net_admin", "bpf", "ipc_lock"], "auto");
    advised.wait_for("through AF_XDP");
    assert!(!advised.output().contains("RLIMIT_MEMLOCK"), "{}", advised.output());
}

#[test]
#[ignore = "needs root"]
fn a_user_namespace_is_named_once_as_the_cause() {
    let host = Host::new().unwrap();
    let site = Site::new();
    site.shell(&format!(
        "echo 'ip link add eth0 up type veth peer name peer; exec {QXDP} \"$@\"' > contained"
    ));
    let contained = |arguments: &str| {
        site.command(Some(&host), &format!("unshare -Urn sh -e contained {arguments}"))
    };
    let serve = "serve www --listen [::]:4433 -i eth0 --cert cert.pem --key key.pem";
    let refused = Process::run(&mut contained(serve));
    assert_fails(&refused, 1, "in a user namespace");
    assert!(!refused.stderr.contains("setcap"), "{refused:?}");

    let mut fallback = Process::spawn(&mut contained(&format!("{serve} --fallback")));
    fallback.wait_for("through a kernel socket");
    assert_eq!(fallback.output().matches("in a user namespace").count(), 1);

    let doctor = Process::run(&mut contained("doctor eth0"));
    assert_eq!(doctor.code, Some(1));
    assert!(doctor.stdout.contains("user namespace") && !doctor.stdout.contains("cap_bpf+ep"));
}

#[test]
#[ignore = "needs root"]
fn frames_are_left_out_of_core_dumps() {
    let lab = Lab::with_queues(2);
    let site = Site::new();
    for flags in ["", "--checksum-offload"] {
        let server = site.serve(&lab.server, flags);
        let maps = fs::read_to_string(format!("/proc/{}/smaps", server.id())).unwrap();
        // The frames of each queue are the only shared anonymous mappings.
        let frames: Vec<_> = maps.split("/dev/zero").skip(1).collect();
        assert_eq!(frames.len(), 2);
        for mapping in frames {
            let line = mapping.lines().find(|line| line.starts_with("VmFlags:")).unwrap();
            assert!(line.contains(" dd"), "with {flags:?}, {line}");
        }
    }
}

#[test]
#[ignore = "needs root"]
fn generic_mode_and_rules_that_keep_all_traffic_in_the_kernel_are_warned_of() {
    let lab = Lab::pair();
    let site = Site::new();
    lab.server.run(
        "nft 'table inet wall {
            chain in { type filter hook input priority 0; udp dport 4433 limit rate over 9/second drop; }
            chain out { type route hook output priority 0; udp sport 4433 meta mark set 1; }
            chain post { type nat hook postrouting priority 0; masquerade; }
        }'",
    );
    let mut server = site.serve(&lab.server, "--xdp-mode generic");
    let treatment = server.wait_for("UDP port 4433: receiving stays in the kernel");
    assert!(
        treatment.contains("limits or quotas") && treatment.contains("by a mark"),
        "{treatment}"
    );
    for text in ["turns GRO off", "nothing takes AF_XDP"] {
        assert!(server.wait_for(text).contains(" WARN "));
    }
}

#[test]
#[ignore = "needs root"]
fn the_program_of_an_ordinary_user_has_its_name_and_its_holder_is_named() {
    let lab = Lab::pair();
    let site = Site::new();
    let flags = "serve www --listen [::]:4433 -i eth0";
    let mut server =
        Process::spawn(&mut as_user(&site, &lab.server, new_user(), &CAPABILITIES, 8 << 20, flags));
    server.wait_for("through AF_XDP");
    let second = site.run(Some(&lab.server), "qxdp serve www --listen [::]:4434 -i eth0");
    assert_fails(&second, 1, "program \"quinn_xdp\" (id");
    assert_fails(&second, 1, &format!("stop process {} (\"program\")", server.id()));
}

#[test]
#[ignore = "needs root"]
fn an_ordinary_user_serves_with_no_capability_left_and_follows_changes() {
    let lab = Lab::routed();
    let site = Site::new();
    site.shell("touch deny; chmod a+r deny");
    let flags = "serve www --listen [::]:4433 -i eth0 --xdp-mode native --synthetic --cert cert.pem --key key.pem --workers 2 --deny-file deny --access-log - --capture /dev/null";
    let mut server =
        Process::spawn(&mut as_user(&site, &lab.server, new_user(), &CAPABILITIES, 8 << 20, flags));
    server.wait_for("through AF_XDP on eth0 in native mode");
    site.get(&lab.client, "https://192.0.2.1:4433/synthetic/16M");

    let threads: Vec<_> = fs::read_dir(format!("/proc/{}/task", server.id())).unwrap().collect();
    assert!(threads.len() >= 6);
    for thread in threads {
        let status = fs::read_to_string(thread.unwrap().path().join("status")).unwrap();
        for set in ["CapInh", "CapPrm", "CapEff", "CapAmb"] {
            assert!(status.contains(&format!("{set}:\t0000000000000000")), "{status}");
        }
    }

    lab.router().run("ip link set to-server address 02:00:00:00:00:09; ip address add 192.0.2.253/24 dev to-server");
    lab.server.run("ip route replace default via 192.0.2.253; ip -6 neighbour flush all; ip address add 192.0.2.9/24 dev eth0");
    let report =
        site.run(Some(&lab.client), "qxdp get -k https://192.0.2.9:4433/synthetic/16M --json");
    report.success();
    site.shell("echo 203.0.113.0/24 > deny");
    server.signal("HUP");
    server.wait_for("loaded 1 prefixes");
    assert_eq!(lab.server.kernel_udp_datagrams().0, 0);
    stop_fast(server);
}

#[test]
#[ignore = "needs root"]
fn an_idle_server_uses_under_one_percent_of_a_core() {
    let lab = Lab::pair();
    let site = Site::new();
    let server = site.serve(&lab.server, "--synthetic");
    site.get(&lab.client, "https://192.0.2.1:4433/synthetic/16M");
    let used = || -> u64 {
        let threads = fs::read_dir(format!("/proc/{}/task", server.id())).unwrap();
        let times = threads
            .filter_map(|thread| fs::read_to_string(thread.ok()?.path().join("schedstat")).ok());
        times.map(|times| times.split(' ').next().unwrap().parse::<u64>().unwrap()).sum()
    };
    thread::sleep(Duration::from_secs(1));
    let before = used();
    thread::sleep(Duration::from_secs(3));
    assert!(before > 0 && used() - before < 30_000_000, "{} ns", used() - before);
}

#[test]
#[ignore = "needs root"]
fn busy_polling_works_or_says_that_it_spins_instead() {
    let lab = Lab::pair();
    let site = Site::new();
    let _server = site.serve(&lab.server, "--synthetic");
    let (report, client) =
        site.get(&lab.client, "https://192.0.2.1:4433/synthetic/16M --wait busy-poll");
    // Whether veth has a NAPI id depends on the kernel.
    let expected =
        if client.stderr.contains("has no NAPI id, so it spins") { "spin" } else { "busy-poll" };
    assert_eq!(report["wait"], expected);
    assert!(expected == "spin" || lab.client.kernel_counter("TcpExtBusyPollRxPackets") > 0);
}

#[test]
#[ignore = "needs root"]
fn tshark_decrypts_captures_of_both_directions() {
    let lab = Lab::pair();
    let site = Site::new();
    fs::write(site.path("www/note.txt"), "a secret sentence").unwrap();
    let serve = "env SSLKEYLOGFILE=server.keys qxdp serve www --listen [::]:4433 -i eth0 --xdp-mode native --capture server.pcap";
    let mut server = Process::spawn(&mut site.command(Some(&lab.server), serve));
    server.wait_for("through AF_XDP");
    for (name, flags) in [("xdp", "-i eth0"), ("kernel", "")] {
        let get = format!(
            "env SSLKEYLOGFILE={name}.keys qxdp get -k https://192.0.2.1:4433/note.txt --capture {name}.pcap {flags}"
        );
        assert_eq!(site.run(Some(&lab.client), &get).success().stdout, "a secret sentence");
    }
    server.signal("TERM");
    server.finish().success();

    let secret: String = "a secret sentence".bytes().map(|byte| format!("{byte:02x}")).collect();
    for name in ["server", "xdp", "kernel"] {
        let read = |keys: &str| {
            site.shell(&format!("tshark -r {name}.pcap {keys} -Y quic.stream_data -T fields -e ip.src -e quic.stream_data"))
        };
        let plain = read(&format!("-o tls.keylog_file:{name}.keys"));
        assert!(
            plain.contains(&secret) && plain.contains("192.0.2.1") && plain.contains("192.0.2.2"),
            "{name}: {plain}"
        );
        assert!(!read("").contains(&secret));
    }
}

#[test]
#[ignore = "needs root"]
fn a_deny_file_is_reloaded_and_a_bad_one_keeps_the_old_rules() {
    let lab = Lab::pair();
    let site = Site::new();
    fs::write(site.path("deny"), "\u{feff}# none yet\r\n").unwrap();
    let mut server =
        site.serve(&lab.server, "--synthetic --deny-file deny --metrics 127.0.0.1:9100");
    let denied = || {
        site.run(
            Some(&lab.client),
            "qxdp get -k https://192.0.2.1:4433/synthetic/1 --connect-timeout 0.5",
        )
        .code
            == Some(28)
    };
    site.get(&lab.client, "https://192.0.2.1:4433/synthetic/16M");

    let many: String = (0..99_999)
        .map(|n| format!("2001:db8:{:x}:{:x}::/64\n", 16 + (n >> 16), n & 0xffff))
        .collect();
    fs::write(site.path("deny"), many + "192.0.2.2 ; the client").unwrap();
    server.signal("HUP");
    server.wait_for("loaded 100000 prefixes");
    assert!(denied());
    fs::write(site.path("deny"), "198.51.100.0/24\n\n192.0.2.300\n").unwrap();
    server.signal("HUP");
    server.wait_for("keeping the old rules: cannot use \"deny\": line 3: \"192.0.2.300\"");
    assert!(denied());
    site.get(&lab.client, "https://[2001:db8::1]:4433/synthetic/16M");

    assert!(
        metric(&lab.server, "rx_dropped_denied_total") >= 2
            && metric(&lab.server, "tx_xdp_packets_total") > 20_000
    );
    for counter in quinn_xdp::Stats::default().metrics() {
        metric(
            &lab.server,
            &format!("{}{}", counter.name, if counter.is_gauge { "" } else { "_total" }),
        );
    }
}

#[test]
fn allow_alone_denies_everyone_else_even_on_a_kernel_socket() {
    let site = Site::new();
    for (flags, code) in [
        ("--allow 192.0.2.0/24", 28),
        ("--allow 127.0.0.1", 0),
        ("--allow 0.0.0.0/0", 0),
        ("--deny 127.0.0.0/8 --allow 127.0.0.1", 0),
    ] {
        let (_server, origin) = site.serve_locally(&format!("--synthetic {flags}"));
        let patience = if code == 0 { 30.0 } else { 0.3 };
        assert_eq!(
            site.run(
                None,
                &format!("qxdp get -k {origin}/synthetic/1 --connect-timeout {patience}")
            )
            .code,
            Some(code),
            "{flags}"
        );
    }
}

#[test]
fn sigterm_finishes_a_download_within_the_deadline_and_cuts_one_past_it() {
    for (deadline, code, logged) in [(60.0, 0, "200 4194304"), (0.05, 18, "cut")] {
        let site = Site::new();
        let contents = site.add("file", 4 << 20);
        let (mut server, origin) = site.serve_locally(&format!(
            "--max-rate 16mbit --drain-timeout {deadline} --access-log log"
        ));
        let client =
            Process::spawn(&mut site.command(None, &format!("qxdp get -k {origin}/file -o copy")));
        eventually("the download runs", || {
            site.path("copy.qxdp-part").metadata().is_ok_and(|part| part.len() > 0)
        });
        server.signal("TERM");
        assert_eq!(client.finish().code, Some(code));
        server.finish().success();
        assert_eq!(fs::read(site.path("copy")).ok() == Some(contents), code == 0);
        let log = String::from_utf8(site.read("log")).unwrap();
        assert!(log.contains("\"GET /file HTTP/3.0\"") && log.contains(logged), "{log}");
    }
}

#[test]
fn every_command_has_an_example_and_completions_name_the_flags() {
    let site = Site::new();
    for command in ["serve", "get", "doctor", "completions"] {
        assert!(
            site.run(None, &format!("qxdp {command} --help"))
                .success()
                .stdout
                .contains(&format!("Example:\n  qxdp {command}"))
        );
    }
    for shell in ["bash", "zsh", "fish"] {
        assert!(
            site.run(None, &format!("qxdp completions {shell}"))
                .success()
                .stdout
                .contains("xdp-mode")
        );
    }
}

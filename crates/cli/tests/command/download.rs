//! The main job: a file from one namespace to another, through AF_XDP at both ends.

use std::{
    io::{Read, Write},
    net::{TcpListener, TcpStream},
    time::Duration,
};

use qxdp_lab::{Lab, Process, eventually, same_contents, write_random_file};

use crate::site::{Site, assert_fails, metric, stop_fast};

#[test]
#[ignore = "needs root"]
fn two_gibibytes_arrive_whole_over_both_families_in_bounded_memory() {
    let lab = Lab::pair();
    let site = Site::new();
    write_random_file(&site.path("www/big"), 2 << 30).unwrap();
    let mut server = site.serve(&lab.server, "");
    for host in ["192.0.2.1", "[2001:db8::1]"] {
        let (report, client) = site.get(&lab.client, &format!("https://{host}:4433/big -o copy"));
        assert!(same_contents(&site.path("www/big"), &site.path("copy")).unwrap());
        assert!(
            report["bytes"] == 2u64 << 30 && report["xdp_share"].as_f64() >= Some(0.99),
            "{report}"
        );
        println!(
            "{host}: {} of packets on AF_XDP; client {} and server {} bytes resident",
            report["xdp_share"],
            client.peak_resident,
            server.peak_resident()
        );
        assert!(client.peak_resident < 128 << 20 && server.peak_resident() < 128 << 20);
        std::fs::remove_file(site.path("copy")).unwrap();
    }
    let log = stop_fast(server).stderr;
    assert!(log.contains("stopped; 99.") || log.contains("stopped; 100."), "{log}");
}

#[test]
#[ignore = "needs root"]
fn by_default_a_large_file_leaves_in_trains_and_the_log_says_so() {
    let lab = Lab::pair();
    let site = Site::new();
    write_random_file(&site.path("www/big"), 64 << 20).unwrap();
    let mut server = site.serve(&lab.server, "--xdp-mode auto --metrics 127.0.0.1:9100");
    let line = "qxdp get --cacert cert.pem https://192.0.2.1:4433/big -o copy";
    site.run(Some(&lab.client), line).success();
    assert!(same_contents(&site.path("www/big"), &site.path("copy")).unwrap());

    let count = |name| metric(&lab.server, name);
    assert!(count("tx_chosen_kernel_packets_total") > count("tx_xdp_packets_total"));
    assert!(count("tx_trains_total") > 0 && count("rx_xdp_packets_total") > 0);
    assert_eq!(count("rx_kernel_packets_total"), 0);
    server.signal("TERM");
    let log = server.finish().success().stderr;
    assert!(log.contains("left in trains") && !log.contains("WARN"), "{log}");
}

#[test]
#[ignore = "needs root"]
fn a_download_uses_the_whole_mtu_of_a_jumbo_link() {
    let lab = Lab::pair();
    let site = Site::new();
    for host in [&lab.server, &lab.client] {
        host.run("ip link set eth0 mtu 9000");
    }
    write_random_file(&site.path("www/big"), 64 << 20).unwrap();
    let server = site.serve(&lab.server, "");
    for host in ["192.0.2.1", "[2001:db8::1]"] {
        let (report, _) = site.get(&lab.client, &format!("https://{host}:4433/big -o copy"));
        assert!(same_contents(&site.path("www/big"), &site.path("copy")).unwrap());
        let packets = report["counters"]["rx_xdp_packets"].as_u64().unwrap();
        assert!((64 << 20) / packets > 7000, "{report}");
    }
    stop_fast(server);
}

#[test]
#[ignore = "needs root"]
fn ping_and_tcp_keep_working_during_a_download() {
    let lab = Lab::pair();
    let site = Site::new();
    let server = site.serve(&lab.server, "--synthetic --max-rate 200mbit --drain-timeout 0.1");
    let mut client = Process::spawn(&mut site.command(
        Some(&lab.client),
        "qxdp get -i eth0 -k https://192.0.2.1:4433/synthetic/2G -o copy",
    ));
    eventually("the download runs", || {
        site.path("copy.qxdp-part").metadata().is_ok_and(|part| part.len() > 8 << 20)
    });

    let listener = lab.server.within(|| TcpListener::bind("[::]:4433")).unwrap();
    for address in [qxdp_lab::SERVER_V4, qxdp_lab::SERVER_V6] {
        lab.client.run(&format!("ping -c 3 -i 0.1 -w 20 {address}"));
        let mut stream = lab
            .client
            .within(|| TcpStream::connect_timeout(&(address, 4433).into(), Duration::from_secs(20)))
            .unwrap();
        stream.write_all(b"hello").unwrap();
        let mut received = [0; 5];
        listener.accept().unwrap().0.read_exact(&mut received).unwrap();
        assert_eq!(&received, b"hello");
    }
    assert!(client.is_running());
    stop_fast(server);
}

#[test]
#[ignore = "needs root"]
fn each_failure_to_start_is_one_message_and_leaves_nothing_attached() {
    let lab = Lab::pair();
    let site = Site::new();
    let _taken = lab.server.within(|| std::net::UdpSocket::bind("[::]:4434")).unwrap();
    for (flags, text) in [
        ("--tcp www --listen [::]:4433 -i eth9", "no interface named \"eth9\": use one of eth0"),
        ("www --listen [::]:4434 -i eth0", "choose another port"),
        ("www --listen 192.0.2.77:4433 -i eth0", "use an address that `ip address` shows"),
        ("www --listen [::]:4433 -i eth0 --cert key.pem --key cert.pem", "swap the two files"),
        ("www --listen [::]:4433 -i eth0 --rx-ring 511", "use a power of two"),
        ("www --listen [::]:4433 -i eth0 --xdp-mode zero-copy", "offers no zero-copy"),
        ("www --listen [::]:4433 -i eth0 --deny 192.0.2.0/33", "not an address or a prefix"),
        ("www --listen [::]:4433 -i eth0 --cores 4000", "may not run on core 4000"),
        ("www --listen [::]:4433 --xdp-mode native", "add --interface"),
        ("nowhere --listen [::]:4433 -i eth0", "cannot serve \"nowhere\""),
    ] {
        let code = if ["use a power of two", "add --interface"].contains(&text) { 2 } else { 1 };
        assert_fails(&site.run(Some(&lab.server), &format!("qxdp serve {flags}")), code, text);
        assert_eq!(lab.server.xdp_program("eth0"), None);
    }
}

#[test]
#[ignore = "needs root"]
fn a_killed_server_leaves_nothing_attached_and_restarts() {
    let lab = Lab::pair();
    let site = Site::new();
    let mut first = site.serve(&lab.server, "--synthetic");
    let second = site.run(Some(&lab.server), "qxdp serve www --listen [::]:4434 -i eth0");
    assert_fails(&second, 1, "already runs the XDP program \"quinn_xdp\"");
    site.get(&lab.client, "https://192.0.2.1:4433/synthetic/16M");

    first.signal("KILL");
    assert_eq!(first.finish().code, None);
    assert_eq!(lab.server.xdp_program("eth0"), None);
    let server = site.serve(&lab.server, "--synthetic");
    site.get(&lab.client, "https://192.0.2.1:4433/synthetic/16M");
    stop_fast(server);
}

#[test]
#[ignore = "needs root"]
fn a_server_that_is_stopped_and_continued_finishes_its_transfer() {
    let lab = Lab::pair();
    let site = Site::new();
    let contents = site.add("file", 32 << 20);
    let mut server = site.serve(&lab.server, "--max-rate 200mbit");
    let client = Process::spawn(
        &mut site
            .command(Some(&lab.client), "qxdp get -i eth0 -k https://192.0.2.1:4433/file -o copy"),
    );
    eventually("the download runs", || {
        site.path("copy.qxdp-part").metadata().is_ok_and(|part| part.len() > 0)
    });
    server.signal("STOP");
    lab.server.run("ip neighbour flush all; sleep 3");
    server.signal("CONT");
    client.finish().success();
    assert!(site.read("copy") == contents);
    assert!(!stop_fast(server).stderr.contains("WARN"));
}

//! Going back to earlier flags while earlier versions still run, and what a version leaves closed.

use std::{
    fs::OpenOptions,
    io::Write,
    net::{TcpListener, TcpStream, UdpSocket},
};

use qxdp_lab::eventually;
use rustix::net::{SendFlags, send};

use super::{relay, service::Service};

const ONE_PORT: &str = "--listen [::]:4433";
const ALL_PORTS: &str =
    "--listen [::]:4433 --listen [::]:4434 --tcp --redirect 0.0.0.0:8080 --metrics 0.0.0.0:9100";
const TCP_PORTS: [u16; 4] = [4433, 4434, 8080, 9100];

impl Service {
    #[track_caller]
    fn assert_serves_all_ports(&self) {
        for port in [4433, 4434] {
            self.assert_serves_quic(port);
        }
        for url in ["https://:4433", "https://:4434", "http://:8080", "http://:9100"] {
            self.assert_serves_tcp(url);
        }
    }

    #[track_caller]
    fn assert_refuses_all_tcp(&self) {
        for port in TCP_PORTS {
            self.assert_refuses_tcp(port);
        }
    }
}

#[test]
#[ignore = "needs root"]
fn dropped_ports_can_be_taken_again_while_the_first_version_has_a_download() {
    for datapath in ["", "--interface eth0 --xdp-mode native"] {
        let service = Service::new();
        let start = |ports| service.start(&format!("{ports} {datapath} --workers 2"));
        let _first = start(ALL_PORTS);
        let download = service.hold(4434);
        let _without = [start(ONE_PORT), start(ONE_PORT)];
        let _again = start(ALL_PORTS);
        service.assert_serves_all_ports();
        download.assert_finishes_whole();
    }
}

#[test]
#[ignore = "needs root"]
fn a_download_on_a_dropped_address_outlasts_the_last_version_that_served_it() {
    let service = Service::new();
    let first = service.start(ALL_PORTS);
    let download = service.hold(4434);
    let second = service.start(ALL_PORTS);
    let keeps_second = service.hold(4433);
    let _third = service.start(ONE_PORT);
    service.assert_serves_quic(4434);
    keeps_second.assert_finishes_whole();
    second.finish().success();
    download.assert_finishes_whole();
    first.finish().success();
    eventually("the address is free", || {
        service.lab.server.within(|| UdpSocket::bind("[::]:4434")).is_ok()
    });
}

#[test]
#[ignore = "needs root"]
fn a_dropped_tcp_port_refuses_until_an_older_version_serves_again() {
    let service = Service::new();
    let mut first = service.start(ALL_PORTS);
    let download = service.hold(4434);
    let mut second = service.start(ALL_PORTS);
    let _keeps_second = service.hold(4433);
    let third = service.start(ONE_PORT);
    service.assert_refuses_all_tcp();

    drop(third);
    second.wait_for("this one serves again");
    service.assert_serves_all_ports();
    drop(second);
    first.wait_for("this one serves again");
    service.assert_serves_all_ports();
    let _fourth = service.start(ALL_PORTS);
    service.assert_serves_all_ports();
    download.assert_finishes_whole();
}

#[test]
#[ignore = "needs root"]
fn tcp_is_refused_during_a_drain_and_a_new_start_does_not_wait_for_its_end() {
    let service = Service::new();
    let flags = format!("{ALL_PORTS} --drain-timeout 200");
    let first = service.start(&flags);
    let to_first = service.hold(4433);
    let mut second = service.start(&flags);
    let to_second = service.hold(4433);

    second.signal("TERM");
    for port in [4433, 4434, 8080] {
        service.assert_refuses_tcp(port);
    }
    to_second.assert_finishes_whole();
    second.finish().success();
    service.assert_refuses_all_tcp();

    let _third = service.start(&flags);
    service.assert_serves_all_ports();
    to_first.assert_finishes_whole();
    first.finish().success();
}

#[test]
#[ignore = "needs root"]
fn a_download_outlasts_many_versions_that_each_have_keys_of_their_own() {
    let service = Service::new();
    let start = |version| service.start(&format!("{ONE_PORT} --state-dir state-{version}"));
    let _first = start(0);
    let download = service.hold(4433);
    let _later: Vec<_> = (1..8).map(start).collect();
    download.assert_finishes_whole();
}

#[test]
#[ignore = "needs root"]
fn any_datapath_follows_any_other_while_the_first_version_has_a_download() {
    let service = Service::new();
    let mut versions = Vec::new();
    let mut downloads = Vec::new();
    for mode in
        ["native", "none", "native", "generic", "auto", "generic", "none", "generic", "native"]
    {
        let datapath =
            if mode == "none" { String::new() } else { format!("-i eth0 --xdp-mode {mode}") };
        let server = service.start(&format!("{ONE_PORT} {datapath}"));
        assert_eq!(server.output().contains("through AF_XDP"), mode != "none");
        assert_eq!(service.lab.server.xdp_program("eth0").is_some(), mode != "none");
        versions.push(server);
        downloads.push(service.hold(4433));
    }
    for download in downloads {
        download.assert_finishes_whole();
    }
}

#[test]
#[ignore = "needs root"]
fn while_a_version_reads_its_lists_sighup_waits_and_sigterm_ends_only_that_version() {
    let service = Service::new();
    service.site.shell("mkfifo list");
    let mut old = service.start(ONE_PORT);
    let launch = || {
        let server = service.launch(&format!("--handover socket {ONE_PORT} --deny-file list"));
        // Opening a FIFO waits until the server has opened its end.
        (server, OpenOptions::new().write(true).open(service.site.path("list")).unwrap())
    };

    let (mut cancelled, list) = launch();
    cancelled.signal("TERM");
    assert!(cancelled.finish().success().stderr.contains("stopped before it began to serve"));
    drop(list);
    let (mut cancelled, relay) = service.interrupt(ONE_PORT, 8);
    cancelled.signal("TERM");
    cancelled.finish().success();
    drop(relay);
    old.wait_for("this one serves on");
    service.assert_serves_quic(4433);

    let (mut new, mut list) = launch();
    new.signal("HUP");
    list.write_all(b"198.51.100.0/24\n").unwrap();
    drop(list);
    new.wait_for("listening on");
    old.finish().success();
    service.assert_serves_quic(4433);
}

/// The test plays a successor that binds nothing, and accepts from its predecessor's own listener.
#[test]
#[ignore = "needs root"]
fn a_successor_that_shares_the_newest_listener_gets_every_connection() {
    let service = Service::new();
    let mut versions = Vec::new();
    for _ in 0..4 {
        versions.push((service.start(&format!("{ONE_PORT} --tcp")), service.hold(4433)));
    }

    let socket = relay::connect(&service.site.path("socket"));
    let mut descriptors = Vec::new();
    // `Hello` leads to `Offered`, `Ready` to `Released`, and `Holding` to `Done`.
    for (kind, last_answer) in [(1, 8), (10, 13), (14, 15)] {
        send(&socket, &[b"qxdp\0\x01", &[kind][..]].concat(), SendFlags::empty()).unwrap();
        loop {
            let (message, descriptor) = relay::receive(&socket);
            assert!(message[6] <= 17, "such a successor does not know kind {}", message[6]);
            descriptors.extend(descriptor.map(|descriptor| (message[6], descriptor)));
            if message[6] == last_answer {
                break;
            }
        }
    }
    // The mailboxes stay open, or the older versions would serve again.
    let first_listener = descriptors.iter().position(|(kind, _)| *kind == 5).unwrap();
    let listener = TcpListener::from(descriptors.remove(first_listener).1);
    descriptors.retain(|(kind, _)| *kind == 7);
    versions[3].0.wait_for("a new process has taken over");

    // Each version that ends would make the kernel renumber the listeners.
    for (server, download) in versions.drain(1..) {
        download.assert_finishes_whole();
        server.finish().success();
    }
    for _ in 0..16 {
        let _client = service.lab.client.within(|| TcpStream::connect("192.0.2.1:4433")).unwrap();
        eventually("the connection reaches the successor", || listener.accept().is_ok());
    }
}

//! What ICMP's errors do to `qxdp get`.

use qxdp_lab::{Lab, Process, eventually};

use crate::site::{Site, assert_fails};

const DATAPATHS: [&str; 2] = ["", "-i eth0 --xdp-mode native"];

#[test]
#[ignore = "needs root"]
fn a_closed_or_rejected_port_is_a_refusal_and_no_time_out() {
    let lab = Lab::pair();
    let site = Site::new();
    lab.server.run(
        "sysctl -q net.ipv4.icmp_ratelimit=0 net.ipv6.icmp.ratelimit=0
         nft 'add table inet t; add chain inet t c { type filter hook input priority 0; }
              add rule inet t c udp dport 4434 reject with icmpx admin-prohibited'",
    );
    for flags in DATAPATHS {
        for host in ["192.0.2.1", "[2001:db8::1]"] {
            for (port, text) in [(4433, "Connection refused"), (4434, "cannot connect to")] {
                let line = format!("qxdp get -k {host}:{port} {flags}");
                assert_fails(&site.run(Some(&lab.client), &line), 7, text);
            }
        }
    }
}

#[test]
#[ignore = "needs root"]
fn icmp_errors_do_not_end_a_download_that_has_begun() {
    for flags in DATAPATHS {
        let lab = Lab::pair();
        let site = Site::new();
        let contents = site.add("file", 1 << 20);
        let mut server = Process::spawn(
            &mut site.command(Some(&lab.server), "qxdp serve www --listen 192.0.2.1:4433"),
        );
        server.wait_for("listening on");
        // Once part of the file has left, the rest is dropped and the client's packets draw errors.
        lab.server.run(
            "nft 'add table ip t; add quota ip t part { over 300 kbytes }
                  add chain ip t out { type filter hook output priority 0; }
                  add rule ip t out udp sport 4433 quota name part drop'",
        );
        let line = format!("qxdp get -k 192.0.2.1:4433/file -o copy {flags}");
        let mut client = Process::spawn(&mut site.command(Some(&lab.client), &line));
        eventually("the download has begun", || site.path("copy.qxdp-resume").exists());
        lab.server.run(
            "nft 'add chain ip t in { type filter hook input priority 0; }
                  add rule ip t in udp dport 4433 reject'",
        );
        eventually("errors have come", || lab.client.kernel_counter("IcmpInDestUnreachs") >= 2);
        assert!(client.is_running(), "{}", client.output());

        lab.server.run("nft delete table ip t");
        client.finish().success();
        assert!(site.read("copy") == contents);
    }
}

//! The command behind the firewalls that hosts really run, with the rules that those write.

use std::time::{Duration, Instant};

use qxdp_lab::{Host, Lab, Process, eventually, firewalls};
use serde_json::Value;

use crate::site::Site;

const URL: &str = "https://192.0.2.1:4433/file";

/// Whether a client on a kernel socket gets the file.
fn is_served(site: &Site, client: &Host) -> bool {
    let line = format!("qxdp get {URL} --cacert cert.pem -o /dev/null --connect-timeout 1");
    site.run(Some(client), &line).code == Some(0)
}

/// The share of the packets in one direction, `rx` or `tx`, that took AF_XDP.
fn share(counter: impl Fn(&str) -> f64, direction: &str) -> f64 {
    let [xdp, kernel] =
        ["xdp", "kernel"].map(|path| counter(&format!("{direction}_{path}_packets")));
    xdp / (xdp + kernel)
}

fn server_counter(host: &Host, name: &str) -> f64 {
    let metrics = host.run("curl -s http://127.0.0.1:9100/metrics");
    let prefix = format!("qxdp_{name}_total ");
    metrics.lines().find_map(|line| line.strip_prefix(&prefix)).expect(name).parse().unwrap()
}

#[test]
#[ignore = "needs root"]
fn a_port_that_the_firewall_keeps_closed_is_silent() {
    let site = Site::new();
    site.add("file", 1000);
    let closed: [fn(&Host) -> std::io::Result<()>; 3] = [
        |host| firewalls::ufw(host, &["allow 443/udp"]),
        |host| firewalls::ufw(host, &["allow from 203.0.113.7 to any port 4433"]),
        |host| firewalls::firewalld(host, "--add-port 443/udp"),
    ];
    for (index, firewall) in closed.into_iter().enumerate() {
        let lab = Lab::pair();
        firewall(&lab.server).unwrap();
        let _server = site.serve(&lab.server, "");
        assert!(!is_served(&site, &lab.client), "firewall {index}");
    }
}

#[test]
#[ignore = "needs root"]
fn bypassing_the_policy_opens_a_closed_port_and_the_log_says_so() {
    let lab = Lab::pair();
    let site = Site::new();
    site.add("file", 1000);
    firewalls::ufw(&lab.server, &[]).unwrap();
    let mut server = site.serve(&lab.server, "--bypass-host-policy");
    assert!(is_served(&site, &lab.client));
    server.wait_for("UDP port 4433: the host's policy is bypassed");
}

#[test]
#[ignore = "needs root"]
fn behind_an_open_port_a_download_takes_af_xdp_and_draws_no_warning() {
    let site = Site::new();
    let open: [fn(&Host) -> std::io::Result<()>; 3] = [
        |host| firewalls::ufw(host, &["limit 22/tcp", "deny from 203.0.113.7", "allow 4433/udp"]),
        |host| firewalls::docker(host, 53).and_then(|()| firewalls::ufw(host, &["allow 4433/udp"])),
        |host| firewalls::firewalld(host, "--add-port 4433/udp"),
    ];
    for (index, firewall) in open.into_iter().enumerate() {
        let lab = Lab::pair();
        firewall(&lab.server).unwrap();
        firewalls::ufw(&lab.client, &[]).unwrap();
        let mut server = site.serve(&lab.server, "--synthetic --metrics 127.0.0.1:9100");
        for host in ["192.0.2.1", "[2001:db8::1]"] {
            let url = format!("https://{host}:4433/synthetic/128M");
            let (report, _) = site.get(&lab.client, &format!("{url} -o /dev/null"));
            let counter = |name: &str| Value::as_f64(&report["counters"][name]).unwrap();
            assert!(share(counter, "rx") >= 0.99 && share(counter, "tx") >= 0.99, "{report}");
        }
        for direction in ["rx", "tx"] {
            let share = share(|name| server_counter(&lab.server, name), direction);
            assert!(share >= 0.99, "firewall {index}: {share} of {direction}");
        }
        let line = server.wait_for("UDP port 4433: ");
        assert!(line.contains("once the kernel has admitted a flow, because of"), "{line}");
        assert!(!server.output().contains("WARN"), "{}", server.output());
    }
}

#[test]
#[ignore = "needs root"]
fn a_ban_by_fail2ban_stops_a_running_download_within_two_seconds() {
    let site = Site::new();
    site.add("file", 1000);
    for action in ["iptables-multiport", "nftables-multiport", "iptables-ipset-proto6"] {
        let lab = Lab::pair();
        // With another address banned first, the ban that counts only adds to a set or a chain.
        firewalls::fail2ban(&lab.server, action, 4433, "203.0.113.7").unwrap();
        let _server =
            site.serve(&lab.server, "--synthetic --metrics 127.0.0.1:9100 --max-rate 20mbit");
        let line = "qxdp get https://192.0.2.1:4433/synthetic/1G --cacert cert.pem -o /dev/null";
        let _client = Process::spawn(&mut site.command(Some(&lab.client), line));
        let received = || server_counter(&lab.server, "rx_xdp_packets");
        eventually("the download runs on AF_XDP", || received() > 20.0);

        firewalls::fail2ban(&lab.server, action, 4433, "192.0.2.2").unwrap();
        let banned = Instant::now();
        std::thread::sleep(Duration::from_secs(2));
        let all = || received() + server_counter(&lab.server, "rx_kernel_packets");
        let before = all();
        assert!(!is_served(&site, &lab.client), "{action}");
        assert_eq!(all(), before, "{action}, {:?} after the ban", banned.elapsed());
    }
}

#[test]
#[ignore = "needs root"]
fn a_port_that_docker_publishes_reaches_the_container_and_not_us() {
    let site = Site::new();
    site.add("file", 1000);
    for (published, is_ours) in [(53, true), (4433, false)] {
        let lab = Lab::pair();
        firewalls::docker(&lab.server, published).unwrap();
        let _server = site.serve(&lab.server, "");
        assert_eq!(is_served(&site, &lab.client), is_ours);
    }
}

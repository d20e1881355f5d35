//! Rules as the real tools write them, and the treatment that each gets on UDP port 7000.

use qxdp_lab::{Host, Lab};

use super::*;
use crate::host::{
    link::Link,
    netlink::Netlink,
    policy::Treatment::{self, Direct, Kernel, Leased},
    topology::Named,
};

fn treatments(host: &Host) -> (Treatment, Treatment) {
    host.within(|| {
        let mut netlink = Netlink::route().unwrap();
        let index = Link::named(&mut netlink, "eth0").map(|link| link.index);
        let topology = Topology::read(&mut netlink, &[Named { name: "eth0".into(), index }], &[]);
        let reader = Arc::new(Reader::start_helper().unwrap());
        let mut firewall = Firewall::default();
        firewall.read_nftables(&reader);
        firewall.read_legacy(&reader);
        let conntrack = Conntrack::default();
        let assessment =
            firewall.assess(Protocol::Udp, Some(7000), &topology.unwrap(), conntrack, false);
        (assessment.rulings.inbound.treatment, assessment.rulings.outbound.treatment)
    })
}

#[test]
#[ignore = "needs root"]
fn input_rules_of_nftables_are_sorted_by_what_they_could_do_to_the_port() {
    const DECLARATIONS: &str = "
        set ports { type inet_service; elements = { 1 }; }
        set metered { type ipv4_addr; flags dynamic; }
        set limited { type ipv4_addr; limit rate 1/second; }
        quota monthly { over 1 mbytes }
        counter seen {}
        chain logs { limit rate 1/second return; limit rate 2/second log; }
        chain limits { limit rate 1/second accept; drop; }
        chain drops { drop; }";
    let lab = Lab::pair();
    for (body, expected) in [
        ("counter name seen; log", Direct),
        ("policy drop; udp dport 7000 accept", Direct),
        ("policy drop; udp dport { 1, 6000-7000, 9000 } accept", Direct),
        ("udp dport { 1, 6000-6999, 7001-9000 } drop", Direct),
        ("udp dport != { 1, 7000 } drop", Direct),
        ("tcp dport 7000 limit rate 1/second accept; tcp dport 7000 drop", Direct),
        ("meta l4proto { 1, 58 } limit rate over 1/second drop", Direct),
        ("iifname { lo, docker0 } drop; ip daddr 224.0.0.0/4 drop", Direct),
        ("fib daddr type != local drop; meta pkttype broadcast drop", Direct),
        ("rt type 0 drop; frag frag-off 0 drop", Direct),
        ("jump logs", Direct),
        ("udp dport 7000 accept; limit rate 1/second reject; jump limits", Direct),
        ("policy drop; iifname vmap { lo : jump limits, eth0 : accept }", Direct),
        ("policy drop", Leased),
        ("udp dport @ports drop", Leased),
        ("ip saddr . udp dport { 192.0.2.2 . 9 } drop", Leased),
        ("ip saddr 192.0.2.2 goto drops", Leased),
        ("policy drop; ip saddr 192.0.2.2 accept; limit rate 1/second reject", Leased),
        ("ip saddr 192.0.2.2 jump logs; ip saddr 192.0.2.2 drop", Leased),
        ("meta hour 01:00-02:00 drop; fib saddr . iif oif missing drop", Leased),
        ("add @metered { ip saddr }", Leased),
        ("ip saddr 192.0.2.2 accept; jump limits", Kernel),
        ("udp sport vmap { 1 : jump limits }", Kernel),
        ("limit rate 1/second accept; ip saddr 192.0.2.2 drop", Kernel),
        ("limit rate over 1/second jump drops", Kernel),
        ("limit rate over 1/second add @metered { ip saddr }", Kernel),
        ("update @metered { ip saddr limit rate over 1/second } drop", Kernel),
        ("ip saddr @limited drop", Kernel),
        ("quota name monthly drop", Kernel),
        ("ct bytes > 1000 drop", Kernel),
        ("numgen random mod 10 0 drop", Kernel),
        ("ip ttl < 10 drop", Kernel),
        ("ip6 hoplimit < 10 drop", Kernel),
        ("ip dscp cs1 drop", Kernel),
        ("ether saddr != 02:00:00:00:00:01 drop", Kernel),
        ("ip ecn set ce", Kernel),
    ] {
        let chain = format!("chain in {{ type filter hook input priority 0; {body}; }}");
        lab.server
            .run(&format!("nft flush ruleset; nft 'table inet t {{ {DECLARATIONS}\n{chain}\n}}'"));
        assert_eq!(treatments(&lab.server).0, expected, "{body}");
    }
}

#[test]
#[ignore = "needs root"]
fn both_kinds_of_iptables_are_sorted_alike() {
    for kind in ["nft", "legacy"] {
        for (rules, expected) in [
            ("-A INPUT -p 17", (Direct, Direct)),
            ("-P FORWARD DROP", (Direct, Direct)),
            ("-A INPUT -p 17 --dport 7000 -j ACCEPT; -P INPUT DROP", (Direct, Direct)),
            ("-A INPUT -p 17 -m multiport ! --dports 1,6000:7000 -j DROP", (Direct, Direct)),
            ("-A INPUT ! -i eth+ -j DROP; -A OUTPUT -o lo -j DROP", (Direct, Direct)),
            ("-A INPUT ! -p 17 -m limit -j DROP", (Direct, Direct)),
            ("-A INPUT -m addrtype ! --dst-type LOCAL -j DROP", (Direct, Direct)),
            ("-N logs; -A logs -m limit -j LOG; -A INPUT -j logs", (Direct, Direct)),
            ("-P INPUT DROP", (Leased, Direct)),
            ("-A INPUT -i eth+ -p 17 --sport 9 -j REJECT", (Leased, Direct)),
            (
                "-N own; -A own -j RETURN; -A INPUT -g own; -A INPUT -j ACCEPT; -P INPUT DROP",
                (Leased, Direct),
            ),
            ("-A OUTPUT -m owner --uid-owner 7 -j DROP", (Direct, Leased)),
            ("-A INPUT -m conntrack --ctstate INVALID -j DROP", (Leased, Leased)),
            (
                "-t nat -A OUTPUT -m statistic --mode nth --every 2 --packet 0 -j REDIRECT",
                (Leased, Leased),
            ),
            (
                "-A INPUT -m hashlimit --hashlimit-above 9 --hashlimit-name x -j DROP",
                (Kernel, Direct),
            ),
            ("-A INPUT -m recent --update --hitcount 5 -j DROP", (Kernel, Direct)),
            ("-A INPUT -m string --algo bm --string x -j DROP", (Kernel, Direct)),
            ("-A INPUT -j NFQUEUE", (Kernel, Direct)),
            ("-t mangle -A OUTPUT -j MARK --set-mark 1", (Direct, Kernel)),
            ("-t mangle -A POSTROUTING -j DSCP --set-dscp 8", (Direct, Kernel)),
        ] {
            for program in ["iptables", "ip6tables"] {
                let lab = Lab::pair();
                let commands =
                    rules.split("; ").map(|rule| format!("{program}-{kind} -w {rule}\n"));
                lab.server.run(&commands.collect::<String>());
                assert_eq!(treatments(&lab.server), expected, "{program}-{kind} {rules}");
            }
        }
    }
}

#[test]
#[ignore = "needs root"]
fn a_hook_on_another_device_does_not_count() {
    let lab = Lab::pair();
    for (devices, expected) in [("lo", Direct), ("lo, eth0", Leased)] {
        let hook = format!("type filter hook ingress devices = {{ {devices} }} priority 0");
        lab.server.run(&format!(
            "nft flush ruleset; nft 'table netdev t {{ chain c {{ {hook}; drop; }}; }}'"
        ));
        assert_eq!(treatments(&lab.server), (expected, Direct), "{devices}");
    }
}

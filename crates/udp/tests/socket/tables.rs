//! Seeded routing tables, rules and IPsec policies, and seeded changes to them.
//!
//! Peers and prefixes are drawn from a 16-bit space, which is mapped into each address family.
//! Both cluster around a few anchors, so that prefixes nest and peers fall on both sides of them.

use std::{
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    ops::Range,
};

use fastrand::Rng;
use qxdp_lab::{Host, Lab};

use crate::rig::ip_batch;

/// The peers' ports, which rules and policies divide.
pub(crate) const PEER_PORTS: Range<u16> = 9000..9016;
/// The socket mark that rules look for.
pub(crate) const MARK: u32 = 7;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Family {
    V4,
    V6,
}

impl Family {
    fn pick<T>(self, v4: T, v6: T) -> T {
        if self == Self::V4 { v4 } else { v6 }
    }

    fn peer(self, index: u16) -> IpAddr {
        self.pick(
            Ipv4Addr::from_bits(0xc612_0000 | u32::from(index)).into(),
            Ipv6Addr::new(0x2001, 0xdb8, 0xf, index, 0, 0, 0, 0).into(),
        )
    }

    fn prefix(self, index: u16, len: u32) -> String {
        let network = self.peer(index & !u16::MAX.checked_shr(len).unwrap_or(0));
        format!("{network}/{}", self.pick(16 + len, if len == 16 { 128 } else { 48 + len }))
    }

    /// An address on the link of `eth0` or `eth1`.
    fn on_link(self, device: usize, host: u8) -> String {
        let networks = self.pick(["192.0.2.", "198.51.100."], ["2001:db8::", "2001:db8:1::"]);
        format!("{}{host}", networks[device])
    }

    /// A gateway outside every subnet, which a route can name only with the `onlink` flag.
    fn stray_gateway(self) -> &'static str {
        self.pick("203.0.113.250", "2001:db8:e::250")
    }
}

/// The routing state of one family on a lab's server, which gains `eth1` and a second address.
pub(crate) struct Tables {
    host: Host,
    family: Family,
    rng: Rng,
    anchors: [u16; 6],
    /// For each route, rule and policy that was added, the words that name it to `ip`.
    routes: Vec<String>,
    rules: Vec<String>,
    policies: Vec<String>,
    eth1_is_up: bool,
}

impl Tables {
    pub(crate) fn new(lab: &Lab, family: Family, seed: u64) -> Self {
        let host = lab.server.clone();
        host.run(&format!(
            "cd /proc/sys/net; echo 1 > ipv6/conf/all/keep_addr_on_down; \
             echo {} | tee ipv4/fib_multipath_hash_policy ipv6/fib_multipath_hash_policy",
            seed % 2
        ));
        host.connect("eth1", &lab.client, "eth1", 1).unwrap();
        lab.client.configure("eth1", &[]).unwrap();
        host.configure("eth1", &["198.51.100.1/24", "2001:db8:1::1/64"]).unwrap();
        host.configure("eth0", &["192.0.2.9/24", "2001:db8::9/64"]).unwrap();
        lab.wait_for_carrier().unwrap();

        let mut rng = Rng::with_seed(seed);
        let mut tables = Self {
            host,
            family,
            anchors: std::array::from_fn(|_| rng.u16(..)),
            rng,
            routes: Vec::new(),
            rules: Vec::new(),
            policies: Vec::new(),
            eth1_is_up: true,
        };
        let mut commands = tables.gateways();
        commands.push(format!("route add default via {} metric 9999", family.on_link(0, 250)));
        commands.extend((0..40).map(|_| tables.new_route()));
        tables.apply(commands);
        tables
    }

    pub(crate) fn peer(&mut self) -> IpAddr {
        let noise = self.rng.u16(..).checked_shr(self.rng.u32(0..=16)).unwrap_or(0);
        self.family.peer(self.anchor() ^ noise)
    }

    /// Makes some changes, and gives each of `peers` a MAC address in case it is on a link.
    pub(crate) fn change(&mut self, peers: impl Iterator<Item = IpAddr>) {
        if self.rng.u8(0..3) == 0 {
            self.eth1_is_up = !self.eth1_is_up;
            self.host
                .run(&format!("ip link set eth1 {}", if self.eth1_is_up { "up" } else { "down" }));
            self.host.wait_for_carrier().unwrap();
        }
        let mut commands = self.gateways();
        for peer in peers {
            let [high, low] = match peer {
                IpAddr::V4(ip) => (ip.to_bits() as u16).to_be_bytes(),
                IpAddr::V6(ip) => ip.segments()[3].to_be_bytes(),
            };
            commands
                .extend([0, 1].map(|device| neighbour(&peer.to_string(), device, [1, high, low])));
        }
        commands.extend((0..14).map(|_| self.one_change()));
        self.apply(commands);
    }

    /// The state as the kernel has it, for the message of a failure.
    pub(crate) fn describe(&self) -> String {
        let ip = self.family.pick("ip -4", "ip -6");
        self.host.run(&format!(
            "{ip} rule; {ip} route show table all | grep -v 'table local'; {ip} xfrm policy"
        ))
    }

    /// The kernel refuses some random commands, such as a route by a device that is down.
    fn apply(&self, commands: Vec<String>) {
        _ = ip_batch(&self.host, self.family.pick("-4 -force", "-6 -force"), commands);
    }

    /// A device that goes down loses even its permanent neighbours. One gateway's MAC changes.
    fn gateways(&mut self) -> Vec<String> {
        let family = self.family;
        let version = self.rng.u8(0..2);
        let mut commands = vec![neighbour(family.stray_gateway(), 0, [2, 0, version])];
        for (device, host) in [(0, 250), (0, 251), (0, 252), (1, 250), (1, 251)] {
            let mac = [0, if host == 251 { version } else { 0 }, host];
            commands.push(neighbour(&family.on_link(device, host), device, mac));
        }
        commands
    }

    fn one_change(&mut self) -> String {
        let rng = &mut self.rng;
        let change = match rng.u8(0..20) {
            0..3 => remove(rng, &mut self.routes).map(|route| format!("route delete {route}")),
            3..8 => rng.choice(&self.routes).cloned().map(|route| {
                let verb = self.rng.choice(["replace", "replace", "append", "prepend"]).unwrap();
                self.route(verb, &route)
            }),
            8..11 => Some(self.new_rule()),
            11 => remove(rng, &mut self.rules).map(|rule| format!("rule delete {rule}")),
            12 => Some(self.new_policy()),
            13 => {
                remove(rng, &mut self.policies).map(|policy| format!("xfrm policy delete {policy}"))
            }
            _ => None,
        };
        change.unwrap_or_else(|| self.new_route())
    }

    fn new_route(&mut self) -> String {
        let prefix = if self.rng.u8(0..20) == 0 { "default".into() } else { self.prefix(1) };
        let route = format!("{prefix} table {} metric {}", self.table(), self.rng.u8(1..4));
        self.routes.push(route.clone());
        self.route("add", &route)
    }

    fn route(&mut self, verb: &str, route: &str) -> String {
        let mut options = String::new();
        let source = self.family.on_link(0, self.rng.choice([1, 9]).unwrap());
        let hops = self.rng.u8(2..60);
        for option in ["mtu 1300".into(), format!("hoplimit {hops}"), format!("src {source}")] {
            if self.rng.u8(0..4) == 0 {
                options += &format!(" {option}");
            }
        }
        let next_hop = match self.rng.u8(0..16) {
            0..3 => {
                let kind = self.rng.choice(["blackhole", "prohibit", "unreachable", "throw"]);
                return format!("route {verb} {} {route}", kind.unwrap());
            }
            3 | 4 => format!("dev eth{}", self.device()),
            5 => format!("via {} dev eth0 onlink", self.family.stray_gateway()),
            6..9 => (0..self.rng.u8(2..4))
                .map(|_| format!("nexthop {} weight {} ", self.via(), self.rng.u8(1..4)))
                .collect(),
            _ => self.via(),
        };
        format!("route {verb} {route}{options} {next_hop}")
    }

    fn new_rule(&mut self) -> String {
        let mut rule = format!("priority {}", self.rng.u16(1..1000));
        let port = self.rng.u16(PEER_PORTS);
        let mut selectors = [
            format!("to {}", self.prefix(1)),
            format!("from {}", self.family.on_link(0, 9)),
            format!("sport 7001-{}", self.rng.u16(7001..7003)),
            format!("dport {port}-{}", self.rng.u16(port..PEER_PORTS.end)),
            format!("fwmark {MARK}"),
        ];
        self.rng.shuffle(&mut selectors);
        for selector in &selectors[..self.rng.usize(1..3)] {
            rule += &format!(" {selector}");
        }
        rule += &match self.rng.u8(0..12) {
            0 => " prohibit".into(),
            1..5 => {
                let len = self.family.pick(16, 48) + self.rng.u8(0..12);
                format!(" table {} suppress_prefixlength {len}", self.table())
            }
            _ => format!(" table {}", self.rng.u8(10..12)),
        };
        self.rules.push(rule.clone());
        format!("rule add {rule}")
    }

    fn new_policy(&mut self) -> String {
        let ports = if self.rng.bool() {
            format!("proto udp dport {}", self.rng.u16(PEER_PORTS))
        } else {
            String::new()
        };
        let any = self.family.pick("0.0.0.0/0", "::/0");
        let policy = format!("src {any} dst {} {ports} dir out", self.prefix(4));
        self.policies.push(policy.clone());
        format!("xfrm policy add {policy} action block")
    }

    fn via(&mut self) -> String {
        let device = self.device();
        let gateway = self.family.on_link(device, self.rng.u8(250..253 - device as u8));
        format!("via {gateway} dev eth{device}")
    }

    fn device(&mut self) -> usize {
        usize::from(self.rng.u8(0..5) == 0)
    }

    fn table(&mut self) -> &'static str {
        self.rng.choice(["main", "main", "10", "11"]).unwrap()
    }

    fn prefix(&mut self, shortest: u32) -> String {
        self.family.prefix(self.anchor(), self.rng.u32(shortest..=16))
    }

    fn anchor(&mut self) -> u16 {
        self.rng.choice(self.anchors).unwrap()
    }
}

fn neighbour(ip: &str, device: usize, [a, b, c]: [u8; 3]) -> String {
    let mac = format!("02:00:{device:02x}:{a:02x}:{b:02x}:{c:02x}");
    format!("neighbour replace {ip} dev eth{device} lladdr {mac} nud permanent")
}

fn remove(rng: &mut Rng, list: &mut Vec<String>) -> Option<String> {
    (!list.is_empty()).then(|| list.swap_remove(rng.usize(..list.len())))
}

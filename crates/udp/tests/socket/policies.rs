//! Whatever a host's policy refuses to a kernel socket, it refuses to ours.
//!
//! Two hosts get the same policies and the same traffic. One serves on a kernel socket, and the
//! other on ours.

use std::{
    net::{self, SocketAddr},
    sync::atomic::{AtomicUsize, Ordering},
    thread,
    time::{Duration, Instant},
};

use fastrand::Rng;
use qxdp_lab::{BpfLink, Cgroup, Hook, Lab};
use qxdp_udp::{Interface, UdpSocket};
use socket2::{SockFilter, SockRef};
use tokio::time::sleep;

use crate::rig::{QUIET, Route, V4, V6, large_socket, open};

/// The time within which a change must reach running flows.
const REACTION: Duration = Duration::from_secs(2);
/// Each flow has datagrams of both lengths, so that a policy can tell them apart.
const LENGTHS: [usize; 2] = [20, 600];
const LONGEST_ALLOWED: u16 = 300;
/// The server sends to peers with the second port, and only hears from those with the first.
const PEER_PORTS: [u16; 2] = [9001, 9002];
const PEER_ADDRESSES: [&str; 5] =
    ["192.0.2.2", "192.0.2.3", "203.0.113.5", "2001:db8::2", "2001:db8::3"];

const SENDS_FAST: Route = Route { inbound: false, outbound: true };
const RECEIVES_FAST: Route = Route { inbound: true, outbound: false };

#[derive(Clone, Copy, Debug)]
enum Policy {
    /// A base chain of nftables: its family, its type and hook, and its body.
    Chain(&'static str, &'static str, &'static str),
    Script(&'static str),
    /// A script that runs for IPv4 and IPv6, with `$T` for a kind of iptables.
    Iptables(&'static str, &'static str),
    Tcx(Hook),
    Cgroup(Hook),
    /// The cgroup sends what is addressed to one of the peers' ports to the other.
    ServicePort,
    SocketFilter,
}

const INPUT: &str = "filter hook input";
const OUTPUT: &str = "filter hook output";
const IPSET: &str = "ipset -! create banned$V hash:ip family inet$V; ipset -! add banned$V $PEER
    $T -A INPUT -m set --match-set banned$V src -j DROP";
const STATEFUL: &str = "$T -A INPUT -m conntrack --ctstate ESTABLISHED -j ACCEPT
    $T -A INPUT -p 17 -j DROP";
const NESTED: &str = "$T -N outer$N; $T -N inner$N; $T -A inner$N -s $PEER -j REJECT
    $T -A outer$N -p 17 -m multiport --dports 1,6990:7010 -g inner$N; $T -A INPUT -j outer$N";
const BY_LENGTH: &str = "$T -A INPUT -p 17 -m length --length 300:900 -j DROP";

/// Each policy, and the directions in which flows that it allows still take AF_XDP.
fn catalogue() -> Vec<(Policy, Route)> {
    use Policy::{Chain, Iptables, Script};

    let mut all = vec![
        (Chain("inet", INPUT, "policy drop"), SENDS_FAST),
        (Chain("inet", INPUT, "policy drop; ip saddr 192.0.2.2 accept"), Route::XDP),
        (Chain("inet", INPUT, "policy drop; ct state established accept"), Route::XDP),
        (Chain("inet", INPUT, "udp sport vmap { 9001 : drop, 9002 : accept }"), Route::XDP),
        (Chain("ip", "filter hook prerouting", "ip saddr { 192.0.2.3 } drop"), Route::XDP),
        (Chain("ip6", INPUT, "ip6 saddr 2001:db8::3 reject"), Route::XDP),
        (Chain("inet", "filter hook ingress device eth0", "udp sport 9001 drop"), Route::XDP),
        (Chain("netdev", "filter hook ingress device eth0", "udp sport 9001 drop"), Route::XDP),
        (Chain("inet", INPUT, "udp sport 9001 meta mark set 1; meta mark 1 drop"), Route::XDP),
        (Chain("inet", INPUT, "udp length > 300 drop"), SENDS_FAST),
        (Chain("inet", INPUT, "policy drop; meta length < 300 accept"), SENDS_FAST),
        (Chain("inet", INPUT, "udp dport { 1, 6990-7010 } @th,256,8 0x2a drop"), SENDS_FAST),
        (Chain("inet", OUTPUT, "ip daddr 192.0.2.3 drop"), Route::XDP),
        (Chain("inet", "filter hook postrouting", "ip6 daddr 2001:db8::3 drop"), Route::XDP),
        (Chain("inet", OUTPUT, "udp length > 300 drop"), RECEIVES_FAST),
        (
            Chain("netdev", "filter hook egress device eth0", "ip daddr 192.0.2.3 drop"),
            RECEIVES_FAST,
        ),
        (
            Script(
                "ip rule add fwmark 7 blackhole pref 7$N; nft \"table ip marks$N { chain c {
                    type route hook output priority 0; ip daddr 192.0.2.3 meta mark set 7; }; }\"",
            ),
            RECEIVES_FAST,
        ),
        (
            Script(
                "tc qdisc replace dev eth0 clsact; tc filter add dev eth0 ingress protocol ip \
                 u32 match ip src 192.0.2.3 action mirred egress redirect dev spare",
            ),
            SENDS_FAST,
        ),
        (
            Script(
                "tc qdisc replace dev eth0 clsact; tc filter add dev eth0 egress protocol ip \
                 u32 match ip dst 192.0.2.3 action mirred egress redirect dev spare",
            ),
            RECEIVES_FAST,
        ),
        // A token bucket drops a packet that is larger than the bucket.
        (Script("tc qdisc replace dev eth0 root tbf rate 1gbit burst 500 limit 1m"), RECEIVES_FAST),
        (
            Script(
                "ip route replace 203.0.113.0/24 dev spare
                 echo 1 > /proc/sys/net/ipv4/conf/eth0/rp_filter",
            ),
            Route::XDP,
        ),
        (Script("ip xfrm policy update src 192.0.2.3 dir in action block"), Route::XDP),
        (Script("ip xfrm policy update dst 192.0.2.3 dir out action block"), Route::XDP),
        (Policy::Tcx(Hook::Ingress), SENDS_FAST),
        (Policy::Tcx(Hook::Egress), RECEIVES_FAST),
        (Policy::Cgroup(Hook::Ingress), SENDS_FAST),
        (Policy::Cgroup(Hook::Egress), RECEIVES_FAST),
        (Policy::ServicePort, Route::KERNEL),
        (Policy::SocketFilter, SENDS_FAST),
    ];
    for kind in ["nft", "legacy"] {
        all.extend([
            (Iptables(kind, "$T -t raw -A PREROUTING -s $PEER -j DROP"), Route::XDP),
            (Iptables(kind, IPSET), Route::XDP),
            (Iptables(kind, STATEFUL), Route::XDP),
            (Iptables(kind, NESTED), Route::XDP),
            (Iptables(kind, BY_LENGTH), SENDS_FAST),
            (Iptables(kind, "$T -t mangle -A POSTROUTING -d $PEER -j DROP"), Route::XDP),
        ]);
    }
    all
}

enum Server {
    Kernel(net::UdpSocket),
    Ours(UdpSocket, Interface),
}

/// What arrived: at which socket, from whom, and how long it was.
type Arrivals = Vec<(SocketAddr, SocketAddr, usize)>;

/// A host with a server, and its peers.
struct World {
    server: Option<Server>,
    socket: net::UdpSocket,
    peers: Vec<net::UdpSocket>,
    links: Vec<BpfLink>,
    policies: usize,
    cgroup: Cgroup,
    lab: Lab,
}

impl World {
    fn new() -> Self {
        let lab = Lab::pair();
        // Neighbour discovery is left out, since many of the policies would drop it.
        lab.server.run(
            "ip link set eth0 address 02:00:00:00:00:01; ip route add default via 192.0.2.2
             for ip in 192.0.2.2 192.0.2.3 2001:db8::2 2001:db8::3; do
                 ip neighbour replace $ip lladdr 02:00:00:00:00:02 dev eth0
             done
             ip link add spare up type veth",
        );
        lab.client.run(
            "ip link set eth0 address 02:00:00:00:00:02
             for ip in 192.0.2.3 203.0.113.5 2001:db8::3; do ip address add $ip dev eth0; done
             for ip in 192.0.2.1 2001:db8::1; do
                 ip neighbour replace $ip lladdr 02:00:00:00:00:01 dev eth0
             done",
        );
        let cgroup = Cgroup::create();
        let mut peers = Vec::new();
        for ip in PEER_ADDRESSES {
            for port in PEER_PORTS {
                let address = SocketAddr::new(ip.parse().unwrap(), port);
                qxdp_lab::eventually("the address is usable", || {
                    lab.client.within(|| net::UdpSocket::bind((address.ip(), 0))).is_ok()
                });
                peers.push(large_socket(&lab.client, &address.to_string()));
            }
        }
        let socket = cgroup.within(|| large_socket(&lab.server, "[::]:7000"));
        Self { server: None, socket, peers, links: Vec::new(), policies: 0, cgroup, lab }
    }

    fn serve_on_the_kernel(&mut self) {
        self.server = Some(Server::Kernel(self.socket.try_clone().unwrap()));
    }

    fn serve_on_af_xdp(&mut self) {
        let nic = open(&self.lab.server);
        let socket = self.lab.server.within(|| nic.adopt(self.socket.try_clone().unwrap()));
        self.server = Some(Server::Ours(socket.unwrap(), nic));
    }

    fn apply(&mut self, policy: Policy) {
        self.policies += 1;
        let host = &self.lab.server;
        let run = |script: &str| drop(host.run(&format!("N={}\n{script}", self.policies)));
        match policy {
            Policy::Chain(family, hook, body) => run(&format!(
                "nft \"table {family} t$N {{ chain c {{ type {hook} priority 0; {body}; }}; }}\""
            )),
            Policy::Script(script) => run(script),
            Policy::Iptables(kind, script) => {
                run(&format!("T='iptables-{kind} -w' V= PEER=192.0.2.3\n{script}"));
                run(&format!("T='ip6tables-{kind} -w' V=6 PEER=2001:db8::3\n{script}"));
            }
            Policy::Tcx(hook) => self.links.push(host.drop_with_tcx("eth0", hook, LONGEST_ALLOWED)),
            Policy::Cgroup(hook) => {
                self.links.push(self.cgroup.drop_packets(hook, LONGEST_ALLOWED));
            }
            Policy::ServicePort => {
                self.links.extend(self.cgroup.map_port(PEER_PORTS[1], PEER_PORTS[0]));
            }
            Policy::SocketFilter => {
                let step = |code: u32, skip, value| SockFilter::new(code as u16, skip, 0, value);
                let filter = [
                    step(libc::BPF_LD | libc::BPF_LEN, 0, 0),
                    step(libc::BPF_JMP | libc::BPF_JGT, 1, LONGEST_ALLOWED.into()),
                    step(libc::BPF_RET, 0, u32::MAX),
                    step(libc::BPF_RET, 0, 0),
                ];
                SockRef::from(&self.socket).attach_filter(&filter).unwrap();
            }
        }
    }

    /// Sends a datagram of each length on each flow. Every byte of the short ones is `label`.
    async fn send(&self, label: u8) {
        for len in LENGTHS {
            let mut payload = vec![label; len];
            payload[20..].fill(0x2a);
            for peer in &self.peers {
                let address = peer.local_addr().unwrap();
                // The server goes first, so that conntrack knows the flow when the peer sends.
                if address.port() == PEER_PORTS[1] {
                    // A refusal shows as a datagram that does not arrive.
                    _ = match self.server.as_ref().unwrap() {
                        Server::Kernel(socket) => socket.send_to(&payload, address),
                        Server::Ours(socket, _) => socket.send_to(&payload, address).await,
                    };
                }
                peer.send_to(&payload, if address.is_ipv4() { V4 } else { V6 }).unwrap();
            }
        }
    }

    /// Empties every socket, and adds the datagrams with this label to `arrivals`.
    fn collect(&self, label: u8, arrivals: &mut Arrivals) {
        let mut drain = |local, receive: &dyn Fn(&mut [u8]) -> std::io::Result<_>| {
            let mut buffer = [0; 1000];
            while let Ok((len, source)) = receive(&mut buffer) {
                if buffer[0] == label {
                    arrivals.push((local, source, len));
                }
            }
        };
        match self.server.as_ref().unwrap() {
            Server::Kernel(socket) => drain(V6, &|buffer| socket.recv_from(buffer)),
            Server::Ours(socket, _) => drain(V6, &|buffer| socket.try_recv_from(buffer)),
        }
        for peer in &self.peers {
            drain(peer.local_addr().unwrap(), &|buffer| peer.recv_from(buffer));
        }
    }

    fn xdp_packets(&self) -> (u64, u64) {
        let Some(Server::Ours(_, nic)) = &self.server else { panic!("it is not ours") };
        (nic.stats().rx_xdp_packets, nic.stats().tx_xdp_packets)
    }
}

struct Twins {
    kernel: World,
    ours: World,
    applied: Vec<Policy>,
}

impl Twins {
    fn start(policies: &[Policy]) -> Self {
        let mut twins = Self { kernel: World::new(), ours: World::new(), applied: Vec::new() };
        for &policy in policies {
            twins.apply(policy);
        }
        twins.kernel.serve_on_the_kernel();
        twins.ours.serve_on_af_xdp();
        twins
    }

    fn apply(&mut self, policy: Policy) {
        self.applied.push(policy);
        self.kernel.apply(policy);
        self.ours.apply(policy);
    }

    /// Keeps every flow busy for `time`, and returns what arrived at the kernel's and at ours.
    async fn run(&self, label: u8, time: Duration) -> [Arrivals; 2] {
        let mut arrivals = [Vec::new(), Vec::new()];
        let started = Instant::now();
        while started.elapsed() < time {
            self.kernel.send(label).await;
            self.ours.send(label).await;
            sleep(Duration::from_millis(40)).await;
            self.kernel.collect(label, &mut arrivals[0]);
            self.ours.collect(label, &mut arrivals[1]);
        }
        arrivals
    }

    /// Returns the directions that took AF_XDP.
    async fn assert_alike(&self) -> Route {
        let label = self.applied.len() as u8 + 1;
        let before = self.ours.xdp_packets();
        let [mut expected, mut found] = self.run(label, 2 * QUIET).await;
        sleep(QUIET).await;
        self.kernel.collect(label, &mut expected);
        self.ours.collect(label, &mut found);
        expected.sort();
        found.sort();
        let count = |all: &Arrivals, one| all.iter().filter(|&other| other == one).count();
        for arrival in expected.iter().chain(&found) {
            let applied = &self.applied;
            let context = format!("copies of {arrival:?} under {applied:?}");
            assert_eq!(count(&found, arrival), count(&expected, arrival), "{context}");
        }
        let after = self.ours.xdp_packets();
        Route { inbound: after.0 > before.0, outbound: after.1 > before.1 }
    }

    async fn change_during_traffic(&mut self, policy: Policy) -> Route {
        self.run(0, QUIET).await;
        self.apply(policy);
        self.run(0, REACTION).await;
        self.assert_alike().await
    }
}

/// Runs the cases `0..count`, several at a time, since each mostly waits.
fn in_parallel(count: usize, case: impl AsyncFn(usize) + Sync) {
    let next = AtomicUsize::new(0);
    let work = || {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        loop {
            let index = next.fetch_add(1, Ordering::Relaxed);
            if index >= count {
                return;
            }
            runtime.block_on(case(index));
        }
    };
    thread::scope(|scope| {
        for _ in 0..8 {
            scope.spawn(work);
        }
    });
}

#[test]
#[ignore = "needs root"]
fn each_policy_holds_from_the_first_packet() {
    let catalogue = catalogue();
    in_parallel(catalogue.len(), async |index| {
        let (policy, fast) = catalogue[index];
        assert_eq!(Twins::start(&[policy]).assert_alike().await, fast, "{policy:?}");
    });
}

#[test]
#[ignore = "needs root"]
fn each_policy_reaches_running_flows_within_two_seconds() {
    let catalogue = catalogue();
    in_parallel(catalogue.len(), async |index| {
        let (policy, fast) = catalogue[index];
        assert_eq!(Twins::start(&[]).change_during_traffic(policy).await, fast, "{policy:?}");
    });
}

#[test]
#[ignore = "needs root"]
fn random_policies_before_and_during_traffic_give_what_they_give_a_kernel_socket() {
    let catalogue = catalogue();
    in_parallel(16, async |seed| {
        let mut random = Rng::with_seed(seed as u64);
        let mut pick = || catalogue[random.usize(..catalogue.len())].0;
        let mut twins = Twins::start(&[pick(), pick()]);
        twins.assert_alike().await;
        for _ in 0..2 {
            twins.change_during_traffic(pick()).await;
        }
    });
}

//! Each socket option must do to our socket what it does to a kernel socket.

use std::{
    io::Read,
    net::{self, SocketAddr},
    os::fd::AsFd,
    time::Duration,
};

use libc::{IPPROTO_IP, IPPROTO_IPV6, IPPROTO_UDP, SOL_SOCKET};
use qxdp_lab::{Lab, set_socket_option};
use qxdp_udp::{Ecn, Interface, UdpSocket, XdpMode};
use socket2::{Domain, SockRef, Socket, Type};
use tokio::time::{sleep, timeout};

use crate::{
    frames::{IP, Injector, put},
    rig::{QUIET, catch_up, large_socket, open, patiently, send_until_fast, until},
};

/// Both are behind a gateway, which a mark changes.
const FAR_V4: &str = "[::ffff:198.51.100.2]:9";
const FAR_V6: &str = "[2001:db8:1::2]:9";
const PATTERN: &[u8] = b"opts";
const LOOPBACK: u32 = 1;

/// An option's name, level and number, and a value for it.
type Setting = (&'static str, i32, i32, Vec<u8>);

macro_rules! set {
    ($level:ident, $name:ident, bytes $bytes:expr) => {
        (stringify!($name), $level, libc::$name, $bytes.to_vec())
    };
    ($level:ident, $name:ident, $number:expr) => {
        set!($level, $name, bytes u32::to_ne_bytes($number))
    };
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Path {
    Rings,
    /// The socket's reason must have this text.
    Kernel(&'static str),
    /// Nothing arrives or leaves by the interface at all.
    Elsewhere,
}

fn for_sending() -> Vec<(Setting, &'static str, Path)> {
    use Path::{Elsewhere, Rings};
    let named = |setting: Setting, peer| (setting.clone(), peer, Path::Kernel(setting.0));
    let padding = [0u8, 0, 1, 4, 0, 0, 0, 0];
    let extension = Path::Kernel("extension header");
    vec![
        (set!(IPPROTO_IP, IP_TTL, 9), FAR_V4, Rings),
        (set!(IPPROTO_IP, IP_TOS, 0xb8), FAR_V4, Rings),
        (set!(IPPROTO_IP, IP_MTU_DISCOVER, 2), FAR_V4, Rings),
        (set!(IPPROTO_IP, IP_RECVERR, 1), FAR_V4, Rings),
        (set!(IPPROTO_IP, IP_FREEBIND, 1), FAR_V4, Rings),
        (set!(IPPROTO_IP, IP_TRANSPARENT, 1), FAR_V4, Rings),
        (set!(IPPROTO_IP, IP_MULTICAST_TTL, 9), FAR_V4, Rings),
        (set!(IPPROTO_IPV6, IPV6_UNICAST_HOPS, 9), FAR_V6, Rings),
        (set!(IPPROTO_IPV6, IPV6_TCLASS, 0xb8), FAR_V6, Rings),
        (set!(IPPROTO_IPV6, IPV6_AUTOFLOWLABEL, 0), FAR_V6, Rings),
        (set!(IPPROTO_IPV6, IPV6_AUTOFLOWLABEL, 1), FAR_V6, Rings),
        (set!(IPPROTO_IPV6, IPV6_DONTFRAG, 1), FAR_V6, Rings),
        (set!(SOL_SOCKET, SO_MARK, 7), FAR_V4, Rings),
        (set!(SOL_SOCKET, SO_MARK, 7), FAR_V6, Rings),
        (set!(SOL_SOCKET, SO_NO_CHECK, 1), FAR_V4, Rings),
        (set!(SOL_SOCKET, SO_SNDBUF, 4096), FAR_V4, Rings),
        (set!(SOL_SOCKET, SO_BROADCAST, 1), FAR_V4, Rings),
        (set!(SOL_SOCKET, SO_BINDTODEVICE, bytes b"eth0"), FAR_V4, Rings),
        (set!(SOL_SOCKET, SO_BINDTODEVICE, bytes b"lo"), FAR_V6, Elsewhere),
        named(set!(SOL_SOCKET, SO_DONTROUTE, 1), FAR_V4),
        named(set!(SOL_SOCKET, SO_PRIORITY, 3), FAR_V4),
        named(set!(SOL_SOCKET, SO_MAX_PACING_RATE, 1_000_000), FAR_V4),
        named(set!(SOL_SOCKET, SO_TIMESTAMPING, libc::SOF_TIMESTAMPING_TX_SCHED), FAR_V4),
        named(set!(IPPROTO_IP, IP_TOS, 0xba), FAR_V4),
        named(set!(IPPROTO_IP, IP_MTU_DISCOVER, 0), FAR_V4),
        named(set!(IPPROTO_IP, IP_MTU_DISCOVER, 5), FAR_V4),
        named(set!(IPPROTO_IP, IP_OPTIONS, bytes [1u8; 4]), FAR_V4),
        named(set!(IPPROTO_IP, IP_UNICAST_IF, LOOPBACK.to_be()), FAR_V4),
        named(set!(IPPROTO_IPV6, IPV6_TCLASS, 0xb9), FAR_V6),
        named(set!(IPPROTO_IPV6, IPV6_UNICAST_IF, LOOPBACK.to_be()), FAR_V6),
        named(set!(IPPROTO_IPV6, IPV6_FLOWINFO_SEND, 1), FAR_V6),
        named(set!(IPPROTO_IPV6, IPV6_ADDR_PREFERENCES, 1), FAR_V6),
        (set!(IPPROTO_IPV6, IPV6_HOPOPTS, bytes padding), FAR_V6, extension),
        (set!(IPPROTO_IPV6, IPV6_DSTOPTS, bytes padding), FAR_V6, extension),
        named(set!(IPPROTO_UDP, UDP_CORK, 1), FAR_V4),
        named(set!(IPPROTO_UDP, UDP_SEGMENT, 100), FAR_V4),
        named(set!(IPPROTO_UDP, UDP_NO_CHECK6_TX, 1), FAR_V6),
    ]
}

fn for_receiving() -> Vec<(Setting, Path)> {
    const ESP_IN_UDP: u32 = 2;
    let named = |setting: Setting| (setting.clone(), Path::Kernel(setting.0));
    vec![
        named(set!(IPPROTO_UDP, UDP_NO_CHECK6_RX, 1)),
        named(set!(IPPROTO_UDP, UDP_ENCAP, ESP_IN_UDP)),
        (set!(SOL_SOCKET, SO_BINDTODEVICE, bytes b"lo"), Path::Elsewhere),
        (set!(SOL_SOCKET, SO_BINDTODEVICE, bytes b"eth0"), Path::Rings),
        (set!(SOL_SOCKET, SO_REUSEADDR, 1), Path::Rings),
        (set!(SOL_SOCKET, SO_REUSEPORT, 1), Path::Rings),
        (set!(SOL_SOCKET, SO_RCVBUF, 4 << 20), Path::Rings),
        (set!(SOL_SOCKET, SO_RCVLOWAT, 1000), Path::Rings),
        (set!(SOL_SOCKET, SO_TIMESTAMPNS, 1), Path::Rings),
        (set!(IPPROTO_IP, IP_MINTTL, 255), Path::Rings),
        (set!(IPPROTO_IP, IP_RECVORIGDSTADDR, 1), Path::Rings),
        (set!(IPPROTO_IPV6, IPV6_MINHOPCOUNT, 255), Path::Rings),
        (set!(IPPROTO_IPV6, IPV6_RECVHOPLIMIT, 1), Path::Rings),
        (set!(IPPROTO_UDP, UDP_GRO, 1), Path::Rings),
    ]
}

fn apply((name, level, number, value): &Setting, socket: impl AsFd) {
    set_socket_option(socket, *level, *number, value).expect(name);
}

fn new_socket(lab: &Lab) -> net::UdpSocket {
    lab.server.within(|| net::UdpSocket::bind("[::]:0")).unwrap()
}

fn adopt(lab: &Lab, nic: &Interface, socket: net::UdpSocket) -> UdpSocket {
    lab.server.within(|| nic.adopt(socket)).unwrap()
}

#[track_caller]
fn assert_reason(socket: &UdpSocket, path: Path, case: &str) {
    let reason = socket.kernel_reason();
    match path {
        Path::Rings => assert_eq!(reason, None, "{case}"),
        Path::Kernel(text) => {
            assert!(reason.as_ref().is_some_and(|why| why.contains(text)), "{case}: {reason:?}");
        }
        Path::Elsewhere => {}
    }
}

/// The frames that a send led to, or its errno.
type Outcome = Result<Vec<Vec<u8>>, Option<i32>>;

/// The far side of a server whose neighbours never need to be asked for.
struct Wire {
    packets: Socket,
    fence: net::UdpSocket,
}

impl Wire {
    fn new(lab: &Lab) -> Self {
        lab.send_packets_singly().unwrap();
        lab.client.run("ethtool -K eth0 gro off");
        for (ip, usual, marked) in
            [("ip -4", "192.0.2.8", "192.0.2.9"), ("ip -6", "2001:db8::8", "2001:db8::9")]
        {
            lab.server.run(&format!(
                "{ip} neighbour add {usual} lladdr 02:00:00:00:00:08 dev eth0; \
                 {ip} neighbour add {marked} lladdr 02:00:00:00:00:09 dev eth0; \
                 {ip} route add default via {usual}; \
                 {ip} route add default via {marked} table 7; {ip} rule add fwmark 7 table 7"
            ));
        }
        let all = i32::from((libc::ETH_P_ALL as u16).to_be()).into();
        let packets = lab.client.within(|| Socket::new(Domain::PACKET, Type::RAW, Some(all)));
        let packets = packets.unwrap();
        packets.set_read_timeout(Some(Duration::from_secs(30))).unwrap();
        Self { packets, fence: new_socket(lab) }
    }

    fn outcome(&mut self, sent: std::io::Result<usize>) -> Outcome {
        self.fence.send_to(b"fence", FAR_V4).unwrap();
        let mut frames = Vec::new();
        let mut buffer = [0; 2048];
        loop {
            let len = self.packets.read(&mut buffer).unwrap();
            if buffer[..len].ends_with(b"fence") {
                return sent.map(|_| frames).map_err(|error| error.raw_os_error());
            }
            frames.extend(comparable(&buffer[..len]));
        }
    }

    async fn compare(&mut self, ours: &UdpSocket, oracle: &net::UdpSocket, peer: &str, case: &str) {
        let peer: SocketAddr = peer.parse().unwrap();
        let payload = PATTERN.repeat(50);
        let expected = self.outcome(oracle.send_to(&payload, peer));
        let sent = patiently(ours.send_to(&payload, peer)).await;
        assert_eq!(self.outcome(sent), expected, "{case}");
    }
}

/// A frame of [`PATTERN`], less what differs between any two sockets.
fn comparable(frame: &[u8]) -> Option<Vec<u8>> {
    let udp = frame.windows(PATTERN.len()).position(|window| window == PATTERN)? - 8;
    let mut frame = frame.to_vec();
    put(&mut frame, udp, 0);
    let has_checksum = frame[udp + 6..udp + 8] != [0, 0];
    put(&mut frame, udp + 6, has_checksum.into());
    if frame[IP] >> 4 == 4 {
        // These are the identification and the header's checksum.
        put(&mut frame, IP + 4, 0);
        put(&mut frame, IP + 10, 0);
    } else {
        let has_label = frame[IP + 1] & 0xf != 0 || frame[IP + 2..IP + 4] != [0, 0];
        frame[IP + 1] &= 0xf0;
        put(&mut frame, IP + 2, has_label.into());
    }
    Some(frame)
}

#[tokio::test]
#[ignore = "needs root"]
async fn each_option_for_sending_holds_whether_it_is_set_before_or_after() {
    let lab = Lab::pair();
    let mut wire = Wire::new(&lab);
    let nic = open(&lab.server);
    for (setting, peer, path) in for_sending() {
        for when in ["before adoption", "after adoption", "after binding"] {
            let case = format!("{setting:?} {when}");
            let oracle = new_socket(&lab);
            apply(&setting, &oracle);
            let socket = new_socket(&lab);
            let ours = match when {
                "before adoption" => {
                    apply(&setting, &socket);
                    adopt(&lab, &nic, socket)
                }
                "after adoption" => adopt(&lab, &nic, socket),
                _ => lab.server.within(|| nic.bind("[::]:0".parse().unwrap())).unwrap(),
            };
            if when != "before adoption" {
                send_until_fast(&nic, &ours, peer.parse().unwrap()).await;
                apply(&setting, &ours);
            }

            let before = nic.stats().tx_xdp_packets;
            wire.compare(&ours, &oracle, peer, &case).await;
            assert_reason(&ours, path, &case);
            // The second barrier follows the answer to the route's lookup.
            for _ in 0..3 {
                catch_up(&nic);
                wire.compare(&ours, &oracle, peer, &case).await;
            }
            if path == Path::Rings {
                patiently(async {
                    while nic.stats().tx_xdp_packets == before {
                        sleep(Duration::from_millis(1)).await;
                        wire.compare(&ours, &oracle, peer, &case).await;
                    }
                })
                .await;
            } else {
                assert_eq!(nic.stats().tx_xdp_packets, before, "{case}");
            }
        }
    }
}

#[tokio::test]
#[ignore = "needs root"]
async fn an_option_that_is_set_on_a_copy_holds_within_half_a_second_on_either_path() {
    let lab = Lab::pair();
    let mut wire = Wire::new(&lab);
    for mode in [XdpMode::Native, XdpMode::Off] {
        let nic = lab.server.within(|| Interface::builder("eth0").mode(mode).open()).unwrap();
        let oracle = new_socket(&lab);
        let copy = new_socket(&lab);
        let socket = copy.try_clone().unwrap();
        let ours = lab.server.within(|| nic.socket().quic(true).adopt(socket)).unwrap();
        wire.compare(&ours, &oracle, FAR_V4, "at first").await;
        if mode == XdpMode::Native {
            send_until_fast(&nic, &ours, FAR_V4.parse().unwrap()).await;
        }
        for setting in [
            set!(IPPROTO_IP, IP_TTL, 9),
            set!(IPPROTO_IP, IP_TOS, 0xb8),
            set!(SOL_SOCKET, SO_MARK, 7),
        ] {
            apply(&setting, &oracle);
            apply(&setting, &copy);
        }
        sleep(Duration::from_millis(500)).await;
        wire.compare(&ours, &oracle, FAR_V4, "at once").await;
        if mode == XdpMode::Native {
            send_until_fast(&nic, &ours, FAR_V4.parse().unwrap()).await;
        }
        wire.compare(&ours, &oracle, FAR_V4, "later").await;
    }
}

/// Sends a port one datagram in each family, and one of IPv6 without a checksum.
fn inject(injector: &mut Injector, port: u16) {
    for (source, ip, payload) in [
        ("192.0.2.2:9", qxdp_lab::SERVER_V4, "this came by IPv4"),
        ("[2001:db8::2]:9", qxdp_lab::SERVER_V6, "this came by IPv6"),
        ("[2001:db8::2]:9", qxdp_lab::SERVER_V6, "this has no checksum"),
    ] {
        let destination = SocketAddr::new(ip, port);
        let mut frame =
            injector.frame(source.parse().unwrap(), destination, payload.as_bytes(), Ecn::NotEct);
        if payload.ends_with("checksum") {
            put(&mut frame, IP + 46, 0);
        }
        injector.send(&frame);
    }
}

#[tokio::test]
#[ignore = "needs root"]
async fn each_option_for_receiving_holds_whether_it_is_set_before_or_after() {
    let lab = Lab::pair();
    let mut injector = Injector::new(&lab);
    let nic = open(&lab.server);
    let fence = new_socket(&lab);
    let mut buffer = [0; 64];
    for (setting, path) in for_receiving() {
        for is_late in [false, true] {
            let case = format!("{setting:?}, late: {is_late}");
            let oracle = new_socket(&lab);
            apply(&setting, &oracle);
            oracle.set_nonblocking(true).unwrap();
            let copy = new_socket(&lab);
            if !is_late {
                apply(&setting, &copy);
            }
            let ours = adopt(&lab, &nic, copy.try_clone().unwrap());
            if is_late {
                apply(&setting, &copy);
                catch_up(&nic);
            }

            let before = nic.stats().rx_xdp_packets;
            let mut rounds = 0;
            while rounds < 2 || path == Path::Rings && nic.stats().rx_xdp_packets == before {
                rounds += 1;
                assert!(rounds < 100, "{case} never took the rings");
                for local in [ours.local_addr(), oracle.local_addr(), fence.local_addr()] {
                    inject(&mut injector, local.unwrap().port());
                }
                for _ in 0..2 {
                    fence.recv(&mut buffer).unwrap();
                }
                let mut expected = Vec::new();
                while let Ok(len) = oracle.recv(&mut buffer) {
                    expected.push(buffer[..len].to_vec());
                }
                let mut delivered = Vec::new();
                while delivered.len() < expected.len() {
                    let len = patiently(ours.recv(&mut buffer)).await.unwrap();
                    delivered.push(buffer[..len].to_vec());
                }
                assert!(timeout(QUIET / 30, ours.recv(&mut buffer)).await.is_err(), "{case}");
                delivered.sort();
                expected.sort();
                assert_eq!(delivered, expected, "{case}");
            }
            assert_eq!(nic.stats().rx_xdp_packets > before, path == Path::Rings, "{case}");
            assert_reason(&ours, path, &case);
        }
    }
}

#[tokio::test]
#[ignore = "needs root"]
async fn a_peer_that_is_set_through_the_descriptor_shuts_others_out() {
    let lab = Lab::pair();
    let nic = open(&lab.server);
    let ours = adopt(&lab, &nic, new_socket(&lab));
    let address = SocketAddr::new(qxdp_lab::SERVER_V6, ours.local_addr().unwrap().port());
    let [peer, stranger] = ["[2001:db8::2]:9", "[::]:10"].map(|at| large_socket(&lab.client, at));
    SockRef::from(&ours).connect(&peer.local_addr().unwrap().into()).unwrap();
    catch_up(&nic);
    while nic.stats().rx_xdp_packets < 10 {
        stranger.send_to(b"x", address).unwrap();
        peer.send_to(b"x", address).unwrap();
        assert_eq!(patiently(ours.recv_from(&mut [0])).await.unwrap().1.port(), 9);
    }
}

#[tokio::test]
#[ignore = "needs root"]
async fn a_socket_without_a_peer_hears_of_icmp_errors_once_it_asks_to() {
    let lab = Lab::pair();
    let nic = open(&lab.server);
    let ours = adopt(&lab, &nic, new_socket(&lab));
    let closed = "[2001:db8::2]:9".parse().unwrap();
    let listener = large_socket(&lab.client, "[::]:9");
    send_until_fast(&nic, &ours, closed).await;
    drop(listener);
    apply(&set!(IPPROTO_IPV6, IPV6_RECVERR, 1), &ours);
    let (received, sent) = tokio::join!(biased; patiently(async { ours.recv(&mut [0]).await }), ours.send_to(b"x", closed));
    sent.unwrap();
    assert_eq!(received.unwrap_err().kind(), std::io::ErrorKind::ConnectionRefused);
}

#[tokio::test]
#[ignore = "needs root"]
async fn an_unbound_socket_gets_a_port_and_one_of_another_protocol_is_refused() {
    let lab = Lab::pair();
    let nic = open(&lab.server);
    let make = |kind| lab.server.within(|| Socket::new(Domain::IPV4, kind, None)).unwrap().into();
    let refusal = lab.server.within(|| nic.adopt(make(Type::STREAM))).unwrap_err();
    assert!(refusal.to_string().contains("not a UDP socket"), "{refusal}");

    let ours = adopt(&lab, &nic, make(Type::DGRAM));
    let peer = large_socket(&lab.client, "192.0.2.2:9");
    send_until_fast(&nic, &ours, peer.local_addr().unwrap()).await;
    until(|| peer.peek_from(&mut [0]).is_ok()).await;
    while let Ok((_, source)) = peer.recv_from(&mut [0]) {
        assert_eq!(source.port(), ours.local_addr().unwrap().port());
    }
}

#[tokio::test]
#[ignore = "needs root"]
async fn each_socket_says_why_its_own_traffic_is_not_on_the_rings() {
    let lab = Lab::pair();
    let nic = open(&lab.server);
    let bind = |address: &str| crate::rig::bind(&lab.server, &nic, address);
    let [fast, local, by_loopback, released] =
        ["[::]:7000", "127.0.0.1:7001", "[::]:7002", "[::]:7003"].map(bind);
    released.release();
    for _ in 0..40 {
        by_loopback.send_to(b"x", "[::1]:7002".parse().unwrap()).await.unwrap();
        patiently(by_loopback.recv(&mut [0])).await.unwrap();
    }
    send_until_fast(&nic, &fast, "[2001:db8::2]:9".parse().unwrap()).await;
    assert_reason(&fast, Path::Rings, "fast");
    assert_reason(&local, Path::Kernel("bound to another device"), "local");
    assert_reason(&by_loopback, Path::Kernel("may come by another device"), "loopback");
    assert_reason(&released, Path::Kernel("released"), "released");
    assert_eq!(nic.kernel_reason_for(7000), None);
    assert_eq!(nic.kernel_reason_for(7002), by_loopback.kernel_reason());
    assert!(nic.kernel_reason_for(1).unwrap().contains("no socket"));
}

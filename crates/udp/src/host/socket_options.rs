//! The options of a socket that bear on what it sends.
//!
//! Each is either applied to our own headers, or is an *obstacle* that leaves sending to the kernel.

use std::{
    ffi::c_int,
    io,
    net::{IpAddr, SocketAddr},
};

use libc::{IPPROTO_IP, IPPROTO_IPV6, IPPROTO_UDP, SOL_SOCKET};
use qxdp_wire::Protocol;
use socket2::{Domain, Socket, Type};

use crate::sys;

const SO_BINDTOIFINDEX: c_int = 62;
const ECN_BITS: u8 = 0b11;

/// An option's level and name, a test of its value, and how the log names it.
type Obstacle = (c_int, c_int, fn(u32) -> bool, &'static str);

macro_rules! obstacles {
    ($($level:ident, $name:ident, $test:expr;)*) => {
        &[$(($level, libc::$name, $test, concat!("the socket option ", stringify!($name)))),*]
    };
}

const FOR_ALL: &[Obstacle] = obstacles! {
    SOL_SOCKET, SO_DONTROUTE, is_set;
    SOL_SOCKET, SO_MAX_PACING_RATE, |rate| rate != u32::MAX;
    SOL_SOCKET, SO_TIMESTAMPING, |flags| flags & TRANSMIT_TIMESTAMPS != 0;
    IPPROTO_UDP, UDP_CORK, is_set;
    IPPROTO_UDP, UDP_SEGMENT, is_set;
};
const FOR_IPV4: &[Obstacle] = obstacles! {
    IPPROTO_IP, IP_UNICAST_IF, is_set;
    IPPROTO_IP, IP_MTU_DISCOVER, clears_dont_fragment;
};
const FOR_IPV6: &[Obstacle] = obstacles! {
    IPPROTO_IPV6, IPV6_UNICAST_IF, is_set;
    IPPROTO_IPV6, IPV6_FLOWINFO_SEND, is_set;
    IPPROTO_IPV6, IPV6_ADDR_PREFERENCES, |flags| flags != DEFAULT_ADDRESS_PREFERENCES;
    IPPROTO_UDP, UDP_NO_CHECK6_TX, is_set;
};
/// These options hold headers, and so are set if they are not empty.
const IPV6_EXTENSIONS: [c_int; 4] =
    [libc::IPV6_HOPOPTS, libc::IPV6_DSTOPTS, libc::IPV6_RTHDR, libc::IPV6_RTHDRDSTOPTS];

const TRANSMIT_TIMESTAMPS: u32 = libc::SOF_TIMESTAMPING_TX_HARDWARE
    | libc::SOF_TIMESTAMPING_TX_SOFTWARE
    | libc::SOF_TIMESTAMPING_TX_SCHED;
const DEFAULT_ADDRESS_PREFERENCES: u32 =
    (libc::IPV6_PREFER_SRC_PUBTMP_DEFAULT | libc::IPV6_PREFER_SRC_HOME) as u32;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct SocketOptions {
    pub(crate) protocol: Protocol,
    pub(crate) port: u16,
    pub(super) uid: u32,
    pub(crate) mark: u32,
    /// From `SO_BINDTODEVICE`.
    pub(crate) device: Option<u32>,
    /// From `SO_NO_CHECK`.
    pub(super) omits_ipv4_checksum: bool,
    /// From `IPV6_AUTOFLOWLABEL`.
    pub(super) has_flow_labels: bool,
    /// From `IP_RECVERR` or `IPV6_RECVERR`: it hears of ICMP errors even without a peer.
    pub(crate) reports_errors: bool,
    /// The receive buffer that the host gives a new socket.
    pub(crate) default_buffer_bytes: usize,
    /// QUIC sets the ECN bits of each packet itself.
    sets_ecn: bool,
    v4: FamilyOptions,
    v6: FamilyOptions,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct FamilyOptions {
    /// The type of service or traffic class.
    class: u8,
    /// `None` if it is the `default_hop_limit`, which the kernel reports for one that was never set.
    pub(super) hop_limit: Option<u8>,
    default_hop_limit: u32,
    pub(super) obstacle: Option<&'static str>,
}

impl SocketOptions {
    /// Reads the options of a socket that is bound to `local`, in its own network namespace.
    pub(crate) fn read(socket: &Socket, local: SocketAddr, is_quic: bool) -> io::Result<Self> {
        let fresh = Socket::new(Domain::for_address(local), Type::DGRAM, None)?;
        let family = |level, name| FamilyOptions {
            default_hop_limit: number(&fresh, level, name).unwrap_or(0),
            ..FamilyOptions::default()
        };
        let fixed = Self {
            protocol: if socket.r#type()? == Type::STREAM { Protocol::Tcp } else { Protocol::Udp },
            port: local.port(),
            uid: rustix::fs::fstat(socket)?.st_uid,
            default_buffer_bytes: fresh.recv_buffer_size()?,
            sets_ecn: is_quic,
            v4: family(IPPROTO_IP, libc::IP_TTL),
            v6: family(IPPROTO_IPV6, libc::IPV6_UNICAST_HOPS),
            ..Self::default()
        };
        Ok(fixed.read_again(socket))
    }

    /// The options as they are now. This allocates nothing, and works in any namespace.
    pub(crate) fn read_again(self, socket: &Socket) -> Self {
        let read = |level, name| number(socket, level, name).unwrap_or(0);
        let family = |earlier: FamilyOptions, level, class, hops| FamilyOptions {
            class: read(level, class) as u8,
            hop_limit: Some(read(level, hops))
                .filter(|&limit| limit != earlier.default_hop_limit)
                .map(|limit| limit as u8),
            ..earlier
        };
        let mut options = Self {
            mark: read(SOL_SOCKET, libc::SO_MARK),
            device: bound_device(socket),
            omits_ipv4_checksum: is_set(read(SOL_SOCKET, libc::SO_NO_CHECK)),
            has_flow_labels: is_set(read(IPPROTO_IPV6, libc::IPV6_AUTOFLOWLABEL)),
            reports_errors: is_set(read(IPPROTO_IP, libc::IP_RECVERR))
                || is_set(read(IPPROTO_IPV6, libc::IPV6_RECVERR)),
            v4: family(self.v4, IPPROTO_IP, libc::IP_TOS, libc::IP_TTL),
            v6: family(self.v6, IPPROTO_IPV6, libc::IPV6_TCLASS, libc::IPV6_UNICAST_HOPS),
            ..self
        };
        // A TCP port's kernel socket only holds the port, and has no options of the caller's.
        if self.protocol == Protocol::Udp {
            options.find_obstacles(socket);
        }
        options
    }

    /// The type of service or traffic class for a peer. For QUIC it has no ECN bits.
    pub(crate) fn traffic_class(&self, peer: IpAddr) -> u8 {
        let class = self.for_peer(peer).class;
        if self.sets_ecn { class & !ECN_BITS } else { class }
    }

    /// The option that leaves sending to the kernel in either family, if there is one.
    pub(crate) fn obstacle(&self) -> Option<&'static str> {
        self.v4.obstacle.or(self.v6.obstacle)
    }

    pub(super) fn for_peer(&self, peer: IpAddr) -> FamilyOptions {
        if peer.to_canonical().is_ipv4() { self.v4 } else { self.v6 }
    }

    fn find_obstacles(&mut self, socket: &Socket) {
        let find = |obstacles: &[Obstacle]| {
            let holds = |&&(level, name, test, _): &&Obstacle| {
                number(socket, level, name).is_some_and(test)
            };
            obstacles.iter().find(holds).map(|&(.., cause)| cause)
        };
        let has_ecn = |family: FamilyOptions| !self.sets_ecn && family.class & ECN_BITS != 0;
        // Setting the type of service sets a priority too, which is then not the caller's choice.
        let priority = number(socket, SOL_SOCKET, libc::SO_PRIORITY).unwrap_or(0);
        let has_priority = priority != 0 && priority != priority_of(self.v4.class);
        let has_ip_options = sys::has_option(socket, IPPROTO_IP, libc::IP_OPTIONS);
        let has_extensions =
            IPV6_EXTENSIONS.iter().any(|&name| sys::has_option(socket, IPPROTO_IPV6, name));

        let common = find(FOR_ALL).or(has_priority.then_some("the socket option SO_PRIORITY"));
        let v4 = find(FOR_IPV4)
            .or(has_ip_options.then_some("the socket option IP_OPTIONS"))
            .or(has_ecn(self.v4).then_some("ECN bits in the socket option IP_TOS"));
        let v6 = find(FOR_IPV6)
            .or(has_extensions.then_some("a socket option that adds an IPv6 extension header"))
            .or(has_ecn(self.v6).then_some("ECN bits in the socket option IPV6_TCLASS"));
        self.v4.obstacle = common.or(v4);
        self.v6.obstacle = common.or(v6);
    }
}

impl FamilyOptions {
    /// The type of service or traffic class without its ECN bits, as routing sees it.
    pub(super) fn routed_class(self) -> u8 {
        self.class & !ECN_BITS
    }
}

/// The index of the device that `SO_BINDTODEVICE` has tied the socket to.
pub(super) fn bound_device(socket: &Socket) -> Option<u32> {
    number(socket, SOL_SOCKET, SO_BINDTOIFINDEX).filter(|&index| index != 0)
}

/// `None` if the socket lacks the option, as an IPv4 socket lacks those of IPv6.
pub(super) fn number(socket: &Socket, level: c_int, name: c_int) -> Option<u32> {
    sys::option(socket, level, name).ok().map(u32::from_ne_bytes)
}

fn is_set(value: u32) -> bool {
    value != 0
}

/// Our IPv4 packets always carry don't-fragment, since they have no identification.
fn clears_dont_fragment(mode: u32) -> bool {
    !matches!(mode as c_int, libc::IP_PMTUDISC_WANT..=libc::IP_PMTUDISC_PROBE)
}

/// The priority that the kernel gives a socket along with this type of service.
fn priority_of(type_of_service: u8) -> u32 {
    [0, 2, 6, 4][usize::from(type_of_service >> 3 & 0b11)]
}

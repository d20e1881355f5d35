//! QUIC settings for links whose MTU is over 1,500.

mod probing;

use std::{
    io,
    net::{IpAddr, SocketAddr},
    sync::Arc,
};

use quinn::{
    Endpoint, EndpointConfig, MtuDiscoveryConfig, ServerConfig, TransportConfig,
    congestion::ControllerFactory,
};
use qxdp_quic::{Library, QuicSocket, ResetKey};
use qxdp_udp::Interface;

use crate::{BbrConfig, Quinn};
use probing::ProbingFactory;

const ETHERNET_MTU: u16 = 1500;
/// The largest MTU whose packets take AF_XDP.
const MAX_MTU: u16 = 9216;
/// The IP and UDP headers of each family.
const IPV4_OVERHEAD: u16 = 28;
const IPV6_OVERHEAD: u16 = 48;
/// The payload that QUIC starts with by default.
const MIN_FIRST_PAYLOAD: u16 = 1200;
/// The largest payload that every path of 1,280 bytes carries.
const MAX_FIRST_PAYLOAD: u16 = 1280 - IPV6_OVERHEAD;

/// The QUIC settings that let a connection's packets grow to the MTU of a jumbo link.
///
/// quinn's own settings stop at 1,452 bytes. Both ends need these, since a receiver's
/// [`endpoint_config`](Self::endpoint_config) limits what its peer may send. For an MTU up to 1,500
/// the preset changes nothing, so it suits any interface.
///
/// Behind a hop of 1,500 bytes, a connection reaches 1,452 bytes or more, as it does by default.
/// If its peer accepts jumbo packets too, it first loses 12 probes, which is no sign of congestion
/// to QUIC. [`suits`](Self::suits) says which peers are worth that.
///
/// Use it with an [`XdpSocket`](crate::XdpSocket), in any mode. On its own socket, quinn hands the kernel ten jumbo
/// packets in one call, which is over the limit of 64 KiB, and they are lost.
///
/// ```no_run
/// # fn run(mut config: quinn::ServerConfig) -> Result<(), Box<dyn std::error::Error>> {
/// let nic = quinn_xdp::Interface::open("eth0")?;
/// let jumbo = quinn_xdp::JumboPreset::of(&nic);
/// config.transport_config(std::sync::Arc::new(jumbo.transport()));
/// let endpoint = jumbo.server(&nic, config, "[::]:4433".parse()?)?;
/// # Ok(()) }
/// ```
#[derive(Clone, Copy, Debug)]
pub struct JumboPreset {
    /// The link's MTU, if it is over 1,500.
    mtu: Option<u16>,
}

impl JumboPreset {
    /// The preset for a link with this MTU, of which up to 9,216 bytes are used.
    pub fn new(mtu: u32) -> Self {
        let mtu = mtu.min(MAX_MTU.into()) as u16;
        Self { mtu: (mtu > ETHERNET_MTU).then_some(mtu) }
    }

    /// The preset for [`Interface::mtu`], or for 1,500 if that is unknown.
    pub fn of(nic: &Interface) -> Self {
        Self::new(nic.mtu().unwrap_or(0))
    }

    /// [`transport_preset`](crate::transport_preset), with MTU discovery up to the link's MTU.
    ///
    /// Its congestion controller also makes a busy sender pause for each probe. To keep that with
    /// another controller, use [`transport_with`](Self::transport_with).
    pub fn transport(&self) -> TransportConfig {
        self.transport_with(Arc::new(BbrConfig::default()))
    }

    /// [`transport`](Self::transport), with another congestion controller.
    pub fn transport_with(
        &self,
        controller: Arc<dyn ControllerFactory + Send + Sync>,
    ) -> TransportConfig {
        let mut transport = crate::transport_preset();
        transport.congestion_controller_factory(controller.clone());
        if let Some(largest) = self.mtu.map(|mtu| mtu - IPV6_OVERHEAD) {
            let mut discovery = MtuDiscoveryConfig::default();
            // By default the search gives up as much as 40 bytes short of what the path carries.
            discovery.upper_bound(largest).minimum_change(2);
            transport.initial_mtu(first_payload(largest)).mtu_discovery_config(Some(discovery));
            // The search waits to hear of each lost probe, and by time alone that takes a millisecond,
            // which on a jumbo network is many round trips.
            transport.packet_threshold(3);
            transport.congestion_controller_factory(Arc::new(ProbingFactory {
                inner: controller,
                largest,
            }));
        }
        transport
    }

    /// Whether a path from `local` to `peer` may carry jumbo packets.
    ///
    /// The Internet carries none. So this is false for a public peer, unless it is in our own /24
    /// or /48. It is false too where the kernel knows of a hop of 1,500 bytes or less, from a route
    /// or from the ICMP that an earlier search drew. Give such a peer
    /// [`transport_preset`](crate::transport_preset), with `Incoming::accept_with`, and it pays
    /// nothing for the search.
    pub fn suits(&self, local: Option<IpAddr>, peer: IpAddr) -> bool {
        let local = local.map(|local| local.to_canonical());
        let peer = peer.to_canonical();
        self.mtu.is_some()
            && is_off_the_internet(local, peer)
            && !path_mtu(local, peer).is_ok_and(|mtu| mtu <= ETHERNET_MTU.into())
    }

    /// quinn's default configuration with a random reset key, accepting packets up to the MTU.
    ///
    /// It suits [`Workers::endpoint_config`](qxdp_quic::Workers::endpoint_config).
    ///
    /// # Errors
    ///
    /// Fails if the system has no random numbers to give.
    pub fn endpoint_config(&self) -> io::Result<EndpointConfig> {
        let mut config = Quinn::endpoint_config(ResetKey::random()?);
        if let Some(mtu) = self.mtu {
            config.max_udp_payload_size(mtu - IPV4_OVERHEAD).map_err(io::Error::other)?;
        }
        Ok(config)
    }

    /// Like [`server`](crate::server), with [`endpoint_config`](Self::endpoint_config).
    ///
    /// `config` should have the preset's [`transport`](Self::transport).
    ///
    /// # Errors
    ///
    /// Fails as [`server`](crate::server) does.
    pub fn server(
        &self,
        nic: &Interface,
        config: ServerConfig,
        address: SocketAddr,
    ) -> io::Result<Endpoint> {
        Quinn::endpoint(QuicSocket::bind(nic, address)?, self.endpoint_config()?, Some(config))
    }

    /// Like [`client`](crate::client), with [`endpoint_config`](Self::endpoint_config).
    ///
    /// Each connection's configuration should have the preset's [`transport`](Self::transport).
    ///
    /// # Errors
    ///
    /// Fails as [`server`](crate::server) does.
    pub fn client(&self, nic: &Interface, address: SocketAddr) -> io::Result<Endpoint> {
        Quinn::endpoint(QuicSocket::bind_dual_stack(nic, address)?, self.endpoint_config()?, None)
    }
}

fn is_off_the_internet(local: Option<IpAddr>, peer: IpAddr) -> bool {
    let is_near = match (local, peer) {
        (Some(IpAddr::V4(ours)), IpAddr::V4(theirs)) => ours.octets()[..3] == theirs.octets()[..3],
        (Some(IpAddr::V6(ours)), IpAddr::V6(theirs)) => ours.octets()[..6] == theirs.octets()[..6],
        _ => false,
    };
    is_near || !is_public(peer)
}

/// The MTU that the kernel knows for a path. Connecting a UDP socket sends nothing.
#[cfg(all(target_os = "linux", not(quinn_xdp_kernel_only)))]
fn path_mtu(local: Option<IpAddr>, peer: IpAddr) -> io::Result<u32> {
    use std::net::{Ipv4Addr, Ipv6Addr, UdpSocket};

    use rustix::net::sockopt;

    let any =
        if peer.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let socket = UdpSocket::bind((local.unwrap_or(any), 0))?;
    socket.connect((peer, 443))?;
    Ok(if peer.is_ipv4() { sockopt::ip_mtu(&socket)? } else { sockopt::ipv6_mtu(&socket)? })
}

#[cfg(not(all(target_os = "linux", not(quinn_xdp_kernel_only))))]
fn path_mtu(_: Option<IpAddr>, _: IpAddr) -> io::Result<u32> {
    Err(io::ErrorKind::Unsupported.into())
}

fn is_public(address: IpAddr) -> bool {
    match address {
        IpAddr::V4(ip) => {
            // Shared address space (RFC 6598), and benchmarking (RFC 2544).
            let is_special = matches!(ip.octets(), [100, 64..128, ..] | [198, 18 | 19, ..]);
            !(is_special
                || ip.is_private()
                || ip.is_loopback()
                || ip.is_link_local()
                || ip.is_documentation())
        }
        // Global unicast, but for documentation and benchmarking.
        IpAddr::V6(ip) => match ip.segments() {
            [0x2001, 0xdb8, ..] | [0x2001, 2, 0, ..] => false,
            [first, ..] => first >> 13 == 1,
        },
    }
}

/// The payload to start from, so that behind a hop of 1,500 the first probe to pass has 1,452 bytes.
///
/// quinn probes halfway between the size that works and the least that has failed. Starting from
/// 1,452 itself would cost a timeout on every narrower path, and then a minute at 1,200.
fn first_payload(largest: u16) -> u16 {
    let wanted = ETHERNET_MTU - IPV6_OVERHEAD;
    let first_to_pass = |start: u16| {
        let mut probe = start.midpoint(largest);
        while probe > wanted {
            probe = start.midpoint(probe - 1);
        }
        probe
    };
    let starts = (MIN_FIRST_PAYLOAD..=MAX_FIRST_PAYLOAD).rev();
    starts.max_by_key(|&start| first_to_pass(start)).unwrap_or(MIN_FIRST_PAYLOAD)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_common_mtus_start_where_the_fifth_probe_has_1452_bytes() {
        for mtu in [8500, 8896, 9000, 9001, 9216] {
            let start = first_payload(mtu - IPV6_OVERHEAD);
            let fifth = (0..5).fold(mtu - IPV6_OVERHEAD + 1, |failed, _| (start + failed - 1) / 2);
            assert!(start <= 1232 && fifth == 1452, "{mtu}: {start}, then {fifth}");
        }
    }

    #[test]
    fn only_a_peer_that_is_not_across_the_internet_is_probed() {
        for (local, peer, expected) in [
            ("10.0.0.1", "10.9.9.9", true),
            ("10.0.0.1", "::ffff:172.16.0.1", true),
            ("10.0.0.1", "100.127.0.1", true),
            ("10.0.0.1", "100.128.0.1", false),
            ("10.0.0.1", "::ffff:11.0.0.1", false),
            ("::ffff:11.0.0.2", "11.0.0.1", true),
            ("11.0.1.2", "11.0.0.1", false),
            ("2001:db8::1", "fd00::1", true),
            ("2001:db8::1", "2001:db8:1::1", true),
            ("2001:db8::1", "2a00::1", false),
            ("2a00:0:0:1::1", "2a00::1", true),
            ("2a00:0:1::1", "2a00::1", false),
        ] {
            let [local, peer] =
                [local, peer].map(|ip| ip.parse::<IpAddr>().unwrap().to_canonical());
            assert_eq!(is_off_the_internet(Some(local), peer), expected, "{peer}");
            assert!(!JumboPreset::new(1500).suits(Some(local), peer));
        }
    }

    #[test]
    fn only_a_jumbo_link_changes_what_an_endpoint_accepts() {
        for (mtu, payload) in
            [(0, 1472), (1280, 1472), (1500, 1472), (1501, 1473), (9001, 8973), (u32::MAX, 9188)]
        {
            let config = JumboPreset::new(mtu).endpoint_config().unwrap();
            assert_eq!(config.get_max_udp_payload_size(), payload, "an MTU of {mtu}");
        }
    }
}

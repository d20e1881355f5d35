//! One endpoint on each core, and several hosts behind one address.

use std::sync::{Arc, Mutex};

use qxdp_lab::{Host, Lab};
use tokio::task::JoinSet;

use crate::{
    library::{
        quic::Endpoint,
        xdp::{self, Builder, ConnectionIds, Direction, IdRotation, Interface, Workers, XdpMode},
    },
    support::{
        Download, End, MIB, V4, connect, eth0, exchange, open, serve, server_config, stock_client,
        warm_up,
    },
};

/// Workers that serve until this is dropped.
pub(crate) struct Fleet {
    pub(crate) nic: Interface,
    endpoints: Vec<Endpoint>,
    pub(crate) rotation: IdRotation,
}

impl Fleet {
    fn start(host: &Host, builder: Builder, ids: ConnectionIds) -> Self {
        Self::start_with(host, builder, |workers| workers.connection_ids(ids))
    }

    pub(crate) fn start_with(
        host: &Host,
        builder: Builder,
        configure: impl FnOnce(Workers) -> Workers + Send,
    ) -> Self {
        let (sender, endpoints) = std::sync::mpsc::channel();
        let nic = open(host, builder);
        let start = || {
            host.enter();
            let workers = configure(Workers::bind(&nic, "[::]:4433".parse().unwrap()).unwrap());
            let rotation = workers.id_rotation();
            let threads = workers.spawn(server_config(), move |_, endpoint| {
                assert_eq!(rustix::thread::sched_getaffinity(None).unwrap().count(), 1);
                sender.send(endpoint.clone()).unwrap();
                serve(endpoint)
            });
            (rotation, threads.unwrap().len())
        };
        let (rotation, count) = std::thread::scope(|scope| scope.spawn(start).join()).unwrap();
        Self { nic, rotation, endpoints: endpoints.iter().take(count).collect() }
    }

    /// The interface, if its traffic should take AF_XDP in `mode`.
    fn fast_nics(&self, mode: XdpMode) -> Vec<&Interface> {
        if mode == XdpMode::Off { Vec::new() } else { vec![&self.nic] }
    }

    fn handshakes(&self) -> Vec<u64> {
        self.endpoints.iter().map(|endpoint| endpoint.stats().accepted_handshakes).collect()
    }
}

impl Drop for Fleet {
    fn drop(&mut self) {
        for endpoint in &self.endpoints {
            endpoint.close(0u32.into(), b"");
        }
    }
}

#[tokio::test]
#[ignore = "needs root"]
async fn clients_spread_over_the_workers_at_any_ratio_to_queues() {
    for (queues, workers, mode) in [
        (4, 2, XdpMode::Native),
        (1, 2, XdpMode::Native),
        (2, 3, XdpMode::Native),
        (1, 2, XdpMode::Off),
    ] {
        let lab = Lab::with_queues(queues);
        let fleet = Fleet::start(
            &lab.server,
            eth0().workers(workers).mode(mode),
            ConnectionIds::random().unwrap(),
        );
        let nics = fleet.fast_nics(mode);
        let mut connections = Vec::new();
        for _ in 0..64 {
            let connection = connect(&stock_client(&lab.client), V4).await;
            _ = warm_up(&nics, &connection).await;
            connections.push(connection);
        }
        let traffic = warm_up(&nics, &connections[0]).await;
        let mut clients = JoinSet::new();
        for connection in connections {
            clients.spawn(async move { exchange(&connection, MIB / 2).await });
        }
        clients.join_all().await;
        traffic.assert_fast();

        let handshakes = fleet.handshakes();
        let stats = fleet.nic.stats();
        assert!(
            handshakes.iter().sum::<u64>() == 64 && handshakes.iter().all(|&count| count >= 4),
            "{handshakes:?}"
        );
        assert_eq!(stats.xdp_share() == 0.0, mode == XdpMode::Off, "{stats:?}");
        if workers <= queues as usize {
            // veth picks a queue by the socket's hash, so only a retransmission could stray.
            assert!(stats.rx_handed_over < stats.rx_xdp_packets / 100, "{stats:?}");
        }
    }
}

#[tokio::test]
#[ignore = "needs root"]
async fn a_client_that_changes_its_port_twenty_times_keeps_its_connection_through_new_keys() {
    for mode in [XdpMode::Native, XdpMode::Off] {
        let lab = Lab::with_queues(4);
        let fleet = Fleet::start(
            &lab.server,
            eth0().workers(2).mode(mode),
            ConnectionIds::random().unwrap(),
        );
        let endpoint = stock_client(&lab.client);
        let connection = connect(&endpoint, V4).await;
        let mut download = Download::start(&connection, 63 * MIB).await;
        for round in 0..20 {
            if round % 10 == 5 {
                fleet
                    .rotation
                    .rotate(ConnectionIds::random().unwrap().config_id(round / 10 + 1).unwrap())
                    .unwrap();
            }
            let traffic = warm_up(&fleet.fast_nics(mode), &connection).await;
            download.advance(3 * MIB).await;
            traffic.assert_fast();
            endpoint
                .rebind(lab.client.within(|| std::net::UdpSocket::bind("[::]:0")).unwrap())
                .unwrap();
        }
        assert_eq!(download.finish().await, 63 * MIB);
        assert!(
            connection.close_reason().is_none() && connection.stats().frame_rx.path_challenge >= 19
        );
        assert!(fleet.nic.stats().rx_handed_over > 0);
        assert_eq!(fleet.nic.stats().xdp_share() == 0.0, mode == XdpMode::Off);
    }
}

#[tokio::test]
#[ignore = "needs root"]
async fn behind_an_ecmp_route_each_connection_id_names_its_host() {
    let lab = Lab::routed();
    let second = Host::new().unwrap();
    let router = lab.router();
    router.connect("to-second", &second, "eth0", 1).unwrap();
    router.configure("to-second", &["203.0.113.254/25"]).unwrap();
    second.configure("eth0", &["203.0.113.129/25"]).unwrap();
    second.run("ip route add default via 203.0.113.254");
    router.run(
        "echo 1 > /proc/sys/net/ipv4/fib_multipath_hash_policy; \
                ip route add 203.0.113.1 nexthop via 192.0.2.1 nexthop via 203.0.113.129",
    );
    second.wait_for_carrier().and_then(|()| lab.wait_for_carrier()).unwrap();

    let balancer = ConnectionIds::new(&[0, 0], [5; 16]).unwrap();
    let start = |(host, id): (&Host, u8)| {
        host.configure("lo", &["203.0.113.1/32"]).unwrap();
        let seen = Arc::new(Mutex::new(Vec::new()));
        let record = seen.clone();
        let balancer = balancer.clone();
        let tap = move |direction, frame: &[u8]| {
            if direction == Direction::Received && frame[42] & 0x80 == 0 {
                record.lock().unwrap().push(balancer.decode(&frame[43..][..balancer.id_len()]));
            }
        };
        (
            Fleet::start(
                host,
                eth0().workers(2).tap(tap),
                ConnectionIds::new(&[7, id], [5; 16]).unwrap(),
            ),
            seen,
            id,
        )
    };
    let hosts = [(&lab.server, 1), (&second, 2)].map(start);

    let client = End::client(&lab.client, eth0());
    for _ in 0..32 {
        let mut endpoint =
            lab.client.within(|| xdp::client(&client.nic, "0.0.0.0:0".parse().unwrap())).unwrap();
        endpoint.set_default_client_config(crate::support::client_config());
        exchange(&connect(&endpoint, "203.0.113.1:4433".parse().unwrap()).await, MIB / 4).await;
    }
    for (fleet, seen, id) in &hosts {
        let seen = seen.lock().unwrap();
        assert!(
            seen.len() > 100
                && seen
                    .iter()
                    .all(|decoded| matches!(decoded, Some((host, 0..2)) if *host == [7, *id]))
        );
        assert!(fleet.nic.stats().rx_kernel_packets == 0 && fleet.nic.stats().tx_xdp_packets > 100);
    }
}

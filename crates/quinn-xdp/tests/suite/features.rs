//! QUIC's features, through AF_XDP at both ends.

use std::{
    net::SocketAddr,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use qxdp_lab::Lab;

use crate::{
    library::{
        SECOND_MIGRATION, path_stats, peer, rebind,
        xdp::{self, Direction, Wait, XdpMode, XdpSocket},
    },
    support::{
        Download, End, MIB, V4, V6, answer, both, client_config, connect, eth0, exchange,
        exchange_fast, patiently, stock_client, warm_up,
    },
};

#[tokio::test]
#[ignore = "needs root"]
async fn transfers_take_af_xdp_in_every_mode() {
    for (mode, wait) in [
        (XdpMode::Native, Wait::Adaptive),
        (XdpMode::Native, Wait::Spin),
        (XdpMode::Generic, Wait::Block),
    ] {
        let lab = Lab::with_queues(2);
        let builder = eth0().mode(mode).wait(wait);
        let server = End::server(&lab.server, builder.clone());
        let client = End::client(&lab.client, builder);
        for address in [V4, V6] {
            exchange_fast(&[&server.nic, &client.nic], &client.connect(address).await, 16 * MIB)
                .await;
        }
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
#[ignore = "needs root"]
async fn a_server_and_a_client_share_one_interface_on_many_threads() {
    let lab = Lab::with_queues(4);
    let servers = [&lab.server, &lab.client].map(|host| End::server(host, eth0()));
    let nics = servers.each_ref().map(|server| &server.nic);
    let mut connections = Vec::new();
    for (host, server, peer) in
        [(&lab.server, &servers[0], "192.0.2.2:4433"), (&lab.client, &servers[1], "192.0.2.1:4433")]
    {
        let mut endpoint =
            host.within(|| xdp::client(&server.nic, "0.0.0.0:0".parse().unwrap())).unwrap();
        endpoint.set_default_client_config(client_config());
        for _ in 0..4 {
            let connection = connect(&endpoint, peer.parse().unwrap()).await;
            _ = warm_up(&nics, &connection).await;
            connections.push(connection);
        }
    }
    let traffic = warm_up(&nics, &connections[0]).await;
    let mut transfers = tokio::task::JoinSet::new();
    for connection in connections {
        transfers.spawn(async move { exchange(&connection, 4 * MIB).await });
    }
    transfers.join_all().await;
    traffic.assert_fast();
}

#[tokio::test]
#[ignore = "needs root"]
async fn a_tiny_transmit_ring_pushes_back_without_loss_of_frames() {
    let lab = Lab::pair();
    let server = End::server(&lab.server, eth0().tx_ring(2).max_rate(400_000_000));
    let client = End::client(&lab.client, eth0().tx_ring(1));
    let [first, second] = [client.connect(V4).await, client.connect(V6).await];
    _ = warm_up(&[&server.nic, &client.nic], &first).await;
    let traffic = warm_up(&[&server.nic, &client.nic], &second).await;
    tokio::join!(exchange(&first, 4 * MIB), exchange(&second, 4 * MIB));
    assert!(server.nic.stats().tx_blocked > 0 && client.nic.stats().tx_blocked > 0);
    traffic.assert_fast();
}

#[tokio::test]
#[ignore = "needs root"]
async fn retry_datagrams_and_key_updates_work() {
    let lab = Lab::pair();
    let server = End::listener(&lab.server, eth0());
    let client = End::client(&lab.client, eth0());
    let accept = async {
        server.endpoint.accept().await.unwrap().retry().unwrap();
        loop {
            match server.endpoint.accept().await.unwrap() {
                incoming if incoming.remote_address_validated() => return incoming.await.unwrap(),
                incoming => incoming.ignore(),
            }
        }
    };
    let (accepted, connection) = tokio::join!(patiently(accept), client.connect(V6));
    tokio::spawn(answer(accepted.clone()));

    let traffic = warm_up(&[&server.nic, &client.nic], &connection).await;
    let mut download = Download::start(&connection, 16 * MIB).await;
    for side in [&connection, &accepted, &connection] {
        download.advance(4 * MIB).await;
        side.force_key_update();
    }
    assert_eq!(download.finish().await, 16 * MIB);
    for (from, to) in [(&connection, &accepted), (&accepted, &connection)] {
        from.send_datagram("unreliable".into()).unwrap();
        assert_eq!(patiently(to.read_datagram()).await.unwrap(), "unreliable");
    }
    traffic.assert_fast();
}

#[tokio::test]
#[ignore = "needs root"]
async fn early_data_is_accepted() {
    let lab = Lab::pair();
    let (server, client) = both(&lab);
    exchange_fast(&[&server.nic, &client.nic], &client.connect(V4).await, MIB).await;
    let slow = client.nic.stats().tx_kernel_packets;

    let (connection, accepted) =
        client.endpoint.connect(V4, "localhost").unwrap().into_0rtt().unwrap();
    let download = Download::start(&connection, MIB).await;
    assert!(patiently(accepted).await);
    assert_eq!(download.finish().await, MIB);
    assert_eq!(
        (client.nic.stats().tx_kernel_packets, server.nic.stats().rx_kernel_packets),
        (slow, 0)
    );
}

#[tokio::test]
#[ignore = "needs root"]
async fn a_client_migrates_between_ports_and_addresses() {
    let lab = Lab::pair();
    lab.client.configure("eth0", &["192.0.2.3/24"]).unwrap();
    let server = End::listener(&lab.server, eth0());
    let client = End::client(&lab.client, eth0());
    let (accepted, connection) = tokio::join!(
        async { server.endpoint.accept().await.unwrap().await.unwrap() },
        client.connect(V4)
    );
    tokio::spawn(answer(accepted.clone()));

    let mut download = Download::start(&connection, 32 * MIB).await;
    for local in ["[::ffff:192.0.2.2]:5001", SECOND_MIGRATION] {
        let local: SocketAddr = local.parse().unwrap();
        let socket = lab.client.within(|| XdpSocket::bind(&client.nic, local)).unwrap();
        rebind(&client.endpoint, socket);
        let traffic = warm_up(&[&server.nic, &client.nic], &connection).await;
        download.advance(8 * MIB).await;
        assert_eq!(peer(&accepted), local);
        traffic.assert_fast();
    }
    assert_eq!(download.finish().await, 32 * MIB);
}

#[tokio::test]
#[ignore = "needs root"]
async fn ecn_marks_go_out_and_congestion_marks_reach_quic() {
    for (address, class) in
        [(V4, (|frame| frame[15] & 3) as fn(&[u8]) -> u8), (V6, |frame| frame[15] >> 4 & 3)]
    {
        let (lab, marks) = (Lab::routed(), Arc::new(Mutex::new([0; 4])));
        let seen = marks.clone();
        let tap = move |direction, frame: &[u8]| {
            seen.lock().unwrap()[usize::from(class(frame))] +=
                usize::from(direction == Direction::Sent)
        };
        let _server = End::server(&lab.server, eth0());
        let client = End::client(&lab.client, eth0().tap(tap));
        let connection = loop {
            let started = Instant::now();
            let connection = client.connect(address).await;
            if started.elapsed() < Duration::from_millis(500) {
                break connection;
            }
            // A stalled thread may have made the client repeat its Initial, and give up its marks.
            drop(connection);
            client.endpoint.wait_idle().await;
            *marks.lock().unwrap() = [0; 4];
        };
        let traffic = warm_up(&[&client.nic], &connection).await;
        exchange(&connection, MIB / 8).await;
        let before = path_stats(&connection);

        lab.router().run("nft 'add table inet t; add chain inet t c { type filter hook forward priority 0; }; \
                          add rule inet t c ip ecn ect0 ip ecn set ce; add rule inet t c ip6 ecn ect0 meta l4proto udp @nh,0,16 set 0x6030'");
        exchange(&connection, MIB / 8).await;
        let after = path_stats(&connection);
        assert!(
            after.congestion_events > before.congestion_events
                && after.lost_packets == before.lost_packets,
            "{after:?}"
        );
        // QUIC stops marking as soon as its marks fail to be echoed.
        assert!(matches!(*marks.lock().unwrap(), [0, 0, (100..), 0]), "{marks:?}");
        traffic.assert_fast();
    }
}

#[tokio::test]
#[ignore = "needs root"]
async fn a_stock_clients_segmented_upload_is_whole_in_generic_mode() {
    let lab = Lab::pair();
    let server = End::server(&lab.server, eth0().mode(XdpMode::Generic));
    let connection = connect(&stock_client(&lab.client), V4).await;
    exchange(&connection, 16 * MIB).await;
    let sent = connection.stats().udp_tx;
    let calls = lab.client.kernel_udp_datagrams().1;
    assert!(sent.datagrams > 2 * calls, "the client did not use GSO: {sent:?}");
    let stats = server.nic.stats();
    assert!(
        stats.rx_xdp_packets + stats.rx_kernel_packets > sent.datagrams * 95 / 100,
        "{stats:?}"
    );
    assert!(stats.tx_xdp_packets > 8000);
}

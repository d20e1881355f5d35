//! Many sockets on one port or one interface, and many addresses on one socket.

use std::{
    collections::{HashMap, HashSet},
    net::Ipv4Addr,
};

use qxdp_lab::Lab;
use qxdp_udp::{UdpSocket, Wait};
use rustix::process::{Resource, getrlimit, setrlimit};

use crate::rig::{
    PORT, Rig, V4, V6, bind, ip_batch, large_socket, open, patiently, shared_socket, until,
};

const CROWD: u16 = 300;

#[tokio::test]
#[ignore = "needs root"]
async fn sockets_that_share_a_port_divide_its_flows_whoever_reads() {
    let lab = Lab::with_queues(2);
    let nic = open(&lab.server);
    let members = [(); 4].map(|()| {
        let socket = shared_socket(&lab.server, "[::]:7000", |socket| socket.set_reuse_port(true));
        lab.server.within(|| nic.adopt(socket)).unwrap()
    });
    let peers: Vec<_> = (0..64).map(|_| large_socket(&lab.client, "[::]:0")).collect();
    for address in [V4, V6] {
        let mut owners = HashMap::new();
        for first_reader in 0..members.len() {
            for peer in &peers {
                peer.send_to(b"x", address).unwrap();
            }
            let mut received = 0;
            until(|| {
                for member in (0..members.len()).map(|turn| (first_reader + turn) % members.len()) {
                    while let Ok((_, source)) = members[member].try_recv_from(&mut [0]) {
                        let owner = *owners.entry(source).or_insert(member);
                        assert_eq!(member, owner, "the flow from {source} changed its socket");
                        received += 1;
                    }
                }
                received == peers.len()
            })
            .await;
        }
        let busy: HashSet<_> = owners.values().collect();
        assert_eq!(busy.len(), members.len(), "only sockets {busy:?} got any flow");
    }
    // The kernel picks the socket for the first datagram of each flow, and for each renewal.
    let stats = nic.stats();
    assert!(stats.rx_kernel_packets >= 2 * 64 && stats.rx_xdp_packets >= 2 * 2 * 64, "{stats:?}");
}

#[tokio::test]
#[ignore = "needs root"]
async fn a_wildcard_socket_leaves_a_connected_socket_its_datagrams() {
    for (address, own_peer) in [(V4, "192.0.2.2:9"), (V6, "[2001:db8::2]:9")] {
        let lab = Lab::pair();
        let nic = open(&lab.server);
        let [wildcard, connected] = ["[::]:7000", &address.to_string()].map(|local| {
            shared_socket(&lab.server, local, |socket| socket.set_reuse_address(true))
        });
        connected.connect(own_peer).unwrap();
        let [wildcard, connected] =
            [wildcard, connected].map(|socket| lab.server.within(|| nic.adopt(socket)).unwrap());
        let [own_peer, stranger] = [own_peer, "[::]:10"].map(|at| large_socket(&lab.client, at));
        let port_of = async |socket: &UdpSocket| socket.recv_from(&mut [0]).await.unwrap().1.port();
        // Each flow starts in the kernel, since the port is shared.
        while nic.stats().rx_xdp_packets < 20 {
            own_peer.send_to(b"x", address).unwrap();
            stranger.send_to(b"x", address).unwrap();
            assert_eq!(patiently(port_of(&wildcard)).await, 10, "the wildcard socket took it");
            assert_eq!(patiently(port_of(&connected)).await, 9);
        }

        drop(connected);
        own_peer.send_to(b"x", address).unwrap();
        assert_eq!(patiently(port_of(&wildcard)).await, 9);
    }
}

/// Sockets on the ports after [`PORT`].
fn crowd(rig: &Rig) -> Vec<UdpSocket> {
    // They may need more descriptors than the usual soft limit of 1,024.
    let mut limit = getrlimit(Resource::Nofile);
    limit.current = limit.maximum;
    setrlimit(Resource::Nofile, limit).unwrap();
    let bind = |index| bind(&rig.lab.server, &rig.nic, &format!("192.0.2.1:{}", PORT + index));
    (1..=CROWD).map(bind).collect()
}

#[tokio::test]
#[ignore = "needs root"]
async fn hundreds_of_sockets_that_nobody_reads_stall_no_other() {
    let rig = Rig::with(Lab::pair(), |builder| builder.rx_ring(512));
    let unread = crowd(&rig);
    rig.warm(V4).await;
    // Together they are sent many times the frames that there are.
    for round in 1..=40 {
        let before = rig.nic.stats().rx_xdp_packets;
        for index in 1..=CROWD {
            rig.peer.send_to(&[round; 1000], (V4.ip(), PORT + index)).await.unwrap();
        }
        until(|| rig.nic.stats().rx_xdp_packets == before + u64::from(CROWD)).await;
        assert!(rig.echo(V4, b"still served").await.1.inbound);
    }
    let stats = rig.nic.stats();
    assert_eq!((stats.rx_dropped_no_frame, stats.rx_dropped_ring_full), (0, 0), "{stats:?}");
    for socket in unread {
        let mut oldest = [0];
        socket.try_recv_from(&mut oldest).unwrap();
        assert_eq!(oldest, [1]);
    }
}

#[tokio::test]
#[ignore = "needs root"]
async fn a_packet_does_not_wake_hundreds_of_idle_sockets() {
    let rig = Rig::with(Lab::pair(), |builder| builder.wait(Wait::Block));
    let _idle = crowd(&rig);
    rig.warm(V4).await;
    let before = rig.nic.stats().rx_wakeups;
    for _ in 0..100 {
        // The reader is asleep by the time that the packet comes.
        let (_, sent) = tokio::join!(biased; rig.receive(), rig.peer.send_to(b"x", V4));
        sent.unwrap();
    }
    let stats = rig.nic.stats();
    assert!(stats.rx_wakeups - before <= 300, "{} wake-ups", stats.rx_wakeups - before);
    assert_eq!(stats.rx_kernel_packets, 0);
}

#[tokio::test]
#[ignore = "needs root"]
async fn a_wildcard_socket_takes_af_xdp_on_each_of_5_000_addresses() {
    let lab = Lab::pair();
    let ip = |index: u32| Ipv4Addr::from_bits(0xc612_0001 + index);
    let add = |index| format!("address add {}/32 dev eth0", ip(index));
    ip_batch(&lab.server, "", (0..5000).map(add)).unwrap();
    lab.client.run("ip route add 198.18.0.0/15 via 192.0.2.1");
    let rig = Rig::new(lab);
    for index in (0..5000).step_by(10) {
        rig.peer.send_to(b"x", (ip(index), PORT)).await.unwrap();
        rig.receive().await;
    }
    let stats = rig.nic.stats();
    assert_eq!((stats.rx_xdp_packets, stats.rx_kernel_packets), (500, 0));
    rig.warm(V6).await;
}

#[tokio::test]
#[ignore = "needs root"]
async fn a_socket_hears_every_queue_though_an_earlier_sockets_runtime_is_idle() {
    let lab = Lab::with_queues(4);
    let open = || qxdp_udp::Interface::builder("eth0").workers(4).open();
    let nic = lab.server.within(open).unwrap();
    let idle = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let earlier = {
        let _entered = idle.enter();
        crate::rig::bind(&lab.server, &nic, "[::]:1")
    };
    let socket = crate::rig::bind(&lab.server, &nic, "[::]:7000");
    for _ in 0..64 {
        crate::rig::echo(&socket, &crate::rig::kernel_socket(&lab.client, "[::]:0"), V4, b"x")
            .await;
    }
    assert_eq!(nic.stats().rx_xdp_packets, 64);
    // Each queue has a worker of its own, and the flows spread over them.
    let by_queue: Vec<_> = nic.queue_stats().iter().map(|queue| queue.rx_frames).collect();
    let by_worker: Vec<_> = nic.worker_stats().iter().map(|worker| worker.rx_xdp_packets).collect();
    assert!(by_queue == by_worker && !by_queue.contains(&0), "{by_queue:?} {by_worker:?}");
    drop(earlier);
    idle.shutdown_background();
}

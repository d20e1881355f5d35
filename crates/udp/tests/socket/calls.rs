//! The socket's calls, its wait modes, and several sockets on one interface.

use std::{
    io::{ErrorKind, IoSliceMut},
    sync::Arc,
};

use qxdp_lab::Lab;
use qxdp_udp::{Datapath, Ecn, Error, Interface, RecvMeta, Transmit, Wait, XdpMode};
use tokio::task::JoinSet;

use crate::rig::{
    Rig, Route, V4, V6, bind, cpu_share, echo, kernel_socket, open, patiently, send_until_fast,
    until, xdp_since,
};

#[tokio::test]
#[ignore = "needs root"]
async fn both_families_echo_through_af_xdp_in_each_copy_mode() {
    for (mode, datapath) in
        [(XdpMode::Auto, Datapath::Native), (XdpMode::Generic, Datapath::Generic)]
    {
        for need_wakeup in [true, false] {
            let rig = Rig::with(Lab::pair(), |builder| builder.mode(mode).need_wakeup(need_wakeup));
            assert_eq!(rig.nic.datapath(), datapath);
            for (address, most) in [(V4, 1472), (V6, 1452)] {
                rig.warm(address).await;
                for len in [0, 1, 31, 32, 1200, most] {
                    assert_eq!(
                        rig.echo(address, &qxdp_lab::random_bytes(len, 1)).await.1,
                        Route::XDP,
                        "{len}"
                    );
                }
            }
        }
    }
}

#[tokio::test]
#[ignore = "needs root"]
async fn batched_and_in_place_calls_keep_boundaries_and_marks() {
    let rig = Rig::new(Lab::pair());
    let nic = open(&rig.lab.client);
    let client = bind(&rig.lab.client, &nic, "[::]:0");
    for address in [V4, V6] {
        let sent = nic.stats().tx_xdp_packets;
        while nic.stats().tx_xdp_packets == sent {
            client.send_to(b"warm", address).await.unwrap();
            rig.receive().await;
        }
        let mut segmented = Transmit::new(address, b"onetwo3");
        (segmented.segment_size, segmented.ecn) = (Some(3), Ecn::Ce);
        assert_eq!(
            client.send_batch(&[segmented, Transmit::new(address, b"too long")]).await.unwrap(),
            2
        );
        client
            .send_in_place(address, 2, 3, |index, payload| payload[1] = index as u8 + 1)
            .await
            .unwrap();
        assert_eq!(nic.stats().tx_xdp_packets, sent + 7);

        let mut memory = [[0; 4]; 4];
        let mut meta = [RecvMeta::default(); 4];
        let mut filled = 0;
        let mut buffers = memory.each_mut().map(|buffer| IoSliceMut::new(buffer));
        while filled < 4 {
            filled += patiently(rig.socket.recv_batch(&mut buffers[filled..], &mut meta[filled..]))
                .await
                .unwrap();
        }
        let received: Vec<_> =
            meta.iter().zip(&memory).map(|(meta, bytes)| (&bytes[..meta.len], meta.ecn)).collect();
        assert_eq!(
            received,
            [(&b"one"[..], Ecn::Ce), (b"two", Ecn::Ce), (b"3", Ecn::Ce), (b"too ", Ecn::NotEct)]
        );
        assert_eq!(meta[0].destination_ip.to_canonical(), address.ip());
        let mut lent = Vec::new();
        while lent.len() < 6 {
            patiently(
                rig.socket.recv_in_place(8, |datagram| lent.extend_from_slice(datagram.payload)),
            )
            .await
            .unwrap();
        }
        assert_eq!(lent, [0, 1, 0, 0, 2, 0]);
    }
    assert_eq!(rig.socket.try_recv_from(&mut [0; 4]).unwrap_err().kind(), ErrorKind::WouldBlock);
    assert_eq!(rig.nic.stats().rx_kernel_packets, 0);
}

#[tokio::test]
#[ignore = "needs root"]
async fn a_burst_and_a_lone_packet_all_leave_in_every_wait_mode() {
    for wait in [Wait::Block, Wait::Adaptive, Wait::Spin, Wait::BusyPoll] {
        let rig = Rig::with(Lab::pair(), |builder| builder.wait(wait).tx_ring(16));
        let peer = rig.warm(V4).await;
        let sent = rig.nic.stats().tx_xdp_packets;
        for count in [200, 1] {
            let serials: Vec<[u8; 1]> = (0..count).map(|serial| [serial]).collect();
            let mut transmits: Vec<_> =
                serials.iter().map(|serial| Transmit::new(peer, serial)).collect();
            while !transmits.is_empty() {
                let taken = patiently(rig.socket.send_batch(&transmits)).await.unwrap();
                transmits.drain(..taken);
            }
            for serial in &serials {
                let mut received = [0];
                patiently(rig.peer.recv(&mut received)).await.unwrap();
                assert_eq!(received, *serial, "{wait}");
            }
        }
        assert_eq!(rig.nic.stats().tx_xdp_packets, sent + 201);
    }
}

#[tokio::test]
#[ignore = "needs root"]
async fn an_idle_socket_sleeps_unless_told_to_spin() {
    for wait in [Wait::Block, Wait::Adaptive, Wait::Spin] {
        let rig = Rig::with(Lab::pair(), |builder| builder.wait(wait));
        rig.warm(V4).await;
        let share = tokio::select! {
            share = cpu_share() => share,
            _ = rig.receive() => panic!("nothing was sent"),
        };
        assert_eq!(share < 0.01, wait != Wait::Spin, "{wait} used {share} of a core");
    }
}

#[tokio::test]
#[ignore = "needs root"]
async fn a_socket_that_nobody_reads_stalls_no_other() {
    let rig = Rig::with(Lab::pair(), |builder| builder.rx_ring(256));
    let unread = bind(&rig.lab.server, &rig.nic, "192.0.2.1:7001");
    rig.warm(V4).await;
    for round in 1..=50 {
        let before = rig.nic.stats().rx_xdp_packets;
        for _ in 0..100 {
            rig.peer.send_to(&[round; 1000], "192.0.2.1:7001").await.unwrap();
        }
        // Nobody is reading either socket here, and the ring still empties.
        until(|| rig.nic.stats().rx_xdp_packets == before + 100).await;
        assert!(rig.echo(V4, b"still served").await.1.inbound);
    }
    let stats = rig.nic.stats();
    assert!(stats.rx_dropped_inbox_full > 0 && stats.rx_dropped_no_frame == 0, "{stats:?}");
    let mut oldest = [0];
    unread.try_recv_from(&mut oldest).unwrap();
    assert_eq!(oldest, [1]);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
#[ignore = "needs root"]
async fn many_tasks_share_sockets_on_a_multi_thread_runtime() {
    let lab = Lab::with_queues(2);
    let nics = [&lab.server, &lab.client].map(open);
    let server = Arc::new(bind(&lab.server, &nics[0], "[::]:7000"));
    let mut servers = JoinSet::new();
    let mut clients = JoinSet::new();
    for _ in 0..4 {
        let server = server.clone();
        servers.spawn(async move {
            let mut buffer = [0; 8];
            while let Ok((len, peer)) = server.recv_from(&mut buffer).await {
                server.send_to(&buffer[..len], peer).await.unwrap();
            }
        });
    }
    let sockets: Vec<_> = (0..8).map(|_| bind(&lab.client, &nics[1], "0.0.0.0:0")).collect();
    let counts = || nics.each_ref().map(Interface::stats);
    for client in &sockets {
        patiently(async {
            let mut streak = 0;
            while streak < 3 {
                let before = counts();
                client.send_to(b"warm", V4).await.unwrap();
                client.recv_from(&mut [0; 4]).await.unwrap();
                tokio::time::sleep(std::time::Duration::from_millis(5)).await;
                let is_fast =
                    nics.iter().zip(&before).all(|(nic, before)| xdp_since(nic, before) == (1, 1));
                streak = if is_fast { streak + 1 } else { 0 };
            }
        })
        .await;
    }
    let before = counts();
    for client in sockets {
        clients.spawn(async move {
            for serial in (0..1000u32).map(u32::to_be_bytes) {
                let mut reply = [0; 4];
                client.send_to(&serial, V4).await.unwrap();
                patiently(client.recv_from(&mut reply)).await.unwrap();
                assert_eq!(reply, serial);
            }
        });
    }
    clients.join_all().await;
    for (nic, before) in nics.iter().zip(&before) {
        // A reply can arrive before the task that sent it has counted it.
        until(|| {
            let stats = nic.stats();
            let sent = stats.tx_xdp_packets + stats.tx_kernel_packets;
            sent == before.tx_xdp_packets + before.tx_kernel_packets + 8000
        })
        .await;
        assert_eq!(xdp_since(nic, before), (8000, 8000));
        assert_eq!(nic.stats().frames_lost, 0);
    }
}

#[tokio::test]
#[ignore = "needs root"]
async fn errors_are_those_of_a_kernel_socket() {
    let rig = Rig::new(Lab::pair());
    let ours = bind(&rig.lab.server, &rig.nic, "0.0.0.0:1");
    let oracle = kernel_socket(&rig.lab.server, "0.0.0.0:2");
    rig.lab.server.run(
        "ip route add blackhole 198.18.0.1; ip route add prohibit 198.18.0.2; \
         ip route add unreachable 198.18.0.3; \
         for host in $(seq 100 120); do \
             ip neighbour add 192.0.2.$host dev eth0 lladdr 02:00:00:00:00:01 nud permanent; \
         done",
    );
    send_until_fast(&rig.nic, &ours, "192.0.2.2:1".parse().unwrap()).await;
    let cases = [
        (1, "203.0.113.1:1"),
        (1, "198.18.0.1:1"),
        (1, "198.18.0.2:1"),
        (1, "198.18.0.3:1"),
        (1, "192.0.2.255:1"),
        (1, "192.0.2.2:0"),
        (65_508, "192.0.2.2:1"),
        (70_000, "192.0.2.2:1"),
        (1, "[2001:db8::2]:1"),
    ];
    let mut new_peers = (100..=120).map(|host| ([192, 0, 2, host], 1).into());
    for (len, target) in cases {
        let payload = vec![0; len];
        let target = target.parse().unwrap();
        let expected = oracle.send_to(&payload, target).await.unwrap_err().raw_os_error();
        let assert_refused = async || {
            let before = rig.nic.stats().tx_xdp_packets;
            let error = ours.send_to(&payload, target).await.unwrap_err();
            assert_eq!(error.raw_os_error(), expected, "{target}");
            assert_eq!(rig.nic.stats().tx_xdp_packets, before, "{target}");
        };
        assert_refused().await;
        // Route requests are answered in order. Once a later peer is on the fast path, the
        // answer about this target has come too.
        send_until_fast(&rig.nic, &ours, new_peers.next().unwrap()).await;
        assert_refused().await;
    }
    let too_many = ours.send_in_place(V4, 65, 1, |_, _| {}).await;
    assert_eq!(too_many.unwrap_err().kind(), ErrorKind::InvalidInput);
}

#[tokio::test]
#[ignore = "needs root"]
async fn an_adopted_socket_keeps_its_options() {
    let lab = Lab::pair();
    let frames = Arc::new(std::sync::Mutex::new(Vec::new()));
    let seen = frames.clone();
    let rig = Rig::with(lab, |builder| {
        builder.ipv4_checksum(false).tap(move |_, frame| seen.lock().unwrap().push(frame.to_vec()))
    });
    let socket = crate::rig::large_socket(&rig.lab.server, "192.0.2.1:7001");
    socket.set_ttl(9).unwrap();
    socket2::SockRef::from(&socket).set_tos_v4(0xb8).unwrap();
    let socket = rig.lab.server.within(|| rig.nic.adopt(socket)).unwrap();
    while rig.nic.stats().tx_xdp_packets == 0 {
        echo(&socket, &rig.peer, "192.0.2.1:7001".parse().unwrap(), b"x").await;
    }
    let last = frames.lock().unwrap().pop().unwrap();
    assert_eq!(
        (last[15], last[22], &last[40..42]),
        (0xb8, 9, &[0, 0][..]),
        "class, TTL and UDP checksum"
    );
}

#[tokio::test]
#[ignore = "needs root"]
async fn trying_to_receive_looks_past_other_sockets_frames() {
    let rig = Rig::new(Lab::pair());
    let other = crate::rig::large_socket(&rig.lab.client, "0.0.0.0:0");
    // The kernel lets two sockets share a port if each is tied to its own device.
    let [elsewhere, here] = [&b"lo"[..], b"eth0"].map(|device| {
        rig.lab.server.within(|| {
            let socket =
                socket2::Socket::new(socket2::Domain::IPV4, socket2::Type::DGRAM, None).unwrap();
            socket.bind_device(Some(device)).unwrap();
            socket.bind(&std::net::SocketAddr::from(([0; 4], 1)).into()).unwrap();
            rig.nic.adopt(socket.into()).unwrap()
        })
    });
    rig.warm(V4).await;
    // Nothing is awaited from here on, so no driver sorts the ring first.
    for port in [1, 1, 7000] {
        other.send_to(b"x", (V4.ip(), port)).unwrap();
    }
    std::thread::sleep(crate::rig::QUIET);
    assert!(rig.socket.try_recv_from(&mut [0]).is_ok());
    assert!(elsewhere.try_recv_from(&mut [0]).is_err() && here.try_recv_from(&mut [0]).is_ok());
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn two_readers_of_the_companion_each_get_their_datagram() {
    let nic = Interface::builder("").mode(XdpMode::Off).open().unwrap();
    let socket = Arc::new(nic.bind("127.0.0.1:0".parse().unwrap()).unwrap());
    let peer = std::net::UdpSocket::bind("127.0.0.1:0").unwrap();
    for _ in 0..2000 {
        let read = |socket: Arc<qxdp_udp::UdpSocket>| async move {
            socket.recv_from(&mut [0]).await.unwrap().0
        };
        let readers: JoinSet<_> = [socket.clone(), socket.clone()].map(read).into_iter().collect();
        for _ in 0..2 {
            peer.send_to(b"x", socket.local_addr().unwrap()).unwrap();
        }
        assert_eq!(patiently(readers.join_all()).await, [1, 1]);
    }
}

#[test]
fn a_socket_says_when_its_runtime_is_missing_or_gone() {
    let nic = Interface::builder("").mode(XdpMode::Off).open().unwrap();
    let bind = || nic.bind("127.0.0.1:0".parse().unwrap());
    assert!(matches!(bind(), Err(Error::NoRuntime)));

    let runtime = || tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let socket = runtime().block_on(async { bind() }).unwrap();
    let error =
        runtime().block_on(async { patiently(socket.recv_from(&mut [0])).await }).unwrap_err();
    assert!(error.to_string().contains("has shut down"), "{error}");
}

#[tokio::test]
async fn fallback_gives_a_working_kernel_socket() {
    let nic = Interface::builder("no such nic").fallback(true).open().unwrap();
    assert_eq!(nic.datapath(), Datapath::Kernel);
    let socket = nic.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let peer = tokio::net::UdpSocket::bind("127.0.0.1:0").await.unwrap();
    echo(&socket, &peer, socket.local_addr().unwrap(), b"hello").await;
    assert_eq!((nic.stats().rx_kernel_packets, nic.stats().tx_kernel_packets), (1, 1));
}

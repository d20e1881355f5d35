//! What a listener does with its port.

use std::{io::ErrorKind, net::SocketAddr, time::Duration};

use qxdp_lab::{Lab, eventually};
use qxdp_tcp::{Interface, Options, TcpListener};
use qxdp_udp::{Rules, XdpMode};
use qxdp_wire::{Ecn, Flow, Protocol, Template};
use socket2::{Domain, Socket, Type};
use tokio::{io::AsyncReadExt, time::timeout};

use crate::rig::{
    ANY, MIB, Rig, V4, V6, assert_fast_since, dial, exchange, open, patiently, until, warm_up,
};

const QUIET: Duration = Duration::from_millis(300);

#[tokio::test]
#[ignore = "needs root"]
async fn the_port_is_held_until_its_last_connection_has_closed() {
    let rig = Rig::new(Lab::pair());
    let (ours, theirs) = rig.connect(V4).await;
    let Rig { listener, nic, lab } = rig;
    let bind =
        || lab.server.within(|| std::net::TcpListener::bind(V4)).map_err(|error| error.kind());
    let error = lab.server.within(|| TcpListener::bind(&nic, V6)).unwrap_err();
    assert!(error.kind() == ErrorKind::AddrInUse && error.to_string().contains("ss -tlp"));

    drop(listener);
    let error = patiently(dial(&lab.client, V4)).await.unwrap_err();
    assert_eq!(
        (error.kind(), bind().unwrap_err()),
        (ErrorKind::ConnectionRefused, ErrorKind::AddrInUse)
    );
    exchange(ours, theirs, MIB).await;
    until(|| bind().is_ok()).await;
}

#[tokio::test]
#[ignore = "needs root"]
async fn only_the_bound_port_of_each_protocol_is_taken() {
    let rig = Rig::new(Lab::pair());
    let Lab { server, client, .. } = &rig.lab;
    let other = SocketAddr::new(V4.ip(), 7000);
    let peer = client.within(|| std::net::UdpSocket::bind("0.0.0.0:0")).unwrap();

    // The kernel has UDP on our TCP port, and TCP on our UDP port.
    let kernel_udp = server.within(|| std::net::UdpSocket::bind(V4)).unwrap();
    let kernel_tcp = server.within(|| std::net::TcpListener::bind(other)).unwrap();
    let ours = server.within(|| rig.nic.bind(other)).unwrap();
    peer.send_to(b"x", V4).unwrap();
    assert_eq!(kernel_udp.recv(&mut [0]).unwrap(), 1);
    let _dialled = patiently(dial(client, other)).await.unwrap();
    kernel_tcp.accept().unwrap();
    assert_eq!(rig.nic.stats().rx_xdp_packets, 0);

    drop((kernel_udp, ours));
    let mut same_port = None;
    eventually("the port is free", || {
        same_port = server.within(|| rig.nic.bind(V4)).ok();
        same_port.is_some()
    });
    let (ours, theirs) = rig.connect(V4).await;
    peer.send_to(b"beside TCP", V4).unwrap();
    exchange(ours, theirs, MIB).await;
    assert_eq!(patiently(same_port.unwrap().recv_from(&mut [0; 99])).await.unwrap().0, 10);
    assert_eq!(server.kernel_udp_datagrams().0, 1);
}

#[tokio::test]
#[ignore = "needs root"]
async fn the_filter_applies_on_af_xdp_and_after_a_fallback() {
    let lab = Lab::pair();
    for mode in [XdpMode::Native, XdpMode::Off] {
        let rules = Rules::new().deny("192.0.2.2").unwrap().clone();
        let builder = Interface::builder("eth0").mode(mode).rules(rules);
        let nic = lab.server.within(|| builder.open()).unwrap();
        let listener = lab.server.within(|| TcpListener::bind(&nic, "[::]:0".parse().unwrap()));
        let listener = listener.unwrap();
        let [denied, allowed] = [V4, V6]
            .map(|server| SocketAddr::new(server.ip(), listener.local_addr().unwrap().port()));
        let _denied = timeout(QUIET, dial(&lab.client, denied)).await;
        let (ours, theirs) =
            patiently(async { tokio::join!(listener.accept(), dial(&lab.client, allowed)) }).await;
        let (ours, peer) = ours.unwrap();
        let theirs = theirs.unwrap();
        assert_eq!(peer, theirs.local_addr().unwrap());
        exchange(ours, theirs, MIB).await;
        assert!(nic.stats().rx_dropped_denied > 0);
        assert_eq!(nic.stats().rx_xdp_packets > 0, mode == XdpMode::Native);
        assert_eq!(listener.stats().is_some(), mode == XdpMode::Native);
    }
}

#[tokio::test]
#[ignore = "needs root"]
async fn connections_old_and_new_outlive_a_flood_of_syns() {
    let rig = Rig::with(Lab::pair(), Options::new().max_connections(4));
    // The replies reach a host that has no such addresses, and so sends no resets.
    rig.lab.server.run("ip route add 198.18.0.0/15 via 192.0.2.2");
    let protocol = socket2::Protocol::from(libc::IPPROTO_RAW);
    let raw =
        rig.lab.client.within(|| Socket::new(Domain::IPV4, Type::RAW, Some(protocol))).unwrap();
    let flood = async |count: u32| {
        for serial in 0..count {
            let mut flow = Flow::new(([198, 18, fastrand::u8(..), 1], 0).into(), V4);
            flow.protocol = Protocol::Tcp;
            let mut syn = [0; 20];
            let mut frame = [0; 54];
            syn[..4].copy_from_slice(
                [1 + serial as u16, V4.port()].map(u16::to_be_bytes).as_flattened(),
            );
            syn[12..14].copy_from_slice(&[0x50, 0x02]);
            Template::new(&flow).unwrap().emit(&mut frame, &syn, Ecn::NotEct).unwrap();
            raw.send_to(&frame[14..], &V4.into()).unwrap();
            if serial % 16 == 0 {
                tokio::task::yield_now().await;
            }
        }
    };
    let mut earlier = rig.connect(V4).await;
    while rig.listener.stats().unwrap().cookies_sent == 0 {
        flood(5000).await;
    }
    let warm = warm_up(&rig.nic, &mut earlier.0, &mut earlier.1).await;
    let by_cookie = async {
        let (ours, theirs) = rig.connect(V4).await;
        exchange(ours, theirs, 4 * MIB).await;
    };
    tokio::join!(flood(60_000), exchange(earlier.0, earlier.1, 4 * MIB), by_cookie);
    let stats = rig.listener.stats().unwrap();
    assert!(stats.half_open <= 4096 && stats.cookies_sent > 20_000, "{stats:?}");
    assert_eq!((stats.established, stats.panics), (2, 0));
    rig.assert_fast_since(&warm);
}

#[test]
#[ignore = "needs root"]
fn each_worker_accepts_the_connections_of_its_own_queues() {
    let lab = Lab::with_queues(4);
    let nic = lab.server.within(|| Interface::builder("eth0").workers(2).open()).unwrap();
    let group =
        lab.server.within(|| Options::new().bind_group(&nic, ANY.parse().unwrap())).unwrap();
    let runtime =
        || tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build();
    let workers = [0, 1].map(|worker| {
        let runtime = runtime().unwrap();
        let listener = runtime.block_on(async { group.listen(worker) }).unwrap();
        (listener, runtime)
    });
    let mut counts = [0; 2];
    let mut theirs = None;
    runtime().unwrap().block_on(async {
        for worker in [1, 2] {
            group.listen(worker).unwrap_err();
        }
        for _ in 0..40 {
            let mut dialled = patiently(dial(&lab.client, V4)).await.unwrap();
            let (worker, accepted) = tokio::select! {
                accepted = workers[0].0.accept() => (0, accepted),
                accepted = workers[1].0.accept() => (1, accepted),
            };
            counts[worker] += 1;
            let (mut ours, _) = accepted.unwrap();
            let warm = warm_up(&nic, &mut ours, &mut dialled).await;
            exchange(ours, dialled, 200_000).await;
            assert_fast_since(&nic, &warm);
        }
        assert!(counts.iter().all(|&count| count > 0), "{counts:?}");
        let dialled = patiently(dial(&lab.client, V4)).await.unwrap();
        let established = |(listener, _): &(TcpListener, _)| listener.stats().unwrap().established;
        until(|| workers.iter().map(established).sum::<u64>() == 41).await;
        theirs = Some(dialled.into_std().unwrap());
    });

    // A runtime that ends takes its connections with it, and tells their peers.
    let listeners = workers.map(|(listener, _)| listener);
    runtime().unwrap().block_on(async {
        let mut theirs = tokio::net::TcpStream::from_std(theirs.unwrap()).unwrap();
        let error = patiently(theirs.read_u8()).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::ConnectionReset);
        assert!(listeners[0].accept().await.unwrap_err().to_string().contains("shut down"));
    });
}

#[test]
#[ignore = "needs root"]
fn a_bad_limit_address_or_runtime_is_named() {
    let lab = Lab::pair();
    let nic = open(&lab.server);
    for (options, address, advice) in [
        (Options::new().max_connections(0), ANY, "at least 1"),
        (Options::new().receive_buffer(0), ANY, "4 KiB to 64 MiB"),
        (Options::new().send_buffer(usize::MAX), ANY, "4 KiB to 64 MiB"),
        (Options::new(), "192.0.2.9:80", "an address of this host"),
        (Options::new(), ANY, "tokio"),
    ] {
        let error = lab.server.within(|| options.bind(&nic, address.parse().unwrap())).unwrap_err();
        assert!(error.to_string().contains(advice), "{error}");
    }
}

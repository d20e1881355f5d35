//! What holds on loopback in every build, with AF_XDP and without.

use std::{
    future::poll_fn,
    io::{ErrorKind, IoSliceMut},
    sync::{Arc, Mutex},
    time::Duration,
};

use qxdp_udp::{
    Builder, Datapath, Direction, Ecn, Interface, RecvMeta, Rules, Transmit, UdpSocket, XdpMode,
};
use tokio::time::timeout;

const LONG: Duration = Duration::from_secs(30);

fn off() -> Builder {
    Interface::builder("").mode(XdpMode::Off)
}

fn bind(nic: &Interface) -> UdpSocket {
    nic.bind("127.0.0.1:0".parse().unwrap()).unwrap()
}

async fn receive(socket: &UdpSocket) -> Vec<u8> {
    let mut buffer = vec![0; 2000];
    let (len, _) = timeout(LONG, socket.recv_from(&mut buffer)).await.unwrap().unwrap();
    buffer[..len].into()
}

#[tokio::test]
async fn each_way_to_send_keeps_the_boundaries_and_is_counted() {
    let nic = Interface::builder("no such nic").fallback(true).open_async().await.unwrap();
    assert!(nic.datapath() == Datapath::Kernel && nic.kernel_reason().is_some());
    let (near, far) = (bind(&nic), bind(&nic));
    let target = far.local_addr().unwrap();
    let mut segmented = Transmit::new(target, b"onetwo3");
    segmented.segment_size = Some(3);

    near.try_send_to(b"at once", target).unwrap();
    assert_eq!(near.send_batch(&[Transmit::new(target, b""), segmented]).await.unwrap(), 2);
    near.send_in_place(target, 2, 1, |index, payload| payload[0] = b'a' + index as u8)
        .await
        .unwrap();
    let mut sender = near.sender();
    poll_fn(|cx| sender.poll_send(cx, &Transmit::new(target, b"polled"))).await.unwrap();
    assert!(near.send(b"no peer").await.is_err());
    near.connect(target).unwrap();
    near.send(b"connected").await.unwrap();

    for expected in ["at once", "", "one", "two", "3", "a", "b", "polled", "connected"] {
        assert_eq!(receive(&far).await, expected.as_bytes());
    }
    assert_eq!(far.try_recv_from(&mut [0]).unwrap_err().kind(), ErrorKind::WouldBlock);
    assert!(near.send(&[0; 65_528]).await.is_err());
    let stats = nic.stats();
    assert_eq!(
        (stats.tx_kernel_packets, stats.rx_kernel_packets, stats.tx_dropped_too_large),
        (9, 9, 1)
    );
}

#[tokio::test]
async fn a_merging_reader_gets_the_addresses_and_marks_with_any_buffer() {
    for buffer_len in [2000, 65_535] {
        let nic = off().open().unwrap();
        let (near, far) =
            (bind(&nic), nic.socket().quic(true).bind("0.0.0.0:0".parse().unwrap()).unwrap());
        let target = ([127, 0, 0, 1], far.local_addr().unwrap().port()).into();
        let mut transmit = Transmit::new(target, &[7; 9500]);
        (transmit.segment_size, transmit.ecn) = (Some(1000), Ecn::Ect0);
        near.send_batch(&[transmit]).await.unwrap();

        let (mut buffer, mut meta, mut lengths) =
            (vec![0; buffer_len], [RecvMeta::default()], Vec::new());
        while lengths.len() < 10 {
            let merged = poll_fn(|cx| {
                far.poll_recv_merged(cx, &mut [IoSliceMut::new(&mut buffer)], &mut meta)
            });
            assert_eq!(timeout(LONG, merged).await.unwrap().unwrap(), 1);
            let [RecvMeta { source, destination_ip, ecn, len, stride, .. }] = meta;
            assert_eq!(
                (source, destination_ip, ecn),
                (near.local_addr().unwrap(), target.ip(), Ecn::Ect0)
            );
            lengths.extend(buffer[..len].chunks(stride).map(<[u8]>::len));
        }
        assert_eq!(lengths, [[1000; 9].as_slice(), &[500]].concat());
    }
}

#[tokio::test]
async fn rules_filter_and_the_tap_sees_the_rest() {
    let seen = Arc::new(Mutex::new(Vec::new()));
    let record = seen.clone();
    let tap = move |direction, frame: &[u8]| record.lock().unwrap().push((direction, frame[42]));
    let mut rules = Rules::new();
    rules.deny("127.0.0.2").unwrap().source_rate(1).unwrap();
    let nic = off().rules(rules).tap(tap).open().unwrap();
    let socket = bind(&nic);
    for (source, byte, count) in
        [("127.0.0.2:0", 2, 5), ("127.0.0.1:0", 1, 40), ("127.0.0.3:0", 3, 1)]
    {
        let peer = std::net::UdpSocket::bind(source).unwrap();
        (0..count).for_each(|_| _ = peer.send_to(&[byte], socket.local_addr().unwrap()).unwrap());
    }
    let mut admitted = 0;
    while receive(&socket).await == [1] {
        admitted += 1;
    }
    socket.send_to(&[4], "127.0.0.2:9".parse().unwrap()).await.unwrap();

    let (stats, seen) = (nic.stats(), seen.lock().unwrap());
    assert!((10..20).contains(&admitted), "{admitted}");
    assert_eq!((stats.rx_dropped_denied, stats.rx_dropped_source_rate), (5, 40 - admitted));
    assert_eq!(seen[admitted as usize..], [(Direction::Received, 3), (Direction::Sent, 4)]);
}

#[tokio::test]
async fn every_task_that_waits_gets_a_datagram_of_one_merged_message() {
    let nic = off().open().unwrap();
    let far = Arc::new(nic.socket().quic(true).bind("127.0.0.1:0".parse().unwrap()).unwrap());
    let mut readers = tokio::task::JoinSet::new();
    for far in std::iter::repeat_n(far.clone(), 4) {
        readers.spawn(async move { receive(&far).await[0] });
    }
    tokio::task::yield_now().await;
    let fill = |index, payload: &mut [u8]| payload[0] = index as u8;
    bind(&nic).send_in_place(far.local_addr().unwrap(), 4, 100, fill).await.unwrap();
    let mut received = readers.join_all().await;
    received.sort_unstable();
    assert_eq!(received, [0, 1, 2, 3]);
}

#[tokio::test]
async fn a_connected_socket_hears_that_its_peer_has_gone() {
    let nic = off().open().unwrap();
    let socket = bind(&nic);
    socket.connect(bind(&nic).local_addr().unwrap()).unwrap();
    socket.send(b"anyone?").await.unwrap();
    let error = timeout(LONG, socket.recv(&mut [0])).await.unwrap().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::ConnectionRefused);
}

#[test]
#[cfg(not(all(target_os = "linux", not(quinn_xdp_kernel_only))))]
fn what_needs_af_xdp_is_refused_with_the_way_round() {
    let lenient = || Interface::builder("eth0").fallback(true);
    for (builder, advice) in [
        (Interface::builder("eth0"), "use `fallback(true)`"),
        (off().max_rate(1_000_000), "leave `max_rate` out"),
        (lenient().next_program("next"), "leave `next_program`"),
        (lenient().pin_program("folder"), "`pin_program` out"),
    ] {
        let error = std::io::Error::from(builder.open().unwrap_err());
        assert!(
            error.kind() == ErrorKind::Unsupported && error.to_string().contains(advice),
            "{error}"
        );
    }
}

//! The caller's code on the packet path: taps, and closures that receive in place.

use std::{
    io::ErrorKind,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering},
    },
};

use qxdp_lab::Lab;
use qxdp_udp::{Direction, Interface, Wait, XdpMode};
use tokio::time::timeout;

use crate::rig::{QUIET, Rig, V4, at, bind, echo, large_socket, patiently, send_until_fast, until};

const TRIGGER: &[u8] = b"the tap panics at this";

#[tokio::test]
#[ignore = "needs root"]
async fn a_spinning_socket_still_receives_after_its_closure_panics() {
    let rig = Arc::new(Rig::with(Lab::pair(), |builder| builder.wait(Wait::Spin)));
    rig.warm(V4).await;
    rig.peer.send_to(b"x", V4).await.unwrap();
    let reader = rig.clone();
    let read = async move { reader.socket.recv_in_place(1, |_| panic!("on purpose")).await };
    assert!(patiently(tokio::spawn(read)).await.unwrap_err().is_panic());

    for serial in 0..20 {
        // The reader is waiting by the time that the packet comes.
        let payload = [serial];
        let (received, _) = tokio::join!(biased; rig.receive(), rig.peer.send_to(&payload, V4));
        assert_eq!(received.0, payload);
    }
    let stats = rig.nic.stats();
    assert_eq!((stats.rx_kernel_packets, stats.frames_lost), (0, 0));
}

/// A warm rig whose tap panics at the first [`TRIGGER`], and a flag that says when it has.
///
/// The rate cap holds a frame back for 180 ms behind a full one, so that it leaves after its send
/// has returned.
async fn rig_with_faulty_tap() -> (Arc<Rig>, Arc<AtomicBool>) {
    let panicked = Arc::new(AtomicBool::new(false));
    let flag = panicked.clone();
    let rig = Rig::with(Lab::pair(), |builder| {
        builder.max_rate(64_000).tap(move |_, frame| {
            if frame.ends_with(TRIGGER) && !flag.swap(true, Ordering::SeqCst) {
                panic!("on purpose");
            }
        })
    });
    rig.warm(V4).await;
    (Arc::new(rig), panicked)
}

async fn assert_unharmed(rig: &Rig, panicked: &AtomicBool) {
    until(|| panicked.load(Ordering::SeqCst)).await;
    // The datagram that the tap panicked at may or may not be delivered.
    if let Ok(received) = timeout(QUIET, rig.socket.recv_from(&mut [0])).await {
        received.expect("the socket is broken");
    }
    let peer = rig.warm(V4).await;
    echo(&rig.socket, &rig.peer, V4, b"x").await;

    rig.lab.server.run("ip route add prohibit 192.0.2.2");
    let refused = || rig.socket.try_send_to(b"x", peer).map_err(|error| error.kind());
    let followed = timeout(30 * QUIET, until(|| refused() == Err(ErrorKind::PermissionDenied)));
    followed.await.expect("the new route is not followed");
    rig.lab.server.run("ip route delete 192.0.2.2");
    rig.warm(V4).await;
    assert_eq!(rig.nic.stats().frames_lost, 0);
}

#[tokio::test]
#[ignore = "needs root"]
async fn a_tap_that_panics_at_a_received_frame_does_no_lasting_harm() {
    let (rig, panicked) = rig_with_faulty_tap().await;
    // With a second socket, a frame can be sorted while nobody is reading.
    let _other = bind(&rig.lab.server, &rig.nic, "[::]:7001");
    rig.peer.send_to(TRIGGER, V4).await.unwrap();
    tokio::time::sleep(QUIET).await;
    let reader = rig.clone();
    _ = tokio::spawn(async move { reader.receives_nothing().await }).await;
    assert_unharmed(&rig, &panicked).await;
}

#[tokio::test]
#[ignore = "needs root"]
async fn a_tap_that_panics_at_a_queued_frame_does_no_lasting_harm() {
    let (rig, panicked) = rig_with_faulty_tap().await;
    let sender = rig.clone();
    let send = async move {
        send_until_fast(&sender.nic, &sender.socket, at("192.0.2.2")).await;
        for payload in [&[0; 1400], TRIGGER] {
            sender.socket.send_to(payload, at("192.0.2.2")).await.unwrap();
        }
    };
    _ = tokio::spawn(send).await;
    assert_unharmed(&rig, &panicked).await;
}

#[tokio::test]
#[ignore = "needs root"]
async fn a_tap_that_panics_at_a_closed_sockets_frame_does_no_lasting_harm() {
    let (rig, panicked) = rig_with_faulty_tap().await;
    let nic = rig.nic.clone();
    let socket = bind(&rig.lab.server, &rig.nic, "[::]:7001");
    let send_and_close = async move {
        send_until_fast(&nic, &socket, at("192.0.2.2")).await;
        for payload in [&[0; 1400], TRIGGER] {
            socket.send_to(payload, at("192.0.2.2")).await.unwrap();
        }
    };
    _ = tokio::spawn(send_and_close).await;
    assert_unharmed(&rig, &panicked).await;
}

#[tokio::test]
#[ignore = "needs root"]
async fn a_tap_on_the_kernel_path_needs_no_socket_for_each_datagram() {
    let lab = Lab::pair();
    let sources = Arc::new(Mutex::new(Vec::new()));
    lab.server.enter();
    let seen = sources.clone();
    let tap = move |direction, frame: &[u8]| {
        assert_eq!(direction, Direction::Sent);
        seen.lock().unwrap().push(<[u8; 4]>::try_from(&frame[26..30]).unwrap());
    };
    let nic = Interface::builder("eth0").mode(XdpMode::Off).tap(tap).open().unwrap();
    let socket = bind(&lab.server, &nic, "0.0.0.0:7000");
    socket.send_to(b"x", at("192.0.2.2")).await.unwrap();
    until(|| sources.lock().unwrap().len() == 1).await;

    // With no ephemeral port left, a new socket could not find out the source address.
    let _last_port = large_socket(&lab.server, "0.0.0.0:20000");
    std::fs::write("/proc/sys/net/ipv4/ip_local_port_range", "20000 20000").unwrap();
    for _ in 0..3 {
        socket.send_to(b"x", at("192.0.2.2")).await.unwrap();
    }
    until(|| sources.lock().unwrap().len() == 4).await;
    assert_eq!(*sources.lock().unwrap(), [[192, 0, 2, 1]; 4]);
}

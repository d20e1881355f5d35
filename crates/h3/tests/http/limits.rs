//! Limits, slow clients and shutting down.

use std::{
    cell::Cell,
    net::UdpSocket,
    pin::pin,
    sync::Arc,
    time::{Duration, Instant},
};

use qxdp_h3::{ClientError, Identity};
use rustix::fs::{Advice, fadvise, statfs};
use tokio::time::{sleep, timeout};

use crate::rig::{Rig, read, request, start};

const LONG: Duration = Duration::from_secs(30);
const TMPFS: rustix::fs::FsWord = 0x0102_1994;

/// A request stream with these bytes on it.
async fn raw(rig: &Rig, bytes: &[u8]) -> Vec<u8> {
    let connection = rig.connect().await.unwrap();
    let (mut send, mut recv) = connection.quic().open_bi().await.unwrap();
    _ = send.write_all(bytes).await;
    timeout(LONG, recv.read_to_end(1000)).await.unwrap().unwrap()
}

#[tokio::test]
async fn a_connection_past_the_limit_is_refused_and_an_idle_one_makes_room() {
    let rig = Rig::with(false, |limits| {
        limits.connections = 1;
        limits.idle_timeout = Duration::from_secs(2);
    });
    let idle = rig.connect().await.unwrap();
    let error = rig.connect().await.unwrap_err();
    assert!(matches!(&error, ClientError::Connect(why) if why.contains("refused")), "{error}");

    // Packets alone do not keep a connection open.
    let chatter = async {
        loop {
            idle.quic().set_max_concurrent_uni_streams(
                (9 + idle.quic().stats().udp_tx.datagrams as u32).into(),
            );
            sleep(Duration::from_millis(200)).await;
        }
    };
    let reason = tokio::select! {
        reason = timeout(LONG, idle.quic().closed()) => reason.unwrap(),
        () = chatter => unreachable!(),
    };
    let quinn::ConnectionError::ApplicationClosed(close) = reason else {
        panic!("{reason}");
    };
    assert_eq!(close.error_code, 0x100u32.into());
    assert_eq!(rig.get("/synthetic/1").await.status, 200);
}

#[tokio::test]
async fn large_headers_get_a_431_and_are_not_buffered() {
    let rig = Rig::with(false, |limits| limits.header_bytes = 1024);
    // 400 fields from the static table: a short frame that expands past the limit.
    let expanding = [&[0x01, 0x41, 0x92, 0, 0][..], &[0xd1; 400]].concat();
    assert_eq!(&raw(&rig, &expanding).await[10..13], b"431");
    // A frame that claims a gigabyte is answered before any of it has come.
    assert_eq!(&raw(&rig, &[0x01, 0xbf, 0xff, 0xff, 0xff]).await[10..13], b"431");
    assert_eq!(rig.ask("GET", "/synthetic/1", &[("x", &"y".repeat(500))]).await.status, 200);
}

#[tokio::test]
async fn a_connection_that_only_abandons_requests_is_closed() {
    let rig = Rig::new();
    let connection = rig.connect().await.unwrap();
    let mut abandoned = 0;
    while let Ok((mut send, _)) = timeout(LONG, connection.quic().open_bi()).await.unwrap() {
        _ = send.reset(0u32.into());
        abandoned += 1;
        assert!(abandoned < 5000);
    }
    assert!(abandoned > 1000);
}

#[tokio::test]
async fn a_connection_at_its_stream_limit_waits_and_others_do_not() {
    let rig = Rig::with(false, |limits| limits.streams = 2);
    let mut connection = rig.connect().await.unwrap();
    let first = start(&mut connection, "/synthetic/1G").await;
    let _second = start(&mut connection, "/synthetic/1G").await;
    assert_eq!(rig.get("/synthetic/8M").await.body.len(), 8 << 20);

    let mut third =
        tokio::spawn(async move { start(&mut connection, "/synthetic/1").await.status() });
    assert!(
        timeout(Duration::from_millis(300), &mut third).await.is_err(),
        "a third stream is over the limit"
    );
    drop(first);
    assert_eq!(timeout(LONG, third).await.unwrap().unwrap(), 200);
}

#[test]
fn a_slow_disk_holds_up_only_requests_that_need_it() {
    // Taking the one blocking thread makes every disk operation wait, as a slow disk would.
    let runtime = tokio::runtime::Builder::new_current_thread()
        .max_blocking_threads(1)
        .enable_all()
        .build()
        .unwrap();
    runtime.block_on(async {
        let rig = Rig::new();
        let (release, released) = std::sync::mpsc::channel::<()>();
        std::fs::write(rig.path("hot"), "early").unwrap();
        // A read that may not wait still starts the disk, and a virtual one is often done in time.
        let names: Vec<_> = (0..48).map(|number| format!("/cold-{number}")).collect();
        let late = vec![7; 100_000];
        for name in &names {
            let file = std::fs::File::create(rig.path(&name[1..])).unwrap();
            std::io::Write::write_all(&mut &file, &late).unwrap();
            file.sync_all().unwrap();
            fadvise(&file, 0, None, Advice::DontNeed).unwrap();
        }
        let is_in_memory = statfs(rig.path("")).unwrap().f_type == TMPFS;
        sleep(Duration::from_millis(200)).await;
        assert_eq!(rig.get("/hot").await.body, b"early");

        tokio::task::spawn_blocking(move || released.recv());
        let mut cold = pin!(async {
            for name in &names {
                assert!(rig.get(name).await.body == late);
            }
        });
        let mut unknown = pin!(rig.get("/unknown"));
        let others = async {
            assert_eq!(rig.get("/hot").await.body, b"early");
            assert_eq!(rig.get("/synthetic/8M").await.status, 200);
            sleep(Duration::from_millis(500)).await;
        };
        tokio::select! {
            _ = &mut cold, if !is_in_memory => panic!("the network's thread read the disk"),
            _ = &mut unknown => panic!("the network's thread searched a folder"),
            others = timeout(LONG, others) => others.expect("a hot file waited for the disk"),
        }
        drop(release);
        cold.await;
        assert_eq!(unknown.await.status, 404);
    });
}

#[tokio::test]
async fn handshakes_that_never_finish_bring_on_retry() {
    const RETRY: u8 = 0xb0;
    let rig = Rig::with(false, |limits| limits.handshakes = 2);
    let relay = UdpSocket::bind("127.0.0.1:0").unwrap();
    relay.set_nonblocking(true).unwrap();
    let relay = tokio::net::UdpSocket::from_std(relay).unwrap();
    let mut packet = [0; 1500];
    let client = rig.client.clone();
    let port = relay.local_addr().unwrap().port();
    for _ in 0..4 {
        let client = client.clone();
        tokio::spawn(async move { client.connect("127.0.0.1", port).await });
    }
    // The relay passes Initials on and keeps the replies, so no handshake ends.
    let retried = async {
        loop {
            match relay.recv_from(&mut packet).await.unwrap() {
                (len, from) if from != rig.address => {
                    _ = relay.send_to(&packet[..len], rig.address).await
                }
                _ if packet[0] & RETRY == RETRY => break,
                _ => {}
            }
        }
    };
    timeout(LONG, retried).await.unwrap();
    assert_eq!(rig.get("/synthetic/1").await.status, 200);
}

#[tokio::test]
async fn a_configuration_is_chosen_only_for_a_client_that_is_accepted() {
    let rig = Rig::with(false, |limits| {
        limits.handshakes = 0;
        limits.connections = 1;
    });
    let (asked, was_validated) = std::sync::mpsc::channel();
    _ = rig.server.clone().choose_config(move |client| {
        asked.send(client.remote_address_validated()).unwrap();
        None
    });
    let _accepted = rig.connect().await.unwrap();
    rig.connect().await.unwrap_err();

    let stats = rig.server.stats().quic;
    assert!(stats.retries > 0 && stats.refused > 0, "{stats:?}");
    assert_eq!(was_validated.try_iter().collect::<Vec<_>>(), [true]);
}

#[tokio::test]
async fn a_client_gets_the_configuration_that_is_chosen() {
    let rig = Rig::new();
    let other = Identity::self_signed(["127.0.0.1"]).unwrap();
    let config = Arc::new(rig.server.quic_config(&other, Default::default()).unwrap());
    _ = rig.server.clone().choose_config(move |_| Some(config.clone()));
    assert!(matches!(rig.connect().await, Err(ClientError::Certificate(_))));
}

#[tokio::test]
async fn shutdown_sends_goaway_and_finishes_open_responses() {
    let rig = Rig::with(false, |limits| limits.drain_timeout = 2 * LONG);
    let mut busy = rig.connect().await.unwrap();
    let idle = rig.connect().await.unwrap();
    let mut response = start(&mut busy, "/synthetic/64M").await;
    rig.server.shutdown();
    timeout(LONG, idle.quic().closed()).await.unwrap();
    assert!(matches!(rig.connect().await, Err(ClientError::Connect(_))));
    let error = busy.send(request("/synthetic/1").body(()).unwrap()).await.unwrap_err();
    assert!(error.to_string().contains("closing"), "{error}");

    assert_eq!(read(&mut response).await.unwrap().len(), 64 << 20);
    drop((response, busy));
    timeout(LONG, rig.serving).await.unwrap().unwrap();
}

#[tokio::test]
async fn shutdown_waits_for_a_small_response_that_is_still_on_its_way() {
    let rig = Rig::with(false, |limits| limits.drain_timeout = 2 * LONG);
    let relay = tokio::net::UdpSocket::bind("127.0.0.1:0").await.unwrap();
    let port = relay.local_addr().unwrap().port();
    let cut_until = Cell::new(Instant::now());
    let pass = async {
        let mut packet = [0; 2000];
        let mut client = rig.address;
        loop {
            let (len, from) = relay.recv_from(&mut packet).await.unwrap();
            if from != rig.address {
                client = from;
                _ = relay.send_to(&packet[..len], rig.address).await;
            } else if Instant::now() > cut_until.get() {
                _ = relay.send_to(&packet[..len], client).await;
            }
        }
    };
    let fetch = async {
        let mut connection = rig.client.connect("127.0.0.1", port).await.unwrap();
        cut_until.set(Instant::now() + Duration::from_millis(500));
        let stop = async {
            while rig.server.stats().response_memory == 0 {
                sleep(Duration::from_millis(1)).await;
            }
            rig.server.shutdown();
        };
        let (mut response, ()) = tokio::join!(start(&mut connection, "/synthetic/100"), stop);
        read(&mut response).await.unwrap()
    };
    let body = tokio::select! {
        body = timeout(LONG, fetch) => body.unwrap(),
        () = pass => unreachable!(),
    };
    assert_eq!(body.len(), 100);
}

#[tokio::test]
async fn a_response_that_is_dropped_after_its_last_write_is_reset() {
    let rig = Rig::new();
    let mut connection = rig.connect().await.unwrap();
    // The client's window takes all of it, so the server is done writing long before it is sent.
    // The congestion window of a new connection takes a fifth.
    for _ in 0..5 {
        drop(start(&mut connection, "/synthetic/60K").await);
        let deadline = Instant::now() + LONG;
        while rig.server.stats().response_memory > 0 {
            assert!(Instant::now() < deadline);
            sleep(Duration::from_millis(5)).await;
        }
    }
    assert!(connection.quic().stats().frame_rx.reset_stream > 0);
}

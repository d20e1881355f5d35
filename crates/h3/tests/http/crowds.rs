//! Clients that ask for much and read nothing.

use std::{fs, sync::Arc, time::Duration};

use qxdp_h3::{Client, Trust};
use tokio::{task::JoinSet, time::sleep};

use crate::rig::{Rig, read, request, start, until};

const BUDGET: usize = 16 << 20;

/// Makes connections that each ask 100 times for `path`, and never read. They last as the set does.
async fn stall(rig: &Rig, connections: usize, path: &'static str) -> JoinSet<()> {
    let mut transport = quinn::TransportConfig::default();
    transport.stream_receive_window(4096u32.into());
    let endpoint = quinn::Endpoint::client("127.0.0.1:0".parse().unwrap()).unwrap();
    let client = Client::new(endpoint, &Trust::insecure(), transport).unwrap();
    let mut tasks = JoinSet::new();
    for _ in 0..connections {
        let connection = client.connect("127.0.0.1", rig.address.port()).await.unwrap();
        for mut connection in vec![connection; 100] {
            tasks.spawn(async move {
                let _response = connection.send(request(path).body(()).unwrap()).await;
                std::future::pending().await
            });
        }
    }
    tasks
}

#[tokio::test]
async fn stalled_downloads_and_listings_stay_in_the_budget_and_give_way_to_a_reader() {
    for path in ["/file", "/small", "/many/"] {
        let rig = Arc::new(Rig::with(true, |limits| limits.response_memory = BUDGET));
        let contents = qxdp_lab::random_bytes(8 << 20, 1);
        fs::write(rig.path("file"), &contents).unwrap();
        fs::write(rig.path("small"), &contents[..60_000]).unwrap();
        fs::create_dir(rig.path("many")).unwrap();
        for name in 0..2000 {
            fs::write(rig.path(format!("many/{name:0100}")), "").unwrap();
        }

        // This reader is slow, and began first, but never stops.
        let mut steady = start(&mut rig.connect().await.unwrap(), "/synthetic/1G").await;
        let watched = rig.clone();
        let steady = tokio::spawn(async move {
            loop {
                for _ in 0..20 {
                    steady.chunk().await.unwrap().unwrap();
                }
                assert!(watched.server.stats().response_memory <= BUDGET);
                sleep(Duration::from_millis(5)).await;
            }
        });
        let crowd = stall(&rig, 30, path).await;
        until("some are evicted", || rig.server.stats().evictions > 0).await;
        assert!(rig.get("/file").await.body == contents);
        assert!(rig.get("/many/").await.body.ends_with(b"</table>\n"));
        assert!(!steady.is_finished(), "{:?}", steady.await);

        steady.abort();
        drop(crowd);
        until("all is given back", || {
            let stats = rig.server.stats();
            (stats.response_memory, stats.descriptors, stats.quic.open) == (0, 0, 0)
        })
        .await;
    }
}

#[tokio::test]
async fn a_paused_reader_keeps_its_place_until_another_client_needs_it() {
    let rig = Rig::with(false, |limits| limits.connections = 2);
    let mut paused = start(&mut rig.connect().await.unwrap(), "/synthetic/16M").await;
    sleep(Duration::from_secs(3)).await;
    assert_eq!(read(&mut paused).await.unwrap().len(), 16 << 20);
    drop(paused);
    until("it has closed", || rig.server.stats().quic.open == 0).await;

    let mut older = start(&mut rig.connect().await.unwrap(), "/synthetic/16M").await;
    sleep(Duration::from_secs(1)).await;
    let mut newer = start(&mut rig.connect().await.unwrap(), "/synthetic/16M").await;
    sleep(Duration::from_secs(3)).await;
    assert_eq!(rig.get("/synthetic/1").await.status, 200);
    assert!(read(&mut older).await.unwrap_err().to_string().contains("unread responses"));
    assert_eq!(read(&mut newer).await.unwrap().len(), 16 << 20);
}

#[tokio::test]
async fn requests_whose_headers_never_end_take_none_of_the_budget() {
    let rig = Rig::with(false, |limits| limits.response_memory = BUDGET);
    let mut crowd = Vec::new();
    for _ in 0..30 {
        let connection = rig.connect().await.unwrap();
        for _ in 0..20 {
            let mut stream = connection.quic().open_bi().await.unwrap();
            stream.0.write_all(&[0x01, 0x20, 0]).await.unwrap();
            crowd.push((connection.clone(), stream));
        }
    }
    sleep(Duration::from_millis(200)).await;
    assert_eq!(rig.server.stats().response_memory, 0);
    assert_eq!(rig.get("/synthetic/1").await.status, 200);
}

#[tokio::test]
async fn long_headers_that_never_end_take_at_most_half_of_the_budget_and_are_then_rejected() {
    let rig = Rig::with(false, |limits| limits.response_memory = BUDGET);
    let unfinished = [&[0x01, 0x7f, 0xff][..], &[0; 16_000]].concat();
    let mut crowd = Vec::new();
    let mut resets = JoinSet::new();
    for _ in 0..8 {
        let connection = rig.connect_bare().await;
        for _ in 0..100 {
            let (mut send, mut recv) = connection.open_bi().await.unwrap();
            _ = send.write_all(&unfinished).await;
            resets.spawn(async move { recv.received_reset().await });
            crowd.push((connection.clone(), send));
            assert!(rig.server.stats().response_memory <= BUDGET / 2);
        }
    }
    assert_eq!(resets.join_next().await.unwrap().unwrap(), Ok(Some(0x10b_u32.into())));
    assert_eq!(rig.get("/synthetic/1").await.status, 200);

    for (connection, _) in crowd {
        connection.close(0u32.into(), b"");
    }
    until("all is given back", || rig.server.stats().response_memory == 0).await;
}

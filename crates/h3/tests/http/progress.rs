//! A client that keeps to the server's limits is never left waiting.

use std::{fs, sync::atomic::Ordering::Relaxed, time::Duration};

use quinn::TransportConfig;
use qxdp_lab::{Path, Relay};
use tokio::time::timeout;

use crate::{
    congestion::ScriptedWindow,
    peer::{Peer, windows},
    rig::{Rig, until},
    script::{data, get},
};

const LONG: Duration = Duration::from_secs(30);
/// In a response, the status follows the frame's header and the section's prefix.
const STATUS_OFFSET: usize = 7;
const OK: u8 = 0xd9;

#[tokio::test]
async fn a_hundred_requests_with_the_longest_headers_are_answered_in_any_interleaving() {
    let rig = Rig::new();
    let head = get("/synthetic/1", &[("cookie", &"c".repeat(16_000))]);
    for (piece_len, is_reversed) in [(1000, false), (head.len() - 1, false), (head.len(), true)] {
        let peer = Peer::connect(&rig, rig.address, TransportConfig::default()).await;
        let mut streams = Vec::new();
        for _ in 0..100 {
            streams.push(peer.quic.open_bi().await.unwrap());
        }
        if is_reversed {
            streams.reverse();
        }
        for piece in head.chunks(piece_len) {
            for (send, _) in &mut streams {
                timeout(LONG, send.write_all(piece)).await.unwrap().unwrap();
            }
        }
        for (_send, mut recv) in streams {
            let response = timeout(LONG, recv.read_to_end(1000)).await.unwrap().unwrap();
            assert_eq!(response[STATUS_OFFSET], OK);
        }
    }
}

#[tokio::test]
async fn the_bodies_of_requests_whose_responses_are_not_read_hold_up_no_other() {
    let rig = Rig::new();
    let peer = Peer::connect(&rig, rig.address, windows(4096, 16 << 20)).await;
    let request = [get("/synthetic/1G", &[]), data(&[0; 60_000])].concat();
    let mut unread = Vec::new();
    for _ in 0..20 {
        let (mut send, recv) = peer.quic.open_bi().await.unwrap();
        timeout(LONG, send.write_all(&request)).await.unwrap().unwrap();
        unread.push(recv);
    }
    peer.fetch("/synthetic/1", "").await.end().await;
}

#[tokio::test]
async fn the_last_free_stream_can_be_used_again_and_again() {
    let rig = Rig::new();
    let peer = Peer::connect(&rig, rig.address, windows(4096, 16 << 20)).await;
    let mut unread = Vec::new();
    for _ in 0..99 {
        unread.push(peer.ask("/synthetic/1G", "").await);
    }
    for _ in 0..40 {
        timeout(LONG, peer.fetch("/synthetic/1", "")).await.unwrap().end().await;
    }

    // The limit still holds, though the client may be able to open a further stream.
    let mut last = peer.ask("/synthetic/1G", "").await;
    last.read_chunk(1, true).await.unwrap();
    let one_too_many = async { peer.fetch("/synthetic/1", "").await.end().await };
    let mut one_too_many = std::pin::pin!(one_too_many);
    assert!(timeout(Duration::from_millis(300), &mut one_too_many).await.is_err());
    drop(last);
    timeout(LONG, one_too_many).await.unwrap();
}

#[tokio::test]
async fn quinn_is_kept_supplied_under_loss_while_the_congestion_window_moves() {
    const FILE_BYTES: u64 = 8 << 20;
    let rig = Rig::new();
    fs::write(rig.path("file"), vec![7; 2 * FILE_BYTES as usize]).unwrap();
    let window = ScriptedWindow::new(&[120_000, 150_000, 100_000, 120_000, 60_000]);
    rig.set_transport(window.transport());
    let path = Path::new(1000.0, Duration::from_millis(20), Duration::from_secs(1));
    let relay = Relay::over(rig.address, Path { loss: 0.01, ..path }).unwrap();
    let peer = Peer::connect(&rig, relay.address, windows(8 << 20, 16 << 20)).await;
    let download = peer.fetch("/file", "").await;
    until("the download is under way", || download.received() > 1 << 20).await;
    window.app_limited_bytes.store(0, Relaxed);
    peer.receive(FILE_BYTES).await;
    // A packet that is lost three times over can still leave quinn idle for a moment.
    let app_limited_bytes = window.app_limited_bytes.load(Relaxed);
    assert!(app_limited_bytes < FILE_BYTES / 20, "{app_limited_bytes}");
}

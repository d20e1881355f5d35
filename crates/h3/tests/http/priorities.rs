//! The order of the responses on one connection (RFC 9218).
//!
//! The congestion window is fixed and the path loses nothing, so a delay is counted in bytes: one
//! window of them is a round trip, however busy the machine is.

use std::{process::Command, sync::Arc, time::Duration};

use quinn::TransportConfig;
use qxdp_lab::{Path, Process, Relay};

use crate::{
    congestion::ScriptedWindow,
    peer::{Download, Peer, windows},
    rig::{Rig, until},
};

const ROUND_TRIP_BYTES: u64 = 64 << 10;
const ENDLESS: &str = "/synthetic/1G";
const SCRIPT: &str = "/synthetic/200K";
const SCRIPT_BYTES: u64 = 200 << 10;

async fn connect(windows: TransportConfig) -> (Peer, Relay, Rig) {
    let rig = Rig::new();
    rig.set_transport(ScriptedWindow::new(&[ROUND_TRIP_BYTES]).transport());
    let path = Path::new(1000.0, Duration::from_millis(20), Duration::from_secs(1));
    let relay = Relay::over(rig.address, path).unwrap();
    (Peer::connect(&rig, relay.address, windows).await, relay, rig)
}

fn large_windows() -> TransportConfig {
    windows(8 << 20, 16 << 20)
}

/// The client's flow control then holds the server back before the congestion window does.
fn small_connection_window() -> TransportConfig {
    windows(8 << 20, 48 << 10)
}

/// What each download gets of the next `bytes`, in percent.
async fn shares(peer: &Peer, downloads: &[Arc<Download>], bytes: u64) -> Vec<u64> {
    let start = peer.total();
    let before: Vec<_> = downloads.iter().map(|download| download.received()).collect();
    peer.receive(bytes).await;
    let gains = downloads.iter().zip(before).map(|(download, before)| download.received() - before);
    gains.map(|gain| 100 * gain / (peer.total() - start)).collect()
}

fn assert_started_within(downloads: &[Arc<Download>], bytes: u64) {
    let starts: Vec<_> = downloads.iter().map(|download| download.started_at.get()).collect();
    assert!(starts.iter().all(|start| start.is_some_and(|&start| start < bytes)), "{starts:?}");
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn six_downloads_start_at_once_and_share_evenly_unless_they_ask_for_an_order() {
    for (priority, windows) in
        [("", large_windows()), ("u=4, i", large_windows()), ("", small_connection_window())]
    {
        let (peer, _relay, _rig) = connect(windows).await;
        let downloads = peer.fetch_many(6, ENDLESS, priority).await;
        until("all have started", || downloads.iter().all(|one| one.received() > 0)).await;
        peer.receive(8 * ROUND_TRIP_BYTES).await;
        let shares = shares(&peer, &downloads, 2 << 20).await;
        assert!(shares.iter().all(|share| (8..=25).contains(share)), "{priority}: {shares:?}");
    }
}

#[tokio::test]
async fn downloads_that_are_not_incremental_go_in_order_and_yet_all_move() {
    for windows in [large_windows(), small_connection_window()] {
        let (peer, _relay, _rig) = connect(windows).await;
        let downloads = peer.fetch_many(6, ENDLESS, "u=4").await;
        peer.receive(8 * ROUND_TRIP_BYTES).await;
        assert_started_within(&downloads, 2 * ROUND_TRIP_BYTES);
        let shares = shares(&peer, &downloads, 2 << 20).await;
        assert!(shares[0] >= 65 && shares[1..].iter().all(|&share| share >= 3), "{shares:?}");
    }
}

#[tokio::test]
async fn an_urgent_script_overtakes_thirty_images_whenever_it_is_asked_for() {
    for head_start in [0, 20 * ROUND_TRIP_BYTES] {
        let (peer, _relay, _rig) = connect(large_windows()).await;
        let images = peer.fetch_many(30, "/synthetic/1M", "u=5, i").await;
        peer.receive(head_start).await;
        let asked_at = peer.total();
        let script = peer.fetch(SCRIPT, "u=0").await;
        let delay = script.end().await - asked_at - SCRIPT_BYTES;
        assert!(delay < 5 * ROUND_TRIP_BYTES / 2, "{delay} bytes of images came first");
        assert_started_within(&images, 2 * ROUND_TRIP_BYTES);
    }
}

#[tokio::test]
async fn a_small_response_does_not_queue_behind_downloads_of_its_own_urgency() {
    let (peer, _relay, _rig) = connect(large_windows()).await;
    let _downloads = peer.fetch_many(30, ENDLESS, "").await;
    peer.receive(10 * ROUND_TRIP_BYTES).await;
    let asked_at = peer.total();
    let delay = peer.fetch("/synthetic/10K", "").await.end().await - asked_at;
    assert!(delay < 5 * ROUND_TRIP_BYTES / 2, "{delay}");
}

#[tokio::test]
async fn the_least_urgent_download_moves_beside_an_endless_urgent_one() {
    let (peer, _relay, _rig) = connect(large_windows()).await;
    let downloads = [peer.fetch(ENDLESS, "u=0").await, peer.fetch(ENDLESS, "u=7").await];
    let shares = shares(&peer, &downloads, 3 << 20).await;
    assert!(shares[0] >= 85 && shares[1] >= 3, "{shares:?}");
}

#[tokio::test]
async fn a_download_moves_beside_an_endless_run_of_small_responses() {
    let (peer, _relay, _rig) = connect(large_windows()).await;
    let download = peer.fetch("/synthetic/500K", "").await;
    let flood = async {
        loop {
            peer.fetch("/synthetic/4K", "").await;
        }
    };
    tokio::select! {
        ended_at = download.end() => assert!(ended_at < 3 << 20, "{ended_at}"),
        () = flood => {}
    }
}

#[tokio::test]
async fn a_priority_update_moves_a_response_that_is_under_way() {
    let (mut peer, _relay, _rig) = connect(large_windows()).await;
    let downloads = peer.fetch_many(4, ENDLESS, "u=5, i").await;
    peer.receive(4 * ROUND_TRIP_BYTES).await;
    for (priority, expected) in [("u=1", 85..=100), ("u=6", 0..=15)] {
        peer.update(8, priority).await;
        peer.receive(8 * ROUND_TRIP_BYTES).await;
        let shares = shares(&peer, &downloads, 2 << 20).await;
        assert!(expected.contains(&shares[2]), "{priority}: {shares:?}");
    }
}

#[tokio::test]
async fn a_priority_update_that_comes_before_its_request_wins_over_the_header() {
    let (mut peer, _relay, _rig) = connect(large_windows()).await;
    peer.update(40, "u=0").await;
    let _images = peer.fetch_many(10, ENDLESS, "u=5, i").await;
    peer.receive(4 * ROUND_TRIP_BYTES).await;
    let asked_at = peer.total();
    let delay = peer.fetch(SCRIPT, "u=7").await.end().await - asked_at - SCRIPT_BYTES;
    assert!(delay < 5 * ROUND_TRIP_BYTES / 2, "{delay}");
}

#[tokio::test]
async fn responses_that_are_not_read_hold_up_no_other_and_go_on_when_they_are() {
    let (peer, _relay, _rig) = connect(windows(32 << 10, 16 << 20)).await;
    let mut unread = Vec::new();
    for priority in ["u=0", "u=0, i", "u=3", ""].repeat(5) {
        unread.push(peer.ask("/synthetic/100K", priority).await);
    }
    peer.fetch(SCRIPT, "u=7").await.end().await;
    let resumed: Vec<_> = unread.into_iter().map(|stream| peer.read(stream)).collect();
    for download in resumed {
        download.end().await;
        assert!(download.received() > 100 << 10);
    }
}

#[tokio::test]
async fn a_cancelled_response_is_reset_without_waiting_for_its_turn() {
    let (peer, _relay, rig) = connect(large_windows()).await;
    let _urgent = peer.fetch(ENDLESS, "u=0").await;
    let mut waiting = Vec::new();
    for _ in 0..50 {
        waiting.push(peer.ask(ENDLESS, "u=7").await);
    }
    peer.receive(4 * ROUND_TRIP_BYTES).await;
    assert!(rig.server.stats().response_memory > 50 * 4096);
    let cancelled_at = peer.total();
    drop(waiting);
    until("all are reset", || peer.quic.stats().frame_rx.reset_stream >= 50).await;
    // A turn for each would take 100 round trips.
    assert!(peer.total() - cancelled_at < 20 * ROUND_TRIP_BYTES);
}

#[tokio::test]
#[ignore = "needs gtlsclient"]
async fn six_downloads_by_gtlsclient_all_move_over_a_slow_path() {
    let rig = Rig::new();
    let relay = Relay::start(rig.address, Duration::from_millis(40), 20e6).unwrap();
    let names = ["101M", "102M", "103M", "104M", "105M", "106M"];
    let mut command = Command::new("gtlsclient");
    command.args(["-q", "--download=.", "127.0.0.1", &relay.address.port().to_string()]);
    command.args(names.map(|name| format!("https://127.0.0.1/synthetic/{name}")));
    let _client = Process::spawn(command.current_dir(rig.path("")));

    let sizes = || names.map(|name| rig.path(name).metadata().map_or(0, |file| file.len()));
    until("enough has come", || sizes().iter().sum::<u64>() > 3 << 20).await;
    assert!(sizes().iter().all(|&size| size > 200 << 10), "{:?}", sizes());
}

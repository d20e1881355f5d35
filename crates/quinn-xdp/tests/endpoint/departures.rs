//! A worker that ends while the others go on serving.

use std::{sync::Arc, time::Duration};

use quinn::Endpoint;
use quinn_xdp::{Workers, XdpMode};
use qxdp_lab::Lab;
use tokio::{sync::Notify, time::timeout};

use crate::support::{
    Download, MIB, V4, connect, eth0, exchange, exchange_fast, open, serve, server_config,
    stock_client,
};

/// More than the server may send ahead, so that each step needs a packet from the client's port.
const STEP: usize = 3 * MIB / 2;
const PORT_CHANGES: usize = 10;
const STALL: Duration = Duration::from_secs(20);

#[tokio::test]
#[ignore = "needs root"]
async fn the_queues_of_a_worker_that_ends_are_still_read() {
    for panics in [false, true] {
        outlive_a_worker(Departure { mode: XdpMode::Native, panics, endpoint_held: false }).await;
    }
}

#[tokio::test]
#[ignore = "needs root"]
async fn the_queues_of_a_worker_that_ends_are_still_read_while_its_endpoint_is_held() {
    for panics in [false, true] {
        outlive_a_worker(Departure { mode: XdpMode::Native, panics, endpoint_held: true }).await;
    }
}

#[tokio::test]
#[ignore = "needs root"]
async fn the_kernel_socket_of_a_worker_that_ends_swallows_nothing() {
    for panics in [false, true] {
        outlive_a_worker(Departure { mode: XdpMode::Off, panics, endpoint_held: false }).await;
    }
}

#[tokio::test]
#[ignore = "needs root"]
async fn the_kernel_socket_of_a_worker_that_ends_swallows_nothing_while_its_endpoint_is_held() {
    for panics in [false, true] {
        outlive_a_worker(Departure { mode: XdpMode::Off, panics, endpoint_held: true }).await;
    }
}

#[derive(Clone, Copy, Debug)]
struct Departure {
    mode: XdpMode,
    panics: bool,
    /// A clone of the worker's endpoint outlives the worker.
    endpoint_held: bool,
}

/// Worker 0 of three ends during a download from one of the others.
async fn outlive_a_worker(departure: Departure) {
    let lab = Lab::with_queues(3);
    let leave = Arc::new(Notify::new());
    let (sender, started) = std::sync::mpsc::channel();
    let signal = leave.clone();
    let work = move |worker, endpoint: Endpoint| {
        sender.send((worker, endpoint.clone())).unwrap();
        let signal = signal.clone();
        async move {
            tokio::select! {
                () = serve(endpoint) => {}
                () = signal.notified(), if worker == 0 => assert!(!departure.panics, "on purpose"),
            }
        }
    };
    let start = || {
        lab.server.enter();
        let nic = open(&lab.server, eth0().workers(3).mode(departure.mode));
        let workers = Workers::bind(&nic, "[::]:4433".parse().unwrap()).unwrap();
        (workers.spawn(server_config(), work).unwrap(), nic)
    };
    let (mut threads, nic) = std::thread::scope(|scope| scope.spawn(start).join()).unwrap();
    let (leaver, stayers): (Vec<_>, Vec<_>) =
        started.iter().take(3).partition(|(worker, _)| *worker == 0);
    let _held = departure.endpoint_held.then_some(leaver);

    let (client, connection) = loop {
        let client = stock_client(&lab.client);
        let connection = connect(&client, V4).await;
        if stayers.iter().any(|(_, endpoint)| endpoint.stats().accepted_handshakes > 0) {
            break (client, connection);
        }
    };
    let len = (PORT_CHANGES + 2) * STEP;
    let mut download = Download::start(&connection, len).await;
    download.advance(STEP).await;
    leave.notify_one();
    assert_eq!(threads.remove(0).join().is_err(), departure.panics);

    for change in 0..PORT_CHANGES {
        let socket = lab.client.within(|| std::net::UdpSocket::bind("[::]:0")).unwrap();
        client.rebind(socket).unwrap();
        let step = timeout(STALL, download.advance(STEP)).await;
        assert!(step.is_ok(), "{departure:?}: the download hangs at port change {change}");
    }
    assert_eq!(download.finish().await, len);
    for nth in 0..24 {
        let visit = async { exchange(&connect(&stock_client(&lab.client), V4).await, 1000).await };
        assert!(timeout(STALL, visit).await.is_ok(), "{departure:?}: new client {nth} hangs");
    }

    if departure.mode == XdpMode::Off {
        assert_eq!(nic.stats().xdp_share(), 0.0);
    } else {
        // The ports above have reached every queue, and none has fallen back to the kernel.
        assert_eq!(nic.stats().rx_kernel_packets, 0, "{departure:?}");
        exchange_fast(&[&nic], &connection, STEP).await;
    }
    for (_, endpoint) in stayers {
        endpoint.close(0u32.into(), b"");
    }
}

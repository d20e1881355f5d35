//! Who may answer a packet with its connection's stateless reset.

use std::{
    net::SocketAddr,
    sync::mpsc,
    thread::{self, JoinHandle},
    time::Duration,
};

use qxdp_lab::{Host, wiretap::Wiretap};
use tokio::{sync::watch, time::timeout};

use crate::{
    library::{
        quic::{Connection, ConnectionError, EndpointConfig},
        xdp::{ConnectionIds, Workers, XdpMode},
    },
    support::{connect, eth0, exchange, patiently, serve, server_config, stock_client},
};

/// Workers that always have the same keys. Dropping them is a crash: they tell no client.
struct Server {
    /// Says which workers should end.
    ending: watch::Sender<Vec<usize>>,
    threads: Vec<JoinHandle<Vec<()>>>,
    /// Each worker that has a connection, whenever `ending` changes.
    busy: mpsc::Receiver<usize>,
}

impl Server {
    fn start(host: &Host, workers: usize, addresses: &[&str]) -> Self {
        Self::start_with(host, workers, addresses, |workers| workers)
    }

    fn start_with(
        host: &Host,
        workers: usize,
        addresses: &[&str],
        configure: fn(Workers) -> Workers,
    ) -> Self {
        let addresses: Vec<SocketAddr> =
            addresses.iter().map(|address| address.parse().unwrap()).collect();
        let (ending, ended) = watch::channel(Vec::new());
        let (report, busy) = mpsc::channel();
        let start = || {
            host.enter();
            let nic = eth0().mode(XdpMode::Off).workers(workers).open().unwrap();
            let ids = ConnectionIds::new(&[0, 0], [1; 16]).unwrap();
            let workers = Workers::bind(&nic, addresses[0]).unwrap();
            let workers =
                addresses[1..].iter().copied().try_fold(workers, Workers::address).unwrap();
            let workers = configure(workers.connection_ids(ids).reset_key([2; 64]));
            workers.spawn(server_config(), move |worker, endpoint| {
                let mut ended = ended.clone();
                let report = report.clone();
                async move {
                    tokio::spawn(serve(endpoint.clone()));
                    while ended.changed().await.is_ok() && !ended.borrow().contains(&worker) {
                        if endpoint.open_connections() > 0 {
                            _ = report.send(worker);
                        }
                    }
                }
            })
        };
        let threads = thread::scope(|scope| scope.spawn(start).join()).unwrap().unwrap();
        Self { ending, threads, busy }
    }

    fn end_the_worker_with_a_connection(&mut self) {
        self.ending.send_replace(Vec::new());
        let worker = self.busy.recv().unwrap();
        self.ending.send_replace(vec![worker]);
        self.threads.remove(worker).join().unwrap();
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.ending.send_replace((0..256).collect());
        for thread in self.threads.drain(..) {
            _ = thread.join();
        }
    }
}

/// A connection to port 4433 of `host`, of which a packet has been copied.
struct Tapped {
    connection: Connection,
    wiretap: Wiretap,
}

impl Tapped {
    async fn connect(host: &Host) -> Self {
        let wiretap = host.within(|| Wiretap::start("127.0.0.1:4433".parse().unwrap()));
        let connection = connect(&stock_client(host), wiretap.address()).await;
        exchange(&connection, 100_000).await;
        wiretap.cut();
        Self { connection, wiretap }
    }

    async fn assert_reset_by(&self, host: &Host, target: &str) {
        host.within(|| self.wiretap.replay(target.parse().unwrap()));
        assert_eq!(patiently(self.connection.closed()).await, ConnectionError::Reset);
    }

    /// Nothing shows that a client has ignored an answer, so this gives it time to react.
    async fn assert_not_reset_by(&self, host: &Host, target: &str) {
        host.within(|| self.wiretap.replay(target.parse().unwrap()));
        let closed = timeout(Duration::from_millis(300), self.connection.closed()).await;
        assert!(closed.is_err(), "{closed:?}");
    }
}

#[tokio::test]
#[ignore = "needs root"]
async fn only_a_restart_on_the_same_address_resets_a_connection() {
    for workers_after in [1, 3, 4] {
        let host = Host::new().unwrap();
        let server = Server::start(&host, 3, &["0.0.0.0:4433", "127.0.0.1:4434"]);
        let tapped = Tapped::connect(&host).await;
        tapped.assert_not_reset_by(&host, "127.0.0.1:4434").await;

        drop(server);
        let _server = Server::start(&host, workers_after, &["127.0.0.1:4434", "0.0.0.0:4433"]);
        tapped.assert_reset_by(&host, "127.0.0.1:4433").await;
    }
}

#[tokio::test]
#[ignore = "needs root"]
async fn another_server_with_the_same_keys_cannot_reset_a_connection() {
    let host = Host::new().unwrap();
    let other_host = Host::new().unwrap();
    let _server = Server::start(&host, 1, &["0.0.0.0:4433"]);
    let _twin = Server::start(&other_host, 1, &["0.0.0.0:4433"]);
    let _neighbour = Server::start(&host, 1, &["0.0.0.0:4434"]);
    let tapped = Tapped::connect(&host).await;
    tapped.assert_not_reset_by(&other_host, "127.0.0.1:4433").await;
    tapped.assert_not_reset_by(&host, "127.0.0.1:4434").await;
}

#[tokio::test]
#[ignore = "needs root"]
async fn a_worker_does_not_answer_for_another() {
    let host = Host::new().unwrap();
    let mut server = Server::start(&host, 2, &["0.0.0.0:4433"]);
    let tapped = Tapped::connect(&host).await;
    server.end_the_worker_with_a_connection();
    assert_eq!(host.within(|| tapped.wiretap.replay("127.0.0.1:4433".parse().unwrap())), 0);
}

#[tokio::test]
#[ignore = "needs root"]
async fn an_endpoint_config_keeps_an_earlier_reset_key() {
    let host = Host::new().unwrap();
    let start = || {
        Server::start_with(&host, 1, &["0.0.0.0:4433"], |workers| {
            workers.endpoint_config(EndpointConfig::default())
        })
    };
    let server = start();
    let tapped = Tapped::connect(&host).await;
    drop(server);
    let _server = start();
    tapped.assert_reset_by(&host, "127.0.0.1:4433").await;
}

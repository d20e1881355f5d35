//! Upgrades of one endpoint on a multi-threaded runtime. Each version has a runtime of its own in
//! the test's process, which the protocol allows.

use std::{
    io::ErrorKind,
    net::UdpSocket,
    path::Path,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    time::Duration,
};

use qxdp_lab::{Host, Lab};
use tokio::{
    runtime::{self, Runtime},
    sync::watch,
    task::{JoinHandle, JoinSet},
    time::sleep,
};

use super::worker_sockets::{DscpCounter, mark_as_expedited};
use crate::{
    library::{
        quic::Endpoint,
        xdp::{Generation, Handover, Interface, Phase, XdpMode},
    },
    support::{
        Download, MIB, V4, connect, eth0, exchange, exchange_fast, open, patiently, serve,
        server_config, stock_client,
    },
};

struct Version {
    nic: Interface,
    endpoint: Endpoint,
    generation: Generation,
    /// Ends when the version could exit.
    finished: JoinHandle<()>,
    runtime: Option<Runtime>,
}

impl Version {
    async fn start(
        host: &Host,
        path: &Path,
        mode: XdpMode,
        configure: impl FnOnce(&mut Handover) + Send + 'static,
    ) -> Self {
        let nic = open(host, eth0().mode(mode).standby(true));
        let runtime = runtime::Builder::new_multi_thread()
            .worker_threads(2)
            .enable_all()
            .on_thread_start({
                let host = host.clone();
                move || host.enter()
            })
            .build()
            .unwrap();
        let path = path.to_owned();
        let started = runtime.spawn(async move {
            let mut handover = Handover::connect_async(path).await.unwrap();
            configure(&mut handover);
            let endpoint =
                handover.endpoint(&nic, V4, Default::default(), server_config()).unwrap();
            let generation = handover.take_over_async().await.unwrap();
            tokio::spawn(serve(endpoint.clone()));
            let finished = tokio::spawn({
                let endpoint = endpoint.clone();
                let generation = generation.clone();
                async move { generation.until_finished(|| endpoint.wait_idle()).await }
            });
            Self { nic, endpoint, generation, finished, runtime: None }
        });
        let mut version = started.await.unwrap();
        version.runtime = Some(runtime);
        version
    }
}

impl Drop for Version {
    fn drop(&mut self) {
        self.runtime.take().unwrap().shutdown_background();
    }
}

/// Clients that each connect, make one exchange and close, again and again.
struct Newcomers {
    served: Arc<AtomicUsize>,
    finishing: watch::Sender<bool>,
    tasks: JoinSet<()>,
}

impl Newcomers {
    fn start(host: &Host) -> Self {
        let served = Arc::<AtomicUsize>::default();
        let finishing = watch::Sender::new(false);
        let mut tasks = JoinSet::new();
        for _ in 0..4 {
            let client = stock_client(host);
            let served = served.clone();
            let finishing = finishing.subscribe();
            tasks.spawn(async move {
                while !*finishing.borrow() {
                    exchange(&connect(&client, V4).await, 30_000).await;
                    served.fetch_add(1, SeqCst);
                }
                client.wait_idle().await;
            });
        }
        Self { served, finishing, tasks }
    }

    async fn assert_served(&mut self) {
        let before = self.served.load(SeqCst);
        while self.served.load(SeqCst) < before + 12 {
            assert!(self.tasks.try_join_next().is_none(), "a client has failed");
            sleep(Duration::from_millis(5)).await;
        }
    }

    async fn finish(self) {
        self.finishing.send_replace(true);
        self.tasks.join_all().await;
    }
}

async fn upgrade_under_load(mode: XdpMode) {
    let lab = Lab::with_queues(2);
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("socket");
    let mut newest = Version::start(&lab.server, &path, mode, |_| {}).await;
    let mut newcomers = Newcomers::start(&lab.client);
    let mut older = Vec::new();
    let mut downloads = Vec::new();
    for _ in 0..3 {
        let client = stock_client(&lab.client);
        let connection = connect(&client, V4).await;
        downloads.push((Download::start(&connection, 6 * MIB).await, connection, client));

        let next = Version::start(&lab.server, &path, mode, |_| {}).await;
        older.push(std::mem::replace(&mut newest, next));
        newcomers.assert_served().await;
        for (download, connection, client) in &mut downloads {
            client.rebind(lab.client.within(|| UdpSocket::bind("[::]:0")).unwrap()).unwrap();
            download.advance(MIB).await;
            exchange(connection, 100_000).await;
        }
        assert!(newest.endpoint.stats().accepted_handshakes > 0);
    }
    newcomers.finish().await;

    assert!(older.iter().all(|version| !version.finished.is_finished()));
    for (download, connection, client) in downloads {
        assert_eq!(download.finish().await, 6 * MIB);
        drop(connection);
        client.wait_idle().await;
    }
    for version in &mut older {
        patiently(&mut version.finished).await.unwrap();
        assert_eq!(version.generation.phase(), Phase::Retired);
    }
    let stats = newest.generation.stats();
    assert!(stats.forwarded > 0 && stats.failures == 0, "{stats:?}");

    let nics = if mode == XdpMode::Off { vec![] } else { vec![&newest.nic] };
    exchange_fast(&nics, &connect(&stock_client(&lab.client), V4).await, MIB).await;
    assert!(!newest.finished.is_finished());
    newest.generation.stop();
    patiently(&mut newest.finished).await.unwrap();
}

#[tokio::test]
#[ignore = "needs root"]
async fn connections_span_upgrades_under_load_on_af_xdp() {
    upgrade_under_load(XdpMode::Native).await;
}

#[tokio::test]
#[ignore = "needs root"]
async fn connections_span_upgrades_under_load_on_kernel_sockets() {
    upgrade_under_load(XdpMode::Off).await;
}

#[tokio::test]
#[ignore = "needs root"]
async fn each_version_has_its_socket_options_whether_it_adopts_or_binds() {
    for mode in [XdpMode::Native, XdpMode::Off] {
        let lab = Lab::routed();
        let counter = DscpCounter::on(lab.router());
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("socket");
        let activated = lab.server.within(|| UdpSocket::bind(V4)).unwrap();
        mark_as_expedited(&activated).unwrap();

        let mut versions = Vec::new();
        let mut connections = Vec::new();
        for adopts in [true, true, false, false, true] {
            let copy = adopts.then(|| activated.try_clone().unwrap());
            // The first two would fail if they bound anything.
            let may_bind = versions.len() >= 2;
            let configure = move |handover: &mut Handover| {
                handover.adopt(copy);
                handover.before_bind(move |socket| {
                    assert!(may_bind);
                    // Servers set this for their rolling restart, and it must not join the old group.
                    rustix::net::sockopt::set_socket_reuseport(socket, true)?;
                    mark_as_expedited(socket)
                });
            };
            let version = Version::start(&lab.server, &path, mode, configure).await;
            for _ in 0..4 {
                connections.push(connect(&stock_client(&lab.client), V4).await);
            }
            for connection in &connections {
                exchange(connection, 10_000).await;
            }
            assert_eq!(version.endpoint.stats().accepted_handshakes, 4);
            versions.push(version);
        }
        counter.assert_all_expedited();
    }
}

#[tokio::test]
async fn one_endpoint_refuses_an_interface_with_several_workers() {
    let folder = tempfile::tempdir().unwrap();
    let nic = Interface::builder("").mode(XdpMode::Off).workers(2).open().unwrap();
    let mut handover = Handover::connect_async(folder.path().join("socket")).await.unwrap();
    let address = "127.0.0.1:0".parse().unwrap();
    let error = handover.endpoint(&nic, address, Default::default(), server_config()).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidInput);
}

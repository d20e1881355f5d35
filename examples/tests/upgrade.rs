//! What a program around a handover sees: signals in the example, and counters in its registries.

use std::{
    collections::HashMap,
    fs,
    sync::{
        Arc, Mutex,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use metrics::{Counter, Gauge, Histogram, Key, KeyName, Metadata, SharedString, Unit};
use quinn::rustls::{RootCertStore, pki_types::PrivatePkcs8KeyDer};
use quinn_xdp::{Handover, Interface, XdpMode};
use qxdp_lab::{Lab, Process};
use tokio::time::{sleep, timeout};

const LONG: Duration = Duration::from_secs(60);

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs root"]
async fn sigterm_to_the_newest_stops_every_version_once_its_connections_have_ended() {
    let lab = Lab::pair();
    let folder = tempfile::tempdir().unwrap();
    let made = rcgen::generate_simple_self_signed(["localhost".into()]).unwrap();
    fs::write(folder.path().join("cert"), made.cert.pem()).unwrap();
    fs::write(folder.path().join("key"), made.signing_key.serialize_pem()).unwrap();
    let mut roots = RootCertStore::empty();
    roots.add(made.cert.der().clone()).unwrap();
    let config = quinn::ClientConfig::with_root_certificates(Arc::new(roots)).unwrap();
    let client = lab.client.within(|| quinn::Endpoint::client("[::]:0".parse().unwrap())).unwrap();
    let address = "192.0.2.1:4433".parse().unwrap();
    let connect = || client.connect_with(config.clone(), address, "localhost").unwrap();
    let echo = async |connection: &quinn::Connection| {
        let (mut send, mut recv) = connection.open_bi().await.unwrap();
        send.write_all(b"hello").await.unwrap();
        send.finish().unwrap();
        assert_eq!(recv.read_to_end(5).await.unwrap(), b"hello");
    };

    let mut servers = Vec::new();
    let mut connections = Vec::new();
    for _ in 0..2 {
        let mut command = lab.server.command(env!("CARGO_BIN_EXE_upgrade"));
        command.current_dir(&folder).args(["eth0", "[::]:4433", "cert", "key", "socket"]);
        let mut server = Process::spawn(&mut command);
        server.wait_for("native mode");
        servers.push(server);
        connections.push(connect().await.unwrap());
    }

    servers[1].signal("TERM");
    for server in &mut servers {
        server.wait_for("finishing 1 connections");
    }
    assert!(matches!(connect().await, Err(quinn::ConnectionError::ConnectionClosed(_))));
    for connection in connections {
        echo(&connection).await;
    }
    for server in servers {
        server.finish().success();
    }
}

#[tokio::test]
async fn both_registries_show_the_counters_and_neither_keeps_the_generation() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("socket");
    let made = rcgen::generate_simple_self_signed(["localhost".into()]).unwrap();
    let key = PrivatePkcs8KeyDer::from(made.signing_key.serialize_der());
    let config = quinn::ServerConfig::with_single_cert(vec![made.cert.into()], key.into()).unwrap();
    let start = async || {
        let nic = Interface::builder("").mode(XdpMode::Off).open().unwrap();
        let mut handover = Handover::connect_async(&path).await.unwrap();
        let address = "127.0.0.1:0".parse().unwrap();
        let endpoint = handover.endpoint(&nic, address, Default::default(), config.clone());
        (endpoint.unwrap(), handover.take_over_async().await.unwrap())
    };
    let _old = start().await;
    let (_endpoint, generation) = start().await;

    let mut registry = Default::default();
    generation.register_metrics(&mut registry);
    let recorder = Recorder::default();
    let export = || generation.export_metrics(Duration::ZERO);
    let exporter = tokio::spawn(metrics::with_local_recorder(&recorder, export));

    // A successor that gives up counts as a failure.
    drop(Handover::connect_async(&path).await.unwrap());
    let recorded = |name: &str| recorder.0.lock().unwrap()[name].load(Relaxed);
    let counted = async {
        while recorded("qxdp_handover_failures_total") == 0 {
            sleep(Duration::from_millis(10)).await;
        }
    };
    timeout(LONG, counted).await.unwrap();
    assert_eq!(f64::from_bits(recorded("qxdp_handover_older_processes")), 1.0);
    let scrape = || {
        let mut page = String::new();
        prometheus_client::encoding::text::encode(&mut page, &registry).unwrap();
        page
    };
    for line in ["generation 1", "older_processes 1", "dropped_total 0", "failures_total 1"] {
        assert!(scrape().contains(&format!("\nqxdp_handover_{line}\n")), "{}", scrape());
    }

    drop(generation);
    assert_eq!(scrape(), "# EOF\n");
    timeout(LONG, exporter).await.unwrap().unwrap();
}

/// Keeps each series by its name.
#[derive(Default)]
struct Recorder(Mutex<HashMap<String, Arc<AtomicU64>>>);

impl Recorder {
    fn series(&self, key: &Key) -> Arc<AtomicU64> {
        self.0.lock().unwrap().entry(key.name().into()).or_default().clone()
    }
}

impl metrics::Recorder for Recorder {
    fn describe_counter(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
    fn describe_gauge(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
    fn describe_histogram(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}

    fn register_counter(&self, key: &Key, _: &Metadata<'_>) -> Counter {
        Counter::from_arc(self.series(key))
    }

    fn register_gauge(&self, key: &Key, _: &Metadata<'_>) -> Gauge {
        Gauge::from_arc(self.series(key))
    }

    fn register_histogram(&self, _: &Key, _: &Metadata<'_>) -> Histogram {
        Histogram::noop()
    }
}

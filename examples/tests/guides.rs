//! Runs each snippet of the guides. One that no test calls is dead code, which fails the lints.

use std::{
    collections::HashMap,
    net::{SocketAddr, UdpSocket},
    sync::{
        Arc, LazyLock, Mutex,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use metrics::{Counter, Gauge, Histogram, Key, KeyName, Metadata, SharedString, Unit};
use quinn::{Connection, Endpoint, rustls::pki_types::PrivatePkcs8KeyDer};
use quinn_xdp::{Datapath, Interface, Wait, XdpRuntime};
use qxdp_lab::{Lab, SERVER_V4, eventually};
use socket2::{Domain, Socket, Type};
use tokio::time::{sleep, timeout};

include!(concat!(env!("OUT_DIR"), "/snippets.rs"));

const LONG: Duration = Duration::from_secs(60);

static IDENTITY: LazyLock<rcgen::CertifiedKey<rcgen::KeyPair>> =
    LazyLock::new(|| rcgen::generate_simple_self_signed(["localhost".into()]).unwrap());

#[tokio::test]
#[ignore = "needs root"]
async fn each_port_that_listen_opens_takes_af_xdp() {
    let lab = Lab::pair();
    for port in [4433, 4434] {
        let address = SocketAddr::new(SERVER_V4, port);
        serve(&lab.server.within(|| listen(config(), address)).unwrap());
        echo(&connect(&lab, port).await).await;
    }
    assert_eq!(lab.server.kernel_udp_datagrams().0, 0);
}

#[tokio::test]
#[ignore = "needs root"]
async fn a_reuse_port_group_divides_its_clients_on_af_xdp() {
    let (lab, nic) = attached();
    let endpoints = [(); 2].map(|()| {
        let socket = lab.server.within(|| Socket::new(Domain::IPV4, Type::DGRAM, None)).unwrap();
        socket.set_reuse_port(true).unwrap();
        socket.bind(&SocketAddr::new(SERVER_V4, 4433).into()).unwrap();
        endpoint_on(socket.into(), config(), &nic).unwrap()
    });
    for endpoint in &endpoints {
        serve(endpoint);
    }
    for _ in 0..32 {
        echo(&connect(&lab, 4433).await).await;
    }
    assert!(endpoints.iter().all(|endpoint| endpoint.stats().accepted_handshakes > 0));
    // The kernel picks the endpoint for each connection ID, so a connection's first packets go there.
    let stats = nic.stats();
    assert!(stats.rx_xdp_bytes > 32 * 50_000 && stats.tx_xdp_packets > 0, "{stats:?}");
}

#[tokio::test]
#[ignore = "needs root"]
async fn a_librarys_endpoint_moves_to_af_xdp_with_its_connections() {
    let (lab, nic) = attached();
    let (endpoint, copy) = serve_on(&lab, Arc::new(quinn::TokioRuntime));
    let connection = connect(&lab, 4433).await;
    echo(&connection).await;
    assert_eq!(nic.stats().rx_xdp_packets, 0);

    move_to_af_xdp(&endpoint, copy, &nic).unwrap();
    echo(&connection).await;
    let through_kernel = lab.server.kernel_udp_datagrams().0;
    echo(&connection).await;
    echo(&connect(&lab, 4433).await).await;
    assert_eq!(lab.server.kernel_udp_datagrams().0, through_kernel);
}

#[tokio::test]
#[ignore = "needs root"]
async fn the_nic_is_given_back_while_the_endpoint_serves_on() {
    let (lab, nic) = attached();
    let runtime = Arc::new(XdpRuntime::new(&nic));
    let (endpoint, copy) = serve_on(&lab, runtime.clone());
    let connection = connect(&lab, 4433).await;
    echo(&connection).await;
    assert_eq!(lab.server.kernel_udp_datagrams().0, 0);

    drop(nic);
    give_back(&endpoint, copy, &runtime).unwrap();
    let detached = async {
        while lab.server.xdp_program("eth0").is_some() {
            echo(&connection).await;
        }
    };
    timeout(LONG, detached).await.expect("the program is still attached");
    echo(&connection).await;
}

#[tokio::test]
#[ignore = "needs root"]
async fn dscp_stays_on_our_packets_and_not_on_those_of_quinns_socket() {
    let (lab, nic) = attached();
    lab.client.run(
        "nft 'add table ip seen; add counter ip seen marked; add counter ip seen unmarked; \
         add chain ip seen input { type filter hook input priority 0; }; \
         add rule ip seen input udp sport 4433 ip dscp ef counter name marked; \
         add rule ip seen input udp sport 4433 ip dscp != ef counter name unmarked'",
    );
    let take_count = |name: &str| -> u64 {
        let counter = lab.client.run(&format!("nft reset counter ip seen {name}"));
        let mut words = counter.split_whitespace().skip_while(|&word| word != "packets");
        words.nth(1).unwrap().parse().unwrap()
    };
    let socket = lab.server.within(|| expedited(SocketAddr::new(SERVER_V4, 4433))).unwrap();
    let copy = socket.try_clone().unwrap();
    let runtime = Arc::new(XdpRuntime::new(&nic));
    let endpoint = Endpoint::new(Default::default(), Some(config()), socket, runtime.clone());
    let endpoint = endpoint.unwrap();
    serve(&endpoint);
    let connection = connect(&lab, 4433).await;
    // The first packets go through the kernel, and later ones take the rings.
    while nic.stats().tx_xdp_packets == 0 {
        echo(&connection).await;
    }
    assert!(take_count("marked") > 0 && take_count("unmarked") == 0);

    give_back(&endpoint, copy, &runtime).unwrap();
    echo(&connection).await;
    assert!(take_count("unmarked") > 0);
}

#[tokio::test]
#[ignore = "needs root"]
async fn noq_accepts_a_client_through_af_xdp() {
    let (lab, nic) = attached();
    let config =
        noq::ServerConfig::with_single_cert(vec![IDENTITY.cert.der().clone()], key().into());
    let endpoint = lab.server.within(|| listen_with_noq(config.unwrap(), &nic)).unwrap();
    let accept = async { endpoint.accept().await.unwrap().await.unwrap() };
    tokio::join!(accept, connect(&lab, 4433));
    assert!(nic.stats().rx_xdp_packets > 0 && lab.server.kernel_udp_datagrams().0 == 0);
}

#[tokio::test]
#[ignore = "needs root"]
async fn options_from_text_open_while_the_runtime_goes_on() {
    let lab = Lab::pair();
    lab.server.enter();
    let mut opening = std::pin::pin!(open_from_text(TEXT));
    let first =
        opening.as_mut().poll(&mut std::task::Context::from_waker(std::task::Waker::noop()));
    assert!(first.is_pending(), "opening blocked its caller");
    let nic = opening.await.unwrap();
    assert_eq!((nic.datapath(), nic.wait()), (Datapath::Native, Wait::Block));
    assert!(lab.server.xdp_program("eth0").is_some());
}

#[tokio::test]
#[ignore = "needs root"]
async fn rules_from_a_file_drop_packets_and_both_registries_show_it() {
    let lab = Lab::pair();
    let mut registry = Default::default();
    let recorder = Recorder::default();
    let nic = lab.server.within(|| open_from_file(TOML)).unwrap();
    add_to_registry(&nic, &mut registry);
    metrics::with_local_recorder(&recorder, || add_to_recorder(&nic));
    let socket = lab.server.within(|| nic.bind(SocketAddr::new(SERVER_V4, 7000))).unwrap();
    lab.client.configure("eth0", &["198.51.100.1/32"]).unwrap();
    let denied = lab.client.within(|| UdpSocket::bind("198.51.100.1:0")).unwrap();
    lab.server.run("ip route add 198.51.100.0/24 dev eth0");
    for _ in 0..3 {
        denied.send_to(b"x", (SERVER_V4, 7000)).unwrap();
    }

    let allowed = lab.client.within(|| UdpSocket::bind("192.0.2.2:0")).unwrap();
    allowed.send_to(b"x", (SERVER_V4, 7000)).unwrap();
    timeout(LONG, socket.recv(&mut [0])).await.unwrap().unwrap();

    let recorded = |name: &str| recorder.0.lock().unwrap()[&format!("{name} eth0")].load(Relaxed);
    let counted = async {
        while recorded("qxdp_rx_dropped_denied_total") < 3
            || recorded("qxdp_worker_rx_xdp_packets_total") < 1
            || recorded("qxdp_queue_rx_frames_total") < 1
        {
            sleep(Duration::from_millis(20)).await;
        }
    };
    timeout(LONG, counted).await.unwrap();
    assert_eq!(f64::from_bits(recorded("qxdp_queues")), 1.0);
    let scrape = || {
        let mut page = String::new();
        prometheus_client::encoding::text::encode(&mut page, &registry).unwrap();
        page
    };
    assert!(
        scrape().contains("\nqxdp_rx_dropped_denied_total 3\n")
            && scrape().contains("\nqxdp_queues 1\n")
    );
    for series in [
        r#"qxdp_worker_rx_xdp_packets_total{worker="0"} 1"#,
        r#"qxdp_queue_rx_frames_total{device="eth0",queue="0",worker="0"} 1"#,
    ] {
        assert!(scrape().lines().any(|line| line == series), "{series} in {}", scrape());
    }
    assert_eq!(lab.server.kernel_udp_datagrams().0, 0);

    drop((socket, nic));
    assert_eq!(scrape(), "# EOF\n");
    eventually("the program is detached", || lab.server.xdp_program("eth0").is_none());
}

#[tokio::test]
#[ignore = "needs root"]
async fn an_option_is_set_through_the_socket() {
    let (lab, nic) = attached();
    let socket = lab.server.within(|| quinn_xdp::XdpSocket::bind(&nic, (SERVER_V4, 4433).into()));
    let socket = socket.unwrap();
    mark_as_expedited(&socket).unwrap();
    assert_eq!(socket2::SockRef::from(&socket).tos_v4().unwrap(), 0xb8);
    assert_eq!(socket.kernel_reason(), None);
    socket2::SockRef::from(&socket).set_priority(3).unwrap();
    assert!(socket.kernel_reason().unwrap().contains("SO_PRIORITY"));
}

fn attached() -> (Lab, Interface) {
    let lab = Lab::pair();
    let nic = lab.server.within(|| Interface::open("eth0")).unwrap();
    (lab, nic)
}

fn key() -> PrivatePkcs8KeyDer<'static> {
    IDENTITY.signing_key.serialize_der().into()
}

fn config() -> quinn::ServerConfig {
    quinn::ServerConfig::with_single_cert(vec![IDENTITY.cert.der().clone()], key().into()).unwrap()
}

/// An endpoint on port 4433, and a copy of its socket.
fn serve_on(lab: &Lab, runtime: Arc<dyn quinn::Runtime>) -> (Endpoint, UdpSocket) {
    let socket = lab.server.within(|| UdpSocket::bind("[::]:4433")).unwrap();
    let copy = socket.try_clone().unwrap();
    let endpoint = Endpoint::new(Default::default(), Some(config()), socket, runtime).unwrap();
    serve(&endpoint);
    (endpoint, copy)
}

fn serve(endpoint: &Endpoint) {
    async fn answer(incoming: quinn::Incoming) -> anyhow::Result<()> {
        let connection = incoming.await?;
        loop {
            let (mut send, mut recv) = connection.accept_bi().await?;
            tokio::io::copy(&mut recv, &mut send).await?;
        }
    }
    let endpoint = endpoint.clone();
    tokio::spawn(async move {
        while let Some(incoming) = endpoint.accept().await {
            tokio::spawn(answer(incoming));
        }
    });
}

async fn connect(lab: &Lab, port: u16) -> Connection {
    let mut roots = quinn::rustls::RootCertStore::empty();
    roots.add(IDENTITY.cert.der().clone()).unwrap();
    let config = quinn::ClientConfig::with_root_certificates(Arc::new(roots)).unwrap();
    let endpoint = lab.client.within(|| Endpoint::client("0.0.0.0:0".parse().unwrap())).unwrap();
    endpoint.connect_with(config, (SERVER_V4, port).into(), "localhost").unwrap().await.unwrap()
}

async fn echo(connection: &Connection) {
    let (mut send, mut recv) = connection.open_bi().await.unwrap();
    let sent = qxdp_lab::random_bytes(100_000, 1);
    send.write_all(&sent).await.unwrap();
    send.finish().unwrap();
    assert!(recv.read_to_end(1 << 20).await.unwrap() == sent);
}

/// Keeps each series by its name and its label's value.
#[derive(Default)]
struct Recorder(Mutex<HashMap<String, Arc<AtomicU64>>>);

impl Recorder {
    fn series(&self, key: &Key) -> Arc<AtomicU64> {
        let name = format!("{} {}", key.name(), key.labels().next().unwrap().value());
        self.0.lock().unwrap().entry(name).or_default().clone()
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

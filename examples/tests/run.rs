//! Runs each example against a peer in another namespace.

use std::{fs, net::UdpSocket, sync::Arc, time::Duration};

use quinn::rustls::RootCertStore;
use qxdp_lab::{Lab, Process, random_bytes};

#[test]
#[ignore = "needs root"]
fn udp_echo_answers_through_af_xdp() {
    let lab = Lab::pair();
    let mut echo = Process::spawn(
        lab.server.command(env!("CARGO_BIN_EXE_udp_echo")).args(["eth0", "[::]:7000"]),
    );
    echo.wait_for("native mode");
    let socket = lab.client.within(|| UdpSocket::bind("0.0.0.0:0")).unwrap();
    socket.set_read_timeout(Some(Duration::from_secs(30))).unwrap();
    for serial in 0..100 {
        let mut reply = [0; 8];
        socket.send_to(&[serial; 5], "192.0.2.1:7000").unwrap();
        assert_eq!(socket.recv(&mut reply).unwrap(), 5);
        assert_eq!(reply[..5], [serial; 5]);
    }
    assert_eq!(lab.server.kernel_udp_datagrams().0, 0);
}

#[tokio::test]
#[ignore = "needs root"]
async fn quic_echo_answers_a_stock_client() {
    let lab = Lab::pair();
    let folder = tempfile::tempdir().unwrap();
    let certificate = folder.path().join("cert.der");
    let mut command = lab.server.command(env!("CARGO_BIN_EXE_quic_echo"));
    let mut echo = Process::spawn(command.args(["eth0", "[::]:4433"]).arg(&certificate));
    echo.wait_for("native mode");

    let mut roots = RootCertStore::empty();
    roots.add(fs::read(certificate).unwrap().into()).unwrap();
    let config = quinn::ClientConfig::with_root_certificates(Arc::new(roots)).unwrap();
    let endpoint =
        lab.client.within(|| quinn::Endpoint::client("[::]:0".parse().unwrap())).unwrap();
    let connecting =
        endpoint.connect_with(config, "[2001:db8::1]:4433".parse().unwrap(), "localhost");
    let (mut send, mut recv) = connecting.unwrap().await.unwrap().open_bi().await.unwrap();
    let sent = random_bytes(500_000, 1);
    send.write_all(&sent).await.unwrap();
    send.finish().unwrap();
    assert!(recv.read_to_end(1 << 20).await.unwrap() == sent);
    assert_eq!(lab.server.kernel_udp_datagrams().0, 0);
}

#[test]
#[ignore = "needs root"]
fn h3_client_downloads_from_h3_server() {
    let lab = Lab::pair();
    let folder = tempfile::tempdir().unwrap();
    let made = rcgen::generate_simple_self_signed(["192.0.2.1".into()]).unwrap();
    let contents = random_bytes(20 << 20, 2);
    let path = |name| folder.path().join(name);
    fs::write(path("cert"), made.cert.pem()).unwrap();
    fs::write(path("key"), made.signing_key.serialize_pem()).unwrap();
    fs::write(path("file"), &contents).unwrap();

    let mut command = lab.server.command(env!("CARGO_BIN_EXE_h3_server"));
    let mut server = Process::spawn(command.current_dir(&folder).args([
        "eth0",
        "[::]:4433",
        ".",
        "cert",
        "key",
    ]));
    server.wait_for("native mode");
    let mut command = lab.client.command(env!("CARGO_BIN_EXE_h3_client"));
    let client = Process::run(command.current_dir(&folder).args([
        "eth0",
        "https://192.0.2.1:4433/file",
        "cert",
        "copy",
    ]));
    let share: u32 = client.success().stdout.split('%').next().unwrap().parse().unwrap();
    assert!(share >= 90, "{share}% of packets took AF_XDP");
    // The share includes each flow's first transmits, but receiving needs no warm-up.
    assert_eq!([&lab.server, &lab.client].map(|host| host.kernel_udp_datagrams().0), [0; 2]);
    assert!(fs::read(path("copy")).unwrap() == contents);
}

#[tokio::test]
#[ignore = "needs root"]
async fn upgrade_keeps_a_connection_that_migrates_and_then_exits() {
    let lab = Lab::pair();
    let folder = tempfile::tempdir().unwrap();
    let made = rcgen::generate_simple_self_signed(["localhost".into()]).unwrap();
    fs::write(folder.path().join("cert"), made.cert.pem()).unwrap();
    fs::write(folder.path().join("key"), made.signing_key.serialize_pem()).unwrap();
    let start = || {
        let mut command = lab.server.command(env!("CARGO_BIN_EXE_upgrade"));
        let mut server = Process::spawn(command.current_dir(&folder).args([
            "eth0",
            "[::]:4433",
            "cert",
            "key",
            "socket",
        ]));
        server.wait_for("native mode");
        server
    };
    let mut roots = RootCertStore::empty();
    roots.add(made.cert.der().clone()).unwrap();
    let mut endpoint =
        lab.client.within(|| quinn::Endpoint::client("[::]:0".parse().unwrap())).unwrap();
    endpoint.set_default_client_config(
        quinn::ClientConfig::with_root_certificates(Arc::new(roots)).unwrap(),
    );
    let connect = || endpoint.connect("192.0.2.1:4433".parse().unwrap(), "localhost").unwrap();
    let echo = async |connection: &quinn::Connection| {
        let (mut send, mut recv) = connection.open_bi().await.unwrap();
        let sent = random_bytes(200_000, 3);
        send.write_all(&sent).await.unwrap();
        send.finish().unwrap();
        assert!(recv.read_to_end(1 << 20).await.unwrap() == sent);
    };

    let mut old = start();
    let first = connect().await.unwrap();
    echo(&first).await;
    let _new = start();
    let received = lab.server.kernel_udp_datagrams().0;
    endpoint.rebind(lab.client.within(|| UdpSocket::bind("[::]:0")).unwrap()).unwrap();
    let second = connect().await.unwrap();
    tokio::join!(echo(&first), echo(&second));
    assert!(old.is_running());
    first.close(0u32.into(), b"");
    tokio::task::spawn_blocking(|| old.finish().success()).await.unwrap();
    echo(&second).await;
    // Of 500 datagrams, only one that waited since the handover could have taken the kernel.
    assert!(lab.server.kernel_udp_datagrams().0 < received + 10);
}

#[tokio::test]
#[ignore = "needs root"]
async fn tcp_and_quic_share_an_interface_and_a_port_number() {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    let lab = Lab::pair();
    let address = "192.0.2.1:443".parse().unwrap();
    let made = rcgen::generate_simple_self_signed(["localhost".into()]).unwrap();
    let key = quinn::rustls::pki_types::PrivatePkcs8KeyDer::from(made.signing_key.serialize_der());
    let config = quinn::ServerConfig::with_single_cert(vec![made.cert.der().clone()], key.into());
    let nic = lab.server.within(|| quinn_xdp::Interface::open("eth0")).unwrap();
    let quic = lab.server.within(|| quinn_xdp::server(&nic, config.unwrap(), address)).unwrap();
    let tcp = lab.server.within(|| qxdp_tcp::TcpListener::bind(&nic, address)).unwrap();

    // What comes over QUIC leaves over TCP.
    let relay = async {
        let connection = quic.accept().await.unwrap().await.unwrap();
        let mut from = connection.accept_uni().await.unwrap();
        let mut to = tcp.accept().await?.0;
        tokio::io::copy(&mut from, &mut to).await?;
        to.shutdown().await
    };
    let mut roots = RootCertStore::empty();
    roots.add(made.cert.der().clone()).unwrap();
    let config = quinn::ClientConfig::with_root_certificates(Arc::new(roots)).unwrap();
    let sent = random_bytes(8 << 20, 1);
    let mut received = Vec::new();
    lab.client.enter();
    let endpoint = quinn::Endpoint::client("0.0.0.0:0".parse().unwrap()).unwrap();
    let send = async {
        let connection = endpoint.connect_with(config, address, "localhost").unwrap().await?;
        let mut stream = connection.open_uni().await?;
        stream.write_all(&sent).await?;
        stream.finish()?;
        Ok(connection)
    };
    let receive =
        async { tokio::net::TcpStream::connect(address).await?.read_to_end(&mut received).await };
    tokio::try_join!(relay, send, receive).unwrap();
    assert!(received == sent && nic.stats().xdp_share() > 0.9, "{:?}", nic.stats());
    assert_eq!(
        [lab.server.kernel_udp_datagrams().0, lab.server.kernel_counter("TcpInSegs")],
        [0; 2]
    );
}

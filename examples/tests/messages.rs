//! Runs the examples `fan_out` and `ingest` against many of quinn's own clients.

use std::{collections::HashMap, fs, sync::Arc};

use quinn::{
    ClientConfig, Connection, ConnectionError, Endpoint, ReadError, RecvStream, TransportConfig,
    rustls::RootCertStore,
};
use qxdp_lab::{Lab, Process, SERVER_V4, eventually, random_bytes};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

/// What a client lets the server send before it reads.
const CLIENT_WINDOW_BYTES: u32 = 64 << 10;

#[tokio::test]
#[ignore = "needs root"]
async fn fan_out_reaches_every_subscriber_and_drops_one_that_stalls() {
    const SUBSCRIBERS: u64 = 10;
    const ROUNDS: u64 = 200;
    const MESSAGES_PER_ROUND: u64 = 10;
    let example = Example::start(env!("CARGO_BIN_EXE_fan_out"));
    let mut subscribers = Vec::new();
    for _ in 0..SUBSCRIBERS {
        subscribers.push(subscribe(&example).await);
    }
    let mut stalled = subscribe(&example).await;
    let mut publisher = example.connect().await.open_uni().await.unwrap();

    let sent_before = example.lab.server.kernel_udp_datagrams().1;
    for round in 0..ROUNDS {
        let mut messages = Vec::new();
        for serial in 0..MESSAGES_PER_ROUND {
            messages.extend(200u16.to_be_bytes());
            messages.extend(random_bytes(200, round * MESSAGES_PER_ROUND + serial));
        }
        publisher.write_all(&messages).await.unwrap();
        for subscriber in &mut subscribers {
            let mut received = vec![0; messages.len()];
            subscriber.read_exact(&mut received).await.unwrap();
            assert!(received == messages, "round {round}");
        }
    }
    example.assert_took_af_xdp(sent_before, ROUNDS * SUBSCRIBERS);

    // The relay has not kept what the stalled subscriber missed.
    let mut received_bytes = 0;
    let error = loop {
        match stalled.read_chunk(usize::MAX, true).await {
            Ok(chunk) => received_bytes += chunk.expect("the stream has ended").bytes.len(),
            Err(error) => break error,
        }
    };
    let ReadError::ConnectionLost(ConnectionError::ApplicationClosed(close)) = error else {
        panic!("{error}");
    };
    assert_eq!(close.reason, "too slow");
    assert!(received_bytes <= CLIENT_WINDOW_BYTES as usize + 202, "{received_bytes}");
}

#[tokio::test]
#[ignore = "needs root"]
async fn ingest_takes_every_message_of_every_connection_in_order() {
    const CONNECTIONS: u64 = 50;
    const ROUNDS: u64 = 20;
    let example = Example::start(env!("CARGO_BIN_EXE_ingest"));
    let mut connections = Vec::new();
    for _ in 0..CONNECTIONS {
        connections.push(example.connect().await);
    }

    let sent_before = example.lab.server.kernel_udp_datagrams().1;
    for round in 0..ROUNDS {
        for connection in &connections {
            let (mut stream, mut receipt) = connection.open_bi().await.unwrap();
            for serial in [2 * round, 2 * round + 1] {
                let message = serial.to_string();
                stream.write_u8(message.len() as u8).await.unwrap();
                stream.write_all(message.as_bytes()).await.unwrap();
            }
            stream.finish().unwrap();
            assert_eq!(receipt.read_u64().await.unwrap(), 2);
        }
    }
    example.assert_took_af_xdp(sent_before, ROUNDS * CONNECTIONS);

    let total = (2 * ROUNDS * CONNECTIONS) as usize;
    eventually("all is printed", || example.process.output().matches("192.0.2.2").count() == total);
    let output = example.process.output();
    let mut by_client: HashMap<_, Vec<u64>> = HashMap::new();
    for line in output.lines().filter(|line| line.starts_with("192.0.2.2")) {
        let (client, message) = line.split_once(' ').unwrap();
        by_client.entry(client).or_default().push(message.parse().unwrap());
    }
    assert_eq!(by_client.len() as u64, CONNECTIONS);
    assert!(by_client.into_values().all(|messages| messages.into_iter().eq(0..2 * ROUNDS)));
}

struct Example {
    process: Process,
    config: ClientConfig,
    lab: Lab,
}

impl Example {
    fn start(program: &str) -> Self {
        let lab = Lab::pair();
        let folder = tempfile::tempdir().unwrap();
        let certificate = folder.path().join("cert.der");
        let mut command = lab.server.command(program);
        command.args(["eth0 mode=native", "0.0.0.0:4433"]).arg(&certificate);
        let mut process = Process::spawn(&mut command);
        process.wait_for("native mode");

        let mut roots = RootCertStore::empty();
        roots.add(fs::read(certificate).unwrap().into()).unwrap();
        let mut config = ClientConfig::with_root_certificates(Arc::new(roots)).unwrap();
        let mut transport = TransportConfig::default();
        transport.stream_receive_window(CLIENT_WINDOW_BYTES.into());
        transport.keep_alive_interval(Some(std::time::Duration::from_secs(5)));
        config.transport_config(Arc::new(transport));
        Self { process, config, lab }
    }

    /// Connects from a socket of its own.
    async fn connect(&self) -> Connection {
        let endpoint = self.lab.client.within(|| Endpoint::client(([0; 4], 0).into())).unwrap();
        let server = (SERVER_V4, 4433).into();
        endpoint.connect_with(self.config.clone(), server, "localhost").unwrap().await.unwrap()
    }

    /// The server has had to send at least `packets` since the kernel's count was `sent_before`.
    /// A few go through the kernel whenever a flow's route is looked up.
    fn assert_took_af_xdp(&self, sent_before: u64, packets: u64) {
        let (received, sent) = self.lab.server.kernel_udp_datagrams();
        assert_eq!(received, 0);
        assert!(sent - sent_before < packets / 4, "the kernel sent {}", sent - sent_before);
    }
}

async fn subscribe(example: &Example) -> RecvStream {
    let (mut request, mut stream) = example.connect().await.open_bi().await.unwrap();
    request.finish().unwrap();
    assert_eq!(stream.read_u16().await.unwrap(), 0);
    stream
}

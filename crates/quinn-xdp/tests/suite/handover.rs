//! One server takes over from another. Both are in the test's process, which the protocol allows.

use std::{net::UdpSocket, path::Path, sync::mpsc, thread};

use qxdp_lab::{Host, Lab, eventually};

use crate::{
    library::{
        quic::Endpoint,
        xdp::{Datapath, Generation, Handover, Interface, Phase, XdpMode},
    },
    support::{
        Download, MIB, V4, client_config, connect, eth0, exchange, exchange_fast, open, serve,
        server_config, stock_client,
    },
};

struct Server {
    generation: Generation,
    endpoints: Vec<Endpoint>,
    nic: Interface,
}

impl Server {
    fn take_over(host: &Host, path: &Path, workers: usize) -> Self {
        let nic = open(host, eth0().workers(workers).standby(true));
        let (sender, started) = mpsc::channel();
        let work = move |_, endpoint: Endpoint| {
            sender.send(endpoint.clone()).unwrap();
            serve(endpoint)
        };
        let start = || {
            host.enter();
            let mut handover = Handover::connect(path).unwrap();
            handover.workers(&nic, &[V4]).unwrap().spawn(server_config(), work).unwrap();
            handover.take_over().unwrap()
        };
        let generation = thread::scope(|scope| scope.spawn(start).join()).unwrap();
        Self { generation, endpoints: started.iter().take(workers).collect(), nic }
    }

    fn handshakes(&self) -> u64 {
        self.endpoints.iter().map(|endpoint| endpoint.stats().accepted_handshakes).sum()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        for endpoint in &self.endpoints {
            endpoint.close(0u32.into(), b"");
        }
    }
}

#[tokio::test]
#[ignore = "needs root"]
async fn a_successor_takes_the_queues_and_passes_on_a_download_that_migrates() {
    let lab = Lab::with_queues(2);
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("socket");
    let old = Server::take_over(&lab.server, &path, 2);
    let client = stock_client(&lab.client);
    let first = connect(&client, V4).await;
    exchange_fast(&[&old.nic], &first, MIB).await;
    let mut download = Download::start(&first, 8 * MIB).await;
    download.advance(MIB).await;

    let new = Server::take_over(&lab.server, &path, 1);
    eventually("the old server retires", || old.generation.phase() == Phase::Retired);
    assert_eq!(new.generation.phase(), Phase::Serving);
    assert_eq!([old.nic.datapath(), new.nic.datapath()], [Datapath::Kernel, Datapath::Native]);

    download.advance(3 * MIB).await;
    client.rebind(lab.client.within(|| UdpSocket::bind("[::]:0")).unwrap()).unwrap();
    assert_eq!(download.finish().await, 8 * MIB);
    let stats = new.generation.stats();
    assert!(stats.forwarded > 0 && stats.dropped == 0 && stats.older_processes == 1, "{stats:?}");

    exchange_fast(&[&new.nic], &connect(&stock_client(&lab.client), V4).await, MIB).await;
    assert_eq!([old.handshakes(), new.handshakes()], [1, 1]);

    new.generation.stop();
    eventually("the old server stops too", || old.generation.phase() == Phase::Stopping);
}

#[tokio::test]
async fn a_successor_with_more_workers_gets_no_traffic_before_it_takes_over() {
    let folder = tempfile::tempdir().unwrap();
    let prepare = |workers| {
        let nic = Interface::builder("").mode(XdpMode::Off).workers(workers).open().unwrap();
        let mut handover = Handover::connect(folder.path().join("socket")).unwrap();
        let workers = handover.workers(&nic, &["127.0.0.1:0".parse().unwrap()]).unwrap();
        let address = workers.local_addrs()[0];
        for endpoint in workers.endpoints(server_config()).unwrap() {
            tokio::spawn(serve(endpoint));
        }
        (handover, address)
    };
    let (first, address) = prepare(1);
    let _generation = first.take_over().unwrap();
    let (_stalled, same_address) = prepare(4);
    assert_eq!(address, same_address);
    for _ in 0..16 {
        let mut client = Endpoint::client("127.0.0.1:0".parse().unwrap()).unwrap();
        client.set_default_client_config(client_config());
        exchange(&connect(&client, address).await, 1000).await;
    }
}

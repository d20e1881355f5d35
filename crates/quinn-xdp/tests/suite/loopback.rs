//! Endpoints on kernel sockets. These need no root, and pass in a build without AF_XDP too.

use std::{net::UdpSocket, sync::mpsc, time::Duration};

use tokio::time::sleep;

use crate::{
    library::{
        quic::Endpoint,
        xdp::{self, Datapath, Interface, Rules, Workers, XdpMode},
    },
    support::{Download, MIB, client_config, connect, exchange, patiently, serve, server_config},
};

#[tokio::test]
async fn fallback_works_over_loopback_with_or_without_rules() {
    for filtered in [false, true] {
        let builder = Interface::builder("no such nic").fallback(true);
        let nic = if filtered { builder.rules(Rules::new()) } else { builder }.open().unwrap();
        assert_eq!(nic.datapath(), Datapath::Kernel);
        let server = xdp::server(&nic, server_config(), "127.0.0.1:0".parse().unwrap()).unwrap();
        let mut client = xdp::client(&nic, "127.0.0.1:0".parse().unwrap()).unwrap();
        client.set_default_client_config(client_config());
        tokio::spawn(serve(server.clone()));
        exchange(&connect(&client, server.local_addr().unwrap()).await, MIB).await;
        nic.set_rules(Rules::new()).unwrap();
        assert!(nic.stats().rx_kernel_packets > 1400);
    }
}

#[tokio::test]
async fn rules_that_are_set_after_binding_filter_a_fallback_socket() {
    let nic = Interface::builder("no such nic").fallback(true).open().unwrap();
    let server = xdp::server(&nic, server_config(), "127.0.0.1:0".parse().unwrap()).unwrap();
    let address = server.local_addr().unwrap();
    tokio::spawn(serve(server.clone()));
    let [allowed, denied] = ["127.0.0.1:0", "127.0.0.2:0"].map(|local| {
        let mut client = Endpoint::client(local.parse().unwrap()).unwrap();
        client.set_default_client_config(client_config());
        client
    });
    let connection = connect(&allowed, address).await;
    exchange(&connection, MIB).await;

    nic.set_rules(Rules::new().deny("127.0.0.2").unwrap().clone()).unwrap();
    let connecting = denied.connect(address, "localhost").unwrap();
    patiently(async {
        while nic.stats().rx_dropped_denied == 0 {
            assert_eq!(server.stats().accepted_handshakes, 1, "a denied client got in");
            sleep(Duration::from_millis(5)).await;
        }
    })
    .await;
    exchange(&connection, MIB).await;
    assert_eq!(server.stats().accepted_handshakes, 1, "a denied client got in");

    nic.set_rules(Rules::new()).unwrap();
    exchange(&patiently(connecting).await.unwrap(), MIB).await;
}

#[tokio::test]
async fn clients_spread_over_the_workers_and_keep_theirs_when_they_migrate() {
    let nic = Interface::builder("").mode(XdpMode::Off).workers(3).open().unwrap();
    let workers = Workers::bind(&nic, "127.0.0.1:0".parse().unwrap()).unwrap();
    let address = workers.local_addrs()[0];
    let (sender, started) = mpsc::channel();
    let work = move |_, endpoint: Endpoint| {
        sender.send(endpoint.clone()).unwrap();
        serve(endpoint)
    };
    let threads = std::thread::spawn(|| workers.spawn(server_config(), work)).join().unwrap();
    let endpoints: Vec<_> = started.iter().take(threads.unwrap().len()).collect();

    for _ in 0..48 {
        let mut client = Endpoint::client("127.0.0.1:0".parse().unwrap()).unwrap();
        client.set_default_client_config(client_config());
        let mut download = Download::start(&connect(&client, address).await, 2 * MIB).await;
        download.advance(MIB / 4).await;
        client.rebind(UdpSocket::bind("127.0.0.1:0").unwrap()).unwrap();
        assert_eq!(download.finish().await, 2 * MIB);
    }
    assert!(endpoints.iter().all(|endpoint| endpoint.stats().accepted_handshakes > 0));
    assert!(nic.stats().rx_handed_over > 0);
    for endpoint in endpoints {
        endpoint.close(0u32.into(), b"");
    }
}

#[test]
fn a_worker_runs_its_endpoints_together_and_returns_their_outputs_in_order() {
    let nic = Interface::builder("").mode(XdpMode::Off).workers(2).open().unwrap();
    let any_port = "127.0.0.1:0".parse().unwrap();
    let workers = Workers::bind(&nic, any_port).unwrap().address(any_port).unwrap();
    let addresses = workers.local_addrs().to_vec();
    let all_running = std::sync::Arc::new(tokio::sync::Barrier::new(4));
    let threads = workers.spawn(server_config(), move |_, endpoint| {
        let all_running = all_running.clone();
        async move {
            patiently(all_running.wait()).await;
            endpoint.local_addr().unwrap()
        }
    });
    for thread in threads.unwrap() {
        assert_eq!(thread.join().unwrap(), addresses);
    }
}

#[tokio::test]
async fn each_worker_owns_its_state_and_has_an_endpoint_on_each_adopted_socket() {
    let nic = Interface::builder("").mode(XdpMode::Off).workers(3).open().unwrap();
    let sockets = [(); 2].map(|()| UdpSocket::bind("127.0.0.1:0").unwrap());
    let addresses = sockets.each_ref().map(|socket| socket.local_addr().unwrap());
    let mut workers = Workers::adopt(&nic, sockets).unwrap().build(server_config()).unwrap();
    // One that is never spawned can be dropped inside a runtime.
    drop(workers.pop());

    for worker in workers {
        let bound = worker.endpoints().iter().map(|endpoint| endpoint.local_addr().unwrap());
        assert_eq!(bound.collect::<Vec<_>>(), addresses);
        let index = worker.index();
        let (sender, receiver) = tokio::sync::oneshot::channel();
        let thread = worker.spawn(|| async {
            let not_send = std::rc::Rc::new(10);
            receiver.await.unwrap() + *not_send
        });
        sender.send(index).unwrap();
        assert_eq!(thread.unwrap().join().unwrap(), index + 10);
    }
}

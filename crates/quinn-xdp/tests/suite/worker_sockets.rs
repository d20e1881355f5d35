//! Workers on the caller's sockets, or with the caller's socket options.

use std::{
    io::{self, ErrorKind},
    net::UdpSocket,
};

use qxdp_lab::{Host, Lab};
use rustix::net::{self, AddressFamily, SocketType, sockopt};

use crate::{
    library::xdp::{Interface, Workers, XdpMode},
    support::{
        Download, MIB, V4, connect, eth0, exchange, exchange_fast, open, serve, server_config,
        stock_client,
    },
};

const WORKERS: usize = 2;
/// Expedited forwarding.
const DSCP: u8 = 46;

pub(super) fn mark_as_expedited(socket: &UdpSocket) -> io::Result<()> {
    Ok(sockopt::set_ip_tos(socket, DSCP << 2)?)
}

/// Counts the server's packets at a router, by whether they have [`DSCP`].
pub(super) struct DscpCounter<'a>(&'a Host);

impl<'a> DscpCounter<'a> {
    pub(super) fn on(router: &'a Host) -> Self {
        router.run(&format!(
            "nft 'add table ip t; add chain ip t c {{ type filter hook forward priority 0; }}; \
             add rule ip t c udp sport 4433 ip dscp {DSCP} counter; \
             add rule ip t c udp sport 4433 ip dscp != {DSCP} counter'"
        ));
        Self(router)
    }

    #[track_caller]
    pub(super) fn assert_all_expedited(&self) {
        let rules = self.0.run("nft list ruleset");
        let is_zero = rules.split("counter packets ").skip(1).map(|rest| rest.starts_with("0 "));
        assert_eq!(is_zero.collect::<Vec<_>>(), [false, true], "{rules}");
    }
}

/// Checks that every worker has clients, that those survive a new port, and that all is marked.
async fn serve_marked(make: impl Fn(&Interface) -> Workers) {
    for mode in [XdpMode::Native, XdpMode::Off] {
        let lab = Lab::routed();
        let counter = DscpCounter::on(lab.router());
        let nic = open(&lab.server, eth0().mode(mode).workers(WORKERS));
        let mut endpoints = Vec::new();
        for worker in lab.server.within(|| make(&nic).build(server_config())).unwrap() {
            let endpoint = worker.endpoint().clone();
            endpoints.push(endpoint.clone());
            worker.spawn(|| serve(endpoint)).unwrap();
        }

        for _ in 0..32 {
            let client = stock_client(&lab.client);
            let connection = connect(&client, V4).await;
            let mut download = Download::start(&connection, 100_000).await;
            // A client must not migrate before the server has its handshake (RFC 9000, section 9).
            download.advance(1).await;
            client.rebind(lab.client.within(|| UdpSocket::bind("[::]:0")).unwrap()).unwrap();
            assert_eq!(download.finish().await, 100_000);
            exchange(&connection, 1000).await;
        }
        let handshakes: Vec<_> =
            endpoints.iter().map(|endpoint| endpoint.stats().accepted_handshakes).collect();
        assert!(handshakes.iter().sum::<u64>() == 32 && !handshakes.contains(&0), "{handshakes:?}");
        let nics = if mode == XdpMode::Off { vec![] } else { vec![&nic] };
        exchange_fast(&nics, &connect(&stock_client(&lab.client), V4).await, MIB).await;
        counter.assert_all_expedited();
        for endpoint in endpoints {
            endpoint.close(0u32.into(), b"");
        }
    }
}

#[tokio::test]
#[ignore = "needs root"]
async fn options_that_are_set_before_binding_show_on_the_wire() {
    let before_bind = |socket: &UdpSocket| {
        assert_eq!(socket.local_addr()?.port(), 0);
        mark_as_expedited(socket)
    };
    serve_marked(|nic| Workers::bind_with(nic, V4, before_bind).unwrap()).await;
}

#[tokio::test]
#[ignore = "needs root"]
async fn the_workers_share_one_adopted_socket() {
    serve_marked(|nic| {
        let socket = UdpSocket::bind(V4).unwrap();
        mark_as_expedited(&socket).unwrap();
        Workers::adopt(nic, [socket]).unwrap()
    })
    .await;
}

#[tokio::test]
#[ignore = "needs root"]
async fn each_worker_adopts_a_socket_of_a_reuse_port_group() {
    let member = |()| {
        let socket = net::socket(AddressFamily::INET, SocketType::DGRAM, None).unwrap().into();
        sockopt::set_socket_reuseport(&socket, true).unwrap();
        mark_as_expedited(&socket).unwrap();
        net::bind(&socket, &V4).unwrap();
        socket
    };
    serve_marked(|nic| Workers::adopt(nic, [(); WORKERS].map(member)).unwrap()).await;
}

#[test]
fn sockets_that_do_not_fit_the_workers_and_a_failing_hook_are_refused() {
    let nic = Interface::builder("").mode(XdpMode::Off).workers(3).open().unwrap();
    let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
    let unbound = net::socket(AddressFamily::INET, SocketType::DGRAM, None).unwrap().into();
    for sockets in [vec![], vec![unbound], vec![socket.try_clone().unwrap(), socket]] {
        assert_eq!(Workers::adopt(&nic, sockets).unwrap_err().kind(), ErrorKind::InvalidInput);
    }
    let refuse = |_: &UdpSocket| Err(io::Error::other("no such option"));
    let error = Workers::bind_with(&nic, "127.0.0.1:0".parse().unwrap(), refuse).unwrap_err();
    assert!(error.to_string().contains("no such option"), "{error}");
}

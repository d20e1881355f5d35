//! Which process may answer a packet with its connection's stateless reset.

use std::time::Duration;

use quinn::{Endpoint, TransportConfig};
use qxdp_h3::{Client, Connection, Trust};
use qxdp_lab::{Host, Process, wiretap::Wiretap};
use tokio::time::{sleep, timeout};

use crate::site::Site;

fn serve(site: &Site, flags: &str) -> Process {
    let line = format!("qxdp serve www --synthetic --state-dir state {flags}");
    let mut server = Process::spawn(&mut site.command(None, &line));
    server.wait_for("listening on");
    server
}

/// A connection to port 4433 with a response under way, of which a packet has been copied.
struct Tapped {
    connection: Connection,
    _response: qxdp_h3::Response,
    wiretap: Wiretap,
}

impl Tapped {
    async fn connect() -> Self {
        let wiretap = Wiretap::start("127.0.0.1:4433".parse().unwrap());
        let endpoint = Endpoint::client("127.0.0.1:0".parse().unwrap()).unwrap();
        let client = Client::new(endpoint, &Trust::insecure(), TransportConfig::default()).unwrap();
        let mut connection = client.connect("127.0.0.1", wiretap.address().port()).await.unwrap();
        let request = http::Request::get("https://127.0.0.1/synthetic/1G").body(()).unwrap();
        let mut response = connection.send(request).await.unwrap();
        // A megabyte cannot come unless the client's acknowledgements have passed the tap.
        let mut received = 0;
        while received < 1 << 20 {
            received += response.chunk().await.unwrap().unwrap().len();
        }
        wiretap.cut();
        Self { connection, _response: response, wiretap }
    }

    async fn assert_reset_by(&self, port: u16) {
        assert!(self.closes_after_replay(port, Duration::from_secs(20)).await);
    }

    /// Nothing shows that a client has ignored an answer, so this gives it time to react.
    async fn assert_not_reset_by(&self, port: u16) {
        assert!(!self.closes_after_replay(port, Duration::from_millis(300)).await);
    }

    async fn closes_after_replay(&self, port: u16, limit: Duration) -> bool {
        self.wiretap.replay(([127, 0, 0, 1], port).into());
        let closed = async {
            while self.connection.is_open() {
                sleep(Duration::from_millis(5)).await;
            }
        };
        timeout(limit, closed).await.is_ok()
    }
}

#[tokio::test]
#[ignore = "needs root"]
async fn only_a_restart_on_the_same_address_resets_a_connection() {
    Host::new().unwrap().enter();
    let site = Site::new();
    let server = serve(&site, "--listen [::]:4433 --listen 127.0.0.1:4434 --workers 2");
    let _neighbour = serve(&site, "--listen [::]:4435");
    let tapped = Tapped::connect().await;
    tapped.assert_not_reset_by(4434).await;
    tapped.assert_not_reset_by(4435).await;

    drop(server);
    let _server = serve(&site, "--listen 127.0.0.1:4434 --listen [::]:4433");
    tapped.assert_reset_by(4433).await;
}

#[tokio::test]
#[ignore = "needs root"]
async fn an_old_process_resets_the_connections_of_a_new_one_only_after_its_death() {
    Host::new().unwrap().enter();
    let site = Site::new();
    let mut old = serve(&site, "--handover socket --listen [::]:4433 --listen [::]:4434");
    let _keeps_it_running = Tapped::connect().await;
    let new = serve(&site, "--handover socket --listen [::]:4433 --workers 2");
    let tapped = Tapped::connect().await;
    // The old process still reads the address that the new one has dropped.
    tapped.assert_not_reset_by(4434).await;
    tapped.assert_not_reset_by(4433).await;

    drop(new);
    old.wait_for("this one serves again");
    tapped.assert_reset_by(4433).await;
}

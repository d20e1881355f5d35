//! What `--handover` adds to a running server: retiring, serving again, and leaving.

use std::time::Duration;

use quinn_xdp::{Generation, Phase};
use qxdp_h3::Server;
use tokio::{sync::watch, time::sleep};

/// A retired server stays at least this long. A client that got a Retry from it has to come back
/// to it, and a successor that fails tends to do so early.
const LINGER: Duration = Duration::from_secs(2);
/// How often a retired server looks whether it still has a connection.
const PERIOD: Duration = Duration::from_millis(100);

/// Keeps `server` and `retired` in step with the handovers. Ends when the server should stop.
pub(super) async fn follow(
    mut generation: Generation,
    server: Server,
    retired: watch::Sender<bool>,
) {
    let mut phase = generation.phase();
    while phase != Phase::Stopping {
        let is_retired = phase == Phase::Retired;
        server.set_retired(is_retired);
        retired.send_replace(is_retired);
        phase = tokio::select! {
            biased;
            phase = generation.changed() => phase,
            () = finished(&server), if is_retired => return,
        };
    }
}

async fn finished(server: &Server) {
    sleep(LINGER).await;
    while [server.stats().quic, server.stats().tcp].iter().any(|stats| stats.open > 0) {
        sleep(PERIOD).await;
    }
}

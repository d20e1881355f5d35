//! What `--handover` adds to a running server: retiring, serving again, and leaving.

use std::{future::pending, time::Duration};

use quinn_xdp::{Generation, Phase};
use qxdp_h3::Server;
use tokio::time::sleep;

/// A retired server stays at least this long. A client that got a Retry from it has to come back
/// to it, and a successor that fails tends to do so early.
const MIN_RETIREMENT: Duration = Duration::from_secs(2);
/// How often a retired server looks whether it still has a connection.
const IDLE_CHECK_INTERVAL: Duration = Duration::from_millis(100);

/// Keeps `server` in step with the phase, and returns when the server should stop.
pub(super) async fn follow(mut generation: Generation, server: Server) {
    let mut phase = generation.phase();
    while phase != Phase::Stopping {
        let is_retired = phase == Phase::Retired;
        server.set_retired(is_retired);
        phase = tokio::select! {
            biased;
            phase = generation.changed() => phase,
            () = until_idle(&server), if is_retired => return,
        };
    }
}

/// Waits until the process is in `phase`. Without `--handover`, it waits for ever.
pub(super) async fn until_phase(generation: &mut Option<Generation>, phase: Phase) {
    let Some(generation) = generation else {
        return pending().await;
    };
    while generation.phase() != phase {
        generation.changed().await;
    }
}

async fn until_idle(server: &Server) {
    sleep(MIN_RETIREMENT).await;
    loop {
        let stats = server.stats();
        if stats.quic.open == 0 && stats.tcp.open == 0 {
            return;
        }
        sleep(IDLE_CHECK_INTERVAL).await;
    }
}

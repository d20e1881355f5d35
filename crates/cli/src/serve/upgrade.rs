//! What `--handover` adds to a running server: retiring, serving again, and leaving.

use std::{future::pending, time::Duration};

use quinn_xdp::{Generation, Phase};
use qxdp_h3::Server;
use tokio::time::sleep;

/// How often a retired server looks whether it still has a connection.
const IDLE_CHECK_INTERVAL: Duration = Duration::from_millis(100);

/// Keeps `server` in step with the phase, and returns when the server should stop.
pub(super) async fn follow(generation: Generation, server: Server) {
    let mut changes = generation.clone();
    let keep_in_step = async {
        let mut phase = changes.phase();
        while phase != Phase::Stopping {
            server.set_retired(phase == Phase::Retired);
            phase = changes.changed().await;
        }
    };
    tokio::select! {
        () = keep_in_step => {}
        () = generation.until_finished(|| until_idle(&server)) => {}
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
    loop {
        let stats = server.stats();
        if stats.quic.open == 0 && stats.tcp.open == 0 {
            return;
        }
        sleep(IDLE_CHECK_INTERVAL).await;
    }
}

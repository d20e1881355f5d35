//! `--handover` in zero-copy. `QXDP_UPGRADES` sets how many upgrades each test makes.

#[path = "../command/upgrade/chain.rs"]
mod chain;
#[allow(dead_code, reason = "these tests use a part")]
#[path = "../command/upgrade/load.rs"]
mod load;

use std::time::Duration;

use qxdp_lab::nics::{IGB, VIRTIO};

use chain::upgrade_under_load;

const PAUSE: Duration = Duration::from_millis(150);

#[test]
fn upgrades_with_one_worker_on_igb_fail_no_request() {
    upgrade_under_load(&IGB.lab(), "zero-copy", 1, 3, PAUSE);
}

#[test]
fn upgrades_with_four_workers_on_virtio_fail_no_request() {
    upgrade_under_load(&VIRTIO.lab_with_queues(4), "zero-copy", 4, 3, PAUSE);
}

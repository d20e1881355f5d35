//! Tests for a virtual machine. `cargo xtask test-vm` runs them, one at a time.

#[allow(dead_code, reason = "the other test program uses the rest")]
#[path = "../tcp/rig.rs"]
mod rig;

use qxdp_lab::nics;
use qxdp_udp::Datapath;

use rig::{MIB, Rig, V4, V6, exchange};

#[tokio::test]
async fn virtio_moves_files_both_ways_in_zero_copy() {
    move_files(nics::VIRTIO).await;
}

#[tokio::test]
async fn igb_moves_files_both_ways_in_zero_copy() {
    move_files(nics::IGB).await;
}

async fn move_files(driver: nics::Driver) {
    let rig = Rig::new(driver.lab());
    assert_eq!(rig.nic.datapath(), Datapath::ZeroCopy);
    rig.lab.wait_for_carrier().unwrap();
    let warm = rig.warm_up(&[V4, V6]).await;
    for address in [V4, V6] {
        let (ours, theirs) = rig.connect(address).await;
        exchange(ours, theirs, 2 * MIB).await;
    }
    rig.assert_fast_since(&warm);
}

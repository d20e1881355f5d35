//! Tests for a virtual machine. `cargo xtask test-vm` runs them, one at a time.

mod devices;
mod full_link;
mod hosts;
#[path = "../support/jumbo.rs"]
mod jumbo_ends;
#[path = "../support/quinn.rs"]
mod library;
mod offloads;
mod stacks;
#[path = "../support/mod.rs"]
mod support;
mod zero_copy;

use quinn_xdp::{Datapath, XdpMode};
use qxdp_lab::nics;

use support::{MIB, V4, auto, both, exchange_fast};

/// For Linux 6.1 and 6.12, where neither driver has zero-copy.
#[tokio::test]
async fn stepping_down_finds_native_mode() {
    for driver in [nics::VIRTIO, nics::IGB] {
        let lab = driver.lab();
        let error = lab.server.within(|| auto().mode(XdpMode::ZeroCopy).open()).unwrap_err();
        assert!(error.to_string().contains("offers no zero-copy"), "{error}");
        assert_eq!(lab.server.within(|| auto().open()).unwrap().datapath(), Datapath::Native);
        let (server, client) = both(&lab);
        lab.wait_for_carrier().unwrap();
        exchange_fast(&[&server.nic, &client.nic], &client.connect(V4).await, 2 * MIB).await;
    }
}

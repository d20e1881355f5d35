//! Tests for a virtual machine. `cargo xtask test-vm` runs them, one at a time.

mod devices;
mod full_link;
mod hosts;
#[path = "../support/jumbo.rs"]
mod jumbo_ends;
#[path = "../support/quinn.rs"]
mod library;
mod nics;
mod offloads;
mod stacks;
#[path = "../support/mod.rs"]
mod support;
mod zero_copy;

use quinn_xdp::{Datapath, XdpMode};

use support::{MIB, V4, both, eth0, exchange};

/// The least share of packets on AF_XDP. A new flow uses the kernel until the control thread has
/// run, which in a virtual machine is a real part of a short transfer.
const FAST: f64 = 0.8;

/// For Linux 6.1 and 6.12, where neither driver has zero-copy.
#[tokio::test]
async fn stepping_down_finds_native_mode() {
    for driver in [nics::VIRTIO, nics::IGB] {
        let lab = driver.lab();
        let error = lab.server.within(|| eth0().mode(XdpMode::ZeroCopy).open()).unwrap_err();
        assert!(error.to_string().contains("offers no zero-copy"), "{error}");
        let (server, client) = both(&lab);
        assert_eq!([server.nic.datapath(), client.nic.datapath()], [Datapath::Native; 2]);
        lab.wait_for_carrier().unwrap();
        exchange(&client.connect(V4).await, 2 * MIB).await;
        server.assert_fast();
    }
}

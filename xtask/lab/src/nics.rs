//! The guest's emulated NICs, which come in pairs on a cable.

use std::{fs, process::Command};

use crate::{Host, Lab, Process, eventually};

/// A pair of virtio-net NICs.
pub const VIRTIO: Driver = Driver { pair: 0, name: "virtio_net" };
/// A pair of igb NICs.
pub const IGB: Driver = Driver { pair: 1, name: "igb" };
/// End 0 is a failover device, with an igb as its virtual function.
pub const FAILOVER: Driver = Driver { pair: 3, ..VIRTIO };
/// A pair of virtio-net NICs whose wire pushes back at 3 Mbit/s.
pub const VIRTIO_3_MBIT: Driver = Driver { pair: 4, ..VIRTIO };
/// The same at 12 Mbit/s.
pub const VIRTIO_12_MBIT: Driver = Driver { pair: 5, ..VIRTIO };
const VIRTIO_MULTIQUEUE: Driver = Driver { pair: 2, ..VIRTIO };

/// A pair of NICs with one driver.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Driver {
    pair: u8,
    name: &'static str,
}

impl Driver {
    /// Two hosts on this pair, with one queue.
    pub fn lab(self) -> Lab {
        self.lab_with_queues(1)
    }

    /// Two hosts on this pair, with this many queues.
    pub fn lab_with_queues(mut self, queues: u32) -> Lab {
        if self == VIRTIO && queues > 1 {
            self = VIRTIO_MULTIQUEUE;
        }
        let [server, client] = [0, 1].map(|end| {
            let host = Host::new().unwrap();
            self.give(end, &host, "eth0", queues);
            host
        });
        Lab::direct(server, client).unwrap()
    }

    /// Moves one end of the cable into a host, where it is down.
    pub fn give(self, end: u8, host: &Host, name: &str, queues: u32) {
        let arguments = ["link", "set", &self.find(end), "netns", &host.path(), "name", name];
        Process::run(Command::new("ip").args(arguments)).success();
        assert!(
            host.run(&format!("ethtool -i {name}")).contains(&format!("driver: {}", self.name))
        );
        // A device keeps what the last test set.
        host.run(&format!("ip link set {name} mtu 1500; ethtool -L {name} combined {queues}"));
        if self == IGB {
            // QEMU's igb garbles UDP that it is asked to segment.
            host.run(&format!(
                "ethtool -K {name} tx-udp-segmentation off; ethtool -G {name} rx 256"
            ));
            host.run(&format!("ethtool -N {name} rx-flow-hash udp4 sdfn"));
            // Flows on a NIC that strips tags are leased, and so are not wholly on AF_XDP.
            host.run(&format!("ethtool -K {name} rxvlan off"));
        }
    }

    /// A device comes back, under any name, once the last test's namespace is gone.
    fn find(self, end: u8) -> String {
        let mac = format!("02:00:00:00:0{}:0{end}\n", self.pair);
        let mut found = None;
        eventually("the guest's NIC is free; run this through `cargo xtask test-vm`", || {
            let mut devices = fs::read_dir("/sys/class/net").unwrap().map_while(Result::ok);
            found = devices.find(|device| {
                fs::read_to_string(device.path().join("address"))
                    .is_ok_and(|address| address == mac)
            });
            found.is_some()
        });
        found.unwrap().file_name().into_string().unwrap()
    }
}

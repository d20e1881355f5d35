//! The guest's emulated NICs, which come in pairs on a cable.

#![allow(dead_code, reason = "each test program uses a part")]

use std::{fs, process::Command};

use qxdp_lab::{Host, Lab, Process, eventually};

pub(crate) const VIRTIO: Driver = Driver { pair: 0, name: "virtio_net" };
pub(crate) const IGB: Driver = Driver { pair: 1, name: "igb" };
const VIRTIO_MULTIQUEUE: Driver = Driver { pair: 2, ..VIRTIO };

#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Driver {
    pair: u8,
    name: &'static str,
}

impl Driver {
    pub(crate) fn lab(self) -> Lab {
        self.lab_with_queues(1)
    }

    pub(crate) fn lab_with_queues(mut self, queues: u32) -> Lab {
        if self == VIRTIO && queues > 1 {
            self = VIRTIO_MULTIQUEUE;
        }
        let [server, client] = [0, 1].map(|end| {
            let (host, device) = (Host::new().unwrap(), self.find(end));
            Process::run(Command::new("ip").args([
                "link",
                "set",
                &device,
                "netns",
                &host.path(),
                "name",
                "eth0",
            ]))
            .success();
            assert!(host.run("ethtool -i eth0").contains(&format!("driver: {}", self.name)));
            // A device keeps what the last test set.
            host.run(&format!("ip link set eth0 mtu 1500; ethtool -L eth0 combined {queues}"));
            if self == IGB {
                // QEMU's igb garbles UDP that it is asked to segment.
                host.run("ethtool -K eth0 tx-udp-segmentation off; ethtool -G eth0 rx 256");
                host.run("ethtool -N eth0 rx-flow-hash udp4 sdfn");
            }
            host
        });
        Lab::direct(server, client).unwrap()
    }

    /// A device comes back, under any name, once the last test's namespace is gone.
    fn find(self, end: u8) -> String {
        let (mac, mut found) = (format!("02:00:00:00:0{}:0{end}\n", self.pair), None);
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

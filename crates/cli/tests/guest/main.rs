//! The command on real drivers. `cargo xtask test-vm` runs these in a virtual machine.

#[allow(dead_code, reason = "these tests use a part")]
#[path = "../command/site.rs"]
mod site;
mod upgrade;

use std::{
    net::SocketAddr,
    sync::atomic::{AtomicBool, Ordering},
    thread,
};

use qxdp_lab::{
    Bystanders, SERVER_V4,
    nics::{Driver, IGB, VIRTIO},
};
use serde_json::Value;

use site::{Site, metric};

const ADDRESS: SocketAddr = SocketAddr::new(SERVER_V4, 4433);

fn a_flooded_or_stopped_server_cuts_nobody_off(driver: Driver, queues: u32) {
    let lab = driver.lab_with_queues(queues);
    let site = Site::new();
    let mut bystanders = Bystanders::connect(&lab);
    for mode in ["zero-copy", "native", "generic"] {
        let flags = format!("--xdp-mode {mode} --rx-ring 256 --synthetic --metrics 127.0.0.1:9100");
        let mut server = site.serve(&lab.server, &flags);
        lab.wait_for_carrier().unwrap();

        let done = AtomicBool::new(false);
        thread::scope(|scope| {
            scope.spawn(|| {
                for _ in (0..200).take_while(|_| !done.load(Ordering::Relaxed)) {
                    lab.flood(ADDRESS, 500);
                }
            });
            bystanders.assert_served(&lab, &format!("during a flood in {mode} mode"));
            done.store(true, Ordering::Relaxed);
        });

        server.signal("STOP");
        lab.flood(ADDRESS, 2000 * queues as usize);
        bystanders.assert_served(&lab, &format!("while the server is stopped in {mode} mode"));
        server.signal("CONT");

        let count = |name| metric(&lab.server, name);
        assert!(count("rx_dropped_ring_full_total") > 0, "the rings never filled in {mode} mode");
        let sent = count("tx_xdp_packets_total");
        site.run(
            Some(&lab.client),
            &format!("qxdp get -k https://{ADDRESS}/synthetic/512K --json --connect-timeout 60"),
        )
        .success();
        assert!(count("tx_xdp_packets_total") > sent + 300 && count("queues_deaf") == 0);
        server.signal("TERM");
        server.finish().success();
    }
}

macro_rules! flooded_or_stopped {
    ($($name:ident: $driver:expr, $queues:expr;)*) => {
        mod a_flooded_or_stopped_server_cuts_nobody_off {
            use super::*;
            $(#[test] fn $name() { super::a_flooded_or_stopped_server_cuts_nobody_off($driver, $queues) })*
        }
    };
}

flooded_or_stopped! {
    virtio_with_one_queue: VIRTIO, 1;
    virtio_with_four_queues: VIRTIO, 4;
    igb_with_one_queue: IGB, 1;
    igb_with_four_queues: IGB, 4;
}

#[test]
fn the_doctor_tries_every_mode_on_igb() {
    let lab = IGB.lab_with_queues(4);
    let site = Site::new();
    let line =
        format!("qxdp serve www --listen {ADDRESS} --synthetic --cert cert.pem --key key.pem");
    let mut server = qxdp_lab::Process::spawn(&mut site.command(Some(&lab.server), &line));
    server.wait_for("listening on");
    let line = format!(
        "qxdp doctor eth0 --try --json --cacert cert.pem --peer https://{ADDRESS}/synthetic/512K"
    );
    let report: Value =
        serde_json::from_str(&site.run(Some(&lab.client), &line).success().stdout).unwrap();
    let trials = report["trials"].as_array().unwrap();
    let datapaths: Vec<_> = trials.iter().map(|trial| &trial["datapath"]).collect();
    assert_eq!(datapaths, ["kernel", "zero-copy", "zero-copy", "native", "generic"], "{report}");
    assert!(trials.iter().all(|trial| trial["download"]["complete"] == true), "{report}");
    assert_eq!(lab.client.xdp_program("eth0"), None);
}

//! `--handover`: upgrades under load, and a failure of either process at each step.

mod cgroups;
mod chain;
mod load;
mod refusals;
mod relay;
mod rollbacks;
mod service;
mod walk;

use std::time::Duration;

use qxdp_lab::{Lab, Process, eventually};

use crate::site::{Site, assert_fails};
use chain::{hooks, launch, scrape, start, upgrade_under_load};
use load::Load;
use relay::{Relay, STEPS};

const PAUSE: Duration = Duration::from_millis(15);

#[test]
#[ignore = "needs root"]
fn a_hundred_upgrades_with_one_worker_fail_no_request() {
    upgrade_under_load(&Lab::pair(), "native", 1, 100, PAUSE);
}

#[test]
#[ignore = "needs root"]
fn a_hundred_upgrades_with_four_workers_fail_no_request() {
    upgrade_under_load(&Lab::with_queues(4), "native", 4, 100, PAUSE);
}

/// Starts a new process, and holds up its handover just before a message of this kind arrives.
fn interrupt(site: &Site, lab: &Lab, kind: u8) -> (Process, Relay) {
    let listener = relay::listen(&site.path("relay"));
    let new = launch(site, lab, "--handover relay");
    let relay = Relay::new(listener, &site.path("socket"));
    relay.run_until(kind);
    (new, relay)
}

/// Waits until the process that answers has counted these failures, and is on the fast path.
fn assert_fast_after(failures: u64, lab: &Lab, load: &Load) {
    eventually("the failure is counted", || scrape(lab, ["handover_failures_total"]) == [failures]);
    let counts = || scrape(lab, ["rx_xdp_packets_total", "tx_xdp_packets_total"]);
    let before = counts();
    eventually("packets take AF_XDP", || {
        counts().iter().zip(before).all(|(now, before)| *now > before + 10)
    });
    load.assert_served();
}

#[test]
#[ignore = "needs root"]
fn the_old_process_serves_on_if_the_new_one_is_killed_at_any_step() {
    let lab = Lab::pair();
    let site = Site::new();
    let old = start(&site, &lab, "");
    let hook = hooks(&old);
    let load = Load::start(&site, &lab.client, PAUSE);
    for (failures, (kind, step)) in (1..).zip(STEPS) {
        println!("before {step}");
        let (new, relay) = interrupt(&site, &lab, kind);
        drop(new);
        drop(relay);
        assert_fast_after(failures, &lab, &load);
        assert_eq!(hooks(&old), hook);
    }
    let _new = start(&site, &lab, "");
    assert_fast_after(0, &lab, &load);
    load.finish();
    old.finish().success();
}

#[test]
#[ignore = "needs root"]
fn the_new_process_takes_all_if_the_old_one_is_killed_at_any_step() {
    let lab = Lab::pair();
    let site = Site::new();
    let mut old = start(&site, &lab, "--synthetic");
    site.add("file", 1 << 20);
    for (kind, step) in STEPS {
        println!("before {step}");
        let hook = hooks(&old);
        let (mut new, relay) = interrupt(&site, &lab, kind);
        old.signal("KILL");
        drop(relay);
        new.wait_for("through AF_XDP on eth0");
        old.finish();
        // Until the offer is whole, the new process starts as the first one does.
        let is_first = kind <= 8;
        assert_eq!(hooks(&new) != hook, is_first);
        site.run(Some(&lab.client), "qxdp get -k 192.0.2.1:4433/file -o copy").success();
        site.run(Some(&lab.client), "curl -sfk --noproxy * https://192.0.2.1:4433/file -o copy")
            .success();
        let counts = scrape(&lab, ["rx_xdp_packets_total", "tx_xdp_packets_total"]);
        assert!(counts.iter().all(|&count| count > 0), "{counts:?}");
        if is_first {
            std::fs::rename(site.path("relay"), site.path("socket")).unwrap();
        }
        old = new;
    }
}

#[test]
#[ignore = "needs root"]
fn a_new_process_that_fails_or_hangs_with_the_queues_leaves_the_old_one_serving() {
    let lab = Lab::pair();
    let site = Site::new();
    let old = start(&site, &lab, "");
    let load = Load::start(&site, &lab.client, PAUSE);
    let failing = [
        ("--listen 192.0.2.9:4439", "cannot bind"),
        ("--listen 0.0.0.0:4433", "cannot change whether [::]:4433 takes IPv4"),
        ("--state-dir state --lb-nonce-len 9", "keep the lengths of the old process"),
        // veth has no zero-copy, which shows only once the old process has let go of the queues.
        ("--xdp-mode zero-copy", "zero-copy"),
    ];
    for (failures, (flags, text)) in (1..).zip(failing) {
        assert_fails(&launch(&site, &lab, &format!("--handover socket {flags}")).finish(), 1, text);
        assert_fast_after(failures, &lab, &load);
    }

    // Before `Ready` the new process has the UDP ports, and before `Holding` the queues too.
    for (failures, kind) in [(5, 10), (6, 14)] {
        let (mut new, _relay) = interrupt(&site, &lab, kind);
        new.signal("STOP");
        assert_eq!(new.finish().code, None);
        assert_fast_after(failures, &lab, &load);
        // Two outages in a row would outlast the time for a handshake.
        load.assert_all_served();
    }
    eventually("both are explained", || old.output().matches("it does not answer").count() == 2);
    load.finish();
}

#[test]
#[ignore = "needs root"]
fn the_newest_survivor_serves_after_a_crash_and_a_stop_reaches_all() {
    let lab = Lab::pair();
    let site = Site::new();
    site.add("file", 64 << 20);
    let download = |name: &str| {
        let line = format!("qxdp get -k 192.0.2.1:4433/file -o {name}");
        let client = Process::spawn(&mut site.command(Some(&lab.client), &line));
        let part = site.path(&format!("{name}.qxdp-part"));
        eventually("the download runs", || part.metadata().is_ok_and(|part| part.len() > 0));
        client
    };
    let serve = || start(&site, &lab, "--max-rate 4mbit --drain-timeout 0.2");
    let mut first = serve();
    let to_first = download("first");
    let mut second = serve();
    let mut to_second = download("second");
    let third = serve();
    let to_third = download("third");

    drop(third);
    second.wait_for("this one serves again");
    // The keys are shared, so its client gets a stateless reset and no time-out.
    assert_eq!(to_third.finish().code, Some(18));
    assert_eq!(scrape(&lab, ["handover_generation", "handover_older_processes"]), [1, 1]);
    assert!(
        !first.output().contains("serves again") && first.is_running() && to_second.is_running()
    );

    let mut fourth = serve();
    fourth.signal("TERM");
    for server in [fourth, second, first] {
        server.finish().success();
    }
    assert_eq!([to_first, to_second].map(|client| client.finish().code), [Some(18); 2]);
    eventually("the hook is empty", || lab.server.xdp_program("eth0").is_none());
}

#[test]
#[ignore = "needs root"]
fn an_upgrade_may_change_the_workers_the_addresses_and_the_keys() {
    let lab = Lab::with_queues(2);
    let site = Site::new();
    site.shell("echo 3:$(openssl rand -hex 16) > lb.key");
    let mut servers = vec![start(&site, &lab, "")];
    let load = Load::start(&site, &lab.client, PAUSE);
    for flags in [
        "--workers 3 --listen [::]:4434",
        "--workers 2 --state-dir state",
        "--workers 1 --lb-host-id 002a --lb-key-file lb.key",
        "--workers 4",
    ] {
        servers.push(start(&site, &lab, flags));
        assert_fast_after(0, &lab, &load);
        // Loopback takes the kernel, whose flows are spread over every socket that was ever bound.
        let port = if flags.contains("4434") { 4434 } else { 4433 };
        for _ in 0..8 {
            site.run(Some(&lab.server), &format!("qxdp get -k 127.0.0.1:{port}/small -o copy"))
                .success();
        }
    }
    load.finish();
    let _newest = servers.pop();
    for server in servers {
        server.finish().success();
    }
}

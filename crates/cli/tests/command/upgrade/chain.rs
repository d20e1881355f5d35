//! Servers that follow each other, and what is checked of each.

use std::{
    collections::BTreeSet,
    fs,
    time::{Duration, Instant},
};

use qxdp_lab::{Lab, Process, eventually};

use super::load::{Load, get_over_tcp};
use crate::site::{Site, with_named_mode};

/// Starts a server without waiting for it. `flags` has its `--handover`.
pub(crate) fn launch(site: &Site, lab: &Lab, flags: &str) -> Process {
    let flags = with_named_mode(flags);
    let line = format!(
        "qxdp serve www --listen [::]:4433 --interface eth0 --cert cert.pem --key key.pem --tcp \
         --redirect 0.0.0.0:8080 --metrics 0.0.0.0:9100 {flags}"
    );
    Process::spawn(&mut site.command(Some(&lab.server), &line))
}

pub(crate) fn start(site: &Site, lab: &Lab, flags: &str) -> Process {
    let mut server = launch(site, lab, &format!("--handover socket {flags}"));
    server.wait_for("through AF_XDP on eth0");
    server
}

/// Some metrics of whichever process answers, from one scrape.
pub(crate) fn scrape<const N: usize>(lab: &Lab, names: [&str; N]) -> [u64; N] {
    let page = lab.server.within(|| get_over_tcp(9100));
    names.map(|name| {
        let value =
            page.lines().find_map(|line| line.strip_prefix(&format!("qxdp_{name} "))?.parse().ok());
        value.unwrap_or_else(|| panic!("no {name} in {page}"))
    })
}

/// The BPF links that a process holds on devices. One that has left its hook can never return.
pub(crate) fn hooks(server: &Process) -> BTreeSet<String> {
    let descriptors = fs::read_dir(format!("/proc/{}/fdinfo", server.id())).unwrap();
    descriptors
        .filter_map(|entry| fs::read_to_string(entry.ok()?.path()).ok())
        .filter(|info| info.contains("link_type:\txdp") && !info.contains("ifindex:\t0\n"))
        .filter_map(|info| Some(info.lines().find(|line| line.starts_with("link_id:"))?.into()))
        .collect()
}

/// Upgrades `count` times under load, or as often as `QXDP_UPGRADES` says.
pub(crate) fn upgrade_under_load(lab: &Lab, mode: &str, workers: u32, count: u64, pause: Duration) {
    let count = std::env::var("QXDP_UPGRADES").map_or(count, |count| count.parse().unwrap());
    let site = Site::new();
    let flags = format!("--xdp-mode {mode} --workers {workers}");
    let mut newest = start(&site, lab, &flags);
    lab.wait_for_carrier().unwrap();
    let hook = hooks(&newest);
    let mut program = lab.server.xdp_program("eth0");
    assert_eq!(hook.len(), 1);
    let load = Load::start(&site, &lab.client, pause);

    let mut older = Vec::new();
    let mut times = Vec::new();
    let mut forwarded = 0;
    for _ in 0..count {
        let [before] = scrape(lab, ["handover_generation"]);
        let began = Instant::now();
        older.push(std::mem::replace(&mut newest, start(&site, lab, &flags)));
        eventually("the new process has traffic on AF_XDP", || {
            let [generation, received, sent] = scrape(
                lab,
                ["handover_generation", "rx_xdp_packets_total", "tx_xdp_packets_total"],
            );
            generation != before && received > 0 && sent > 0
        });
        times.push(began.elapsed());
        assert!(newest.output().contains(&format!("in {mode} mode")));
        assert_eq!(hooks(&newest), hook, "the hook was left empty");
        let earlier = std::mem::replace(&mut program, lab.server.xdp_program("eth0"));
        assert!(program.is_some() && program != earlier);
        load.assert_served();
        let [passed, dropped, failures] = scrape(
            lab,
            ["handover_forwarded_total", "handover_dropped_total", "handover_failures_total"],
        );
        assert_eq!((dropped, failures), (0, 0));
        forwarded += passed;
    }
    assert!(
        older[0].is_running() && forwarded > 0,
        "the first process should still have its download"
    );
    let tally = load.finish();
    for server in older {
        let log = server.finish().success().stderr;
        assert!(
            log.contains("a new process has taken over") && !log.contains("serves again"),
            "{log}"
        );
    }
    eventually("the older processes are forgotten", || {
        scrape(lab, ["handover_older_processes"]) == [0]
    });
    newest.signal("TERM");
    newest.finish().success();
    eventually("the hook is empty", || lab.server.xdp_program("eth0").is_none());

    times.sort();
    let median = times[times.len() / 2];
    let longest = times[times.len() - 1];
    println!(
        "{count} upgrades, {workers} workers, {mode}: from the start to AF_XDP {median:?}, at most {longest:?}; {forwarded} forwarded; {tally}"
    );
}

//! A seeded walk through versions with random flags, signals and stalls, under load.
//!
//! No request may fail, and no version may be refused. `QXDP_SEED` picks another walk, and
//! `QXDP_UPGRADES` the number of its steps.

use std::{env, thread, time::Duration};

use fastrand::Rng;
use qxdp_lab::{Process, eventually};

use super::{
    PAUSE,
    chain::scrape,
    load::Load,
    service::{HeldDownload, Service},
};

const STEPS: u64 = 24;
/// The kinds of message that every handover has, with or without an interface.
const MESSAGE_KINDS: [u8; 9] = [1, 2, 4, 8, 9, 10, 13, 14, 15];
/// Until it has sent this kind of message, a successor has taken nothing.
const TAKEN: u8 = 9;

/// What may differ between two versions. The load's own ports are in all of them.
#[derive(Clone, Debug)]
struct Flags {
    workers: usize,
    xdp_mode: Option<&'static str>,
    has_second_address: bool,
    has_second_redirect: bool,
    keys: String,
}

impl Flags {
    fn random(rng: &mut Rng) -> Self {
        let keys = match rng.u8(..4) {
            0 => String::new(),
            1 => "--lb-host-id 002a --lb-key-file lb.key".into(),
            _ => format!("--state-dir state-{}", rng.u8(..)),
        };
        Self {
            workers: rng.usize(1..=4),
            xdp_mode: rng.choice([None, Some("native"), Some("auto"), Some("generic")]).unwrap(),
            has_second_address: rng.bool(),
            has_second_redirect: rng.bool(),
            keys,
        }
    }

    fn line(&self) -> String {
        let mut line = format!(
            "--listen [::]:4433 --tcp --redirect 0.0.0.0:8080 --metrics 0.0.0.0:9100 --workers {} {}",
            self.workers, self.keys
        );
        if let Some(mode) = self.xdp_mode {
            line += &format!(" --interface eth0 --xdp-mode {mode}");
        }
        if self.has_second_address {
            line += " --listen [::]:4434";
        }
        if self.has_second_redirect {
            line += " --redirect 0.0.0.0:8081";
        }
        line
    }
}

struct Walk {
    rng: Rng,
    /// Every version that has taken over, in order.
    versions: Vec<(Flags, Process)>,
    downloads: Vec<HeldDownload>,
    service: Service,
}

impl Walk {
    fn step(&mut self, load: &Load) {
        match self.rng.u8(..10) {
            0..3 => {
                let flags = Flags::random(&mut self.rng);
                self.start(flags);
            }
            3..5 => {
                let earlier = self.rng.usize(..self.versions.len());
                self.start(self.versions[earlier].0.clone());
            }
            5..7 => self.fail_a_successor(load),
            7 => {
                println!("SIGHUP to all");
                for (_, server) in &mut self.versions {
                    server.signal("HUP");
                }
            }
            8 => self.stall_a_version(),
            _ if self.downloads.is_empty() => {}
            _ => {
                println!("a download ends");
                let index = self.rng.usize(..self.downloads.len());
                self.downloads.remove(index).assert_finishes_whole();
            }
        }
    }

    fn start(&mut self, flags: Flags) {
        println!("starting {flags:?}");
        let server = self.service.start(&flags.line());
        if self.rng.bool() {
            let port = if flags.has_second_address { 4434 } else { 4433 };
            self.downloads.push(self.service.hold(port));
        }
        self.versions.push((flags, server));
    }

    fn fail_a_successor(&mut self, load: &Load) {
        let flags = Flags::random(&mut self.rng);
        let kind = self.rng.choice(MESSAGE_KINDS).unwrap();
        let signal = self.rng.choice(["KILL", "TERM"]).unwrap();
        println!("SIG{signal} before message {kind} to {flags:?}");
        let [failures] = scrape(&self.service.lab, ["handover_failures_total"]);
        let (mut successor, relay) = self.service.interrupt(&flags.line(), kind);
        if kind < TAKEN {
            successor.signal("STOP");
            load.assert_served();
        }
        successor.signal(signal);
        successor.signal("CONT");
        successor.finish();
        drop(relay);
        eventually("the failure is counted", || {
            scrape(&self.service.lab, ["handover_failures_total"]) == [failures + 1]
        });
    }

    fn stall_a_version(&mut self) {
        let back = self.rng.usize(..self.versions.len().min(3));
        println!("stalling the version {back} before the newest");
        let (_, server) = self.versions.iter_mut().nth_back(back).unwrap();
        server.signal("STOP");
        thread::sleep(Duration::from_millis(self.rng.u64(..500)));
        server.signal("CONT");
    }

    /// The ports that the load does not use are open just if the newest version has them.
    fn assert_optional_ports(&self) {
        let (flags, _) = self.versions.last().unwrap();
        if flags.has_second_address {
            self.service.assert_serves_quic(4434);
            self.service.assert_serves_tcp("https://:4434");
        } else {
            self.service.assert_refuses_tcp(4434);
        }
        if flags.has_second_redirect {
            self.service.assert_serves_tcp("http://:8081");
        } else {
            self.service.assert_refuses_tcp(8081);
        }
    }
}

#[test]
#[ignore = "needs root"]
fn no_request_fails_and_no_version_is_refused_on_a_random_walk() {
    let setting = |name, default| env::var(name).map_or(default, |text| text.parse().unwrap());
    let seed = setting("QXDP_SEED", 1);
    println!("QXDP_SEED={seed}");
    let service = Service::new();
    service.site.shell("openssl rand -hex 16 > lb.key");
    let mut rng = Rng::with_seed(seed);
    let first = Flags::random(&mut rng);
    let mut walk = Walk { rng, versions: Vec::new(), downloads: Vec::new(), service };
    walk.start(first);

    let load = Load::start(&walk.service.site, &walk.service.lab.client, 2 * PAUSE);
    for _ in 0..setting("QXDP_UPGRADES", STEPS) {
        walk.step(&load);
        load.assert_served();
        walk.assert_optional_ports();
    }
    load.finish();
    for download in walk.downloads {
        download.assert_finishes_whole();
    }
    walk.versions.last_mut().unwrap().1.signal("TERM");
    for (_, server) in walk.versions {
        server.finish().success();
    }
}

//! A NIC that other XDP programs and other processes use too.

use std::{fs, thread, time::Duration};

use qxdp_lab::{BpfFs, Lab, Process, eventually, new_user};
use serde_json::{Value, json};

use crate::site::{CAPABILITIES, Site, as_user, assert_fails, metric, stop_fast};

const GUIDE: &str = include_str!("../../../../docs/sharing.md");
/// All that these programs need of libbpf's header.
const HELPERS: &str = r#"
#define SEC(name) __attribute__((section(name), used))
#define __uint(name, value) int (*name)[value]
#define __type(name, type) typeof(type) *name
static long (*bpf_tail_call)(void *, void *, __u32) = (void *)12;
"#;
/// Lets nothing of IPv4 through.
const WALL: &str = r#"
#include <linux/bpf.h>
#include <bpf/bpf_helpers.h>
SEC("xdp") int wall(struct xdp_md *ctx) {
    unsigned char *frame = (void *)(long)ctx->data;
    if (frame + 14 > (unsigned char *)(long)ctx->data_end) return XDP_DROP;
    return frame[12] == 8 && frame[13] == 0 ? XDP_DROP : XDP_PASS;
}
"#;
const URL: &str = "https://192.0.2.1:4433/synthetic/4M";

/// Compiles `source` to `NAME.o`.
fn compile(site: &Site, name: &str, source: &str) {
    fs::create_dir_all(site.path("include/bpf")).unwrap();
    fs::write(site.path("include/bpf/bpf_helpers.h"), HELPERS).unwrap();
    fs::write(site.path(&format!("{name}.c")), source).unwrap();
    site.shell(&format!(
        "clang -O2 -g -target bpf -Iinclude -I/usr/include/$(uname -m)-linux-gnu -c {name}.c"
    ));
}

/// The guide's first block of this language that holds `text`, with its files in the site.
fn from_guide(language: &str, text: &str) -> String {
    let start = format!("```{language}\n");
    let mut blocks = GUIDE.split(&start).skip(1).filter_map(|rest| rest.split("```").next());
    let block = blocks.find(|block| block.contains(text)).unwrap();
    block.replace("/sys/fs/bpf", "bpf")
}

fn run(site: &Site, lab: &Lab, script: &str) {
    lab.server.run(&format!("cd '{}'; {script}", site.path("").display()));
}

fn answers_ping(lab: &Lab) -> bool {
    lab.client.try_run("ping -c 1 -W 1 192.0.2.1").is_ok()
}

#[test]
#[ignore = "needs root"]
fn the_next_program_gets_all_that_ours_passes() {
    let lab = Lab::with_queues(2);
    let site = Site::new();
    let _bpf = BpfFs::new(site.path("bpf"));
    for (name, section, flags) in
        [("plain", "xdp", ""), ("frags", "xdp.frags", ""), ("shared", "xdp", "--queues 0-1")]
    {
        compile(&site, name, &WALL.replace("\"xdp\"", &format!("{section:?}")));
        run(&site, &lab, &format!("bpftool prog load {name}.o bpf/{name}"));
        let server =
            site.serve(&lab.server, &format!("--synthetic --next-program bpf/{name} {flags}"));
        site.get(&lab.client, URL);
        assert!(!answers_ping(&lab), "{name}");
        stop_fast(server);
        assert!(answers_ping(&lab));
    }
    for path in ["bpf/missing", "bpf", "cert.pem"] {
        let refused = site.run(
            Some(&lab.server),
            &format!("qxdp serve www --listen [::]:9 -i eth0 --fallback --next-program {path}"),
        );
        assert_fails(&refused, 2, "pin an XDP program there");
    }
}

#[test]
#[ignore = "needs root"]
fn auto_does_not_serve_without_the_next_program() {
    let lab = Lab::pair();
    let site = Site::new();
    let _bpf = BpfFs::new(site.path("bpf"));
    compile(&site, "wall", WALL);
    run(&site, &lab, "bpftool prog load wall.o bpf/wall; ip link add bridge0 up type bridge");
    let serve = "timeout 10 qxdp serve www --listen [::]:9 -i bridge0 --next-program bpf/wall";
    assert_fails(&site.run(Some(&lab.server), serve), 2, "next program runs only behind ours");
}

#[test]
#[ignore = "needs root"]
fn the_owner_of_the_hook_calls_our_pinned_program_as_the_guide_shows() {
    let lab = Lab::with_queues(2);
    let site = Site::new();
    let _bpf = BpfFs::new(site.path("bpf"));
    compile(&site, "owner", &from_guide("c", "bpf_tail_call"));
    run(&site, &lab, &from_guide("sh", "pinmaps"));
    let owner = lab.server.xdp_program("eth0");
    assert_fails(
        &site.run(Some(&lab.server), "qxdp serve www --listen [::]:9 -i eth0"),
        1,
        "--pin-program",
    );
    let elsewhere =
        site.run(Some(&lab.server), "qxdp serve www --listen [::]:9 -i eth0 --pin-program www");
    assert_fails(&elsewhere, 2, "not in a BPF file system");

    let start = || {
        let server =
            site.serve(&lab.server, "--synthetic --metrics 127.0.0.1:9100 --pin-program bpf/qxdp");
        site.get(&lab.client, URL);
        assert_eq!(metric(&lab.server, "rx_xdp_packets_total"), 0, "nobody calls it yet");
        run(&site, &lab, &from_guide("sh", "map update"));
        let slow = metric(&lab.server, "rx_kernel_packets_total");
        let sent =
            || ["xdp", "kernel"].map(|way| metric(&lab.server, &format!("tx_{way}_packets_total")));
        // A download takes the kernel for as long as the control thread waits for a core. The
        // client has a kernel socket, since its attaching would change our link and void the route.
        eventually("a whole download is sent on AF_XDP", || {
            let [xdp, kernel] = sent();
            site.run(Some(&lab.client), &format!("qxdp get -k --json {URL}")).success();
            let [xdp_after, kernel_after] = sent();
            xdp_after > xdp + 2000 && kernel_after == kernel
        });
        assert!(metric(&lab.server, "rx_xdp_packets_total") > 10 && answers_ping(&lab));
        assert!(metric(&lab.server, "rx_kernel_packets_total") <= slow + 5);
        server
    };
    // The pins of a process that was killed are replaced.
    let mut killed = start();
    killed.signal("KILL");
    killed.finish();
    assert!(answers_ping(&lab) && site.path("bpf/qxdp/eth0_frags").exists());
    // The run as a whole is not judged, since its first download is meant to take the kernel.
    let mut stopped = start();
    stopped.signal("TERM");
    stopped.finish().success();
    assert!(!site.path("bpf/qxdp/eth0").exists() && answers_ping(&lab));
    assert_eq!(lab.server.xdp_program("eth0"), owner);
}

#[test]
#[ignore = "needs root"]
fn two_users_own_a_queue_each_and_either_can_exit_first() {
    let lab = Lab::with_queues(2);
    let site = Site::new();
    let users = [new_user(), new_user()];
    let start = |queue: u32| {
        let line = format!(
            "serve www --listen [::]:443{queue} -i eth0 --xdp-mode native --queues {queue} --synthetic --metrics 127.0.0.1:910{queue}"
        );
        let mut command =
            as_user(&site, &lab.server, users[queue as usize], &CAPABILITIES, 8 << 20, &line);
        let mut server = Process::spawn(&mut command);
        server.wait_for("through AF_XDP on eth0");
        server
    };
    // veth picks the queue by the flow, so sooner or later a client reaches each.
    let assert_serves = |queue: u32| {
        let count = |path: &str| -> u64 {
            let page = lab
                .server
                .run(&format!("curl -sf --noproxy '*' http://127.0.0.1:910{queue}/metrics"));
            let name = format!("qxdp_{path}_packets_total ");
            page.lines().find_map(|line| line.strip_prefix(&name)?.parse().ok()).unwrap()
        };
        let paths = ["rx_xdp", "rx_kernel", "tx_xdp"];
        let before = paths.map(count);
        eventually("clients have reached both queues", || {
            let get = format!("qxdp get -k --json https://192.0.2.1:443{queue}/synthetic/256K");
            site.run(Some(&lab.client), &get).success();
            paths.map(count).iter().zip(before).all(|(now, before)| *now > before + 3)
        });
    };

    let mut servers = [start(0), start(1)];
    let dispatcher = lab.server.xdp_program("eth0");
    assert_serves(0);
    assert_serves(1);
    for (flags, expected) in [("--queues 1", "holds queue 1 of eth0"), ("", "--queues")] {
        let third =
            site.run(Some(&lab.server), &format!("qxdp serve www --listen [::]:9 -i eth0 {flags}"));
        assert_fails(&third, 1, expected);
    }
    assert_fails(
        &site.run(Some(&lab.server), "qxdp serve www --listen [::]:9 -i eth0 --queues 2"),
        2,
        "choose from 0 to 1",
    );
    for (queue, signal) in [(0, "KILL"), (1, "TERM")] {
        servers[queue].signal(signal);
        eventually("it has exited", || !servers[queue].is_running());
        assert_serves(1 - queue as u32);
        servers[queue] = start(queue as u32);
        assert_serves(queue as u32);
        assert!(lab.server.xdp_program("eth0") == dispatcher && answers_ping(&lab));
    }
    drop(servers);
    eventually("the hook is empty", || lab.server.xdp_program("eth0").is_none());
}

#[test]
#[ignore = "needs root"]
fn the_doctor_prints_the_rule_that_keeps_some_queues_fast() {
    let lab = Lab::with_queues(4);
    let site = Site::new();
    let _server = site.serve(&lab.server, "--queues 0");
    let commands = |flags: &str| {
        let output =
            site.run(Some(&lab.server), &format!("qxdp doctor eth0 --json --port 443 {flags}"));
        let report: Value = serde_json::from_str(&output.success().stdout).unwrap();
        let checks = report["checks"].as_array().unwrap();
        checks.iter().find(|check| check["name"] == "flow_steering").unwrap()["value"]["commands"]
            .clone()
    };
    let expected = json!([
        "ethtool -K eth0 ntuple on",
        "ethtool -N eth0 flow-type udp4 dst-port 443 action 2",
        "ethtool -N eth0 flow-type udp6 dst-port 443 action 2",
    ]);
    assert_eq!(commands("--queues 2"), expected);
    let several = commands("--queues 1,3").to_string();
    assert!(
        several.contains("context new weight 0 1 0 1") && several.contains("443 context $context")
    );
    assert_eq!(commands("--queues 0-3"), json!([]));
    assert_eq!(site.run(Some(&lab.server), "qxdp doctor eth0").code, Some(1));
}

#[test]
#[ignore = "needs root"]
fn following_devices_leaves_the_rights_with_one_thread() {
    let lab = Lab::pair();
    let site = Site::new();
    lab.server.run("ip route add default via 192.0.2.2");
    let flags = "serve www --listen [::]:4433 -i auto --xdp-mode native --follow-devices --synthetic --cert cert.pem --key key.pem";
    let rights = ["net_raw", "net_admin", "bpf", "chown"];
    let mut server =
        Process::spawn(&mut as_user(&site, &lab.server, new_user(), &rights, 8 << 20, flags));
    server.wait_for("`auto` takes the devices of the default routes: eth0");
    server.wait_for("through AF_XDP on eth0");

    let mut privileged = Vec::new();
    for thread in fs::read_dir(format!("/proc/{}/task", server.id())).unwrap() {
        let status = fs::read_to_string(thread.unwrap().path().join("status")).unwrap();
        let field = |name| {
            status.lines().find_map(|line| line.strip_prefix(name)).unwrap().trim().to_owned()
        };
        let held = u64::from_str_radix(&field("CapPrm:"), 16).unwrap();
        privileged.extend((held != 0).then(|| (field("Name:"), held)));
    }
    assert_eq!(privileged, [("qxdp-binder".into(), 1 << 12 | 1 << 13 | 1 << 39)]);

    lab.server.run("ip link delete eth0");
    lab.server.connect("eth0", &lab.client, "eth0", 2).unwrap();
    let lab = Lab::direct(lab.server, lab.client).unwrap();
    server.wait_for("bound 2 queues in native mode");
    site.get(&lab.client, URL);
    stop_fast(server);
}

#[test]
#[ignore = "needs root"]
fn waiting_for_a_hook_names_its_holder_once_and_never_advises_taking_it_off() {
    let lab = Lab::pair();
    let site = Site::new();
    // Unlike `qxdp serve`, this holder keeps all its capabilities, which hides it from a thread
    // that has fewer.
    let _holder = lab.server.within(|| quinn_xdp::Interface::open("eth0")).unwrap();
    let flags = "serve www --listen [::]:4434 -i eth0 --follow-devices --fallback";
    let limited_root = "setpriv --bounding-set -all,+net_raw,+net_admin,+bpf --pdeathsig keep";
    let waiters = [
        site.command(Some(&lab.server), &format!("qxdp {flags}")),
        site.command(Some(&lab.server), &format!("{limited_root} qxdp {flags}")),
        as_user(&site, &lab.server, new_user(), &CAPABILITIES, 8 << 20, flags),
    ];
    for mut command in waiters {
        let mut waiter = Process::spawn(&mut command);
        waiter.wait_for("listening on");
        // The first retry comes within a second.
        thread::sleep(Duration::from_secs(2));
        let log = waiter.output();
        assert!(!log.contains("xdp off") && log.matches("already runs").count() == 1, "{log}");
        waiter.signal("TERM");
        waiter.finish().success();
    }
}

#[test]
#[ignore = "needs root"]
fn auto_binds_nothing_under_an_owner_in_generic_mode() {
    let lab = Lab::pair();
    let site = Site::new();
    let _bpf = BpfFs::new(site.path("bpf"));
    compile(&site, "owner", &from_guide("c", "bpf_tail_call"));
    let mut early = site.serve(&lab.server, "--pin-program bpf/early");
    run(&site, &lab, &from_guide("sh", "pinmaps").replace(" xdp ", " xdpgeneric "));
    early.wait_for("held in generic mode");
    eventually("its program is unpinned", || !site.path("bpf/early/eth0").exists());
    early.signal("TERM");
    early.finish().success();

    let line = "qxdp serve www --listen [::]:4434 -i eth0 --pin-program bpf/qxdp";
    let mut server = Process::spawn(&mut site.command(Some(&lab.server), line));
    assert!(server.wait_for("listening on").contains("through a kernel socket"));
    assert!(server.output().contains("held in generic mode"), "{}", server.output());
    site.serve(&lab.server, "--pin-program bpf/qxdp --xdp-mode generic");
}

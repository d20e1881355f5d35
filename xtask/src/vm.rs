//! Runs tests inside QEMU, for real drivers and other kernels. It needs neither KVM nor root.
//!
//! A guest sees the host's files read-only and has no link to any network. Its NICs come in
//! pairs that are joined only to each other: within QEMU, in a namespace of QEMU's own, or by a
//! relay in this program.

pub(crate) mod debian;
pub(crate) mod machine;
mod slow_wire;

use std::{
    io::{BufRead, BufReader},
    os::fd::AsRawFd,
    path::Path,
    process::{Child, Command, Stdio},
    sync::mpsc,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};

use crate::{
    harness,
    shell::{cargo, executables, is_root},
    system,
};
use debian::Kernel;
use machine::{BOOT_ATTEMPTS, BOOT_TIME, VIRTIO};

/// The name of the test programs that run only in a guest.
pub(crate) const GUEST_TESTS: &str = "guest";
/// The name of the modules of unit tests that run only in a guest.
pub(crate) const GUEST_MODULE: &str = "in_a_guest";
/// The variables that reach the tests in a guest.
const PASSED_ON: [&str; 2] = ["QXDP_UPGRADES", harness::LIMIT_VARIABLE];

const DRIVER_TESTS: &str = "quinn-xdp/tests/guest/main.rs";
const COMMAND_TESTS: &str = "cli/tests/guest/main.rs";
const TCP_TESTS: &str = "tcp/tests/guest/main.rs";
const SOCKET_TESTS: &str = "udp/tests/socket/main.rs";
const UNIT_TESTS: &str = "device/src/lib.rs";

/// The older guests share the socket tests between them, since emulation is slow. Those left out take
/// minutes, or test nothing of the kernel's, or cannot be set up: Linux 6.1 in a guest does not take
/// in the test's ICMP redirect.
const ON_6_1: &str = "calls::both_families devices:: differential:: filter:: packets:: paths:: netfilter:: \
                      leases::a_limit leases::a_prefix leases::in_a_guest::a_frame \
                      --skip a_million --skip 100_000 --skip that_was_redirected";
const ON_6_12: &str = "calls::a_burst calls::both_families devices::a_jumbo devices::auto_ \
                       differential:: overload:: peers::a_new_peer_with polling:: \
                       jumbo::the_calls jumbo::an_unread leases::a_limit leases::with_the_policy \
                       netfilter::a_flow_that_was_translated netfilter::replies_to";
const GUESTS: [Guest; 3] = [
    Guest {
        name: "newest",
        suite: debian::NEWEST,
        series: "",
        tests: &[
            (DRIVER_TESTS, "--skip stepping_down"),
            (COMMAND_TESTS, ""),
            (TCP_TESTS, ""),
            (UNIT_TESTS, GUEST_MODULE),
            (SOCKET_TESTS, GUEST_MODULE),
        ],
        // Each of these has a twin in the sample, on the other driver or with other queues.
        beyond_sample: "never_read_cuts_nobody_off::igb_with_one never_read_cuts_nobody_off::virtio_with_four \
                        server_cuts_nobody_off::igb_with_four server_cuts_nobody_off::virtio_with_one \
                        igb::a_kernel_socket igb::a_link_reset igb::busy_polling igb::closing \
                        igb_offers_no igb_moves_files_both igb::forced igb::full_rings virtio::a_small_fill virtio::lone_packets",
    },
    Guest {
        name: "6.12",
        suite: "bookworm-backports",
        series: "6.12.",
        tests: &[(DRIVER_TESTS, "stepping_down"), (SOCKET_TESTS, ON_6_12)],
        beyond_sample: "calls::a_burst peers:: polling::a_ overload::the_counters",
    },
    Guest {
        name: "6.1",
        suite: "bookworm",
        series: "6.1.",
        tests: &[(DRIVER_TESTS, "stepping_down"), (SOCKET_TESTS, ON_6_1)],
        beyond_sample: "netfilter::a_flow_outlives netfilter::a_flow_that_is netfilter::a_stateful \
                        netfilter::nat_ netfilter::no_reply netfilter::rules_that netfilter::what_we \
                        devices::an_interface devices::bad_options devices::every_queue \
                        devices::a_link_that paths::a_neighbour paths::a_flushed packets::a_f",
    },
];

/// Joins two taps in the namespace that it runs in, and then runs its arguments.
///
/// QEMU gives virtio-net several queues only on a tap.
const TAPS: &str = "
    echo 1 > /proc/sys/net/ipv6/conf/default/disable_ipv6
    ip link add cable mtu 9000 up type bridge mcast_snooping 0
    for tap in tap0 tap1; do
        ip tuntap add $tap mode tap multi_queue vnet_hdr
        ip link set $tap mtu 9000 master cable up
    done
    exec \"$@\"";

/// Kernel warnings that say nothing of our code.
const HARMLESS: [&str; 5] = [
    "enabling UDP RSS",
    "speed changed to 0 on port",
    "will operate in a slower locked tx mode",
    "hrtimer: interrupt took",
    "clocksource",
];

struct Guest {
    name: &'static str,
    suite: &'static str,
    /// How the kernel's version starts.
    series: &'static str,
    /// Test programs, by the end of their source's path, with their arguments.
    tests: &'static [(&'static str, &'static str)],
    /// Filters for the tests that [`sample`] leaves out.
    beyond_sample: &'static str,
}

/// Runs the named guests, or all. `QXDP_VM_FILTER` replaces the arguments of their test programs.
pub(crate) fn run(names: &[&str]) -> Result<()> {
    run_guests(names, false)
}

/// Runs every guest, with about half of the tests' time.
pub(crate) fn sample() -> Result<()> {
    run_guests(&[], true)
}

fn run_guests(names: &[&str], is_sample: bool) -> Result<()> {
    if let Some(name) = names.iter().find(|name| GUESTS.iter().all(|guest| guest.name != **name)) {
        bail!("there is no guest {name:?}: use newest, 6.12 or 6.1");
    }
    system::install(&[system::BUILD, system::LAB, system::GUEST, machine::PACKAGES].concat())?;
    let harness = quote(&harness::program()?.to_string_lossy());
    let mut build = cargo();
    build.args(["test", "--workspace", "--no-run", "--lib"]);
    let built = executables(build.args(["--test", GUEST_TESTS, "--test", "socket"]))?;
    let tools = debian::tools()?;

    let mut prepared = Vec::new();
    for guest in GUESTS.iter().filter(|guest| names.is_empty() || names.contains(&guest.name)) {
        let kernel = debian::kernel(guest.suite, guest.series)?;
        let mut script = String::new();
        for name in PASSED_ON {
            if let Ok(value) = std::env::var(name) {
                script += &format!("export {name}={}\n", quote(&value));
            }
        }
        for (program, arguments) in guest.tests {
            let built = built
                .iter()
                .find(|built| {
                    built["target"]["src_path"].as_str().is_some_and(|path| path.ends_with(program))
                })
                .context("a test program is missing")?;
            let path = quote(built["executable"].as_str().unwrap_or_default());
            let skipped = guest.beyond_sample.split(' ').filter(|_| is_sample);
            let arguments = skipped.fold(arguments.to_string(), |all, it| all + " --skip " + it);
            let arguments = std::env::var("QXDP_VM_FILTER").unwrap_or(arguments);
            script += &format!("run {harness} {} {path} {arguments}\n", harness::COMMAND);
        }
        prepared.push((guest.name, kernel, script));
    }
    // Guests mostly wait on emulated timers, so they run side by side.
    let failures: Vec<String> = thread::scope(|scope| {
        let start = |(name, kernel, script): &'_ (&'static str, Kernel, String)| {
            test(name, &tools, kernel, script).err().map(|error| format!("{name}: {error:#}"))
        };
        let running: Vec<_> =
            prepared.iter().map(|guest| scope.spawn(move || start(guest))).collect();
        running
            .into_iter()
            .filter_map(|guest| guest.join().unwrap_or(Some("xtask panicked".into())))
            .collect()
    });
    ensure!(failures.is_empty(), "{}", failures.join("\n"));
    Ok(())
}

fn test(name: &str, tools: &Path, kernel: &Kernel, script: &str) -> Result<()> {
    let scratch = tempfile::tempdir()?;
    let initramfs = machine::initramfs(scratch.path(), tools, kernel, script)?;
    for _ in 0..BOOT_ATTEMPTS {
        let verdict = boot(name, tools, kernel, &initramfs)?;
        if verdict.ready {
            return verdict.check();
        }
        println!("[{name}] the guest did not boot");
    }
    bail!("the guest did not boot in {BOOT_ATTEMPTS} attempts");
}

fn boot(name: &str, tools: &Path, kernel: &Kernel, initramfs: &Path) -> Result<Verdict> {
    let mut qemu = qemu(tools, kernel, initramfs, name == GUESTS[0].name)?;
    let (sender, lines) = mpsc::channel();
    let console = BufReader::new(qemu.stdout.take().context("no console")?);
    thread::spawn(move || {
        console.split(b'\n').map_while(Result::ok).try_for_each(|line| sender.send(line))
    });

    let mut verdict = Verdict::default();
    let started = Instant::now();
    while let Ok(line) = lines.recv_timeout(verdict.patience(started.elapsed())) {
        let line = String::from_utf8_lossy(&line);
        println!("[{name}] {}", line.trim_end());
        verdict.read(line.trim_end());
    }
    _ = qemu.kill();
    qemu.wait()?;
    Ok(verdict)
}

/// QEMU does not return the guest's exit status, so the console decides.
#[derive(Default)]
struct Verdict {
    /// The guest has booted, and is about to run its first test.
    ready: bool,
    passed: bool,
    finished: bool,
    warning: Option<String>,
}

impl Verdict {
    /// How long to wait for the next line from a guest of this age.
    fn patience(&self, age: Duration) -> Duration {
        let limit = if self.ready { 6 * harness::time_limit() } else { BOOT_TIME };
        // A guest that prints nothing for this long has hung, since no test may take as long.
        let silence = harness::time_limit() + Duration::from_secs(60);
        silence.min(limit.saturating_sub(age))
    }

    fn read(&mut self, line: &str) {
        self.ready |= line == "guest ready";
        let splat = ["WARNING: CPU", "BUG:", "Call Trace:", "Kernel panic"]
            .iter()
            .any(|mark| line.contains(mark));
        let logged = line.starts_with("kernel warning: ")
            && !HARMLESS.iter().any(|text| line.contains(text));
        if splat || logged {
            self.warning.get_or_insert(line.into());
        }
        if let Some(status) = line.strip_prefix("guest finished with status ") {
            (self.finished, self.passed) = (true, status == "0");
        }
    }

    fn check(self) -> Result<()> {
        if let Some(warning) = self.warning {
            bail!("the kernel logged a warning: {warning}");
        }
        ensure!(self.finished, "the guest hung or died before its tests ended");
        ensure!(self.passed, "a test failed");
        Ok(())
    }
}

/// Starts QEMU. Only the newest guest has the failover device and the slow wires.
fn qemu(tools: &Path, kernel: &Kernel, initramfs: &Path, is_newest: bool) -> Result<Child> {
    let mut command = Command::new("unshare");
    command
        .args((!is_root()).then_some("--map-root-user"))
        .args(["--net", "sh", "-ec", TAPS, "sh"])
        .arg(machine::emulator(tools));
    machine::configure(&mut command, tools, kernel, initramfs)?;
    command.args(["-cpu", "max", "-smp", "2"]).stdin(Stdio::null());

    let mut id = 0;
    let mut add_nic = |model: &str, backend: &str, pair: usize, end: usize| {
        let mac = format!("02:00:00:00:0{pair}:0{end}");
        command.args(["-netdev", &format!("{backend},id=net{id}")]);
        command.args(["-device", &format!("pcie-root-port,id=port{id},chassis={}", id + 1)]);
        command
            .args(["-device", &format!("{model},netdev=net{id},bus=port{id},romfile=,mac={mac}")]);
        id += 1;
    };
    for (pair, model) in [VIRTIO, "igb"].into_iter().enumerate() {
        for end in 0..2 {
            add_nic(model, &format!("hubport,hubid={pair}"), pair, end);
        }
    }
    for end in 0..2 {
        let tap = format!("tap,ifname=tap{end},queues=4,script=no,downscript=no");
        add_nic(&format!("{VIRTIO},mq=on,vectors=10"), &tap, 2, end);
    }
    // These stay open until QEMU has inherited them.
    let mut sockets = Vec::new();
    if is_newest {
        // A virtio-net device that hands its traffic to the NIC with its MAC address, and their peer.
        for (model, end) in [(&*format!("{VIRTIO},failover=on"), 0), ("igb", 0), (VIRTIO, 1)] {
            add_nic(model, "hubport,hubid=3", 3, end);
        }
        for (pair, bits_per_second) in [(4, 3_000_000), (5, 12_000_000)] {
            for (end, socket) in slow_wire::lay(bits_per_second)?.into_iter().enumerate() {
                add_nic(VIRTIO, &format!("socket,fd={}", socket.as_raw_fd()), pair, end);
                sockets.push(socket);
            }
        }
    }
    Ok(command.spawn()?)
}

fn quote(word: &str) -> String {
    format!("'{}'", word.replace('\'', r"'\''"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_guest_that_prints_but_never_boots_is_given_up_early() {
        let mut verdict = Verdict::default();
        verdict.read("rcu: INFO: rcu_preempt detected stalls on CPUs/tasks:");
        assert_eq!(verdict.patience(BOOT_TIME), Duration::ZERO);
        verdict.read("guest ready");
        assert!(verdict.patience(BOOT_TIME) > harness::time_limit());
        assert_eq!(verdict.patience(6 * harness::time_limit()), Duration::ZERO);
    }

    #[test]
    fn a_failed_test_a_hang_and_a_warning_each_fail_the_run() {
        let judge = |console: &str| {
            let mut verdict = Verdict::default();
            console.lines().for_each(|line| verdict.read(line));
            verdict.check().map_err(|error| error.to_string()).err().unwrap_or_default()
        };
        assert_eq!(
            judge("kernel warning: hrtimer: interrupt took 5 ns\nguest finished with status 0"),
            ""
        );
        assert_eq!(judge("guest finished with status 1"), "a test failed");
        assert!(judge("running 5 tests").contains("hung"));
        for warning in [
            "[ 3.1] WARNING: CPU: 0 PID: 1 at net/xdp/xsk.c",
            "kernel warning: igb: Detected Tx Unit Hang",
        ] {
            assert!(judge(&format!("{warning}\nguest finished with status 0")).contains(warning));
        }
    }
}

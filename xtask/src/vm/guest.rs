//! Boots a guest with its NICs, and decides from its console whether its tests passed.
//!
//! A guest has no link to any network. Its NICs come in pairs that are joined only to each other:
//! within QEMU, in a namespace of QEMU's own, or by a relay in this program.

use std::{
    os::fd::{AsRawFd, OwnedFd},
    process::Command,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};
use qxdp_lab::qemu::{BOOT_ATTEMPTS, Console, Machine, VIRTIO};

use super::{plan::Guest, slow_wire};
use crate::{
    harness,
    shell::{is_root, path_with},
};

/// A guest that is not ready in this time is started again.
const BOOT_TIME: Duration = Duration::from_secs(150);
/// All of a guest's tests together may take this many times the limit for one.
const LIMITS_FOR_A_GUEST: u32 = 10;

/// Joins two taps in the namespace that it runs in, and then runs its arguments.
///
/// QEMU gives virtio-net several queues only on a tap.
const JOIN_TAPS: &str = "
    echo 1 > /proc/sys/net/ipv6/conf/default/disable_ipv6
    ip link add cable mtu 9000 up type bridge mcast_snooping 0
    for tap in tap0 tap1; do
        ip tuntap add $tap mode tap multi_queue vnet_hdr
        ip link set $tap mtu 9000 master cable up
    done
    exec \"$@\"";

/// A console line with one of these shows that the kernel has hit a bug.
const KERNEL_BUGS: [&str; 4] = ["WARNING: CPU", "BUG:", "Call Trace:", "Kernel panic"];
/// Kernel warnings that say nothing of our code.
const HARMLESS_WARNINGS: [&str; 5] = [
    "enabling UDP RSS",
    "speed changed to 0 on port",
    "will operate in a slower locked tx mode",
    "hrtimer: interrupt took",
    "clocksource",
];

/// Runs `script` in the guest, and prints the console.
pub(super) fn run(guest: &Guest, machine: &Machine, script: &str) -> Result<()> {
    for _ in 0..BOOT_ATTEMPTS {
        let verdict = boot(guest, machine, script)?;
        if verdict.is_ready {
            return verdict.check();
        }
        println!("[{}] the guest did not boot", guest.name);
    }
    bail!("the guest did not boot in {BOOT_ATTEMPTS} attempts");
}

fn boot(guest: &Guest, machine: &Machine, script: &str) -> Result<Verdict> {
    let scratch = tempfile::tempdir()?;
    let mut qemu = Command::new("unshare");
    if !is_root() {
        qemu.arg("--map-root-user");
    }
    qemu.env("PATH", path_with(&[]));
    qemu.args(["--net", "sh", "-ec", JOIN_TAPS, "sh"]).arg(machine.emulator());
    machine.configure(&mut qemu, scratch.path(), script)?;
    qemu.args(["-cpu", "max", "-smp", "2"]);
    let wire_ends = add_nics(&mut qemu, guest)?;
    let console = Console::start(&mut qemu).context("cannot start QEMU")?;
    // QEMU has inherited these descriptors.
    drop(wire_ends);

    let mut verdict = Verdict::default();
    let started = Instant::now();
    while let Some(line) = console.read_line(verdict.line_timeout(started.elapsed())) {
        println!("[{}] {line}", guest.name);
        verdict.read(&line);
    }
    Ok(verdict)
}

/// Returns the descriptors that must stay open until QEMU has started.
fn add_nics(qemu: &mut Command, guest: &Guest) -> Result<Vec<OwnedFd>> {
    let mut id = 0;
    // The tests find a NIC by its MAC address, which holds the numbers of its pair and its end.
    let mut add_nic = |model: &str, backend: &str, pair: usize, end: usize| {
        let mac = format!("02:00:00:00:0{pair}:0{end}");
        qemu.args(["-netdev", &format!("{backend},id=net{id}")]);
        qemu.args(["-device", &format!("pcie-root-port,id=port{id},chassis={}", id + 1)]);
        qemu.args(["-device", &format!("{model},netdev=net{id},bus=port{id},romfile=,mac={mac}")]);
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

    let mut wire_ends = Vec::new();
    if guest.has_further_nics {
        // The failover device hands its traffic to the igb, which has the same MAC address.
        add_nic(&format!("{VIRTIO},failover=on"), "hubport,hubid=3", 3, 0);
        add_nic("igb", "hubport,hubid=3", 3, 0);
        add_nic(VIRTIO, "hubport,hubid=3", 3, 1);
        for (pair, bits_per_second) in [(4, 3_000_000), (5, 12_000_000)] {
            for (end, socket) in slow_wire::lay(bits_per_second)?.into_iter().enumerate() {
                add_nic(VIRTIO, &format!("socket,fd={}", socket.as_raw_fd()), pair, end);
                wire_ends.push(socket);
            }
        }
    }
    Ok(wire_ends)
}

/// What the console has shown so far. QEMU does not return the guest's exit status.
#[derive(Default)]
struct Verdict {
    /// The guest has booted, and is about to run its first test.
    is_ready: bool,
    /// The script's exit status, once it has ended.
    status: Option<String>,
    /// The kernel's first complaint.
    warning: Option<String>,
}

impl Verdict {
    /// How long to wait for the next line from a guest of this age.
    fn line_timeout(&self, age: Duration) -> Duration {
        let test_limit = harness::time_limit();
        let lifetime = if self.is_ready { LIMITS_FOR_A_GUEST * test_limit } else { BOOT_TIME };
        // A guest that prints nothing for this long has hung, since no test may take as long.
        let silence = test_limit + Duration::from_secs(60);
        silence.min(lifetime.saturating_sub(age))
    }

    fn read(&mut self, line: &str) {
        self.is_ready |= line == "guest ready";
        let has_any = |marks: &[&str]| marks.iter().any(|mark| line.contains(mark));
        let is_warning = line.starts_with("kernel warning: ") && !has_any(&HARMLESS_WARNINGS);
        if is_warning || has_any(&KERNEL_BUGS) {
            self.warning.get_or_insert(line.into());
        }
        if let Some(status) = line.strip_prefix("guest finished with status ") {
            self.status = Some(status.into());
        }
    }

    fn check(self) -> Result<()> {
        if let Some(warning) = self.warning {
            bail!("the kernel logged a warning: {warning}");
        }
        let status = self.status.context("the guest hung or died before its tests ended")?;
        ensure!(status == "0", "a test failed");
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_guest_that_prints_but_never_boots_is_given_up_early() {
        let mut verdict = Verdict::default();
        verdict.read("rcu: INFO: rcu_preempt detected stalls on CPUs/tasks:");
        assert_eq!(verdict.line_timeout(BOOT_TIME), Duration::ZERO);
        verdict.read("guest ready");
        assert!(verdict.line_timeout(BOOT_TIME) > harness::time_limit());
        let lifetime = LIMITS_FOR_A_GUEST * harness::time_limit();
        assert_eq!(verdict.line_timeout(lifetime), Duration::ZERO);
    }

    #[test]
    fn a_failed_test_a_hang_and_a_warning_each_fail_the_run() {
        let judge = |console: &str| {
            let mut verdict = Verdict::default();
            for line in console.lines() {
                verdict.read(line);
            }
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

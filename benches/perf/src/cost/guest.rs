//! A guest whose instructions are counted. Each of its NICs is a tap in a private namespace.

use std::{
    fs::File,
    net::{Ipv4Addr, SocketAddr},
    path::Path,
    process::Command,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};
use qxdp_lab::{
    Host, Process,
    qemu::{BOOT_ATTEMPTS, Console, Machine, VIRTIO},
};
use tempfile::TempDir;

use super::{cases::Nic, monitor::Monitor};
use crate::{counters::Shares, testbed::TARGET};

/// Where a server in the guest listens.
pub(super) const INSIDE: SocketAddr = TARGET;
/// The address of the tap that is in use.
pub(super) const OUTSIDE: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 2);

/// The time for a boot or a command. Counting slows the emulator, above all on a busy machine.
const COMMAND_TIMEOUT: Duration = Duration::from_secs(300);
/// Without the string instructions' flags, a copy counts by the word and not by the byte.
const COUNTING_FLAGS: &str = "-smp 1 -icount shift=1 -cpu max,erms=off,fsrm=off";

pub(super) struct Guest {
    /// The namespace at the other end of the cables.
    pub(super) outside: Host,
    console: Console,
    monitor: Monitor,
    /// The NIC that has the guest's address.
    nic: Option<Nic>,
    /// This holds the disk's image and the monitor's socket.
    _scratch: TempDir,
}

impl Guest {
    /// The guest gets a copy of `folder` as its disk.
    pub(super) fn boot(machine: &Machine, folder: &Path) -> Result<Self> {
        let scratch = tempfile::tempdir()?;
        let image = scratch.path().join("disk.img");
        let socket = scratch.path().join("monitor");
        write_disk_image(folder, &image)?;
        let outside = Host::new()?;
        outside.try_run("echo 1 > /proc/sys/net/ipv6/conf/default/disable_ipv6")?;

        let mut qemu = outside.command(machine.emulator());
        machine.configure(&mut qemu, scratch.path(), include_str!("agent.sh"))?;
        qemu.args(COUNTING_FLAGS.split(' '));
        qemu.arg("-qmp").arg(format!("unix:{},server=on,wait=off", socket.display()));
        qemu.arg("-drive")
            .arg(format!("file={},format=raw,if=virtio,cache=unsafe", image.display()));
        for (nic, model) in [(Nic::Igb, "igb"), (Nic::Virtio, VIRTIO)] {
            let id = nic as u8;
            let tap = tap(nic);
            let mac = mac(nic);
            // The guest is slow, and the long queue keeps what is sent to it from being dropped.
            outside.try_run(&format!(
                "ip tuntap add {tap} mode tap vnet_hdr; ip link set {tap} txqueuelen 30000 up"
            ))?;
            qemu.arg("-netdev").arg(format!("tap,id={tap},ifname={tap},script=no,downscript=no"));
            qemu.arg("-device").arg(format!("pcie-root-port,id=port{id},chassis={}", id + 1));
            qemu.arg("-device")
                .arg(format!("{model},netdev={tap},bus=port{id},romfile=,mac={mac}"));
        }

        for _ in 0..BOOT_ATTEMPTS {
            let console = Console::start(&mut qemu).context("cannot start QEMU")?;
            if let Err(error) = await_status(&console) {
                eprintln!("the guest did not boot: {error:#}");
                continue;
            }
            let monitor = Monitor::connect(&socket)?;
            return Ok(Self { outside, console, monitor, nic: None, _scratch: scratch });
        }
        bail!("the guest did not boot in {BOOT_ATTEMPTS} attempts")
    }

    /// Runs a line in the shell of `agent.sh`, and returns its output.
    pub(super) fn run(&mut self, line: &str) -> Result<String> {
        self.console.write_line(line).context("the guest has ended")?;
        await_status(&self.console).with_context(|| format!("`{line}` in the guest"))
    }

    pub(super) fn instructions(&mut self) -> Result<u64> {
        self.monitor.instructions()
    }

    /// The interrupts so far of virtio-net's receive queues, its transmit queues, and the timer.
    pub(super) fn interrupts(&mut self) -> Result<[u64; 3]> {
        let table = self.run("cat /proc/interrupts")?;
        Ok(["-input.", "-output.", "Local timer"].map(|kind| {
            let rows = table.lines().filter(|row| row.contains(kind));
            rows.filter_map(|row| row.split_whitespace().nth(1)?.parse::<u64>().ok()).sum()
        }))
    }

    /// Moves both addresses to the cable of this NIC, which the guest then calls `nic`.
    pub(super) fn connect(&mut self, nic: Nic, segments: bool) -> Result<()> {
        if self.nic != Some(nic) {
            if let Some(former) = self.nic.replace(nic) {
                self.outside.try_run(&format!("ip address flush dev {}", tap(former)))?;
            }
            let tap = tap(nic);
            let mac = mac(nic);
            let inside = INSIDE.ip();
            // The guest's clock and the host's differ, so neighbours must not expire.
            let tap_mac = self.outside.try_run(&format!(
                "ip address add {OUTSIDE}/24 dev {tap}
                 ip neighbour replace {inside} lladdr {mac} dev {tap}
                 cat /sys/class/net/{tap}/address"
            ))?;
            self.run(&format!(
                "choose_nic {mac} && ip address add {inside}/24 dev nic && await_carrier && \
                 inside ip neighbour replace {OUTSIDE} lladdr {} dev nic",
                tap_mac.trim()
            ))?;
        }
        // QEMU's igb offers to segment UDP, but garbles it.
        let state = if segments { "on" } else { "off" };
        let features = self.run(&format!(
            "inside ethtool -K nic tx-udp-segmentation {state}; \
             inside ethtool -k nic | grep tx-udp-seg"
        ))?;
        ensure!(
            features.contains(&format!("tx-udp-segmentation: {state}")),
            "cannot turn {state} the NIC's UDP segmentation, which needs Linux 6.2 on the host"
        );
        Ok(())
    }

    /// Totals of both directions since the guest started.
    pub(super) fn traffic(&mut self) -> Result<Traffic> {
        let tap = tap(self.nic.context("no NIC is connected")?);
        // What the tap receives, the guest has sent.
        let sent_bytes = self.outside.device_counter(&tap, "rx_bytes")?;
        let sent_packets = self.outside.device_counter(&tap, "rx_packets")?;
        let received_packets = self.outside.device_counter(&tap, "tx_packets")?;
        let kernel_datagrams = udp_datagrams(&self.run("grep Udp: /proc/net/snmp")?)
            .context("cannot read the guest's UDP counters")?;
        Ok(Traffic { sent_bytes, sent_packets, received_packets, kernel_datagrams })
    }
}

/// What crossed the cable, as seen from the guest.
#[derive(Clone, Copy, Default)]
pub(super) struct Traffic {
    pub(super) sent_bytes: u64,
    pub(super) sent_packets: u64,
    pub(super) received_packets: u64,
    /// The datagrams that the guest's own UDP stack handled. AF_XDP adds none.
    pub(super) kernel_datagrams: u64,
}

impl Traffic {
    pub(super) fn since(self, start: Self) -> Self {
        Self {
            sent_bytes: self.sent_bytes - start.sent_bytes,
            sent_packets: self.sent_packets - start.sent_packets,
            received_packets: self.received_packets - start.received_packets,
            kernel_datagrams: self.kernel_datagrams - start.kernel_datagrams,
        }
    }

    /// The paths of a contestant that names its mode, and so sends no trains.
    pub(super) fn shares(self) -> Shares {
        let all = self.sent_packets + self.received_packets;
        let fallback = self.kernel_datagrams as f64 / all as f64;
        Shares { xdp: 1.0 - fallback, trains: 0.0, fallback }
    }

    pub(super) fn check_took_xdp(self) -> Result<()> {
        let kernel = self.kernel_datagrams;
        let all = self.sent_packets + self.received_packets;
        ensure!(100 * kernel < all, "the run is void: {kernel} of {all} packets took the kernel");
        Ok(())
    }
}

fn write_disk_image(folder: &Path, image: &Path) -> Result<()> {
    File::create(image)?.set_len(1 << 30)?;
    // A journal, or tables that are filled in later, would add work in the background.
    let flags = "-q -t ext4 -b 4096 -O ^has_journal -E lazy_itable_init=0 -d";
    let mke2fs = Process::run(Command::new("mke2fs").args(flags.split(' ')).args([folder, image]));
    ensure!(mke2fs.code == Some(0), "cannot make the guest's disk: {}", mke2fs.stderr.trim());
    Ok(())
}

/// Returns what the guest prints before the agent's next status, if that status is 0.
fn await_status(console: &Console) -> Result<String> {
    let mut output = String::new();
    let started = Instant::now();
    while let Some(line) = console.read_line(COMMAND_TIMEOUT.saturating_sub(started.elapsed())) {
        if let Some((_, status)) = line.split_once("agent status ") {
            ensure!(status == "0", "it failed with status {status}:\n{output}");
            return Ok(output);
        }
        output += &line;
        output.push('\n');
    }
    bail!("it hung or died:\n{output}")
}

fn tap(nic: Nic) -> String {
    format!("tap{}", nic as u8)
}

fn mac(nic: Nic) -> String {
    format!("02:00:00:00:00:0{}", nic as u8)
}

/// Adds up the datagrams in and out, from the text of `/proc/net/snmp`.
fn udp_datagrams(snmp: &str) -> Option<u64> {
    let mut rows = snmp.lines().filter_map(|line| line.strip_prefix("Udp: "));
    let columns = rows.next()?.split(' ').zip(rows.next()?.split(' '));
    let counts = columns.filter(|(name, _)| name.ends_with("Datagrams"));
    counts.map(|(_, count)| count.parse::<u64>().ok()).sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_run_is_void_once_the_kernel_has_handled_one_packet_in_a_hundred() {
        let snmp = "Udp: InDatagrams NoPorts InErrors OutDatagrams\nUdp: 3 500 0 7\n";
        let kernel_datagrams = udp_datagrams(snmp).unwrap();
        let check = |sent_packets| {
            Traffic { sent_packets, kernel_datagrams, ..Traffic::default() }.check_took_xdp()
        };
        check(1001).unwrap();
        assert!(check(1000).unwrap_err().to_string().contains("10 of 1000"));
        assert_eq!(udp_datagrams("grep: no such file"), None);
    }
}
